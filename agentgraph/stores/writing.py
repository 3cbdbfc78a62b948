"""Storing a run that one owns, with few commits."""

import time
from contextlib import suppress
from threading import RLock, Thread
from weakref import WeakKeyDictionary

from agentgraph.errors import AgentGraphError
from agentgraph.journal.fold import Record
from agentgraph.stores.base import Backend, Position
from agentgraph.stores.rows import labels_of, position_of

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
