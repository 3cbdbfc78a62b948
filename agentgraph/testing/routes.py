"""Ways through a graph that together take every edge."""

from dataclasses import dataclass
from itertools import pairwise
from typing import Any

from agentgraph import Run
from agentgraph.graph.nodes import Planned
from agentgraph.graph.shape import Edge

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
