"""What the two OpenAI models share."""

import hashlib
import re
from abc import abstractmethod
from collections.abc import Sequence
from typing import TYPE_CHECKING, ClassVar, Unpack

from agentgraph.models.base import Request, ToolSpec
from agentgraph.models.hosted import HostedModel, HostedOptions
from agentgraph.models.json_values import Json, to_text
from agentgraph.models.messages import Message
from agentgraph.models.quirks import Quirk
from agentgraph.models.request import MODES, RequestWriter, Written
from agentgraph.models.schemas import is_strict, object_schema, portable
from agentgraph.models.settings import Provider

if TYPE_CHECKING:
    from agentgraph.models.transport import Connection

DEFAULT_NAME = "gpt-4.1-mini"
OPENAI = Provider(
    ("OPENAI_API_KEY",), "OPENAI_BASE_URL", "https://api.openai.com/v1", follows_redirects=True
)
_MISTRAL = re.compile(r"(mi[sx]|mini|magi|dev|code)s?tral|pixtral", re.I)


class OpenAIModel(HostedModel):
    """A model on OpenAI's own server, or on one of the many that copy its API."""

    _provider = OPENAI

    def __init__(self, name: str = DEFAULT_NAME, **options: Unpack[HostedOptions]) -> None:
        super().__init__(name, **options)

    def _open(self, target: object) -> "Connection":
        import openai

        from agentgraph.models.transport import connect

        return connect(openai, target, self._writer_type.path, self._timeout)

    def _known_quirks(self, address: str) -> set[Quirk]:
        quirks: set[Quirk] = set()
        if address.startswith("https://api.openai.com/"):
            return {Quirk.NEEDS_MAX_COMPLETION_TOKENS}
        if not self.host.endswith(".openai.azure.com"):
            quirks.add(Quirk.NO_FORMAT_WITH_TOOLS)
        if _MISTRAL.search(f"{address} {self.name}"):
            quirks |= {Quirk.NO_USER_AFTER_TOOL, Quirk.SHORT_CALL_IDS}
        return quirks


_BRIDGE = Message(role="assistant", text="I have the results.")
_MENTIONS_JSON = re.compile("json", re.I)


class OpenAIWriter(RequestWriter):
    """The fields that the two APIs share."""

    history_field: ClassVar[str]

    @abstractmethod
    def typed(self, kind: str, fields: Json) -> Json:
        """An object of type `kind`. One API nests its `fields` and the other does not."""

    @abstractmethod
    def settings(self, response_format: Json | None, stream: bool) -> Json:
        """The fields whose names are this API's own. Those that are None are left out."""

    def write(self, request: Request, stream: bool) -> Written:
        offered, choice, tool_hint = self.choice(request)
        response_format, format_hint = self._response_format(request)
        hint = f"{tool_hint} {format_hint}".strip()
        is_named = choice is not None and choice not in MODES
        fields = {
            "model": self.options.name,
            "temperature": self.options.temperature,
            "seed": self.options.seed,
            "tool_choice": self.typed("function", {"name": choice}) if is_named else choice,
            "stream": stream or None,
            **self.settings(response_format, stream),
        }
        tools = self.encoded(offered, self._tool_items)
        history = self.history(self.arranged(request.messages, hint), tools)
        body = self.body(fields, {self.history_field: history, "tools": tools})
        return Written(body, tools + history, hint)

    def arranged(self, messages: Sequence[Message], hint: str) -> list[Message]:
        arranged = super().arranged(messages, hint)
        if Quirk.NO_USER_AFTER_TOOL in self.quirks:
            for place in range(len(arranged) - 1, 0, -1):
                if arranged[place].role == "user" and arranged[place - 1].role == "tool":
                    arranged.insert(place, _BRIDGE)
        return arranged

    def call_id(self, call_id: str) -> str:
        """The id under which the server sees a call and its result."""
        if Quirk.SHORT_CALL_IDS in self.quirks and not re.fullmatch("[A-Za-z0-9]{9}", call_id):
            return hashlib.sha256(call_id.encode()).hexdigest()[:9]
        return call_id

    def _tool_items(self, tool: ToolSpec) -> list[Json]:
        fields = {
            "name": tool.name,
            "description": tool.description,
            "parameters": portable(tool.parameters),
            "strict": False,
        }
        return [self.typed("function", fields)]

    def _response_format(self, request: Request) -> tuple[Json | None, str]:
        """The format to ask for, and the words that must go with it."""
        wanted = request.response_format
        if wanted == "text":
            return None, ""
        if not isinstance(wanted, dict):
            # OpenAI refuses JSON mode unless the prompt has the word.
            prompts = (m.text for m in request.messages if m.role in ("system", "user"))
            mentioned = any(map(_MENTIONS_JSON.search, prompts))
            return {"type": "json_object"}, "" if mentioned else "Reply with a JSON object."
        if not self.takes_schema(wanted):
            return {"type": "json_object"}, f"Reply with JSON of this schema: {to_text(wanted)}"
        strict = is_strict(wanted)
        schema = object_schema(wanted) if strict else portable(wanted)
        return self.typed(
            "json_schema", {"name": "response", "schema": schema, "strict": strict}
        ), ""
