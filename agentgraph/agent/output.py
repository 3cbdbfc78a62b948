"""`response_format`: what to ask the model for, and how to read its reply."""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, Literal, get_origin

from pydantic import PydanticUserError, TypeAdapter, ValidationError
from pydantic_core import from_json, to_json

from agentgraph.errors import GraphError
from agentgraph.support.numbers import exact_json, with_digits
from agentgraph.tools import schemas

_FENCE = re.compile(r"```(?:json)?(.*)```", re.DOTALL | re.IGNORECASE)
_OPENING_FENCE = re.compile(r"\A\s*```(?:json)?", re.IGNORECASE)
_WRAPPER = "value"


@dataclass(frozen=True)
class Output:
    """`format` goes into the request. `parse` gives the output, or raises ValueError."""

    format: Literal["text", "json"] | dict[str, Any]
    parse: Callable[[str], Any]
    is_wrapped: bool = False

    def so_far(self, text: str) -> Any:
        """The JSON data that the start of a reply holds, unchecked, or None."""
        try:
            data = from_json(_OPENING_FENCE.sub("", text), allow_partial="trailing-strings")
        except ValueError:
            return None
        return data.get(_WRAPPER) if self.is_wrapped and isinstance(data, dict) else data


TEXT = Output("text", str)


def output_for(given: Any) -> Output:
    """The `Output` for any kind of `response_format`."""
    if given is str or (isinstance(given, str) and given == "text"):
        return TEXT
    if isinstance(given, str):
        if given == "json":
            return Output("json", lambda text: _plain(_json_in(text)))
        given = schemas.parsed(
            given, f'response_format={given[:20]!r} is neither "text" nor "json", and'
        )
    if schemas.is_schema(given):
        schema = schemas.checked_schema(given, "response_format")
        return _structured(schema, lambda data: schemas.fitting(schema, _plain(data)))
    if isinstance(given, type):
        return _for_class(given)
    if isinstance(given, Mapping | list):
        given = schemas.type_like(given)
    elif not get_origin(given):
        raise GraphError(
            f'response_format cannot be {given!r}. Give "text", "json", a type, a schema or an example dict.'
        )
    return _for_type(given)


def _for_type(given: Any) -> Output:
    try:
        adapter: TypeAdapter[Any] = TypeAdapter(schemas.for_pydantic(given))
        schema = schemas.schema_of(adapter)
        return _structured(
            schema, lambda data: _validated(adapter, with_digits(data, schema, float))
        )
    except PydanticUserError as error:
        raise GraphError(
            f"response_format must be JSON data. {str(error).splitlines()[0]}"
        ) from None


# Only classes, since `int | str == str | int`, and those validate differently.
_for_class = lru_cache(maxsize=256)(_for_type)


def _structured(schema: dict[str, Any], check: Callable[[Any], Any]) -> Output:
    if schema.get("type") == "object" or "properties" in schema:
        return Output(schema, lambda text: check(_json_in(text)))

    # Providers take only an object at the top.
    def parse(text: str) -> Any:
        data = _json_in(text)
        return check(
            data[_WRAPPER] if isinstance(data, dict) and list(data) == [_WRAPPER] else data
        )

    inner = {key: value for key, value in schema.items() if key != "$defs"}
    outer = {"type": "object", "properties": {_WRAPPER: inner}, "required": [_WRAPPER]}
    return Output(
        outer | {key: schema[key] for key in schema.keys() & {"$defs"}}, parse, is_wrapped=True
    )


def _json_in(text: str) -> Any:
    fenced = _FENCE.fullmatch(text.strip())
    try:
        from_json(text := fenced.group(1) if fenced else text, allow_inf_nan=False)  # is stricter
        return exact_json(text)
    except ValueError as error:
        raise ValueError(f"it is not valid JSON ({error})") from None


def _plain(data: Any) -> Any:
    return with_digits(data, {}, float)


def _validated(adapter: TypeAdapter[Any], data: Any) -> Any:
    try:
        return adapter.validate_json(to_json(data))
    except ValidationError as error:
        raise ValueError(schemas.complaints(error)) from None
