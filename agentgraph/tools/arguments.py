"""Reading the arguments that a model sent, and showing them to a person."""

from collections.abc import Collection, Iterable, Mapping
from difflib import get_close_matches
from typing import Any

from pydantic import (
    RootModel,
)
from pydantic_core import from_json, to_json, to_jsonable_python

from agentgraph.errors import StateError
from agentgraph.journal.failure import Failure
from agentgraph.state.codec import check_depth
from agentgraph.support.secrets import MASK
from agentgraph.support.text import shorten
from agentgraph.tools.parameters import ArgumentError, Parameters, unpack

MAX_ARGUMENT_CHARACTERS = 2**22
_MOST_GUESSES = _LONGEST_NAME = 100


def read_arguments(
    text: str, parameters: Parameters, may_drop: bool
) -> tuple[dict[str, Any], list[str]]:
    """The valid arguments in a call's JSON text, and the unknown names, if it `may_drop` those."""
    given = json_object(text)
    if MASK.encode() in to_json(given):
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
