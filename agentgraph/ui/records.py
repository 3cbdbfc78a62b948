"""The runs that pages are watching, kept folded, so that a look reads only their new events."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager

from agentgraph.journal.fold import Record
from agentgraph.stores.base import Backend, RunInfo
from agentgraph.stores.loading import load_record
from agentgraph.stores.record_cache import refreshed

_MOST_KEPT = 8


class Records:
    """The last few runs that were asked for."""

    def __init__(self, backend: Backend) -> None:
        self._backend = backend
        self._lock = threading.Lock()
        self._kept: dict[str, Record] = {}

    @contextmanager
    def latest(self, info: RunInfo) -> Iterator[Record]:
        """The run as it is stored now. It is the caller's alone until the block ends."""
        with self._lock:
            kept = self._kept.pop(info.id, None)
        record = refreshed(self._backend, kept) if kept else load_record(self._backend, info.id)
        yield record
        with self._lock:
            self._kept[info.id] = record
            if len(self._kept) > _MOST_KEPT:
                del self._kept[next(iter(self._kept))]
