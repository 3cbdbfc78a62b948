"""What commands print about a run: its progress, its outcome, its picture, and what to do next."""

import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, suppress
from dataclasses import asdict, dataclass, field
from functools import partial
from pathlib import Path
from textwrap import indent
from typing import TYPE_CHECKING, Any, NoReturn

from pydantic_core import to_jsonable_python
from typer import Exit

from agentgraph import AgentGraphError, AnswerError, Run, RunInfo
from agentgraph.cli.options import (
    DEFAULT_STORE,
    DrawOption,
    JsonOption,
    ModelOption,
    StoreOption,
    command_line,
)
from agentgraph.cli.output import (
    ExitCode,
    flattened,
    note,
    print_json,
    readable_json,
    report,
    say,
    say_in_full,
    warn,
)
from agentgraph.cli.questions import is_yes_or_no, may_be_permanent, wanted
from agentgraph.journal.events import AnswerRejected, Event, RunStarted, StepFinished
from agentgraph.journal.steps import Question
from agentgraph.journal.usage import dollars
from agentgraph.support.text import file_stem
from agentgraph.targets.actions import recovery_of
from agentgraph.targets.target import ASKED_FOR, Origin, Target, target_in_its_folder
from agentgraph.view.conversation import is_agent, is_approval
from agentgraph.view.status import awaited, condition_of, question_state, race_lines
from agentgraph.view.wording import counted

if TYPE_CHECKING:
    from agentgraph.distributed import Client


Verb = Callable[..., Run[Any]]
"""A call that starts or advances a run, with all its arguments but `on_event`."""

_QUIET_SECONDS = 3  # before a command says why no worker takes its run
_OF_A_QUESTION = (
    *("id", "key", "node", "prompt", "about", "schema", "in_doubt"),
    *("answer", "answered_at", "answered_by"),
    *("waits_for", "event", "deadline", "expired", "races", "lost_race"),
)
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
        """The run's status. One that seems `running` has crashed, or another process has it."""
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
class RunOptions:
    """The options of every command that advances a run. `here` is where the command was typed."""

    model: ModelOption = None
    location: StoreOption = DEFAULT_STORE
    picture: DrawOption = None
    as_json: JsonOption = False
    here: Path = field(init=False, default_factory=Path.cwd)

    def advance(self, target: Target, verb: Verb) -> NoReturn:
        """Call `verb`, show how the run went, and exit."""
        announce_model(target)
        outcome = Outcome.of(verb, partial(_note_progress, target))
        is_said = target.agent is not None and target.agent.display != "off"
        self.conclude(outcome, Path(target.origin.folder), is_said=is_said)

    def conclude(
        self, outcome: Outcome, folder: Path, *, is_said: bool = False, via: Sequence[str] = ()
    ) -> NoReturn:
        """Show how a run that worked in `folder` went, and exit.

        With `is_said`, an agent has printed the result already. `via` has the options to add to
        the commands that are offered.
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
                say(readable_json(run.recent.top.state) if text is None else text)
            note(headline(run, status))
            offer_next_moves(run, status, self.location, via)
            if picture:
                is_below = picture.is_relative_to(self.here)
                note(f"Picture: {picture.relative_to(self.here) if is_below else picture}")
        raise Exit(outcome.exit_code)


def announce_model(target: Target) -> None:
    """Say which model an agent got, and why."""
    origin = target.origin
    if target.agent:
        model = origin.identity if origin.keeps_model else origin.model
        note(f"Model: {model}, because {target.model_reason}")
    elif target.model_reason == ASKED_FOR:
        note(f"Model: {origin.model}, wherever the graph leaves the choice open")


def in_its_folder(
    info: RunInfo, code: str | None, model: str | None
) -> AbstractContextManager[Target]:
    """`target_in_its_folder`, which says where it works if the run began in another folder."""
    origin, here = Origin.of(info), Path.cwd()
    if origin and Path(origin.folder) != here:
        if code is not None:
            note(f"Working in {here}. The run began in {origin.folder}.")
        elif Path(origin.folder).is_dir():
            note(f"Working in {origin.folder}. The run began there.")
    return target_in_its_folder(info, code, model)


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
    """An agent's answer as text, or None for a graph's run."""
    from agentgraph.agent import AgentRun

    if isinstance(run, AgentRun):
        return run.text
    top = run.recent.top  # only workers have its code
    return top.state["answer"] or "" if is_agent(top.shape) else None


def _output(run: Run[Any]) -> Any:
    """An agent's output as JSON; without its code, its text. Other runs have none."""
    from agentgraph.agent import AgentRun

    if run.status != "done":
        return None
    try:
        return to_jsonable_python(run.output) if isinstance(run, AgentRun) else _agents_text(run)
    except AgentGraphError:  # it reached its limit with no answer to parse
        return None


def follow(client: "Client", id: str, start: int, location: str) -> Outcome:
    """Show a run's steps from event `start` until it stops, as if it ran here."""
    error: Exception | None = None
    explainer = threading.Timer(_QUIET_SECONDS, _note_obstacle, [client, id])
    explainer.daemon = True
    explainer.start()
    try:
        note(f"Run {id} is with the workers.")
        for event in client.stream(id, start=start):
            note_step(event)
            if isinstance(event, AnswerRejected):
                error = AnswerError(f"The question is still open, because {event.reason}.")
        run = client.load(id)
    except KeyboardInterrupt:
        note(f"\nThe run goes on. To stop it: {command_line(location, 'cancel', id)}")
        raise Exit(ExitCode.INTERRUPTED) from None
    finally:
        explainer.cancel()
    return Outcome(run, AgentGraphError(str(run.error)) if run.status == "failed" else error)


