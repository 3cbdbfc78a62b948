"""Turning one typed value into JSON and back, and proving that nothing is lost on the way."""

import dataclasses
from collections.abc import Iterable
from functools import cached_property
from types import NoneType
from typing import Any

from pydantic import BaseModel, ConfigDict, TypeAdapter, ValidationError
from pydantic_core import from_json, to_json

from agentgraph.errors import StateError
from agentgraph.state.details import (
    Details,
    detailed_fields,
    details_of,
    may_have_details,
    with_details,
)
from agentgraph.state.introspection import runs_code_as_made, unstorable_parts
from agentgraph.state.log import Log
from agentgraph.support.secrets import redact
from agentgraph.support.text import shorten

MAX_DEPTH = 100
_BYTES_AS_BASE64 = ConfigDict(ser_json_bytes="base64", val_json_bytes="base64")
_FIX = "Use JSON data of the declared type, and keep live objects and secrets in deps."


class Codec:
    """Stores values of one type. `name` is how errors speak of such a value.

    `is_whole` is for a run's whole state. All its fields count as set, so its details do not list any.
    """

    def __init__(
        self,
        hint: Any,
        name: str,
        config: ConfigDict = _BYTES_AS_BASE64,
        is_whole: bool = False,
        deepest: int = MAX_DEPTH,
    ) -> None:
        self._is_whole = is_whole
        self._deepest = deepest
        self._bare = (
            hint if hint in (str, int, bool, NoneType) and config is _BYTES_AS_BASE64 else None
        )
        self._has_details = bool(detailed_fields(hint)) if is_whole else may_have_details(hint)
        self.hint = hint
        self.name = name
        # Inside a list any type takes a config, even one that brings its own.
        self._adapter: TypeAdapter[list[Any]] = TypeAdapter(list[hint], config=config)
        self._validator = self._adapter.validator
        self._serializer = self._adapter.serializer

    @cached_property
    def json_schema(self) -> dict[str, Any]:
        """The JSON schema of a stored value."""
        return self._schema(by_alias=False)

    @cached_property
    def senders_schema(self) -> dict[str, Any]:
        """`json_schema`, for JSON from outside, in which fields may go by their aliases."""
        if (aliased := self._schema(by_alias=True, prefix="Aliased")) == self._schema(
            False, "Aliased"
        ):
            return self.json_schema
        own = dict(self.json_schema)
        definitions = own.pop("$defs", {}) | aliased.pop("$defs", {})
        return {"anyOf": [aliased, own], "$defs": definitions}

    def _schema(self, by_alias: bool, prefix: str = "") -> dict[str, Any]:
        listed = self._adapter.json_schema(
            by_alias=by_alias, ref_template=f"#/$defs/{prefix}{{model}}"
        )
        definitions = {prefix + name: part for name, part in listed.get("$defs", {}).items()}
        return listed["items"] | ({"$defs": definitions} if definitions else {})  # type: ignore[no-any-return]

    @property
    def core_schema(self) -> Any:
        """How pydantic validates a list of these values."""
        return self._adapter.core_schema

    @cached_property
    def unstorable(self) -> list[str]:
        """Each part of the type that could never be stored and read back, with its fix."""
        return unstorable_parts(self.core_schema, self.name)

    @cached_property
    def unreadable(self) -> list[str]:
        """`unstorable`, for a value that arrives as JSON and is only read."""
        return unstorable_parts(self.core_schema, self.name, is_written=False)

    def details(self, value: Any) -> Details:
        """What the JSON of a valid value does not say."""
        return details_of(value, self.name, not self._is_whole) if self._has_details else {}

    def round_trip(self, value: Any) -> tuple[Any, Any]:
        """Validate `value`, and give it as it comes back from JSON, along with that JSON."""
        if type(value) is self._bare and _is_its_own_json(value):
            return value, value
        try:
            valid = self._validator.validate_python([value], by_alias=False, by_name=True)
        except ValidationError as error:
            raise self._invalid(error) from None
        decoded, data = self._through_json(valid)
        if valid != decoded:
            # A model that was edited in place meets its validators only now, and they may tidy it.
            # What they make of it must then be stable.
            self._refuse_loss(valid, decoded, tidy=True)
            valid, (decoded, data) = decoded, self._through_json(decoded)
            self._refuse_loss(valid, decoded, tidy=False)
        return decoded[0], data[0]

    def _through_json(self, values: list[Any]) -> tuple[list[Any], list[Any]]:
        try:
            text = self._serializer.to_json(values, by_alias=False, round_trip=True, warnings=False)
            data = from_json(text, allow_inf_nan=False)
        except (ValueError, TypeError) as error:
            raise StateError(f"{self.name} cannot be stored: {error}. {_FIX}") from None
        if len(text) > 2 * self._deepest and text.count(b"[") + text.count(b"{") > self._deepest:
            check_depth(data[0], self.name, self._deepest)
        try:
            (decoded,) = self._validator.validate_json(text, by_alias=False, by_name=True)
        except ValidationError as error:
            raise self._invalid(error, " once it is stored as JSON") from None
        return [
            with_details(decoded, self.details(values[0])) if self._has_details else decoded
        ], data

    def _refuse_loss(self, values: list[Any], decoded: list[Any], tidy: bool) -> None:
        if loss := _first_loss(values[0], decoded[0], self.name, tidy):
            raise StateError(redact(f"{loss} from the journal. {_FIX}"))

    def decode(
        self,
        data: Any,
        details: Details | None = None,
        *,
        strict: bool | None = None,
        by_alias: bool = False,
    ) -> Any:
        """The value that the JSON `data` stands for."""
        try:
            (value,) = self._validator.validate_json(
                to_json([data]), strict=strict, by_alias=by_alias, by_name=True
            )
        except ValidationError as error:
            raise self._invalid(error) from None
        return with_details(value, details)

    def _invalid(self, error: ValidationError, when: str = "") -> StateError:
        problems = [
            f"{'.'.join(map(str, (self.name, *problem['loc'][1:])))} is invalid{when}: "
            + problem["msg"]
            + (" (NaN and infinity become null)" if when and problem["input"] is None else "")
            for problem in error.errors()[:5]
        ]
        return StateError(redact("; ".join(problems)))


