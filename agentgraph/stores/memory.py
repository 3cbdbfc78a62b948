"""Journals in this process's memory."""

import operator
import threading
import time
from collections.abc import Callable, Collection, Iterable, Reversible, Sequence
from dataclasses import dataclass, field
from itertools import islice, takewhile
from math import inf
from typing import Any

from agentgraph.stores import base
from agentgraph.stores.base import (
    AT_REST,
    ENDED,
    NO_LABELS,
    Filter,
    Heads,
    Labels,
    News,
    Position,
    Query,
    RunInfo,
    Snapshot,
)
from agentgraph.stores.search import has_words


@dataclass(slots=True)
class _Entry:
    id: str
    graph: str
    parent: str | None
    lines: list[bytes]
    position: Position
    created: float
    updated: float
    labels: Labels
    scheduled: bool
    token: int = 1
    owned: bool = True
    crashes: int = 0  # an owner cannot die before this store does
    cancel_requested: bool = False
    target: str | None = None
    mail: list[tuple[bytes, int]] = field(default_factory=list)  # with the bytes up to each
    snapshot: Snapshot | None = None
    read_keys: dict[bytes, int] = field(default_factory=dict)  # with the `seq` of their snapshot

    @property
    def tags(self) -> dict[str, str]:
        return dict(self.labels.tags)

    def wake(self) -> None:
        if self.position.status in AT_REST:
            self.position = self.position._replace(
                wakes_at=min(self.position.wakes_at or inf, time.time())
            )

    def mail_bytes(self, lines: int) -> int:
        return self.mail[lines - 1][1] if lines else 0

    def matches(self, query: Query, filters: list[Filter]) -> bool:
        for column, comparison, value in filters:
            own = _COLUMNS[column](self)
            if own is None or not _COMPARISONS[comparison](own, value):
                return False
        at = self.position
        if query.is_risky and not (at.in_doubt or at.in_flight or at.failed_calls):
            return False
        return (
            query.tags.items() <= self.labels.tags.items()
            and not (query.is_free and (self.owned or self.position.status != "running"))
            and (
                not query.search
                or has_words(self.labels.words + self.position.outcome, query.search)
            )
        )

    def info(self) -> RunInfo:
        return RunInfo(*[column(self) for column in _COLUMNS.values()])


def _getter(column: str) -> Callable[[_Entry], Any]:
    part = "position" if column in Position._fields else "labels"
    return operator.attrgetter(column if hasattr(_Entry, column) else f"{part}.{column}")


_COLUMNS = {column: _getter(column) for column in base.COLUMNS}
_COMPARISONS: dict[str, Callable[[Any, Any], bool]] = {
    "=": operator.eq,
    "<": operator.lt,
    "<=": operator.le,
    ">=": operator.ge,
    "in": lambda own, values: own in values,
}


def _heads(runs: Iterable[RunInfo], heads: Heads) -> Iterable[RunInfo]:
    found: dict[str, RunInfo] = {}
    for run in sorted(runs, key=base.lane_of):
        if (lane := base.lane_of(run)) > heads.after:
            found.setdefault(run.tags.get(base.CALLER, "") if heads.per_caller else lane, run)
    return found.values()


def _unindex(index: dict[Any, dict[Any, Any]], name: object, member: object) -> None:
    """Take a member out of an index, and with the last one its name, which may be personal data."""
    if name in index:
        del index[name][member]
        if not index[name]:
            del index[name]