def _note_obstacle(client: "Client", id: str) -> None:
    with suppress(AgentGraphError):
        if obstacle := client.obstacle(id):
            note(f"Waiting: {obstacle}")


def headline(run: Run[Any], status: str) -> str:
    """Such as `Run 1f2e… paused at review: 1 step`."""
    where = f" at {run.current.node}" if run.current else ""
    used = run.usage.total_tokens
    tokens = f", {counted(used, 'token')}, {dollars(run.cost)}" if used else ""
    problems = condition_of(run.recent, {run.id: status}).problems
    if run.error:
        problems = problems[1:]  # the first is that error, which has been reported
    steps = counted(len(run.recent.top.steps), "step")
    return flattened(". ".join([f"Run {run.id} {status}{where}: {steps}{tokens}", *problems]))


def run_json(run: Run[Any], status: str) -> dict[str, Any]:
    """What every command that shows or advances a run prints with `--json`."""
    return {
        "id": run.id,
        "graph": run.recent.top.shape.name,
        "status": status,
        "node": run.current and run.current.node,
        "path": run.path,
        "state": run.recent.top.state,
        "questions": [question_json(question) for question in run.questions],
        "waits": [
            question_json(question) for question in run.waits if not question.is_for_a_person
        ],
        "wakes_at": run.wakes_at,
        "key": run.key,
        "thread": run.thread,
        "tags": run.tags,
        "in_doubt": [{"key": e.key, "arguments": e.arguments} for e in run.in_doubt],
        "passed_over": [{"event": name, "reason": reason} for name, reason in run.passed_over],
        "error": run.error and {"type": run.error.name, "message": run.error.message},
        "usage": asdict(run.usage),
        "cost": run.cost,
        "parent": run.parent and run.parent.id,
    }


def question_json(question: Question) -> dict[str, Any]:
    """A question, with all that it takes to answer it, and any answer that it has."""
    return {name: getattr(question, name) for name in _OF_A_QUESTION}


def offer_next_moves(run: Run[Any], status: str, location: str, via: Sequence[str] = ()) -> None:
    """Print a run's open questions, and the commands that take it further, each ending with `via`."""
    can_go_on = run.store.backend.durable
    for line in race_lines(run.recent).values():
        say(f"Waiting for {line}")
    for question in run.questions:
        if question_state(run.recent, question) == "expired":
            say(flattened(f"Question {question.id} ({question.key}) has expired."))
            continue
        say_in_full("\n".join(_question_lines(question)))
        # Always by the question's id, so that a command run twice never answers the next question.
        named = [run.id, "--question", question.id]
        for verb, *words in _answers(question) if can_go_on else ():
            say("  " + command_line(location, verb, *named, *words, *via))
    for question in (question for question in run.waits if not question.is_for_a_person):
        if not question.races:
            say(f"Waiting {' '.join(awaited(question))}")
        if question.event and can_go_on:
            say("  " + command_line(location, "send", run.id, question.event, "VALUE", *via))
    if run.wakes_at and can_go_on and not via:
        note(f"A worker wakes it, or: {command_line(location, 'wait', run.id)}")
    if status == "queued" and not via:
        start, take = command_line(location, "worker"), command_line(location, "recover", run.id)
        note(f"It waits for a worker: {start} TARGET\nOr take it over: {take} --target TARGET")
    if can_go_on and (recovery := recovery_of(run.recent, status)):
        limit = ["--max-steps", str(2 * recovery.limit)] if recovery.limit else []
        command = command_line(location, "recover", run.id, *limit, *via)
        note(recovery.obstacle or f"To go on with it: {command}")


def _question_lines(question: Question) -> Iterator[str]:
    yield flattened(f"Question {question.id} ({question.key}): {question.prompt}")
    if question.about is not None:
        about = question.about["arguments"] if is_approval(question) else question.about
        yield indent(readable_json(about), "    ")
    yield from (f"    It is open {until}." for until in awaited(question))
    if not (is_yes_or_no(question) or question.in_doubt or question.waits_for == "breakpoint"):
        yield f"    The answer is {wanted(question)}."


def _answers(question: Question) -> list[list[str]]:
    """The commands that answer a question, each as its verb and any further words."""
    if question.in_doubt:
        return [["answer", word] for word in ("retry", '{"result": VALUE}', "fail")]
    if question.waits_for == "breakpoint":
        return [["answer", "true"], ["answer", '{"FIELD": VALUE}']]
    if not is_yes_or_no(question):
        return [["answer", "VALUE"]]
    always = [["approve", "--always"]] if may_be_permanent(question) else []
    return [["approve"], *always, ["deny"]]


def default_picture(folder: Path, run_id: str) -> Path:
    """Where the picture goes of a run that works in `folder`."""
    return folder / ".agentgraph" / f"{file_stem(run_id)}.svg"


def leave_picture(run: Run[Any], path: Path | None, folder: Path) -> Path | None:
    """Draw the run and give the path. A failure is a warning, since the run itself is safe."""
    try:
        if path is None:
            path = default_picture(folder, run.id)
            path.parent.mkdir(mode=0o700, exist_ok=True)
            if not (ignore := path.with_name(".gitignore")).exists():
                ignore.write_text("*\n")
        run.draw(path)
    except (OSError, AgentGraphError) as error:
        warn(f"The run's picture was not saved: {error}")
        return None
    return path
