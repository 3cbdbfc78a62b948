"""What every command that advances a run does around it: progress, outcome, picture, exit code."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any, NoReturn

from pydantic_core import to_jsonable_python
from typer import Exit

from agentgraph import AgentGraphError, Run
from agentgraph.cli.errors import ExitCode, report
from agentgraph.cli.output import note, one_line, print_json, readable_json, say, stdout_reserved
from agentgraph.cli.pictures import check_picture, leave_picture
from agentgraph.cli.summaries import headline, next_moves, run_json
from agentgraph.journal.events import Event, RunStarted, StepFinished
from agentgraph.runtime.hosts import Listener
from agentgraph.targets import ASKED_FOR, Target

_EXIT_CODES = {"done": ExitCode.DONE, "paused": ExitCode.PAUSED, "cancelled": ExitCode.CANCELLED}


@dataclass(frozen=True)
class Outcome:
    """A run that has stopped, and the exception that stopped it, if one did."""

    run: Run[Any]
    error: BaseException | None = None

    @classmethod
    def of(
        cls, verb: Callable[[Listener], Run[Any]], listener: Listener | None = None
    ) -> "Outcome":
        """Call `verb`. An error from before the run began is a refusal, and passes through."""
        begun: set[str] = set()

        def listen(event: Event) -> None:
            begun.add(event.run_id)
            if listener:
                listener(event)

        try:
            return cls(verb(listen))
        except BaseException as error:
            run = getattr(error, "run", None)
            if isinstance(run, Run) and run.id in begun:
                return cls(run, error)
            raise

    @property
    def status(self) -> str:
        """The run's status. It still says `running` if the store could not take its end."""
        return "crashed" if self.run.status == "running" else self.run.status

    @property
    def exit_code(self) -> ExitCode:
        """What a command that ends with this run exits with."""
        if isinstance(self.error, KeyboardInterrupt):
            return ExitCode.INTERRUPTED
        if self.error and self.run.status == "paused":  # the answer was rejected
            return ExitCode.REFUSED
        return ExitCode.FAILED if self.error else _EXIT_CODES[self.run.status]


@dataclass(frozen=True)
class Presentation:
    """How the user wants a run shown. `here` is where they typed the command."""

    location: str
    picture: Path | None
    as_json: bool
    temporal: str | None = None
    here: Path = field(default_factory=Path.cwd)

    def __post_init__(self) -> None:
        if self.picture:
            check_picture(self.picture)

    def advance(self, target: Target, verb: Callable[[Listener], Run[Any]]) -> NoReturn:
        """Call one of the target's verbs, show how the run went, and exit."""
        announce_model(target)
        with stdout_reserved(self.as_json):
            outcome = Outcome.of(verb, partial(_note_progress, target))
        self.conclude(outcome, target.origin.folder, _result(target, outcome.run))

    def conclude(self, outcome: Outcome, folder: str, result: str | None) -> NoReturn:
        """Show how a run went, and exit. `result` is what to print if it is done."""
        run, status = outcome.run, outcome.status
        if outcome.error:
            report(outcome.error)
        picture = leave_picture(run, self.picture and self.here / self.picture, folder)
        if self.as_json:
            extra = {"output": _output(run), "picture": picture and str(picture)}
            print_json(run_json(run, status) | extra)
        else:
            if result is not None and status == "done":
                say(result)
            note(headline(run, status))
            for line in next_moves(run, status, self.location, temporal=self.temporal):
                (say if status == "paused" else note)(line)
            if picture:
                note(f"Picture: {self._as_typed(picture)}")
        raise Exit(outcome.exit_code)

    def _as_typed(self, path: Path) -> Path:
        return path.relative_to(self.here) if path.is_relative_to(self.here) else path


def announce_model(target: Target) -> None:
    """Say which model an agent got, and why."""
    origin = target.origin
    if target.agent:
        model = origin.identity if origin.keeps_model else origin.model
        note(f"Model: {model}, because {target.model_reason}")
    elif target.model_reason == ASKED_FOR:
        note(f"Model: {origin.model}, wherever the graph leaves the choice open")


def _note_progress(target: Target, event: Event) -> None:
    if isinstance(event, RunStarted) and event.parent and event.parent.relation == "fork":
        # From behind a guard, this is an earlier step than the one that was asked for.
        note(f"Forked from step {event.parent.step} ({event.node}) of run {event.parent.id}")
    elif isinstance(event, StepFinished) and not event.scope and not target.agent:
        note_step(event)


def note_step(event: StepFinished) -> None:
    """Say which edge a step took."""
    edge = f" --{event.edge}--> " if event.edge else " --> "
    note(one_line(f"{event.node}{edge}{event.target or 'END'}"))


def _output(run: Run[Any]) -> Any:
    """An agent's output as JSON. A graph has none, nor has a run that is not done."""
    try:
        return to_jsonable_python(getattr(run, "output", None))
    except AgentGraphError:
        return None


def _result(target: Target, run: Run[Any]) -> str | None:
    if run.status != "done":
        return None
    if target.agent is None:
        return readable_json(run.record.top.state)
    return str(run) if target.agent.display == "off" else None
