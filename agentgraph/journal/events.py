"""The events of a run, and their form as lines of JSON."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cache, reduce
from operator import getitem
from typing import Any, Literal, get_args

from pydantic import ConfigDict, TypeAdapter
from pydantic_core import from_json, to_json

from agentgraph.errors import StateError, StoreError
from agentgraph.graph.shape import Shape, add_summary
from agentgraph.journal.failure import Failure
from agentgraph.journal.outcomes import ErrorOutcome
from agentgraph.journal.usage import Charge, Usage, stored_unless
from agentgraph.state.details import Details
from agentgraph.state.patch import Patch, Path

FORMAT = 3
MAX_EVENT_BYTES = 64 * 2**20
Status = Literal["running", "paused", "waiting", "done", "failed", "cancelled"]
Source = Literal["person", "breakpoint", "clock", "event"]
# Where a call of `ctx` was made, if not in the node's one line of work: in a branch of
# `ctx.gather`, in a task of the node's own making, or while handling an exception.
Aside = Literal["branch", "task", "error"] | None
# A branch of a `ctx.race`: the number of the race's scope, the race's key, and the branch's name.
RaceBranch = tuple[int, str, str]


@dataclass(slots=True, kw_only=True)
class BaseEvent:
    """`seq` counts a run's events from 0. `scope` is 0, or the number of a child graph's call."""

    __pydantic_config__ = ConfigDict(extra="forbid")

    run_id: str = ""
    seq: int = 0
    at: float = 0.0
    scope: int = 0


@dataclass(frozen=True, slots=True)
class Parent:
    """The run that this one follows or forks. Patches build on its first `events` events."""

    id: str
    events: int
    relation: Literal["after", "fork"]
    step: int | None = None


@dataclass(frozen=True, slots=True)
class Turn:
    """A run's place in a thread. One that is `in_line` begins once the turns before it have stopped.

    `sent_to` is an earlier turn that was sent its input too, with that event's name and key.
    """

    thread: str
    number: int
    in_line: bool = False
    sent_to: tuple[str, str, str] | None = None


@dataclass(slots=True, kw_only=True)
class RunStarted(BaseEvent):
    """The first event: the graph, the first node, the input and, in a fork, that node's `ctx.error`."""

    kind: Literal["run_started"] = "run_started"
    format: int = FORMAT
    shape: Shape
    node: str
    patch: Patch
    max_steps: int
    parent: Parent | None = None
    key: str | None = None
    tags: dict[str, str] = field(default_factory=dict)
    pause_before: tuple[str, ...] = ()
    turn: Turn | None = None
    details: Details | None = None
    error: Failure | None = None
    # A key fixes a run's id, so this tells the run from others that had that key, or have it elsewhere.
    nonce: str | None = field(default=None, metadata=stored_unless(None))
    # A run that this one builds on, whose first line has the `shape` that this line leaves out.
    shape_from: str | None = field(default=None, metadata=stored_unless(None))
    is_backtest: bool = field(default=False, metadata=stored_unless(False))


@dataclass(slots=True, kw_only=True)
class ChildStarted(BaseEvent):
    """A node calls a child graph. `shape` is given once, then as the scope that first had it."""

    kind: Literal["child_started"] = "child_started"
    key: str
    child: int
    shape: Shape | int
    patch: Patch
    aside: Aside = None
    details: Details | None = None


@dataclass(slots=True, kw_only=True)
class CodeChanged(BaseEvent):
    """The run goes on under another shape, at `node`, with its state migrated by `patch`."""

    kind: Literal["code_changed"] = "code_changed"
    shape: Shape
    node: str | None
    patch: Patch
    renamed: dict[str, str] = field(default_factory=dict)


@dataclass(slots=True, kw_only=True)
class StepFinished(BaseEvent):
    """A node's edits are committed and an edge is taken; an error edge if there is an `error`."""

    kind: Literal["step_finished"] = "step_finished"
    node: str
    edge: str | None
    target: str | None
    patch: Patch
    error: Failure | None = None
    details: Patch | None = None


@dataclass(slots=True, kw_only=True)
class AttemptFailed(BaseEvent):
    """A node raised. `culprits` are the keys of the effects and children that may run again."""

    kind: Literal["attempt_failed"] = "attempt_failed"
    error: Failure
    retrying: bool
    culprits: list[str]


@dataclass(slots=True, kw_only=True)
class EffectStarted(BaseEvent):
    """An effect is about to run. `arguments` patches those of the last effect of its `series`.

    `digest` is of the arguments' values, and `alias` of the same with names for those from deps.
    An effect that may change something also has the `function` that it calls, that function's
    `holder`, and the idempotency `keys` that it sends. `request` is its digest without those.
    """

    kind: Literal["effect_started"] = "effect_started"
    key: str
    digest: str
    name: str
    series: str
    idempotent: bool
    arguments: Patch
    aside: Aside = None
    alias: str | None = None
    read_only: bool = field(default=False, metadata=stored_unless(False))
    function: str | None = field(default=None, metadata=stored_unless(None))
    holder: str | None = field(default=None, metadata=stored_unless(None))
    keys: dict[str, str] = field(default_factory=dict, metadata=stored_unless({}))
    request: str | None = field(default=None, metadata=stored_unless(None))


