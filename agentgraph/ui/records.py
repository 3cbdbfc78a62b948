"""The runs that pages are watching, kept folded, so that a look reads only their new events."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager

from agentgraph.journal.fold import Record
from agentgraph.journal.storage import damage_in
from agentgraph.stores.base import Backend, RunInfo
from agentgraph.stores.loading import load_record, read_events

_MOST_KEPT = 8


class Records:
    """The last few runs that were asked for."""

    def __init__(self, backend: Backend) -> None:
        self._backend = backend
        self._lock = threading.Lock()
        self._kept: dict[tuple[str, float], Record] = {}

    @contextmanager
    def latest(self, info: RunInfo) -> Iterator[Record]:
        """The run as it is stored now. It is the caller's alone until the block ends."""
        key = info.id, info.created  # a key gives the same id again once its run is deleted
        with self._lock:
            record = self._kept.pop(key, None)
        if record is None:
            record = load_record(self._backend, info.id)
        else:
            events = read_events(self._backend, info.id, len(record.events))
            with damage_in(f"Run {info.id} in {self._backend.name}"):
                for event in events:
                    record.apply(event)
        yield record
        with self._lock:
            self._kept[key] = record
            if len(self._kept) > _MOST_KEPT:
                del self._kept[next(iter(self._kept))]
