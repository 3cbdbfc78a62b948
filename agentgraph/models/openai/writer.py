"""What writing a request involves on either API."""

import hashlib
import json
import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar, TypeVar

from agentgraph.errors import ModelError
from agentgraph.models.base import Request, ToolSpec
from agentgraph.models.messages import Message, ToolCall
from agentgraph.models.openai.quirks import Quirk
from agentgraph.models.openai.schemas import is_strict, object_schema
from agentgraph.models.openai.wire import Json, parse_object, to_text
from agentgraph.state.memo import Memo

T = TypeVar("T")
_BRIDGE = Message(role="assistant", text="I have the results.")
_MENTIONS_JSON = re.compile("json", re.I)
_MODES = ("auto", "none", "required")


@dataclass(frozen=True)
class Options:
    """The settings that go with each request of a model."""

    name: str
    temperature: float | None
    max_tokens: int | None
    seed: int | None
    reasoning_effort: str | None
    extra_body: Json


class RequestWriter(ABC):
    """Turns requests into bodies for one model on one server with the given quirks."""

    path: ClassVar[str]
    history_field: ClassVar[str]

    def __init__(self, options: Options, producer: str, quirks: frozenset[Quirk]) -> None:
        self.options = options
        self.producer = producer
        self.quirks = quirks
        self._written: Memo[bytes] = Memo()

    @abstractmethod
    def message_items(self, message: Message) -> list[Json]:
        """`message` as items of the history."""

    @abstractmethod
    def typed(self, kind: str, fields: Json) -> Json:
        """An object of type `kind`. One API nests its `fields` and the other does not."""

    @abstractmethod
    def settings(self, response_format: Json | None, stream: bool) -> Json:
        """The fields whose names are this API's own. Those that are None are left out."""

    def after_results(self, results: list[Message]) -> list[Message]:
        """The messages to put after a round of tool results."""
        return []

    def with_quirk(self, quirk: Quirk) -> "RequestWriter":
        """A writer that also respects `quirk`."""
        return type(self)(self.options, self.producer, self.quirks | {quirk})

    def write(self, request: Request, stream: bool) -> bytes:
        """The body for `request`."""
        tools, tool_choice, tool_hint = self._tool_choice(request)
        response_format, format_hint = self._response_format(request)
        messages = _with_hint(request.messages, f"{tool_hint} {format_hint}".strip())
        fields = {
            "model": self.options.name,
            "temperature": self.options.temperature,
            "seed": self.options.seed,
            "tool_choice": tool_choice,
            "stream": stream or None,
            **self.settings(response_format, stream),
        }
        fields = _merged(fields, self.options.extra_body)
        lists = {
            self.history_field: self._encoded(self._arranged(messages), self.message_items),
            "tools": self._encoded(tools, self._tool_items),
        }
        parts = []
        for name, items in lists.items():
            items += [to_text(item).encode() for item in fields.pop(name, ())]
            if items:
                parts += [f',"{name}":['.encode(), b",".join(items), b"]"]
        return b"".join([to_text(fields)[:-1].encode(), *parts, b"}"])

    def _encoded(self, values: Sequence[T], items_of: Callable[[T], list[Json]]) -> list[bytes]:
        """The items that each immutable value becomes, separated by commas. Each is written once."""
        written = self._written
        return [
            written.by_id(id(value))
            or written.remember(value, to_text(items_of(value))[1:-1].encode())
            for value in values
        ]

    def echo_of(self, message: Message) -> Any:
        """The JSON that came with `message`, if it came from this very model and server."""
        echo = message.echo
        return json.loads(echo.data) if echo and echo.provider == self.producer else None

    def call_id(self, call_id: str) -> str:
        """The id under which the server sees a call and its result."""
        if Quirk.SHORT_CALL_IDS in self.quirks and not re.fullmatch("[A-Za-z0-9]{9}", call_id):
            return hashlib.sha256(call_id.encode()).hexdigest()[:9]
        return call_id

    @staticmethod
    def function(call: ToolCall) -> Json:
        """A past call's name and arguments. Servers refuse a history in which either is invalid."""
        return {
            "name": re.sub("[^A-Za-z0-9_-]", "_", call.name)[:64] or "unnamed",
            "arguments": "{}" if parse_object(call.arguments) is None else call.arguments,
        }

    @staticmethod
    def take_entry(entries: list[Json], call: ToolCall) -> Json:
        """Remove and give what an echo holds for `call`, whose id may have changed since."""
        place = next((i for i, entry in enumerate(entries) if entry.get("name") == call.name), None)
        return {} if place is None else entries.pop(place)

    def _tool_items(self, tool: ToolSpec) -> list[Json]:
        fields = {
            "name": tool.name,
            "description": tool.description,
            "parameters": object_schema(tool.parameters),
            "strict": False,
        }
        return [self.typed("function", fields)]

    def _tool_choice(self, request: Request) -> tuple[Sequence[ToolSpec], str | Json | None, str]:
        """The tools to offer, the choice among them, and words for a choice that cannot be sent."""
        tools, choice = request.tools, request.tool_choice
        forced = choice not in ("auto", "none")
        allowed = tools if choice in _MODES else [tool for tool in tools if tool.name == choice]
        if forced and not allowed:
            raise ModelError(
                f"tool_choice={choice!r} matches none of the request's tools. "
                "Add the tool, or use 'auto'."
            )
        if not tools or (choice == "none" and Quirk.NO_CHOICE_NONE in self.quirks):
            return (), None, ""
        if forced and Quirk.NO_FORCED_CHOICE in self.quirks:
            wanted = "one of the tools" if choice == "required" else choice
            return allowed, None, f"Reply with a call to {wanted}."
        return tools, choice if choice in _MODES else self.typed("function", {"name": choice}), ""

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
        if Quirk.NO_JSON_SCHEMA in self.quirks:
            return {"type": "json_object"}, f"Reply with JSON of this schema: {to_text(wanted)}"
        fields = {"name": "response", "schema": object_schema(wanted), "strict": is_strict(wanted)}
        return self.typed("json_schema", fields), ""

    def _arranged(self, messages: Sequence[Message]) -> list[Message]:
        """The history in an order that servers accept, without empty assistant messages."""
        arranged: list[Message] = []
        for turn, results in _rounds(messages):
            arranged += turn
            if results:
                arranged += results
                arranged += self.after_results(results)
        if Quirk.NO_USER_AFTER_TOOL in self.quirks:
            for place in range(len(arranged) - 1, 0, -1):
                if arranged[place].role == "user" and arranged[place - 1].role == "tool":
                    arranged.insert(place, _BRIDGE)
        return arranged


