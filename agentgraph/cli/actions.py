"""`agentgraph approve`, `deny`, `answer`, `send`, `recover`, `fork`, `wait` and `cancel`.

Each turns its arguments into an action of `targets/actions.py`, which has the rules.
"""

import getpass
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Annotated, Any, Literal, NoReturn

from typer import Argument, Exit, Option, confirm

import agentgraph
from agentgraph import ConflictError, Question, Run, RunInfo
from agentgraph.cli.options import (
    DEFAULT_STORE,
    JsonOption,
    MaxStepsOption,
    MCPOption,
    RunArgument,
    StoreOption,
    TargetOption,
    TemporalOption,
    command_line,
    existing_store,
    parse_json,
    read_text,
    refuse_with_workers,
)
from agentgraph.cli.output import UsageError, note, print_json, say, warn
from agentgraph.cli.questions import decision, find_question, read_answer, read_event
from agentgraph.cli.reports import Outcome, RunOptions, follow, in_its_folder, run_json
from agentgraph.targets.actions import (
    Action,
    Answer,
    Fork,
    NoWorkersError,
    Recover,
    Send,
    Wait,
    goes_to_workers,
    recovery_of,
    repeats_of,
    run_to_change,
)
from agentgraph.targets.target import NoCodeError

ReasonOption = Annotated[str, Option(metavar="TEXT", help="Words for the model to read.")]
ValueArgument = Annotated[
    str,
    Argument(metavar="VALUE", help="JSON or plain text; @FILE reads a file and - standard input."),
]


@dataclass(frozen=True, kw_only=True)
class CodeOptions(RunOptions):
    """The options of every command that can go on with a stored run in this process."""

    code: TargetOption = None
    mcp: MCPOption = None

    @property
    def chosen(self) -> Literal["workers", "code"] | None:
        """Who is to carry out the action, if the options say so."""
        return None if self.code is None else "code"

    @contextmanager
    def stored(self, name: str, *, whole_id: bool = False) -> Iterator[tuple[Run[Any], RunInfo]]:
        """The run to act on, while its store is open."""
        with existing_store(self.location) as store:
            info = run_to_change(store, name, whole_id=whole_id)
            yield store.load(info.id), info

    def is_for_workers(
        self, action: Action, run: Run[Any], info: RunInfo, *, has_workers: bool = False
    ) -> bool:
        """Check an action, and say whether it goes to workers. A refusal says what to type next."""
        try:
            action.check(run, info)
            return goes_to_workers(type(action), info, has_workers=has_workers, chosen=self.chosen)
        except NoWorkersError as error:
            advice = (
                "Add --detach or --temporal ADDRESS to leave it to them, or --target to go on here."
            )
            raise UsageError(f"{error} {advice}") from None
        except NoCodeError as error:
            raise UsageError(f"{error} Name the code with --target.") from None
        except ConflictError as error:
            raise UsageError(f"{error} {self._next_command(action, run, info)}".rstrip()) from None

    def _next_command(self, action: Action, run: Run[Any], info: RunInfo) -> str:
        if info.standing == "running":
            return f"Wait for it, or stop it with: {command_line(self.location, 'cancel', run.id)}"
        if (recovery := recovery_of(run.recent, info.standing)) is None or recovery.obstacle:
            return f"Try: {command_line(self.location, 'show', run.id)}"
        if isinstance(action, Recover):
            return ""
        return f"Try: {command_line(self.location, 'recover', run.id)}"

    def act_here(self, action: Action, run: Run[Any], info: RunInfo) -> NoReturn:
        """Carry out an action with the run's code, show how the run went, and exit."""
        with in_its_folder(info, self.code, self.model) as found:
            target = found.with_mcp(self.mcp, self.here)
            self.advance(target, partial(action.by_code, run, target))


@dataclass(frozen=True, kw_only=True)
class HandOverOptions(CodeOptions):
    """The options of every command that can also leave its action to workers."""

    temporal: TemporalOption = None
    detach: Annotated[
        bool, Option("--detach", help="Only store it, and leave the run to workers.")
    ] = False

    @property
    def chosen(self) -> Literal["workers", "code"] | None:
        """Who is to carry out the action, if the options say so."""
        return "workers" if self.detach or self.temporal is not None else super().chosen

    def act(self, action: Action, run: Run[Any], info: RunInfo, what: str) -> NoReturn:
        """Carry out an action here or through workers, and exit. `what` is its name in a sentence."""
        if not self.is_for_workers(action, run, info):
            self.act_here(action, run, info)
        refuse_with_workers(self.code, self.model, self.mcp)
        client = agentgraph.Client(run.store, self.temporal)
        action.by_workers(run, client)
        if self.temporal and not self.detach:
            outcome = follow(client, run.id, len(run.recent.events), self.location)
            error = outcome.error or action.refusal_in(outcome.run)
            self.conclude(Outcome(outcome.run, error), self.here, via=["--temporal", self.temporal])
        if self.as_json:
            print_json({"id": run.id})
        else:
            say(f"Stored the {what} for run {run.id}.")
        raise Exit


