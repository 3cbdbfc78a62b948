"""What every backend does, the rows and queries that they share, and their errors."""

import re
import time
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from contextvars import ContextVar
from dataclasses import dataclass, field, fields
from datetime import UTC, datetime
from decimal import Decimal
from hashlib import sha256
from types import MappingProxyType
from typing import Any, Literal, NamedTuple, Protocol

from agentgraph.errors import ConflictError, StoreError
from agentgraph.journal.events import Status
from agentgraph.journal.usage import NOTHING

MAX_UNREAD_BYTES = 16 * 2**20
CALLER = "caller"
"""The tag that says whose a run is."""
is_impatient = ContextVar("is_impatient", default=False)


@contextmanager
def impatient() -> Iterator[None]:
    """Within this, a call to a store whose server is down fails in seconds, and does not wait for it."""
    token = is_impatient.set(True)
    try:
        yield
    finally:
        is_impatient.reset(token)


class Position(NamedTuple):
    """A run's status and counts after an append. A store keeps them in the run's row, for lists.

    `rows.position_of` works them out, and `RunInfo` shows them.
    """

    status: Status
    node: str | None
    steps: int
    tokens: int
    wakes_at: float | None = None
    waits_for: str | None = None
    mail: int = 0  # how many of the events that were sent to it are in its journal
    problem: str | None = None
    outcome: str = ""  # the output and error of one that has ended, as text for a search
    has_moved: bool = False  # whether it has just finished a step or an effect
    scheduled: bool | None = None  # whether it belongs to workers, or None to leave that as it is
    cost: Decimal | None = NOTHING
    in_doubt: str | None = None
    in_flight: str | None = None
    failed_calls: str | None = None
    earlier_doubts: str | None = None


class Labels(NamedTuple):
    """The names by which a run is found. `words` is its input and names as text, for a search."""

    key: str | None = None
    tags: Mapping[str, str] = MappingProxyType({})
    thread: str | None = None
    turn: int | None = None
    words: str = ""
    subject: str = ""
    forked_from: str | None = None


def tick_key(schedule: str, at: float) -> str:
    """The key of the run for a schedule's tick."""
    return f"schedule:{schedule}@{datetime.fromtimestamp(at, UTC):%Y-%m-%dT%H:%M:%SZ}"


def tick_of(labels: Labels, position: Position) -> tuple[str, float] | None:
    """The schedule and time in the `tick_key` of a new run for workers, if it has such a key."""
    found = labels.key and position.scheduled and _TICK_KEY.fullmatch(labels.key)
    with suppress(ValueError):
        return (found[1], datetime.fromisoformat(found[2]).timestamp()) if found else None
    return None


_TICK_KEY = re.compile(r"schedule:(.+)@([-\d]{10}T[:\d]{8}Z)", re.DOTALL)


class Snapshot(NamedTuple):
    """A run as it was after its event `seq`, in the form of `journal/snapshot.py`."""

    seq: int
    body: bytes


News = Literal["cancel", "mail"] | None
"""What an owner learns from a commit: that it is to stop, or else that its run has new mail."""
NO_LABELS = Labels()
AT_REST = ("paused", "waiting")
ENDED: tuple[Status, ...] = ("done", "failed", "cancelled")


