"""A trial that went wrong, as a story, a picture and a test."""

import tempfile
import traceback
from collections.abc import Mapping
from os import PathLike
from pathlib import Path
from typing import Any

from agentgraph import Failure
from agentgraph.testing.exploring.saving import save_call
from agentgraph.testing.exploring.trial import Trial
from agentgraph.view.picture import Picture, draw_faults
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
        self._marks = trial.world.faults
        self._arguments = arguments
        self._verdict = _verdict(trial)
        self.story = [*(one_line(line, 200) for line in trial.world.story), self._verdict]
        lines = [f"  {number}. {line}" for number, line in enumerate(self.story, 1)]
        if len(lines) > _MOST_LINES:  # the faults and the end matter most
            lines = [line for line in lines[: -_MOST_LINES // 2] if "FAULT" in line] + [
                "  ...",
                *lines[-_MOST_LINES // 2 :],
            ]
        lines.insert(
            0,
            f"It goes wrong with {counted(self.faults, 'fault')}, found in {counted(trials, 'trial')}:",
        )
        if cut_short:
            lines.append(f"There may be a shorter way, since {' and '.join(cut_short)}.")
        self.picture = Path(tempfile.mkdtemp(prefix="agentgraph-"), "counterexample.svg")
        self.draw(self.picture)
        super().__init__(
            "\n".join([*lines, f"Picture: {self.picture}", f"Replay: choices={self.choices!r}"])
        )

    def draw(self, path: str | PathLike[str] | None = None) -> Picture:
        """The run's picture with the faults marked, saved if there is a `path`."""
        return draw_faults(self.run.record, self._marks, one_line(self._verdict, 70), path)

    def save(self, path: str | PathLike[str]) -> None:
        """Write a pytest file that fails until the bug is mended. It imports what `explore` was given."""
        save_call(Path(path), {**self._arguments, "choices": self.choices}, self.story)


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
