"""How a worker advances runs, a time slice at a time. Embedded and Temporal workers share this."""

import asyncio
import threading
import time
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import AsyncExitStack, asynccontextmanager, contextmanager, suppress
from functools import partial
from math import inf
from typing import Any

from agentgraph.api.job import Job, stop
from agentgraph.api.run import Run
from agentgraph.api.store import Store
from agentgraph.distributed.options import GRACE_SECONDS, WorkerOptions
from agentgraph.distributed.subjects import deps_for_run, log
from agentgraph.engine.executors import Executor
from agentgraph.engine.hooks import Hooks
from agentgraph.engine.session import Session
from agentgraph.engine.signals import Suspend
from agentgraph.errors import ConflictError, SchedulerError
from agentgraph.journal.events import RunStopped
from agentgraph.journal.failure import Failure
from agentgraph.journal.steps import Scope, Step
from agentgraph.stores.base import ENDED, Query, RunInfo
from agentgraph.support.functions import Function
from agentgraph.support.threads import in_thread

# A process that dies counts against every run in it. So a run that has been in several takes its
# next step alone, and only the one that goes on killing its process reaches the second limit.
_CRASHES_TO_ISOLATE, _CRASHES_TO_FAIL = 2, 6


class TimeSlice(Hooks):
    """A worker's time with one run. It ends when the run stops, or at a step after its `deadline`.

    `claim` gives the token of a claim on the run, or None if the run is not to be had.
    """

    def __init__(
        self, run_id: str, claim: Callable[[], int | None], draining: threading.Event
    ) -> None:
        self.run_id = run_id
        self.claim = claim
        self.token: int | None = None
        self.deadline = inf
        self.is_dismissed = False
        self._draining = draining
        self._has_stepped = False

    @property
    def must_leave(self) -> bool:
        """Whether a scheduler has dismissed this attempt, or the worker drains."""
        return self.is_dismissed or self._draining.is_set()

    def entering(self, scope: Scope, step: Step, fn: Function) -> None:
        """Hand the run back before a step, if the slice is over."""
        # Time ends no slice inside a child graph, since that would restart its caller's timeout.
        is_due = self._has_stepped and not scope.number and time.monotonic() >= self.deadline
        if self.must_leave or is_due:
            raise Suspend

    def left(self, scope: Scope, step: Step) -> None:
        """Note that a step has finished. A slice lasts at least that long, whatever its deadline."""
        self._has_stepped = True


