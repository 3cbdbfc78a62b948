"""The syntax of a local model's replies: writing and reading tool calls, and the grammar for them.

The grammar is in llguidance's Lark dialect, and admits every reply that a request allows.
"""

import json
import re
import secrets
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from agentgraph.models.base import Request, callable_tools
from agentgraph.models.messages import ToolCall

_LEADING_TAG = re.compile(r"<[^<>\s]+>|\[[A-Z_]+\]")
_JSON_OPTIONS = {
    # Fixed spacing leaves more tokens forced, and no endless white space to get lost in.
    "whitespace_flexible": False,
    "item_separator": ", ",
    "key_separator": ": ",
    # Keywords that no grammar can express, such as uniqueItems, are left to the validator.
    "lenient": True,
    "coerce_one_of": True,
}
_ANY_TEXT = "/(?s:.*)/"
_COMBINING_KEYWORDS = {"allOf", "anyOf", "oneOf", "$ref", "patternProperties"}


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


def reply_grammar(request: Request, syntax: CallSyntax, special_ids: Mapping[str, int]) -> str:
    """The grammar for `request`. `special_ids` are the tokens that text cannot spell."""

    def literal(text: str) -> str:
        pieces = re.split(f"({'|'.join(map(re.escape, special_ids)) or '(?!)'})", text)
        return " ".join(
            f"<[{special_ids[p]}]>" if p in special_ids else to_json(p) for p in pieces if p
        )

    tools = callable_tools(request)
    answer = _answer(request, syntax)
    if not tools:
        return f"start: {answer}"

    marker = literal(syntax.marker)
    if request.tool_choice != "auto":
        rules = [f"start: {marker} calls"]
    elif request.response_format != "text":
        rules = [f"start: answer | {marker} calls", f"answer: {answer}"]
    elif syntax.marker in special_ids:
        rules = [f"start: TEXT | TEXT {marker} calls", f"TEXT: {_ANY_TEXT}"]
    else:
        # A lazy rule ends at the first marker, and from there only calls may follow.
        rules = ["start: TEXT | lead calls", f"lead[lazy]: TEXT {marker}", f"TEXT: {_ANY_TEXT}"]

    several = syntax.separator is not None and request.tool_choice in ("auto", "required")
    more = f"({literal(syntax.separator or '')} call)*" if several else ""
    opening = literal(syntax.opening.removeprefix(syntax.marker))
    rules.append(f"calls: {opening} call {more} {literal(syntax.closing)}")
    rules.append("call: " + " | ".join(f"call_{n}" for n in range(len(tools))))
    for n, tool in enumerate(tools):
        rules.append(f"call_{n}: {literal(tool.name + syntax.middle)} {_object(tool.parameters)}")
    return "\n".join(rules)


def _answer(request: Request, syntax: CallSyntax) -> str:
    if isinstance(request.response_format, dict):
        return _object(request.response_format)
    if request.response_format == "json":
        return _object({})
    if not request.tools:
        return _ANY_TEXT
    # Barred from the whole marker only, a model that wants to call writes a near miss of it.
    stem = re.match(r"\W*[^\W_]*", syntax.marker)
    barred = to_json(stem.group() if stem else syntax.marker)
    return f"TEXT\nTEXT: {_ANY_TEXT} & ~({_ANY_TEXT} {barred} {_ANY_TEXT})"


def _object(schema: dict[str, Any]) -> str:
    return "%json " + json.dumps({"type": "object", **_closed(schema), "x-guidance": _JSON_OPTIONS})


def _closed(schema: Any) -> Any:
    """`schema` without room for made-up keys in the objects that list their properties."""
    if not isinstance(schema, dict) or "allOf" in schema:
        return schema
    closed = dict(schema)
    for keyword in schema.keys() & {"properties", "$defs", "definitions"}:
        closed[keyword] = {name: _closed(part) for name, part in schema[keyword].items()}
    if "properties" not in schema:
        for keyword in schema.keys() & {"anyOf", "oneOf", "prefixItems"}:
            closed[keyword] = [_closed(part) for part in schema[keyword]]
    elif _COMBINING_KEYWORDS.isdisjoint(schema) and all(
        name in schema["properties"] for name in schema.get("required", ())
    ):
        closed.setdefault("additionalProperties", False)
    for keyword in schema.keys() & {"items", "additionalProperties"}:
        closed[keyword] = _closed(schema[keyword])
    return closed