@dataclass(slots=True, kw_only=True)
class EffectFinished(BaseEvent):
    """An effect returned."""

    kind: Literal["effect_finished"] = "effect_finished"
    key: str
    digest: str
    result: Any
    usage: Usage | None = None
    details: Details | None = None
    charge: Charge | None = field(default=None, metadata=stored_unless(None))


@dataclass(slots=True, kw_only=True)
class EffectFailed(BaseEvent):
    """An effect raised, or without an `error`, was stopped before it began."""

    kind: Literal["effect_failed"] = "effect_failed"
    key: str
    digest: str
    error: Failure | None
    retrying: bool
    outcome: ErrorOutcome
    usage: Usage | None = None
    charge: Charge | None = field(default=None, metadata=stored_unless(None))


@dataclass(slots=True, kw_only=True)
class TokensUsed(BaseEvent):
    """A model was called within the effect `key`, or else by a node's own code, and not as an effect."""

    kind: Literal["tokens_used"] = "tokens_used"
    key: str | None
    usage: Usage
    charge: Charge


@dataclass(slots=True, kw_only=True)
class QuestionAsked(BaseEvent):
    """A node needs an answer that fits `schema`, by any `deadline`, from whatever it `waits_for`.

    `in_doubt` is the key of a call that is held up, `suspect` the `seq` at which the effect in its
    way started, and `event` the name of the event that is to answer. `races` has the branches of
    races that it is asked in, the outermost first.
    """

    kind: Literal["question_asked"] = "question_asked"
    id: str
    key: str
    prompt: str
    about: Any
    schema: dict[str, Any]
    in_doubt: str | None = None
    waits_for: Source = "person"
    event: str | None = None
    deadline: float | None = None
    aside: Aside = None
    suspect: int | None = field(default=None, metadata=stored_unless(None))
    races: tuple[RaceBranch, ...] = field(default=(), metadata=stored_unless(()))


@dataclass(slots=True, kw_only=True)
class QuestionAnswered(BaseEvent):
    """A question got its answer, perhaps from the `event` with that number."""

    kind: Literal["question_answered"] = "question_answered"
    id: str
    answer: Any
    by: str | None = None
    event: int | None = None
    details: Details | None = None


@dataclass(slots=True, kw_only=True)
class AnswerRejected(BaseEvent):
    """An answer fitted the schema but not a validator of its type, so the question is open again."""

    kind: Literal["answer_rejected"] = "answer_rejected"
    id: str
    reason: str


@dataclass(slots=True, kw_only=True)
class DeadlinePassed(BaseEvent):
    """A timer is over, or a question's time ran out before it had an answer."""

    kind: Literal["deadline_passed"] = "deadline_passed"
    id: str


@dataclass(slots=True, kw_only=True)
class RaceDecided(BaseEvent):
    """The branch `winner` of a `ctx.race` ended first, with an error if it `failed`.

    The other branches had got the results of the calls in `used`, and never get those in `dropped`.
    """

    kind: Literal["race_decided"] = "race_decided"
    key: str
    winner: str
    failed: bool
    used: list[str]
    dropped: list[str]


@dataclass(slots=True, kw_only=True)
class EventReceived(BaseEvent):
    """The run's `number`th event from outside. One whose `name` and `key` came before is a repeat."""

    kind: Literal["event_received"] = "event_received"
    name: str
    value: Any
    key: str
    sent_at: float
    number: int = 0
    details: Details | None = None


@dataclass(slots=True, kw_only=True)
class EventRejected(BaseEvent):
    """An event had the wrong shape for the node that came to read it, and is passed over."""

    kind: Literal["event_rejected"] = "event_rejected"
    number: int
    reason: str


@dataclass(slots=True, kw_only=True)
class StateChanged(BaseEvent):
    """A person changed the state at a breakpoint, or a turn that was in line got its thread's."""

    kind: Literal["state_changed"] = "state_changed"
    patch: Patch
    details: Patch | None = None


@dataclass(slots=True, kw_only=True)
class RunResumed(BaseEvent):
    """A stopped run goes on."""

    kind: Literal["run_resumed"] = "run_resumed"
    max_steps: int


@dataclass(slots=True, kw_only=True)
class RunStopped(BaseEvent):
    """The run is done, has failed, was cancelled, or stands at the questions in `waiting`.

    One that is stopped `for_good` cannot be recovered.
    """

    kind: Literal["run_stopped"] = "run_stopped"
    status: Status
    waiting: list[str] = field(default_factory=list)
    for_good: bool = False
    error: Failure | None = None


@dataclass(slots=True, kw_only=True)
class Emitted(BaseEvent):
    """What a node of a served run emitted: `data`, or the `text` of the call `key`, with `more` to come."""

    kind: Literal["emitted"] = "emitted"
    data: Any = None
    key: str | None = None
    text: str = ""
    more: bool = False
    place: str | None = None  # the same when the node runs again and emits it again


