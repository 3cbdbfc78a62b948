"""One call of a verb, on whichever host suits its caller."""

from __future__ import annotations

from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import Any

from agentgraph.api.run import Run
from agentgraph.api.store import Store
from agentgraph.graph.plan import Plan
from agentgraph.runtime.detached import DetachedHost
from agentgraph.runtime.driver import DrivenHost, InlineHost
from agentgraph.runtime.execution import Execution
from agentgraph.runtime.hosts import Host, Listener
from agentgraph.runtime.world import REAL_WORLD, World
from agentgraph.runtime.writer import Writer


class Job:
    """One call of a verb. `opening` creates or claims the run, and gives the state to go on from."""

    def __init__(
        self,
        plan: Plan,
        deps: Any,
        store: Store,
        run_id: str,
        opening: Callable[[Writer], Awaitable[Any]],
        world: World = REAL_WORLD,
    ) -> None:
        self.plan = plan
        self.deps = deps
        self.store = store
        self.run_id = run_id
        self.opening = opening
        self.world = world
        self._writer: Writer | None = None
        self._run: Run[Any] | None = None

    @property
    def run(self) -> Run[Any] | None:
        """The run, once this call has begun to advance it."""
        if self._writer and (self._run is None or self._run.record is not self._writer.record):
            self._run = Run(self._writer.record, self.store, self.plan.drafts.whole)
        return self._run

    async def on(self, host: Host) -> Run[Any]:
        """Do the job."""
        writer = Writer(self.store.backend, host, self.run_id)
        try:
            state = await self.opening(writer)
            self._writer = writer
            await Execution(writer, self.world).run(self.plan, state, self.deps)
        except BaseException as error:
            self.mark(error)
            await writer.release_after(error)
            raise
        await writer.release_after(None)
        assert self.run is not None
        return self.run

    def wait(self, listener: Listener | None = None) -> Run[Any]:
        """Do the job for a sync caller."""
        host = DrivenHost(listener) if self.plan.needs_loop else InlineHost(listener)
        try:
            return host.run(self.on(host))
        except BaseException as error:
            self.mark(error)
            raise

    async def await_(self, listener: Listener | None = None) -> Run[Any]:
        """Do the job for an async caller. A listener is called on the caller's loop."""
        if self.plan.needs_loop or listener:
            return await self.on(Host(listener))
        host = DetachedHost()
        try:
            return await host.run_in_thread(self.on(host))
        except BaseException as error:
            self.mark(error)
            raise

    def mark(self, error: BaseException) -> None:
        """Put the run on the exception that ended it."""
        if run := self.run:
            with suppress(AttributeError):
                object.__setattr__(error, "run", run)


def open_only(store: Store, run_id: str, opening: Callable[[Writer], Awaitable[Any]]) -> None:
    """Store what `opening` adds and take no step, so that another owner can go on with the run."""
    writer = Writer(store.backend, host := InlineHost(), run_id)

    async def open_run() -> None:
        await opening(writer)

    try:
        host.run(open_run())
        writer.store_now()
    finally:
        writer.release()