@dataclass(frozen=True, slots=True)
class RunInfo:
    """A run as a list shows it. One that is `scheduled` belongs to workers.

    `subject` is its input in one line. `problem` is its error, or what is amiss though it is done.
    `crashes` is how many of its owners have died in a row without finishing a step or an effect.
    `cost` is in US dollars, or None if a model's price is not known.
    `in_doubt` names irreversible calls whose outcome nobody knows, and `in_flight` those under way.
    Once it has stopped, `failed_calls` names those that failed but may have taken place, and
    `earlier_doubts` those that earlier turns left in doubt.
    """

    id: str
    graph: str
    status: Status
    node: str | None
    steps: int
    tokens: int
    created: float
    updated: float
    parent: str | None
    target: str | None
    owned: bool
    scheduled: bool = False
    wakes_at: float | None = None
    waits_for: str | None = None
    key: str | None = None
    thread: str | None = None
    turn: int | None = None
    tags: Mapping[str, str] = field(default_factory=dict, hash=False)
    subject: str = ""
    forked_from: str | None = None
    problem: str | None = None
    crashes: int = 0
    cost: Decimal | None = NOTHING
    in_doubt: str | None = None
    in_flight: str | None = None
    failed_calls: str | None = None
    earlier_doubts: str | None = None

    @property
    def standing(self) -> str:
        """`status`, but `queued` or `crashed` for a `running` one that has no owner."""
        if self.status == "running" and not self.owned:
            return "queued" if self.scheduled else "crashed"
        return self.status

    @property
    def is_due(self) -> bool:
        """Whether it can go on with no more input: it is `running`, or `wakes_at` has come."""
        return self.status == "running" or (
            self.wakes_at is not None and self.wakes_at <= time.time()
        )


COLUMNS = tuple(column.name for column in fields(RunInfo))
COPIED = tuple(c for c in Position._fields if c in COLUMNS and c not in ("wakes_at", "scheduled"))
"""The columns that a store takes from a `Position` just as they are."""


def lane_of(run: RunInfo) -> str:
    """A run's caller and thread as one text, as the SQL stores compute it in the column `lane`.

    In the order of lanes, a caller's are together, and "\\2" after its name is past them all.
    """
    return f"{run.tags.get(CALLER, '')}\1{run.thread or ''}"


class Heads(NamedTuple):
    """Asks for the oldest free run of each lane past `after`. `per_caller` takes one lane a caller."""

    after: str
    per_caller: bool


class Filter(NamedTuple):
    """A comparison of one of `COLUMNS` with a value."""

    column: str
    operator: Literal["=", "<", "<=", ">=", "in"]
    value: Any


@dataclass(frozen=True, slots=True)
class Query:
    """Which runs to list, newest first. `prefix` is the start of an id.

    With `due_by`, they are those that should have woken by then, the most overdue first.
    With `is_free`, they are the running ones with no live owner, the oldest first.
    `is_next` leaves out a turn that comes after a running one. `is_leaf` leaves out a run with a
    child or a later turn. `heads` needs `is_free`, a `graph` and a `limit`.
    """

    statuses: Sequence[Status] = ()
    graph: str | None = None
    parent: str | None = None
    prefix: str = ""
    limit: int | None = None
    offset: int = 0
    key: str | None = None
    tags: Mapping[str, str] = field(default_factory=dict)
    thread: str | None = None
    search: Sequence[str] = ()  # as `search_words` gives them
    due_by: float | None = None
    updated_before: float | None = None
    is_free: bool = False
    is_last_turn: bool = False
    is_next: bool = False
    is_leaf: bool = False
    is_risky: bool = False  # whether it has a call in doubt, in flight or failed
    heads: Heads | None = None
    graphs: Sequence[str] = ()  # any of these
    id: str | None = None
    ids: Collection[str] = ()  # with these, `parents` or `threads`, the runs come in any order
    parents: Collection[str] = ()
    threads: Collection[str] = ()

    @property
    def filters(self) -> list[Filter]:
        """Those of its conditions that are plain comparisons."""
        possible: tuple[tuple[str, Any, Any], ...] = (
            ("status", "in", list(self.statuses) or None),
            ("graph", "=", self.graph),
            ("graph", "in", list(self.graphs) or None),
            ("id", "in", set(self.ids) or None),
            ("id", ">=", self.prefix or None),
            ("id", "<", self.prefix + "\x7f" if self.prefix else None),
            ("parent", "=", self.parent),
            ("parent", "in", set(self.parents) or None),
            ("id", "=", self.id),
            ("key", "=", self.key),
            ("thread", "=", self.thread),
            ("thread", "in", set(self.threads) or None),
            ("wakes_at", "<=", self.due_by),
            ("updated", "<", self.updated_before),
        )
        return [Filter(*parts) for parts in possible if parts[2] is not None]

    @property
    def is_narrow(self) -> bool:
        """Whether it names its runs by id, key, thread or parent, so that an index finds them."""
        return self.id is not None or any(
            (self.prefix, self.ids, self.key, self.thread, self.parent, self.parents, self.threads)
        )


