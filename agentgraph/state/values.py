"""Copying and comparing the values that a state can hold."""

import dataclasses
from collections.abc import Callable
from copy import deepcopy
from datetime import date, datetime, time, timedelta
from decimal import Decimal
from enum import Enum
from functools import lru_cache
from itertools import chain
from operator import is_
from types import NoneType, UnionType
from typing import Annotated, Any, Literal, Union, get_args, get_origin, get_type_hints
from uuid import UUID

from pydantic import BaseModel

_ATOMS = frozenset(
    {str, int, float, bool, NoneType, bytes, Decimal, UUID, date, datetime, time, timedelta}
)
_SHORT_LIST = 8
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
    if hint in _ATOMS or hint in within or issubclass(hint, Enum):
        return True
    fields = _frozen_fields(hint)
    return fields is not None and all(is_immutable(f, (*within, hint)) for f in fields)


def _frozen_fields(cls: type) -> list[Any] | None:
    if issubclass(cls, BaseModel):
        config = cls.model_config
        if config.get("frozen") and config.get("extra") != "allow":
            return None if cls.__private_attributes__ else _annotations(cls)
    elif dataclasses.is_dataclass(cls) and cls.__dataclass_params__.frozen:  # type: ignore[attr-defined]
        try:
            hints = get_type_hints(cls)
        except NameError:
            return None
        return [hints[field.name] for field in dataclasses.fields(cls)]
    return None


def _annotations(model: type[BaseModel]) -> list[Any]:
    return [field.annotation for field in model.model_fields.values()]


_is_immutable_class = lru_cache(maxsize=1024)(is_immutable)


def clone(value: Any) -> Any:
    """A deep copy that shares whatever cannot change."""
    cls: type = type(value)
    if cls in _ATOMS:
        return value
    if cls is list:
        if _are_flat_dicts(value):
            return list(map(dict.copy, value))
        return [item if type(item) in _ATOMS else clone(item) for item in value]
    if cls is dict:
        return {key: item if type(item) in _ATOMS else clone(item) for key, item in value.items()}
    return value if _is_immutable_class(cls) else deepcopy(value)


def _are_flat_dicts(items: list[Any]) -> bool:
    """Whether this is a long list of plain records, such as messages, which C can handle whole."""
    return (
        len(items) > _SHORT_LIST
        and set(map(type, items)) == {dict}
        and _ATOMS.issuperset(map(type, chain.from_iterable(map(dict.values, items))))
    )


def copier_for(hint: Any) -> Callable[[Any], Any] | None:
    """The cheapest way to copy a value of this type, or None if it needs no copy."""
    if is_immutable(hint):
        return None
    origin, arguments = get_origin(hint), get_args(hint)
    if origin in (list, dict, set) and arguments and all(map(is_immutable, arguments)):
        return lambda container: container.copy()
    return clone


def identical(old: Any, new: Any) -> bool:
    """Whether `new` is surely `old` or a copy of it. Unlike `==`, order counts and 1 is not True."""
    if old is new:
        return True
    cls = type(old)
    if cls is not type(new):
        return False
    if cls is str or cls is int:
        return bool(old == new)
    if cls is float:
        return bool(old.hex() == new.hex())
    if cls is list:
        return len(old) == len(new) and starts_with(new, old)
    if cls is dict:
        return (
            len(old) == len(new)
            and all(map(identical, old, new))
            and all(map(identical, old.values(), new.values()))
        )
    if isinstance(old, BaseModel):
        return (
            identical(old.__dict__, new.__dict__)
            and identical(old.__pydantic_extra__, new.__pydantic_extra__)
            and identical(old.__pydantic_private__, new.__pydantic_private__)
        )
    return False


def starts_with(items: list[Any], prefix: list[Any]) -> bool:
    """Whether the first of `items` are identical to `prefix`."""
    return len(items) >= len(prefix) and (
        all(map(is_, prefix, items))
        or _are_shallow_copies(prefix, items[: len(prefix)])
        or all(map(identical, prefix, items))
    )


def _are_shallow_copies(old: list[Any], new: list[Any]) -> bool:
    """Whether these are dicts that hold the very same keys and values."""
    if len(old) <= _SHORT_LIST or {*map(type, old), *map(type, new)} != {dict}:
        return False
    flat = chain.from_iterable
    return (
        list(map(len, old)) == list(map(len, new))
        and all(map(is_, flat(map(dict.values, old)), flat(map(dict.values, new))))
        and all(map(is_, flat(old), flat(new)))
    )


def compares_exactly(hint: Any) -> bool:
    """Whether equal values of this type are stored alike, as 0.0 and -0.0 are not."""
    return hint in (str, int) or getattr(hint, "__dict__", {}).get("compares_exactly", False)
