"""Where a run's sync code executes, and where its events go."""

import asyncio
import contextvars
import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, TypeVar

from agentgraph.journal.events import Event

T = TypeVar("T")
Listener = Callable[[Event], object]
_STEPS_PER_TURN = 16


class Host:
    """The host of a run on the caller's event loop, which other work shares and must not block."""

    def __init__(self, *listeners: Listener | None) -> None:
        self.listeners = [listener for listener in listeners if listener]
        self._steps = 0

    async def call(self, fn: Callable[[], T]) -> T:
        """Run a user's sync function."""
        return await in_thread(fn)

    async def wait_for_store(self, fn: Callable[[], T]) -> T:
        """Make a blocking call to a store. Once begun it is seen through, even if cancelled."""
        done = asyncio.get_running_loop().run_in_executor(None, fn)
        try:
            return await asyncio.shield(done)
        except asyncio.CancelledError:
            await asyncio.wait([done])
            raise

    async def between_steps(self) -> None:
        """Let other tasks run, and a cancellation arrive, even if no node ever waits."""
        self._steps += 1
        if not self._steps % _STEPS_PER_TURN:
            await asyncio.sleep(0)

    def publish(self, event: Event) -> None:
        """Tell the listeners."""
        for listener in self.listeners:
            listener(event)


async def in_thread(fn: Callable[[], T]) -> T:
    """Run `fn` in a thread of its own.

    A pool would let a few slow calls starve every other run, and one that timed out would keep
    the process from exiting.
    """
    # Boxed, because a future cannot carry every exception (StopIteration, KeyboardInterrupt).
    outcome: Future[tuple[T, BaseException | None]] = Future()
    context = contextvars.copy_context()

    def work() -> None:
        if outcome.set_running_or_notify_cancel():
            outcome.set_result(boxed(lambda: context.run(fn), BaseException))

    threading.Thread(target=work, daemon=True, name="agentgraph").start()
    return unbox(await asyncio.wrap_future(outcome))


def boxed(fn: Callable[[], T], *catch: type[BaseException]) -> tuple[Any, BaseException | None]:
    """What `fn` returns, or what it raises."""
    try:
        return fn(), None
    except catch as error:
        return None, error


def unbox(outcome: tuple[T, BaseException | None]) -> T:
    """Return or raise what `boxed` gave."""
    value, error = outcome
    if error is not None:
        raise error
    return value
