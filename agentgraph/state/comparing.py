"""Telling whether a draft's value is still the committed one, and if it is a list, what changed."""

import dataclasses
from collections.abc import Callable, Iterator, Sequence
from itertools import chain, compress
from operator import attrgetter, is_, is_not
from typing import Any, NamedTuple

from pydantic import BaseModel

from agentgraph.state.log import Gap, Log, gaps, peek
from agentgraph.state.values import ATOMS, SHORT_LIST

IsSame = Callable[[Any, Any], bool]
_flat = chain.from_iterable
_MODEL_PARTS = [attrgetter(n) for n in ("__dict__", "__pydantic_extra__", "__pydantic_private__")]
_FIELDS_SET = attrgetter("__pydantic_fields_set__")
_MOST_SPLICES = 64  # each moves the rest of the list


def identical(old: Any, new: Any) -> bool:
    """Whether `new` is surely `old` or a copy of it. Unlike `==`, order counts and 1 is not True."""
    if old is new:
        return True
    cls = type(old)
    if cls is not type(new):
        return False
    if cls is str or cls is int or cls is bytes:
        return bool(old == new)
    if cls is list or cls is tuple:
        return len(old) == len(new) and _all_identical(old, new)
    if cls is dict:
        return (
            len(old) == len(new)
            and all(map(identical, old, new))
            and all(map(identical, old.values(), new.values()))
        )
    if cls in ATOMS:
        return old == new and repr(old) == repr(new)  # -0.0, 1.10 and a time zone show only there
    if cls is set:
        return set(map(id, old)) == set(map(id, new))
    if cls is Log:
        return len(old) == len(new) and all(
            identical(peek(old, was), peek(new, now)) for was, now in gaps(old, new)
        )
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


def _all_identical(old: Sequence[Any], new: Sequence[Any]) -> bool:
    """`identical` for each pair. Many records go a level at a time, so that the loops run in C."""
    if all(map(is_, old, new)):
        return True
    if len(old) <= SHORT_LIST:
        return all(map(identical, old, new))
    differ = list(map(is_not, old, new))
    old, new = list(compress(old, differ)), list(compress(new, differ))
    kinds = {*map(type, old), *map(type, new)}
    cls = kinds.pop() if len(kinds) == 1 else object
    if issubclass(cls, BaseModel):
        return [*map(_FIELDS_SET, old)] == [*map(_FIELDS_SET, new)] and all(
            _all_identical([*map(p, old)], [*map(p, new)]) for p in _MODEL_PARTS
        )
    if cls is not dict and cls is not list:
        return all(map(identical, old, new))
    return (
        [*map(len, old)] == [*map(len, new)]
        and _all_identical([*_flat(old)], [*_flat(new)])
        and (cls is list or _all_identical(_values(old), _values(new)))
    )


def _values(dicts: Sequence[dict[Any, Any]]) -> list[Any]:
    return [*_flat(map(dict.values, dicts))]


def compares_exactly(hint: Any) -> bool:
    """Whether equal values of this type are stored alike, as 0.0 and -0.0 are not."""
    return hint in (str, int) or is_exact_record(hint)


def is_exact_record(hint: Any) -> bool:
    """Whether this immutable class promises that an equal value can stand for any of its own."""
    return bool(getattr(hint, "__dict__", {}).get("compares_exactly"))


class Splice(NamedTuple):
    """`items` take the place of those from `start` up to `stop`, once earlier splices are made."""

    start: int
    stop: int
    items: list[Any]
    is_append: bool


Replaced = list[tuple[int, Any, Any]]
"""Items that were edited or replaced: each one's old index, old value and new value."""


def list_edits(old: Any, new: Any, is_same: IsSame = identical) -> tuple[Replaced, list[Splice]]:
    """What turns one list or log into another: first the replacements, then the splices.

    `is_same` compares two items, or two lists of them. Of logs, only the gaps are looked at.
    """
    replaced: Replaced = []
    splices = []
    for was, now in gaps(old, new):
        before = old if type(old) is list else peek(old, was)
        after = new if type(new) is list else peek(new, now)
        for lost, gained in _differences(before, after, is_same):
            pairs = zip(lost, gained, strict=False)
            replaced += [(was.start + i, before[i], after[j]) for i, j in pairs]
            if len(lost) != len(gained):
                paired = min(len(lost), len(gained))
                start, added = now.start + gained.start + paired, peek(after, gained[paired:])
                is_append = bool(added) and was.start + lost.stop == len(old)
                splices.append(Splice(start, start + len(lost) - paired, added, is_append))
    return replaced, splices


def _differences(old: list[Any], new: list[Any], is_same: IsSame) -> Iterator[Gap]:
    """The stretches in which two lists differ, in time linear in their length."""
    size = len(old)
    # Most often a list is as it was, or has grown at its end.
    if (
        size <= len(new)
        and is_same(old[-1:], new[size - 1 : size])
        and is_same(old, new if size == len(new) else new[:size])
    ):
        yield range(size, size), range(size, len(new))
        return
    i = j = _same_run(old, 0, new, 0, is_same)
    tail = _same_run(old[i:][::-1], 0, new[j:][::-1], 0, is_same)
    old, new = old[: size - tail], new[: len(new) - tail]
    splices = 0
    while splices < _MOST_SPLICES and (skip := _next_match(old, i, new, j, is_same)):
        yield range(i, i + skip[0]), range(j, j + skip[1])
        splices += skip[0] != skip[1]
        run = _same_run(old, i + skip[0], new, j + skip[1], is_same)
        i, j = i + skip[0] + run, j + skip[1] + run
    yield range(i, len(old)), range(j, len(new))


def _same_run(old: list[Any], i: int, new: list[Any], j: int, is_same: IsSame) -> int:
    """How many items are the same from these indexes on. Whole slices compare faster than items."""
    most, run, step = min(len(old) - i, len(new) - j), 0, 1
    while step := min(step, most - run):
        if is_same(old[i + run : i + run + step], new[j + run : j + run + step]):
            run, step = run + step, step * 2
        else:
            most, step = run + step - 1, step // 2
    return run


def _next_match(
    old: list[Any], i: int, new: list[Any], j: int, is_same: IsSame
) -> tuple[int, int] | None:
    """How many items to skip in each list, as replaced, removed or inserted, to find the same again."""
    if i < len(old) and j < len(new):
        for n in range(1, max(len(old) - i, len(new) - j)):
            for a, b in (n, n), (n, 0), (0, n):
                if i + a < len(old) and j + b < len(new) and is_same(old[i + a], new[j + b]):
                    return a, b
    return None
