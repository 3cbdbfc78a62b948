"""Finding the parts of a type that can never be stored as JSON and read back.

This reads pydantic's core schema. It passes whatever may work: a union with one member that can be
stored, and a part that the user's own validator or serializer converts. Values are checked as they
are written, in `codec.py`.
"""

from collections.abc import Iterator
from typing import Any

from pydantic import BaseModel
from pydantic_core import SchemaSerializer, SchemaValidator, core_schema

from agentgraph.state.validators import list_in_log

_Schema = dict[str, Any]
_CONVERTERS = ("function-before", "function-wrap", "function-plain")
_RECORDS = ("model", "dataclass", "typed-dict", "named-tuple")
_NOT_TEXT = (*_RECORDS, "tuple", "frozenset", "none")
_INNER = ("schema", "lax_schema", "json_schema", "items_schema", "values_schema")
_KEY_FIX = "Use keys such as str, int or a StrEnum, or a list of records in the place of the dict."


def unstorable_parts(schema: Any, name: str, is_written: bool = True) -> list[str]:
    """A sentence for each such part of the type called `name`, with its fix.

    An answer or an event arrives as JSON, so its type need only be read: it is not `is_written`.
    """
    return list(dict.fromkeys(_Search(is_written).problems(schema, name)))


class _Search:
    def __init__(self, is_written: bool) -> None:
        self._is_written = is_written
        self._definitions: dict[str, _Schema] = {}
        self._found: dict[str, list[str]] = {}

    def problems(self, schema: _Schema, where: str, may_be_blank: bool = False) -> Iterator[str]:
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
            for name, field in _fields(schema):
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
            for name, field in _fields(schema["schema"]):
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


def _fields(schema: _Schema) -> list[tuple[str, _Schema]]:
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
