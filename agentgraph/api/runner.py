"""The verbs of a graph, sync and async."""

from __future__ import annotations

import asyncio
import time
from collections.abc import Iterator, Mapping, Sequence
from types import NoneType
from typing import Any, Generic, TypedDict, Unpack

from typing_extensions import TypeVar

from agentgraph.api import verbs
from agentgraph.api.job import Job
from agentgraph.api.lookup import id_of, store_of
from agentgraph.api.run import Run, RunRef
from agentgraph.api.store import Store
from agentgraph.api.streams import AsyncStream, Stream, async_stream_of, stream_of
from agentgraph.api.verbs import DEFAULT_MAX_STEPS
from agentgraph.engine.drift import preview
from agentgraph.engine.executors import Executor
from agentgraph.errors import GraphError
from agentgraph.graph.plan import Plan
from agentgraph.journal.events import Listener, Turn
from agentgraph.state.state import S
from agentgraph.stores.live_status import watch
from agentgraph.stores.loading import load_record
from agentgraph.support.functions import Function
from agentgraph.support.makers import Maker
from agentgraph.support.threads import in_thread

D = TypeVar("D", default=None)


class StartOptions(TypedDict, total=False):
    """See `Graph.run`."""

    store: Store | None
    max_steps: int
    after: RunRef | None
    key: str | None
    tags: Mapping[str, str] | None
    pause_before: Sequence[Function | str]
    turn: Turn | None