def _rounds(messages: Sequence[Message]) -> list[tuple[list[Message], list[Message]]]:
    """Messages up to one that calls tools, each time with the results, wherever those stand."""
    rounds: list[tuple[list[Message], list[Message]]] = [([], [])]
    results_by_call: dict[str, list[Message]] = {}
    turn, results = rounds[0]
    for message in messages:
        if message.role == "tool":
            results_by_call.get(message.tool_call_id, turn).append(message)
        elif message.tool_calls:
            turn.append(message)
            for call in message.tool_calls:
                results_by_call[call.id] = results
            turn, results = [], []
            rounds.append((turn, results))
        elif message.role != "assistant" or message.text.strip():
            turn.append(message)
    return rounds


def _with_hint(messages: Sequence[Message], hint: str) -> Sequence[Message]:
    """`messages` with `hint` last, which keeps the server's cache of the earlier ones valid."""
    if not hint:
        return messages
    if messages and messages[-1].role == "user":
        return [*messages[:-1], replace(messages[-1], text=f"{messages[-1].text}\n\n{hint}")]
    return [*messages, Message(role="user", text=hint)]


def _merged(fields: Json, extra: Json) -> Json:
    """`fields` with `extra` on top, objects merged one level deep, and without None."""
    merged = fields | extra
    for name, value in extra.items():
        if isinstance(value, dict) and isinstance(fields.get(name), dict):
            merged[name] = fields[name] | value
    return {name: value for name, value in merged.items() if value is not None}
