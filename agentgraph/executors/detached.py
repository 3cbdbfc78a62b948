"""Running a graph that never waits for an async caller, with one trip to a thread for all its steps."""

import asyncio
import contextvars
import threading
from collections.abc import Callable, Coroutine, Generator
from contextlib import suppress
from functools import partial
from types import coroutine
from typing import Any, TypeVar

from agentgraph.executors.sync import InlineExecutor
from agentgraph.executors.threads import Outcome, boxed, seen_through, start_in_thread, unbox

T = TypeVar("T")


class DetachedExecutor(InlineExecutor):
    """The job is suspended while a node runs, so a cancellation need not wait for that node."""

    is_inline = False

    def __init__(self) -> None:
        super().__init__()
        self._job_lock = threading.Lock()
        self._awaited: asyncio.Future[Outcome[Any]]

    async def call(self, fn: Callable[[], T]) -> T:
        return unbox(await _outside_the_job(fn))

    async def run_in_thread(self, job: Coroutine[Any, Any, T]) -> T:
        """The result of `job`."""
        with self._job_lock:
            self._awaited = start_in_thread(partial(self._drive, job))
        try:
            return unbox(await self._awaited)  # type: ignore[no-any-return]
        except asyncio.CancelledError as cancellation:
            await seen_through(partial(self._cancel, job, cancellation))
            raise

    def _drive(self, job: Coroutine[Any, Any, Any]) -> Any:
        outcome = None
        while True:
            with self._job_lock:
                if self._is_unwanted():
                    break
                try:
                    fn = job.send(outcome)
                except StopIteration as finished:
                    return finished.value
            if self._is_unwanted():  # since the store may have taken long
                break
            outcome = boxed(partial(contextvars.copy_context().run, fn), BaseException)
        if not self._awaited.cancelled():  # the loop has closed, so its task cannot do this
            self._cancel(job, asyncio.CancelledError())
        return None

    def _is_unwanted(self) -> bool:
        # The future knows of a cancellation at once, and its task only when the loop next turns.
        return self._awaited.cancelled() or self._awaited.get_loop().is_closed()

    def _cancel(self, job: Coroutine[Any, Any, Any], cancellation: BaseException) -> None:
        # A job that has just ended refuses with a RuntimeError.
        with self._job_lock, suppress(asyncio.CancelledError, RuntimeError):
            job.throw(cancellation)


@coroutine
def _outside_the_job(fn: Callable[[], T]) -> Generator[Any, Outcome[T], Outcome[T]]:
    return (yield fn)
