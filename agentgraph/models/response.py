"""What reading a reply involves on any API."""

import json
import os
import re
from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Literal

from agentgraph.journal.usage import Usage
from agentgraph.models.base import Finish, OnText, Reply, Request
from agentgraph.models.errors import (
    TOOL_USE_FAILED,
    RequestError,
    malformed,
    not_a_reply,
    raise_if_error,
)
from agentgraph.models.json_values import (
    Json,
    arguments_text,
    as_dict,
    first_count,
    parse_object,
    to_text,
)
from agentgraph.models.messages import Echo, Message, ToolCall
from agentgraph.support.text import encodable

# The two ways in which Groq quotes a call that it refused. The arguments may be broken.
_FAILED_CALLS = (
    r'\{\s*"name"\s*:\s*"([^"]+)"\s*,\s*"(?:arguments|parameters)"\s*:\s*(.*?)\s*\}?\s*\]?\s*$',
    r"<function=([\w.-]+)[>=\s]*(.*?)>?\s*(?:</function>|$)",
)


@dataclass
class CallDraft:
    """A tool call while it arrives. `extra` is what the server wants back with it."""

    id: str = ""
    name: str = ""
    arguments: str = ""
    extra: Json | None = None

    def is_complete(self) -> bool:
        """Whether the arguments so far are a whole object."""
        return parse_object(self.arguments) is not None


class Reader(ABC):
    """Builds one reply from the bytes of one response, and passes its text on as it comes.

    A reply `is_bound` if its echo is valid only after the very conversation that led to it.
    """

    has_think_tags = True

    def __init__(self, producer: str, on_text: OnText | None) -> None:
        self.is_bound = False
        self.written_for_an_hour = 0
        self.fingerprint = ""
        self.done = False
        self.delivered_text = False
        self.calls: list[CallDraft] = []
        self.reasoning: list[str] = []
        self.usage = Usage()
        self.finish: Finish = "stop"
        self._producer = producer
        self._on_text = on_text
        self._framer = Framer()
        self._splitter = ThinkSplitter()
        self._text: list[str] = []
        self._half_character = ""

    @abstractmethod
    def read_body(self, body: Json) -> None:
        """Take in a reply that came whole."""

    @abstractmethod
    def read_event(self, event: Json) -> None:
        """Take in one event of a stream, and set `done` if it is the last."""

    @abstractmethod
    def check_stream(self) -> None:
        """Raise unless the stream that just ended held a complete reply."""

    @abstractmethod
    def echo(self) -> object:
        """The JSON to keep for this server's later requests; empty if there is none."""

    @abstractmethod
    def is_keep_alive(self, event: Json) -> bool:
        """Whether `event` brings the reply no further."""

    @property
    def has_content(self) -> bool:
        """Whether any text or call has come."""
        return bool(self._text or self.calls or self._splitter.is_holding)

    def feed(self, piece: bytes) -> bool:
        """Take in the next bytes of the body, and tell whether they were more than a keep-alive."""
        events = self._framer.feed(piece)
        if self._framer.is_stream:
            return self._read_events(events)
        return bool(piece.strip())

    def close(self) -> Reply:
        """The reply, now that the body has ended."""
        self._read_events(self._framer.close())
        if self._framer.is_stream:
            self.check_stream()
        else:
            self.read_body(self._framer.body())
        return self._reply()

    def salvage(self, failure: RequestError, request: Request) -> Reply | None:
        """What the model wrote, where Groq found fault with its use of tools.

        As a reply it gets the agent's own checks, which tell the model what to correct.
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

    def add_text(self, piece: str) -> None:
        """Add to the message's text."""
        piece, self._half_character = self._half_character + piece, ""
        if not piece.isascii():
            # A server that counts in UTF-16 may split an emoji between two events.
            if "\ud800" <= piece[-1] <= "\udbff":
                piece, self._half_character = piece[:-1], piece[-1]
            piece = piece.encode("utf-16-le", "surrogatepass").decode("utf-16-le", "replace")
        self._deliver(self._splitter.feed(piece) if self.has_think_tags else piece)

    def read_usage(self, usage: Json) -> None:
        """Take in token counts under any of their names. Later counts replace earlier ones."""
        details = as_dict(usage.get("prompt_tokens_details") or usage.get("input_tokens_details"))
        read = first_count(usage.get("prompt_tokens"), usage.get("input_tokens"))
        written = first_count(usage.get("completion_tokens"), usage.get("output_tokens"))
        total = first_count(usage.get("total_tokens"))
        counts = Usage(
            read,
            max(written, total - read)
            if read
            else written,  # Gemini counts thinking only in the total.
            total,
            first_count(
                details.get("cached_tokens"),
                *map(usage.get, ("prompt_cache_hit_tokens", "num_cached_tokens", "cached_tokens")),
            ),
            first_count(details.get("cache_write_tokens")),
        )
        if counts.total_tokens:
            self.usage = counts

    def _read_events(self, events: list[bytes]) -> bool:
        has_progressed = False
        for data in events:
            if data == b"[DONE]":
                self.done = True
            elif not self.done:
                self.read_event(event := parse_event(data))
                has_progressed = has_progressed or not self.is_keep_alive(event)
        return has_progressed

    def _deliver(self, text: str) -> None:
        if text:
            self._text.append(text)
            if self._on_text is not None:
                self.delivered_text = True
                self._on_text(text)

    def _reply(self) -> Reply:
        self._deliver(self._splitter.close() + encodable(self._half_character))
        echo = self.echo()
        message = Message(
            role="assistant",
            text="".join(self._text),
            tool_calls=_finished(self.calls),
            reasoning="".join(self.reasoning) or self._splitter.thought,
            echo=Echo(self._producer, to_text(echo)) if echo else None,
        )
        finish = "tool_calls" if self.calls and self.finish == "stop" else self.finish
        return Reply(message, self.usage, finish)


