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
from agentgraph.support.text import encodable

KEEP_PROGRESS = "agentgraph.progress"
"""The tag of a run whose progress goes into its journal."""
ASIDE = "aside"
"""The `data` of a text that a model wrote for one of an agent's nodes, and not as its reply."""
_BATCH_SECONDS = 0.1


class Keeper:
    """Has what is emitted stored at once, but no more often than ten times a second."""

    def __init__(self, store: Callable[[], Awaitable[None]]) -> None:
        self.pending: deque[Emitted] = deque()
        self._store = store
        self._loop: asyncio.AbstractEventLoop | None = asyncio.get_running_loop()
        self._task: asyncio.Task[None] | None = None
        self._last = 0.0

    def put(self, scope: int, data: Any, place: str | None, secrets: list[str]) -> None:
        """Keep JSON data, or a model's text. An agent's other updates are not for callers."""
        if type(data).__module__.startswith("agentgraph.agent."):
            if data.kind not in ("text", "answer", ASIDE):
                return
            self.pending.append(
                Emitted(
                    scope=scope,
                    data=ASIDE if data.kind == ASIDE else None,
                    key=data.key,
                    text=encodable(data.text),
                    more=data.more,
                    place=place,
                )
            )
        else:
            try:
                self.pending.append(
                    Emitted(
                        scope=scope,
                        data=masked(to_jsonable_python(data, inf_nan_mode="null"), secrets),
                        place=place,
                    )
                )
            except ValueError:  # a live object, which only a listener in this process can use
                return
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

    def _start(self) -> None:
        if self._task is None and self._loop and self.pending:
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
