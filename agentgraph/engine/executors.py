"""Where the sync code of a run executes, and where its events go: one executor for each kind of caller."""

import asyncio
import atexit
import contextvars
import logging
import os
import sys
import threading
import traceback
import weakref
from collections import deque
from collections.abc import Callable, Coroutine, Generator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from types import coroutine
from typing import Any, TypeVar

from agentgraph.engine.signals import Signal
from agentgraph.journal.events import Event, Listener
from agentgraph.support import greenlets
from agentgraph.support.functions import checked_listeners
from agentgraph.support.secrets import redact
from agentgraph.support.threads import (
    Outcome,
    boxed,
    in_thread,
    shielded_in_thread,
    start_in_thread,
    unbox,
)

T = TypeVar("T")


class Executor:
    """The executor of a run on the caller's event loop, which other work shares and must not block."""

    is_inline = False  # whether `call` just calls
    steps_per_turn = 16

    def __init__(self, *listeners: Listener | None) -> None:
        self.listeners = checked_listeners(*listeners)
        self.steps_left = self.steps_per_turn  # until `between_steps`
        self.caller_thread = threading.get_ident()

    async def call(self, fn: Callable[[], T]) -> T:
        """Run a user's sync function."""
        return await in_thread(fn)

    async def wait_for_store(self, fn: Callable[[], T]) -> T:
        """Make a blocking call to a store. Once begun it ends, even if its task is cancelled."""
        return await shielded_in_thread(fn)

    async def between_steps(self) -> None:
        """Let other tasks run, and a cancellation arrive, even if no node ever waits."""
        self.steps_left = self.steps_per_turn
        await asyncio.sleep(0)

    def publish(self, event: Event) -> None:
        """Call each listener. One that raises is logged, since it is no part of the run."""
        for listener in self.listeners:
            try:
                listener(event)
            except Exception as error:
                report = redact("".join(traceback.format_exception(error)))
                logging.getLogger("agentgraph").error("An on_event function raised:\n%s", report)


if sys.platform == "win32":
    _BaseLoop = asyncio.ProactorEventLoop
else:
    _BaseLoop = asyncio.SelectorEventLoop


class Loop(_BaseLoop):
    """A loop that knows whether a timer is pending, since a timeout cannot fire while it is stopped."""

    def __init__(self) -> None:
        super().__init__()
        self._timers: weakref.WeakValueDictionary[int, asyncio.TimerHandle] = (
            weakref.WeakValueDictionary()
        )

    def call_at(self, when: float, *args: Any, **kwargs: Any) -> asyncio.TimerHandle:  # type: ignore[override]
        timer = super().call_at(when, *args, **kwargs)
        self._timers[id(timer)] = timer
        return timer

    def run_forever(self) -> None:
        if not greenlets.is_patched():
            return super().run_forever()
        with greenlets.apart():
            return super().run_forever()

    def has_timers(self) -> bool:
        if not self._timers:
            return False
        now = self.time()
        return any(not t.cancelled() and t.when() > now for t in self._timers.values())


# Loops are reused, so that a model's connections outlive one run. A forked child starts afresh.
_idle_loops: dict[int, list[Loop]] = {}


@atexit.register
def _close_idle_loops() -> None:
    for loop in _idle_loops.pop(os.getpid(), []):
        loop.run_until_complete(loop.shutdown_asyncgens())
        loop.close()


class InlineExecutor(Executor):
    """The executor of a run that never waits, and so needs no event loop at all."""

    is_inline = True
    steps_per_turn = -1  # never

    async def call(self, fn: Callable[[], T]) -> T:
        return fn()

    async def wait_for_store(self, fn: Callable[[], T]) -> T:
        return fn()

    def run(self, job: Coroutine[Any, Any, T]) -> T:
        """The result of `job`."""
        try:
            job.send(None)
        except StopIteration as finished:
            return finished.value  # type: ignore[no-any-return]
        job.close()
        raise AssertionError("a run without an event loop had to wait")


