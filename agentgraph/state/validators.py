"""A state class's validators, taken apart so that a commit can run only those that it must."""

import inspect
from collections.abc import Callable, Iterator
from typing import Annotated, Any

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    Field,
    PlainValidator,
    WrapValidator,
)

_FIELD_VALIDATORS: dict[str, Callable[[Any], Any]] = {
    "after": AfterValidator,
    "before": BeforeValidator,
    "plain": PlainValidator,
    "wrap": WrapValidator,
}
_CONVERTING = ("function-before", "function-wrap", "function-plain", "json", "chain")
_TAKEN_AS_THEY_ARE = ("model", "dataclass")
_OWN_SCOPE = ("model", "dataclass", "typed-dict")


def can_take_apart(cls: type[BaseModel]) -> bool:
    """Whether validating each field alone and then calling `whole_checks` validates the model."""
    hooks = cls.__pydantic_decorators__
    return not (
        any(hook.info.mode != "after" for hook in hooks.model_validators.values())
        or hooks.root_validators
        or hooks.validators
        or hooks.model_serializers
        or hooks.field_serializers
        or cls.__pydantic_post_init__
        or cls.__pydantic_custom_init__
        or cls.model_config.get("extra") == "allow"
        or any(field.exclude or field.exclude_if for field in cls.model_fields.values())
        or _takes_info(cls.__pydantic_core_schema__, cls)
    )


def may_link_its_parts(cls: type) -> bool:
    """Whether a model or dataclass runs code that could keep one object in two places."""
    hooks = getattr(cls, "__pydantic_decorators__", None)
    return bool(
        hasattr(cls, "__post_init__")
        or getattr(cls, "__pydantic_post_init__", None)
        or getattr(cls, "__pydantic_custom_init__", None)
        or (hooks and (hooks.model_validators or hooks.root_validators or hooks.validators))
        or _takes_info(getattr(cls, "__pydantic_core_schema__", None), cls)
    )


def _takes_info(schema: Any, cls: type) -> bool:
    """Whether a validator of `cls` itself can see other fields through its `info`."""
    return any(part.get("type") == "with-info" for part in _own_parts(schema, cls, _OWN_SCOPE))


def takes_its_own_values(cls: type[BaseModel]) -> bool:
    """Whether the value of each field may be validated again, as it may not once it was converted."""
    return not cls.model_config.get("use_enum_values") and not any(
        part.get("type") in _CONVERTING or "serialization" in part
        for part in _own_parts(cls.__pydantic_core_schema__, cls, _TAKEN_AS_THEY_ARE)
    )


def _own_parts(schema: Any, cls: type, apart: tuple[str, ...]) -> Iterator[dict[str, Any]]:
    """The parts of a core schema, without those of other classes whose kind is `apart`."""
    if isinstance(schema, list | tuple):
        for part in schema:
            yield from _own_parts(part, cls, apart)
    elif isinstance(schema, dict) and (listed := list_in_log(schema)):
        yield from _own_parts(listed, cls, apart)
    elif isinstance(schema, dict) and (schema.get("type") not in apart or schema.get("cls") is cls):
        yield schema
        yield from _own_parts(list(schema.values()), cls, apart)


def list_in_log(schema: dict[str, Any]) -> Any:
    """If this is the core schema of a `Log`, that of the list as which it is stored."""
    is_log = schema.get("type") == "json-or-python" and "is_log" in schema.get("metadata", ())
    return schema["json_schema"]["schema"] if is_log else None


def holds_log(schema: Any) -> bool:
    """Whether there is a `Log` anywhere in a core schema."""
    if isinstance(schema, dict):
        return bool(list_in_log(schema)) or holds_log(list(schema.values()))
    return isinstance(schema, list | tuple) and any(map(holds_log, schema))


def field_hint(cls: type[BaseModel], name: str) -> Any:
    """A field's type, with all that validates it alone."""
    field = cls.model_fields[name]
    hint: Any = field.rebuild_annotation()
    if field.discriminator is not None:
        hint = Annotated[hint, Field(discriminator=field.discriminator)]
    for hook in cls.__pydantic_decorators__.field_validators.values():
        if {name, "*"}.intersection(hook.info.fields):
            hint = Annotated[hint, _FIELD_VALIDATORS[hook.info.mode](hook.func)]
    return hint


def whole_checks(cls: type[BaseModel]) -> list[Callable[[Any], Any]]:
    """The model validators, in order."""
    return [hook.func for hook in cls.__pydantic_decorators__.model_validators.values()]


def runs_code_as_made(cls: Any) -> bool:
    """Whether a model has code of its own that runs whenever one is made, or read from the journal."""
    post_init = inspect.unwrap(cls.model_post_init)
    is_own = post_init.__module__.partition(".")[0] != "pydantic"
    return is_own or bool(cls.__pydantic_custom_init__)
