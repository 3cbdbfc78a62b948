"""Journals in this process's memory."""

import threading
import time
from collections.abc import Iterable, Reversible, Sequence
from dataclasses import dataclass, field
from itertools import islice
from math import inf
from typing import Any

from agentgraph.stores import base
from agentgraph.stores.base import AT_REST, NO_LABELS, Labels, Position, Query, RunInfo


@dataclass(slots=True)
class _Entry:
    graph: str
    parent: str | None
    lines: list[bytes]
    position: Position
    created: float
    updated: float
    labels: Labels
    token: int = 1
    owned: bool = True
    cancel_requested: bool = False
    target: str | None = None
    scheduled: bool = False
    mail: list[bytes] = field(default_factory=list)

    def wake(self) -> None:
        if self.position.status in AT_REST:
            self.position = self.position._replace(
                wakes_at=min(self.position.wakes_at or inf, time.time())
            )

    def matches(self, query: Query) -> bool:
        labels, wakes_at = self.labels, self.position.wakes_at
        return (
            (not query.statuses or self.position.status in query.statuses)
            and query.graph in (None, self.graph)
            and query.parent in (None, self.parent)
            and query.key in (None, labels.key)
            and query.thread in (None, labels.thread)
            and query.tags.items() <= labels.tags.items()
            and not (query.is_free and self.owned)
            and (not query.graphs or self.graph in query.graphs)
            and (query.search in labels.words or query.search in self.position.outcome)
            and (query.due_by is None or (wakes_at is not None and wakes_at <= query.due_by))
            and (query.updated_before is None or self.updated < query.updated_before)
        )

    def info(self, run_id: str) -> RunInfo:
        position, labels = self.position, self.labels
        facts: list[Any] = [run_id, self.graph, *position[:4], self.created, self.updated]
        facts += (self.parent, self.target, self.owned, self.scheduled, *position[4:6])
        facts += (labels.key, labels.thread, labels.turn, dict(labels.tags))
        facts += (labels.subject, labels.forked_from, position.problem)
        return RunInfo(*facts)


class MemoryBackend:
    """See `Backend`."""

    name = "memory"
    durable = False

    def __init__(self) -> None:
        self._entries: dict[str, _Entry] = {}
        self._turns: set[tuple[str | None, int | None]] = set()
        self._threads: dict[str | None, dict[str, None]] = {}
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
        labels: Labels = NO_LABELS,
    ) -> int:
        with self._lock:
            if run_id in self._entries or (labels.thread, labels.turn) in self._turns:
                raise base.exists(run_id, self.name)
            if parent is not None:
                self._entry(parent)
            now = time.time()
            entry = self._entries[run_id] = _Entry(
                graph, parent, list(lines), position, now, now, labels
            )
            entry.mail += [b""] * position.mail
            if labels.thread is not None:
                self._turns.add((labels.thread, labels.turn))
                self._threads.setdefault(labels.thread, {})[run_id] = None
            return entry.token

    def backdate(self, run_id: str, created: float, updated: float) -> None:
        """Give a run that was written late its true times."""
        entry = self._entry(run_id)
        entry.created, entry.updated = created, updated

    def claim(self, run_id: str) -> int:
        with self._lock:
            entry = self._entry(run_id)
            if entry.owned:
                raise base.taken(run_id)
            entry.token += 1
            entry.owned, entry.cancel_requested, entry.scheduled = True, False, False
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
            entry.scheduled &= entry.owned
            if len(entry.mail) > position.mail:
                entry.wake()
            return entry.cancel_requested

    def release(self, run_id: str, token: int) -> None:
        with self._lock:
            if (entry := self._entries.get(run_id)) and entry.token == token:
                entry.owned = False

    def read(self, run_id: str, start: int = 0, stop: int | None = None) -> list[bytes]:
        return self._entry(run_id).lines[start:stop]

    def post(self, run_id: str, line: bytes) -> None:
        with self._lock:
            if (entry := self._entry(run_id)).position.status == "done":
                raise base.finished(run_id)
            entry.mail.append(line)
            entry.wake()

    def mail(self, run_id: str, after: int) -> list[bytes]:
        return self._entry(run_id).mail[after:]

    def runs(self, query: Query) -> list[RunInfo]:
        with self._lock:
            entries = self._entries
            among: Reversible[str] = entries
            if query.prefix in entries and query.limit == 1:
                among = [query.prefix]
            elif query.thread is not None:
                among = self._threads.get(query.thread, {})
            ids = among if query.is_free else reversed(among)
            found: Iterable[RunInfo] = (
                entries[run_id].info(run_id)
                for run_id in ids
                if run_id.startswith(query.prefix) and entries[run_id].matches(query)
            )
            if query.is_last_turn:
                found = (i for i in found if i.turn and (i.thread, i.turn + 1) not in self._turns)
            if query.due_by is not None:
                found = sorted(found, key=lambda info: info.wakes_at or 0)
            return list(islice(islice(found, query.offset, None), query.limit))

    def graphs(self) -> list[str]:
        with self._lock:
            return list({entry.graph for entry in self._entries.values()})

    def request_cancel(self, run_id: str) -> None:
        self._entry(run_id).cancel_requested = True

    def is_asked_to_cancel(self, run_id: str) -> bool:
        return self._entry(run_id).cancel_requested

    def set_target(self, run_id: str, target: str) -> None:
        self._entry(run_id).target = target

    def set_scheduled(self, run_id: str) -> None:
        self._entry(run_id).scheduled = True

    def delete(self, run_id: str) -> None:
        with self._lock:
            if self._entry(run_id).owned:
                raise base.taken(run_id)
            for child in self.runs(Query(parent=run_id, limit=1)):
                raise base.has_child(run_id, child.id)
            labels = self._entries.pop(run_id).labels
            self._turns.discard((labels.thread, labels.turn))
            self._threads.get(labels.thread, {}).pop(run_id, None)

    def close(self) -> None:
        """There is nothing to let go of: the runs last as long as the store."""
