"""The grammar, in llguidance's Lark dialect, of every reply that a request allows."""

import json
import re
from collections.abc import Mapping, Sequence
from typing import Any

from agentgraph.models.base import Request, ToolSpec
from agentgraph.models.local.calls import CallSyntax, to_json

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


def callable_tools(request: Request) -> Sequence[ToolSpec]:
    """The tools that the request's `tool_choice` lets the model call."""
    if request.tool_choice in ("auto", "required"):
        return request.tools
    if request.tool_choice == "none":
        return ()
    return [tool for tool in request.tools if tool.name == request.tool_choice]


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
