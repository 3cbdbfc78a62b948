"""Advancing whichever runs Temporal hands to this process."""

import asyncio
import time
from contextlib import AsyncExitStack, suppress
from datetime import timedelta
from functools import partial
from math import inf

from temporalio import activity
from temporalio import worker as sdk
from temporalio.exceptions import ApplicationError

from agentgraph.api.store import Store
from agentgraph.distributed.options import WorkerOptions
from agentgraph.distributed.schedule import keep_schedule
from agentgraph.distributed.subjects import log
from agentgraph.distributed.temporal.scheduler import Scheduler
from agentgraph.distributed.temporal.workflow import (
    ADVANCE,
    BEATS_TO_TIME_OUT,
    HEARTBEAT_TIMEOUT,
    RunWorkflow,
    SliceId,
    Verdict,
    heartbeat_timeouts,
)
from agentgraph.distributed.time_slice import Advancer, TimeSlice, loop_for_runs
from agentgraph.errors import SchedulerError, StoreError
from agentgraph.stores.base import CALLER, ENDED, Query, RunInfo
from agentgraph.support.threads import in_thread

_UNTOLD_SECONDS, _MOST_UNTOLD = 2, 500
_SWEEP_SECONDS, _OVERDUE_SECONDS = 60, 5
_RETRY_AFTER_REFUSAL = timedelta(seconds=5)
_NO_STORE = "A worker could not use the store."
_IN_LINE_SECONDS, _SOONEST_SECONDS = 0.5, 0.05
_ATTEMPTS_PER_SLICE = 2**31  # Temporal counts attempts in 32 bits


