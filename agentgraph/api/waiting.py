"""Staying with a run until it is done or needs a person."""

import time
from collections.abc import Callable, Iterator
from math import inf

from agentgraph.stores.base import RunInfo

_SHORTEST_PAUSE, _LONGEST_PAUSE = 0.01, 0.25


def watch(look: Callable[[], RunInfo], timeout: float | None) -> Iterator[float]:
    """Seconds to sleep, or 0 when the run is to be woken. It ends when there is nothing to wait for."""
    deadline, pause = inf if timeout is None else time.monotonic() + timeout, _SHORTEST_PAUSE
    has_woken = False
    while True:
        info = look()
        due_in = 0 if info.status == "running" else (info.wakes_at or inf) - time.time()
        is_due = due_in <= 0 and not info.owned
        if not is_due and info.status not in ("running", "waiting") and due_in > 0:
            return
        if (left := deadline - time.monotonic()) <= 0 and (has_woken or not is_due):
            raise TimeoutError(
                f"Run {info.id} is still {info.status} after {timeout} s. Wait again."
            )
        has_woken |= is_due
        pause = _SHORTEST_PAUSE if is_due else min(1.5 * pause, _LONGEST_PAUSE)
        yield 0 if is_due else min(pause, left, due_in if due_in > 0 else inf)
