"""The job that advances one run of a graph: open it, take steps until it stops, and let it go."""

from __future__ import annotations

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import AsyncExitStack, suppress
from functools import partial
from typing import Any

from agentgraph.api.forms import BaseJob
from agentgraph.api.run import Run
from agentgraph.api.store import Store
from agentgraph.engine.drift import catch_up_all, preview
from agentgraph.engine.executors import Executor, InlineExecutor
from agentgraph.engine.hooks import NO_HOOKS, Hooks
from agentgraph.engine.loop import run as advance
from agentgraph.engine.session import Session
from agentgraph.engine.signals import Halt
from agentgraph.errors import AgentGraphError, ConflictError
from agentgraph.graph.plan import Plan
from agentgraph.journal.events import RunResumed, RunStopped, StateChanged, Stored
from agentgraph.journal.fold import Record
from agentgraph.state.patch import diff
from agentgraph.stores.base import ENDED
from agentgraph.stores.live_status import Polling
from agentgraph.stores.loading import load_mail
from agentgraph.support.makers import Maker, ManagedDeps

Opening = Callable[["Job", Session], Awaitable[Any]]
"""Creates or claims a run, and gives the state to go on from, or None if it is not to go on."""


class Job(BaseJob[Run[Any]]):
    """Advances a run until it stops. Verbs differ only in their `opening`.

    An opening may set `refusal`, which gives an error to raise once the run has stopped, if any.
    """

    def __init__(
        self,
        plan: Plan,
        deps: Any,
        store: Store,
        run_id: str,
        opening: Opening,
        hooks: Hooks = NO_HOOKS,
    ) -> None:
        self.plan = plan
        self.deps = deps
        self.store = store
        self.run_id = run_id
        self.opening = opening
        self.hooks = hooks
        self.refusal: Callable[[Record], Exception | None] | None = None
        self.is_run_by_worker = False  # then it waits for nothing, since the worker will come back
        self._resources: AsyncExitStack | None = None
        self._session: Session | None = None
        self._is_new = False
        self._run: Run[Any] | None = None

    @property
    def run(self) -> Run[Any] | None:
        """The run, once this call has begun to advance it."""
        if self._session and (self._run is None or self._run.recent is not self._session.record):
            self._run = Run(self._session.record, self.store, self.plan.drafts.whole, self._is_new)
        return self._run

    @property
    def needs_loop(self) -> bool:
        return self.plan.needs_loop or isinstance(self.deps, Maker)

    async def make_deps(self, session: Session, tags: dict[str, str]) -> None:
        """If the deps come from `bind(make=...)`, make them. They are closed when the job ends."""
        if isinstance(self.deps, Maker):
            self._resources = AsyncExitStack()
            self.deps = await self._resources.enter_async_context(
                self.deps.made(tags, session.invoke)
            )

    async def go_on(self, session: Session, *events: Stored, max_steps: int | None = None) -> Any:
        """Bring a claimed run up to today's code, add `events`, and give its state."""
        refuse_backtest(session.record, session)
        await self.make_deps(session, session.record.start.tags)
        state, changes = catch_up_all(self.plan, session.record, self.deps)
        for event in (
            *changes,
            *events,
            RunResumed(max_steps=max_steps or session.record.max_steps),
        ):
            session.add(event)
        session.writer.scheduled = self.is_run_by_worker
        return state

    async def go_on_if_due(self, session: Session) -> Any:
        """`go_on` with a claimed run that is running, or that the clock or an event wakes."""
        record = session.record
        if record.status not in ENDED and await session.use_store(session.read_own_cancel):
            await stop(session, RunStopped(status="cancelled"))
            return None
        if record.waiting:
            await session.collect_mail()
        if record.status == "running" or record.is_due(self.hooks.now()):
            session.was_queued = self.is_run_by_worker and record.status == "running"
            return await self.go_on(session)
        return None

    async def wake(self, session: Session) -> Any:
        """The opening that takes a run up if it is due. One that someone else has is left to them."""
        try:
            await session.claim()
        except ConflictError:
            session.record = await session.load(session.run_id)
            return None
        return await self.go_on_if_due(session)

    async def on(self, executor: Executor) -> Run[Any]:
        """Open the run and advance it, again if an event or a deadline came meanwhile."""
        try:
            session = await self._run_session(executor, self.opening)
            # Check again for events that arrived while we held the run.
            while session.record.waiting and session.has_owned and await self._is_due(session):
                session = await self._run_session(executor, Job.wake)
            if self.refusal and (refusal := self.refusal(session.record)):
                raise refusal
        except BaseException as error:
            self.put_run_on(error)
            if self._resources:
                await self._resources.__aexit__(type(error), error, error.__traceback__)
            raise
        if self._resources:
            await self._resources.aclose()
        assert self.run is not None
        return self.run

    async def _run_session(self, executor: Executor, opening: Opening) -> Session:
        session = Session(self.store.backend, executor, self.run_id, self.hooks)
        try:
            state = await opening(self, session)
            self._session, self.run_id = session, session.run_id
            self._is_new |= session.has_created
            if state is not None and session.record.is_in_line:
                state = await self._wait_in_line(session, state)
            if state is not None:
                await advance(session, self.plan, state, self.deps)
            else:
                await session.let_rest()
                preview(self.plan, session.record)
        except BaseException as error:
            await session.release_after(error)
            is_interrupted = isinstance(error, asyncio.CancelledError | KeyboardInterrupt)
            if is_interrupted and session.has_owned and session.record.is_in_line:
                await session.wind_up(partial(self._leave_line, session.run_id), error)
            raise
        await session.release_after(None)
        return session

    async def _wait_in_line(self, session: Session, state: Any) -> Any:
        """Wait for the turns before this one in its thread, and give the state to begin with.

        A worker does not wait. It gets None, and comes back later.
        """
        polling, top, drafts = Polling(longest=0.1), session.record.top, self.plan.drafts
        assert isinstance(self.deps, ManagedDeps) and self.deps.first_state
        first_state = partial(self.deps.first_state, state, self.store)
        while (joined := await session.use_store(first_state)) is None:
            if await session.is_cancelled():
                return state
            if self.is_run_by_worker:
                return None
            await asyncio.sleep(polling.pause())
        if await session.is_cancelled():
            return state
        joined, document = drafts.adopt(joined)
        details = drafts.detail_changes(state, joined, top.details)
        session.add(StateChanged(patch=list(diff(top.state, document, [])), details=details))
        return joined

    def _leave_line(self, id: str) -> None:
        """Cancel a turn whose caller has stopped waiting for it, unless it is too late for that."""
        if not self.is_run_by_worker:
            with suppress(AgentGraphError):
                self.store.cancel(id, at_rest=True)

    async def _is_due(self, session: Session) -> bool:
        record = session.record
        if self.is_run_by_worker:
            return False
        if session.writer.cancel_requested or record.is_due(self.hooks.now()):
            return True
        if not any(question.event for question in record.waits):
            return False
        return bool(await session.use_store(lambda: load_mail(session.backend, record)))

    def submit(self) -> str:
        """Only open the run, and leave its steps to workers. Gives its id."""
        return open_only(self.store, self.run_id, partial(self.opening, self))


def refuse_backtest(record: Record, session: Session) -> None:
    """Raise if `session` would take a backtest's run into the real world, or a real run out of it."""
    if record.start.is_backtest != session.hooks.is_backtest:
        raise ConflictError(
            f"Run {record.id} is a backtest's, and its effects never took place. Start a new run."
            if record.start.is_backtest
            else f"Run {record.id} is real, so a backtest cannot go on with it."
        )


async def stop(session: Session, event: RunStopped) -> None:
    """End a claimed run without running any of its code."""
    session.add(event)
    try:
        await session.flush(sync=True)
    except Halt as halt:
        raise halt.error from None


def open_only(store: Store, run_id: str, opening: Callable[[Session], Awaitable[Any]]) -> str:
    """Store what `opening` adds and take no step, so that workers can go on with the run."""
    session = Session(store.backend, executor := InlineExecutor(), run_id)
    session.for_workers = True

    async def open_run() -> None:
        state = await opening(session)
        if session.has_created:
            session.keep_turn(state)

    try:
        executor.run(open_run())
        if session.has_owned:
            session.writer.scheduled = True
            session.store_now()
    finally:
        session.release()
    return session.run_id
