"""An event loop on which no time passes, and which says when it has nothing left to do."""

import asyncio
import selectors
import time
from collections.abc import Callable
from typing import Any, TypeVar

from agentgraph.engine.executors import DrivenExecutor, Loop

T = TypeVar("T")
_STUCK_SECONDS = 2


class StuckError(Exception):
    """Nothing is ready, and nothing will be."""


class _Selector(selectors.DefaultSelector):
    """Where the loop waits when nothing is ready. It moves `clock` on in the place of waiting."""

    def __init__(self) -> None:
        super().__init__()
        self.clock = 0.0
        self.on_idle: Callable[[bool], bool] = lambda has_timer: False
        self.is_calling: Callable[[], bool] = lambda: False

    def select(self, timeout: float | None = None) -> list[Any]:
        # An effect has a socket beside the loop's own.
        if self.is_calling() and len(self.get_map()) > 1:
            began, ready = time.monotonic(), super().select(timeout)
            self.clock += time.monotonic() - began
            return ready
        if timeout == 0 or self.on_idle(timeout is not None):
            return []
        if timeout is None:
            if ready := super().select(_STUCK_SECONDS):  # a thread of the user's may yet wake it
                return ready
            raise StuckError("its tasks all wait for each other")
        self.clock += timeout
        return super().select(0)


class _TimelessLoop(asyncio.SelectorEventLoop):
    def __init__(self, selector: _Selector) -> None:
        super().__init__(selector)
        self._skipping = selector

    def time(self) -> float:
        return self._skipping.clock

    def run_in_executor(self, executor: Any, fn: Callable[..., T], *args: Any) -> asyncio.Future[T]:  # type: ignore[override]
        # At once, since a thread would end at a moment that differs from one trial to the next.
        done: asyncio.Future[T] = self.create_future()
        try:
            done.set_result(fn(*args))
        except Exception as error:
            done.set_exception(error)
        return done


class TimelessExecutor(DrivenExecutor):
    """Runs sync code on the caller's thread. `on_idle` may make something ready, and says if it did."""

    # Trials share it, so a count of steps would make the order of branches depend on earlier ones.
    steps_per_turn = -1

    def __init__(self) -> None:
        super().__init__()
        self._selector = _Selector()
        self._loops: list[Any] = [_TimelessLoop(self._selector)]

    def begin_trial(self, on_idle: Callable[[bool], bool], is_calling: Callable[[], bool]) -> None:
        """Call `on_idle`, with whether a timer is pending, whenever nothing is ready.

        While an effect `is_calling` and has a socket open, time passes for real instead.
        """
        selector = self._selector
        selector.on_idle, selector.is_calling, selector.clock = on_idle, is_calling, 0.0

    def idle_loops(self) -> list[Loop]:
        return self._loops

    async def call(self, fn: Callable[[], T]) -> T:
        return await self.call_outside(fn)

    def close(self) -> None:
        """Let go of the loop."""
        for loop in self._loops:
            loop.close()
