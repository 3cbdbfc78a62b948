"""Any argument as JSON, and as a digest that is the same in every process."""

import dataclasses
import hashlib
from collections.abc import Iterator
from functools import lru_cache
from math import isfinite
from typing import Any

from pydantic import BaseModel
from pydantic_core import from_json, to_json

from agentgraph.errors import StateError
from agentgraph.state.codec import MAX_DEPTH
from agentgraph.state.copying import is_immutable
from agentgraph.state.log import Log, peek
from agentgraph.support.functions import name_of
from agentgraph.support.memo import Memo
from agentgraph.support.secrets import MASK, redact

Form = tuple[Any, Any]
"""A value's JSON, and JSON to hash for it: with sorted keys, and digests for known parts."""

_AS_THEY_ARE = frozenset({str, int, bool, type(None)})
# The forms of live objects that never change, so that a long history is not encoded for each call.
_known: Memo[Form] = Memo()


def form_of(value: Any, name: str) -> Form:
    """The form of `value`, whose JSON may be shared and must not be edited."""
    try:
        return _form(value, MAX_DEPTH)
    except ValueError as error:
        raise StateError(
            f"{name} is not JSON data ({redact(str(error))}), so a change in it could not be told. "
            "Pass data, or keep the object in deps."
        ) from None


def digest_of(*values: Any) -> str:
    """A hash of values, whatever the order of their keys."""
    return hash_of(form_of(values, "A value")[1])


def hash_of(hashable: Any) -> str:
    """Hash the JSON that `form_of` gives for hashing."""
    try:
        return hashlib.sha256(to_json(hashable)).hexdigest()[:32]
    except ValueError as error:
        raise StateError(f"Some text cannot be stored as JSON: {error}.") from None


def _form(value: Any, depth: int) -> Form:
    cls: Any = type(value)
    if cls in _AS_THEY_ARE or (cls is float and isfinite(value)):
        return value, value
    if depth == 0:
        raise ValueError(f"it nests deeper than the limit of {MAX_DEPTH} levels")
    if cls is Log:
        return _form(peek(value), depth)
    if cls is list or cls is tuple:
        if not value:
            return [], []
        forms = [_known.by_id(id(item)) or _form(item, depth - 1) for item in value]
        return [form[0] for form in forms], [form[1] for form in forms]
    if cls is dict:
        return _mapping_form(
            {key if type(key) is str else str(_leaf(key)): item for key, item in value.items()},
            depth,
        )
    if dataclasses.is_dataclass(cls):
        return _known.by_id(id(value)) or _dataclass_form(value, depth)
    if isinstance(value, set | frozenset):
        return _form(sorted(value, key=repr), depth)
    if isinstance(value, BaseModel):
        data, hashable = _form(value.model_dump(warnings=False), depth - 1)
        fields = type(value).model_fields
        hidden = {name: MASK for name, field in fields.items() if not field.repr}
        return (data | hidden if hidden else data), hashable
    return _form(_leaf(value), depth - 1)


def _mapping_form(data: dict[str, Any], depth: int) -> Form:
    """The form of a dict. `data` is edited in place, and becomes its JSON."""
    hashable = {}
    for key in sorted(data):
        if type(item := data[key]) in _AS_THEY_ARE:
            hashable[key] = item
        else:
            data[key], hashable[key] = _form(item, depth - 1)
    return data, hashable


def _dataclass_form(value: Any, depth: int) -> Form:
    cls: type = type(value)
    names, hidden, later, never_changes = _describe(cls)
    values = {name: getattr(value, name) for name in names}
    for name, default in later.items():
        if values[name] == default:
            del values[name]
    data, hashable = _mapping_form(values, depth)
    form = data | hidden, [hash_of(hashable)]
    return _known.remember(value, form) if never_changes else form


@lru_cache(maxsize=1024)
def _describe(cls: type) -> tuple[list[str], dict[str, str], dict[str, Any], bool]:
    """A dataclass's fields, masks for those that its repr hides, the defaults of those that stored
    runs lack, and whether its form can be kept.
    """
    fields = dataclasses.fields(cls)
    never_changes = getattr(cls, "never_changes", False) or is_immutable(cls)
    return (
        [field.name for field in fields],
        {field.name: MASK for field in fields if not field.repr},
        {
            f.name: f.metadata["in_digest_unless"]
            for f in fields
            if "in_digest_unless" in f.metadata
        },
        never_changes and hasattr(cls, "__weakref__"),
    )


def _leaf(value: Any) -> Any:
    if isinstance(value, Iterator):
        raise ValueError("it is an iterator, which can be read only once")
    return from_json(
        to_json(value, bytes_mode="base64", inf_nan_mode="strings", fallback=_name_callable)
    )


def _name_callable(value: Any) -> str:
    if callable(value):
        return f"<{name_of(value)}>"
    raise ValueError(f"it holds a {type(value).__name__}")
