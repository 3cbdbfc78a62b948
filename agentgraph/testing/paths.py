"""Ways through a graph: `run_graph` takes one, and `covering_routes` lists enough for every edge."""

from collections.abc import Mapping
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

from agentgraph import Graph, GraphError, Run
from agentgraph.agent import AgentDeps
from agentgraph.api import verbs
from agentgraph.engine.signals import Stop
from agentgraph.graph.nodes import Planned
from agentgraph.graph.plan import Plan
from agentgraph.graph.shape import Edge
from agentgraph.journal.steps import Scope, Step
from agentgraph.state.state import S
from agentgraph.support.functions import Function
from agentgraph.testing.given import GivenHooks, InTurn, OwnDeps, as_failure, finish


def run_graph(
    graph: Graph[S, Any],
    state: S,
    *,
    start: Function | str | None = None,
    stop_before: Function | str | None = None,
    deps: Any = None,
    answers: Mapping[str, Any] | None = None,
    effects: Mapping[str, Any] | None = None,
    events: Mapping[str, Any] | None = None,
    winner: str | InTurn | None = None,
    error: Exception | None = None,
) -> Run[S]:
    """Run a graph from the node `start`, until an edge leads to the node `stop_before`.

    A run that stops there is `cancelled`. The other options are those of `run_node`.
    """
    __tracebackhide__ = True
    plan = plan_of(graph)
    # Bound deps are often the real ones, which a mistyped key in `effects` must not reach.
    unbound = graph if graph.deps_type is AgentDeps else graph.bind(None)
    deps = unbound.deps_for(deps, absent=True)
    hooks = _StoppingHooks(
        answers, effects, events, OwnDeps(deps, graph.deps_type, may_lack=True), winner
    )
    hooks.stop_before = None if stop_before is None else plan.name_of(stop_before)
    node = None if start is None else plan.name_of(start)
    job = verbs.start(plan, state, deps, None, node=node, error=as_failure(error), hooks=hooks)
    return finish(hooks, job.wait)


def plan_of(graph: Graph[Any, Any]) -> Plan:
    """The graph's plan. Raises if it is no `Graph`."""
    if not isinstance(graph, Graph):
        raise GraphError(
            f"This takes a Graph, not a {type(graph).__name__}. For an agent, pass agent.graph."
        )
    return graph.plan


class _StoppingHooks(GivenHooks):
    stop_before: str | None = None

    def entering(self, scope: Scope, step: Step, fn: Function) -> None:
        # Not at the first step, so that a test can go once round a loop.
        if step.node == self.stop_before and step.index and not scope.address:
            raise Stop


_END = "END"


@dataclass(frozen=True, repr=False)
class Route:
    """A way through a graph. Its `str` makes a good test id."""

    edges: tuple[Edge, ...]

    @classmethod
    def of(cls, run: Run[Any]) -> "Route":
        """The way that a run went."""
        return cls(tuple(Edge(s.node, s.edge, s.target, s.error is not None) for s in run.steps))

    @property
    def path(self) -> list[str]:
        """Its nodes, as `run.path` lists them."""
        return [edge.source for edge in self.edges]

    def labels(self, node: str) -> list[str | None]:
        """The label that `node` returns at each of its visits."""
        return [edge.label for edge in self.edges if edge.source == node]

    def __repr__(self) -> str:
        return "-".join(f"{e.source}:{e.label}" if e.label else e.source for e in self.edges)


def covering_routes(graph: Planned) -> list[Route]:
    """Routes from the start to END that together take every edge, none of them needless.

    They follow from the table alone, so the data that would take one may not exist.
    """
    import networkx as nx

    shape = graph.plan.shape
    network: nx.DiGraph[str] = nx.DiGraph()
    # Reversed, so that of two edges between the same nodes the first is kept.
    network.add_edges_from((e.source, e.target or _END, {"edge": e}) for e in reversed(shape.edges))

    def shortest(source: str, target: str) -> list[Edge]:
        nodes = nx.shortest_path(network, source, target)
        return [network.edges[hop]["edge"] for hop in pairwise(nodes)]

    routes: list[list[Edge]] = []
    untaken = dict.fromkeys(shape.edges)
    while untaken:
        first = next(iter(untaken))
        route = [*shortest(shape.nodes[0], first.source), first]
        while (node := route[-1].target) is not None:
            fresh = (edge for edge in untaken if edge.source == node and edge not in route)
            route.append(next(fresh, None) or shortest(node, _END)[0])
        untaken = {edge: None for edge in untaken if edge not in route}
        routes.append(route)
    for route in routes[:]:
        if set(route) <= {edge for other in routes if other is not route for edge in other}:
            routes.remove(route)
    return [Route(tuple(route)) for route in routes]
