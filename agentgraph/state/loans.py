"""A committed value, lent to one draft so that a step pays only for the parts that it touches."""

from collections.abc import Callable, Iterable
from copy import copy
from threading import RLock
from typing import Any, Protocol

from pydantic import BaseModel

from agentgraph.state.sites import Uses
from agentgraph.state.values import clone

lock = RLock()  # a node may hand its state to several threads
_NOTHING = object()


class Place(Protocol):
    """What a type allows: the `kinds` of value that may be lent, and a dict's keys."""

    kinds: tuple[type, ...]
    key_type: Any

    def below(self, value: Any, key: Any) -> "Place": ...


def items_of(value: Any) -> Any:
    """A list or dict itself, and the fields of a model."""
    return value if type(value) is list or type(value) is dict else vars(value)


def shallow_copy(value: Any) -> Any:
    """A list, dict or model with the same items."""
    return value.copy() if type(value) is list or type(value) is dict else copy(value)


def can_lend(value: Any, place: Place, use: str) -> bool:
    """Whether a loan of `value` can stand in for it in this use."""
    cls = type(value)
    return cls in place.kinds and use == ("item" if cls is list or cls is dict else "field")


class Loan:
    """Edits the list, dict or model `holder[key]` in place, and keeps what it takes to undo that.

    It stands in for that value in one operation at a time, so a node never holds it, and no committed
    item gets out. Once it has `ended`, `value` is the draft's own deep copy.
    """

    __slots__ = (
        *("_copy", "_holder", "_key", "_place", "_is_over"),
        *("added", "ended", "inner", "items", "originals", "value"),
    )

    def __init__(self, holder: Any, key: Any, place: Place, copy: Callable[[Any], Any]) -> None:
        self._holder, self._key, self._place, self._copy = holder, key, place, copy
        self.value = holder[key]
        self.items = items_of(self.value)
        self.originals: dict[Any, Any] = {}  # of the items that were replaced or read
        self.added: dict[Any, None] = {}
        self.inner: dict[Any, Loan] = {}  # of shallow copies, which have taken their items' places
        self.ended = self._is_over = False

    def stand_in(self, uses: Uses) -> Any:
        """What to give the code that is about to make these uses of the value, each of the last's result."""
        if uses[0] == "field":
            return _Fields(self, uses[1:])
        return _Items(self, uses[1:]) if len(uses) > 1 else self

    def hand_on(self) -> None:
        """The step is over, and the items are the next one's."""
        self._is_over = True
        for inner in self.inner.values():
            inner._holder = None
            inner.hand_on()

    def end(self) -> Any:
        """Give the committed items back, and give the draft's own copy of them."""
        with lock:
            if not self.ended:
                for inner in () if self._is_over else self.inner.values():
                    inner.end()
                lent, items, self.ended = self.value, self.items, True
                self.value = self._copy(lent)
                self.items = items_of(self.value)
                if not self._is_over:
                    for key in (*self.originals, *self.added):
                        self.items[key] = items[key]  # the node may hold these
                    self._undo(items)
                if self._holder is not None and self._is_in_its_place(lent):
                    self._holder[self._key] = self.value
            return self.value

    def _is_in_its_place(self, lent: Any) -> bool:
        holder, key = self._holder, self._key
        return (holder[key] if type(holder) is list else holder.get(key)) is lent

    def _undo(self, items: Any) -> None:
        for key in reversed(self.added):
            del items[key]
        for key, original in self.originals.items():
            items[key] = original

    def _known_as(self, key: Any) -> Any:
        """`key` as the logs know it. One that they cannot know ends the loan."""
        is_list = type(self.items) is list
        if self._is_over or type(key) is not (int if is_list else self._place.key_type):
            self.end()
        is_from_end = is_list and not self.ended and -len(self.items) <= key < 0
        return key + len(self.items) if is_from_end else key

    def take(self, key: Any, uses: Uses = ()) -> Any:
        """The item under `key`, for code that makes these `uses` of it."""
        with lock:
            is_slice = type(key) is slice and type(self.items) is list
            if is_slice and 2 * len(indexes := range(len(self.items))[key]) <= len(self.items):
                return [self.take(index) for index in indexes]
            key = self._known_as(key)
            item = self.items[key]
            if self.ended or key in self.added or uses == ("size",):
                return item
            if (inner := self.inner.get(key)) and not inner.ended:
                is_lent = uses and can_lend(item, inner._place, uses[0])
                return inner.stand_in(uses) if is_lent else inner.end()
            if key in self.originals:
                return item
            if uses and can_lend(item, place := self._place.below(self.value, key), uses[0]):
                self.originals[key], self.items[key] = item, shallow_copy(item)
                inner = self.inner[key] = Loan(self.items, key, place, clone)
                return inner.stand_in(uses)
            if (own := clone(item)) is not item:
                self.originals[key], self.items[key] = item, own
            return own

    __getitem__ = take

    def __setitem__(self, key: Any, item: Any) -> None:
        with lock:
            key = self._known_as(key)
            if not self.ended and key in self.inner:
                self.inner[key].end()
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
            (self.end() if self._is_over else self.items).append(item)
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

    def get(self, key: Any, default: Any = None, /, uses: Uses = ()) -> Any:
        """As a dict's."""
        return default if self.items.get(key, _NOTHING) is _NOTHING else self.take(key, uses)

    def setdefault(self, key: Any, default: Any = None, /, uses: Uses = ()) -> Any:
        """As a dict's."""
        with lock:
            if self.items.get(key, _NOTHING) is _NOTHING:
                self[key] = default
            return self.take(key, uses)

    def update(self, /, *others: Any, **named: Any) -> None:
        """As a dict's."""
        if {type(self.items), *map(type, others)} == {dict}:
            for key, item in dict(*others, **named).items():
                self[key] = item
        else:
            self.end().update(*others, **named)


class _Items:
    """A lent list or dict, for code that goes on to use the item that it gets."""

    def __init__(self, loan: Loan, uses: Uses) -> None:
        self._loan, self._uses = loan, uses

    def __getitem__(self, key: Any) -> Any:
        return self._loan.take(key, self._uses)

    def get(self, key: Any, default: Any = None, /) -> Any:
        return self._loan.get(key, default, self._uses)

    def setdefault(self, key: Any, default: Any = None, /) -> Any:
        return self._loan.setdefault(key, default, self._uses)


class _Fields(tuple[Loan, Uses]):
    """A lent model. Whatever is not a plain read or write of a field goes to the draft's own copy."""

    __slots__ = ()

    def __new__(cls, loan: Loan, uses: Uses) -> "_Fields":
        return super().__new__(cls, (loan, uses))

    def __getattribute__(self, name: str) -> Any:
        loan, uses = self
        return loan.take(name, uses) if name in loan.items else getattr(loan.end(), name)

    def __setattr__(self, name: str, value: Any) -> None:
        loan, _ = self
        model: BaseModel = loan.value
        if name in model.model_fields_set:
            loan[name] = value
        else:
            setattr(loan.end(), name, value)
