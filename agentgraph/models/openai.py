"""What OpenAI's two APIs, Chat Completions and Responses, share. Many other servers copy them."""

import hashlib
import re
from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, ClassVar, Unpack

from agentgraph.journal.usage import Usage
from agentgraph.models.base import Reply, Request, ToolSpec
from agentgraph.models.errors import TOOL_USE_FAILED, RequestError
from agentgraph.models.hosted import HostedModel, HostedOptions
from agentgraph.models.json_values import (
    Json,
    arguments_text,
    as_dict,
    first_count,
    parse_object,
    to_text,
)
from agentgraph.models.messages import Message, ToolCall
from agentgraph.models.quirks import Quirk
from agentgraph.models.request import RequestBody, RequestWriter, legal_name, system_prompt_length
from agentgraph.models.response import CallDraft, ResponseReader
from agentgraph.models.schemas import is_strict, object_schema, portable
from agentgraph.models.settings import Provider

if TYPE_CHECKING:
    from agentgraph.models.transport import Transport

DEFAULT_NAME = "gpt-4.1-mini"
OPENAI = Provider(
    "openai",
    ("OPENAI_API_KEY",),
    "OPENAI_BASE_URL",
    "https://api.openai.com/v1",
    follows_redirects=True,
)
_BRIDGE = Message(role="assistant", text="I have the results.")
_MENTIONS_JSON = re.compile("json", re.I)
# The two ways in which Groq quotes a call that it refused. The arguments may be broken.
_FAILED_CALLS = (
    r'\{\s*"name"\s*:\s*"([^"]+)"\s*,\s*"(?:arguments|parameters)"\s*:\s*(.*?)\s*\}?\s*\]?\s*$',
    r"<function=([\w.-]+)[>=\s]*(.*?)>?\s*(?:</function>|$)",
)


class OpenAIModel(HostedModel):
    """A model on OpenAI's own server, or on one of the many that copy its API."""

    _provider = OPENAI

    def __init__(self, name: str = DEFAULT_NAME, **options: Unpack[HostedOptions]) -> None:
        super().__init__(name, **options)

    def _open(self, target: object) -> "Transport":
        import openai

        from agentgraph.models.transport import sdk_transport

        return sdk_transport(openai, target, self._writer_type.path, self._timeout)


class OpenAIWriter(RequestWriter):
    """Writes the fields that the two APIs share."""

    history_field: ClassVar[str]

    @abstractmethod
    def typed(self, kind: str, fields: Json) -> Json:
        """An object of type `kind`. One API nests its `fields` and the other does not."""

    @abstractmethod
    def settings(self, response_format: Json | None, stream: bool) -> Json:
        """The fields whose names are this API's own. Those that are None are left out."""

    def write(self, request: Request, stream: bool) -> RequestBody:
        offered, choice, tool_hint = self.choice(request)
        response_format, format_hint = self._response_format(request)
        hint = f"{tool_hint} {format_hint}".strip()
        is_named = choice not in (None, "auto", "none", "required")
        fields = {
            "model": self.options.name,
            "temperature": self.options.temperature,
            "seed": self.options.seed,
            "tool_choice": self.typed("function", {"name": choice}) if is_named else choice,
            "stream": stream or None,
            **self.settings(response_format, stream),
        }
        tools = self.encoded(offered, self.tool_items)
        history = self.history(self.arranged(request.messages, hint), tools)
        body = self.body(fields, {self.history_field: history, "tools": tools})
        return RequestBody(body, tools + history, hint)

    def arranged(self, messages: Sequence[Message], hint: str) -> list[Message]:
        arranged = super().arranged(messages, hint)
        if Quirk.ONE_SYSTEM_MESSAGE in self.quirks:
            arranged = _with_one_system_message(arranged)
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

    @staticmethod
    def function(call: ToolCall) -> Json:
        """A past call's name and arguments. Servers refuse a history in which either is invalid."""
        return {
            "name": legal_name(call.name),
            "arguments": "{}" if parse_object(call.arguments) is None else call.arguments,
        }

    def tool_items(self, tool: ToolSpec) -> list[Json]:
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
        fields = {"name": "response", "schema": schema, "strict": strict}
        return self.typed("json_schema", fields), ""


def _with_one_system_message(messages: list[Message]) -> list[Message]:
    start = system_prompt_length(messages)
    rest = [replace(m, role="user") if m.role == "system" else m for m in messages[start:]]
    if start < 2:
        return messages[:start] + rest
    return [Message(role="system", text="\n\n".join(m.text for m in messages[:start])), *rest]


class OpenAIReader(ResponseReader):
    """Reads what the responses of the two APIs share."""

    has_think_tags = True

    def read_usage(self, usage: Json) -> None:
        """Take in token counts under any of their names. Later counts replace earlier ones."""
        details = as_dict(usage.get("prompt_tokens_details") or usage.get("input_tokens_details"))
        read = first_count(usage.get("prompt_tokens"), usage.get("input_tokens"))
        written = first_count(usage.get("completion_tokens"), usage.get("output_tokens"))
        total = first_count(usage.get("total_tokens"))
        if read:  # Gemini counts thinking only in the total.
            written = max(written, total - read)
        counts = Usage(
            read,
            written,
            total,
            first_count(
                details.get("cached_tokens"),
                *map(usage.get, ("prompt_cache_hit_tokens", "num_cached_tokens", "cached_tokens")),
            ),
            first_count(details.get("cache_write_tokens")),
        )
        if counts.total_tokens:
            self.usage = counts

    def reply_in(self, failure: RequestError, request: Request) -> Reply | None:
        """The call or text that Groq quotes when it refuses a model's use of tools.

        As a reply, it goes through the agent's own checks, which tell the model what to correct.
        """
        if failure.code != TOOL_USE_FAILED or not request.tools:
            return None
        if call := _failed_call(failure.generation):
            self.calls.append(call)
        elif "did not call a tool" not in failure.detail:
            return None
        elif not self._text:
            self.add_text(failure.generation)
        return self._reply()


def _failed_call(generation: str) -> CallDraft | None:
    call = parse_object(generation) or {}
    if isinstance(call.get("name"), str):
        arguments = call.get("arguments", call.get("parameters"))
        return CallDraft(name=call["name"], arguments=arguments_text(arguments))
    for pattern in _FAILED_CALLS:
        if match := re.search(pattern, generation, re.S):
            return CallDraft(name=match[1], arguments=match[2])
    return None
