"""`Log`, a sequence that costs a step only the items that it touches.

Each item has a position, which stays as it is when items come and go at either end. The items
that have been committed are in *pages*, which never change, so every draft shares them. An item
that a log hands out, or is given, is its *own*: it is copied from the pages when it is first read.
"""

from collections.abc import Callable, Iterable, Iterator, MutableSequence
from copy import deepcopy
from operator import index as as_index
from reprlib import recursive_repr
from threading import RLock
from typing import Any, SupportsIndex, TypeVar, final, get_args, overload

from pydantic import GetCoreSchemaHandler
from pydantic_core import CoreSchema, SchemaSerializer, core_schema

from agentgraph.state.copying import clone

T = TypeVar("T")
Gap = tuple[range, range]
"""The indexes at which two sequences may differ, in the old one and in the new."""
_Pages = dict[int, dict[int, dict[int, Any]]]
"""Items by chapter, page and position. A page has 64 positions, and a chapter 64 pages."""
_PAGE, _CHAPTER = 6, 12
_NONE: dict[int, Any] = {}
_lock = RLock()  # a node may hand its state to several threads


@final
class Log(MutableSequence[T]):
    """A list for a long history or a queue, as in `notes: Log[str] = Log()`.

    A step that reads a plain list copies all of it. With a `Log`, appending, and reading, editing
    or popping at either end, cost the same at any length. It equals a list of the same items, and
    is stored as one.
    """

    __slots__ = ("_own", "_paged", "_pages", "_start", "_stop")

    def __init__(self, items: Iterable[T] = (), /) -> None:
        self._own: dict[int, T] = dict(enumerate(items))
        self._start, self._stop = 0, len(self._own)
        self._pages: _Pages = {}
        self._paged = range(0)  # the positions in the pages

    def __len__(self) -> int:
        return self._stop - self._start

    @overload
    def __getitem__(self, index: SupportsIndex) -> T: ...
    @overload
    def __getitem__(self, index: slice) -> "Log[T]": ...
    def __getitem__(self, index: SupportsIndex | slice) -> "T | Log[T]":
        with _lock:
            if isinstance(index, slice):
                return Log(map(self._take, range(self._start, self._stop)[index]))
            return self._take(self._position(index))

    @overload
    def __setitem__(self, index: SupportsIndex, value: T) -> None: ...
    @overload
    def __setitem__(self, index: slice, value: Iterable[T]) -> None: ...
    def __setitem__(self, index: SupportsIndex | slice, value: Any) -> None:
        if not isinstance(index, slice):
            with _lock:
                self._own[self._position(index)] = value
        elif index.step in (None, 1):
            self._splice(index, list(value))
        else:
            self._edit_as_list(lambda items: items.__setitem__(index, value))

    def __delitem__(self, index: SupportsIndex | slice) -> None:
        if not isinstance(index, slice):
            self.pop(index)
        elif index.step in (None, 1):
            self._splice(index, [])
        else:
            self._edit_as_list(lambda items: items.__delitem__(index))

    def append(self, value: T) -> None:
        """Add an item at the end."""
        with _lock:
            self._own[self._stop] = value
            self._stop += 1

    def extend(self, values: Iterable[T]) -> None:
        """Add items at the end."""
        for value in list(values) if values is self else values:
            self.append(value)

    def insert(self, index: SupportsIndex, value: T) -> None:
        """Put an item before the one at `index`."""
        self._splice(slice(index, index), [value])

    def pop(self, index: SupportsIndex = -1) -> T:
        """Remove an item and return it: the last, unless `index` says otherwise."""
        with _lock:
            position = self._position(index)
            item, at = self._take(position), position - self._start
            self._splice(slice(at, at + 1), [])
            return item

    def clear(self) -> None:
        """Remove all items."""
        del self[:]

    def sort(self, *, key: Callable[[T], Any] | None = None, reverse: bool = False) -> None:
        """Sort the items in place."""
        self._edit_as_list(lambda items: items.sort(key=key, reverse=reverse))

    def copy(self) -> "Log[T]":
        """Another log of the same items."""
        return Log(self)

    __copy__ = copy

    def __deepcopy__(self, memo: dict[int, Any]) -> "Log[T]":
        twin = memo[id(self)] = sharing(self)
        twin._own = deepcopy(twin._own, memo) if twin._own else {}
        return twin

    def __reduce__(self) -> tuple[Any, ...]:
        return Log, (peek(self),)

    def __add__(self, other: "list[T] | Log[T]") -> "Log[T]":
        return Log([*self, *other]) if isinstance(other, list | Log) else NotImplemented

    def __radd__(self, other: list[T]) -> list[T]:
        return [*other, *self] if isinstance(other, list) else NotImplemented

    def __contains__(self, value: object) -> bool:
        return value in peek(self)

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, list | Log):
            return NotImplemented
        if len(self) != len(other):
            return False
        is_aligned = isinstance(other, Log) and other._start == self._start
        parts = gaps(self, other) if is_aligned else [(None, None)]
        return all(peek(self, mine) == peek(other, theirs) for mine, theirs in parts)

    @recursive_repr("[...]")
    def __repr__(self) -> str:
        return repr(peek(self))

    def _position(self, index: SupportsIndex) -> int:
        position = (index := as_index(index)) + (self._stop if index < 0 else self._start)
        if not self._start <= position < self._stop:
            raise IndexError("Log index out of range")
        return position

    def _take(self, position: int) -> T:
        """The item at `position`, which the caller may edit."""
        if position in self._own:
            return self._own[position]
        shared = self._pages[position >> _CHAPTER][position >> _PAGE][position]
        item: T = clone(shared)
        if item is not shared:
            self._own[position] = item
        return item

    def _splice(self, part: slice, items: list[T]) -> None:
        """Put `items` in the place of `part`. The items on its shorter side move to make room."""
        with _lock:
            positions = range(self._start, self._stop)[part]
            first, last = positions.start, max(positions.start, positions.stop)
            if len(items) == last - first:
                self._own.update(enumerate(items, first))
                return
            is_near_start = first - self._start < self._stop - last
            if is_near_start:
                items, first = [*map(self._take, range(self._start, first)), *items], self._start
            else:
                items, last = [*items, *map(self._take, range(last, self._stop))], self._stop
            for position in range(first, last):
                self._own.pop(position, None)
            if is_near_start:
                self._start = first = last - len(items)
            else:
                self._stop = first + len(items)
            self._own.update(enumerate(items, first))

    def _edit_as_list(self, edit: Callable[[list[Any]], None]) -> None:
        edit(items := list(self))
        self[:] = items

    @classmethod
    def __get_pydantic_core_schema__(cls, source: Any, handler: GetCoreSchemaHandler) -> CoreSchema:
        listed = core_schema.list_schema(handler.generate_schema((*get_args(source), Any)[0]))
        from_python = core_schema.no_info_before_validator_function(_as_list, listed)
        return core_schema.json_or_python_schema(
            # Nothing else holds an item that was just read from JSON, so drafts can share it.
            core_schema.no_info_after_validator_function(lambda items: seal(Log(items)), listed),
            core_schema.no_info_after_validator_function(Log, from_python),
            serialization=core_schema.wrap_serializer_function_ser_schema(_dump, schema=listed),
            metadata={"is_log": True},
        )


