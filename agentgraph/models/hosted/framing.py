"""Splitting a response body into JSON documents."""

import json
import re

from agentgraph.models.hosted.failures import malformed, not_a_reply, raise_if_error
from agentgraph.models.hosted.wire import Json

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
