"""`Graph`: a checked table, and the verbs that run it."""

from __future__ import annotations

import copy
from collections.abc import Awaitable, Callable, Mapping, Sequence
from enum import Enum
from os import PathLike
from types import NoneType
from typing import TYPE_CHECKING, Any, ClassVar, Generic, Self, TypeAlias

from typing_extensions import TypeVar

from agentgraph.api import verbs
from agentgraph.api.locating import locate
from agentgraph.api.run import Run, RunRef, Store
from agentgraph.api.streams import AsyncStream, Stream, async_events_of, events_of
from agentgraph.api.verbs import DEFAULT_MAX_STEPS
from agentgraph.engine.context import Context
from agentgraph.engine.drift import catch_up_all
from agentgraph.errors import GraphError
from agentgraph.executors.base import Executor
from agentgraph.graph.nodes import End, Guard, Migration
from agentgraph.graph.plan import Plan, build_plan
from agentgraph.graph.shape import Shape
from agentgraph.journal.events import Listener
from agentgraph.state.base import S, State
from agentgraph.stores.loading import load_record

if TYPE_CHECKING:
    from agentgraph.view import Picture

D = TypeVar("D", default=None)
Label: TypeAlias = str | Enum | None
NodeFunction: TypeAlias = (
    Callable[[S], Label | Awaitable[Label]] | Callable[[S, Context[D]], Awaitable[Label]]
)
Table: TypeAlias = dict[
    NodeFunction[S, D],
    NodeFunction[S, D] | End | dict[Label | type[Exception], NodeFunction[S, D] | End],
]

# For the habits that other frameworks teach.
_INSTEAD = {
    "invoke": "Use graph.run(state)",
    "ainvoke": "Use await graph.arun(state)",
    "compile": "It is ready to run as it is built",
    **dict.fromkeys(["add_node", "add_edge"], "Edit graph.table, and build a new Graph from that"),
}
# Called with every graph that this process builds. Edge coverage listens here.
build_observers: list[Callable[[Plan], None]] = []