def _as_list(value: Any) -> Any:
    return list(value) if type(value) is Log else value


def _dump(value: Any, dump_list: Callable[[Any], Any]) -> Any:
    return dump_list(peek(value) if type(value) is Log else value)


# For a log that no annotation announces, such as one in a question's `about`.
Log.__pydantic_serializer__ = SchemaSerializer(  # type: ignore[attr-defined]
    core_schema.any_schema(serialization=core_schema.wrap_serializer_function_ser_schema(_dump))
)


def peek(items: list[T] | Log[T], indexes: range | None = None) -> list[T]:
    """These items of a list or a log, or all. They are not copied, so they must not be edited."""
    if isinstance(items, list):
        return items if indexes is None else items[indexes.start : indexes.stop]
    with _lock:
        own, pages, start = items._own, items._pages, items._start
        first, last = (0, len(items)) if indexes is None else (indexes.start, indexes.stop)
        return [
            own[at] if at in own else pages[at >> _CHAPTER][at >> _PAGE][at]
            for at in range(start + first, start + last)
        ]


def sharing(log: Log[T]) -> Log[T]:
    """Another log with the same pages, and the very same items of its own."""
    twin: Log[T] = Log.__new__(Log)
    with _lock:
        twin._own, twin._pages, twin._paged = log._own.copy(), log._pages, log._paged
        twin._start, twin._stop = log._start, log._stop
    return twin


def seal(log: Log[T]) -> Log[T]:
    """Move a log's own items, which nobody may edit afterwards, into new pages. Gives the log."""
    old, paged, pages = log._pages, log._paged, log._pages.copy()
    copied: dict[int, dict[int, Any]] = {}

    def page_at(position: int) -> dict[int, Any]:
        """Its page, which is copied, with its chapter, before it is first edited."""
        chapter, page = position >> _CHAPTER, position >> _PAGE
        if page not in copied:
            if pages.get(chapter) is old.get(chapter):
                pages[chapter] = old.get(chapter, _NONE).copy()
            copied[page] = pages[chapter][page] = pages[chapter].get(page, _NONE).copy()
        return copied[page]

    for position, item in log._own.items():
        page_at(position)[position] = item
    for position in (
        *range(paged.start, min(paged.stop, log._start)),
        *range(max(paged.start, log._stop), paged.stop),
    ):
        del page_at(position)[position]
    for page in [page for page, items in copied.items() if not items]:
        del pages[chapter := page >> (_CHAPTER - _PAGE)][page]
        if not pages[chapter]:
            del pages[chapter]
    log._own, log._pages, log._paged = {}, pages, range(log._start, log._stop)
    return log


def gaps(old: Any, new: Any) -> list[Gap]:
    """The stretches between the items that two logs share. Lists share none."""
    if type(old) is not Log or type(new) is not Log:
        return [(range(len(old)), range(len(new)))]
    first, last = max(old._start, new._start), min(old._stop, new._stop)
    unshared = {*old._own, *new._own}
    if old._pages is not new._pages:
        unshared.update(_repaged(old._pages, new._pages))
    found, i, j, shared_from = [], 0, 0, first
    for position in (*sorted(filter(range(first, last).__contains__, unshared)), last):
        if position > shared_from:
            found.append((range(i, shared_from - old._start), range(j, shared_from - new._start)))
            i, j = position - old._start, position - new._start
        shared_from = position + 1
    found.append((range(i, len(old)), range(j, len(new))))
    return [(was, now) for was, now in found if was or now]


def _repaged(old: dict[int, Any], new: dict[int, Any], levels: int = 2) -> Iterator[int]:
    """The positions at which both have an item, and not the same one."""
    for key in [key for key, part in new.items() if old.get(key, part) is not part]:
        yield from _repaged(old[key], new[key], levels - 1) if levels else (key,)
