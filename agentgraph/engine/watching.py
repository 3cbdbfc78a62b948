"""Stopping a long call, such as a model's, when its run is cancelled from outside."""

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import Any

from agentgraph.engine.session import Session
from agentgraph.errors import StoreError

_LOOK_SECONDS = 0.25


class CutOffError(Exception):
    """A call was stopped. `so_far` is what it had produced."""

    def __init__(self, so_far: str) -> None:
        super().__init__("the run was cancelled")
        self.so_far = so_far


async def until_cancelled(
    session: Session, fn: Callable[[], Awaitable[Any]], so_far: Callable[[], str]
) -> Any:
    """The result of `fn`, or `CutOffError`. A short call costs only a timer."""
    watchers: list[asyncio.Task[None]] = []

    async def watch() -> None:
        with suppress(StoreError):  # the call's result will meet it too
            while not await session.is_cancelled():
                await asyncio.sleep(_LOOK_SECONDS)
            cut.reschedule(0)

    loop = asyncio.get_running_loop()
    timer = loop.call_later(_LOOK_SECONDS, lambda: watchers.append(loop.create_task(watch())))
    try:
        async with asyncio.timeout(None) as cut:
            return await fn()
    except TimeoutError:
        if cut.expired():
            raise CutOffError(so_far()) from None
        raise
    finally:
        timer.cancel()
        for watcher in watchers:
            watcher.cancel()
