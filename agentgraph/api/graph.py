"""`Graph`: a table that is checked as it is built."""

from __future__ import annotations

import copy
from collections.abc import Awaitable, Callable, Mapping, Sequence
from enum import Enum
from os import PathLike
from types import NoneType
from typing import TYPE_CHECKING, Any, ClassVar, Self, TypeAlias

from agentgraph.api.runner import D, Runner
from agentgraph.api.verbs import DEFAULT_MAX_STEPS
from agentgraph.engine.context import Context
from agentgraph.errors import GraphError
from agentgraph.graph.checks import network_of
from agentgraph.graph.nodes import End, Ensure, Guard, Migration
from agentgraph.graph.plan import Plan, build_plan
from agentgraph.graph.shape import Shape
from agentgraph.state.state import S, State
from agentgraph.support.makers import bound

if TYPE_CHECKING:
    import networkx as nx

    from agentgraph.view import Picture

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


class Graph(Runner[S, D]):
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
        if not (deps is None or isinstance(deps, type) or hasattr(deps, "__origin__")):
            raise GraphError(
                f"Graph(deps=...) takes the class {type(deps).__name__}. Pass the object to run()."
            )
        self.state_type = state
        self.deps_type = deps or NoneType
        self.guards = tuple(guards)
        self.bound_deps = None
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


def _copy_table(table: Table[S, D]) -> Table[S, D]:
    return {key: dict(row) if isinstance(row, Mapping) else row for key, row in table.items()}
