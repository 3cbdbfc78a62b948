"""Writing a call of `explore` as a pytest file."""

import dataclasses
import inspect
import sys
from collections.abc import Mapping, Sequence
from enum import Enum
from pathlib import Path
from typing import Any

from pydantic import BaseModel

from agentgraph import GraphError, StoreError
from agentgraph.state.log import Log
from agentgraph.support.functions import name_of

_DEFAULTS_LEFT_OUT = ("max_trials", "max_seconds", "reduce", "sometimes")


def save_call(path: Path, arguments: Mapping[str, Any], story: Sequence[str]) -> None:
    """Write a new file that calls `explore` with these arguments."""
    source = _Source([arguments["invariant"], arguments["make_deps"], type(arguments["given"])])
    lines = [
        f"        {name}={source.of(value, name)},"
        for name, value in arguments.items()
        if value is not None and name not in _DEFAULTS_LEFT_OUT
    ]
    text = [
        '"""A counterexample, which fails until its bug is mended."""',
        "",
        *(f"import {module}" for module in sorted(source.modules)),
        "from agentgraph.testing import explore",
        "",
        "",
        "def test_counterexample():",
        *(f"    # {ascii(line)[1:-1]}" for line in story),
        "    explore(",
        *lines,
        "    )",
    ]
    try:
        with path.open("x", encoding="utf-8") as file:
            file.write("\n".join(text) + "\n")
    except OSError as error:
        raise StoreError(f"{path} cannot be made: {error.strerror}. Choose another path.") from None


class _Source:
    """Python for values. One that is no plain data must have a name at the top of a module."""

    def __init__(self, neighbours: Sequence[Any]) -> None:
        self.modules: set[str] = set()
        self._nearest = [getattr(value, "__module__", "") for value in neighbours]

    def of(self, value: Any, where: str) -> str:
        """An expression for `value`, which was given as `where`."""
        if value is None or type(value) in (str, bytes, int, bool):
            return ascii(value)
        if type(value) is float:
            return f"float('{value}')"
        if isinstance(value, Enum):
            return f"{self.of(type(value), where)}[{value.name!a}]"
        if type(value) is list or type(value) is tuple:
            items = "".join(f"{self.of(item, where)}, " for item in value)
            return f"[{items[:-2]}]" if type(value) is list else f"({items[:-1]})"
        if type(value) is Log:
            return f"{self.of(Log, where)}({self.of(list(value), where)})"
        if type(value) is dict:
            return (
                "{"
                + ", ".join(f"{self.of(k, where)}: {self.of(v, where)}" for k, v in value.items())
                + "}"
            )
        if isinstance(value, BaseModel):
            text = value.model_dump_json(exclude_unset=True, round_trip=True, by_alias=True)
            return f"{self.of(type(value), where)}.model_validate_json({text!a})"
        if isinstance(value, BaseException):
            return f"{self.of(type(value), where)}(*{self.of(value.args, where)})"
        if dataclasses.is_dataclass(value) and not isinstance(value, type):
            fields = (
                f"{f.name}={self.of(getattr(value, f.name), where)}"
                for f in dataclasses.fields(value)
                if f.init
            )
            return f"{self.of(type(value), where)}({', '.join(fields)})"
        return self._name(value, where)

    def _name(self, value: Any, where: str) -> str:
        own = [value.__module__] if inspect.isclass(value) or inspect.isfunction(value) else []
        for module in filter(
            None, map(sys.modules.get, [*own, *self._nearest, *list(sys.modules)])
        ):
            for name, held in list(getattr(module, "__dict__", {}).items()):
                if held is value and name.isidentifier():
                    if module.__name__ == "builtins":
                        return str(name)
                    is_script = module.__name__ == "__main__" and hasattr(module, "__file__")
                    self.modules.add(
                        home := Path(str(module.__file__)).stem if is_script else module.__name__
                    )
                    return f"{home}.{name}"
        raise GraphError(
            f"A saved test has to import {name_of(value)}, which was given as {where}. "
            "Give it a name at the top of a module."
        )
