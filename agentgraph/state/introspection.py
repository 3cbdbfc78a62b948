"""What pydantic knows of a type: which parts can be validated alone, and which can never be stored."""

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
from pydantic_core import SchemaSerializer, SchemaValidator, core_schema

_FIELD_VALIDATORS: dict[str, Callable[[Any], Any]] = {
    "after": AfterValidator,
    "before": BeforeValidator,
    "plain": PlainValidator,
    "wrap": WrapValidator,
}
_TAKEN_AS_THEY_ARE = ("model", "dataclass")
_OWN_SCOPE = ("model", "dataclass", "typed-dict")
_Schema = dict[str, Any]
_CONVERTERS = ("function-before", "function-wrap", "function-plain")
_RECORDS = ("model", "dataclass", "typed-dict", "named-tuple")
_NOT_TEXT = (*_RECORDS, "tuple", "frozenset", "none")
_INNER = ("schema", "lax_schema", "json_schema", "items_schema", "values_schema")
_KEY_FIX = "Use keys such as str, int or a StrEnum, or a list of records in the place of the dict."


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


def can_validate_again(cls: type[BaseModel]) -> bool:
    """Whether a field's valid value is valid input too. After a converting validator it may not be."""
    return not cls.model_config.get("use_enum_values") and not any(
        part.get("type") in (*_CONVERTERS, "json", "chain") or "serialization" in part
        for part in _own_parts(cls.__pydantic_core_schema__, cls, _TAKEN_AS_THEY_ARE)
    )


def _own_parts(schema: Any, cls: type, apart: tuple[str, ...]) -> Iterator[dict[str, Any]]:
    """Walk a core schema, but not into classes other than `cls` whose schema type is in `apart`."""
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


def unstorable_parts(schema: Any, name: str, is_written: bool = True) -> list[str]:
    """A sentence, with the fix, for each part of a core schema that can never be stored and read back.

    Whatever may work passes: a union with one member that can be stored, and a part that the user's
    own validator or serializer converts. `Codec` checks each value as it is written.

    An answer or an event arrives as JSON, so its type need only be read: it is not `is_written`.
    """
    return list(dict.fromkeys(_Search(is_written).problems(schema, name)))


