"""A committed list or dict, lent to one draft so that a step pays only for the items that it touches."""

from collections.abc import Callable, Iterable
from threading import RLock
from typing import Any

from agentgraph.state.values import clone

lock = RLock()  # a node may hand its state to several threads


class Loan:
    """Edits `items` in place, and keeps what it takes to undo that. No committed item gets out.

    It stands in for the field in one operation at a time, and a node never holds it. Once it has
    `ended`, `items` is the draft's own deep copy.
    """

    __slots__ = ("_copy", "_draft", "_name", "added", "ended", "is_over", "items", "originals")

    def __init__(self, draft: object, name: str, copy: Callable[[Any], Any]) -> None:
        self._draft = draft
        self._name = name
        self._copy = copy
        self.items = vars(draft)[name]
        self.originals: dict[
            Any, Any
        ] = {}  # of the items that were replaced or read, by index or key
        self.added: dict[Any, None] = {}
        self.ended = False
        self.is_over = False  # the step is, and the items are the next one's

    def end(self) -> Any:
        """Give the committed items back, and give the draft's own copy of them."""
        with lock:
            if not self.ended:
                lent, self.items, self.ended = self.items, self._copy(self.items), True
                if not self.is_over:
                    for key in (*self.originals, *self.added):
                        self.items[key] = lent[key]  # the node may hold these
                    self._undo(lent)
                if vars(self._draft).get(self._name) is lent:
                    vars(self._draft)[self._name] = self.items
            return self.items

    def _undo(self, items: Any) -> None:
        for key in reversed(self.added):
            del items[key]
        for key, original in self.originals.items():
            items[key] = original

    def _place(self, key: Any) -> Any:
        """`key` as the logs know it. One that they cannot know ends the loan."""
        is_list = type(self.items) is list
        if self.is_over or type(key) is not (int if is_list else str):
            self.end()
        return (
            key + len(self.items)
            if is_list and not self.ended and -len(self.items) <= key < 0
            else key
        )

    def __getitem__(self, key: Any) -> Any:
        with lock:
            key = self._place(key)
            item = self.items[key]
            if (
                not (self.ended or key in self.added or key in self.originals)
                and (own := clone(item)) is not item
            ):
                self.originals[key], self.items[key], item = item, own, own
            return item

    def __setitem__(self, key: Any, item: Any) -> None:
        with lock:
            key = self._place(key)
            if not (self.ended or key in self.added or key in self.originals):
                if type(self.items) is dict and key not in self.items:
                    self.added[key] = None
                else:
                    self.originals[key] = self.items[key]
            self.items[key] = item

    def __contains__(self, key: Any) -> bool:
        return key in self.items

    def append(self, item: Any, /) -> None:
        """As a list's."""
        with lock:
            (self.end() if self.is_over else self.items).append(item)
            self.added[len(self.items) - 1] = None

    def extend(self, items: Iterable[Any], /) -> None:
        """As a list's."""
        if type(items) is list and items is not self.items and type(self.items) is list:
            for item in items:
                self.append(item)
        else:
            self.end().extend(items)

    def __iadd__(self, items: Iterable[Any]) -> Any:
        if type(self.items) is not list:
            return self.end().__iadd__(items)
        self.extend(items)
        return self.items  # which goes straight back into the field

    def get(self, key: Any, default: Any = None, /) -> Any:
        """As a dict's."""
        return default if self.items.get(key, self) is self else self[key]

    def setdefault(self, key: Any, default: Any = None, /) -> Any:
        """As a dict's."""
        with lock:
            if self.items.get(key, self) is self:
                self[key] = default
            return self[key]
