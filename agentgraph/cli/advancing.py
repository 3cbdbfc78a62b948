"""What every command that advances a run does around it: progress, outcome, picture, exit code."""

import io
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any, NoReturn

from pydantic_core import to_jsonable_python
from typer import Exit

from agentgraph import AgentGraphError, Run
from agentgraph.cli.errors import ExitCode, report
from agentgraph.cli.options import DEFAULT_STORE, DrawOption, JsonOption, ModelOption, StoreOption
from agentgraph.cli.output import flattened, note, print_json, readable_json, say
from agentgraph.cli.pictures import leave_picture
from agentgraph.cli.summaries import headline, offer_next_moves, run_json
from agentgraph.journal.events import Event, RunStarted, StepFinished
from agentgraph.targets.target import ASKED_FOR, Target, load_target

Verb = Callable[..., Run[Any]]
"""One of a target's verbs, with all its arguments but `on_event`."""

_EXIT_CODES = {
    "done": ExitCode.DONE,
    "paused": ExitCode.PAUSED,
    "cancelled": ExitCode.CANCELLED,
    "waiting": ExitCode.WAITING,
}


@dataclass(frozen=True)
class Outcome:
    """A run that has stopped, and the exception that stopped it, if one did."""

    run: Run[Any]
    error: BaseException | None = None

    @classmethod
    def of(cls, verb: Verb, on_event: Callable[[Event], None] = lambda _: None) -> "Outcome":
        """Call `verb`. An error from before the run began is a refusal, and passes through."""
        begun: set[str] = set()

        def listen(event: Event) -> None:
            begun.add(event.run_id)
            on_event(event)

        try:
            return cls(verb(on_event=listen))
        except BaseException as error:
            run = getattr(error, "run", None)
            if isinstance(run, Run) and run.id in begun:
                return cls(run, error)
            raise

    @property
    def status(self) -> str:
        """The run's status. It still says `running` if the store could not take its end."""
        if self.run.status != "running":
            return self.run.status
        return "crashed" if self.error else self.run.store.info(self.run.id).standing

    @property
    def exit_code(self) -> ExitCode:
        """What a command that ends with this run exits with."""
        if isinstance(self.error, KeyboardInterrupt):
            return ExitCode.INTERRUPTED
        if self.error and self.run.status in ("paused", "waiting", "done"):
            return ExitCode.REFUSED  # it did not take what it got
        return ExitCode.FAILED if self.error else _EXIT_CODES.get(self.run.status, ExitCode.FAILED)


@dataclass(frozen=True, kw_only=True)
class Advancing:
    """The options of every command that advances a run. `here` is where the command was typed."""

    model: ModelOption = None
    location: StoreOption = DEFAULT_STORE
    picture: DrawOption = None
    as_json: JsonOption = False
    here: Path = field(init=False, default_factory=Path.cwd)

    def advance(self, target: Target, verb: Verb) -> NoReturn:
        """Call one of the target's verbs, show how the run went, and exit."""
        announce_model(target)
        outcome = Outcome.of(verb, partial(_note_progress, target))
        is_said = target.agent is not None and target.agent.display != "off"
        self.conclude(outcome, Path(target.origin.folder), is_said=is_said)

    def conclude(
        self, outcome: Outcome, folder: Path, *, is_said: bool = False, via: Sequence[str] = ()
    ) -> NoReturn:
        """Show how a run that worked in `folder` went, and exit.

        Its result `is_said` if an agent printed it on the way. The commands offered end with `via`.
        """
        run, status = outcome.run, outcome.status
        if outcome.error:
            report(outcome.error)
        picture = leave_picture(run, self.picture and self.here / self.picture, folder)
        if self.as_json:
            extra = {"output": _output(run), "picture": picture and str(picture)}
            print_json(run_json(run, status) | extra)
        else:
            if status == "done" and not is_said:
                text = _agents_text(run)
                say(readable_json(run.record.top.state) if text is None else text)
            note(headline(run, status))
            offer_next_moves(run, status, self.location, via)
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


def load_unattended(names: list[str], model: str | None) -> list[Any]:
    """The graphs and agents of a server or a worker, which has this process to itself."""
    from agentgraph.models.resolve import settled_auto

    sys.stdin = io.StringIO()  # nobody is there, so code that would prompt must not wait
    targets = [load_target(name, model) for name in names]
    for target in targets:
        announce_model(target)
    settled_auto.set(targets[0].origin.model)
    return [target.subject for target in targets]


def _note_progress(target: Target, event: Event) -> None:
    if isinstance(event, RunStarted) and event.parent and event.parent.relation == "fork":
        # From behind a guard, this is an earlier step than the one that was asked for.
        note(f"Forked from step {event.parent.step} ({event.node}) of run {event.parent.id}")
    elif not target.agent:
        note_step(event)


def note_step(event: Event) -> None:
    """Say which edge was taken, if `event` ends one of the run's own steps."""
    if isinstance(event, StepFinished) and not event.scope:
        edge = f" --{event.edge}--> " if event.edge else " --> "
        note(flattened(f"{event.node}{edge}{event.target or 'END'}"))


def _agents_text(run: Run[Any]) -> str | None:
    """The text of a run that is done, unless it is a graph's."""
    from agentgraph.agent import AgentRun

    if isinstance(run, AgentRun):
        return run.text
    # Where only workers have the code, its fields alone tell an agent's state from a graph's.
    state = run.state
    if isinstance(state, dict) and state.keys() >= {"messages", "max_iterations", "answer"}:
        return state["answer"] or ""
    return None


def _output(run: Run[Any]) -> Any:
    """An agent's output as JSON; without its code, its text. Other runs have none."""
    from agentgraph.agent import AgentRun

    if run.status != "done":
        return None
    try:
        return to_jsonable_python(run.output) if isinstance(run, AgentRun) else _agents_text(run)
    except AgentGraphError:  # it reached its limit with no answer to parse
        return None
