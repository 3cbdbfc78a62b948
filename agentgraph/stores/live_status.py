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
_SHORTEST_PAUSE = 0.02


def runs_standing(backend: Backend, wanted: Collection[str], query: Query) -> list[RunInfo]:
    """List the runs that match `query`, and whose `standing` is among those `wanted`, if any are.

    With "doubt" among them, only runs with a call that may have taken place unseen are listed.
    """
    query, wanted = replace(query, is_risky="doubt" in wanted), {*wanted} - {"doubt"}
    stored: list[Any] = ["running" if name in ("crashed", "queued") else name for name in wanted]
    if "running" not in stored and not query.is_risky:
        return backend.runs(replace(query, statuses=stored))
    found = backend.runs(replace(query, statuses=stored, limit=None, offset=0))
    if query.is_risky:  # a call in flight is no doubt while somebody is making it
        found = [info for info in found if info.in_doubt or info.standing != "running"]
    matching = (info for info in found if not wanted or info.standing in wanted)
    return list(islice(islice(matching, query.offset, None), query.limit))


class Polling:
    """Paces a loop that looks at a store: the pauses grow, up to `longest`, while nothing happens."""

    def __init__(self, timeout: float | None = None, longest: float = 0.5) -> None:
        self._deadline = inf if timeout is None else time.monotonic() + timeout
        self._longest = longest
        self._pause = _SHORTEST_PAUSE

    @property
    def has_timed_out(self) -> bool:
        """Whether `timeout` seconds have passed."""
        return time.monotonic() >= self._deadline

    def pause(self) -> float:
        """How many seconds to sleep before the next look."""
        seconds, self._pause = self._pause, min(1.5 * self._pause, self._longest)
        return max(min(seconds, self._deadline - time.monotonic()), 0.001)

    def reset(self) -> None:
        """Go back to short pauses, since something has happened."""
        self._pause = _SHORTEST_PAUSE


def follow_events(
    backend: Backend, look: Callable[[], RunInfo], start: int, has_workers: bool
) -> Iterator[tuple[list[Stored], float]]:
    """Yield a run's new events from `start` on, with the seconds to sleep next, until it stops.

    If it `has_workers`, a run that has crashed or is due has not stopped, since they will go on.
    """
    polling = Polling()
    while True:
        info = look()  # first: if the run had stopped by then, these lines include its stop
        events = read_events(backend, info.id, start)
        start += len(events)
        if not (info.is_due if has_workers else info.standing in ("running", "queued")):
            yield events, 0
            return
        if events:
            polling.reset()
        yield events, polling.pause()


def watch(look: Callable[[], RunInfo], timeout: float | None) -> Iterator[float]:
    """Yield seconds to sleep, or 0 when a run is to be woken, until it ends or needs a person."""
    polling, has_woken = Polling(timeout, longest=0.25), False
    while (info := look()).is_due or info.status == "waiting":
        is_due = info.is_due
        can_wake = is_due and not info.owned
        if polling.has_timed_out and (has_woken or not can_wake):
            raise TimeoutError(
                f"Run {info.id} is still {info.status} after {timeout} s. Wait again."
            )
        if can_wake:
            has_woken = True
            polling.reset()
            yield 0
        else:
            due_in = inf if is_due else (info.wakes_at or inf) - time.time()
            yield min(polling.pause(), max(due_in, 0.001))