class Graph(Generic[S, D]):
    """A state machine over `state`, proved sound as it is built. The first row is the start.

    `deps` is the type of the live objects that nodes find in `ctx.deps`. `name` labels its runs.
    Every verb takes `on_event`, which is called with each event once it is stored.
    """

    DEFAULT_MAX_STEPS: ClassVar[int] = DEFAULT_MAX_STEPS

    def __init__(
        self,
        state: type[S],
        table: Table[S, D],
        *,
        deps: Callable[..., D] | None = None,
        guards: Sequence[Guard] = (),
        migrations: Sequence[Migration] = (),
        name: str | None = None,
    ) -> None:
        if not (isinstance(state, type) and issubclass(state, State)):
            raise GraphError(f"A graph's state is a subclass of agentgraph.State, not {state!r}.")
        if not isinstance(table, Mapping):
            raise GraphError("A graph's table is a dict, such as {first: second, second: END}.")
        if not (deps is None or isinstance(deps, type) or hasattr(deps, "__origin__")):
            raise GraphError(
                f"Graph(deps=...) takes the class {type(deps).__name__}. Pass the object to run()."
            )
        self.state_type = state
        self.deps_type: Any = deps or NoneType
        self.guards = tuple(guards)
        self.bound_deps: D | None = None
        self._table = _copy_table(table)
        self.plan = build_plan(
            name or state.__name__, state, table, self.deps_type, self.guards, migrations
        )
        for observer in build_observers:
            observer(self.plan)

    @property
    def table(self) -> Table[S, D]:
        """A copy of the table, to change and build another graph from."""
        return _copy_table(self._table)

    @property
    def shape(self) -> Shape:
        """Its name, nodes, edges and guards as plain data."""
        return self.plan.shape

    def bind(self, deps: D) -> Self:
        """This graph with deps of its own, for callers that pass none, such as the command line."""
        bound = copy.copy(self)
        bound.bound_deps = deps
        return bound

    def draw(self, path: str | PathLike[str] | None = None) -> Picture:
        """The graph's picture, saved if there is a `path`, by its suffix."""
        from agentgraph.view import draw_graph

        return draw_graph(self.shape, path)

    def _repr_svg_(self) -> str:
        return self.draw().svg

    if not TYPE_CHECKING:  # so that type checkers still find a misspelt name

        def __getattr__(self, name: str) -> Any:
            if name in _INSTEAD:
                raise AttributeError(f"A Graph has no {name}. {_INSTEAD[name]}.")
            return object.__getattribute__(self, name)

    def __repr__(self) -> str:
        return f"<Graph {self.shape.name}: {', '.join(self.shape.nodes)}>"

    def run(
        self,
        state: S,
        *,
        deps: D | None = None,
        store: Store | None = None,
        max_steps: int = DEFAULT_MAX_STEPS,
        after: RunRef | None = None,
        on_event: Listener | None = None,
    ) -> Run[S]:
        """Run until END or a pause. With `after`, only what differs from that run's state is stored."""
        return verbs.start(self.plan, state, self.deps_for(deps), store, max_steps, after).wait(
            on_event
        )

    async def arun(
        self,
        state: S,
        *,
        deps: D | None = None,
        store: Store | None = None,
        max_steps: int = DEFAULT_MAX_STEPS,
        after: RunRef | None = None,
        on_event: Listener | None = None,
    ) -> Run[S]:
        """The async twin of `run`."""
        return await verbs.start(
            self.plan, state, self.deps_for(deps), store, max_steps, after
        ).await_(on_event)

    def stream(
        self,
        state: S,
        *,
        deps: D | None = None,
        store: Store | None = None,
        max_steps: int = DEFAULT_MAX_STEPS,
        after: RunRef | None = None,
        on_event: Listener | None = None,
    ) -> Stream[Run[S]]:
        """Like `run`, but yield the events as they happen. The stream's `run` is the run."""
        job = verbs.start(self.plan, state, self.deps_for(deps), store, max_steps, after)
        return Stream(events_of(job, on_event), lambda: job.run)

    def astream(
        self,
        state: S,
        *,
        deps: D | None = None,
        store: Store | None = None,
        max_steps: int = DEFAULT_MAX_STEPS,
        after: RunRef | None = None,
        on_event: Listener | None = None,
    ) -> AsyncStream[Run[S]]:
        """The async twin of `stream`."""
        job = verbs.start(self.plan, state, self.deps_for(deps), store, max_steps, after)
        return AsyncStream(async_events_of(job, on_event), lambda: job.run)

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
        from agentgraph.replay.hooks import Replay

        __tracebackhide__ = True
        return Replay(run, self.plan).wait(self.deps_for(deps, absent=True))

    async def areplay(self, run: Run[Any], *, deps: D | None = None) -> Run[S]:
        """The async twin of `replay`."""
        from agentgraph.replay.hooks import Replay

        __tracebackhide__ = True
        return await Replay(run, self.plan).on(Executor(), self.deps_for(deps, absent=True))

    def load(self, id: RunRef, *, store: Store | None = None) -> Run[S]:
        """A stored run with its typed state. `DriftError` if this code could not go on with it."""
        run_id, store = locate(id, store)
        record = load_record(store.backend, run_id)
        for change in catch_up_all(self.plan, record, self.bound_deps)[1]:
            record.preview(change)
        return Run(record, store, self.plan.drafts.whole)

    def deps_for(self, given: Any, inherited: Any = None, *, absent: bool = False) -> Any:
        """The deps that a run gets: those `given`, else the bound ones, else a parent node's."""
        deps = next((d for d in (given, self.bound_deps) if d is not None), None)
        if deps is not None or self.deps_type is NoneType:
            return deps
        if inherited is not None:
            return inherited
        if absent:
            from agentgraph.replay.absent import Absent

            return Absent(self.deps_type)
        name = self.deps_type.__name__
        raise GraphError(
            f"The graph {self.shape.name} needs deps. Pass deps={name}(...), or use graph.bind({name}(...))."
        )


def _copy_table(table: Table[S, D]) -> Table[S, D]:
    return {key: dict(row) if isinstance(row, Mapping) else row for key, row in table.items()}
