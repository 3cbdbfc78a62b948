"""A tool's parameters: the schema that the model sees, and reading the arguments that it sends."""

import re
from abc import ABC, abstractmethod
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from difflib import get_close_matches
from typing import Annotated, Any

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
from agentgraph.models.schemas import object_schema
from agentgraph.state.codec import check_depth
from agentgraph.state.schema import violation
from agentgraph.support.numbers import exact_json, with_digits
from agentgraph.support.secrets import MASK
from agentgraph.support.text import shorten
from agentgraph.tools import schemas

MAX_ARGUMENT_CHARACTERS = 2**22
_LONG_NUMBER = re.compile(r"[\d.]{17}")  # which a float may not hold
_MOST_GUESSES = _LONGEST_NAME = 100
_NAMES_MORE = {"patternProperties", "anyOf", "oneOf", "allOf", "$ref"}
UNSET: Any = object()
"""As a default: the parameter is optional, and is left out of the values unless it is sent."""


class ArgumentError(ValueError):
    """A call's arguments are wrong. The message is for the model."""


class Parameters(ABC):
    """A tool's parameters.

    Attributes:
        schema: The JSON schema that the model sees.
        names: The names that the model may send, or None for any.
        passes: The names that the function gets.
    """

    schema: dict[str, Any]
    names: set[str] | None
    passes: set[str]

    @abstractmethod
    def validate(self, given: dict[str, Any]) -> dict[str, Any]:
        """The values to pass, by the function's parameter names. Raises `ArgumentError`."""

    def check_sent(self, given: dict[str, Any]) -> None:  # noqa: B027
        """Raise `ArgumentError` for arguments that are valid, but not the model's to set."""


class _Values(dict[str, Any]):
    """Valid arguments, of which those not in `sent` are defaults."""

    sent: set[str]