class DrivenExecutor(Executor):
    """The executor of a run for a sync caller. With `streaming`, `drive` yields its events.

    The run gets a private event loop. Whenever it has sync code to run and nothing else to do, the
    loop stops and the caller's own thread runs that code. So there is no thread hop, Ctrl-C arrives
    at once, and the code may use thread-bound objects or start an event loop of its own.
    """

    def __init__(self, *listeners: Listener | None, streaming: bool = False) -> None:
        if streaming:
            self.steps_per_turn = 1
        super().__init__(*listeners, self._hand_over if streaming else None)
        self._streaming = streaming
        self._winding_down = False
        self._outbox: deque[Event | Callable[[], None]] = deque()
        self._loop: Loop
        self._task: asyncio.Task[Any]

    async def call(self, fn: Callable[[], T]) -> T:
        if self._is_alone() and not self._loop.has_timers():
            return await self.call_outside(fn)
        return await in_thread(fn)

    def idle_loops(self) -> list[Loop]:
        """Where it takes its loop from, and puts it back."""
        return _idle_loops.setdefault(os.getpid(), [])

    def _is_alone(self) -> bool:
        return asyncio.current_task() is self._task and not self._winding_down

    async def wait_for_store(self, fn: Callable[[], T]) -> T:
        return fn()

    async def between_steps(self) -> None:
        if self._streaming and self._is_alone():
            self.steps_left = 1
            await self.call_outside(lambda: None)  # until the reader has caught up
        else:
            await super().between_steps()

    async def call_outside(self, fn: Callable[[], T]) -> T:
        """Stop the loop, and have the caller's thread run `fn`."""
        outcome: asyncio.Future[tuple[T, BaseException | None]] = self._loop.create_future()
        context = contextvars.copy_context()

        def serve() -> None:
            if not outcome.done():
                outcome.set_result(boxed(lambda: context.run(fn), Exception, Signal))

        self._outbox.append(serve)
        self._loop.stop()
        return unbox(await outcome)

    def _hand_over(self, event: Event) -> None:
        self._outbox.append(event)
        self._loop.call_soon_threadsafe(self._stop_loop)

    def _stop_loop(self, _: object = None) -> None:
        self._loop.stop()

    def run(self, job: Coroutine[Any, Any, T]) -> T:
        """The result of `job`."""
        deque(self.drive(job), maxlen=0)
        return self._task.result()  # type: ignore[no-any-return]

    def drive(self, job: Coroutine[Any, Any, Any]) -> Generator[Event, None, None]:
        """Run `job` to its end. If the caller is interrupted or walks away, cancel it."""
        idle = self.idle_loops()
        try:
            loop = self._loop = idle.pop()
        except IndexError:
            loop = self._loop = Loop()
        task = self._task = loop.create_task(job)
        task.add_done_callback(self._stop_loop)
        # A notebook's thread already runs a loop, so ours turns in another.
        helper = ThreadPoolExecutor(1, "agentgraph") if has_running_loop() else None
        turning = None

        def turn() -> None:
            nonlocal turning
            if helper is None:
                loop.run_forever()
            else:
                (turning := helper.submit(loop.run_forever)).result()

        try:
            while not task.done():
                turn()
                while self._outbox:
                    item = self._outbox.popleft()
                    if callable(item):
                        item()
                    else:
                        yield item
        except BaseException:
            self._winding_down = True
            loop.call_soon_threadsafe(task.cancel)
            if turning:
                turning.exception()
            while not task.done():
                turn()
            if not task.cancelled():
                task.exception()  # the caller's own exception takes its place
            raise
        finally:
            if helper:
                helper.shutdown(wait=False)
            if task.done():
                idle.append(loop)
        task.result()


def has_running_loop() -> bool:
    """Whether this thread is inside an event loop."""
    try:
        asyncio.get_running_loop()
    except RuntimeError:
        return False
    return True


class DetachedExecutor(InlineExecutor):
    """The executor of a graph that never waits, for an async caller: all its steps share one thread.

    The job is suspended while a node runs, so a cancellation need not wait for that node.
    """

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
            await shielded_in_thread(partial(self._cancel, job, cancellation))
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