class Advancer:
    """Advances runs on `loop`, a slice at a time, and keeps one that crashes from the others."""

    def __init__(
        self, options: WorkerOptions, store: Store, loop: asyncio.AbstractEventLoop
    ) -> None:
        self.draining = threading.Event()
        self._options = options
        self._store = store
        self._loop = loop
        self._under_way: dict[TimeSlice, asyncio.Future[None]] = {}
        self._admission = asyncio.Lock()  # held while a run is alone, or waits to be

    def begin(self, info: RunInfo, slice: TimeSlice) -> asyncio.Future[Run[Any] | None]:
        """Start a slice. Its result is the run, or None if that is gone, has an owner, or raised.

        An error means that this worker could not go on with the run, and that it is still due.
        """
        taking = asyncio.run_coroutine_threadsafe(self._take(info, slice), self._loop)
        return asyncio.wrap_future(taking)

    def give_up(self, slice: TimeSlice) -> None:
        """Let go of a run in mid-step, so that cancelling its task cannot cancel the run."""
        if slice.token is not None:
            self._store.backend.release(slice.run_id, slice.token)

    async def _take(self, info: RunInfo, slice: TimeSlice) -> Run[Any] | None:
        try:
            async with self._admitted(info, slice) as crashes:
                run = None if slice.must_leave else await self._advance(info, slice, crashes)
        except asyncio.CancelledError:
            if slice.must_leave:
                raise
            log.warning("Run %s was cancelled by its own code.", info.id)
            return None
        except BaseException as error:  # even a node's sys.exit() must end only its own run
            log.warning("Run %s stopped: %s", info.id, _in_a_line(error))
            latest = None if isinstance(error, ConflictError) else await self.info_of(info.id)
            if not (latest and latest.is_due):
                return None
            # The message may quote the run's data, so it stays in this process.
            raise SchedulerError(
                f"A worker could not go on with the run: {Failure.of(error).name}. See its log."
            ) from None
        if run and run.status != "running":
            log.info("Run %s is %s.", run.id, run.status)
        return run

    async def info_of(self, run_id: str) -> RunInfo | None:
        """Read a run's row, or give None if it was deleted."""
        found = await in_thread(self._store.backend.runs, Query(id=run_id))
        return found[0] if found else None

    @asynccontextmanager
    async def _admitted(self, info: RunInfo, slice: TimeSlice) -> AsyncIterator[int]:
        """Wait until the run may go on in this process, and give its `crashes`.

        This comes before the claim, so that no crash is counted against a run that only waits.
        """
        async with AsyncExitStack() as admission:
            await admission.enter_async_context(self._admission)
            crashes = info.crashes
            if crashes >= _CRASHES_TO_ISOLATE:  # another worker may have dealt with it meanwhile
                latest = await self.info_of(info.id)
                crashes = latest.crashes if latest else 0
            if is_alone := _CRASHES_TO_ISOLATE <= crashes < _CRASHES_TO_FAIL:
                await self._wait_until_alone()
            else:
                await admission.aclose()
            slice.deadline = time.monotonic() + (0 if is_alone else self._options.slice_seconds)
            self._under_way[slice] = self._loop.create_future()
            try:
                yield crashes
            finally:
                self._under_way.pop(slice).set_result(None)

    async def _wait_until_alone(self) -> None:
        """Ask all other runs to leave at their next step, and wait for that, or raise.

        The patience counts from the first asking, so one long step holds up the queue only once.
        """
        if not self._under_way:
            return
        now = time.monotonic()
        for other in self._under_way:
            other.deadline = min(other.deadline, now)
        patience = min(other.deadline for other in self._under_way) + GRACE_SECONDS - now
        await asyncio.wait(self._under_way.values(), timeout=max(patience, 0))
        if self._under_way:
            raise SchedulerError(
                "After its crashes it must take a step alone, and another run's step is not over."
            )

    async def _advance(self, info: RunInfo, slice: TimeSlice, crashes: int) -> Run[Any] | None:
        async def opening(job: Job, session: Session) -> Any:
            await session.claim(slice.token)
            if crashes < _CRASHES_TO_FAIL or session.record.status in ENDED:
                return await job.go_on_if_due(session)
            error = SchedulerError(
                f"Its process died {crashes} times in one step. Mend the cause, then recover it."
            )
            await stop(session, RunStopped(status="failed", error=Failure.of(error)))
            return None

        def claim() -> None:
            with suppress(ConflictError):  # another worker was first
                slice.token = slice.claim()

        subject, executor = self._options.subjects[info.graph], Executor(*self._options.listeners)
        job = Job(subject.plan, deps_for_run(subject), self._store, info.id, opening, slice)
        job.is_run_by_worker = True
        await executor.wait_for_store(claim)
        if slice.must_leave:  # `give_up` may have come too early to see the token
            await executor.wait_for_store(partial(self.give_up, slice))
            return None
        return None if slice.token is None else await job.on(executor)


def _in_a_line(error: BaseException) -> str:
    """An error for the log, with the last line of the user's code that it passed."""
    failure = Failure.of(error)
    places = [f" (at {f.file}:{f.line})" for f in failure.frames if not f.is_library]
    return f"{failure}{places[-1] if places else ''}"


@contextmanager
def loop_for_runs() -> Iterator[asyncio.AbstractEventLoop]:
    """Run an event loop in another thread, so that a node that blocks it cannot hold up the worker."""
    loop = asyncio.new_event_loop()
    closing = loop.create_future()

    def run() -> None:
        with asyncio.Runner(loop_factory=lambda: loop):
            while not closing.done():
                # asyncio lets these out of the loop when any task raises them.
                with suppress(SystemExit, KeyboardInterrupt):
                    loop.run_until_complete(closing)

    threading.Thread(target=run, name="agentgraph-runs", daemon=True).start()
    try:
        yield loop
    finally:
        loop.call_soon_threadsafe(closing.set_result, None)
