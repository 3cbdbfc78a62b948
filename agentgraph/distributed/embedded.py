"""A worker that needs no server: it asks the store what is due, and claims that like any caller."""

import asyncio
import threading
import time
from collections import Counter
from functools import partial
from itertools import takewhile
from typing import Any

from agentgraph.api import verbs
from agentgraph.api.job import Job
from agentgraph.api.run import Store
from agentgraph.distributed.subjects import Subject, deps_for_run
from agentgraph.distributed.tenure import Tenure, log, loop_for_runs
from agentgraph.engine.session import Session
from agentgraph.errors import ConflictError, SchedulerError, StoreError
from agentgraph.executors.base import Executor
from agentgraph.executors.threads import in_thread
from agentgraph.journal.events import EffectFinished, RunResumed, RunStopped, StepFinished
from agentgraph.journal.failure import Failure
from agentgraph.journal.fold import Record
from agentgraph.stores.base import Query, RunInfo

_POLL_SECONDS = 0.25
_FIRST_DELAY, _LONGEST_DELAY = 5, 600
_MOST_CRASHES = 5


class EmbeddedServer:
    """See `Worker`."""

    def __init__(
        self,
        subjects: dict[str, Subject],
        store: Store,
        concurrency: int,
        grace: float,
        turn_seconds: float,
    ) -> None:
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
        with loop_for_runs() as loop:
            ended: set[asyncio.Future[None]] = set()
            try:
                while True:
                    busy, had_turns, ended = list(self._turns.values()), bool(ended), set()
                    try:
                        due = await in_thread(lambda: self._due(busy, once))  # noqa: B023
                    except StoreError as error:
                        if once:
                            raise
                        log.warning("%s", error)
                        due = await asyncio.sleep(_FIRST_DELAY, [])
                    for info in due:
                        turn = asyncio.run_coroutine_threadsafe(self._take_turn(info), loop)
                        self._turns[asyncio.wrap_future(turn)] = info
                    if self._turns:
                        ended, _ = await asyncio.wait(
                            self._turns, timeout=_POLL_SECONDS, return_when="FIRST_COMPLETED"
                        )
                        self._turns = {
                            turn: i for turn, i in self._turns.items() if turn not in ended
                        }
                    elif once and not (had_turns or due):
                        return
                    else:
                        await asyncio.sleep(_POLL_SECONDS)
            finally:
                await self._drain()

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
        for name in self._subjects:
            if (slots := self._concurrency - taken[name]) > 0:
                limit = slots + len(skipped)
                woken = backend.runs(Query(graph=name, due_by=now, limit=limit))
                queued = backend.runs(Query(("running",), name, limit=limit, is_free=True))
                found += [i for i in (*woken, *queued) if not (i.owned or i.id in skipped)][:slots]
        return found

    async def _take_turn(self, info: RunInfo) -> None:
        id, backend, executor = info.id, self._store.backend, Executor()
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
            log.warning("Run %s stopped: %s", id, Failure.of(error))
            if not (job and job.run and job.run.status in ("failed", "cancelled")):
                delay = min(2 * self._put_off.get(id, (0, _FIRST_DELAY / 2))[1], _LONGEST_DELAY)
                self._put_off[id] = time.time() + delay, delay
        finally:
            self._tokens.pop(id, None)

    async def _drain(self) -> None:
        self._draining.set()
        try:
            if self._turns:
                log.info("Draining.")
                await asyncio.wait(self._turns, timeout=self._grace)
        finally:
            # Lose the rest as a crash would, so that cancelling their tasks cannot cancel the runs.
            for id, token in list(self._tokens.items()):
                self._store.backend.release(id, token)
            for turn in self._turns:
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
