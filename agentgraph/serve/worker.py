"""An app's own worker: its thread, its health, and the events of its runs."""

import asyncio
import threading
from collections.abc import AsyncGenerator
from contextvars import copy_context
from dataclasses import replace

from agentgraph import Failure, Store, StoreError
from agentgraph.distributed.embedded import EmbeddedWorker
from agentgraph.distributed.options import WorkerOptions
from agentgraph.engine.hooks import own_code
from agentgraph.journal.events import Stored
from agentgraph.serve.callers import log
from agentgraph.serve.streams import Follower
from agentgraph.stores.base import Query
from agentgraph.support.threads import in_thread

_HEALTH_SECONDS = 3


class AppWorker:
    """Advances an app's runs in a thread of its own, so the end of a request never stops one.

    With no `options`, Temporal's workers do that, and this only follows them in the store.
    """

    def __init__(self, store: Store, options: WorkerOptions | None) -> None:
        self._store = store
        self._follower = Follower(store)
        self._worker: EmbeddedWorker | None = None
        if options:
            listeners = [self._follower.hear, *options.listeners]
            self._worker = EmbeddedWorker(replace(options, listeners=listeners), store)
        self._lock = threading.Lock()
        self._context = copy_context()  # the app's, and not that of whichever request comes first
        self._thread: threading.Thread | None = None
        self._should_end = threading.Event()

    def start(self) -> None:
        """Start the thread, unless it is running or the server is stopping."""
        if self._worker is None or self.is_stopping:
            return
        with self._lock:
            if not (self._thread and self._thread.is_alive()):
                self._should_end.clear()
                args = [asyncio.run, self._work(self._worker)]
                self._thread = threading.Thread(
                    target=self._context.copy().run, args=args, daemon=True
                )
                self._thread.start()

    async def _work(self, worker: EmbeddedWorker) -> None:
        async def serve() -> None:
            try:
                with own_code():
                    await worker.serve(once=False)
            except Exception as error:
                log.error("The worker has died: %s", Failure.of(error))

        serving = asyncio.create_task(serve())
        await in_thread(self._should_end.wait)
        serving.cancel()
        await asyncio.wait([serving])

    @property
    def is_stopping(self) -> bool:
        """Whether the server is shutting down."""
        return self._follower.is_closed

    def begin_to_stop(self) -> None:
        """End the streams, and take up no more runs. The steps under way go on."""
        self._follower.close()
        self._should_end.set()

    def stop(self) -> None:
        """Wait for the steps under way, and leave their runs to the next worker. It may start again."""
        self._should_end.set()
        if self._thread:
            self._thread.join()
        self._follower.is_closed = False

    async def is_healthy(self) -> bool:
        """Whether the store answers, and the worker lives, if there is one."""
        if self.is_stopping or (self._worker and self._worker.has_ended):
            return False
        self.start()
        try:
            async with asyncio.timeout(_HEALTH_SECONDS):
                await in_thread(self._store.backend.runs, Query(limit=1))
        except (StoreError, TimeoutError):
            return False
        return True

    def nudge(self) -> None:
        """Have it look for work now."""
        if self._worker:
            self._worker.nudge()

    def follow(self, id: str, start: int = 0) -> AsyncGenerator[Stored, None]:
        """A run's events from `start` until it stops."""
        is_heard = self._worker.has if self._worker else lambda _: False
        return self._follower.follow(id, is_heard, start)
