"""A process that advances whichever runs Temporal hands it."""

import asyncio
import signal
import threading
from collections.abc import Callable, Coroutine, Iterator
from contextlib import AsyncExitStack, contextmanager, suppress
from datetime import timedelta
from typing import Any, NoReturn

from temporalio import activity
from temporalio import worker as sdk
from temporalio.exceptions import ApplicationError

from agentgraph.api.run import Store
from agentgraph.distributed.scheduler import Scheduler
from agentgraph.distributed.subjects import Subject, deps_for_run, name_of
from agentgraph.distributed.turns import Tenure, log
from agentgraph.distributed.workflow import ADVANCE, RunWorkflow, Turn, Verdict
from agentgraph.errors import GraphError, SchedulerError, StoreError
from agentgraph.executors.threads import in_thread
from agentgraph.journal.failure import Failure
from agentgraph.stores.base import RunInfo

_BEAT_SECONDS = 0.5
_SWEEP_SECONDS = 60
_RETRY_AFTER_REFUSAL = timedelta(seconds=5)


class Worker:
    """Runs the graphs and agents that clients submit. A graph brings its deps with `graph.bind`.

    Args:
        store: A store at a `postgresql://` URL.
        temporal: Temporal's address, as HOST:PORT.
        concurrency: The most runs of each graph or agent that it advances at once.
        grace: How many seconds the steps under way get to finish when it drains.
        turn_seconds: After this long, a run goes back to Temporal at its next step.
    """

    def __init__(
        self,
        *subjects: Subject,
        store: Store,
        temporal: str,
        concurrency: int = 50,
        grace: float = 25,
        turn_seconds: float = 60,
    ) -> None:
        self._subjects: dict[str, Subject] = {}
        for subject in subjects:
            if self._subjects.setdefault(name := name_of(subject), subject) is not subject:
                raise GraphError(f"Two targets are called {name}. Give one another name=.")
            deps_for_run(subject)  # so that missing deps raise here
        if not subjects or concurrency < 1 or min(grace, turn_seconds) < 0:
            raise GraphError(
                "A worker needs a graph or an agent, a concurrency of 1 or more, and no negative time."
            )
        self._store = store
        self._scheduler = Scheduler(store, temporal)
        self._concurrency = concurrency
        self._grace = grace
        self._turn_seconds = turn_seconds
        self._draining = threading.Event()

    def serve(self) -> None:
        """Serve until SIGTERM or Ctrl-C, then drain. Call it from the main thread."""
        usual = signal.signal(signal.SIGTERM, lambda *_: signal.raise_signal(signal.SIGINT))
        # A shell starts background jobs with SIGINT ignored, and asyncio would leave it so.
        usual_interrupt = signal.signal(signal.SIGINT, signal.default_int_handler)
        try:
            with suppress(KeyboardInterrupt):
                asyncio.run(self.aserve())
        finally:
            signal.signal(signal.SIGTERM, usual)
            signal.signal(signal.SIGINT, usual_interrupt)

    async def aserve(self) -> None:
        """Serve until cancelled, then drain: each run goes back to Temporal after its present step."""
        self._draining.clear()
        with _loop_for_runs() as loop, self._scheduler.explaining():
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
        return sdk.Worker(
            await self._scheduler.connect(),
            task_queue=self._scheduler.queue(name),
            workflows=[RunWorkflow],
            activities=[self._activity(self._subjects[name], loop)],
            max_concurrent_activities=self._concurrency,
            graceful_shutdown_timeout=timedelta(seconds=self._grace),
            max_heartbeat_throttle_interval=timedelta(seconds=_BEAT_SECONDS),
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
            tenure = Tenure(self._store, backend, turn, attempt, self._turn_seconds, self._draining)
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
        """Keep telling Temporal of queued runs, whose client may have died before it could."""
        told: set[RunInfo] = set()
        while True:
            try:
                queued = await in_thread(self._queued)
                told &= queued  # each once, or a long backlog would flood Temporal
                for info in sorted(queued - told, key=lambda info: info.created):
                    await self._scheduler.schedule(info.id, info.graph, hint=False)
                    told.add(info)
            except (SchedulerError, StoreError) as error:
                log.warning("%s", error)
            await asyncio.sleep(_SWEEP_SECONDS)

    def _queued(self) -> set[RunInfo]:
        return {
            info
            for name in self._subjects
            for info in self._store.runs(status="running", graph=name)
            if info.scheduled and not info.owned
        }


async def _attend(tenure: Tenure, verdict: asyncio.Future[Verdict]) -> Verdict:
    """Send heartbeats until there is a verdict, and pass on any reason to leave the run."""
    while not verdict.done():
        try:
            await asyncio.wait([verdict], timeout=_BEAT_SECONDS)
        except asyncio.CancelledError:
            # If Temporal has merely lost faith, an effect under way still deserves to be stored.
            tenure.is_dismissed = True
            if activity.is_worker_shutdown():
                await in_thread(tenure.give_up)
                verdict.cancel()
                raise
        activity.heartbeat()
    return verdict.result()


@contextmanager
def _loop_for_runs() -> Iterator[asyncio.AbstractEventLoop]:
    """A loop in another thread, so that a node that blocks it cannot hold up the heartbeats."""
    loop = asyncio.new_event_loop()
    closing = loop.create_future()

    def turn() -> None:
        with asyncio.Runner(loop_factory=lambda: loop):
            while not closing.done():
                # asyncio lets these out of the loop when any task raises them.
                with suppress(SystemExit, KeyboardInterrupt):
                    loop.run_until_complete(closing)

    threading.Thread(target=turn, name="agentgraph-runs", daemon=True).start()
    try:
        yield loop
    finally:
        loop.call_soon_threadsafe(closing.set_result, None)
