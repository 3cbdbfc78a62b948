"""The protocol that every backend follows."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from types import MappingProxyType
from typing import NamedTuple, Protocol

from agentgraph.errors import ConflictError, StoreError
from agentgraph.journal.events import Status


class Position(NamedTuple):
    """Where a run stands after an append, kept beside its journal so that lists are cheap."""

    status: Status
    node: str | None
    steps: int
    tokens: int
    wakes_at: float | None = None
    waits_for: str | None = None
    mail: int = 0  # how many of the events that were sent to it are in its journal
    problem: str | None = None
    outcome: str = ""  # the output and error of one that has ended, as text for a search


class Labels(NamedTuple):
    """What a run can be found by. `words` is its input and names as text, for a search."""

    key: str | None = None
    tags: Mapping[str, str] = MappingProxyType({})
    thread: str | None = None
    turn: int | None = None
    words: str = ""
    subject: str = ""
    forked_from: str | None = None


NO_LABELS = Labels()
AT_REST = ("paused", "waiting")


@dataclass(frozen=True, slots=True)
class RunInfo:
    """A run as a list shows it. One that is `scheduled` belongs to workers.

    `subject` is its input in one line. `problem` is its error, or what is amiss though it is done.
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

    @property
    def standing(self) -> str:
        """`status`, but `queued` or `crashed` for a `running` one that has no owner."""
        if self.status == "running" and not self.owned:
            return "queued" if self.scheduled else "crashed"
        return self.status


@dataclass(frozen=True, slots=True)
class Query:
    """Which runs to list, newest first. `prefix` is the start of an id.

    With `due_by`, they are those that should have woken by then, the most overdue first.
    With `is_free`, they are those with no live owner, the oldest first.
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
    search: str = ""
    due_by: float | None = None
    updated_before: float | None = None
    is_free: bool = False
    is_last_turn: bool = False
    graphs: Sequence[str] = ()  # any of these

    @property
    def order(self) -> str:
        """The order of the runs in SQL, such that an index gives it."""
        if self.due_by is not None:
            return "wakes_at"
        if self.is_free:
            return "number"
        return "number DESC" if self.thread is None else "turn DESC"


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
    ) -> int:
        """Add a run with its first lines, and give the token of its owner, the caller.

        `ConflictError` if its id is taken, or its turn in its thread.
        """

    def claim(self, run_id: str) -> int:
        """Become the owner and give the token. `ConflictError` while another owner is alive."""

    def append(
        self,
        run_id: str,
        token: int,
        seq: int,
        lines: Sequence[bytes],
        position: Position,
        sync: bool,
    ) -> bool:
        """Store all of `lines` from `seq` on, or none. An owner may repeat lines that it stored.

        With `sync` they survive a power cut. Any status but `running` ends the claim. Returns
        whether someone asked to cancel the run. One that stops to wait with mail unread is due.
        """

    def release(self, run_id: str, token: int) -> None:
        """End a claim, if it still holds."""

    def read(self, run_id: str, start: int = 0, stop: int | None = None) -> list[bytes]:
        """A slice of a run's lines."""

    def post(self, run_id: str, line: bytes) -> None:
        """Keep an event for a run, whoever has it, and make the run due if it stands waiting.

        `ConflictError` if it is done.
        """

    def mail(self, run_id: str, after: int) -> list[bytes]:
        """What was posted to a run, but for the first `after` lines."""

    def runs(self, query: Query) -> list[RunInfo]:
        """The runs that match."""

    def graphs(self) -> list[str]:
        """The names of the graphs that have runs."""

    def request_cancel(self, run_id: str) -> None:
        """Ask the present owner to stop."""

    def is_asked_to_cancel(self, run_id: str) -> bool:
        """Whether `request_cancel` was called on the present owner."""

    def set_target(self, run_id: str, target: str) -> None:
        """Note where the run's code is. This stays out of the journal, and so out of exports."""

    def set_scheduled(self, run_id: str) -> None:
        """Note that workers are to go on with the run. That holds until another owner takes it."""

    def delete(self, run_id: str) -> None:
        """Remove a run. `ConflictError` if it is owned or is another run's parent."""

    def close(self) -> None:
        """Let go of every resource and claim."""


class UnreachableError(StoreError):
    """A store's server is away. That is no fault of a run's, so the run stays `running`."""


def missing(run_id: str, store: str) -> StoreError:
    """The error for an unknown id."""
    return StoreError(f"There is no run {run_id!r} in {store}. Check the id and the store.")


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


def has_child(run_id: str, child: str) -> ConflictError:
    """The error for deleting a parent."""
    return ConflictError(
        f"Run {child} builds on run {run_id}. Delete it first, or both at once with cascade."
    )