@dataclass(slots=True, kw_only=True)
class Progress(BaseEvent):
    """What a node passed to `ctx.emit`. It goes to listeners and streams, not to the journal.

    `path` has the keys of the children that lead from the run's own graph to that node's.
    """

    kind: Literal["progress"] = "progress"
    node: str
    data: Any
    path: tuple[str, ...] = ()


Stored = (
    RunStarted
    | ChildStarted
    | CodeChanged
    | StepFinished
    | AttemptFailed
    | EffectStarted
    | EffectFinished
    | EffectFailed
    | TokensUsed
    | QuestionAsked
    | QuestionAnswered
    | AnswerRejected
    | DeadlinePassed
    | RaceDecided
    | EventReceived
    | EventRejected
    | StateChanged
    | Emitted
    | RunResumed
    | RunStopped
)
Event = Stored | Progress
Listener = Callable[[Event], object]
Pointer = tuple[Path, int, Path]
"""Where a line leaves out a text, and the `seq` and the place of the result that has it."""
_KINDS = {cls.__dataclass_fields__["kind"].default: cls for cls in get_args(Stored)}


@cache
def _adapter(kind: str) -> TypeAdapter[Stored]:
    return TypeAdapter(_KINDS[kind])


@cache
def _writer_of(kind: str) -> Callable[..., bytes]:
    return _adapter(kind).serializer.to_json


def encode(event: Stored, texts: Sequence[Pointer] = ()) -> bytes:
    """One line of JSON."""
    try:
        if type(event) is RunStarted and event.shape_from:
            line = _writer_of(event.kind)(event, exclude={"shape"})
        else:
            line = _writer_of(event.kind)(event)
    except ValueError as error:
        raise StateError(f"A {event.kind} event cannot be stored: {error}") from None
    if texts:
        line = b'%b,"texts":%b}' % (line[:-1], to_json(texts))
    if len(line) > MAX_EVENT_BYTES:
        raise StateError(
            f"A {event.kind} event of {len(line) / 2**20:.0f} MiB is over the limit of "
            f"{MAX_EVENT_BYTES >> 20} MiB. Keep large data in a file, and its path in the state."
        )
    return line


def decode(
    line: bytes,
    earlier: Callable[[int], Stored] | None = None,
    shape_of: Callable[[str], Shape] | None = None,
) -> Stored:
    """The event in a line. Raises ValueError if there is none.

    The line may point at texts in `earlier` events, and at the shape of another run.
    """
    if len(line) > MAX_EVENT_BYTES:
        raise ValueError(f"an event is over the limit of {MAX_EVENT_BYTES >> 20} MiB")
    data = from_json(line, allow_inf_nan=False)
    kind = data.get("kind") if isinstance(data, dict) else None
    if not isinstance(kind, str) or kind not in _KINDS:
        raise ValueError("it is not an event of a known kind")
    if isinstance(version := data.get("format"), int) and version > FORMAT:
        raise StoreError(
            f"This run is in journal format {version}, and this agentgraph reads up to {FORMAT}. "
            "Upgrade agentgraph."
        )
    if "texts" in data:
        fill_in_texts(data, lambda seq: earlier and getattr(earlier(seq), "result", None))
    if isinstance(shape := data.get("shape"), dict) and "summary" not in shape:
        add_summary(shape)
    if shape_of and "shape_from" in data:
        data["shape"] = shape_of(data["shape_from"])
    if kind == "effect_failed" and "outcome" not in data:
        data["outcome"] = "in_doubt" if _left_doubt_in_format_2(data.get("error")) else "refused"
    return _adapter(kind).validator.validate_python(data)  # type: ignore[no-any-return]


def fill_in_texts(data: dict[str, Any], result_at: Callable[[int], Any]) -> None:
    """Put into a line's JSON the texts that it points at, from the results of earlier events."""
    for path, seq, source in data.pop("texts"):
        result = result_at(seq) if 0 <= seq < data["seq"] else None
        if result is None or not isinstance(text := reduce(getitem, source, result), str):
            raise ValueError("it points at a text that is not there")
        reduce(getitem, path[:-1], data)[path[-1]] = text


# Formats 1 and 2 store no outcome. Their runs went by this list, so it must never change.
_DOUBTS_OF_FORMAT_2 = re.compile(
    ".*(Timeout|TimedOut|DeadlineExceeded).*|InDoubtError|ConnectionResetError"
    "|ConnectionAbortedError|BrokenPipeError|SSLEOFError|IncompleteRead|IncompleteReadError"
    "|SMTPServerDisconnected|ReadError|WriteError|RemoteProtocolError|ServerDisconnectedError"
    "|ClientPayloadError|ChunkedEncodingError|ConnectionClosedError|BrokenResourceError"
    "|EndOfStream|ConnectionClosed"
)


def _left_doubt_in_format_2(error: Any) -> bool:
    if not isinstance(error, dict):
        return False
    names = [str(path).rpartition(".")[2] for path in error["classes"]]
    return (
        bool(error.get("unknown"))
        or ("NewConnectionError" not in names and any(map(_DOUBTS_OF_FORMAT_2.fullmatch, names)))
        or any(map(_left_doubt_in_format_2, [error.get("cause"), *error.get("parts", ())]))
    )
