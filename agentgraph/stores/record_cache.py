"""A cache of the records of long waiting runs, so that waking one reads only its new events.

Without this, a run that polls or takes events in a loop would cost the square of its length.
"""

from collections import deque
from threading import Lock
from typing import Any
from weakref import WeakKeyDictionary, ref

from agentgraph.journal.events import decode
from agentgraph.journal.fold import Record
from agentgraph.journal.storage import damage_in
from agentgraph.stores.base import Backend
from agentgraph.stores.loading import load_record

_FEWEST_EVENTS = 64
_MOST_RECORDS = 32
# Each record's contents. They are free to use once nobody has the record itself.
_kept: WeakKeyDictionary[Backend, deque[tuple[ref[Record], dict[str, Any]]]] = WeakKeyDictionary()
_lock = Lock()


def keep(backend: Backend, record: Record) -> None:
    """Cache a record for a later `recall`. It must hold just what the store holds."""
    if record.waiting and len(record.events) >= _FEWEST_EVENTS:
        with _lock:
            kept = _kept.setdefault(backend, deque(maxlen=_MOST_RECORDS))
            kept.append((ref(record), vars(record)))


def recall(backend: Backend, run_id: str) -> Record:
    """Load a run's record, reading only its new events if it is cached."""
    record = _take(backend, run_id)
    return load_record(backend, run_id) if record is None else refreshed(backend, record)


def refreshed(backend: Backend, record: Record) -> Record:
    """Apply the events that were stored since `record` was read, and give the run's record."""
    run_id, events = record.id, record.events
    lines = backend.read(run_id, len(events) - 1)
    with damage_in(f"Run {run_id} in {backend.name}"):
        if not lines or decode(lines[0], events.__getitem__) != events[-1]:
            return load_record(backend, run_id)  # it was deleted, and its key used again
        for line in lines[1:]:
            record.apply(decode(line, events.__getitem__))
    return record


def _take(backend: Backend, run_id: str) -> Record | None:
    with _lock:
        kept = _kept.get(backend, deque())
        for index, (holder, contents) in enumerate(kept):
            is_changed = contents["previewed"] or contents["is_shown"]
            if contents["id"] == run_id and holder() is None and not is_changed:
                del kept[index]
                record = Record.__new__(Record)
                vars(record).update(contents)
                return record
    return None
