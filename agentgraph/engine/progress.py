"""Keeping what the nodes of a served run emit, so that any process can stream it."""

import asyncio
import time
from collections import deque
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import Any

from pydantic_core import to_jsonable_python

from agentgraph.engine.signals import Halt
from agentgraph.journal.events import Emitted
from agentgraph.support.secrets import masked, redact

KEEP_PROGRESS = "agentgraph.progress"
"""The tag of a run whose progress goes into its journal."""
_BATCH_SECONDS = 0.1


class ManagedProgress:
    """Base of emitted data that says for itself what the journal keeps of it."""

    __slots__ = ()

    def as_stored(self) -> Emitted | None:
        """The event to store, whose scope and place are then filled in, or None to store nothing."""
        raise NotImplementedError


class ProgressWriter:
    """Has what is emitted stored at once, but no more often than ten times a second."""

    def __init__(self, store: Callable[[], Awaitable[None]]) -> None:
        self.pending: deque[Emitted] = deque()
        self._store = store
        self._loop: asyncio.AbstractEventLoop | None = asyncio.get_running_loop()
        self._task: asyncio.Task[None] | None = None
        self._timer: asyncio.TimerHandle | None = None
        self._last = 0.0

    def put(self, scope: int, data: Any, place: str | None, secrets: list[str]) -> None:
        """Keep what a node has emitted, if it is JSON data or `ManagedProgress`."""
        event = data.as_stored() if isinstance(data, ManagedProgress) else _as_json(data, secrets)
        if event is None:
            return
        event.scope, event.place = scope, place
        self.pending.append(event)
        if self._loop and self._task is None:
            self._loop.call_soon_threadsafe(self._start)

    def take(self, secrets: list[str]) -> list[Emitted]:
        """All that is pending, with the pieces of one text joined."""
        events: list[Emitted] = []
        while self.pending:
            event = self.pending.popleft()
            if (
                event.more
                and events
                and events[-1].more
                and (events[-1].scope, events[-1].key) == (event.scope, event.key)
            ):
                events[-1].text += event.text
            else:
                events.append(event)
        for event in events:
            event.text = redact(event.text, secrets)
        return events

    def store_later(self) -> None:
        """Have the run stored after the next tenth of a second, even if nothing is emitted."""
        if self._loop and self._timer is None:
            self._timer = self._loop.call_later(_BATCH_SECONDS, self._time_is_up)

    def _time_is_up(self) -> None:
        self._timer = None
        if self._task:  # whose commit may have begun too early
            self.store_later()
        else:
            self._start(even_if_idle=True)

    def _start(self, even_if_idle: bool = False) -> None:
        if self._task is None and self._loop and (self.pending or even_if_idle):
            self._task = self._loop.create_task(self._store_soon())

    async def _store_soon(self) -> None:
        await asyncio.sleep(self._last + _BATCH_SECONDS - time.monotonic())
        self._last = time.monotonic()
        with suppress(Halt):  # the run's own next write will meet it
            await self._store()
        self._task = None
        self._start()

    def close(self) -> None:
        """Store nothing more."""
        self._loop = None
        self.pending.clear()
        if self._task:
            self._task.cancel()
        if self._timer:
            self._timer.cancel()


def _as_json(data: Any, secrets: list[str]) -> Emitted | None:
    try:
        return Emitted(data=masked(to_jsonable_python(data, inf_nan_mode="null"), secrets))
    except ValueError:  # a live object, which only a listener in this process can use
        return None