class TypedParameters(Parameters):
    """Parameters that are the fields of a pydantic model."""

    def __init__(self, model: type[BaseModel], renames: Mapping[str, str] | None = None) -> None:
        self._model = model
        self.schema = schemas.schema_of(TypeAdapter(model))
        is_open = model.model_config.get("extra") == "allow"
        self.names = None if is_open else set(self.schema["properties"])
        self._renames = renames or {}
        self.passes = {self._renames.get(name, name) for name in model.model_fields}

    def validate(self, given: dict[str, Any]) -> dict[str, Any]:
        try:
            # By name too, since approved values come back under the names that this gave them.
            valid = self._model.model_validate_json(to_json(given), by_name=True)
            # pydantic makes an Iterable lazy, so it would be checked late and could be read once.
            values = {
                self._renames.get(name, name): list(value) if isinstance(value, Iterator) else value
                for name, value in vars(valid).items()
                if value is not UNSET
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


class SchemaParameters(Parameters):
    """Parameters that a JSON schema describes."""

    def __init__(self, schema: Mapping[str, Any], owner: str) -> None:
        self.schema = object_schema(schemas.checked_schema(schema, owner))
        if self.schema["type"] != "object":
            raise GraphError(f"{owner} must describe an object, with a property for each argument.")
        is_open = (
            _NAMES_MORE & self.schema.keys()
            or self.schema.get("additionalProperties", False) is not False
        )
        self.passes = {*self.schema["properties"], *self.schema.get("required", ())}
        self.names = None if is_open else self.passes

    def validate(self, given: dict[str, Any]) -> dict[str, Any]:
        if problem := violation(self.schema, given):
            raise ArgumentError(problem)
        return given


class ServerParameters(Parameters):
    """Parameters that a server checks for itself, since it often accepts more than its schema says.

    Only a call that is plainly incomplete, or has a word for a number, is kept from it.
    """

    def __init__(self, schema: dict[str, Any]) -> None:
        self.schema = schema
        self.passes = {*schema["properties"], *schema.get("required", ())}
        is_closed = schema.get("additionalProperties") is False and not _NAMES_MORE & schema.keys()
        self.names = self.passes if is_closed else None

    def validate(self, given: dict[str, Any]) -> dict[str, Any]:
        values = dict(given)
        for name, value in given.items():
            kind = self._schema_of(name).get("type")
            if kind in ("array", "object"):
                values[name] = unpack(value)
            elif kind in ("integer", "number") and isinstance(value, str) and value.isalpha():
                raise ArgumentError(f"{name}: {value!r} is not of type {kind!r}")
        for name in self.schema.get("required", ()):
            if name not in given and "default" not in self._schema_of(name):
                raise ArgumentError(f"{name!r} is a required property")
        return values

    def _schema_of(self, name: str) -> dict[str, Any]:
        return part if isinstance(part := self.schema["properties"].get(name), dict) else {}


def unpack(value: Any) -> Any:
    """An object or a list that a model sent as a string of JSON. Anything else stays as it is."""
    if isinstance(value, str) and value.lstrip().startswith(("{", "[")):
        with suppress(ValueError):
            return from_json(value, allow_inf_nan=False)
    return value


Declared = tuple[Any, Any, str | None]  # type, default (or ...) and description


def declared_parameters(fields: Mapping[str, Declared], rest: Any = None) -> TypedParameters:
    """Parameters from a type for each name. With `rest`, any other name takes that type."""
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
        if default is UNSET:  # a factory's value stays out of the schema
            default = Field(default_factory=lambda: UNSET)
        definitions[field] = hint if default is ... else (hint, default)
    if rest not in (None, Any):
        definitions["__pydantic_extra__"] = dict[str, schemas.for_pydantic(rest)]  # type: ignore[misc]
    config = ConfigDict(extra="ignore" if rest is None else "allow", allow_inf_nan=False)
    return TypedParameters(create_model("Arguments", __config__=config, **definitions), renames)


def explicit_parameters(given: Any, owner: str) -> Parameters:
    """Parameters from a pydantic model, a JSON schema, or a name, type and description for each."""
    if isinstance(given, ServerParameters | TypedParameters):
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


def read_arguments(
    text: str, parameters: Parameters, may_drop: bool, may_hold_mask: bool = False
) -> tuple[dict[str, Any], list[str]]:
    """Parse and validate a call's JSON. Gives the values, and the unknown names that were dropped.

    An unknown name is an error unless `may_drop`.
    """
    given = json_object(text)
    if _LONG_NUMBER.search(text) and text.lstrip().startswith("{"):
        with suppress(ValueError):  # a number out of range, which validation reports
            given = with_digits(exact_json(text), parameters.schema, float)
    if not may_hold_mask and MASK.encode() in to_json(given):
        raise ArgumentError(
            f"they hold {MASK}, which stands for a secret that you were not shown, and would "
            "overwrite it. Leave that part alone"
        )
    dropped = (
        [] if parameters.names is None else [name for name in given if name not in parameters.names]
    )
    # Without a misspelt option, such as an amount, the tool would run on its default.
    for name in dropped[:_MOST_GUESSES]:
        unset = {known.lower(): known for known in (parameters.names or set()) - given.keys()}
        for meant in get_close_matches(name[:_LONGEST_NAME].lower(), unset, n=1, cutoff=0.75):
            raise ArgumentError(f"there is no {name!r}; did you mean {unset[meant]!r}?")
    if dropped and not may_drop:  # one such as dry_run may be all that makes the call safe
        raise ArgumentError(f"it does not take {shorten(', '.join(map(repr, dropped)), 200)}")
    given = {name: value for name, value in given.items() if name not in dropped}
    try:
        return _checked(given, parameters), dropped
    except ArgumentError as error:
        # Some models send an object or a list as a string of JSON.
        properties = parameters.schema["properties"]
        unpacked = {
            name: value if _takes_text(properties.get(name)) else unpack(value)
            for name, value in given.items()
        }
        if unpacked == given:
            raise error from None
        return _checked(unpacked, parameters), dropped


def _checked(given: dict[str, Any], parameters: Parameters) -> dict[str, Any]:
    try:
        parameters.check_sent(given)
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
        given = unpack(from_json(text.strip() or "{}", allow_inf_nan=False))
        check_depth(given, "the JSON")
    except (ValueError, StateError) as error:
        raise ArgumentError(f"they are not valid JSON ({error})") from None
    if given is not None and not isinstance(given, dict):
        raise ArgumentError("they must be one JSON object, with the arguments by name")
    return given or {}


def as_shown(values: Mapping[str, Any]) -> dict[str, Any]:
    """Validated arguments as JSON, for a person to approve and for the journal."""
    shown: dict[str, Any] = to_jsonable_python(dict(values), inf_nan_mode="strings", fallback=repr)
    _sort_sets(values, shown)
    return shown


def _sort_sets(value: Any, shown: Any) -> None:
    """Sort the lists in `shown` that were sets, so that an approval reads alike in any process."""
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