class Runner(Generic[S, D]):
    """What a `Graph` can do with its `plan`."""

    plan: Plan
    deps_type: Any
    bound_deps: D | Maker | None

    def _start(
        self,
        state: S,
        deps: D | None,
        *,
        store: Store | None = None,
        max_steps: int = DEFAULT_MAX_STEPS,
        after: RunRef | None = None,
        key: str | None = None,
        tags: Mapping[str, str] | None = None,
        pause_before: Sequence[Function | str] = (),
        turn: Turn | None = None,
    ) -> Job:
        return verbs.start(
            self.plan,
            state,
            self.deps_for(deps),
            store,
            max_steps,
            after,
            key=key,
            tags=tags,
            pause_before=pause_before,
            turn=turn,
        )

    def run(
        self,
        state: S,
        *,
        deps: D | None = None,
        on_event: Listener | None = None,
        **options: Unpack[StartOptions],
    ) -> Run[S]:
        """Run until END, a pause or a wait.

        Args:
            after: An earlier run. Only what differs from its state is stored.
            key: There is one run for each graph and key. A second call gives it as it stands.
            tags: Strings to find the run by, and to make its deps from.
            pause_before: Nodes to pause before, with a question whose answer may change the state.
            turn: Its place in a thread, which agents fill in. `ConflictError` if that is taken.
        """
        return self._start(state, deps, **options).wait(on_event)

    async def arun(
        self,
        state: S,
        *,
        deps: D | None = None,
        on_event: Listener | None = None,
        **options: Unpack[StartOptions],
    ) -> Run[S]:
        """The async twin of `run`."""
        return await self._start(state, deps, **options).await_(on_event)

    def stream(
        self,
        state: S,
        *,
        deps: D | None = None,
        on_event: Listener | None = None,
        **options: Unpack[StartOptions],
    ) -> Stream[Run[S]]:
        """Like `run`, but yield the events as they happen. The stream's `run` is the run."""
        return stream_of(self._start(state, deps, **options), on_event)

    def astream(
        self,
        state: S,
        *,
        deps: D | None = None,
        on_event: Listener | None = None,
        **options: Unpack[StartOptions],
    ) -> AsyncStream[Run[S]]:
        """The async twin of `stream`."""
        return async_stream_of(self._start(state, deps, **options), on_event)

    def send(
        self,
        id: RunRef,
        name: str,
        value: Any,
        *,
        idempotency_key: str | None = None,
        deps: D | None = None,
        store: Store | None = None,
        on_event: Listener | None = None,
    ) -> Run[S]:
        """Store an event for a run, and go on with the run if it waits for it. A repeat is dropped."""
        return verbs.send(
            self.plan, id, name, value, idempotency_key, self.deps_for(deps), store
        ).wait(on_event)

    async def asend(
        self,
        id: RunRef,
        name: str,
        value: Any,
        *,
        idempotency_key: str | None = None,
        deps: D | None = None,
        store: Store | None = None,
        on_event: Listener | None = None,
    ) -> Run[S]:
        """The async twin of `send`."""
        job = verbs.send(self.plan, id, name, value, idempotency_key, self.deps_for(deps), store)
        return await job.await_(on_event)

    def wait(
        self,
        id: RunRef,
        *,
        timeout: float | None = None,
        deps: D | None = None,
        store: Store | None = None,
        on_event: Listener | None = None,
    ) -> Run[S]:
        """Wake a run as its timers and events come, until it is done or needs a person.

        After `timeout` seconds this raises `TimeoutError`, and the run waits on.
        """
        deps, store = self.deps_for(deps), store_of(self.plan, id, store)
        for seconds in self._watch(id, store, timeout):
            if seconds:
                time.sleep(seconds)
            else:
                verbs.wake(self.plan, id, deps, store).wait(on_event)
        return self.load(id, store=store)

    async def await_run(
        self,
        id: RunRef,
        *,
        timeout: float | None = None,
        deps: D | None = None,
        store: Store | None = None,
        on_event: Listener | None = None,
    ) -> Run[S]:
        """The async twin of `wait`."""
        deps, store = self.deps_for(deps), store_of(self.plan, id, store)
        watching = self._watch(id, store, timeout)
        while (seconds := await in_thread(lambda: next(watching, None))) is not None:
            if seconds:
                await asyncio.sleep(seconds)
            else:
                await verbs.wake(self.plan, id, deps, store).await_(on_event)
        return await in_thread(lambda: self.load(id, store=store))

    def _watch(self, run: RunRef, store: Store, timeout: float | None) -> Iterator[float]:
        id = id_of(self.plan, run, store)
        yield from watch(lambda: store.info(id), timeout)

    def resume(
        self,
        id: RunRef,
        answers: Mapping[str, Any],
        *,
        deps: D | None = None,
        store: Store | None = None,
        by: str | None = None,
        on_event: Listener | None = None,
    ) -> Run[S]:
        """Go on with a paused run, given answers by question id. `by` says who gave them."""
        return verbs.resume(self.plan, id, answers, by, self.deps_for(deps), store).wait(on_event)

    async def aresume(
        self,
        id: RunRef,
        answers: Mapping[str, Any],
        *,
        deps: D | None = None,
        store: Store | None = None,
        by: str | None = None,
        on_event: Listener | None = None,
    ) -> Run[S]:
        """The async twin of `resume`."""
        return await verbs.resume(self.plan, id, answers, by, self.deps_for(deps), store).await_(
            on_event
        )

    def recover(
        self,
        id: RunRef,
        *,
        deps: D | None = None,
        store: Store | None = None,
        max_steps: int | None = None,
        on_event: Listener | None = None,
    ) -> Run[S]:
        """Go on with a run that crashed, failed or was cancelled. `max_steps` replaces its limit."""
        return verbs.recover(self.plan, id, max_steps, self.deps_for(deps), store).wait(on_event)

    async def arecover(
        self,
        id: RunRef,
        *,
        deps: D | None = None,
        store: Store | None = None,
        max_steps: int | None = None,
        on_event: Listener | None = None,
    ) -> Run[S]:
        """The async twin of `recover`."""
        return await verbs.recover(self.plan, id, max_steps, self.deps_for(deps), store).await_(
            on_event
        )

    def stream_resume(
        self,
        id: RunRef,
        answers: Mapping[str, Any],
        *,
        deps: D | None = None,
        store: Store | None = None,
        by: str | None = None,
        on_event: Listener | None = None,
    ) -> Stream[Run[S]]:
        """`resume` as a stream."""
        return stream_of(
            verbs.resume(self.plan, id, answers, by, self.deps_for(deps), store), on_event
        )

    def astream_resume(
        self,
        id: RunRef,
        answers: Mapping[str, Any],
        *,
        deps: D | None = None,
        store: Store | None = None,
        by: str | None = None,
        on_event: Listener | None = None,
    ) -> AsyncStream[Run[S]]:
        """The async twin of `stream_resume`."""
        return async_stream_of(
            verbs.resume(self.plan, id, answers, by, self.deps_for(deps), store), on_event
        )

    def stream_recover(
        self,
        id: RunRef,
        *,
        deps: D | None = None,
        store: Store | None = None,
        max_steps: int | None = None,
        on_event: Listener | None = None,
    ) -> Stream[Run[S]]:
        """`recover` as a stream."""
        return stream_of(
            verbs.recover(self.plan, id, max_steps, self.deps_for(deps), store), on_event
        )

    def astream_recover(
        self,
        id: RunRef,
        *,
        deps: D | None = None,
        store: Store | None = None,
        max_steps: int | None = None,
        on_event: Listener | None = None,
    ) -> AsyncStream[Run[S]]:
        """The async twin of `stream_recover`."""
        return async_stream_of(
            verbs.recover(self.plan, id, max_steps, self.deps_for(deps), store), on_event
        )

    def fork(
        self,
        id: RunRef,
        *,
        at: int,
        changes: Mapping[str, Any] | None = None,
        deps: D | None = None,
        store: Store | None = None,
        on_event: Listener | None = None,
    ) -> Run[S]:
        """A new run that begins with `steps[at]` of another, with `changes` to its state's fields.

        A fork inherits no approval: from behind a guard, it begins at the guard's node instead.
        """
        return verbs.fork(self.plan, id, at, changes or {}, self.deps_for(deps), store).wait(
            on_event
        )

    async def afork(
        self,
        id: RunRef,
        *,
        at: int,
        changes: Mapping[str, Any] | None = None,
        deps: D | None = None,
        store: Store | None = None,
        on_event: Listener | None = None,
    ) -> Run[S]:
        """The async twin of `fork`."""
        return await verbs.fork(
            self.plan, id, at, changes or {}, self.deps_for(deps), store
        ).await_(on_event)

    def replay(self, run: Run[Any], *, deps: D | None = None) -> Run[S]:
        """Run today's code on a run's recorded effects and answers. No effect takes place.

        Raises `ReplayError` where the two first part. `deps` are needed only by nodes that use them
        outside an effect.
        """
        from agentgraph.replay.replay import Replay

        __tracebackhide__ = True
        return Replay(run, self.plan).wait(self.deps_for(deps, absent=True))

    async def areplay(self, run: Run[Any], *, deps: D | None = None) -> Run[S]:
        """The async twin of `replay`."""
        from agentgraph.replay.replay import Replay

        __tracebackhide__ = True
        return await Replay(run, self.plan).on(Executor(), self.deps_for(deps, absent=True))

    def load(self, id: RunRef, *, store: Store | None = None) -> Run[S]:
        """A stored run with its typed state. `DriftError` if this code could not go on with it."""
        store = store_of(self.plan, id, store)
        record = load_record(store.backend, id_of(self.plan, id, store))
        preview(self.plan, record, self.bound_deps)
        return Run(record, store, self.plan.drafts.whole)

    def deps_for(self, given: Any, inherited: Any = None, *, absent: bool = False) -> Any:
        """The deps that a run gets: those `given`, else the bound ones, else a parent node's."""
        deps = next((d for d in (given, self.bound_deps) if d is not None), None)
        if deps is not None or self.deps_type is NoneType:
            return deps
        if inherited is not None:
            return inherited
        if absent:
            from agentgraph.replay.missing_deps import Absent

            return Absent(self.deps_type)
        name = self.deps_type.__name__
        raise GraphError(
            f"The graph {self.plan.shape.name} needs deps. "
            f"Pass deps={name}(...), or use graph.bind({name}(...))."
        )