class Backend(Protocol):
    """Append-only journals, each with at most one owner. Safe to share between threads.

    An owner holds a token, and an append with any other token is refused. `durable` backends
    outlive the process, and may block.
    """

    name: str
    durable: bool

    def create(
        self,
        run_id: str,
        graph: str,
        parent: str | None,
        lines: Sequence[bytes],
        position: Position,
        labels: Labels = NO_LABELS,
        after_turn: bool = False,
    ) -> int:
        """Add a run with its first lines, and give the token of its owner, the caller.

        One that is `scheduled` gets no owner, and survives a power cut.
        `ConflictError` if its id is taken, or its turn in its thread. With `after_turn`, also if
        the turn before it is gone. If it is the run of a tick, that becomes the schedule's
        `last_tick`, and must be later than the one before.
        """

    def last_tick(self, schedule: str, now: float) -> float:
        """When a schedule last ticked. A schedule that is new to the store counts from `now`."""

    def claim(self, run_id: str, for_workers: bool = False) -> int:
        """Become the owner and give the token. `ConflictError` while another owner is alive.

        A claim `for_workers` marks the run as `scheduled`.
        """

    def append(
        self,
        run_id: str,
        token: int,
        seq: int,
        lines: Sequence[bytes],
        position: Position,
        sync: bool,
    ) -> News:
        """Store all of `lines` from `seq` on, or none. An owner may repeat lines that it stored.

        With `sync` they survive a power cut. Any status but `running` ends the claim. A run that
        stops to wait is due at once if there is news.
        """

    def release(self, run_id: str, token: int) -> None:
        """End a claim, if it still holds."""

    def read(self, run_id: str, start: int = 0, stop: int | None = None) -> list[bytes]:
        """A slice of a run's lines. A negative `start` counts from the end."""

    def read_chain(self, run_id: str) -> dict[str, list[bytes]]:
        """By id, the lines of a turn and of those that it builds on, where one read beats many."""
        return {}

    def read_recent(self, run_id: str) -> tuple[Snapshot | None, list[bytes]]:
        """A run's snapshot and its lines from that `seq` on, or else None and all of its lines."""

    def save_snapshot(
        self, run_id: str, token: int, snapshot: Snapshot, keys: Collection[bytes]
    ) -> None:
        """Replace the run's snapshot, and index the `keys` of the events that were read before it.

        It does both or neither, and nothing unless the token is the owner's.
        """

    def find_keys(self, run_id: str, seq: int, keys: Collection[bytes]) -> set[bytes]:
        """Those of `keys` that were indexed with the snapshot at `seq`, or with an earlier one."""

    def post(self, run_id: str, line: bytes, after: int, room: int) -> None:
        """Add an event to a run's mail, with no claim needed, and make the run due if it waits.

        `ConflictError` if it is done, or if its mail past the first `after` lines would then take
        more than `room` bytes.
        """

    def mail(self, run_id: str, after: int) -> list[bytes]:
        """Read a run's mail, leaving out the first `after` lines."""

    def runs(self, query: Query) -> list[RunInfo]:
        """The runs that match."""

    def count_free(self, graph: str) -> int:
        """How many of a graph's runs are running with no live owner."""

    def graphs(self) -> list[str]:
        """The names of the graphs that have runs."""

    def request_cancel(self, run_id: str) -> None:
        """If the run has an owner, ask it to stop. The request holds until the run has ended."""

    def is_asked_to_cancel(self, run_id: str) -> bool:
        """Whether `request_cancel` was called since the run last ended."""

    def set_target(self, run_id: str, target: str) -> None:
        """Note where the run's code is. This stays out of the journal, and so out of exports."""

    def delete(self, *run_ids: str, updated_before: float | None = None) -> None:
        """Remove all of these runs, or none if `check_deletion` raises. Keep the hashes that it gives."""

    def was_deleted(self, key: str) -> bool:
        """Whether a caller's turn with this key has been deleted."""

    def erasing(self, wait: bool) -> AbstractContextManager[None]:
        """A block at whose end the store's files are wiped of all that was ever deleted.

        Unless it is to `wait`, a wipe that would be slow is done later. A server's files are left.
        """
        return nullcontext()

    def close(self) -> None:
        """Close the connections, and end every claim."""


