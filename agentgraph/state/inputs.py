"""Which parts of a state someone outside may set: a served graph's caller, or a tool's model.

A field without a default is open. Any other, at any depth, is closed until a path names it. The
rule is applied to the state's pydantic core schema, which looks the same for models, dataclasses,
TypedDicts and named tuples.
"""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from typing import Annotated, Any

from pydantic import BaseModel, ValidationError
from pydantic_core import PydanticCustomError, core_schema, from_json, to_jsonable_python

from agentgraph.errors import GraphError
from agentgraph.state.introspection import fields_of

Schema = dict[str, Any]
Paths = frozenset[tuple[str, ...]]
Location = tuple[str | int, ...]

_RECORDS = ("model-fields", "dataclass-args", "typed-dict", "named-tuple")
_SAME_VALUE = (
    *("schema", "choices", "steps", "json_schema_input_schema"),
    *("lax_schema", "strict_schema", "json_schema", "python_schema"),
)
_MAY_PARSE = ("json", "function-before", "function-wrap", "function-plain")
_ALL: Paths = frozenset({("*",)})
_ABSENT: Any = object()


class Inputs:
    """The open part of the state `cls`. `title` names it in a JSON schema.

    A path such as `"cart.note"` passes through lists, dicts and unions. `*` is all that is below.
    """

    def __init__(self, cls: type[BaseModel], paths: Sequence[str], title: str) -> None:
        if isinstance(paths, str) or not all(isinstance(path, str) for path in paths):
            raise GraphError('input= takes a list of fields, such as ["note", "cart.*"].')
        self._cls = cls
        self._title = title
        self._whole: dict[str, Schema] = {}
        self._open: dict[str, Schema] = {}
        self._refs: dict[tuple[str, Paths], str] = {}
        self._names: dict[Location, dict[str, None]] = {}
        split = [tuple(path.split(".")) for path in paths]
        self._root = self._narrowed(cls.__pydantic_core_schema__, frozenset(split), ())
        for path in split:
            self._check_path(path)

    @property
    def hint(self) -> Any:
        """A type that takes what may be set and gives a state. Its JSON schema has nothing else."""
        return Annotated[Any, self]

    def __get_pydantic_core_schema__(self, *_: Any) -> Any:
        return core_schema.no_info_plain_validator_function(self._state)

    def __get_pydantic_json_schema__(self, _: Any, handler: Any) -> Any:
        return handler(
            {"type": "definitions", "schema": self._root, "definitions": [*self._open.values()]}
        )

    def _state(self, given: Any) -> BaseModel:
        self.check(given)
        return self._cls.model_validate(given)

    def check(self, given: Any, takes_defaults: bool = False) -> None:
        """Raise `ValidationError` if the JSON `given` sets what is closed.

        If it `takes_defaults`, a closed field may be given the value that it has anyway.
        """
        for where in self._trespasses(self._root, given, (), takes_defaults, set()):
            problem = PydanticCustomError("extra_forbidden", "This field cannot be set")
            raise ValidationError.from_exception_data(
                self._title, [{"type": problem, "loc": where, "input": None}]
            )

    def _check_path(self, path: tuple[str, ...]) -> None:
        for depth, name in enumerate(path):
            names = self._names.get(path[:depth], {})
            if not (name in names or (name == "*" and depth == len(path) - 1)):
                raise GraphError(
                    f"input= has {'.'.join(path)!r}, but {'.'.join(path[:depth]) or self._cls.__name__} "
                    f"has no field {name!r}. Its fields are: {', '.join(names) or 'none'}."
                )

    def _narrowed(self, schema: Any, paths: Paths, at: Location, tag: Any = None) -> Any:
        """A copy of a core schema with only the open fields. Each record lists its `closed` ones."""
        if isinstance(schema, list):
            return [self._narrowed(part, paths, at, tag) for part in schema]
        if isinstance(schema, tuple):  # a union's choice, and its label
            return self._narrowed(schema[0], paths, at, tag)
        if schema["type"] == "definitions":
            self._whole |= {part["ref"]: part for part in schema["definitions"]}
            return self._narrowed(schema["schema"], paths, at, tag)
        if schema["type"] == "definition-ref":
            whole = self._whole[schema["schema_ref"]]
            narrowed = self._narrowed(whole, paths, at, tag)
            return narrowed | {k: schema[k] for k in ("metadata",) if k in schema}
        if ref := schema.get("ref"):
            # A class is narrowed once for each set of paths, which also ends any recursion.
            key = f"{ref} {tag} {at if paths - _ALL else ''}", paths
            if key not in self._refs:
                name = ref.partition(":")[0] if self._refs else self._title
                own = self._refs[key] = f"{name}:{id(self)}{len(self._refs)}"
                bare = {k: v for k, v in schema.items() if k != "ref"}
                self._open[own] = self._narrowed(bare, paths, at, tag) | {"ref": own}
            return {"type": "definition-ref", "schema_ref": self._refs[key]}
        if schema["type"] in _RECORDS:
            return self._record(schema, paths, at, tag)
        if schema["type"] == "function-plain" and "schema" in schema.get("serialization", {}):
            schema = schema | {"schema": schema["serialization"]["schema"]}  # the declared type
        narrowed = dict(schema)
        if schema["type"] == "tagged-union":
            tag = schema["discriminator"]
            narrowed["choices"] = {
                value: self._narrowed(choice, paths, at, tag)
                for value, choice in schema["choices"].items()
            }
            return narrowed
        for key_name in schema.keys() & {*_SAME_VALUE, "items_schema", "values_schema"}:
            inner_tag = tag if key_name in _SAME_VALUE else None
            narrowed[key_name] = self._narrowed(schema[key_name], paths, at, inner_tag)
        if schema["type"] == "default" and self._has_record(narrowed):
            # It would show the closed fields of that record.
            narrowed.pop("default", None)
            narrowed["default_factory"] = None
        if _keeps_extras(schema) and (record := self._record_in(narrowed)):
            record["refuses_others"] = record["refuses_others"] or not paths >= _ALL
        return narrowed

    def _has_record(self, schema: Any) -> bool:
        if isinstance(schema, list):
            return any(map(self._has_record, schema))
        inner = schema.keys() & {*_SAME_VALUE, "items_schema", "values_schema"}
        return schema["type"] in ("definition-ref", "tagged-union") or any(
            self._has_record(schema[key]) for key in inner
        )

    def _record(self, schema: Schema, paths: Paths, at: Location, tag: Any) -> Schema:
        is_all, fields = paths >= _ALL, dict(fields_of(schema))
        self._names.setdefault(at, {}).update(dict.fromkeys(fields))
        opened, closed = {}, {}
        for name, field in fields.items():
            below = frozenset(path[1:] for path in paths if path[0] == name)
            is_tag = tag == name or (isinstance(tag, list) and [name] in tag) or _only_value(field)
            if is_all or below or is_tag or _is_required(schema, field):
                deeper = below - {()} | (_ALL if is_all else frozenset())
                opened[name] = field | {
                    "schema": self._narrowed(field["schema"], deeper, (*at, name))
                }
            else:
                closed[name] = field
        kept = opened if isinstance(schema["fields"], dict) else list(opened.values())
        # A validator could make a closed field of any other key.
        refuses_others = bool(closed) or (_keeps_extras(schema) and not is_all)
        lookups = {name: _lookups(name, field) for name, field in fields.items()}
        return schema | {
            "fields": kept,
            "closed": closed,
            "lookups": lookups,
            "keys": {path[0] for paths in lookups.values() for path in paths},
            "refuses_others": refuses_others,
        }

    def _trespasses(
        self, schema: Schema, value: Any, at: Location, takes_defaults: bool, seen: set[Any]
    ) -> Iterator[Location]:
        """Where `value` sets something closed, in any way that `schema` could read it."""

        def within(inner: Schema, part: Any, *steps: str | int) -> Iterable[Location]:
            may_be_json = type(part) is str and part.lstrip().startswith(("{", "["))
            if not (may_be_json or isinstance(part, dict | list)):
                return ()
            return self._trespasses(inner, part, (*at, *steps), takes_defaults, seen)

        if isinstance(value, str) and schema["type"] in _MAY_PARSE:
            with suppress(ValueError):
                value = from_json(value)
        if not isinstance(value, dict | list | str):
            return
        if schema["type"] == "definition-ref":
            if (
                visit := (schema["schema_ref"], at, type(value))
            ) not in seen:  # or unions would multiply it
                seen.add(visit)
                yield from within(self._open[schema["schema_ref"]], value)
        elif schema["type"] in _RECORDS:
            if isinstance(value, list) and schema["type"] == "named-tuple":
                value = dict(zip(schema["cls"]._fields, value, strict=False))
            if not isinstance(value, dict):
                return
            for name, field in schema["closed"].items():
                for path, part in _found(schema["lookups"][name], value):
                    if not (takes_defaults and _is_default(field, part)):
                        yield (*at, *path)
            for name, field in fields_of(schema):
                for path, part in _found(schema["lookups"][name], value):
                    yield from within(field["schema"], part, *path)
            if schema["refuses_others"]:
                yield from ((*at, key) for key in value if key not in schema["keys"])
        else:
            for inner in self._readings(schema, value):
                yield from within(inner, value)
            each = schema.get("items_schema") or schema.get("values_schema")
            parts = value.items() if isinstance(value, dict) else enumerate(value)
            for step, part in parts if each and not isinstance(value, str) else ():
                for item in _schemas_at(schema, each, step):
                    yield from within(item, part, step)

    def _readings(self, schema: Schema, value: Any) -> list[Schema]:
        """The schemas inside this one that get the same value. Of a union, those that could take it."""
        found: list[Schema] = []
        for key in _SAME_VALUE:
            inner = schema.get(key, [])
            if schema["type"] == "tagged-union" and inner:
                inner = list(inner.values())
            found += inner if isinstance(inner, list) else [inner]
        if "choices" not in schema:
            return found
        return [choice for choice in found if self._may_take(choice, value)] or found

    def _may_take(self, schema: Schema, value: Any) -> bool:
        record = self._record_in(schema, past_validators=False)
        if record is None or not isinstance(value, dict):
            return True
        for name, field in fields_of(record):
            given = [part for _, part in _found(record["lookups"][name], value)]
            tags = _bare(field).get("expected") if _bare(field)["type"] == "literal" else None
            if not given and _is_required(record, field):
                return False
            if given and tags and not any(to_jsonable_python(tag) in given for tag in tags):
                return False
        return True

    def _record_in(self, schema: Schema, past_validators: bool = True) -> Schema | None:
        """The fields of a class's schema, if it is one."""
        wrappers = ["model", "dataclass", "function-after"]
        wrappers += ["function-before", "function-wrap"] * past_validators
        while schema["type"] not in _RECORDS:
            if schema["type"] == "definition-ref" and schema["schema_ref"] in self._open:
                schema = self._open[schema["schema_ref"]]
            elif schema["type"] in wrappers:
                schema = schema["schema"]
            else:
                return None
        return schema


