"""How tool calls are spelt in a model's text: writing them, reading them and hiding them."""

import json
import re
import secrets
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from agentgraph.models.messages import ToolCall

_LEADING_TAG = re.compile(r"<[^<>\s]+>|\[[A-Z_]+\]")


@dataclass(frozen=True)
class CallSyntax:
    """Calls read `opening NAME middle ARGUMENTS (separator NAME middle ARGUMENTS)* closing`.

    `separator` is None for a model that makes one call at a time.
    """

    opening: str
    middle: str
    separator: str | None
    closing: str

    @property
    def marker(self) -> str:
        """The start of `opening` that tells calls from text."""
        tag = _LEADING_TAG.match(self.opening)
        return tag.group() if tag else self.opening

    def write(self, calls: Sequence[tuple[str, Any]]) -> str:
        """The text of these names with their arguments."""
        parts = (name + self.middle + to_json(arguments) for name, arguments in calls)
        return self.opening + (self.separator or "").join(parts) + self.closing

    def read(self, text: str) -> tuple[ToolCall, ...]:
        """The calls in `text`, which the grammar has held to this syntax."""
        calls = []
        position = len(self.opening)
        while True:
            name_end = text.index(self.middle, position)
            start = name_end + len(self.middle)
            _, end = json.JSONDecoder().raw_decode(text, start)
            call_id = f"call_{secrets.token_hex(6)}"
            calls.append(ToolCall(call_id, text[position:name_end], text[start:end]))
            if self.separator is None or not text.startswith(self.separator, end):
                return tuple(calls)
            position = end + len(self.separator)

    def before_repeat(self, text: str) -> tuple[ToolCall, ...]:
        """The calls in unfinished `text` before one that repeats another, or none if none does.

        A small model that has repeated a call goes on repeating it until its tokens run out.
        """
        if self.separator is None or self.separator not in text:
            return ()
        try:
            *earlier, last = self.read(text.rpartition(self.separator)[0])
        except ValueError:  # the separator's characters came inside some arguments
            return ()
        is_repeat = any((c.name, c.arguments) == (last.name, last.arguments) for c in earlier)
        return tuple(earlier) if is_repeat else ()


GENERIC_SYNTAX = CallSyntax(
    opening='<tool_call>[{"name": "',
    middle='", "arguments": ',
    separator='}, {"name": "',
    closing="}]</tool_call>",
)


def to_json(value: Any) -> str:
    """JSON in the one spelling that prompts and grammars share, so the cache matches both."""
    return json.dumps(value, ensure_ascii=False)


class ReplySplitter:
    """Divides a reply, as it arrives, into `text` and the `markup` that starts at `marker`.

    Without a marker it is all text. The text has no white space at either end.
    """

    def __init__(self, marker: str | None) -> None:
        self._marker = marker
        self._held = ""
        self.text = ""
        self.markup = ""

    def feed(self, piece: str) -> str:
        """Take the next piece, and give what is now certain to be text."""
        if self.markup:
            self.markup += piece
            return ""
        self._held += piece
        if self._marker and self._marker in self._held:
            self._held, marker, rest = self._held.partition(self._marker)
            self.markup = marker + rest
            return self.flush()
        return self._release(len(self._held) - self._marker_start_length())

    def flush(self) -> str:
        """Give the text that was held back in case it began a marker."""
        return self._release(len(self._held))

    def _marker_start_length(self) -> int:
        marker = self._marker or ""
        return max((n for n in range(len(marker)) if self._held.endswith(marker[:n])), default=0)

    def _release(self, length: int) -> str:
        certain = self._held[:length].rstrip()
        self._held = self._held[len(certain) :]
        if not self.text:
            certain = certain.lstrip()
        self.text += certain
        return certain
