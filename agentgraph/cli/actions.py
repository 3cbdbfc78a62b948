"""The commands that act on a stored run."""

import getpass
from collections.abc import Callable, Iterator
from contextlib import chdir, contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, NoReturn

from typer import Argument, Exit, Option

from agentgraph import Store
from agentgraph.cli.options import (
    DEFAULT_STORE,
    JsonOption,
    MaxStepsOption,
    MCPOption,
    RunArgument,
    StoreOption,
    TargetOption,
    TemporalOption,
    client_for,
    command_line,
    parse_json,
    read_text,
    require_whole_id,
    run_to_change,
)
from agentgraph.cli.output import UsageError, note, print_json, say
from agentgraph.cli.questions import decision, open_question, read_answer
from agentgraph.cli.reports import Advancing, Outcome, Verb, follow, run_json
from agentgraph.journal.events import Listener
from agentgraph.journal.steps import Question
from agentgraph.stores.base import RunInfo
from agentgraph.targets.target import Origin, Target, target_of

if TYPE_CHECKING:
    from agentgraph.distributed import Client


_RECOVERABLE = ("crashed", "failed", "cancelled", "queued")
_FITTING_COMMAND = {
    "running": "cancel",
    "queued": "show",
    "paused": "show",
    "waiting": "show",
    "done": "show",
}


@dataclass(frozen=True, kw_only=True)
class Continuing(Advancing):
    """The options of every command that goes on from a stored run."""

    code: TargetOption = None
    mcp: MCPOption = None

    def require(self, info: RunInfo, *statuses: str, otherwise: str) -> None:
        """Refuse a run in any other status, before its code is loaded."""
        if (status := info.standing) not in statuses:
            command = command_line(self.location, _FITTING_COMMAND.get(status, "recover"), info.id)
            advice = "Wait for it, or stop it with" if status == "running" else "Try"
            raise UsageError(f"Run {info.id} is {status}, so {otherwise}. {advice}: {command}")

    def go_on(self, store: Store, info: RunInfo, verb: Verb, **arguments: Any) -> NoReturn:
        """Call `verb`, a method of `Target`, on the run in this process, and exit."""
        with taken_up(info, self.code, self.model) as found:
            target = found.with_mcp(self.mcp, self.here)
            self.advance(target, partial(verb, target, info.id, store=store, **arguments))


@dataclass(frozen=True, kw_only=True)
class Requesting(Continuing):
    """The options of every command whose request either this process or a worker can carry out."""

    temporal: TemporalOption = None
    detach: Annotated[
        bool, Option("--detach", help="Only store it, and leave the run to workers.")
    ] = False

    def request(
        self,
        store: Store,
        info: RunInfo,
        here: Verb,
        of_workers: Callable[["Client"], None],
        what: str,
    ) -> NoReturn:
        """Carry out a request `here`, or make it `of_workers`, and exit."""
        if self.temporal is None and not self.detach:
            if info.scheduled and self.code is None:  # their deps may differ from its target's
                raise UsageError(
                    f"Run {info.id} belongs to workers, which have its code and deps. Add --detach "
                    "or --temporal ADDRESS to leave it to them, or --target to go on here."
                )
            self.go_on(store, info, here)
        if self.mcp is not None:
            raise UsageError("A worker has only the tools in its code, so leave out --mcp.")
        client = client_for(store, self.temporal, self.code, self.model)
        seen = 0 if self.detach else len(store.load(info.id).events)
        of_workers(client)
        if self.temporal and not self.detach:
            outcome = follow(client, info.id, seen, self.location)
            self.conclude(outcome, self.here, via=["--temporal", self.temporal])
        if self.as_json:
            print_json({"id": info.id})
        else:
            say(f"Stored the {what} for run {info.id}.")
        raise Exit


@contextmanager
def taken_up(info: RunInfo, code: str | None, model: str | None) -> Iterator[Target]:
    """A stored run's target. Unless `code` names other code, work in the folder where it began."""
    origin, here = Origin.of(info), Path.cwd()
    folder = Path(origin.folder) if origin and code is None else here
    if not folder.is_dir():
        raise UsageError(
            f"Run {info.id} began in {folder}, which is gone. Name its code with --target."
        )
    if origin and Path(origin.folder) != here:
        began = "there" if code is None else f"in {origin.folder}"
        note(f"Working in {folder}. The run began {began}.")
    with chdir(folder):
        yield target_of(info, code, model)


def recover(
    run: RunArgument,
    max_steps: MaxStepsOption = None,
    *,
    options: Requesting,
) -> None:
    """Go on with a run that crashed, failed or was cancelled."""
    with run_to_change(options.location, run) as (store, info):
        options.require(info, *_RECOVERABLE, otherwise="there is nothing to recover")
        here = partial(Target.recover, max_steps=max_steps)
        options.request(
            store,
            info,
            here,
            lambda client: client.recover(info.id, max_steps=max_steps),
            "request",
        )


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
    options: Continuing,
) -> None:
    """Start a new run from a step of another."""
    changes = dict(map(_change, settings or ()))
    with run_to_change(options.location, run) as (store, info):
        options.go_on(store, info, Target.fork, at=at, changes=changes)


