"""Advancing whichever runs Temporal hands to this process."""

import asyncio
import threading
import time
from collections.abc import Callable, Coroutine
from contextlib import AsyncExitStack
from datetime import timedelta
from typing import Any, NoReturn

from temporalio import activity
from temporalio import worker as sdk
from temporalio.exceptions import ApplicationError

from agentgraph.api.run import Store
from agentgraph.distributed.subjects import Subject
from agentgraph.distributed.temporal.scheduler import Scheduler
from agentgraph.distributed.temporal.turns import Lease
from agentgraph.distributed.temporal.workflow import (
    ADVANCE,
    BEATS_TO_TIME_OUT,
    HEARTBEAT_TIMEOUT,
    RunWorkflow,
    Turn,
    Verdict,
    heartbeat_timeouts,
)
from agentgraph.distributed.tenure import log, loop_for_runs
from agentgraph.errors import SchedulerError, StoreError
from agentgraph.executors.threads import in_thread
from agentgraph.journal.failure import Failure
from agentgraph.stores.base import Query, RunInfo

_SWEEP_SECONDS = 60
_OVERDUE_SECONDS = 5
_RETRY_AFTER_REFUSAL = timedelta(seconds=5)


class TemporalServer:
    """See `Worker`."""

    def __init__(
        self,
        subjects: dict[str, Subject],
        store: Store,
        temporal: str,
        concurrency: int,
        grace: float,
        turn_seconds: float,
        heartbeat: float,
    ) -> None:
        self._subjects = subjects
        self._heartbeat = timedelta(seconds=heartbeat)
        self._store = store
        self._scheduler = Scheduler(store, temporal)
        self._concurrency = concurrency
        self._grace = grace
        self._turn_seconds = turn_seconds
        self._draining = threading.Event()

    async def serve(self, once: bool) -> None:
        """Serve until cancelled, then drain."""
        if once:
            raise SchedulerError("Temporal keeps the time itself, so leave out once, or Temporal.")
        self._draining.clear()
        with loop_for_runs() as loop, self._scheduler.explaining():
            pollers = [await self._poller(name, loop) for name in self._subjects]
            async with AsyncExitStack() as stack:
                for poller in pollers:
                    await stack.enter_async_context(poller)
                try:
                    log.info("Serving %s.", ", ".join(self._subjects))
                    await self._schedule_strays()
                finally:
                    self._draining.set()
                    log.info("Draining.")
                    await asyncio.gather(*(poller.shutdown() for poller in pollers))

    async def _poller(self, name: str, loop: asyncio.AbstractEventLoop) -> sdk.Worker:
        heartbeat_timeouts[self._scheduler.queue(name)] = BEATS_TO_TIME_OUT * self._heartbeat
        return sdk.Worker(
            await self._scheduler.connect(),
            task_queue=self._scheduler.queue(name),
            workflows=[RunWorkflow],
            activities=[self._activity(self._subjects[name], loop)],
            max_concurrent_activities=self._concurrency,
            graceful_shutdown_timeout=timedelta(seconds=self._grace),
            max_heartbeat_throttle_interval=self._heartbeat,
            # Each open poll of a frozen worker swallows a task, which then has to time out.
            activity_task_poller_behavior=sdk.PollerBehaviorSimpleMaximum(1),
            workflow_task_poller_behavior=sdk.PollerBehaviorSimpleMaximum(2),
            sticky_queue_schedule_to_start_timeout=timedelta(seconds=1),
        )

    def _activity(
        self, subject: Subject, loop: asyncio.AbstractEventLoop
    ) -> Callable[[Turn], Coroutine[Any, Any, Verdict]]:
        @activity.defn(name=ADVANCE)
        async def advance(turn: Turn) -> Verdict:
            attempt, backend = activity.info().attempt, self._scheduler.backend
            tenure = Lease(self._store, backend, turn, attempt, self._turn_seconds, self._draining)
            served = asyncio.run_coroutine_threadsafe(tenure.serve(subject), loop)
            try:
                return await _attend(tenure, asyncio.wrap_future(served))
            except Exception as error:
                # The message may quote the run's data, so Temporal gets the error's name alone.
                raise ApplicationError(
                    f"A worker could not go on with the run: {Failure.of(error).name}. See its log.",
                    next_retry_delay=_RETRY_AFTER_REFUSAL,
                ) from None

        return advance

    async def _schedule_strays(self) -> NoReturn:
        """Keep telling Temporal of queued and overdue runs, which may have had no one to tell it."""
        told: set[RunInfo] = set()
        while True:
            try:
                queued = await in_thread(self._queued)
                told &= queued  # each once, or a long backlog would flood Temporal
                for info in sorted(queued - told, key=lambda info: info.created):
                    await self._scheduler.schedule(
                        info.id, info.graph, hint=info.status != "running"
                    )
                    told.add(info)
            except (SchedulerError, StoreError) as error:
                log.warning("%s", error)
            await asyncio.sleep(_SWEEP_SECONDS)

    def _queued(self) -> set[RunInfo]:
        overdue = time.time() - _OVERDUE_SECONDS
        return {
            info
            for name in self._subjects
            for query in (Query(("running",), name), Query(graph=name, due_by=overdue))
            for info in self._store.backend.runs(query)
            if (info.scheduled or info.status != "running") and not info.owned
        }


async def _attend(tenure: Lease, verdict: asyncio.Future[Verdict]) -> Verdict:
    """Send heartbeats until there is a verdict, and pass on any reason to leave the run."""
    beat = (activity.info().heartbeat_timeout or HEARTBEAT_TIMEOUT) / BEATS_TO_TIME_OUT
    while not verdict.done():
        try:
            await asyncio.wait([verdict], timeout=beat.total_seconds())
        except asyncio.CancelledError:
            # If Temporal has merely lost faith, an effect under way still deserves to be stored.
            tenure.is_dismissed = True
            if activity.is_worker_shutdown():
                await in_thread(tenure.give_up)
                verdict.cancel()
                raise
        if not verdict.done():
            activity.heartbeat()
    return verdict.result()
