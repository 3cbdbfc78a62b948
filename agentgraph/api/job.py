"""One call of a verb, on whichever executor suits its caller."""

from __future__ import annotations

from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import Any

from agentgraph.api.run import Run, Store
from agentgraph.engine.hooks import NO_HOOKS, Hooks
from agentgraph.engine.loop import run as advance
from agentgraph.engine.session import Session
from agentgraph.executors.base import Executor
from agentgraph.executors.detached import DetachedExecutor
from agentgraph.executors.sync import DrivenExecutor, InlineExecutor
from agentgraph.graph.plan import Plan
from agentgraph.journal.events import Listener


class Job:
    """One call of a verb. `opening` creates or claims the run, and gives the state to go on from."""

    def __init__(
        self,
        plan: Plan,
        deps: Any,
        store: Store,
        run_id: str,
        opening: Callable[[Session], Awaitable[Any]],
        hooks: Hooks = NO_HOOKS,
    ) -> None:
        self.plan = plan
        self.deps = deps
        self.store = store
        self.run_id = run_id
        self.opening = opening
        self.hooks = hooks
        self._session: Session | None = None
        self._run: Run[Any] | None = None

    @property
    def run(self) -> Run[Any] | None:
        """The run, once this call has begun to advance it."""
        if self._session and (self._run is None or self._run.record is not self._session.record):
            self._run = Run(self._session.record, self.store, self.plan.drafts.whole)
        return self._run

    async def on(self, executor: Executor) -> Run[Any]:
        """Do the job."""
        session = Session(self.store.backend, executor, self.run_id, self.hooks)
        try:
            state = await self.opening(session)
            self._session = session
            await advance(session, self.plan, state, self.deps)
        except BaseException as error:
            self.mark(error)
            await session.release_after(error)
            raise
        await session.release_after(None)
        assert self.run is not None
        return self.run

    def wait(self, listener: Listener | None = None) -> Run[Any]:
        """Do the job for a sync caller."""
        executor = DrivenExecutor(listener) if self.plan.needs_loop else InlineExecutor(listener)
        try:
            return executor.run(self.on(executor))
        except BaseException as error:
            self.mark(error)
            raise

    async def await_(self, listener: Listener | None = None) -> Run[Any]:
        """Do the job for an async caller. A listener is called on the caller's loop."""
        if self.plan.needs_loop or listener:
            return await self.on(Executor(listener))
        executor = DetachedExecutor()
        try:
            return await executor.run_in_thread(self.on(executor))
        except BaseException as error:
            self.mark(error)
            raise

    def mark(self, error: BaseException) -> None:
        """Put the run on the exception that ended it."""
        if run := self.run:
            with suppress(AttributeError):
                object.__setattr__(error, "run", run)


def open_only(store: Store, run_id: str, opening: Callable[[Session], Awaitable[Any]]) -> None:
    """Store what `opening` adds and take no step, so that another owner can go on with the run."""
    session = Session(store.backend, executor := InlineExecutor(), run_id)

    async def open_run() -> None:
        await opening(session)

    try:
        executor.run(open_run())
        session.store_now()
    finally:
        session.release()
