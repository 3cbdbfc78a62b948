"""Writing a `Request` as the JSON body that a server takes: the parts that all APIs share.

A history is changed only on its way to the server. The conversation itself stays as it is.
"""

import base64
import hashlib
import json
import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from itertools import groupby
from operator import itemgetter
from typing import Any, ClassVar, NamedTuple, TypeVar
from urllib.parse import unquote_to_bytes

from agentgraph.models.base import Request, ToolSpec, callable_tools
from agentgraph.models.json_values import Json, to_text
from agentgraph.models.messages import Message, ToolCall
from agentgraph.models.quirks import Quirk
from agentgraph.support.memo import Memo

T = TypeVar("T")
_OPENING = Message(role="user", text="(The conversation begins.)")
_GO_ON = "Go on."
NO_TEXT = "(empty)"
# Google's documented stand-in for the signature of a call that Gemini did not make.
NO_SIGNATURE = "skip_thought_signature_validator"
_MOST_REFUSED_SCHEMAS = 256
_ROLE, _PART = itemgetter(0), itemgetter(1)


@dataclass(frozen=True)
class RequestOptions:
    """The settings that go with each request of a model."""

    name: str
    temperature: float | None
    max_tokens: int | None
    seed: int | None
    reasoning_effort: str | None
    extra_body: Json
    thinking: bool | int | None = None
    cache: bool | str = False


class RequestBody(NamedTuple):
    """A request's JSON `content`.

    `parts` are the tools and messages in it. `hint` is an instruction that was added at the end.
    """

    content: bytes
    parts: list[bytes]
    hint: str

    def prefix(self) -> str:
        """The hash of the conversation, to which the reply's thinking may be bound."""
        return hashlib.sha256(b"".join(self.parts)).hexdigest()[:16]


