"""A worker that needs no server: it asks the store what is due, and claims that like any caller."""

import asyncio
import threading
import time
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from itertools import takewhile
from typing import Any

from agentgraph.api import verbs
from agentgraph.api.job import Job
from agentgraph.api.run import Store
from agentgraph.distributed.subjects import Subject, deps_for_run
from agentgraph.distributed.tenure import Tenure, in_a_line, log, loop_for_runs
from agentgraph.engine.session import Session
from agentgraph.errors import ConflictError, SchedulerError, StoreError
from agentgraph.executors.base import Executor
from agentgraph.executors.threads import in_thread
from agentgraph.journal.events import EffectFinished, Listener, RunResumed, RunStopped, StepFinished
from agentgraph.journal.failure import Failure
from agentgraph.journal.fold import Record
from agentgraph.stores.base import Query, RunInfo

_POLL_SECONDS = 0.25
_FIRST_DELAY, _LONGEST_DELAY = 5, 600
_MOST_CRASHES = 5
_MOST_IN_LINE = 200


class EmbeddedServer:
    """See `Worker`."""

    def __init__(
        self,
        subjects: dict[str, Subject],
        store: Store,
        concurrency: int,
        grace: float,
        turn_seconds: float,
        listener: Listener | None,
    ) -> None:
        self._listener = listener
        self._wake: Callable[[], object] = lambda: None
        self._subjects = subjects
        self._store = store
        self._concurrency = concurrency
        self._grace = grace
        self._turn_seconds = turn_seconds
        self._draining = threading.Event()
        self._turns: dict[asyncio.Future[None], RunInfo] = {}
        self._tokens: dict[str, int] = {}
        # The runs that this code cannot take up: when to try each again, and the last delay.
        self._put_off: dict[str, tuple[float, float]] = {}

    async def serve(self, once: bool) -> None:
        """Serve until cancelled, or with `once` until nothing is due, then drain."""
        self._draining.clear()
        log.info("Serving %s.", ", ".join(self._subjects))
        stirred = asyncio.Event()
        self._wake = partial(asyncio.get_running_loop().call_soon_threadsafe, stirred.set)

        def end(turn: asyncio.Future[None]) -> None:
            self._turns.pop(turn, None)
            stirred.set()

        with loop_for_runs() as loop:
            try:
                while True:
                    stirred.clear()
                    try:
                        due = await in_thread(partial(self._due, list(self._turns.values()), once))
                    except StoreError as error:
                        if once:
                            raise
                        log.warning("%s", error)
                        due = await asyncio.sleep(_FIRST_DELAY, [])
                    for info in due:
                        turn = asyncio.wrap_future(
                            asyncio.run_coroutine_threadsafe(self._take_turn(info), loop)
                        )
                        self._turns[turn] = info
                        turn.add_done_callback(end)
                    if once and not (self._turns or stirred.is_set()):
                        return
                    with suppress(TimeoutError):
                        async with asyncio.timeout(_POLL_SECONDS):
                            await stirred.wait()
            finally:
                self._wake = lambda: None
                await self._drain()

    def has(self, id: str) -> bool:
        """Whether it is advancing this run."""
        return id in self._tokens

    def nudge(self) -> None:
        """Look at the store now. Any thread may call it."""
        self._wake()

    def _due(self, busy: list[RunInfo], once: bool) -> list[RunInfo]:
        """The runs to take up now, as far as there are slots. Timers and events come first."""
        backend, now, found = self._store.backend, time.time(), []
        taken = Counter(info.graph for info in busy)
        skipped = {
            id
            for id, (until, delay) in list(self._put_off.items())
            if until > now or (once and delay >= _FIRST_DELAY)
        }
        skipped |= {info.id for info in busy}
        threads = {info.thread for info in busy} - {None}
        for name in self._subjects:
            if (slots := self._concurrency - taken[name]) > 0:
                limit = slots + len(skipped) + _MOST_IN_LINE * bool(threads)
                woken = backend.runs(Query(graph=name, due_by=now, limit=limit))
                queued = backend.runs(Query(("running",), name, limit=limit, is_free=True))
                for info in (*woken, *queued):
                    # A thread's later turn could only wait for the one that is under way.
                    if slots and not (info.owned or info.id in skipped or info.thread in threads):
                        found.append(info)
                        threads |= {info.thread} - {None}
                        slots -= 1
        return found

    async def _take_turn(self, info: RunInfo) -> None:
        id, backend, executor = info.id, self._store.backend, Executor(self._listener)
        subject, job = self._subjects[info.graph], None

        def claim() -> int:
            token = backend.claim(id)
            backend.set_scheduled(id)  # so that it counts as queued if this worker leaves it
            return token

        try:
            token = self._tokens[id] = await executor.wait_for_store(claim)
            tenure = Tenure(self._turn_seconds, self._draining)
            job = verbs.take_over(
                subject.plan, id, token, deps_for_run(subject), self._store, tenure
            )
            job.opening = partial(_unless_deadly, token)
            run = await job.on(executor)
            self._put_off.pop(id, None)
            if run.status != "running":
                log.info("Run %s is %s.", id, run.status)
            elif run.record.is_in_line:
                self._put_off[id] = time.time() + _POLL_SECONDS / 2, _FIRST_DELAY / 2
        except ConflictError:
            pass  # another worker was first
        except asyncio.CancelledError:
            if self._draining.is_set():
                raise
            log.warning("Run %s was cancelled by its own code.", id)
        except BaseException as error:  # even a node's sys.exit() must end only its own run
            if job and job.run and job.run.status in ("failed", "cancelled"):
                log.warning("Run %s stopped: %s", id, in_a_line(error))
            else:
                delay = min(2 * self._put_off.get(id, (0, _FIRST_DELAY / 2))[1], _LONGEST_DELAY)
                self._put_off[id] = time.time() + delay, delay
                log.warning("Run %s will be tried again in %d s: %s", id, delay, in_a_line(error))
        finally:
            self._tokens.pop(id, None)

    async def _drain(self) -> None:
        self._draining.set()
        try:
            if self._turns:
                log.info("Draining.")
                await asyncio.wait(list(self._turns), timeout=self._grace)
        finally:
            # Lose the rest as a crash would, so that cancelling their tasks cannot cancel the runs.
            for id, token in list(self._tokens.items()):
                self._store.backend.release(id, token)
            for turn in list(self._turns):
                turn.cancel()
            self._turns = {}


async def _unless_deadly(token: int, job: Job, session: Session) -> Any:
    """Take a run up, unless it keeps ending the process that does."""
    await session.claim(token)
    if (crashes := _crashes(session.record)) <= _MOST_CRASHES:
        return await job.go_on_if_due(session)
    error = SchedulerError(
        f"Its process died {crashes} times in one step. Mend the cause, then recover it."
    )
    session.add(RunStopped(status="failed", error=Failure.of(error)))
    await session.use_store(session.store_now)
    return None


def _crashes(record: Record) -> int:
    """How often it has been taken up since it last got anywhere."""
    progress = (StepFinished, EffectFinished, RunStopped)
    since = takewhile(lambda event: not isinstance(event, progress), reversed(record.events))
    return sum(isinstance(event, RunResumed) for event in since)
