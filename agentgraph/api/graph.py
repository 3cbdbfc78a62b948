"""`Graph`: a table that is checked as it is built, and the verbs that run it."""

from __future__ import annotations

import copy
from collections.abc import Awaitable, Callable, Mapping, Sequence
from enum import Enum
from os import PathLike
from types import NoneType
from typing import TYPE_CHECKING, Any, ClassVar, Generic, Self, TypeAlias

from typing_extensions import TypeVar

from agentgraph.api import verbs
from agentgraph.api.forms import BaseJob, astreaming, awaitable, blocking, streaming
from agentgraph.api.run import Run, RunRef
from agentgraph.api.store import Store
from agentgraph.api.verbs import DEFAULT_MAX_STEPS
from agentgraph.engine.context import Context
from agentgraph.errors import GraphError
from agentgraph.graph.checks import network_of
from agentgraph.graph.nodes import End, Ensure, Guard, Migration, node_options
from agentgraph.graph.plan import Plan, build_plan
from agentgraph.graph.shape import Shape
from agentgraph.journal.events import Listener
from agentgraph.state.state import S, State
from agentgraph.support.functions import Function, defining_function, name_of
from agentgraph.support.makers import Maker, bound, check_deps_type

if TYPE_CHECKING:
    import networkx as nx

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
build_observers: list[Callable[[Plan], object]] = []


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
        guards: Sequence[Guard | Ensure] = (),
        migrations: Sequence[Migration] = (),
        name: str | None = None,
    ) -> None:
        if not (isinstance(state, type) and issubclass(state, State)):
            raise GraphError(f"A graph's state is a subclass of agentgraph.State, not {state!r}.")
        if not isinstance(table, Mapping):
            raise GraphError("A graph's table is a dict, such as {first: second, second: END}.")
        check_deps_type("Graph", deps)
        self.state_type = state
        self.deps_type: Any = deps or NoneType
        self.guards = tuple(guards)
        self.bound_deps: D | Maker | None = None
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

    def bind(
        self, deps: D | None = None, *, make: Callable[[dict[str, str]], Any] | None = None
    ) -> Self:
        """This graph with deps of its own, for callers that pass none, such as workers.

        `make` makes them from a run's tags, whenever that run is started or taken up. It may be
        async, and may give a context manager.
        """
        twin = copy.copy(self)
        twin.bound_deps = bound(deps, make)
        return twin

    # Each verb is a method that builds its job. The forms that users call are made from that.

    def _run(
        self,
        state: S,
        *,
        deps: D | None = None,
        on_event: Listener | None = None,
        store: Store | None = None,
        max_steps: int = DEFAULT_MAX_STEPS,
        after: RunRef | None = None,
        key: str | None = None,
        tags: Mapping[str, str] | None = None,
        pause_before: Sequence[Function | str] = (),
    ) -> BaseJob[Run[S]]:
        """Run until END, a pause or a wait.

        Args:
            after: An earlier run. Only what differs from its state is stored.
            key: There is one run for each graph and key. A second call gives it as it stands.
            tags: Strings to find the run by, and to make its deps from.
            pause_before: Nodes to pause before, with a question whose answer may change the state.
        """
        job = verbs.start(
            self.plan,
            state,
            self.deps_for(deps),
            store,
            max_steps,
            after,
            key=key,
            tags=tags,
            pause_before=pause_before,
        )
        return job.with_listener(on_event)

    run, arun = blocking(_run), awaitable(_run)
    stream, astream = streaming(_run, "stream"), astreaming(_run, "astream")

    def _send(
        self,
        id: RunRef,
        name: str,
        value: Any,
        *,
        idempotency_key: str | None = None,
        deps: D | None = None,
        store: Store | None = None,
        on_event: Listener | None = None,
    ) -> BaseJob[Run[S]]:
        """Store an event for a run, and go on with the run if it waits for it. A repeat is dropped."""
        job = verbs.send(self.plan, id, name, value, idempotency_key, self.deps_for(deps), store)
        return job.with_listener(on_event)

    send, asend = blocking(_send), awaitable(_send)

    def _wait(
        self,
        id: RunRef,
        *,
        timeout: float | None = None,
        deps: D | None = None,
        store: Store | None = None,
        on_event: Listener | None = None,
    ) -> BaseJob[Run[S]]:
        """Wake a run as its timers and events come, until it is done or needs a person.

        After `timeout` seconds this raises `TimeoutError`, and the run waits on.
        """
        job = verbs.Wait(self.plan, id, timeout, self.deps_for(deps), store)
        return job.with_listener(on_event)

    wait, await_run = blocking(_wait), awaitable(_wait, "await_run")

    def _resume(
        self,
        id: RunRef,
        answers: Mapping[str, Any],
        *,
        deps: D | None = None,
        store: Store | None = None,
        by: str | None = None,
        on_event: Listener | None = None,
    ) -> BaseJob[Run[S]]:
        """Go on with a paused run, given answers by question id. `by` says who gave them."""
        job = verbs.resume(self.plan, id, answers, by, self.deps_for(deps), store)
        return job.with_listener(on_event)

    resume, aresume = blocking(_resume), awaitable(_resume)
    stream_resume, astream_resume = streaming(_resume), astreaming(_resume)

    def _recover(
        self,
        id: RunRef,
        *,
        deps: D | None = None,
        store: Store | None = None,
        max_steps: int | None = None,
        on_event: Listener | None = None,
    ) -> BaseJob[Run[S]]:
        """Go on with a run that crashed, failed or was cancelled. `max_steps` replaces its limit."""
        job = verbs.recover(self.plan, id, max_steps, self.deps_for(deps), store)
        return job.with_listener(on_event)

    recover, arecover = blocking(_recover), awaitable(_recover)
    stream_recover, astream_recover = streaming(_recover), astreaming(_recover)

    def _fork(
        self,
        id: RunRef,
        *,
        at: int,
        changes: Mapping[str, Any] | None = None,
        deps: D | None = None,
        store: Store | None = None,
        on_event: Listener | None = None,
    ) -> BaseJob[Run[S]]:
        """A new run that begins with `steps[at]` of another, with `changes` to its state's fields.

        A fork inherits no approval: from behind a guard, it begins at the guard's node instead.
        """
        job = verbs.fork(self.plan, id, at, changes or {}, self.deps_for(deps), store)
        return job.with_listener(on_event)

    fork, afork = blocking(_fork), awaitable(_fork)

    def _replay(self, run: Run[Any], *, deps: D | None = None) -> BaseJob[Run[S]]:
        """Run today's code on a run's recorded effects and answers. No effect takes place.

        Raises `ReplayError` where the two first part. `deps` are needed only by nodes that use them
        outside an effect.
        """
        from agentgraph.replay.replay import Replay, ReplayJob

        return ReplayJob(Replay(run, self.plan), self.deps_for(deps, absent=True))

    replay, areplay = blocking(_replay), awaitable(_replay)

    def load(self, id: RunRef, *, store: Store | None = None) -> Run[S]:
        """A stored run with its typed state. `DriftError` if this code could not go on with it."""
        return verbs.load(self.plan, id, self.bound_deps, store)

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

    def to_networkx(self) -> nx.MultiDiGraph[str]:
        """Its nodes and "END", with each edge under its label and marked if it is `on_error`."""
        return network_of(self.shape)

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


class _Rows(dict[Any, Any]):
    """A table that says so if it is asked for a node's namesake from another module."""

    def __missing__(self, key: Any) -> Any:
        for node in self if callable(key) else ():
            own = node_options(node).fn
            if name_of(own) == name_of(key) and _path_of(own) != _path_of(key):
                raise KeyError(f"This table has {_path_of(own)}, not {_path_of(key)}. Import that.")
        raise KeyError(key)


def _path_of(fn: Function) -> str:
    return f"{defining_function(fn).__module__}.{name_of(fn)}"


def _copy_table(table: Table[S, D]) -> Table[S, D]:
    return _Rows(
        {key: dict(row) if isinstance(row, Mapping) else row for key, row in table.items()}
    )