def _finished(drafts: list[CallDraft]) -> tuple[ToolCall, ...]:
    calls: dict[str, ToolCall] = {}
    for draft in drafts:
        call_id = draft.id
        while not call_id.strip() or call_id in calls:
            call_id = os.urandom(5).hex()[:9]  # The one shape that Mistral accepts too.
        absent = draft.arguments.strip() in ("", "null")
        calls[call_id] = ToolCall(call_id, draft.name, "{}" if absent else draft.arguments)
    return tuple(calls.values())


def _failed_call(generation: str) -> CallDraft | None:
    call = parse_object(generation) or {}
    if isinstance(call.get("name"), str):
        arguments = call.get("arguments", call.get("parameters"))
        return CallDraft(name=call["name"], arguments=arguments_text(arguments))
    for pattern in _FAILED_CALLS:
        if match := re.search(pattern, generation, re.S):
            return CallDraft(name=match[1], arguments=match[2])
    return None


_EVENT_FIELD = re.compile(rb"(data|event|id|retry)?:")
_BOM = b"\xef\xbb\xbf"


class Framer:
    """Finds the events of a stream, or else keeps the whole body.

    The body's first line tells which it is, because servers ignore `stream` and mislabel content.
    """

    def __init__(self) -> None:
        self.is_stream: bool | None = None
        self._unread = bytearray()
        self._data: list[bytes] = []

    def feed(self, piece: bytes) -> list[bytes]:
        """The data of each event that `piece` completes."""
        self._unread += piece
        if self.is_stream is False or not (b"\n" in piece or b"\r" in piece):
            return []
        if self.is_stream is None:
            self._unread = self._unread.removeprefix(_BOM).lstrip()
            if not re.search(rb"[\r\n]", self._unread):
                return []
            self.is_stream = bool(_EVENT_FIELD.match(self._unread))
        return self._events() if self.is_stream else []

    def close(self) -> list[bytes]:
        """The data of a last event that lacks its blank line."""
        return self.feed(b"\n\n")

    def body(self) -> Json:
        """The document of a body that is not a stream."""
        document = _parse(bytes(self._unread))
        if document is not None:
            return document
        if self._unread.startswith(b"{"):
            raise malformed(self._unread.decode(errors="replace"))
        raise not_a_reply(self._unread.decode(errors="replace"))

    def _events(self) -> list[bytes]:
        lines = bytes(self._unread).splitlines(keepends=True)
        # A line that ends in CR is kept as well, since its LF may be in the next piece.
        self._unread = bytearray(b"" if lines[-1].endswith(b"\n") else lines.pop())
        events = []
        for line in lines:
            if line.startswith(b"data:"):
                self._data.append(line[5:].strip())
            elif line.isspace():
                events.append(b"\n".join(self._data))
                self._data.clear()
        return [event for event in events if event]


def parse_event(data: bytes) -> Json:
    """The document in an event's data."""
    document = _parse(data)
    if document is None:
        raise malformed(data.decode(errors="replace"))
    return document


def _parse(data: bytes) -> Json | None:
    try:
        document = json.loads(data.decode(errors="replace"))
    except (ValueError, RecursionError):
        return None
    if not isinstance(document, dict):
        return None
    raise_if_error(document)
    return document


_OPEN, _CLOSE = "<think>", "</think>"


class ThinkSplitter:
    """Takes a leading `<think>` block out of a text. Tags later in the text are part of it."""

    def __init__(self) -> None:
        self._place: Literal["start", "thought", "gap", "answer"] = "start"
        self._held = ""
        self._thought: list[str] = []

    @property
    def thought(self) -> str:
        """What was inside the block."""
        return "".join(self._thought).strip()

    @property
    def is_holding(self) -> bool:
        """Whether it has text that may yet turn out to be the answer."""
        return self._place == "start" and bool(self._held.strip())

    def feed(self, piece: str) -> str:
        """The part of the answer that is certain now that `piece` has come."""
        text, self._held = self._held + piece, ""
        if self._place == "start":
            head = text.lstrip()
            if head.startswith(_OPEN):
                self._place, text = "thought", head.removeprefix(_OPEN)
            elif _OPEN.startswith(head):
                self._held = text
                return ""
            else:
                self._place = "answer"
        if self._place == "thought":
            thought, closed, text = text.partition(_CLOSE)
            if closed:
                self._place = "gap"
            else:
                thought, self._held = thought[: -len(_CLOSE)], thought[-len(_CLOSE) :]
            self._thought.append(thought)
        if self._place == "gap" and (text := text.lstrip()):
            self._place = "answer"
        return text

    def close(self) -> str:
        """The rest of the answer. A block that never closed is all thought."""
        held, self._held = self._held, ""
        if self._place == "thought":
            self._thought.append(held)
            return ""
        return held
