"""Copying the values that a state can hold."""

import dataclasses
from collections import deque
from collections.abc import Callable, Iterable
from copy import deepcopy
from datetime import date, datetime, time, timedelta
from decimal import Decimal
from enum import Enum
from functools import lru_cache, partial
from itertools import chain, repeat
from operator import itemgetter, setitem
from types import NoneType, UnionType
from typing import Annotated, Any, Literal, Union, get_args, get_origin, get_type_hints
from uuid import UUID

from pydantic import BaseModel

from agentgraph.state.introspection import may_link_its_parts

ATOMS = frozenset(
    {str, int, float, bool, NoneType, bytes, Decimal, UUID, date, datetime, time, timedelta}
)
SHORT_LIST = 8
MODEL_SLOTS = [
    vars(BaseModel)[name]
    for name in (
        "__dict__",
        "__pydantic_fields_set__",
        "__pydantic_extra__",
        "__pydantic_private__",
    )
]
"""What a model has: its values, the names of those that were set, extras and private attributes."""
_set = object.__setattr__
_WRAPPERS = (Union, UnionType, tuple, frozenset)


def is_immutable(hint: Any, within: tuple[type, ...] = ()) -> bool:
    """Whether nothing inside a value of this type can change."""
    origin, arguments = get_origin(hint), get_args(hint)
    if origin is Annotated:
        return is_immutable(arguments[0], within)
    if origin in _WRAPPERS:
        return bool(arguments) and all(a is ... or is_immutable(a, within) for a in arguments)
    if origin is not None or not isinstance(hint, type):
        return origin is Literal
    if hint in ATOMS or hint in within or issubclass(hint, Enum):
        return True
    fields = _frozen_fields(hint)
    return fields is not None and all(is_immutable(f, (*within, hint)) for f in fields)


def _frozen_fields(cls: type) -> list[Any] | None:
    if issubclass(cls, BaseModel):
        config = cls.model_config
        if config.get("frozen") and not (
            config.get("extra") == "allow" or cls.__private_attributes__
        ):
            return [field.annotation for field in cls.model_fields.values()]
    elif dataclasses.is_dataclass(cls) and cls.__dataclass_params__.frozen:  # type: ignore[attr-defined]
        try:
            hints = get_type_hints(cls)
        except NameError:
            return None
        return [hints[field.name] for field in dataclasses.fields(cls)]
    return None


def clone(value: Any) -> Any:
    """A deep copy that shares whatever cannot change."""
    cls: type = type(value)
    if cls in ATOMS:
        return value
    if cls is list:
        if len(value) > SHORT_LIST:
            return _clone_all(value)
        return [item if type(item) in ATOMS else clone(item) for item in value] if value else []
    if cls is dict:
        return {key: item if type(item) in ATOMS else clone(item) for key, item in value.items()}
    return _copier_of_class(cls)(value)


@lru_cache(maxsize=1024)
def _copier_of_class(cls: type[Any]) -> Callable[[Any], Any]:
    """`deepcopy` is right for all, but ten times slower, and hides which parts are unchanged."""
    if is_immutable(cls):
        return lambda value: value
    if cls is tuple or cls is set:
        return lambda items: cls(map(clone, items))
    if not is_plain_record(cls):
        return deepcopy
    if issubclass(cls, BaseModel):
        return partial(_clone_model, len(cls.model_fields))
    return partial(_clone_dataclass, dict.fromkeys(f.name for f in dataclasses.fields(cls)))


def is_plain_record(cls: type) -> bool:
    """Whether a value of this class is only its fields, so that each can be copied alone."""
    return (
        (issubclass(cls, BaseModel) or dataclasses.is_dataclass(cls))
        and cls.__new__ is object.__new__
        and getattr(cls, "__deepcopy__", None) in (None, BaseModel.__deepcopy__)
        and not may_link_its_parts(cls)
    )


def _clone_model(fields: int, model: BaseModel) -> BaseModel:
    if len(model.__dict__) > fields:  # a cached property, which may point into a field
        return deepcopy(model)
    twin = object.__new__(type(model))
    _set(twin, "__dict__", clone(model.__dict__))
    _set(twin, "__pydantic_fields_set__", model.__pydantic_fields_set__.copy())
    _set(twin, "__pydantic_extra__", clone(model.__pydantic_extra__))
    _set(twin, "__pydantic_private__", None)
    return twin


def _clone_dataclass(fields: dict[str, None], value: Any) -> Any:
    if hasattr(value, "__dict__") and value.__dict__.keys() != fields.keys():
        return deepcopy(value)
    twin = object.__new__(type(value))
    for name in fields:
        _set(twin, name, clone(getattr(value, name)))
    return twin


def _clone_all(items: list[Any]) -> list[Any]:
    """`clone` for each item. Items of one kind go a level at a time, so that the loops run in C."""
    kinds = set(map(type, items))
    if kinds <= ATOMS:
        return items.copy()
    cls: Any = kinds.pop() if len(kinds) == 1 else object
    if cls is list and ATOMS.issuperset(map(type, chain.from_iterable(items))):
        return list(map(list.copy, items))
    if cls is dict:
        twins = list(map(dict.copy, items))
        if ATOMS.issuperset(map(type, chain.from_iterable(map(dict.values, items)))):
            return twins
        if {*map(len, items)} == {len(keys := set(chain.from_iterable(items)))}:  # records
            for key in keys:
                column = list(map(itemgetter(key), items))
                if not ATOMS.issuperset(map(type, column)):
                    _each(setitem, twins, repeat(key), _clone_all(column))
            return twins
    elif _is_copied_by_field(cls) and {*map(len, map(vars, items))} == {len(cls.model_fields)}:
        twins = list(map(object.__new__, repeat(cls, len(items))))
        for slot in MODEL_SLOTS:
            parts = list(map(slot.__get__, items))
            is_names = slot.__name__ == "__pydantic_fields_set__"
            _each(slot.__set__, twins, map(set.copy, parts) if is_names else _clone_all(parts))
        return twins
    return list(map(clone, items))


def _is_copied_by_field(cls: type) -> bool:
    return getattr(_copier_of_class(cls), "func", None) is _clone_model


def _each(function: Callable[..., Any], *arguments: Iterable[Any]) -> None:
    deque(map(function, *arguments), maxlen=0)


def copier_for(hint: Any) -> Callable[[Any], Any] | None:
    """The cheapest way to copy a value of this type, or None if it needs no copy."""
    if is_immutable(hint):
        return None
    origin, arguments = get_origin(hint), get_args(hint)
    if origin in (list, dict, set) and arguments and all(map(is_immutable, arguments)):
        return lambda container: container.copy()
    return clone
