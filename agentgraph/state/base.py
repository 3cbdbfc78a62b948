"""The base class of every state, and how a draft of one stays private."""

import sys
from collections.abc import Callable, Collection, Mapping
from typing import TYPE_CHECKING, Any, NoReturn, Self, TypeVar

from pydantic import BaseModel, ConfigDict

from agentgraph.state.loans import Loan, Place, can_lend, lock
from agentgraph.state.sites import uses_of

Copiers = Mapping[str, Callable[[Any], Any]]
NO_LOANS: Mapping[str, Place] = {}


class State(BaseModel):
    """The data that moves along a graph's edges: a pydantic model that holds only JSON data."""

    # A draft's `Sharing`. For a committed state, its last draft and the details that that one changed.
    __slots__ = ("__draft_of__", "__last_draft__", "__touched__")

    model_config = ConfigDict(extra="forbid", ser_json_bytes="base64", val_json_bytes="base64")

    def __copy__(self) -> Self:
        unshare(self)
        return super().__copy__()

    def __iter__(self) -> Any:
        unshare(self)
        return super().__iter__()

    def differs_as_input(self, earlier: Self, chosen: Collection[str]) -> list[str]:
        """The fields that make this another input than `earlier`, when both come with one key.

        A default that is made anew each time, such as an id, does not count unless it was `chosen`.
        """
        return [
            name
            for name, field in type(self).model_fields.items()
            if getattr(self, name) != getattr(earlier, name)
            and (name in chosen or not (field.default_factory and _is_made(getattr(self, name))))
        ]

    if not TYPE_CHECKING:  # so that type checkers still refuse it

        def __getitem__(self, name: object, *_: object) -> NoReturn:
            raise TypeError(f"A state is not a dict. Write state.{name}, not state[{name!r}].")

        __setitem__ = __getitem__


def _is_made(value: object) -> bool:
    return not isinstance(value, Collection | BaseModel) or isinstance(value, str)


S = TypeVar("S", bound=State)
_origin = vars(State)["__draft_of__"]
# A step makes two states, and a slot's own setter is faster than `object.__setattr__`.
set_values, _set_fields_set, _set_extra, _set_private = (
    vars(BaseModel)[slot].__set__
    for slot in (
        "__dict__",
        "__pydantic_fields_set__",
        "__pydantic_extra__",
        "__pydantic_private__",
    )
)


class Sharing:
    """What a draft shares with the committed state, the fields that it may borrow, and its loans."""

    __slots__ = ("copiers", "lendable", "loans", "values")

    def __init__(
        self, values: dict[str, Any], copiers: Copiers, lendable: Mapping[str, Place]
    ) -> None:
        self.values = values
        self.copiers = copiers
        self.lendable = lendable
        self.loans: dict[str, Loan] = {}


class CopyOnRead:
    """Gives a draft its own copy of a mutable field when a node first gets hold of it.

    A step therefore pays nothing for the fields that it leaves alone.
    """

    def __init__(self, name: str) -> None:
        self.name = name

    def __get__(self, state: State | None, owner: type | None = None) -> Any:
        name = self.name
        if state is None or name not in state.__dict__:
            raise AttributeError(name)
        value = state.__dict__[name]
        try:
            sharing: Sharing = _origin.__get__(state)
        except AttributeError:
            return value
        if value is not sharing.values[name] or name not in sharing.copiers:
            return value
        if (uses := uses_of(name, sys._getframe(1))) == ("size",):
            return value
        with lock:
            loan = sharing.loans.get(name)
            if state.__dict__[name] is not value:  # another thread was first
                return state.__dict__[name]
            if uses and (place := sharing.lendable.get(name)) and can_lend(value, place, uses[0]):
                if loan is None:
                    loan = Loan(state.__dict__, name, place, sharing.copiers[name])
                    sharing.loans[name] = loan
                return loan.stand_in(uses)
            value = state.__dict__[name] = loan.end() if loan else sharing.copiers[name](value)
            return value

    def __set__(self, state: State, value: Any) -> None:
        state.__dict__[self.name] = value


def unshare(state: State) -> None:
    """Make a draft copy every field that it still shares."""
    for name in list(state.__dict__):
        getattr(state, name)


def assemble(cls: type[S], values: dict[str, Any]) -> S:
    """A state that holds `values`, which are valid already."""
    state = object.__new__(cls)
    set_values(state, values)
    _set_fields_set(state, set(values))
    _set_extra(state, None)
    _set_private(state, None)
    return state


def lazy_draft(state: S, copiers: Copiers, lendable: Mapping[str, Place] = NO_LOANS) -> S:
    """A draft that shares the fields of `state` until they are read."""
    draft = assemble(type(state), state.__dict__.copy())
    if copiers:
        _origin.__set__(draft, Sharing(state.__dict__, copiers, lendable))
    return draft


def call_in_loans(draft: State) -> dict[str, Loan]:
    """The loans that a draft still has. It gets no more."""
    sharing: Sharing = _origin.__get__(draft)
    with lock:
        loans, sharing.loans, sharing.lendable = sharing.loans, {}, NO_LOANS
    return loans and {name: loan for name, loan in loans.items() if not loan.ended}