def check_deletion(
    runs: Callable[[Query], list[RunInfo]], ids: Collection[str], updated_before: float | None
) -> list[int]:
    """Raise `ConflictError` if one of these runs is owned, has changed, or is needed by another run.

    A backend calls this in the transaction that deletes them, and `runs` lists within that.
    Gives a `key_hash` for each of callers' turns, since a chat page that is still open may send
    a deleted message again.
    """
    doomed = {info.id: info for info in runs(Query(ids=ids))}
    first_turns: dict[str, RunInfo] = {}
    for info in sorted(doomed.values(), key=lambda info: info.turn or 0):
        if info.owned or (updated_before is not None and info.updated >= updated_before):
            raise taken(info.id)
        if info.thread is not None:
            first_turns.setdefault(info.thread, info)
    for child in runs(Query(parents=ids)):
        if child.id not in doomed:
            raise has_child(str(child.parent), child.id)
    for thread, first in first_turns.items():
        for turn in reversed(runs(Query(thread=thread))):
            if (turn.turn or 0) > (first.turn or 0) and turn.id not in doomed:
                raise has_child(first.id, turn.id)
    turns = (info for info in doomed.values() if info.thread and CALLER in info.tags)
    return [key_hash(turn.key) for turn in turns if turn.key]


def key_hash(key: str) -> int:
    """A key's hash, as a 64-bit integer."""
    return int.from_bytes(sha256(key.encode()).digest()[:8], signed=True)


class UnreachableError(StoreError):
    """A store's server cannot be reached. A run that meets this stays `running`, and does not fail."""


class MissingRunError(StoreError):
    """The store works, and has no run of that name."""


def missing(run_id: str, store: str) -> StoreError:
    """The error for an unknown id."""
    return MissingRunError(f"There is no run {run_id!r} in {store}. Check the id and the store.")


def taken(run_id: str) -> ConflictError:
    """The error for a run whose owner is alive."""
    return ConflictError(f"Run {run_id} is being advanced by another caller. Wait, or cancel it.")


def fenced(run_id: str) -> ConflictError:
    """The error for an append by a former owner."""
    return ConflictError(f"Run {run_id} was taken over by another caller, so this one stopped.")


def exists(run_id: str, store: str) -> ConflictError:
    """The error for an id that is in use."""
    return ConflictError(
        f"Run {run_id} is already in {store}. Delete it first, or use another store."
    )


def finished(run_id: str) -> ConflictError:
    """The error for an event that comes after the end."""
    return ConflictError(f"Run {run_id} has finished, so it takes no more events.")


def full(run_id: str) -> ConflictError:
    """The error for an event that would pass `MAX_UNREAD_BYTES`."""
    return ConflictError(
        f"Run {run_id} cannot take this event: its unread events would pass the limit of "
        f"{MAX_UNREAD_BYTES >> 20} MiB. Send it once the run has read some, or send less."
    )


def thread_gone(thread: str | None) -> ConflictError:
    """The error for a turn whose thread was deleted after it was read."""
    return ConflictError(f"The thread {thread!r} was deleted meanwhile. Send the message again.")


def has_child(run_id: str, child: str) -> ConflictError:
    """The error for deleting a parent."""
    return ConflictError(
        f"Run {child} builds on run {run_id}. Delete it first, or both at once with cascade."
    )
