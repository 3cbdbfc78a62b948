"""A tool's parameters: the schema that the model sees, and the check of what it sends."""

from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Annotated, Any, Protocol

from pydantic import (
    BaseModel,
    ConfigDict,
    Field,
    RootModel,
    TypeAdapter,
    ValidationError,
    create_model,
)
from pydantic.fields import FieldInfo
from pydantic_core import from_json, to_json, to_jsonable_python

from agentgraph.errors import GraphError, StateError
from agentgraph.journal.failure import Failure
from agentgraph.state.codec import check_depth
from agentgraph.state.schema import violation
from agentgraph.tools import schemas

MAX_ARGUMENT_CHARACTERS = 2**22


class ArgumentError(ValueError):
    """A call's arguments are wrong. The message is for the model."""


class Parameters(Protocol):
    """The model may send `names`, or any if that is None. The function gets those in `passes`."""

    schema: dict[str, Any]
    names: set[str] | None
    passes: set[str]

    def validate(self, given: dict[str, Any]) -> dict[str, Any]:
        """The values to pass, by the function's parameter names. Raises `ArgumentError`."""


class _Values(dict[str, Any]):
    """Valid arguments, of which those not in `sent` are defaults."""

    sent: set[str]


class TypedParameters:
    """Parameters that are the fields of a pydantic model."""

    def __init__(self, model: type[BaseModel], renames: Mapping[str, str] | None = None) -> None:
        self._model = model
        self.schema = schemas.schema_of(TypeAdapter(model))
        is_open = model.model_config.get("extra") == "allow"
        self.names = None if is_open else set(self.schema["properties"])
        self._renames = renames or {}
        self.passes = {self._renames.get(name, name) for name in model.model_fields}

    def validate(self, given: dict[str, Any]) -> dict[str, Any]:
        """See `Parameters`."""
        try:
            # By name too, since approved values come back under the names that this gave them.
            valid = self._model.model_validate_json(to_json(given), by_name=True)
            # pydantic makes an Iterable lazy, so it would be checked late and could be read once.
            values = {
                self._renames.get(name, name): list(value) if isinstance(value, Iterator) else value
                for name, value in vars(valid).items()
            }
        except ValidationError as error:
            raise ArgumentError(schemas.complaints(error)) from None
        for name, value in values.items():
            if type(given.get(name)) is bool and type(value) in (int, float):
                raise ArgumentError(f"{name}: Input should be a number")
        checked = _Values(values | (valid.model_extra or {}))
        checked.sent = valid.model_fields_set
        return checked

    def instance(self, values: Mapping[str, Any]) -> BaseModel:
        """What `validate` gave, as an instance of the model."""
        sent = values.sent if isinstance(values, _Values) else None
        return self._model.model_construct(sent, **values)


class SchemaParameters:
    """Parameters that a JSON schema describes."""

    def __init__(self, schema: Mapping[str, Any], owner: str) -> None:
        self.schema: dict[str, Any] = {"type": "object", "properties": {}} | schemas.checked_schema(
            schema, owner
        )
        if self.schema["type"] != "object":
            raise GraphError(f"{owner} must describe an object, with a property for each argument.")
        names_more = {"patternProperties", "anyOf", "oneOf", "allOf", "$ref"} & self.schema.keys()
        is_open = names_more or self.schema.get("additionalProperties", False) is not False
        self.passes = {*self.schema["properties"], *self.schema.get("required", ())}
        self.names = None if is_open else self.passes

    def validate(self, given: dict[str, Any]) -> dict[str, Any]:
        """See `Parameters`."""
        if problem := violation(self.schema, given):
            raise ArgumentError(problem)
        return given


Declared = tuple[Any, Any, str | None]  # type, default (or ...) and description


def declared_parameters(
    fields: Mapping[str, Declared], allow_extra: bool = False
) -> TypedParameters:
    """Parameters from a type for each name."""
    # Neutral field names, since pydantic reserves such names as `model_config` and `_path`.
    renames = {f"parameter_{index}_": name for index, name in enumerate(fields)}
    definitions: dict[str, Any] = {}
    for field, name in renames.items():
        hint, default, description = fields[name]
        hint = schemas.for_pydantic(hint)
        if isinstance(default, FieldInfo):
            hint, default = Annotated[hint, default], ...
        described: dict[str, Any] = {"description": description} if description else {}
        hint = Annotated[hint, Field(alias=name, validation_alias=name, **described)]
        definitions[field] = hint if default is ... else (hint, default)
    config = ConfigDict(extra="allow" if allow_extra else "ignore", allow_inf_nan=False)
    return TypedParameters(create_model("Arguments", __config__=config, **definitions), renames)


