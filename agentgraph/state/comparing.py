"""Telling whether a draft's value is still the committed one."""

import dataclasses
from collections.abc import Callable, Sequence
from itertools import chain, compress
from operator import attrgetter, is_, not_
from typing import Any

from pydantic import BaseModel

from agentgraph.state.values import SHORT_LIST

_flat = chain.from_iterable
_MODEL_PARTS = [attrgetter(n) for n in ("__dict__", "__pydantic_extra__", "__pydantic_private__")]
_FIELDS_SET = attrgetter("__pydantic_fields_set__")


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
    if cls is list or cls is tuple:
        return len(old) == len(new) and _all_identical(old, new)
    if cls is dict:
        return (
            len(old) == len(new)
            and all(map(identical, old, new))
            and all(map(identical, old.values(), new.values()))
        )
    if cls is set:
        return set(map(id, old)) == set(map(id, new))
    if isinstance(old, BaseModel):
        return _FIELDS_SET(old) == _FIELDS_SET(new) and all(
            identical(part(old), part(new)) for part in _MODEL_PARTS
        )
    return dataclasses.is_dataclass(cls) and all(
        identical(getattr(old, name, ...), getattr(new, name, ...))
        for name in cls.__dataclass_fields__
    )


def starts_with(items: Sequence[Any], prefix: Sequence[Any]) -> bool:
    """Whether the first of `items` are identical to `prefix`."""
    return len(items) >= len(prefix) and _all_identical(prefix, items[: len(prefix)])


def changed_items(
    old: Any, new: Any, is_same: Callable[[Any, Any], bool]
) -> tuple[list[Any], list[Any]] | None:
    """The indexes or keys of the items that were changed and added, if that is all and they are few."""
    if type(old) is not type(new) or type(new) not in (list, dict) or len(new) < len(old):
        return None
    keys: Any
    added: list[Any]
    if type(new) is list:
        keys, then, now, added = (
            range(len(old)),
            old,
            new[: len(old)],
            list(range(len(old), len(new))),
        )
    else:
        keys, then, now, added = (
            list(old),
            list(old.values()),
            list(new.values())[: len(old)],
            list(new),
        )
        if added[: len(old)] != keys:
            return None
        del added[: len(old)]
    changed = (
        [] if is_same(then, now) else list(compress(keys, map(not_, map(identical, then, now))))
    )
    return (changed, added) if len(changed) <= max(len(old) // 2, 1) else None


def _all_identical(old: Sequence[Any], new: Sequence[Any]) -> bool:
    """`identical` for each pair. Many records go a level at a time, so that the loops run in C."""
    if all(map(is_, old, new)):
        return True
    kinds = {*map(type, old), *map(type, new)} if len(old) > SHORT_LIST else set()
    cls = kinds.pop() if len(kinds) == 1 else object
    if issubclass(cls, BaseModel):
        return [*map(_FIELDS_SET, old)] == [*map(_FIELDS_SET, new)] and all(
            _all_identical([*map(p, old)], [*map(p, new)]) for p in _MODEL_PARTS
        )
    if cls is not dict:
        return all(map(identical, old, new))
    return (
        [*map(len, old)] == [*map(len, new)]
        and _all_identical([*_flat(old)], [*_flat(new)])
        and _all_identical([*_flat(map(dict.values, old))], [*_flat(map(dict.values, new))])
    )


def compares_exactly(hint: Any) -> bool:
    """Whether equal values of this type are stored alike, as 0.0 and -0.0 are not."""
    return hint in (str, int) or is_exact_record(hint)


def is_exact_record(hint: Any) -> bool:
    """Whether this immutable class promises that an equal value can stand for any of its own."""
    return bool(getattr(hint, "__dict__", {}).get("compares_exactly"))