class RequestWriter(ABC):
    """Writes the request bodies for one model on one server. Each provider has a subclass.

    `producer` names that server and model, as an `Echo` from it does.
    """

    path: ClassVar[str]

    def __init__(self, options: RequestOptions, producer: str, quirks: frozenset[Quirk]) -> None:
        self.options = options
        self.producer = producer
        self.quirks = quirks
        self.refused_schemas: tuple[str, ...] = ()
        self._written: Memo[bytes] = Memo()
        self._without_echo: Memo[Message] = Memo()

    @abstractmethod
    def write(self, request: Request, stream: bool) -> RequestBody:
        """The body for `request`."""

    @abstractmethod
    def message_items(self, message: Message) -> list[Json]:
        """`message` as items of the history."""

    @abstractmethod
    def tool_items(self, tool: ToolSpec) -> list[Json]:
        """`tool` as items of the list of tools."""

    def after_results(self, results: list[Message]) -> list[Message]:
        """The messages to put after a round of tool results that has files."""
        return []

    def with_quirk(self, quirk: Quirk, request: Request) -> "RequestWriter":
        """A copy that also has `quirk`, which the server showed by refusing `request`."""
        if quirk is not Quirk.NO_JSON_SCHEMA:
            return self._changed(self.quirks | {quirk}, self.refused_schemas)
        # The server may well take another schema.
        refused = (*self.refused_schemas, to_text(request.response_format))
        return self._changed(self.quirks, refused[-_MOST_REFUSED_SCHEMAS:])

    def for_later_requests(self) -> "RequestWriter":
        """A copy without the quirk that holds for one request only."""
        return self._changed(self.quirks - {Quirk.STALE_THINKING}, self.refused_schemas)

    def _changed(self, quirks: frozenset[Quirk], refused: tuple[str, ...]) -> "RequestWriter":
        writer = type(self)(self.options, self.producer, quirks)
        writer.refused_schemas = refused
        return writer

    def takes_schema(self, schema: Json) -> bool:
        """True unless the server has refused `schema` as a response format."""
        return not self.refused_schemas or to_text(schema) not in self.refused_schemas

    def choice(self, request: Request) -> tuple[Sequence[ToolSpec], str | None, str]:
        """The tools to send, the tool choice to send, and a hint if that choice cannot be sent."""
        tools, choice, allowed = request.tools, request.tool_choice, callable_tools(request)
        forced = choice not in ("auto", "none")
        if not tools and Quirk.NEEDS_TOOLS in self.quirks:
            names = (legal_name(call.name) for m in request.messages for call in m.tool_calls)
            tools, choice = [ToolSpec(n, "Not available.") for n in dict.fromkeys(names)], "none"
        if not tools or (choice == "none" and Quirk.NO_CHOICE_NONE in self.quirks):
            return (), None, ""
        if forced and Quirk.NO_FORCED_CHOICE in self.quirks:
            wanted = "one of the tools" if choice == "required" else choice
            return allowed, None, f"Reply with a call to {wanted}."
        return tools, choice, ""

    def arranged(self, messages: Sequence[Message], hint: str) -> list[Message]:
        """The history with each result right after its call, and without blank replies."""
        arranged: list[Message] = []
        for turn, results in tool_rounds(
            with_hint(with_earlier_hints(messages, self.producer), hint)
        ):
            arranged += turn
            arranged += results
            for result in results:
                if result.images or result.documents:
                    arranged += self.after_results(results)
                    break
        return arranged

    def history(self, messages: list[Message], before: list[bytes]) -> list[bytes]:
        """Each message as JSON, without any echo that is bound to a conversation that has changed.

        `before` is what the model reads before the messages. What is dropped depends on the
        request alone, so the server's cache stays valid. `messages` is edited to match.
        """
        parts = self.encoded(messages, self.message_items)
        digest, hashed = None, 0
        for place, message in enumerate(messages):
            if (echo := message.echo) and echo.prefix and echo.provider == self.producer:
                digest = digest or hashlib.sha256(b"".join(before))
                digest.update(b"".join(parts[hashed:place]))
                hashed = place
                if echo.prefix != digest.hexdigest()[:16] or Quirk.STALE_THINKING in self.quirks:
                    bare = self._without_echo.by_id(id(message))
                    messages[place] = bare or self._without_echo.remember(
                        message, replace(message, echo=None)
                    )
                    (parts[place],) = self.encoded([messages[place]], self.message_items)
        return parts

    def encoded(self, values: Sequence[T], items_of: Callable[[T], list[Json]]) -> list[bytes]:
        """For each value, the JSON of its items, joined by commas. It is cached for each object."""
        written = self._written
        return [
            written.by_id(id(value))
            or written.remember(value, to_text(items_of(value))[1:-1].encode())
            for value in values
        ]

    def body(self, fields: Json, lists: dict[str, list[bytes]]) -> bytes:
        """The JSON object of `fields` and `extra_body`, plus `lists` of items that are JSON already."""
        fields = _merged(fields, self.options.extra_body)
        own = {name: fields.pop(name, ()) for name in lists}
        # Joined once, since a long history is megabytes.
        pieces = [to_text(fields)[1:-1].encode()] if fields else []
        for name, written in lists.items():
            if items := written + [to_text(item).encode() for item in own[name]]:
                items[0] = b'"%b":[%b' % (name.encode(), items[0])
                items[-1] += b"]"
                pieces += items
        pieces[0] = b"{" + pieces[0]
        pieces[-1] += b"}"
        return b",".join(pieces)

    def echo_of(self, message: Message) -> Any:
        """The JSON that came with `message`, if it came from this very model and server."""
        echo = message.echo
        return json.loads(echo.data) if echo and echo.provider == self.producer else None

    @staticmethod
    def take_entry(entries: list[Json], call: ToolCall) -> Json:
        """Pop the first of an echo's `entries` for `call`. It goes by name, since ids can change."""
        place = next((i for i, entry in enumerate(entries) if entry.get("name") == call.name), None)
        return {} if place is None else entries.pop(place)


@lru_cache(maxsize=1024)
def legal_name(name: str) -> str:
    """A tool name that a model wrote, changed so that servers accept it in a history."""
    return re.sub("[^A-Za-z0-9_-]", "_", name)[:64] or "unnamed"


def joined_by_role(template: bytes, roles: Sequence[bytes], parts: Sequence[bytes]) -> list[bytes]:
    """Join neighbours of one role into one message, by filling `template` with role and parts."""
    return [
        template % (role, b",".join(map(_PART, turn)))
        for role, turn in groupby(zip(roles, parts, strict=True), _ROLE)
    ]


