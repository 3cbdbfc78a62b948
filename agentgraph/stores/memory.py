"""Journals in this process's memory."""

import threading
import time
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import islice

from agentgraph.stores import base
from agentgraph.stores.base import Position, Query, RunInfo


@dataclass(slots=True)
class _Entry:
    graph: str
    parent: str | None
    lines: list[bytes]
    position: Position
    created: float
    updated: float
    token: int = 1
    owned: bool = True
    cancel_requested: bool = False
    target: str | None = None


class MemoryBackend:
    """See `Backend`."""

    name = "memory"
    durable = False

    def __init__(self) -> None:
        self._entries: dict[str, _Entry] = {}
        self._lock = threading.RLock()

    def _entry(self, run_id: str) -> _Entry:
        if run_id not in self._entries:
            raise base.missing(run_id, self.name)
        return self._entries[run_id]

    def create(
        self,
        run_id: str,
        graph: str,
        parent: str | None,
        lines: Sequence[bytes],
        position: Position,
    ) -> int:
        with self._lock:
            if run_id in self._entries:
                raise base.exists(run_id, self.name)
            if parent is not None:
                self._entry(parent)
            now = time.time()
            entry = self._entries[run_id] = _Entry(graph, parent, list(lines), position, now, now)
            return entry.token

    def claim(self, run_id: str) -> int:
        with self._lock:
            entry = self._entry(run_id)
            if entry.owned:
                raise base.taken(run_id)
            entry.token += 1
            entry.owned, entry.cancel_requested = True, False
            return entry.token

    def append(
        self,
        run_id: str,
        token: int,
        seq: int,
        lines: Sequence[bytes],
        position: Position,
        sync: bool,
    ) -> bool:
        with self._lock:
            entry = self._entry(run_id)
            repeated = len(entry.lines) - seq
            if not entry.owned or entry.token != token or repeated < 0:
                raise base.fenced(run_id)
            entry.lines += lines[repeated:] if repeated else lines
            entry.position, entry.updated = position, time.time()
            entry.owned = position.status == "running"
            return entry.cancel_requested

    def release(self, run_id: str, token: int) -> None:
        with self._lock:
            if (entry := self._entries.get(run_id)) and entry.token == token:
                entry.owned = False

    def read(self, run_id: str, start: int = 0, stop: int | None = None) -> list[bytes]:
        return self._entry(run_id).lines[start:stop]

    def runs(self, query: Query) -> list[RunInfo]:
        with self._lock:
            found = (
                RunInfo(
                    run_id, e.graph, *e.position, e.created, e.updated, e.parent, e.target, e.owned
                )
                for run_id, e in reversed(self._entries.items())
                if run_id.startswith(query.prefix)
                and (not query.statuses or e.position.status in query.statuses)
                and query.graph in (None, e.graph)
                and query.parent in (None, e.parent)
            )
            return list(islice(islice(found, query.offset, None), query.limit))

    def request_cancel(self, run_id: str) -> None:
        self._entry(run_id).cancel_requested = True

    def set_target(self, run_id: str, target: str) -> None:
        self._entry(run_id).target = target

    def delete(self, run_id: str) -> None:
        with self._lock:
            if self._entry(run_id).owned:
                raise base.taken(run_id)
            for child in self.runs(Query(parent=run_id, limit=1)):
                raise base.has_child(run_id, child.id)
            del self._entries[run_id]

    def close(self) -> None:
        """There is nothing to let go of: the runs last as long as the store."""