class MemoryBackend(base.Backend):
    """A `Backend` whose runs last as long as it does."""

    name = "memory"
    durable = False

    def __init__(self) -> None:
        self._entries: dict[str, _Entry] = {}
        self._threads: dict[str | None, dict[int | None, str]] = {}  # the id of each turn
        self._tagged: dict[tuple[str, str], dict[str, None]] = {}
        self._children: dict[str, dict[str, None]] = {}
        self._ticks: dict[str, float] = {}
        self._deleted_keys: set[int] = set()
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
        after_turn: bool = False,
    ) -> int:
        with self._lock:
            turns = self._threads.get(labels.thread, ())
            if run_id in self._entries or labels.turn in turns:
                raise base.exists(run_id, self.name)
            if after_turn and (labels.turn or 0) - 1 not in turns:
                raise base.thread_gone(labels.thread)
            if tick := base.tick_of(labels, position):
                if self._ticks.get(tick[0], inf) >= tick[1]:
                    raise base.exists(run_id, self.name)
                self._ticks[tick[0]] = tick[1]
            if parent is not None:
                self._children.setdefault(self._entry(parent).id, {})[run_id] = None
            now = time.time()
            entry = self._entries[run_id] = _Entry(
                run_id,
                graph,
                parent,
                list(lines),
                position,
                now,
                now,
                labels,
                bool(position.scheduled),
                owned=not position.scheduled,
            )
            entry.mail += [(b"", 0)] * position.mail
            if labels.thread is not None:
                self._threads.setdefault(labels.thread, {})[labels.turn] = run_id
            for tag in labels.tags.items():
                self._tagged.setdefault(tag, {})[run_id] = None
            return entry.token

    def last_tick(self, schedule: str, now: float) -> float:
        return self._ticks.setdefault(schedule, now)

    def claim(self, run_id: str, for_workers: bool = False) -> int:
        with self._lock:
            entry = self._entry(run_id)
            if entry.owned:
                raise base.taken(run_id)
            entry.token += 1
            entry.owned, entry.scheduled = True, entry.scheduled or for_workers
            return entry.token

    def append(
        self,
        run_id: str,
        token: int,
        seq: int,
        lines: Sequence[bytes],
        position: Position,
        sync: bool,
    ) -> News:
        with self._lock:
            entry = self._entry(run_id)
            repeated = len(entry.lines) - seq
            if not entry.owned or entry.token != token or repeated < 0:
                raise base.fenced(run_id)
            entry.lines += lines[repeated:] if repeated else lines
            entry.position, entry.updated = position, time.time()
            if position.scheduled is not None:
                entry.scheduled = position.scheduled
            if position.status != "running":
                entry.owned = False
                entry.cancel_requested &= position.status not in ENDED
                if entry.cancel_requested or len(entry.mail) > position.mail:
                    entry.wake()
            if entry.cancel_requested:
                return "cancel"
            return "mail" if len(entry.mail) > position.mail else None

    def release(self, run_id: str, token: int) -> None:
        with self._lock:
            if (entry := self._entries.get(run_id)) and entry.token == token:
                entry.owned = False

    def read(self, run_id: str, start: int = 0, stop: int | None = None) -> list[bytes]:
        return self._entry(run_id).lines[start:stop]

    def read_recent(self, run_id: str) -> tuple[Snapshot | None, list[bytes]]:
        snapshot = self._entry(run_id).snapshot
        return snapshot, self.read(run_id, snapshot.seq if snapshot else 0)

    def save_snapshot(
        self, run_id: str, token: int, snapshot: Snapshot, keys: Collection[bytes]
    ) -> None:
        with self._lock:
            if (entry := self._entry(run_id)).owned and entry.token == token:
                for key in keys:
                    entry.read_keys.setdefault(key, snapshot.seq)
                entry.snapshot = snapshot

    def find_keys(self, run_id: str, seq: int, keys: Collection[bytes]) -> set[bytes]:
        index = self._entry(run_id).read_keys
        return {key for key in keys if index.get(key, inf) <= seq}

    def post(self, run_id: str, line: bytes, after: int, room: int) -> None:
        with self._lock:
            if (entry := self._entry(run_id)).position.status == "done":
                raise base.finished(run_id)
            total = entry.mail_bytes(len(entry.mail)) + len(line)
            if total - entry.mail_bytes(after) > room:
                raise base.full(run_id)
            entry.mail.append((line, total))
            entry.wake()

    def mail(self, run_id: str, after: int) -> list[bytes]:
        return [line for line, _ in self._entry(run_id).mail[after:]]

    def runs(self, query: Query) -> list[RunInfo]:
        with self._lock:
            among, filters = self._candidates(query), query.filters
            entries = map(self._entries.__getitem__, among if query.is_free else reversed(among))
            found: Iterable[RunInfo] = (e.info() for e in entries if e.matches(query, filters))
            if query.is_last_turn:
                found = (info for info in found if info.turn and not self._has_next_turn(info))
            if query.is_next:
                found = filter(self._is_next, found)
            if query.is_leaf:
                found = filter(self._is_leaf, found)
            if query.heads:
                found = _heads(found, query.heads)
            if query.due_by is not None:
                found = sorted(found, key=lambda info: info.wakes_at or 0)
            return list(islice(islice(found, query.offset, None), query.limit))

    def _candidates(self, query: Query) -> Reversible[str]:
        """The ids of the runs that may match, oldest first, from an index if there is one."""
        if ids := query.ids if query.id is None else [query.id]:
            return [id for id in ids if id in self._entries]
        if parents := query.parents if query.parent is None else [query.parent]:
            return [id for parent in parents for id in self._children.get(parent, ())]
        if query.thread is not None:
            return self._turns_of(query.thread)
        if query.threads:
            return [id for thread in query.threads for id in self._turns_of(thread)]
        if query.tags:
            return min((self._tagged.get(tag, {}) for tag in query.tags.items()), key=len).keys()
        return self._entries

    def _turns_of(self, thread: str | None) -> Reversible[str]:
        return self._threads.get(thread, {}).values()

    def _has_next_turn(self, run: RunInfo) -> bool:
        return (run.turn or 0) + 1 in self._threads.get(run.thread, ())

    def _is_next(self, run: RunInfo) -> bool:
        earlier = takewhile(run.id.__ne__, self._turns_of(run.thread))
        return all(self._entries[id].position.status != "running" for id in earlier)

    def _is_leaf(self, run: RunInfo) -> bool:
        return not (run.id in self._children or self._has_next_turn(run))

    def count_free(self, graph: str) -> int:
        return len(self.runs(Query(graph=graph, is_free=True)))

    def graphs(self) -> list[str]:
        with self._lock:
            return list({entry.graph for entry in self._entries.values()})

    def request_cancel(self, run_id: str) -> None:
        with self._lock:
            if (entry := self._entry(run_id)).owned:
                entry.cancel_requested = True
                entry.wake()

    def is_asked_to_cancel(self, run_id: str) -> bool:
        return self._entry(run_id).cancel_requested

    def set_target(self, run_id: str, target: str) -> None:
        self._entry(run_id).target = target

    def delete(self, *run_ids: str, updated_before: float | None = None) -> None:
        with self._lock:
            entries = [self._entry(run_id) for run_id in run_ids]
            self._deleted_keys.update(base.check_deletion(self.runs, run_ids, updated_before))
            for entry in entries:
                del self._entries[entry.id]
                _unindex(self._children, entry.parent, entry.id)
                _unindex(self._threads, entry.labels.thread, entry.labels.turn)
                for tag in entry.labels.tags.items():
                    _unindex(self._tagged, tag, entry.id)

    def was_deleted(self, key: str) -> bool:
        return base.key_hash(key) in self._deleted_keys

    def close(self) -> None:
        """There is nothing to let go of: the runs last as long as the store."""
