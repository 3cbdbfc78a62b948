"""What every model takes and gives."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from decimal import Decimal
from typing import Any, ClassVar, Literal, Protocol, runtime_checkable

from agentgraph.errors import ModelError
from agentgraph.journal.usage import Usage, stored_unless
from agentgraph.models.messages import Message

Finish = Literal["stop", "tool_calls", "length", "context_window", "content_filter", "refusal"]
OnText = Callable[[str], object]


@dataclass(frozen=True)
class ToolSpec:
    """A tool as a model sees it. `parameters` is a JSON schema, which is never edited."""

    never_changes: ClassVar[bool] = True

    name: str
    description: str = ""
    parameters: dict[str, Any] = field(default_factory=lambda: {"type": "object", "properties": {}})


@dataclass(frozen=True)
class Request:
    """One question to a model.

    `tool_choice` is `auto`, `none`, `required` or a tool's name. `response_format` is `text`,
    `json` (any JSON object) or the JSON schema of an object.
    """

    messages: Sequence[Message]
    tools: Sequence[ToolSpec] = ()
    tool_choice: str = "auto"
    response_format: Literal["text", "json"] | dict[str, Any] = "text"


def callable_tools(request: Request) -> Sequence[ToolSpec]:
    """The tools that `tool_choice` lets the model call. Raises if it forces a call to none."""
    choice = request.tool_choice
    if choice in ("auto", "none"):
        return request.tools if choice == "auto" else ()
    if tools := [tool for tool in request.tools if choice in ("required", tool.name)]:
        return tools
    offered = ", ".join(tool.name for tool in request.tools) or "it has none"
    raise ModelError(
        f"tool_choice={choice!r} matches none of the request's tools ({offered}). "
        "Add the tool, or use 'auto'."
    )


@dataclass(frozen=True)
class Reply:
    """A model's message, its tokens, and why it ended. A refusal's words are the message's text.

    `model` names the model that answered, and `provider` who serves it, as OpenTelemetry names them.
    `cost` is in US dollars, or None if it is not known.
    """

    message: Message
    usage: Usage = field(default_factory=Usage)
    finish: Finish = "stop"
    model: str = field(default="", metadata=stored_unless(""))
    cost: Decimal | None = field(default=None, metadata=stored_unless(None))
    provider: str = field(default="", metadata=stored_unless(""))

    @property
    def is_blank(self) -> bool:
        """Whether the model ended by itself, with neither text nor a call."""
        has_said = self.message.tool_calls or self.message.text.strip()
        return not has_said and self.finish in ("stop", "tool_calls")


@runtime_checkable
class Model(Protocol):
    """Anything that answers a request."""

    async def generate(self, request: Request, on_text: OnText | None = None) -> Reply:
        """Answer `request`, or raise `ModelError`. With `on_text`, stream the text to it."""
        ...
