"""Deps for a replay that was given none."""

import functools
import inspect
from types import MethodType
from typing import Any, NoReturn, get_type_hints

from agentgraph.errors import GraphError
from agentgraph.runtime.signals import Halt


class Absent:
    """Has the methods of a class, so that nodes can name them in effects, and can call none."""

    def __init__(self, cls: type, path: str = "ctx.deps") -> None:
        self.__cls = cls
        self.__path = path

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        path = f"{self.__path}.{name}"

        def refuse(*_: Any, **__: Any) -> NoReturn:
            raise Halt(
                GraphError(f"A node uses {path} outside ctx.effect, so pass deps= to run it.")
            )

        member = inspect.getattr_static(self.__cls, name, None)
        found: Any
        if inspect.isfunction(member):
            found = MethodType(functools.wraps(member)(refuse), self)
        elif isinstance(member, staticmethod | classmethod):
            found = functools.wraps(getattr(self.__cls, name))(refuse)
        elif (
            isinstance(hint := _hints(self.__cls).get(name), type) and hint.__module__ != "builtins"
        ):
            found = Absent(hint, path)
        else:
            refuse()
        setattr(self, name, found)
        return found


def _hints(cls: type) -> dict[str, Any]:
    try:
        return get_type_hints(cls)
    except NameError:
        return {}
