"""Deps for a replay or a test that was given none."""

import functools
import inspect
from collections.abc import Callable
from contextlib import suppress
from enum import Enum
from types import MethodType, NoneType, UnionType
from typing import Any, NoReturn, Union, get_args, get_origin, get_type_hints

from agentgraph.engine.signals import Halt
from agentgraph.errors import GraphError

_DATA = (str, bytes, int, float, list, tuple, dict, set, frozenset, Enum)
_OPERATORS = (
    *("bool", "str", "format", "int", "float", "index", "fspath", "call"),
    *("len", "iter", "aiter", "contains", "getitem", "setitem", "enter", "exit", "aenter", "aexit"),
    *("eq", "ne", "lt", "le", "gt", "ge"),
    *(side + name for name in ("add", "sub", "mul", "truediv") for side in ("", "r")),
)


class AbsentDepsError(GraphError):
    """A node needs more of its deps than the names of their methods."""

    path = "ctx.deps"


class Absent:
    """Has the members of a class, so that nodes can name them in effects, and can use none.

    Where the class is `Any`, it has every member.
    """

    def __init__(self, cls: Any, path: str = "ctx.deps") -> None:
        self.__cls = get_origin(cls) or cls
        self.__path = path
        self.__name__ = path.rpartition(".")[2]

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        path = f"{self.__path}.{name}"
        found = Absent(Any, path) if self.__cls is Any else self.__member(name, path)
        # Kept, because an effect's argument is recognised as one of the deps by identity.
        setattr(self, name, found)
        return found

    def __member(self, name: str, path: str) -> Any:
        def refuse(*_: Any, **__: Any) -> NoReturn:
            _refuse(path)

        member = inspect.getattr_static(self.__cls, name, None)
        if inspect.isfunction(member):
            return MethodType(functools.wraps(member)(refuse), self)
        if callable(member) or isinstance(member, classmethod):
            return functools.wraps(getattr(self.__cls, name), updated=())(refuse)
        hint = _declared_type(self.__cls, name, member)
        cls = get_origin(hint) or hint
        if cls is Callable:
            refuse.__name__ = name
            refuse.__annotations__ = {"return": (Any, *get_args(hint))[-1]}
            return refuse
        if not isinstance(cls, type) or cls is Any or issubclass(cls, _DATA):
            refuse()
        return Absent(cls, path)

    def __repr__(self) -> str:
        return f"<absent {self.__path}>"

    def _refuse_operator(self, *_: Any, **__: Any) -> Any:  # an effect cannot be a NoReturn
        _refuse(self.__path)


# Without these, `if ctx.deps.limit > 5` would pass for a change in the node's behaviour.
for _name in _OPERATORS:
    setattr(Absent, f"__{_name}__", Absent._refuse_operator)


def _refuse(path: str) -> NoReturn:
    error = AbsentDepsError(
        f"A node uses {path}, other than as an effect whose result is known. Pass deps=."
    )
    error.path = path
    raise Halt(error)


def _declared_type(cls: type, name: str, member: Any) -> Any:
    """What a property, the class or its constructor says that an attribute is."""
    getter = getattr(member, "fget", None) or getattr(member, "func", None)
    constructor = inspect.getattr_static(cls, "__init__")
    for owner, key in [(getter, "return")] if getter else [(cls, name), (constructor, name)]:
        with suppress(NameError, TypeError, KeyError):
            hint = get_type_hints(owner)[key]
            options = get_args(hint) if get_origin(hint) in (Union, UnionType) else (hint,)
            kinds = [option for option in options if option is not NoneType]
            # A constructor's `client=None` is a default to fill in. A field may really be None.
            return (
                kinds[0]
                if len(kinds) == 1 and (owner is constructor or len(options) == 1)
                else None
            )
    return None
