"""Getting the lines of a run that one owns into its store."""

from contextlib import suppress
from threading import RLock

from agentgraph.errors import AgentGraphError
from agentgraph.journal.fold import Record
from agentgraph.stores.base import Backend
from agentgraph.stores.labels import labels_of, position_of


class Writer:
    """A claim on a run. `lines` are those of `record` that come after the `stored` ones."""

    def __init__(self, backend: Backend, record: Record, token: int) -> None:
        self.scheduled: bool | None = None  # see `Position`
        self.backend = backend
        self.record = record
        self.token = token
        self.lines: list[bytes] = []
        self.stored = len(record.events)
        self.sync_wanted = self._synced = 0
        self.cancel_requested = False
        self.has_let_go = False
        self._lock = RLock()

    def store(self) -> None:
        """Store `lines`, and where the run stands. The first `sync_wanted` survive a power cut."""
        with self._lock:
            position, lines = position_of(self.record, self.scheduled), self.lines[:]
            sync, seq, count = self.sync_wanted > self._synced, self.stored, len(lines)
            if not (count or sync):
                return
            self.cancel_requested = self.backend.append(
                self.record.id, self.token, seq, lines, position, sync
            )
            # In one statement, so that Ctrl-C cannot come between the two.
            self.stored, self.lines[:count] = seq + count, ()
            self.has_let_go = position.status != "running"
            if sync:
                self._synced = self.stored

    def release(self) -> None:
        """Give up the run, however it ended."""
        if not self.has_let_go:
            with suppress(AgentGraphError):
                self.backend.release(self.record.id, self.token)


def create(backend: Backend, record: Record, first_line: bytes, scheduled: bool = False) -> int:
    """Add a run to a store, and give its owner's token."""
    start = record.start
    parent = start.parent.id if start.parent and start.parent.events else None
    position, labels = position_of(record, scheduled), labels_of(record)
    after_turn = bool(start.turn and start.turn.number > 1)
    return backend.create(
        record.id, start.shape.name, parent, [first_line], position, labels, after_turn
    )