def _bare(field: Schema) -> Schema:
    """A field's schema without its default."""
    schema: Schema = field["schema"]
    return schema["schema"] if schema["type"] == "default" else schema


def _is_required(record: Schema, field: Schema) -> bool:
    is_wanted = field.get("required", record.get("total", True)) and field.get("init", True)
    return bool(is_wanted) and field["schema"]["type"] != "default"


def _only_value(field: Schema) -> bool:
    """Whether a field can hold nothing but its default, as the tag of a union's member."""
    return _bare(field).get("expected") == [field["schema"].get("default", _ABSENT)]


def _is_default(field: Schema, value: Any) -> bool:
    schema = field["schema"]
    default = schema.get("default", _ABSENT)
    if (make := schema.get("default_factory")) and not schema.get("default_factory_takes_data"):
        default = make()
    return default is not _ABSENT and to_jsonable_python(default, fallback=repr) == value


def _lookups(name: str, field: Schema) -> list[Location]:
    """The places from which a field may be read: its name, and its aliases."""
    alias = field.get("validation_alias") or name
    paths = (
        [[alias]] if isinstance(alias, str) else alias if isinstance(alias[0], list) else [alias]
    )
    return list(dict.fromkeys([*map(tuple, paths), (name,)]))


def _found(lookups: list[Location], value: dict[str, Any]) -> Iterator[tuple[Location, Any]]:
    for path in lookups:
        part: Any = value
        try:
            for step in path:
                part = part[step]
        except (LookupError, TypeError):
            continue
        yield path, part


def _schemas_at(schema: Schema, inner: Any, step: str | int) -> list[Schema]:
    """The schemas for one item of a container. Only a tuple of fixed length has one for each place."""
    if not isinstance(inner, list):
        return [inner]
    is_fixed = isinstance(step, int) and "variadic_item_index" not in schema
    return inner[int(step) : int(step) + 1] if is_fixed else inner


def _keeps_extras(schema: Schema) -> bool:
    extra = schema.get("extra_behavior") or schema.get("config", {}).get("extra_fields_behavior")
    return bool(extra == "allow")