class _Search:
    """One walk through a core schema, for `unstorable_parts`."""

    def __init__(self, is_written: bool) -> None:
        self._is_written = is_written
        self._definitions: dict[str, _Schema] = {}
        self._found: dict[str, list[str]] = {}

    def problems(self, schema: _Schema, where: str, may_be_blank: bool = False) -> Iterator[str]:
        """A secret that `may_be_blank`, as None or by default, passes: an empty one can be stored."""
        schema = list_in_log(schema) or schema
        kind = schema["type"]
        self._definitions |= {part["ref"]: part for part in schema.get("definitions", ())}
        if _has_users_code(schema):
            return
        if kind == "definition-ref":
            if (ref := schema["schema_ref"]) not in self._found:
                self._found[ref] = []  # a type may hold itself
                self._found[ref] = list(self.problems(self._definitions[ref], where))
            yield from self._found[ref]
        elif problem := self._own_problem(schema, may_be_blank):
            yield f"{where} {problem}"
        elif "choices" in schema:
            each = [list(self.problems(member, where)) for member in _members(schema)]
            yield from each[0] if all(each) else ()
        elif kind in ("model-fields", "dataclass-args", "typed-dict", "named-tuple"):
            for name, field in fields_of(schema):
                yield from self._field_problems(field, f"{where}.{name}")
        else:
            has_blank_default = "default" in schema and not schema["default"]
            may_be_blank = may_be_blank or kind == "nullable" or has_blank_default
            for key in _INNER:
                inner = schema.get(key, [])
                for part in inner if isinstance(inner, list) else [inner]:
                    yield from self.problems(part, where, may_be_blank and key in _INNER[:3])

    def _field_problems(self, field: _Schema, where: str) -> Iterator[str]:
        is_optional = field.get("required") is False
        if field.get("serialization_exclude") or field.get("init_only"):
            if self._is_written and not is_optional and field["schema"]["type"] != "default":
                yield f"{where} is required, but left out of the JSON. Give it a default, or store it."
        elif not (is_optional and field["schema"]["type"] == "generator"):  # as in SDKs' messages
            yield from self.problems(field["schema"], where)

    def _own_problem(self, schema: _Schema, may_be_blank: bool) -> str | None:
        kind = schema["type"]
        if kind in ("is-instance", "is-subclass", "callable"):
            return "is not JSON data. Store a class by its name, and move live objects to deps."
        if kind in ("enum", "literal") and not _has_storable_member(schema):
            return (
                "has no member that comes back from JSON. Use strings or numbers as the values, "
                "and in a Literal, the members of a StrEnum or IntEnum."
            )
        if "keys_schema" in schema and not self._can_be_key(schema["keys_schema"]):
            return f"has keys that do not come back from JSON, where a key is text. {_KEY_FIX}"
        if kind in ("set", "frozenset") and self._is_unhashable(schema.get("items_schema")):
            return "is a set of items that cannot be hashed. Use a list, or frozen items."
        return self._problem_in_writing(schema, may_be_blank) if self._is_written else None

    def _problem_in_writing(self, schema: _Schema, may_be_blank: bool) -> str | None:
        if schema["type"] == "generator":
            return "is an iterator, which can be read only once. Declare a list."
        if schema.get("cls") is BaseModel:
            return "is a bare BaseModel, which has no fields. Name the model, or a union of models."
        serializer = schema.get("serialization", {}).get("function")
        if "_serialize_secret" in getattr(serializer, "__name__", "") and not may_be_blank:
            return "is a secret, which is never stored. Keep it in deps."
        if (
            schema["type"] == "dataclass"
            and schema.get("config", {}).get("extra_fields_behavior") == "forbid"
        ):
            for name, field in fields_of(schema["schema"]):
                if field.get("init") is False and not field.get("serialization_exclude"):
                    return f"has the field {name} with init=False. Make it a plain field or a property."
        return None

    def _resolved(self, schema: _Schema) -> _Schema:
        """The schema that a value meets first."""
        while schema["type"] in ("definition-ref", "function-after", "nullable"):
            schema = schema.get("schema") or self._definitions[schema["schema_ref"]]
        return schema

    def _can_be_key(self, schema: _Schema) -> bool:
        if _has_users_code(schema) or _has_users_code(schema := self._resolved(schema)):
            return True
        if "choices" in schema:
            return any(map(self._can_be_key, _members(schema)))
        if schema["type"] in ("enum", "literal"):
            return _has_storable_member(schema, as_key=True)
        if schema["type"] in _RECORDS and _has_users_code(schema.get("schema", schema)):
            return True
        return schema["type"] not in _NOT_TEXT or (
            bool(schema.get("root_model")) and not self._is_written
        )

    def _is_unhashable(self, schema: _Schema | None) -> bool:
        if schema is None or schema["type"] == "function-after":
            return False
        schema = self._resolved(schema)
        if schema["type"] in ("model", "dataclass"):
            return schema["cls"].__hash__ is None
        return schema["type"] in ("list", "dict", "set", "typed-dict")


def _has_users_code(schema: _Schema) -> bool:
    """Whether a function that is not pydantic's own may turn this part into other JSON."""
    functions = [schema.get("serialization", {}).get("function")]
    if schema["type"] in _CONVERTERS:
        functions.append(schema["function"]["function"])
    modules = [getattr(getattr(f, "func", f), "__module__", None) or "" for f in functions if f]
    return bool(schema.get("custom_init")) or any(m.split(".")[0] != "pydantic" for m in modules)


def _members(union: _Schema) -> list[_Schema]:
    choices = union["choices"]
    choices = choices.values() if isinstance(choices, dict) else choices
    return [choice[0] if isinstance(choice, tuple) else choice for choice in choices]


def fields_of(schema: _Schema) -> list[tuple[str, _Schema]]:
    """The names and fields in the core schema of a model, dataclass, TypedDict or named tuple."""
    fields = schema.get("fields", [])
    return list(fields.items()) if isinstance(fields, dict) else [(f["name"], f) for f in fields]


def _has_storable_member(schema: _Schema, as_key: bool = False) -> bool:
    """Try the members of an enum or a Literal, until one comes back from JSON."""
    members = schema.get("members") or schema["expected"]
    if any(type(member) is str for member in members):
        return True
    holder: Any = core_schema.dict_schema(schema) if as_key else schema
    validator, serializer = SchemaValidator(holder), SchemaSerializer(holder)
    for member in members:
        value = {member: None} if as_key else member
        try:
            if validator.validate_json(serializer.to_json(value, warnings=False)) == value:
                return True
        except (ValueError, TypeError):
            continue
    return False
