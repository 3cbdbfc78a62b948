"""The base class of every state, and how a draft of one stays private."""

from collections.abc import Callable, Collection, Mapping
from threading import RLock
from typing import TYPE_CHECKING, Any, NoReturn, Self, TypeVar

from pydantic import BaseModel, ConfigDict

from agentgraph.state.copying import MODEL_SLOTS

Copiers = Mapping[str, Callable[[Any], Any]]
_lock = RLock()  # a node may hand its state to several threads


class State(BaseModel):
    """The data that moves along a graph's edges: a pydantic model that holds only JSON data."""

    # For a draft: the values of the committed state, and how to copy those that can be edited.
    __slots__ = ("__draft_of__",)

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
            and (name in chosen or not (field.default_factory and _may_be_random(vars(self)[name])))
        ]

    if not TYPE_CHECKING:  # so that type checkers still refuse it

        def __getitem__(self, name: object, *_: object) -> NoReturn:
            raise TypeError(f"A state is not a dict. Write state.{name}, not state[{name!r}].")

        __setitem__ = __getitem__


def _may_be_random(value: object) -> bool:
    """Whether a default factory may give another value each time, as for an id or a time."""
    return not isinstance(value, Collection | BaseModel) or isinstance(value, str)


S = TypeVar("S", bound=State)
_origin = vars(State)["__draft_of__"]
# A step makes two states, and a slot's own setter is faster than `object.__setattr__`.
_set_values, _set_fields_set, _set_extra, _set_private = (slot.__set__ for slot in MODEL_SLOTS)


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
            committed, copiers = _origin.__get__(state)
        except AttributeError:
            return value
        if value is not committed[name] or name not in copiers:
            return value
        with _lock:
            if state.__dict__[name] is value:  # or else another thread was first
                state.__dict__[name] = copiers[name](value)
            return state.__dict__[name]

    def __set__(self, state: State, value: Any) -> None:
        state.__dict__[self.name] = value


def unshare(state: State) -> None:
    """Make a draft copy every field that it still shares."""
    for name in list(state.__dict__):
        getattr(state, name)


def assemble(cls: type[S], values: dict[str, Any]) -> S:
    """A state that holds `values`, which are valid already."""
    state = object.__new__(cls)
    _set_values(state, values)
    _set_fields_set(state, set(values))
    _set_extra(state, None)
    _set_private(state, None)
    return state


def lazy_draft(state: S, copiers: Copiers) -> S:
    """A draft that shares the fields of `state` until they are read."""
    draft = assemble(type(state), state.__dict__.copy())
    if copiers:
        _origin.__set__(draft, (state.__dict__, copiers))
    return draft
