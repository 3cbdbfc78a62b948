"""Storing a run that one owns: its lines, and the summary and labels that lists are made from."""

import time
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from decimal import Decimal
from threading import RLock, Thread
from typing import Any, cast
from weakref import WeakKeyDictionary

from pydantic_core import from_json

from agentgraph.errors import AgentGraphError, StoreError
from agentgraph.journal.events import EffectFinished, RunStarted, RunStopped, StepFinished
from agentgraph.journal.fold import Record
from agentgraph.journal.storage import decode_lines
from agentgraph.journal.summary import (
    as_line,
    doubts_of,
    input_text,
    leaves,
    other_risks_of,
    problem_of,
    subject_of,
    waits_of,
)
from agentgraph.journal.usage import total_cost
from agentgraph.state.patch import Patch
from agentgraph.stores.base import Backend, Labels, Position
from agentgraph.stores.loading import load_record
from agentgraph.stores.search import searchable

# A run is committed about ten times a second: by its owner, or by the timer if the owner is held up.
_OWNER_DELAY_SECONDS, _TIMER_DELAY_SECONDS, _TICK_SECONDS = 0.08, 0.09, 0.02
_IDLE_SECONDS = 0.5


class Writer:
    """Stores a claimed run. `stored` counts the events in the store, and `lines` has the rest."""

    requests = 0
    """How many cancels and events this process has sent. Its own runs look for those without delay."""

    def __init__(self, backend: Backend, record: Record, token: int) -> None:
        self.scheduled: bool | None = None  # see `Position`
        self.backend = backend
        self.record = record
        self.token = token
        self.lines: list[bytes] = []
        self.stored = len(record.events)
        self.stored_at = time.monotonic()
        self.sync_wanted = self._synced = 0  # how many events are to survive a power cut, and do
        self.cancel_requested = self.may_have_mail = False  # as of the last commit
        self.has_let_go = False
        self._requests = Writer.requests
        self._marked: tuple[int, Position] | None = None  # a count of events, and the row for it
        self._timer: _Timer | None = None  # its store's, once it has deferred a commit
        self._lock = RLock()

    @property
    def is_due(self) -> bool:
        """Whether it is time for a commit, which also checks the claim and reads a cancel."""
        is_late = time.monotonic() - self.stored_at >= _OWNER_DELAY_SECONDS
        return is_late or self._requests != Writer.requests

    def store(self) -> None:
        """Store `lines`, and where the run stands. No other thread may be changing that meanwhile."""
        with self._lock:
            self._append(self.lines[:], position_of(self.record, self.scheduled, self.stored))

    def mark(self) -> None:
        """Note how far the run has come. Call it in the thread that adds the run's events."""
        self._marked = (
            len(self.record.events),
            position_of(self.record, self.scheduled, self.stored),
        )

    def store_marked(self) -> None:
        """Store the run as it was at the last `mark`. Any thread may, while the owner adds to it."""
        with self._lock:
            if (marked := self._marked) and marked[0] >= self.stored:
                self._append(self.lines[: marked[0] - self.stored], marked[1])

    def defer(self) -> None:
        """Leave `lines` to the next commit. If that is long in coming, another thread stores them."""
        self.mark()
        timer = self._timer = self._timer or _timers.setdefault(self.backend, _Timer())
        if self not in timer.writers:
            timer.watch(self)

    def _append(self, lines: list[bytes], position: Position) -> None:
        sync = self.sync_wanted > self._synced
        if not (lines or sync):
            return
        seq, count, requests = self.stored, len(lines), Writer.requests
        news = self.backend.append(self.record.id, self.token, seq, lines, position, sync)
        self.cancel_requested, self.may_have_mail = news == "cancel", news is not None
        # In one statement, so that Ctrl-C cannot come between the two.
        self.stored, self.lines[:count] = seq + count, ()
        self.stored_at, self._requests = time.monotonic(), requests
        self.has_let_go = position.status != "running"
        if sync:
            self._synced = self.stored
            if self.has_let_go and self._timer:
                self._timer.writers.discard(self)

    def release(self) -> None:
        """Give up the run, however it ended."""
        if self._timer:
            self._timer.writers.discard(self)
        if not self.has_let_go:
            with suppress(AgentGraphError):
                self.backend.release(self.record.id, self.token)