def _merged(fields: Json, extra: Json) -> Json:
    """`fields` with `extra` on top, objects merged one level deep, and without None."""
    merged = fields | extra
    for name, value in extra.items():
        if isinstance(value, dict) and isinstance(fields.get(name), dict):
            merged[name] = fields[name] | value
    return {name: value for name, value in merged.items() if value is not None}


def tool_rounds(messages: Sequence[Message]) -> list[tuple[list[Message], list[Message]]]:
    """Split a history into rounds: the messages up to one that calls tools, and their results.

    A result is moved to its call's round, wherever it stood. Blank assistant messages are dropped.
    """
    found: list[tuple[list[Message], list[Message]]] = [([], [])]
    results_by_call: dict[str, list[Message]] = {}
    turn, results = found[0]
    for message in messages:
        if message.role == "tool":
            results_by_call.get(message.tool_call_id, turn).append(message)
        elif message.tool_calls:
            turn.append(message)
            for call in message.tool_calls:
                results_by_call[call.id] = results
            turn, results = [], []
            found.append((turn, results))
        elif message.role != "assistant" or message.text.strip():
            turn.append(message)
    return found


def with_hint(messages: Sequence[Message], hint: str) -> Sequence[Message]:
    """`messages` with `hint` last, which keeps the server's cache of the earlier ones valid."""
    if not hint:
        return messages
    if messages and messages[-1].role == "user":
        return [*messages[:-1], replace(messages[-1], text=f"{messages[-1].text}\n\n{hint}")]
    return [*messages, Message(role="user", text=hint)]


def with_earlier_hints(messages: Sequence[Message], producer: str) -> list[Message]:
    """`messages` with the hints put back that earlier replies of `producer` were given."""
    restored: list[Message] = []
    for message in messages:
        if (echo := message.echo) and echo.hint and echo.provider == producer:
            restored[-1:] = with_hint(restored[-1:], echo.hint)
        restored.append(message)
    return restored


def with_instruction(messages: Sequence[Message], words: str) -> list[Message]:
    """`messages` with `words` in the system prompt, which is the same place at every turn."""
    if messages and messages[0].role == "system":
        return [replace(messages[0], text=f"{messages[0].text}\n\n{words}"), *messages[1:]]
    return [Message(role="system", text=words), *messages]


def files_of_results(results: Sequence[Message], shown_id: Callable[[str], str]) -> list[Message]:
    """A user's message with the images and PDFs of each result that has some."""
    return [
        Message(
            role="user",
            text=f"From the result of call {shown_id(result.tool_call_id)}:",
            images=result.images,
            documents=tuple(document for document in result.documents if document.url),
        )
        for result in results
        if result.images or any(document.url for document in result.documents)
    ]


def format_in_words(wanted: str | Json) -> str:
    """An instruction in the place of a response format."""
    shape = f" of this schema: {to_text(wanted)}" if isinstance(wanted, dict) else "."
    return f"Give your final answer as only a JSON object{shape}"


def system_prompt_length(messages: Sequence[Message]) -> int:
    """How many messages at the start are system messages of text alone."""
    is_prompt = (m.role == "system" and not (m.images or m.documents) for m in messages)
    return next((place for place, is_so in enumerate(is_prompt) if not is_so), len(messages))


def split_system_prompt(messages: Sequence[Message]) -> tuple[str, list[Message], str]:
    """The system prompt, the other messages, and a hint to go on if the assistant spoke last.

    This is for APIs that have one system prompt, and begin and end with the user. A system message
    that comes later, or has files, stays in its place and is sent as the user's.
    """
    start = system_prompt_length(messages)
    system = "\n\n".join(message.text for message in messages[:start] if message.text.strip())
    rest = list(messages[start:])
    if not rest or rest[0].role == "assistant":
        rest.insert(0, _OPENING)
    return system, rest, _GO_ON if rest[-1].role == "assistant" else ""


def inline_data(url: str) -> tuple[str, str] | None:
    """The media type and the base64 content of a `data:` URL."""
    if not url.startswith("data:"):
        return None
    head, _, data = url.removeprefix("data:").partition(",")
    if not head.endswith(";base64"):
        data = base64.b64encode(unquote_to_bytes(data)).decode()
    return head.partition(";")[0], data
