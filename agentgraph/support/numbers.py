"""Numbers in JSON from outside, with the digits that a float would lose."""

import json
from collections.abc import Callable, Iterator
from decimal import Decimal, InvalidOperation
from math import isfinite
from typing import Any

_MOST_DIGITS = 1000


class _Written(float):
    """A float whose text is kept, since pydantic makes a `Decimal` from that: 10.50 stays 10.50."""

    text: str

    def __str__(self) -> str:
        return self.text


def exact_json(text: str | bytes) -> Any:
    """JSON data in which a number that no float stands for is a `Decimal`. Raises ValueError."""
    return json.loads(text, parse_float=_number)


def _number(text: str) -> float | Decimal:
    if repr(near := float(text)) == text:
        return near
    try:
        exact = Decimal(text)
    except InvalidOperation:
        exact = None
    if exact is None or not isfinite(near) or max(len(text), -exact.adjusted()) > _MOST_DIGITS:
        raise ValueError(f"the number {text[:30]} is out of range")
    if Decimal(repr(near)) != exact:
        return exact
    written = _Written(near)
    written.text = text
    return written


def with_digits(data: Any, schema: dict[str, Any], untyped: Callable[[Decimal], Any]) -> Any:
    """What `exact_json` gave, as plain JSON for a reader with this JSON schema.

    A long number becomes a string where the reader takes both, as a `Decimal` does, and a float
    where it takes only numbers. Anywhere else it becomes what `untyped` makes of it.
    """

    def options(part: Any, seen: tuple[str, ...] = ()) -> Iterator[dict[str, Any]]:
        if isinstance(part, dict):
            yield part
            if (ref := part.get("$ref")) and ref not in seen:
                named = schema.get("$defs", {}).get(ref.rpartition("/")[2])
                yield from options(named, (*seen, ref))
            for member in [*part.get("anyOf", ()), *part.get("oneOf", ())]:
                yield from options(member, seen)

    def plain(value: Any, parts: list[Any]) -> Any:
        if not isinstance(value, dict | list | Decimal):
            return float(value) if isinstance(value, float) else value
        found = {id(option): option for part in parts for option in options(part)}.values()
        if isinstance(value, dict):
            return {
                key: plain(item, [_member(o, key) for o in found]) for key, item in value.items()
            }
        if isinstance(value, list):
            return [plain(item, [_item(o, i) for o in found]) for i, item in enumerate(value)]
        kinds = [option.get("type") for option in found]
        if "number" not in kinds:
            return untyped(value)
        return str(value) if "string" in kinds else float(value)

    return plain(data, [schema])


def _member(schema: dict[str, Any], key: str) -> Any:
    return schema.get("properties", {}).get(key, schema.get("additionalProperties"))


def _item(schema: dict[str, Any], index: int) -> Any:
    first = schema.get("prefixItems", ())
    return first[index] if index < len(first) else schema.get("items")
