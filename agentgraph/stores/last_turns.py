"""A cache of the turn that this process last queued or finished in each thread.

It spares reading a turn and those that it builds on. A run's first event never changes, nor does a
run that is done, but any process may delete it. So each use asks the store whether it still has the
run, and no turn is kept for more than five minutes.
"""

import os
import time
from contextlib import suppress
from threading import RLock, Timer
from typing import NamedTuple
from weakref import WeakKeyDictionary

from pydantic_core import to_json

from agentgraph.journal.events import encode
from agentgraph.journal.fold import Record
from agentgraph.stores.base import Backend, MissingRunError

# Of the states as JSON. The records take about six times that in memory.
_MOST_BYTES = 8 * 2**20
_BYTES_OF_EVENTS = 2**13
_KEEP_SECONDS, _SWEEP_SECONDS = 240, 60


class _Kept(NamedTuple):
    id: str
    size: int
    until: float


class _Turns:
    """One store's records by id, and which of them each thread has, the oldest first."""

    def __init__(self) -> None:
        self.records: dict[str, Record] = {}
        self._threads: dict[str, _Kept] = {}
        self._size = 0

    def put(self, thread: str, record: Record, size: int) -> None:
        self._drop(thread)
        if size <= _MOST_BYTES:
            self.records[record.id] = record
            self._threads[thread] = _Kept(record.id, size, time.monotonic() + _KEEP_SECONDS)
            self._size += size
        self.trim()

    def trim(self) -> None:
        """Drop the oldest turns, until the rest fit and are recent."""
        while self._threads:
            thread, oldest = next(iter(self._threads.items()))
            if self._size <= _MOST_BYTES and oldest.until > time.monotonic():
                return
            self._drop(thread)

    def _drop(self, thread: str) -> None:
        if kept := self._threads.pop(thread, None):
            self.records.pop(kept.id, None)
            self._size -= kept.size


_turns: WeakKeyDictionary[Backend, _Turns] = WeakKeyDictionary()
_lock = RLock()
_sweeper: Timer | None = None
if hasattr(os, "register_at_fork"):  # a child would wait for ever for a lock that the sweeper held
    os.register_at_fork(
        before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release
    )


def keep_turn(backend: Backend, record: Record) -> None:
    """Keep a stored turn in the place of its thread's last. The record must take no more events."""
    assert record.start.turn is not None
    size = len(to_json(record.top.state)) + _BYTES_OF_EVENTS
    with _lock:
        turns = _turns.get(backend) or _turns.setdefault(backend, _Turns())
        turns.put(record.start.turn.thread, record, size)
        if backend.durable and not (_sweeper and _sweeper.is_alive()):
            _sweep()


def _sweep() -> None:
    """Drop the turns that are too old, and come back later if any are left."""
    global _sweeper
    with _lock:
        for turns in _turns.values():
            turns.trim()
        _sweeper = None
        if any(turns.records for turns in _turns.values()):
            _sweeper = Timer(_SWEEP_SECONDS, _sweep)
            _sweeper.name, _sweeper.daemon = "agentgraph-turns", True
            with suppress(RuntimeError):  # no more threads, so the next turn tries again
                _sweeper.start()


def kept_turn(backend: Backend, run_id: str, first_line: bytes | None = None) -> Record | None:
    """A run's record, if it is kept and the store still has it. It is shared, so never edit it.

    Give the run's `first_line` if you have just read that.
    """
    if not (turns := _turns.get(backend)) or not (record := turns.records.get(run_id)):
        return None
    with suppress(MissingRunError):
        # A key fixes an id, so the store may have another run under it by now.
        if (first_line or backend.read(run_id, 0, 1)[0]) == encode(record.start):
            return record
    turns.records.pop(run_id, None)
    return None


def finished_turn(backend: Backend, run_id: str) -> Record | None:
    """The record of a turn, if it is kept and is done."""
    record = kept_turn(backend, run_id)
    return record if record and record.status == "done" else None


def forget_turns(backend: Backend) -> None:
    """Let go of all turns, so that the texts of deleted ones do not stay in memory."""
    with _lock:
        _turns.pop(backend, None)
