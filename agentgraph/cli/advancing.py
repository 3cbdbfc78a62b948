"""What every command that advances a run does around it: progress, outcome, picture, exit code."""

from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NoReturn

from pydantic_core import to_jsonable_python
from typer import Exit

from agentgraph import AgentGraphError, Run
from agentgraph.cli.errors import ExitCode, report
from agentgraph.cli.output import note, one_line, print_json, readable_json, say, stdout_reserved
from agentgraph.cli.pictures import check_picture, leave_picture
from agentgraph.cli.summaries import headline, next_moves, run_json
from agentgraph.journal.events import Event, StepFinished
from agentgraph.runtime.hosts import Listener
from agentgraph.targets import Target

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
        return ExitCode.FAILED if self.error else _EXIT_CODES[self.run.status]

    def report_error(self) -> None:
        """Print what stopped the run, if it did not stop by itself."""
        if isinstance(self.error, KeyboardInterrupt):
            note("\nInterrupted.")
        elif self.error:
            report(self.error)


@dataclass(frozen=True)
class Presentation:
    """How the user wants a run shown. `here` is where they typed the command."""

    location: str
    picture: Path | None
    as_json: bool
    here: Path = field(default_factory=Path.cwd)

    def advance(self, target: Target, verb: Callable[[Listener], Run[Any]]) -> NoReturn:
        """Call one of the target's verbs, show how the run went, and exit."""
        picture = self.picture and self.here / self.picture.expanduser()
        if picture:
            check_picture(picture)
        announce_model(target)
        with stdout_reserved(self.as_json):
            outcome = Outcome.of(verb, None if target.agent else _note_step)
        run, status = outcome.run, outcome.status
        outcome.report_error()
        picture = leave_picture(run, picture, target.origin.folder)
        if self.as_json:
            extra = {"output": _output(run), "picture": picture and str(picture)}
            print_json(run_json(run, status) | extra)
        else:
            _say_result(target, run)
            note(headline(run, status))
            for line in next_moves(run, status, self.location):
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


def _note_step(event: Event) -> None:
    if isinstance(event, StepFinished) and not event.scope:
        edge = f" --{event.edge}--> " if event.edge else " --> "
        note(one_line(f"{event.node}{edge}{event.target or 'END'}"))


def _output(run: Run[Any]) -> Any:
    """An agent's output as JSON. A graph has none, nor has a run that is not done."""
    try:
        return to_jsonable_python(getattr(run, "output", None))
    except AgentGraphError:
        return None


def _say_result(target: Target, run: Run[Any]) -> None:
    if run.status != "done":
        return
    if target.agent is None:
        say(readable_json(run.record.top.state))
    elif target.agent.display == "off":
        say(str(run))