def explicit_parameters(given: Any, owner: str) -> Parameters:
    """Parameters from a pydantic model, a JSON schema, or a name, type and description for each."""
    if isinstance(given, SchemaParameters):
        return given
    if isinstance(given, type) and issubclass(given, BaseModel):
        return TypedParameters(given)
    if isinstance(given, str):
        given = schemas.parsed(given, owner)
    if schemas.is_schema(given):
        return SchemaParameters(given, owner)
    try:
        entries = (
            given
            if isinstance(given, Sequence)
            else [{**entry, "name": name} for name, entry in given.items()]
        )
        return declared_parameters({entry["name"]: _declared(entry) for entry in entries})
    except (AttributeError, KeyError, TypeError):
        raise GraphError(
            f"{owner} must be a pydantic model, a JSON schema, or a list such as "
            '[{"name": "a", "type": "number", "description": "The first"}].'
        ) from None


def _declared(entry: Mapping[str, Any]) -> Declared:
    if entry.keys() - {"name", "type", "description", "default"}:
        raise KeyError("an unknown option")
    kind = entry["type"]
    hint = schemas.JSON_TYPES[kind] if isinstance(kind, str) else kind
    return hint, entry.get("default", ...), entry.get("description")


def read_arguments(text: str, parameters: Parameters) -> tuple[dict[str, Any], list[str]]:
    """The valid arguments in a call's JSON text, and the names that were dropped."""
    given = json_object(text)
    dropped = (
        [] if parameters.names is None else [name for name in given if name not in parameters.names]
    )
    given = {name: value for name, value in given.items() if name not in dropped}
    try:
        return _checked(given, parameters), dropped
    except ArgumentError as error:
        # Some models send an object or a list as a string of JSON.
        properties = parameters.schema["properties"]
        unpacked = {
            name: value if _takes_text(properties.get(name)) else _unpack(value)
            for name, value in given.items()
        }
        if unpacked == given:
            raise error from None
        return _checked(unpacked, parameters), dropped


def _checked(given: dict[str, Any], parameters: Parameters) -> dict[str, Any]:
    try:
        return parameters.validate(given)
    except ArgumentError:
        raise
    except Exception as error:  # a validator is the tool's own code, and the input is the model's
        raise ArgumentError(f"checking them raised {Failure.of(error)}") from None


def _takes_text(schema: Any) -> bool:
    return isinstance(schema, dict) and (
        "string" in schema.get("type", ()) or any(map(_takes_text, schema.get("anyOf", ())))
    )


def json_object(text: str) -> dict[str, Any]:
    """A call's arguments as the model sent them."""
    if len(text) > MAX_ARGUMENT_CHARACTERS:
        raise ArgumentError(
            f"they are longer than the limit of {MAX_ARGUMENT_CHARACTERS} characters"
        )
    try:
        given = _unpack(from_json(text.strip() or "{}", allow_inf_nan=False))
        check_depth(given, "the JSON")
    except (ValueError, StateError) as error:
        raise ArgumentError(f"they are not valid JSON ({error})") from None
    if given is not None and not isinstance(given, dict):
        raise ArgumentError("they must be one JSON object, with the arguments by name")
    return given or {}


def _unpack(value: Any) -> Any:
    if isinstance(value, str) and value.lstrip().startswith(("{", "[")):
        with suppress(ValueError):
            return from_json(value, allow_inf_nan=False)
    return value


def as_shown(values: Mapping[str, Any]) -> dict[str, Any]:
    """Validated arguments as JSON, for a person to approve and for the journal."""
    shown: dict[str, Any] = to_jsonable_python(dict(values), inf_nan_mode="strings", fallback=repr)
    _sort_sets(values, shown)
    return shown


def _sort_sets(value: Any, shown: Any) -> None:
    """A set has no order of its own, and what was approved must read the same in every process."""
    if isinstance(value, RootModel):
        value = value.root
    pairs: Iterable[tuple[Any, Any]] = ()
    if isinstance(shown, list) and isinstance(value, Collection):
        pairs = zip(value, shown, strict=False)
    elif isinstance(shown, dict) and isinstance(value, Mapping):
        pairs = zip(value.values(), shown.values(), strict=False)
    elif isinstance(shown, dict):  # a model or a dataclass
        fields = getattr(value, "__pydantic_fields__", {})
        names: dict[str, str] = {field.serialization_alias: name for name, field in fields.items()}
        pairs = ((getattr(value, names.get(key) or key, None), part) for key, part in shown.items())
    for pair in pairs:
        _sort_sets(*pair)
    if isinstance(value, set | frozenset) and isinstance(shown, list):
        shown.sort(key=repr)
