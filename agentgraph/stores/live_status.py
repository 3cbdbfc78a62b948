"""How runs stand right now: listing them by that, and following one as it goes."""

import time
from collections.abc import Callable, Collection, Iterator
from dataclasses import replace
from itertools import islice
from math import inf
from typing import Any, Literal

from agentgraph.journal.events import Status, Stored
from agentgraph.stores.base import Backend, Query, RunInfo
from agentgraph.stores.loading import read_events

Standing = Status | Literal["crashed", "queued"]


def runs_standing(backend: Backend, wanted: Collection[str], query: Query) -> list[RunInfo]:
    """The runs that match `query`, and whose `standing` is among those `wanted`, if any are."""
    stored: list[Any] = ["running" if name in ("crashed", "queued") else name for name in wanted]
    if "running" not in stored:
        return backend.runs(replace(query, statuses=stored))
    found = backend.runs(replace(query, statuses=stored, limit=None, offset=0))
    matching = (info for info in found if info.standing in wanted)
    return list(islice(islice(matching, query.offset, None), query.limit))


SHORTEST_PAUSE, _LONGEST_PAUSE = 0.02, 0.5


def batches(
    backend: Backend, look: Callable[[], RunInfo], start: int, outlasts_crash: bool
) -> Iterator[tuple[list[Stored], float]]:
    """The events from `start` until the run stops, each lot with how long to sleep after it."""
    pause = SHORTEST_PAUSE
    while True:
        info = look()  # first: if the run had stopped by then, these lines include its stop
        events = read_events(backend, info.id, start)
        start += len(events)
        is_due = outlasts_crash and (info.wakes_at or inf) <= time.time()
        if not is_due and info.standing not in (
            "running",
            "queued",
            "crashed" if outlasts_crash else "",
        ):
            yield events, 0
            return
        yield events, (pause := SHORTEST_PAUSE if events else longer(pause))


def longer(pause: float) -> float:
    """The next pause between looks at a store in which nothing has happened."""
    return min(1.5 * pause, _LONGEST_PAUSE)
