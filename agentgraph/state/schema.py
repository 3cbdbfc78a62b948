"""JSON schemas: whether data fits one, and whether it means the same under another."""

import re
from collections.abc import Callable, Iterator
from datetime import date, datetime, time, timedelta
from fractions import Fraction
from functools import cache, partial
from typing import Any
from uuid import UUID

from pydantic import TypeAdapter

Schema = dict[str, Any]
_FORMATS = {"date": date, "date-time": datetime, "time": time, "duration": timedelta, "uuid": UUID}
_ANYTHING: Schema = {}
_BOOLEAN = {"type": "boolean"}
_STRUCTURE = {"type", "format", "$ref", "enum", "const", "required"}
_NAMED = {"properties", "$defs"}
_NESTED = {"items", "additionalProperties"}
_LISTED = {"anyOf", "oneOf", "prefixItems"}


def load_validator() -> None:
    """Import what `violation` needs. That can take seconds, so servers and workers do it first."""
    violation({}, None)


def violation(schema: Schema, data: Any) -> str | None:
    """The main way in which `data` breaks `schema`, if any."""
    if (
        type(data) is bool
        and any(s == _BOOLEAN for s in (schema, *schema.get("anyOf", ())))
        and len(schema.keys() - {"$defs"}) == 1
    ):
        return None  # the commonest answer, which should not wait for jsonschema to load
    from jsonschema import Draft202012Validator, validators
    from jsonschema.exceptions import best_match
    from referencing import Registry

    cls = _in_decimals(validators.validator_for(schema, default=Draft202012Validator))
    # An empty registry, or a reference in the schema would be fetched from the network.
    error = best_match(
        cls(schema, registry=Registry(), format_checker=_formats()).iter_errors(data)
    )
    if error is None:
        return None
    where = ".".join(map(str, error.absolute_path))
    message = "; ".join(option.message for option in error.context or ()) or error.message
    return f"{where}: {message}" if where else message


@cache
def _in_decimals(cls: Any) -> Any:
    """A validator for which 19.99 is a multiple of 0.01, as it is not in floats."""
    from jsonschema import ValidationError, validators

    def multiple_of(validator: Any, step: Any, value: Any, _: Any) -> Iterator[ValidationError]:
        if validator.is_type(value, "number") and Fraction(str(value)) % Fraction(str(step)):
            yield ValidationError(f"{value!r} is not a multiple of {step}")

    return validators.extend(cls, {"multipleOf": multiple_of})  # type: ignore[no-untyped-call]


@cache
def _formats() -> Any:
    """Checks of the formats that pydantic writes into a schema, by pydantic's own parsers."""
    from jsonschema import FormatChecker

    checker = FormatChecker(formats=())
    for name, hint in _FORMATS.items():
        adapter: TypeAdapter[Any] = TypeAdapter(hint)
        checker.checks(name, raises=ValueError)(partial(_parses, name, adapter.validate_strings))
    return checker


def _parses(format: str, parse: Callable[[str], Any], value: object) -> bool:
    if not isinstance(value, str):
        return True
    # pydantic would take a bare number for the seconds since 1970.
    is_dated = not format.startswith("date") or re.match(r"\d{4}-\d\d-\d\d", value) is not None
    return is_dated and parse(value) is not None


def outline(schema: Schema) -> Schema:
    """`schema` without titles, defaults and bounds: only what `incompatibilities` reads."""
    kept: Schema = {}
    for key, value in schema.items():
        if key in _STRUCTURE:
            kept[key] = value
        elif key in _NAMED:
            kept[key] = {name: outline(part) for name, part in value.items()}
        elif key in _LISTED:
            kept[key] = [outline(part) for part in value]
        elif key in _NESTED and isinstance(value, dict):
            kept[key] = outline(value)
    return kept


def incompatibilities(old: Schema, new: Schema) -> list[str]:
    """Each field of `old` that `new` drops or retypes, and each that it adds without a default."""
    comparing: set[tuple[int, int]] = set()

    def compare(before: Schema, after: Schema, path: str) -> list[str]:
        if (pair := (id(before), id(after))) in comparing or not after:
            return []
        comparing.add(pair)
        found: list[str] = []
        candidates = list(_alternatives(after, new))
        for option in _alternatives(before, old):
            matches = [list(parts(option, c, path)) for c in candidates if _same_kind(option, c)]
            if not matches:
                found = [f"field {path!r} changed from {_name(before, old)} to {_name(after, new)}"]
                break
            found.extend(sorted(matches, key=len)[0])
        if found:
            comparing.remove(pair)
        return found

    def parts(before: Schema, after: Schema, path: str) -> Iterator[str]:
        dot = f"{path}." if path else ""
        had, has = before.get("properties", {}), after.get("properties", {})
        added = [name for name in has if name not in had]
        for name, field in had.items():
            if name in has:
                yield from compare(field, has[name], dot + name)
            else:
                hint = f" (new: {', '.join(map(repr, added))})" if added else ""
                yield f"field {dot + name!r} was removed or renamed{hint}"
        for name in added:
            if name in after.get("required", ()):
                yield f"field {dot + name!r} is new and has no default"
        for key in sorted(_NESTED & after.keys()):
            yield from compare(before.get(key, _ANYTHING), after[key], f"{path}[]")
        for i, pair in enumerate(
            zip(before.get("prefixItems", ()), after.get("prefixItems", ()), strict=False)
        ):
            yield from compare(*pair, f"{path}[{i}]")

    return compare(old, new, "")


def _alternatives(schema: Schema, root: Schema) -> Iterator[Schema]:
    if "$ref" in schema:
        yield from _alternatives(root["$defs"][schema["$ref"].rpartition("/")[2]], root)
    elif options := schema.get("anyOf") or schema.get("oneOf"):
        for option in options:
            yield from _alternatives(option, root)
    else:
        yield schema


def _values(schema: Schema) -> list[Any] | None:
    return [schema["const"]] if "const" in schema else schema.get("enum")


def _same_kind(before: Schema, after: Schema) -> bool:
    if not after:
        return True
    if (allowed := _values(after)) is not None:
        had = _values(before)
        return had is not None and all(value in allowed for value in had)
    return all(before.get(key) == after.get(key) for key in ("type", "format"))


def _name(schema: Schema, root: Schema) -> str:
    return " or ".join(
        str(_values(option) or option.get("format") or option.get("type", "anything"))
        for option in _alternatives(schema, root)
    )
