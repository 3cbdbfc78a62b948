"""A cache of the turn that this process last queued or finished in each thread.

A run's first event never changes, nor does a run that is done. The store still says which turn is a
thread's last and where it stands, so this only spares reading it and those that it builds on.
"""

from threading import RLock
from weakref import WeakKeyDictionary

from pydantic_core import to_json

from agentgraph.journal.events import encode
from agentgraph.journal.fold import Record
from agentgraph.stores.base import Backend

# Of the states as JSON. The records take about six times that in memory.
_MOST_BYTES = 8 * 2**20
_BYTES_OF_EVENTS = 2**13


class _Turns:
    """Records by id, and each thread's id and size, the oldest first."""

    def __init__(self) -> None:
        self.records: dict[str, Record] = {}
        self.threads: dict[str, tuple[str, int]] = {}
        self.size = 0

    def add(self, thread: str, record: Record, size: int) -> None:
        self.records[record.id], self.threads[thread] = record, (record.id, size)
        self.size += size

    def drop(self, thread: str) -> None:
        id, size = self.threads.pop(thread, ("", 0))
        self.records.pop(id, None)
        self.size -= size


_turns: WeakKeyDictionary[Backend, _Turns] = WeakKeyDictionary()
_lock = RLock()


def keep_turn(backend: Backend, record: Record) -> None:
    """Keep a stored turn in the place of its thread's last. The record must take no more events."""
    assert record.start.turn is not None
    thread, size = record.start.turn.thread, len(to_json(record.top.state)) + _BYTES_OF_EVENTS
    with _lock:
        turns = _turns.get(backend) or _turns.setdefault(backend, _Turns())
        turns.drop(thread)
        if size <= _MOST_BYTES:
            turns.add(thread, record, size)
        while turns.size > _MOST_BYTES:
            turns.drop(next(iter(turns.threads)))


def kept_turn(backend: Backend, run_id: str) -> Record | None:
    """The record of a run that is in the store, if it is kept. It is shared, and must not be edited."""
    record = turns.records.get(run_id) if (turns := _turns.get(backend)) else None
    # A key fixes an id, so the store may have another run under it by now.
    if record and record.start.key and backend.read(run_id, 0, 1) != [encode(record.start)]:
        return None
    return record


def finished_turn(backend: Backend, run_id: str) -> Record | None:
    """The record of a turn, if it is kept and is done."""
    record = kept_turn(backend, run_id)
    return record if record and record.status == "done" else None


def forget_turns(backend: Backend) -> None:
    """Let go of all turns, so that the texts of deleted ones do not stay in memory."""
    with _lock:
        _turns.pop(backend, None)