def _is_its_own_json(value: str | int | None) -> bool:
    return value.isascii() if isinstance(value, str) else -(2**63) < (value or 0) < 2**63


def check_depth(data: Any, name: str, deepest: int = MAX_DEPTH) -> None:
    """Refuse JSON that nests deeper than the journal allows."""
    level = [data]
    for _ in range(deepest):
        level = [
            item
            for value in level
            if type(value) in (list, dict)
            for item in (value.values() if type(value) is dict else value)
        ]
        if not level:
            return
    if any(type(value) in (list, dict) for value in level):
        raise StateError(f"{name} nests deeper than the limit of {MAX_DEPTH} levels. Flatten it.")


def _first_loss(value: Any, decoded: Any, where: str, tidy: bool) -> str | None:
    """Where and how `decoded` differs from `value`."""
    parts = _paired_parts(value, decoded, where) if type(value) is type(decoded) else None
    if parts is None:
        if value == decoded:
            return None
        return f"{where} is {_describe(value)}, which would come back as {_describe(decoded)}"
    loss = next(filter(None, (_first_loss(*part, tidy) for part in parts)), None)
    if (
        loss
        and tidy
        and isinstance(value, BaseModel)
        and not (value.__pydantic_private__ or runs_code_as_made(type(value)))
    ):
        try:
            tidied = value.model_validate(dict(value), by_alias=False, by_name=True)
        except ValidationError:
            return loss
        return _first_loss(tidied, decoded, where, tidy=False)
    return loss


def _paired_parts(value: Any, decoded: Any, where: str) -> Iterable[tuple[Any, Any, str]] | None:
    if isinstance(value, list | tuple | Log) and len(value) == len(decoded):
        return ((item, decoded[i], f"{where}[{i}]") for i, item in enumerate(value))
    if isinstance(value, dict) and value.keys() == decoded.keys():
        return ((item, decoded[key], f"{where}[{key!r}]") for key, item in value.items())
    if isinstance(value, BaseModel):
        names = [*dict(value), *(value.__pydantic_private__ or ())]
    elif dataclasses.is_dataclass(value):
        names = [field.name for field in dataclasses.fields(value)]
    else:
        return None
    return ((getattr(value, n), getattr(decoded, n, None), f"{where}.{n}") for n in names)


def _describe(value: Any) -> str:
    return f"the {type(value).__name__} {shorten(redact(repr(value)), 60)}"
