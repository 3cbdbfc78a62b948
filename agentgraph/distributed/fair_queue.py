"""Which of a graph's due runs a worker takes next: round robin over callers, then their threads."""

import time
from collections import OrderedDict, defaultdict
from collections.abc import Callable, Sequence
from functools import partial
from itertools import chain, zip_longest
from threading import Lock

from agentgraph.stores.base import CALLER, Backend, Heads, Query, RunInfo, lane_of

Name = tuple[str, float]
"""A run's id and time of creation, since a new run may get the key of a deleted one."""

_PAGE, _LANES = 64, 8
_MOST_REMEMBERED = 10_000


class FairQueue:
    """Reads a page of the oldest runs, and a few from further back, and picks who has waited longest.

    Two cursors go round the callers and the threads that have queued runs, by an index. So a look
    costs the same however long the backlog is.
    """

    def __init__(self, backend: Backend, graph: str) -> None:
        self.has_more = False  # whether the last look left slots free, and did not see every run
        self._backend = backend
        self._query = partial(Query, graph=graph)
        self._cursors = {False: "", True: ""}  # by `Heads.per_caller`
        self._last_served: OrderedDict[tuple[str, str], float] = OrderedDict()
        self._lock = Lock()

    def take(self, slots: int, busy: Sequence[RunInfo], put_off: set[Name]) -> list[RunInfo]:
        """Up to `slots` runs to take up, beside those that are `busy` in this worker."""
        runs, limit = self._backend.runs, min(slots, _PAGE) + len(put_off)
        ready = partial(self._ready, put_off | {(i.id, i.created) for i in busy}, busy)
        # A run that is under way stays due until its first commit.
        woken = runs(self._query(due_by=time.time(), limit=limit + len(busy)))
        oldest = runs(self._query(is_free=True, limit=limit + _LANES))
        found = ready(woken + oldest)
        if has_backlog := len(oldest) == limit + _LANES:
            found += self._next_heads(ready, per_caller=True)
            found += self._next_heads(ready, per_caller=False)
        taken = self._round_robin(found)[:slots]
        self.has_more = (has_backlog or len(woken) >= limit) and len(taken) < slots
        for info in taken:
            self.send_to_back(info)
        return taken

    def send_to_back(self, info: RunInfo) -> None:
        """Send a run's caller and thread to the back of the queue."""
        with self._lock:
            for party in _parties(info):
                self._last_served[party] = time.time()
                self._last_served.move_to_end(party)
            while len(self._last_served) > _MOST_REMEMBERED:
                self._last_served.popitem(last=False)

    def _ready(
        self, skipped: set[Name], busy: Sequence[RunInfo], runs: list[RunInfo]
    ) -> list[RunInfo]:
        """Those of `runs` that could go on now. A turn cannot while an earlier one is running."""
        threads = {info.thread for info in busy} - {None}
        runs = [
            info
            for info in runs
            if not (info.owned or (info.id, info.created) in skipped or info.thread in threads)
        ]
        unsure = {info.id for info in runs if info.status == "running" and (info.turn or 0) > 1}
        if unsure:
            unsure -= {info.id for info in self._backend.runs(Query(ids=unsure, is_next=True))}
        return [info for info in runs if info.id not in unsure]

    def _next_heads(
        self, ready: Callable[[list[RunInfo]], list[RunInfo]], per_caller: bool
    ) -> list[RunInfo]:
        """Move a cursor on until it meets runs that are ready, or has been all the way round."""
        ends_left = 2 if self._cursors[per_caller] else 1
        found: list[RunInfo] = []
        while ends_left and not found:
            heads = Heads(self._cursors[per_caller], per_caller)
            page = self._backend.runs(self._query(is_free=True, heads=heads, limit=_LANES))
            if len(page) < _LANES:
                self._cursors[per_caller], ends_left = "", ends_left - 1
            else:
                last = max(page, key=lane_of)
                past_caller = last.tags.get(CALLER, "") + "\2"
                self._cursors[per_caller] = past_caller if per_caller else lane_of(last)
            found = ready(page)
        return found

    def _round_robin(self, runs: list[RunInfo]) -> list[RunInfo]:
        """One run of each caller, then another of each, and so on, with at most one of a thread."""

        def waits_since(info: RunInfo, level: int) -> tuple[float, float]:
            came = info.created if info.status == "running" else 0  # timers and events go first
            return max(came, self._last_served.get(_parties(info)[level], 0)), came

        lines, seen = defaultdict(list), set()
        for info in sorted(runs, key=partial(waits_since, level=1)):
            caller, thread = _parties(info)
            if thread not in seen:
                seen.add(thread)
                lines[caller].append(info)
        ordered = sorted(lines.values(), key=lambda line: waits_since(line[0], 0))
        return list(filter(None, chain.from_iterable(zip_longest(*ordered))))


def _parties(info: RunInfo) -> tuple[tuple[str, str], tuple[str, str]]:
    """The two lines that a run waits in: its caller's among all, and its thread's within that.

    A thread with no caller counts as a caller, and all runs with neither count as one.
    """
    thread = ("thread", info.thread) if info.thread else ("run", info.id)
    caller = info.tags.get(CALLER, "")
    return thread if info.thread and not caller else ("caller", caller), thread
