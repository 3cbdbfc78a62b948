"""A trial that went wrong, as a story, a picture and a pytest file."""

import dataclasses
import inspect
import sys
import tempfile
import traceback
from collections.abc import Mapping, Sequence
from enum import Enum
from os import PathLike
from pathlib import Path
from typing import Any

from pydantic import BaseModel

from agentgraph import Failure, GraphError, StoreError
from agentgraph.state.log import Log
from agentgraph.support.functions import name_of
from agentgraph.testing.exploring.trial import Trial
from agentgraph.view.diagram import Finding
from agentgraph.view.picture import Picture
from agentgraph.view.wording import counted, one_line

_MOST_LINES = 24


class Counterexample(AssertionError):
    """The `run` that went wrong with the fewest `faults`, and then the fewest steps.

    `error` is what the invariant or the user's code raised, and `story` says how it came to that.
    `explore(..., choices=choices)` tries it again, and `picture` is the path of its drawing.
    """

    def __init__(
        self, trial: Trial, trials: int, cut_short: list[str], arguments: Mapping[str, Any]
    ) -> None:
        assert trial.problem is not None
        self.faults = trial.chooser.faults
        self.choices = trial.chooser.made
        self.run = trial.run
        self.error = trial.problem
        self._arguments = arguments
        self.run._finding = Finding(trial.world.faults, verdict := _verdict(trial))
        self.story = [*(one_line(line, 200) for line in trial.world.story), verdict]
        lines = [f"  {number}. {line}" for number, line in enumerate(self.story, 1)]
        if len(lines) > _MOST_LINES:  # the faults and the end matter most
            half = _MOST_LINES // 2
            lines = [*(line for line in lines[:-half] if "FAULT" in line), "  ...", *lines[-half:]]
        faults, tried = counted(self.faults, "fault"), counted(trials, "trial")
        lines.insert(0, f"It goes wrong with {faults}, found in {tried}:")
        if cut_short:
            lines.append(f"There may be a shorter way, since {' and '.join(cut_short)}.")
        self.picture = Path(tempfile.mkdtemp(prefix="agentgraph-"), "counterexample.svg")
        self.draw(self.picture)
        super().__init__(
            "\n".join([*lines, f"Picture: {self.picture}", f"Replay: choices={self.choices!r}"])
        )

    def draw(self, path: str | PathLike[str] | None = None) -> Picture:
        """The run's picture with the faults marked, saved if there is a `path`."""
        return self.run.draw(path)

    def save(self, path: str | PathLike[str]) -> None:
        """Write a pytest file that fails until the bug is mended. It imports what `explore` was given."""
        _write_test(Path(path), {**self._arguments, "choices": self.choices}, self.story)


def _verdict(trial: Trial) -> str:
    assert trial.problem is not None
    failure = Failure.of(trial.problem)
    is_plain = isinstance(trial.problem, AssertionError) and failure.message
    what = one_line((failure.message if is_plain else str(failure)).partition("\n")[0], 300)
    frames = traceback.extract_tb(trial.problem.__traceback__)
    if trial.broke_invariant:
        return f"The invariant failed: {what if failure.message else frames[-1].line}"
    node = trial.run.current.node if trial.run.current else "The run"
    return f"{node} failed with {what} ({Path(frames[-1].filename).name}:{frames[-1].lineno})"


_DEFAULTS_LEFT_OUT = ("max_trials", "max_seconds", "reduce", "sometimes")


def _write_test(path: Path, arguments: Mapping[str, Any], story: Sequence[str]) -> None:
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
            pairs = (f"{self.of(k, where)}: {self.of(v, where)}" for k, v in value.items())
            return "{" + ", ".join(pairs) + "}"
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
