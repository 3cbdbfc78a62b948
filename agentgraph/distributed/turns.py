"""One turn: lease a run, advance it for a while, and say what should follow."""

import asyncio
import logging
import threading
import time

from agentgraph.api import verbs
from agentgraph.api.run import Store
from agentgraph.distributed.subjects import Subject, deps_for_run
from agentgraph.distributed.workflow import Turn, Verdict
from agentgraph.engine.hooks import Hooks
from agentgraph.engine.signals import Suspend
from agentgraph.errors import ConflictError
from agentgraph.executors.base import Executor
from agentgraph.journal.failure import Failure
from agentgraph.journal.steps import Scope, Step
from agentgraph.stores.postgres import PostgresBackend

log = logging.getLogger("agentgraph.worker")
_ATTEMPTS_PER_TURN = 2**31  # Temporal counts attempts in 32 bits


class Tenure(Hooks):
    """One attempt at a turn. It lasts until the run stops, its time is up, or it `must_leave`.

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
        self.is_dismissed = False
        self._draining = draining
        self._store = store
        self._backend = backend
        self._run_id = turn.run_id
        self._epoch = turn.number * _ATTEMPTS_PER_TURN + attempt
        self._deadline = time.monotonic() + seconds
        self._has_stepped = False
        self._token: int | None = None

    @property
    def must_leave(self) -> bool:
        """Whether Temporal has dismissed this attempt, or the worker drains."""
        return self.is_dismissed or self._draining.is_set()

    def entering(self, scope: Scope, step: Step) -> None:
        """Hand the run back before a step, if the turn is over."""
        # Time ends no turn inside a child graph, since that would restart its caller's timeout.
        is_due = self._has_stepped and not scope.number and time.monotonic() >= self._deadline
        if self.must_leave or is_due:
            raise Suspend

    def left(self, scope: Scope, step: Step) -> None:
        """Note the progress: time ends no turn that has made none."""
        self._has_stepped = True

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
            log.warning("Run %s stopped: %s", run_id, Failure.of(error))
            standing = await executor.wait_for_store(lambda: self._backend.standing(run_id))
            if standing and standing.status == "running" and not isinstance(error, ConflictError):
                raise
            return await executor.wait_for_store(self._verdict_from_store)
        if run.status == "running":
            return Verdict("go on")
        log.info("Run %s is %s.", run_id, run.status)
        return Verdict("wait" if run.status == "paused" else "end")

    def _verdict_from_store(self) -> Verdict:
        standing = self._backend.standing(self._run_id)
        if standing is None or standing.status not in ("running", "paused"):
            return Verdict("end")
        # Outranked. If this attempt is stale, Temporal ignores it. If not, its workflow is newer
        # than the run's last lease, and must count on from there.
        is_outranked = standing.status == "running" and standing.epoch >= self._epoch
        return Verdict("go on" if is_outranked else "wait", standing.epoch // _ATTEMPTS_PER_TURN)

    def give_up(self) -> None:
        """Lose the run as a crash would, so that cancelling its task cannot cancel the run."""
        if self._token is not None:
            self._backend.release(self._run_id, self._token)