class _Timer:
    """Stores what writers have deferred, while their owners are held up in a node or a call.

    Each store has its own, so that one that hangs delays no other.
    """

    def __init__(self) -> None:
        self.writers: set[Writer] = set()
        self._lock = RLock()
        self._thread: Thread | None = None

    def watch(self, writer: Writer) -> None:
        with self._lock:
            self.writers.add(writer)
            if not (self._thread and self._thread.is_alive()):
                self._thread = Thread(target=self._run, daemon=True, name="agentgraph-commits")
                with suppress(RuntimeError):  # no more threads, so the lines wait for their owner
                    self._thread.start()

    def _run(self) -> None:
        needed_at = time.monotonic()
        while True:
            time.sleep(_TICK_SECONDS)
            with self._lock:
                if self.writers:
                    needed_at = time.monotonic()
                elif time.monotonic() - needed_at > _IDLE_SECONDS:
                    self._thread = None
                    return
                since = time.monotonic() - _TIMER_DELAY_SECONDS
                late = [writer for writer in list(self.writers) if writer.stored_at <= since]
                self.writers.difference_update(late)
            while late:
                with suppress(AgentGraphError):  # the owner's next commit will meet it
                    late.pop().store_marked()


_timers: WeakKeyDictionary[Backend, _Timer] = WeakKeyDictionary()


def create(backend: Backend, record: Record, first_line: bytes, scheduled: bool = False) -> int:
    """Add a run to a store, and give its owner's token."""
    start = record.start
    parent = start.parent.id if start.parent and start.parent.events else None
    position, labels = position_of(record, scheduled), labels_of(record)
    after_turn = bool(start.turn and start.turn.number > 1)
    return backend.create(
        record.id, start.shape.name, parent, [first_line], position, labels, after_turn
    )


_LONGEST_WORDS = 20_000
_PROGRESS = (StepFinished, EffectFinished)


def position_of(record: Record, scheduled: bool | None = None, stored: int = 0) -> Position:
    """Work out the status and counts for the run's row, in a store that has `stored` of its events."""
    top, wakes_at, waits_for, problem, outcome = record.top, None, None, None, ""
    if record.waiting:
        wakes_at, waits_for = record.wakes_at, waits_of(record)
    elif record.status != "running":
        problem = problem_of(record)
        problem, outcome = problem and as_line(problem), _words([problem, _output(record)])
    node = top.current.node if top.current else None
    steps, tokens, mail = len(top.steps), record.usage.total_tokens, record.mailbox.count
    events = record.events
    has_moved = type(events[-1]) in _PROGRESS or (
        len(events) > stored + 1
        and any(type(events[seq]) in _PROGRESS for seq in reversed(range(stored, len(events))))
    )
    status = record.status
    # Made for every step, and a named tuple's own constructor is written in Python.
    return tuple.__new__(
        Position,
        (
            status,
            node,
            steps,
            tokens,
            wakes_at,
            waits_for,
            mail,
            problem,
            outcome,
            has_moved,
            scheduled,
            record.bill.cost,
            *doubts_of(record),
            *((None, None) if status == "running" else other_risks_of(record)),
        ),
    )


def _output(record: Record) -> Any:
    top = record.top
    if top.shape.summary:
        return top.state.get(top.shape.summary.output)
    return top.state if record.skipped else _left_by([step.patch for step in top.steps])


def _left_by(patches: Sequence[Patch]) -> list[Any]:
    """The values that these patches wrote and no later one replaced, newest first."""
    values, replaced = [], set[tuple[str | int, ...]]()
    for patch in reversed(patches):
        for change in reversed(patch):
            path = tuple(change["path"])
            if path not in replaced and not any(path[:n] in replaced for n in range(len(path))):
                values.append(change.get("value"))
                if change["op"] in ("set", "remove"):
                    replaced.add(path)
    return values