class TemporalWorker:
    """Gives a time slice to each run that Temporal hands over. `Worker` describes the options."""

    def __init__(
        self, options: WorkerOptions, store: Store, temporal: str, heartbeat: float
    ) -> None:
        self._options = options
        self._heartbeat = timedelta(seconds=heartbeat)
        self._store = store
        self._scheduler = Scheduler(store, temporal)

    async def serve(self, once: bool) -> None:
        """Serve until cancelled, then drain."""
        if once:
            raise SchedulerError("Temporal keeps the time itself, so leave out once, or Temporal.")
        options, store, tell = self._options, self._store, self._scheduler.tell
        with loop_for_runs() as loop, self._scheduler.explaining():
            advancer = Advancer(options, store, loop)
            pollers = [await self._poller(name, advancer) for name in self._options.subjects]
            async with AsyncExitStack() as stack:
                for poller in pollers:
                    await stack.enter_async_context(poller)
                try:
                    log.info("Serving %s.", ", ".join(self._options.subjects))
                    clocks = (keep_schedule(one, store, tell) for one in options.schedules)
                    await asyncio.gather(self._tell_untold(), self._schedule_overdue(), *clocks)
                finally:
                    advancer.draining.set()
                    log.info("Draining.")
                    await asyncio.gather(*(poller.shutdown() for poller in pollers))

    async def _poller(self, name: str, advancer: Advancer) -> sdk.Worker:
        @activity.defn(name=ADVANCE)
        async def advance(slice_id: SliceId) -> Verdict:
            # A later slice, or a later attempt at one, always outranks an earlier one.
            epoch = slice_id.number * _ATTEMPTS_PER_SLICE + activity.info().attempt
            lease = partial(self._scheduler.backend.lease, slice_id.run_id, epoch)
            slice = TimeSlice(slice_id.run_id, lease, advancer.draining)
            verdict = asyncio.create_task(self._advance(advancer, slice, epoch))
            try:
                return await _send_heartbeats(advancer, slice, verdict)
            except (SchedulerError, StoreError) as error:
                why = str(error) if isinstance(error, SchedulerError) else _NO_STORE
                raise ApplicationError(why, next_retry_delay=_RETRY_AFTER_REFUSAL) from None

        heartbeat_timeouts[self._scheduler.queue(name)] = BEATS_TO_TIME_OUT * self._heartbeat
        return sdk.Worker(
            await self._scheduler.connect(),
            task_queue=self._scheduler.queue(name),
            workflows=[RunWorkflow],
            activities=[advance],
            max_concurrent_activities=self._options.concurrency,
            graceful_shutdown_timeout=timedelta(seconds=self._options.grace),
            max_heartbeat_throttle_interval=self._heartbeat,
            # Each open poll of a frozen worker swallows a task, which then has to time out.
            activity_task_poller_behavior=sdk.PollerBehaviorSimpleMaximum(1),
            workflow_task_poller_behavior=sdk.PollerBehaviorSimpleMaximum(2),
            sticky_queue_schedule_to_start_timeout=timedelta(seconds=1),
        )

    async def _advance(self, advancer: Advancer, slice: TimeSlice, epoch: int) -> Verdict:
        """Take a time slice, and say what should follow it."""
        info = await advancer.info_of(slice.run_id)
        run = await advancer.begin(info, slice) if info else None
        if run and run.status == "running" and not run.recent.is_in_line:
            return Verdict("go on")
        if info and info.thread is not None:
            # Only a thread's first queued turn polls, or a long line would take up every slot.
            first = await in_thread(self._scheduler.backend.first_queued, info)
            if run and run.status == "running":
                return Verdict("wait", due_in=_IN_LINE_SECONDS if first == info.id else None)
            if first and first != info.id:
                with suppress(SchedulerError):  # it also has a timer
                    await self._scheduler.tell(first)
        if run and run.status in ENDED:
            return Verdict("end")
        if slice.must_leave:
            return Verdict("go on")
        return await in_thread(self._verdict_from_store, slice.run_id, epoch)

    def _verdict_from_store(self, run_id: str, epoch: int) -> Verdict:
        """The store knows of other owners, and of events that came meanwhile."""
        state = self._scheduler.backend.lease_state(run_id)
        if state is None or state.status in ENDED:
            return Verdict("end")
        # Outranked. If this attempt is stale, Temporal ignores it. If not, its workflow is newer
        # than the run's last lease, and must count on from there.
        is_outranked = state.status == "running" and state.epoch >= epoch
        is_outranked |= (state.wakes_at or inf) <= time.time() and state.epoch > epoch
        due_in = state.wakes_at and max(state.wakes_at - time.time(), _SOONEST_SECONDS)
        return Verdict(
            "go on" if is_outranked else "wait", state.epoch // _ATTEMPTS_PER_SLICE, due_in
        )

    async def _tell_untold(self) -> None:
        """Keep telling Temporal of the requests whose clients did not, as when it was down."""
        seen = set[tuple[str, int]]()

        def untold() -> set[tuple[str, int]]:
            backend = self._scheduler.backend
            return {
                run for name in self._options.subjects for run in backend.untold(name, _MOST_UNTOLD)
            }

        while True:
            try:
                before, seen = seen, await in_thread(untold)
                for run_id, _ in seen & before:  # a new one's client may be about to
                    await self._scheduler.tell(run_id)
            except (SchedulerError, StoreError) as error:
                log.warning("%s", error)
            await asyncio.sleep(_UNTOLD_SECONDS)

    async def _schedule_overdue(self) -> None:
        """Keep seeing that queued and overdue runs have a workflow.

        One that began outside workers has none, and Temporal may have lost or ended another's.
        """
        told: set[RunInfo] = set()
        while True:
            try:
                overdue = await in_thread(self._overdue)
                told &= overdue  # each once, or a long backlog would flood Temporal
                for info in sorted(overdue - told, key=lambda info: info.created):
                    party = info.tags.get(CALLER) or info.thread or ""
                    await self._scheduler.schedule(
                        info.id, info.graph, party, hint=info.status != "running"
                    )
                    told.add(info)
            except (SchedulerError, StoreError) as error:
                log.warning("%s", error)
            await asyncio.sleep(_SWEEP_SECONDS)

    def _overdue(self) -> set[RunInfo]:
        runs, by = self._store.backend.runs, time.time() - _OVERDUE_SECONDS
        found = set[RunInfo]()
        for name in self._options.subjects:
            found |= {info for info in runs(Query(graph=name, is_free=True)) if info.scheduled}
            found |= {info for info in runs(Query(graph=name, due_by=by)) if not info.owned}
        return found


async def _send_heartbeats(
    advancer: Advancer, slice: TimeSlice, verdict: asyncio.Task[Verdict]
) -> Verdict:
    """Send heartbeats until there is a verdict, and pass on any reason to leave the run."""
    beat = (activity.info().heartbeat_timeout or HEARTBEAT_TIMEOUT) / BEATS_TO_TIME_OUT
    while not verdict.done():
        try:
            await asyncio.wait([verdict], timeout=beat.total_seconds())
        except asyncio.CancelledError:
            # If Temporal has merely lost faith, an effect under way still deserves to be stored.
            slice.is_dismissed = True
            if activity.is_worker_shutdown():
                await in_thread(advancer.give_up, slice)
                verdict.cancel()
                raise
        if not verdict.done():
            activity.heartbeat()
    return verdict.result()
