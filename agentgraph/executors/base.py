"""Where a run's sync code executes, and where its events go."""

import asyncio
from collections.abc import Callable
from typing import TypeVar

from agentgraph.executors.threads import in_thread, seen_through
from agentgraph.journal.events import Event, Listener
from agentgraph.support.functions import checked_listeners, tell

T = TypeVar("T")


class Signal(BaseException):
    """What the engine raises through a node's code to stop it. An executor hands it back."""


class Executor:
    """The executor of a run on the caller's event loop, which other work shares and must not block."""

    is_inline = False  # whether `call` just calls
    steps_per_turn = 16

    def __init__(self, *listeners: Listener | None) -> None:
        self.listeners = checked_listeners(*listeners)
        self.steps_left = self.steps_per_turn  # until `between_steps`

    async def call(self, fn: Callable[[], T]) -> T:
        """Run a user's sync function."""
        return await in_thread(fn)

    async def wait_for_store(self, fn: Callable[[], T]) -> T:
        """Make a blocking call to a store. Once begun it is seen through, even if cancelled."""
        return await seen_through(fn)

    async def between_steps(self) -> None:
        """Let other tasks run, and a cancellation arrive, even if no node ever waits."""
        self.steps_left = self.steps_per_turn
        await asyncio.sleep(0)

    def publish(self, event: Event) -> None:
        """Tell the listeners."""
        tell(self.listeners, event)