@dataclass(frozen=True, kw_only=True)
class AnswerOptions(HandOverOptions):
    """The options of every command that answers a question."""

    question: Annotated[
        str | None,
        Option(
            "--question",
            metavar="QUESTION",
            help="The question's id, the start of it, or its key. Needed if several are open.",
        ),
    ] = None
    by: Annotated[
        str | None,
        Option(metavar="NAME", help="Who answers, for the record; by default your login."),
    ] = None

    def answer(self, name: str, answer_to: Callable[[Question], Any]) -> NoReturn:
        """Answer one question of a run, go on with it, and exit."""
        with self.stored(name) as (run, info):
            question = find_question(run, self.question)
            answers = {question.id: answer_to(question)} if question else {}
            self.act(Answer(answers, self.by or _login()), run, info, "answer")


def _login() -> str:
    try:
        return getpass.getuser()
    except (KeyError, OSError):  # a container's user may have no name
        raise UsageError("You have no login name to record. Say who answers with --by.") from None


def approve(
    run: RunArgument,
    reason: ReasonOption = "",
    always: Annotated[
        bool, Option("--always", help="Also approve the tool's further calls in this run.")
    ] = False,
    *,
    options: AnswerOptions,
) -> None:
    """Say yes to a paused run's question, and go on."""
    options.answer(run, lambda question: decision(question, True, reason, always))


def deny(run: RunArgument, reason: ReasonOption = "", *, options: AnswerOptions) -> None:
    """Say no to a paused run's question, and go on."""
    options.answer(run, lambda question: decision(question, False, reason))


def answer(run: RunArgument, value: ValueArgument, *, options: AnswerOptions) -> None:
    """Answer a paused run's question, and go on."""
    options.answer(run, lambda question: read_answer(question, read_text(value)))


def send(
    run: RunArgument,
    name: Annotated[str, Argument(metavar="EVENT", help="The event's name.")],
    text: ValueArgument,
    key: Annotated[
        str | None,
        Option("--idempotency-key", metavar="TEXT", help="A repeat with this key is dropped."),
    ] = None,
    *,
    options: HandOverOptions,
) -> None:
    """Send an event to a run, and go on with the run if it waits for it."""
    # Events come from programs, which go by keys.
    with options.stored(run, whole_id=True) as (stored, info):
        value = read_event(stored, name, read_text(text))
        options.act(Send(name, value, key), stored, info, "event")


def recover(
    run: RunArgument, max_steps: MaxStepsOption = None, *, options: HandOverOptions
) -> None:
    """Go on with a run that crashed, failed or was cancelled."""
    with options.stored(run) as (stored, info):
        options.act(Recover(max_steps), stored, info, "request")


def fork(
    run: RunArgument,
    at: Annotated[
        int, Option(metavar="STEP", help="The step to begin with, as `show` numbers them.")
    ],
    settings: Annotated[
        list[str] | None,
        Option("--set", metavar="FIELD=JSON", help="Change a field of the state. Repeatable."),
    ] = None,
    *,
    options: CodeOptions,
) -> None:
    """Start a new run from a step of another."""
    action = Fork(at, dict(map(_change, settings or ())))
    with options.stored(run) as (stored, info):
        if calls := repeats_of(stored.record, at).calls:
            warn("The fork may repeat these calls, which cannot be undone:")
            for call in calls:
                note(f"  {call}")
            if sys.stdin.isatty() and not confirm("Fork it?", err=True):
                raise UsageError("Nothing was forked.")
        options.act_here(action, stored, info)


def _change(setting: str) -> tuple[str, Any]:
    field, _, text = setting.partition("=")
    try:
        return field.strip(), parse_json(text)
    except ValueError:
        raise UsageError(
            f"--set takes FIELD=JSON, not {setting!r}. "
            """Text needs its quotes, as in --set 'name="Ada"'."""
        ) from None


def wait(
    run: RunArgument,
    timeout: Annotated[
        float | None, Option(min=0, metavar="SECONDS", help="Give up after this long.")
    ] = None,
    *,
    options: CodeOptions,
) -> None:
    """Wake a run as its timers and events come, until it is done or needs a person."""
    action = Wait(timeout)
    with options.stored(run) as (stored, info):
        # Watching workers takes only the store, so it needs no option.
        if not options.is_for_workers(action, stored, info, has_workers=info.scheduled):
            options.act_here(action, stored, info)
        refuse_with_workers(options.model, options.mcp)
        client = agentgraph.Client(stored.store)
        note(f"Run {info.id} is with the workers.")
        action.by_workers(stored, client)
        options.conclude(Outcome(client.load(info.id)), options.here, via=["--detach"])


def cancel(
    run: RunArgument,
    location: StoreOption = DEFAULT_STORE,
    temporal: TemporalOption = None,
    as_json: JsonOption = False,
) -> None:
    """Cancel a run, even one that another process has."""
    with existing_store(location) as store:
        id = run_to_change(store, run).id
        cancelled = (store if temporal is None else agentgraph.Client(store, temporal)).cancel(id)
    if as_json:
        print_json(run_json(cancelled, cancelled.status))
    elif cancelled.status == "running":
        say(f"Asked run {id} to stop. It will, before its next effect or step.")
    else:
        say(f"Run {id} is {cancelled.status}.")
