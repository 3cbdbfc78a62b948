"""One turn: lease a run, advance it for a while, and say what should follow."""

import asyncio
import threading
import time
from math import inf

from agentgraph.api import verbs
from agentgraph.api.run import Store
from agentgraph.distributed.subjects import Subject, deps_for_run
from agentgraph.distributed.temporal.workflow import Turn, Verdict
from agentgraph.distributed.tenure import Tenure, in_a_line, log
from agentgraph.errors import ConflictError
from agentgraph.executors.base import Executor
from agentgraph.stores.postgres import PostgresBackend

_IN_LINE = 0.5
_SOONEST = 0.05
_ATTEMPTS_PER_TURN = 2**31  # Temporal counts attempts in 32 bits


class Lease(Tenure):
    """One attempt at a turn.

    Its epoch is the turn's number, then the attempt's: a later one always outranks an earlier one.
    """

    def __init__(
        self,
        store: Store,
        backend: PostgresBackend,
        turn: Turn,
        attempt: int,
        seconds: float,
        draining: threading.Event,
    ) -> None:
        super().__init__(seconds, draining)
        self._store = store
        self._backend = backend
        self._run_id = turn.run_id
        self._epoch = turn.number * _ATTEMPTS_PER_TURN + attempt
        self._token: int | None = None

    async def serve(self, subject: Subject) -> Verdict:
        """Take the turn. An error means that this worker could not, and that another may try."""
        run_id, executor, deps = self._run_id, Executor(), deps_for_run(subject)
        self._token = await executor.wait_for_store(
            lambda: self._backend.lease(run_id, self._epoch)
        )
        if self._token is None:
            return await executor.wait_for_store(self._verdict_from_store)
        if self.must_leave:  # `give_up` may have come too early to see the token
            await executor.wait_for_store(self.give_up)
            return Verdict("go on")
        job = verbs.take_over(subject.plan, run_id, self._token, deps, self._store, self)
        try:
            run = await job.on(executor)
        except asyncio.CancelledError:
            raise
        except BaseException as error:  # even a node's sys.exit() must end only its own run
            log.warning("Run %s stopped: %s", run_id, in_a_line(error))
            standing = await executor.wait_for_store(lambda: self._backend.standing(run_id))
            if (
                standing
                and (standing.status == "running" or (standing.wakes_at or inf) <= time.time())
                and not isinstance(error, ConflictError)
            ):
                raise
            return await executor.wait_for_store(self._verdict_from_store)
        if run.status == "running":
            return Verdict("wait", due_in=_IN_LINE) if run.record.is_in_line else Verdict("go on")
        log.info("Run %s is %s.", run_id, run.status)
        # The store knows of events that came meanwhile.
        return (
            await executor.wait_for_store(self._verdict_from_store) if run.waits else Verdict("end")
        )

    def _verdict_from_store(self) -> Verdict:
        standing = self._backend.standing(self._run_id)
        if standing is None or standing.status not in ("running", "paused", "waiting"):
            return Verdict("end")
        # Outranked. If this attempt is stale, Temporal ignores it. If not, its workflow is newer
        # than the run's last lease, and must count on from there.
        is_outranked = standing.status == "running" and standing.epoch >= self._epoch
        is_outranked |= (standing.wakes_at or inf) <= time.time() and standing.epoch > self._epoch
        due_in = standing.wakes_at and max(standing.wakes_at - time.time(), _SOONEST)
        return Verdict(
            "go on" if is_outranked else "wait", standing.epoch // _ATTEMPTS_PER_TURN, due_in
        )

    def give_up(self) -> None:
        """Lose the run as a crash would, so that cancelling its task cannot cancel the run."""
        if self._token is not None:
            self._backend.release(self._run_id, self._token)
