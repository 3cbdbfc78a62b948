"""The last turn of each thread that this process has lately finished, for the next to build on.

A run that is done never changes. The store still says which turn is a thread's last, so this only
spares reading that turn and those before it.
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
    """Records and their sizes, by thread, the oldest first."""

    def __init__(self) -> None:
        self.by_thread: dict[str, tuple[Record, int]] = {}
        self.size = 0

    def drop(self, thread: str) -> None:
        self.size -= self.by_thread.pop(thread, (None, 0))[1]


_turns: WeakKeyDictionary[Backend, _Turns] = WeakKeyDictionary()
_lock = RLock()


def keep_turn(backend: Backend, thread: str, record: Record) -> None:
    """Keep a turn that is done and stored, in the place of the one before it."""
    size = len(to_json(record.top.state)) + _BYTES_OF_EVENTS
    with _lock:
        turns = _turns.get(backend) or _turns.setdefault(backend, _Turns())
        turns.drop(thread)
        if size <= _MOST_BYTES:
            turns.by_thread[thread], turns.size = (record, size), turns.size + size
        while turns.size > _MOST_BYTES:
            turns.drop(next(iter(turns.by_thread)))


def kept_turn(backend: Backend, thread: str, run_id: str) -> Record | None:
    """The record of a run that is in the store, if it is kept. It is shared, and must not be edited."""
    turns = _turns.get(backend)
    record, _ = turns.by_thread.get(thread, (None, 0)) if turns else (None, 0)
    if record is None or record.id != run_id:
        return None
    # A key fixes an id, so the store may have another run under it by now.
    if record.start.key is not None and backend.read(run_id, 0, 1) != [encode(record.start)]:
        return None
    return record


def forget_turns(backend: Backend) -> None:
    """Let go of all turns, so that the texts of deleted ones do not stay in memory."""
    with _lock:
        _turns.pop(backend, None)
