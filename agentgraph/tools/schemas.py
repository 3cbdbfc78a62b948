"""JSON schemas for models to read, and types from the ways in which users describe data."""

import json
import math
import re
import sys
import typing
from collections.abc import Mapping
from types import UnionType
from typing import Annotated, Any, Union, get_args, get_origin, get_type_hints

import typing_extensions
from pydantic import TypeAdapter, ValidationError, WithJsonSchema
from pydantic.json_schema import GenerateJsonSchema

from agentgraph.errors import GraphError
from agentgraph.state.schema import violation

JSON_TYPES: dict[str, Any] = {
    "string": str,
    "integer": int,
    "number": float,
    "boolean": bool,
    "array": list[Any],
    "object": dict[str, Any],
    "null": None,
}
# A whole number stays an int, so that the function can still count with it.
_NUMBER = Annotated[int | float, WithJsonSchema({"type": "number"})]
_SURE_KEYWORDS = {"$schema", "$ref", "$defs", "anyOf", "oneOf", "allOf"}
_KEYWORDS = _SURE_KEYWORDS | {
    *("type", "properties", "required", "additionalProperties", "title", "description", "items"),
    *("enum", "minimum", "maximum", "minItems", "maxItems", "minLength", "maxLength", "pattern"),
}


class _WithoutFieldTitles(GenerateJsonSchema):
    def field_title_should_be_set(self, schema: Any) -> bool:
        return False

    def default_schema(self, schema: Any) -> dict[str, Any]:
        made, default = super().default_schema(schema), schema.get("default")
        # Within a list, pydantic would write an infinity as null.
        if isinstance(default, list | tuple | dict) and _has_infinite(default):
            made.pop("default", None)
        return made


def schema_of(adapter: TypeAdapter[Any]) -> dict[str, Any]:
    """The schema of a type, without the titles that only repeat names."""
    schema = adapter.json_schema(schema_generator=_WithoutFieldTitles)
    if "$ref" in schema:  # a recursive model
        schema |= schema["$defs"][schema.pop("$ref").rpartition("/")[2]]
    schema.pop("title", None)
    return _finite(schema)  # type: ignore[no-any-return]


def _finite(schema: Any) -> Any:
    """`schema` without the defaults and bounds that hold an infinity or a NaN, which JSON lacks."""
    if isinstance(schema, list):
        return [_finite(part) for part in schema if not _is_infinite(part)]
    if not isinstance(schema, dict):
        return schema
    return {
        key: _finite(part)
        for key, part in schema.items()
        if not (_has_infinite(part) if key == "default" else _is_infinite(part))
    }


def _has_infinite(value: Any) -> bool:
    if isinstance(value, list | tuple | dict):
        return any(map(_has_infinite, value.values() if isinstance(value, dict) else value))
    return _is_infinite(value)


def _is_infinite(value: Any) -> bool:
    return isinstance(value, float) and not math.isfinite(value)


def is_schema(value: Any) -> bool:
    """Whether a dict is a JSON schema, and not an example that happens to have a `type`."""
    if not isinstance(value, Mapping):
        return False
    if _SURE_KEYWORDS & value.keys():
        return True
    kind, properties = value.get("type"), value.get("properties")
    if kind in (None, "object") and isinstance(properties, Mapping) and properties:
        return all(isinstance(part, Mapping | bool) for part in properties.values())
    return isinstance(kind, str) and kind in JSON_TYPES and value.keys() <= _KEYWORDS


