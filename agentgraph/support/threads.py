"""Threads for sync code that must not block an event loop.

A bounded pool would let a few slow calls starve every other run, and the standard one keeps the
process from exiting while a call that timed out hangs. This one grows only while calls wait.
"""

import asyncio
import contextvars
import os
import queue
import threading
import time
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from typing import Any, ParamSpec, TypeVar

P = ParamSpec("P")
T = TypeVar("T")
Outcome = tuple[T, BaseException | None]
"""Boxed, because a future cannot carry every exception (StopIteration, KeyboardInterrupt)."""

_IDLE_SECONDS = 30
_RESULTS_PER_TURN = 16  # of the loop, so that many runs that go on together do not stall it


class _Pool:
    def __init__(self) -> None:
        # Looked up only now, since gevent may have replaced it after this module was imported.
        self._calls: queue.SimpleQueue[tuple[Callable[[], Any], asyncio.Future[Outcome[Any]]]] = (
            queue.SimpleQueue()
        )
        self._lock = threading.Lock()
        self._idle = 0
        self._finished: dict[asyncio.AbstractEventLoop, deque[Any]] = {}

    def submit(self, fn: Callable[[], T], future: asyncio.Future[Outcome[T]]) -> None:
        self._calls.put((fn, future))
        self._grow()

    def _grow(self) -> None:
        """Start a thread if a call is waiting and no thread is idle."""
        with self._lock:
            if self._idle or self._calls.empty():
                return
            self._idle += 1
        try:
            threading.Thread(target=self._serve, daemon=True, name="agentgraph").start()
        except RuntimeError:  # no more threads, so the call waits for a busy one
            with self._lock:
                self._idle -= 1

    def _serve(self) -> None:
        # Hand the GIL back to the thread that started this one. If its calls only compute, it
        # keeps the GIL and the pool stays small; if they block, this thread is soon at work.
        time.sleep(0.00005)
        while self._serve_one():
            pass

    def _serve_one(self) -> bool:
        try:
            fn, future = self._calls.get(timeout=_IDLE_SECONDS)
        except queue.Empty:
            with self._lock:
                self._idle -= (leaving := self._calls.empty())
            return not leaving
        with self._lock:
            self._idle -= 1
        self._grow()
        outcome = (None, None) if future.cancelled() else boxed(fn, BaseException)
        loop = future.get_loop()
        with self._lock:
            self._idle += 1
            finished = self._finished.setdefault(loop, deque())
            finished.append((future, outcome))
            is_first = len(finished) == 1
        if is_first:  # one wake-up serves all that finish before the loop turns
            try:
                loop.call_soon_threadsafe(self._deliver, loop)
            except RuntimeError:  # the loop has closed
                self._deliver(loop)
        return True

    def _deliver(self, loop: asyncio.AbstractEventLoop) -> None:
        with self._lock:
            waiting = self._finished[loop]
            count = len(waiting) if loop.is_closed() else min(len(waiting), _RESULTS_PER_TURN)
            finished = [waiting.popleft() for _ in range(count)]
            if waiting:
                loop.call_soon(self._deliver, loop)
            else:
                del self._finished[loop]
        for future, outcome in finished:
            with suppress(asyncio.InvalidStateError, RuntimeError):
                future.set_result(outcome)


_pools: dict[int, _Pool] = {}  # by process, since a forked child has none of the threads


class _Unstoppable(asyncio.Future[T]):
    """A future that cannot be cancelled: a task that awaits it is cancelled once it is done."""

    def cancel(self, msg: Any = None) -> bool:
        return False


def start_in_thread(
    fn: Callable[[], T], kind: type[asyncio.Future[Any]] = asyncio.Future
) -> asyncio.Future[Outcome[T]]:
    """Begin `fn` in another thread, with the caller's context variables."""
    future, context = kind(), contextvars.copy_context()
    pool = _pools.get(os.getpid()) or _pools.setdefault(os.getpid(), _Pool())
    pool.submit(lambda: context.run(fn), future)
    return future


async def in_thread(fn: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> T:
    """Call `fn` with these arguments in another thread, and give its result."""
    return unbox(await start_in_thread(lambda: fn(*args, **kwargs)))


async def shielded_in_thread(fn: Callable[[], T]) -> T:
    """Like `in_thread`, but a cancellation waits until `fn` has ended."""
    return unbox(await start_in_thread(fn, _Unstoppable))


def boxed(fn: Callable[[], T], *catch: type[BaseException]) -> Outcome[Any]:
    """What `fn` returns, or what it raises."""
    try:
        return fn(), None
    except catch as error:
        return None, error


def unbox(outcome: Outcome[T]) -> T:
    """Return or raise what `boxed` gave."""
    value, error = outcome
    if error is None:
        return value
    context = error.__context__
    try:
        raise error
    finally:
        if context is not None:  # raising it in a handler would replace what led to it
            error.__context__ = context
