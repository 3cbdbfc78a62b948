"""The worker behind an app, and the journals that its streams follow."""

import asyncio
import threading
import time
from collections import deque
from collections.abc import AsyncGenerator, Mapping
from contextlib import suppress
from contextvars import copy_context
from functools import partial
from math import inf

from agentgraph import Store
from agentgraph.distributed.embedded import EmbeddedServer
from agentgraph.distributed.subjects import Subject, check_deps
from agentgraph.distributed.tenure import GRACE_SECONDS, TURN_SECONDS
from agentgraph.executors.threads import in_thread
from agentgraph.journal.events import Event, Progress, RunStopped, Stored
from agentgraph.stores.following import SHORTEST_PAUSE, longer, read_events

_PAGE = 200
_QUIET_SECONDS = 15


class _Reader:
    """Holds a page of events at most. One who falls further behind reads from the store."""

    def __init__(self) -> None:
        self.events: deque[Stored] = deque(maxlen=_PAGE)
        self.stirred = asyncio.Event()
        self.stir = partial(asyncio.get_running_loop().call_soon_threadsafe, self.stirred.set)


class Hub:
    """Runs go on in threads of its own, so no request's end or slow reader touches them."""

    def __init__(
        self, subjects: Mapping[str, Subject], store: Store, concurrency: int, works: bool
    ) -> None:
        self._store = store
        self._readers: dict[str, tuple[_Reader, ...]] = {}
        self._lock = threading.Lock()
        self._context = copy_context()  # the app's, and not that of whichever request comes first
        self._thread: threading.Thread | None = None
        self._stopping = threading.Event()
        self._worker: EmbeddedServer | None = None
        if works:
            check_deps(subjects.values())
            self._worker = EmbeddedServer(
                dict(subjects), store, concurrency, GRACE_SECONDS, TURN_SECONDS, self._hear
            )

    def start(self) -> None:
        """See that the worker is at work."""
        with self._lock:
            if self._worker and not (self._thread and self._thread.is_alive()):
                self._stopping.clear()
                self._thread = threading.Thread(
                    target=self._context.copy().run,
                    args=[asyncio.run, self._work(self._worker)],
                    daemon=True,
                )
                self._thread.start()

    async def _work(self, worker: EmbeddedServer) -> None:
        serving = asyncio.create_task(worker.serve(once=False))
        await in_thread(self._stopping.wait)
        serving.cancel()
        await asyncio.wait([serving])

    def stop(self, wait: bool = True) -> None:
        """Let the steps under way finish, and leave their runs to the next worker."""
        self._stopping.set()
        if self._thread and wait:
            self._thread.join()

    def nudge(self) -> None:
        """Have the worker look at the store now."""
        if self._worker:
            self._worker.nudge()

    def _hear(self, event: Event) -> None:
        if not isinstance(event, Progress):
            for reader in self._readers.get(event.run_id, ()):
                reader.events.append(event)
                if event.kind in ("emitted", "run_stopped"):
                    with suppress(RuntimeError):  # its loop has closed
                        reader.stir()

    async def follow(self, id: str) -> AsyncGenerator[Stored | None, None]:
        """A run's events from the first until it stops, and None whenever there has long been none."""
        reader = _Reader()
        with self._lock:
            self._readers[id] = (*self._readers.get(id, ()), reader)
        try:
            seq, pause, heard = 0, SHORTEST_PAUSE, time.monotonic()
            while True:
                reader.stirred.clear()
                near = [reader.events.popleft() for _ in range(len(reader.events))]
                events, is_over = [event for event in near if event.seq >= seq], False
                if (
                    not events
                    or events[0].seq != seq
                    or events[-1].seq != seq + len(events) - 1
                    or isinstance(events[-1], RunStopped)
                ):
                    events, is_over = await in_thread(partial(self._read, id, seq))
                for event in events:
                    yield event
                seq += len(events)
                if is_over:
                    return
                if events:
                    pause, heard = SHORTEST_PAUSE, time.monotonic()
                elif time.monotonic() - heard > _QUIET_SECONDS:
                    heard = time.monotonic()
                    yield None
                # The worker here says when there is news. Of any other, only the store can tell.
                is_here = self._worker and self._worker.has(id)
                with suppress(TimeoutError):
                    async with asyncio.timeout(
                        0
                        if len(events) == _PAGE
                        else _QUIET_SECONDS / 3
                        if is_here
                        else (pause := longer(pause))
                    ):
                        await reader.stirred.wait()
        finally:
            with self._lock:
                if others := tuple(other for other in self._readers.pop(id) if other is not reader):
                    self._readers[id] = others

    def _read(self, id: str, seq: int) -> tuple[list[Stored], bool]:
        # First: if the run had stopped by then, the lines have its stop.
        info = self._store.info(id)
        events = read_events(self._store.backend, id, seq, seq + _PAGE)
        has_stopped = info.status != "running" and (info.wakes_at or inf) > time.time()
        return events, has_stopped and len(events) < _PAGE