def checked_schema(schema: Mapping[str, Any], owner: str, is_ours: bool = True) -> dict[str, Any]:
    """A copy of a user's schema, if it is a valid one that refers to nothing outside itself.

    The patterns of one that `is_ours` to enforce must be ones that Python can read.
    """
    from jsonschema import Draft202012Validator, SchemaError, validators
    from referencing import Registry
    from referencing.exceptions import Unresolvable
    from referencing.jsonschema import DRAFT202012

    try:
        text = json.dumps(_finite(dict(schema)))
        copy: dict[str, Any] = json.loads(text)
        cls: Any = validators.validator_for(copy, default=Draft202012Validator)
        cls.check_schema(copy, format_checker=cls.FORMAT_CHECKER if is_ours else None)
    except (SchemaError, TypeError) as error:
        raise GraphError(
            f"{owner} is no valid JSON schema: {getattr(error, 'message', error)}."
        ) from None
    if text.count('"$ref": "') != text.count('"$ref": "#'):
        raise GraphError(f"{owner} refers to another document. Put that schema under $defs.")
    resolver = Registry().resolver_with_root(DRAFT202012.create_resource(copy))
    for reference in map(json.loads, re.findall(r'"\$ref": ("#(?:[^"\\]|\\.)*")', text)):
        try:
            resolver.lookup(reference)
        except Unresolvable:
            raise GraphError(f"{owner} refers to {reference!r}, which it lacks.") from None
    return copy


def parsed(text: str, owner: str) -> Any:
    """The JSON in a string that a user gave in the place of a dict."""
    try:
        return json.loads(text)
    except ValueError as error:
        raise GraphError(f"{owner} is a string that holds no JSON ({error}).") from None


def type_like(example: Any, name: str = "Example") -> Any:
    """The type of values that look like `example`."""
    if isinstance(example, Mapping):
        fields = {key: type_like(value, f"{name}_{key}") for key, value in example.items()}
        return _typed_dict(name, fields) if fields else dict[str, Any]
    if isinstance(example, list | tuple):
        if any(type(item) is float for item in example):
            return list[float]
        return list[type_like(example[0], name) if example else Any]  # type: ignore[misc]
    return Any if example is None else _NUMBER if type(example) is int else type(example)


def fields_of(typed_dict: Any, unset: Any) -> dict[str, tuple[Any, Any, None]]:
    """The type of each key of a `TypedDict`, and `unset` as the default of the optional ones."""
    fields = {}
    for name, hint in get_type_hints(typed_dict, include_extras=True).items():
        mark = get_origin(hint)
        is_optional = mark is typing.NotRequired or (
            mark is not typing.Required and name in typed_dict.__optional_keys__
        )
        hint = get_args(hint)[0] if mark in (typing.Required, typing.NotRequired) else hint
        fields[name] = hint, unset if is_optional else ..., None
    return fields


def for_pydantic(hint: Any, within: tuple[Any, ...] = ()) -> Any:
    """`hint` with each `typing.TypedDict` replaced, since pydantic refuses those before Python 3.12."""
    if sys.version_info < (3, 12) and typing.is_typeddict(hint) and hint not in within:
        fields = {
            name: for_pydantic(field, (*within, hint))
            for name, field in get_type_hints(hint, include_extras=True).items()
        }
        optional = {name: typing.NotRequired[fields[name]] for name in hint.__optional_keys__}
        return _typed_dict(hint.__name__, fields | optional)
    arguments = tuple(for_pydantic(part, within) for part in get_args(hint))
    if arguments == get_args(hint):
        return hint
    origin: Any = Union if get_origin(hint) is UnionType else get_origin(hint)
    return origin[arguments[0] if len(arguments) == 1 else arguments]


def _typed_dict(name: str, fields: dict[str, Any]) -> Any:
    return typing_extensions.TypedDict(name, fields)  # type: ignore[operator]


def complaints(error: ValidationError) -> str:
    """A validation error in words that a model can act on."""
    return "; ".join(
        f"{'.'.join(map(str, problem['loc']))}: {problem['msg']}".removeprefix(": ")
        for problem in error.errors()[:10]
    )


def fitting(schema: dict[str, Any], data: Any) -> Any:
    """`data`, if it fits `schema`. Raises ValueError if not."""
    if problem := violation(schema, data):
        raise ValueError(problem)
    return data
