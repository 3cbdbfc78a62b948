"""Remembering what was worked out from an immutable object, for as long as that object lives."""

import weakref
from typing import Generic, TypeVar

T = TypeVar("T")


class Memo(Generic[T]):
    """Values by `id`, because hashing and comparing a long history would cost what a memo saves."""

    def __init__(self) -> None:
        self._values: dict[int, T] = {}
        self._watchers: dict[int, object] = {}
        self.by_id = self._values.get

    def remember(self, source: object, value: T) -> T:
        """Keep `value` under the id of `source`, and give it back."""
        key, values, watchers = id(source), self._values, self._watchers
        watchers[key] = weakref.ref(source, lambda _: (values.pop(key), watchers.pop(key)))
        values[key] = value
        return value