def _change(setting: str) -> tuple[str, Any]:
    field, _, text = setting.partition("=")
    try:
        return field.strip(), parse_json(text)
    except ValueError:
        raise UsageError(
            f"--set takes FIELD=JSON, not {setting!r}. "
            """Text needs its quotes, as in --set 'name="Ada"'."""
        ) from None


ReasonOption = Annotated[str, Option(metavar="TEXT", help="Words for the model to read.")]


@dataclass(frozen=True, kw_only=True)
class Answering(Requesting):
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

    def resume(self, run: str, answer_to: Callable[[Question], Any]) -> NoReturn:
        """Answer one question of a paused run, go on with it, and exit."""
        with run_to_change(self.location, run) as (store, info):
            self.require(info, "paused", otherwise="it takes no answer")
            question = open_question(store.load(info.id), self.question)
            answers, by = {question.id: answer_to(question)}, self.by or _login()
            here = partial(Target.resume, answers=answers, by=by)
            self.request(
                store, info, here, lambda client: client.answer(info.id, answers, by=by), "answer"
            )


def approve(
    run: RunArgument,
    reason: ReasonOption = "",
    always: Annotated[
        bool, Option("--always", help="Also approve the tool's further calls in this run.")
    ] = False,
    *,
    options: Answering,
) -> None:
    """Say yes to a paused run's question, and go on."""
    options.resume(run, lambda question: decision(question, True, reason, always))


def deny(run: RunArgument, reason: ReasonOption = "", *, options: Answering) -> None:
    """Say no to a paused run's question, and go on."""
    options.resume(run, lambda question: decision(question, False, reason))


def answer(
    run: RunArgument,
    value: Annotated[
        str,
        Argument(
            metavar="VALUE", help="JSON or plain text; @FILE reads a file and - standard input."
        ),
    ],
    *,
    options: Answering,
) -> None:
    """Answer a paused run's question, and go on."""
    options.resume(run, lambda question: read_answer(question, read_text(value)))


def _login() -> str:
    try:
        return getpass.getuser()
    except (KeyError, OSError):  # a container's user may have no name
        raise UsageError("You have no login name to record. Say who answers with --by.") from None


def send(
    run: RunArgument,
    name: Annotated[str, Argument(metavar="EVENT", help="The event's name.")],
    text: Annotated[
        str,
        Argument(
            metavar="VALUE", help="JSON or plain text; @FILE reads a file and - standard input."
        ),
    ],
    key: Annotated[
        str | None,
        Option("--idempotency-key", metavar="TEXT", help="A repeat with this key is dropped."),
    ] = None,
    *,
    options: Requesting,
) -> None:
    """Send an event to a run, and go on with the run if it waits for it."""
    with run_to_change(options.location, run) as (store, info):
        require_whole_id(run, info)  # events come from programs, which go by keys
        awaiting = [question for question in store.load(info.id).waits if question.event == name]
        value = _value(read_text(text), awaiting)
        options.request(
            store,
            info,
            partial(Target.send, name=name, value=value, idempotency_key=key),
            lambda client: client.send(info.id, name, value, idempotency_key=key),
            "event",
        )


def _value(text: str, awaiting: list[Question]) -> Any:
    if awaiting:
        return read_answer(awaiting[0], text)
    try:
        return parse_json(text)
    except ValueError as error:
        if text.lstrip().startswith(("{", "[")):
            raise UsageError(f"The event is not JSON: {error}. Mind the shell's quotes.") from None
        return text


def wait(
    run: RunArgument,
    timeout: Annotated[
        float | None, Option(min=0, metavar="SECONDS", help="Give up after this long.")
    ] = None,
    *,
    options: Continuing,
) -> None:
    """Wake a run as its timers and events come, until it is done or needs a person."""

    def wait_or_give_up(target: Target, id: str, *, store: Store, on_event: Listener) -> Any:
        try:
            return target.wait(id, timeout=timeout, store=store, on_event=on_event)
        except TimeoutError as error:
            if hasattr(error, "run"):  # a node's own
                raise
            return target.load(id, store=store)

    with run_to_change(options.location, run) as (store, info):
        if info.scheduled and options.code is None:  # only its workers may wake it
            client = client_for(store, None, options.model)
            note(f"Run {info.id} is with the workers.")
            with suppress(TimeoutError):
                client.wait(info.id, timeout=timeout)
            options.conclude(Outcome(client.load(info.id)), options.here, via=["--detach"])
        options.go_on(store, info, wait_or_give_up)


def cancel(
    run: RunArgument,
    location: StoreOption = DEFAULT_STORE,
    temporal: TemporalOption = None,
    as_json: JsonOption = False,
) -> None:
    """Cancel a run, even one that another process has."""
    with run_to_change(location, run) as (store, info):
        cancelled = (store if temporal is None else client_for(store, temporal)).cancel(info.id)
    if as_json:
        print_json(run_json(cancelled, cancelled.status))
    elif cancelled.status == "running":
        say(f"Asked run {info.id} to stop. It will, before its next effect or step.")
    else:
        say(f"Run {info.id} is {cancelled.status}.")
