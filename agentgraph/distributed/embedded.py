"""A worker that needs no server: it asks the store what is due, and claims those runs."""

import asyncio
import time
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple

from agentgraph.api.run import Run
from agentgraph.api.store import Store
from agentgraph.distributed.fair_queue import FairQueue, Name
from agentgraph.distributed.options import WorkerOptions
from agentgraph.distributed.schedule import keep_schedule, start_if_due
from agentgraph.distributed.subjects import log
from agentgraph.distributed.time_slice import Advancer, TimeSlice, loop_for_runs
from agentgraph.errors import StoreError
from agentgraph.stores.base import RunInfo
from agentgraph.support.threads import in_thread

_POLL_SECONDS = 0.25
_FIRST_DELAY, _LONGEST_DELAY = 5, 600


class _PutOff(NamedTuple):
    """When to try a run again, and the `delay` after its last error, if it had one."""

    until: float
    delay: float


class EmbeddedWorker:
    """Polls the store for due runs, and gives each a time slice. `Worker` describes the options."""

    def __init__(self, options: WorkerOptions, store: Store) -> None:
        self.has_ended = False
        self._options = options
        self._store = store
        self._wake: Callable[[], object] = lambda: None
        self._slices: dict[asyncio.Future[Run[Any] | None], tuple[RunInfo, TimeSlice]] = {}
        self._queues = {name: FairQueue(store.backend, name) for name in options.subjects}
        self._put_off: dict[Name, _PutOff] = {}

    async def serve(self, once: bool) -> None:
        """Serve until cancelled, or with `once` until nothing is due, then drain."""
        log.info("Serving %s.", ", ".join(self._options.subjects))
        self.has_ended, woken = False, asyncio.Event()
        self._wake = partial(asyncio.get_running_loop().call_soon_threadsafe, woken.set)

        def end(taken: asyncio.Future[Run[Any] | None]) -> None:
            if taken in self._slices and not taken.cancelled():
                self._note_outcome(self._slices[taken][0], taken)
            self._slices.pop(taken, None)
            woken.set()

        async def started(_: str) -> None:
            woken.set()

        options, store = self._options, self._store
        for schedule in options.schedules if once else ():
            await in_thread(start_if_due, schedule, store)
        with loop_for_runs() as loop:
            advancer = Advancer(options, store, loop)
            clocks = [
                asyncio.create_task(keep_schedule(schedule, store, started))
                for schedule in (() if once else options.schedules)
            ]
            try:
                while True:
                    woken.clear()
                    busy = [info for info, _ in self._slices.values()]
                    try:
                        due = await in_thread(self._due, busy, self._skipped(once))
                    except StoreError as error:
                        if once:
                            raise
                        log.warning("%s", error)
                        due = await asyncio.sleep(_FIRST_DELAY, [])
                    for info in due:
                        claim = partial(self._store.backend.claim, info.id, for_workers=True)
                        slice = TimeSlice(info.id, claim, advancer.draining)
                        self._slices[taken := advancer.begin(info, slice)] = info, slice
                        taken.add_done_callback(end)
                    if any(queue.has_more for queue in self._queues.values()) and due:
                        woken.set()
                    if once and not (self._slices or woken.is_set()):
                        return
                    with suppress(TimeoutError):
                        async with asyncio.timeout(_POLL_SECONDS):
                            await woken.wait()
            finally:
                self.has_ended, self._wake = True, lambda: None
                for clock in clocks:
                    clock.cancel()
                await self._drain(advancer)

    def has(self, id: str) -> bool:
        """Whether it is advancing this run."""
        return any(s.run_id == id and s.token for _, s in list(self._slices.values()))

    def nudge(self) -> None:
        """Look at the store now. Any thread may call it."""
        self._wake()

    def _skipped(self, once: bool) -> set[Name]:
        """The runs that are put off or about to be claimed. With `once`, so is any that raised."""
        now = time.time()
        self._put_off = {
            run: off for run, off in self._put_off.items() if off.until + _LONGEST_DELAY > now
        }
        unclaimed = {(info.id, info.created) for info, s in self._slices.values() if not s.token}
        return unclaimed | {
            run for run, off in self._put_off.items() if off.until > now or (once and off.delay)
        }

    def _due(self, busy: list[RunInfo], skipped: set[Name]) -> list[RunInfo]:
        """The runs to take up now, as far as there are slots."""
        taken = Counter(info.graph for info in busy)
        return [
            info
            for name, queue in self._queues.items()
            if (slots := self._options.concurrency - taken[name]) > 0
            for info in queue.take(slots, busy, skipped)
        ]

    def _note_outcome(self, info: RunInfo, taken: asyncio.Future[Run[Any] | None]) -> None:
        """Put off a run that raised, or that is in line behind another turn."""
        name, now = (info.id, info.created), time.time()
        self._queues[info.graph].send_to_back(info)
        earlier = self._put_off.pop(name, _PutOff(0, 0))
        if taken.exception():
            delay = min(2 * earlier.delay or _FIRST_DELAY, _LONGEST_DELAY)
            self._put_off[name] = _PutOff(now + delay, delay)
            log.warning("Run %s will be tried again in %d s.", info.id, delay)
        elif (run := taken.result()) and run.status == "running" and run.recent.is_in_line:
            self._put_off[name] = _PutOff(now + _POLL_SECONDS / 2, 0)

    async def _drain(self, advancer: Advancer) -> None:
        advancer.draining.set()
        try:
            if self._slices:
                log.info("Draining.")
                await asyncio.wait(list(self._slices), timeout=self._options.grace)
        finally:
            slices, self._slices = self._slices, {}
            for taken, (_, slice) in slices.items():
                advancer.give_up(slice)
                taken.cancel()
