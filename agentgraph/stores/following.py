"""Reading a journal as it grows, from any process."""

import time
from collections.abc import Callable, Iterator
from functools import lru_cache
from math import inf

from agentgraph.journal.events import Stored, decode
from agentgraph.journal.reading import damage_in
from agentgraph.stores.base import Backend, RunInfo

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


def read_events(backend: Backend, id: str, start: int, stop: int | None = None) -> list[Stored]:
    """A slice of a run's events."""
    return decoded(backend, id, backend.read(id, start, stop))


def decoded(backend: Backend, id: str, lines: list[bytes]) -> list[Stored]:
    """The events in some lines of a run, which may point at texts in earlier ones."""

    @lru_cache(maxsize=32)
    def earlier(seq: int) -> Stored:
        return decode(backend.read(id, seq, seq + 1)[0], earlier)

    with damage_in(f"Run {id} in {backend.name}"):
        return [decode(line, earlier) for line in lines]


def longer(pause: float) -> float:
    """The next pause between looks at a store in which nothing has happened."""
    return min(1.5 * pause, _LONGEST_PAUSE)
