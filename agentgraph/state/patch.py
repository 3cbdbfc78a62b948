"""Comparing two values, and patches: the difference between two JSON documents, as it is stored."""

import dataclasses
from collections.abc import Callable, Iterator, Sequence
from itertools import chain, compress
from operator import attrgetter, is_, is_not
from typing import Any, Literal, NamedTuple, NotRequired

from pydantic import BaseModel
from typing_extensions import TypedDict

from agentgraph.state.copying import ATOMS, SHORT_LIST, clone
from agentgraph.state.log import Gap, Log, gaps, peek

IsSame = Callable[[Any, Any], bool]
_flat = chain.from_iterable
_MODEL_PARTS = [attrgetter(n) for n in ("__dict__", "__pydantic_extra__", "__pydantic_private__")]
_FIELDS_SET = attrgetter("__pydantic_fields_set__")
_MOST_SPLICES = 64  # each moves the rest of the list
Path = list[str | int]
SHORT_TEXT = 80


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
        if not was and now:
            splices.append(Splice(now.start, now.start, peek(new, now), was.start == len(old)))
            continue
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


class Change(TypedDict):
    """One edit. `splice` puts the items in `value` in the place of those from `start` to `stop`."""

    op: Literal["set", "append", "splice", "remove"]
    path: Path
    value: NotRequired[Any]
    start: NotRequired[int]
    stop: NotRequired[int]


Patch = list[Change]


def whole(document: Any) -> Patch:
    """The patch that gives `document`, whatever came before."""
    return [{"op": "set", "path": [], "value": document}]


def diff(old: Any, new: Any, path: Path) -> Iterator[Change]:
    """The changes that turn `old` into exactly `new`, key order included."""
    cls = type(old) if type(old) is type(new) else None
    if cls is list:
        yield from _diff_lists(old, new, path)
    elif cls is dict and keeps_order(old, new):
        for key in old:
            if key not in new:
                yield {"op": "remove", "path": [*path, key]}
        for key, value in new.items():
            if key not in old:
                yield {"op": "set", "path": [*path, key], "value": value}
            elif old[key] is not value:
                yield from diff(old[key], value, [*path, key])
    elif cls is str and SHORT_TEXT < len(old) < len(new) and new.startswith(old):
        yield {"op": "append", "path": path, "value": new[len(old) :]}
    elif not identical(old, new):
        yield {"op": "set", "path": path, "value": new}


def keeps_order(old: dict[Any, Any], new: dict[Any, Any]) -> bool:
    """Whether the keys that `new` has kept come first, in their old order."""
    kept = list(filter(new.__contains__, old))
    return kept == list(new)[: len(kept)]


def _diff_lists(old: list[Any], new: list[Any], path: Path) -> Patch:
    replaced, splices = list_edits(old, new)
    edits = [change for i, was, now in replaced for change in diff(was, now, [*path, i])]
    if sum(edit["op"] == "set" for edit in edits) > max(len(new) // 2, 2):
        return [{"op": "set", "path": path, "value": new}]
    return edits + [spliced(path, splice, splice.items) for splice in splices]


def spliced(path: Path, splice: Splice, data: list[Any]) -> Change:
    """The change that makes `splice` in the list at `path`, with `data` for its items."""
    if splice.is_append:
        return {"op": "append", "path": path, "value": data}
    return {"op": "splice", "path": path, "start": splice.start, "stop": splice.stop, "value": data}


def apply(
    document: Any, patch: Patch, copied: set[int] | None = None, copy: Callable[[Any], Any] = clone
) -> Any:
    """Edit `document` in place and return it. It gets a `copy` of each value in `patch`.

    If the document is shared, `copied` has the ids of those lists and dicts in it that are its own.
    Any other is copied before it is edited.
    """
    root = [document]
    for change in patch:
        parent: Any = root
        key: str | int = 0
        for part in change["path"]:
            parent, key = parent[key] if copied is None else _own(parent, key, copied), part
        op = change["op"]
        if op == "set":
            parent[key] = copy(change["value"])
        elif op == "remove":
            del parent[key]
        else:
            if copied is not None and type(parent[key]) is list:
                _own(parent, key, copied)
            if op == "append":
                parent[key] += copy(change["value"])
            else:
                parent[key][change["start"] : change["stop"]] = copy(change["value"])
    return root[0]


def _own(parent: Any, key: str | int, copied: set[int]) -> Any:
    if id(parent[key]) not in copied:
        parent[key] = parent[key].copy()
        copied.add(id(parent[key]))
    return parent[key]
