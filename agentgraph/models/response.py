"""Reading a response, whole or streamed, into a `Reply`: the parts that all APIs share."""

import os
import re
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal, Self

from agentgraph.journal.usage import Usage
from agentgraph.models.base import Finish, OnText, Reply, Request
from agentgraph.models.errors import (
    RequestError,
    ended_early,
    malformed,
    not_a_reply,
    raise_if_error,
)
from agentgraph.models.json_values import Json, json_or_text, parse_object, to_text
from agentgraph.models.messages import Echo, Message, ToolCall
from agentgraph.support.text import encodable

_EVENT_FIELD = re.compile(rb"(data|event|id|retry)?:")
_BOM = b"\xef\xbb\xbf"
_OPEN, _CLOSE = "<think>", "</think>"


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


class ResponseReader(ABC):
    """Builds a reply from the bytes of one response, and passes its text on as it comes.

    Each provider has a subclass, which fills in these attributes.

    Attributes:
        has_finished: The server has said why the reply ended.
        done: The stream's last event has come.
        is_paused: The server has stopped, and goes on with the reply if it is sent `continued`.
        echo_is_bound: The echo is valid only after the very conversation that led to it.
        written_for_an_hour: The tokens written to a cache that lasts an hour, which cost more.
        fingerprint: The server's `system_fingerprint`.
    """

    has_think_tags = False

    def __init__(self, producer: str, on_text: OnText | None) -> None:
        self.echo_is_bound = False
        self.written_for_an_hour = 0
        self.fingerprint = ""
        self.has_finished = False
        self.is_paused = False
        self.done = False
        self.has_streamed = False
        self.calls: list[CallDraft] = []
        self.reasoning: list[str] = []
        self.usage = Usage()
        self.finish: Finish = "stop"
        self._producer = producer
        self._on_text = on_text
        self._events = _EventSplitter()
        self._thinking = _ThinkSplitter()
        self._text: list[str] = []
        self._half_character = ""

    @abstractmethod
    def read_body(self, body: Json) -> None:
        """Take in a reply that came whole."""

    @abstractmethod
    def read_event(self, event: Json) -> None:
        """Take in one event of a stream, and set `done` if it is the last."""

    @abstractmethod
    def echo(self) -> object:
        """The JSON that must go back to this server with the message. Empty if there is none."""

    @abstractmethod
    def is_keep_alive(self, event: Json) -> bool:
        """Whether `event` adds nothing to the reply."""

    def continued(self, body: Json) -> Json:
        """The `body` of the request that began this paused reply, changed to ask for the rest."""
        return body

    def take_over(self, paused: Self) -> None:
        """Begin with all of the reply that `paused` has read, but not with its usage."""
        self._text, self.calls = [*paused._text], [*paused.calls]
        self.reasoning = [*paused.reasoning]

    def is_complete(self) -> bool:
        """Whether the stream so far holds a whole reply."""
        return self.has_finished

    @property
    def has_content(self) -> bool:
        """Whether any text or call has come."""
        return bool(self._text or self.calls or self._thinking.is_holding)

    def feed(self, piece: bytes) -> bool:
        """Take in the next bytes of the body, and tell whether they were more than a keep-alive."""
        events = self._events.feed(piece)
        if self._events.is_stream:
            return self._read_events(events)
        return bool(piece.strip())

    def close(self) -> Reply:
        """The reply, now that the body has ended."""
        self._read_events(self._events.close())
        if not self._events.is_stream:
            self.read_body(self._events.body())
        elif not self.is_complete():
            raise ended_early()
        return self._reply()

    def reply_in(self, failure: RequestError, request: Request) -> Reply | None:
        """The model's reply, if the server has put it inside an error."""
        return None

    def add_text(self, piece: str) -> None:
        """Add to the message's text."""
        piece, self._half_character = self._half_character + piece, ""
        if not piece.isascii():
            # A server that counts in UTF-16 may split an emoji between two events.
            if "\ud800" <= piece[-1] <= "\udbff":
                piece, self._half_character = piece[:-1], piece[-1]
            piece = piece.encode("utf-16-le", "surrogatepass").decode("utf-16-le", "replace")
        self._deliver(self._thinking.feed(piece) if self.has_think_tags else piece)

    def _read_events(self, events: list[bytes]) -> bool:
        has_progressed = False
        for data in events:
            if data == b"[DONE]":
                self.done = True
            elif not self.done:
                self.read_event(event := _document(data, malformed))
                has_progressed = has_progressed or not self.is_keep_alive(event)
        return has_progressed

    def _deliver(self, text: str) -> None:
        if text:
            self._text.append(text)
            if self._on_text is not None:
                self.has_streamed = True
                self._on_text(text)

    def _reply(self) -> Reply:
        self._deliver(self._thinking.close() + encodable(self._half_character))
        echo = self.echo()
        message = Message(
            role="assistant",
            text="".join(self._text),
            tool_calls=_finished(self.calls),
            reasoning="".join(self.reasoning) or self._thinking.thought,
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


class _EventSplitter:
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
        return self._whole_events() if self.is_stream else []

    def close(self) -> list[bytes]:
        """The data of a last event that lacks its blank line."""
        return self.feed(b"\n\n")

    def body(self) -> Json:
        """The document of a body that is not a stream."""
        failure = malformed if self._unread.startswith(b"{") else not_a_reply
        return _document(bytes(self._unread), failure)

    def _whole_events(self) -> list[bytes]:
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


def _document(data: bytes, failure: Callable[[str], RequestError]) -> Json:
    """The JSON object in `data`. Raises the error that it reports, or `failure` if it is no object."""
    text = data.decode(errors="replace")
    if not isinstance(document := json_or_text(text), dict):
        raise failure(text)
    raise_if_error(document)
    return document


class _ThinkSplitter:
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