def labels_of(record: Record) -> Labels:
    """Work out the names and the text by which a search finds the run."""
    start = record.start
    state = (record if len(record.events) == 1 else record.after(1)).top.state
    if (text := input_text(start.shape, state)) is not None:
        return _labels(start, text, as_line(text))
    if start.parent and start.parent.relation == "after":  # or each turn would store its history
        state = _new_fields(start.patch)
    return _labels(start, state, subject_of(state))


def _new_fields(patch: Patch) -> dict[str, Any]:
    fields: dict[str, Any] = {}
    for change in patch:
        if not change["path"]:
            return dict(change["value"])
        fields.setdefault(str(change["path"][0]), []).append(change.get("value"))
    return fields


def _labels(start: RunStarted, given: Any, subject: str) -> Labels:
    thread, turn = (start.turn.thread, start.turn.number) if start.turn else (None, None)
    tags = [f"{name}={value}" for name, value in start.tags.items()]
    words = _words([start.key, thread, tags]) + _words(given)
    forked_from = start.parent.id if start.parent and start.parent.relation == "fork" else None
    return Labels(start.key, start.tags, thread, turn, words, subject, forked_from)


def labels_in(lines: Sequence[bytes]) -> tuple[str, str, str, str | None, str | None]:
    """For upgrading format 1: work out a run's words, outcome, subject, fork's parent and problem.

    They come from its own patches, since reading all that each run builds on would cost the square
    of a conversation's length. A damaged run has none.
    """
    try:
        start, events = decode_lines(lines, "A run")
    except StoreError:
        return "", "", "", None, None
    state = _new_fields(start.patch)
    patches = [e.patch for e in events if isinstance(e, StepFinished) and not e.scope]
    given: Any = state
    subject = subject_of(state)
    if summary := start.shape.summary:
        patches = [[c for c in patch if c["path"] == [summary.output]] for patch in patches]
        newest = state.get(summary.input[0])
        while isinstance(newest, list) and newest:  # the input is the last item that it added
            newest = newest[-1]
        if isinstance(newest, dict) and isinstance(text := newest.get(summary.input[-1]), str):
            given, subject = text, as_line(text)
    error = events[-1].error if isinstance(events[-1], RunStopped) else None
    labels, problem = _labels(start, given, subject), str(error) if error else None
    outcome = _words([problem, _left_by(patches)])
    return labels.words, outcome, subject, labels.forked_from, problem and as_line(problem)


def cost_in(lines: Iterable[bytes]) -> Decimal | None:
    """For upgrading: add up what a run's lines say that it cost. A damaged one's is not known."""
    try:
        charges = [
            event.get("charge") or {} for event in map(from_json, lines) if event.get("usage")
        ]
        return total_cost(*(Decimal(charge["cost"]) for charge in charges))
    except (ValueError, ArithmeticError, LookupError, TypeError, AttributeError):
        return None


class _OldStore:
    """As much of a `Backend` as `load_record` needs, over a store that is being upgraded."""

    name = "the store"

    def __init__(self, lines_of: Callable[[str], list[bytes]]) -> None:
        self._lines_of = lines_of

    def read(self, run_id: str, start: int, stop: int | None) -> list[bytes]:
        return self._lines_of(run_id)[start:stop]

    def read_chain(self, run_id: str) -> dict[str, list[bytes]]:
        return {}


def standings_in(
    ids: Iterable[str], lines_of: Callable[[str], list[bytes]]
) -> list[tuple[str | None, ...]]:
    """For upgrading: each run's four columns of risks, `waits_for` and id. A damaged one is left."""
    rows: list[tuple[str | None, ...]] = []
    for id in ids:
        with suppress(StoreError):
            record = load_record(cast("Backend", _OldStore(lines_of)), id)
            rows.append((*doubts_of(record), *other_risks_of(record), waits_of(record) or None, id))
    return rows


def _words(value: Any) -> str:
    return searchable("".join(f"{word}\n" for word in leaves(value, _LONGEST_WORDS)))
