"""What can reach what: the checks that need the whole graph."""

from collections.abc import Iterable, Iterator
from itertools import pairwise
from typing import TYPE_CHECKING

from agentgraph.graph.shape import Edge, GuardShape, Shape

if TYPE_CHECKING:
    from networkx import DiGraph

_END = "END"


def path_problems(shape: Shape) -> Iterator[str]:
    """Each unreachable node, dead end and broken guard."""
    import networkx as nx

    network = _network(shape, shape.edges)
    start = shape.nodes[0]
    reachable = nx.descendants(network, start) | {start}
    finishing = nx.ancestors(network, _END)
    for name in shape.nodes:
        if name not in reachable:
            yield f"{name} is unreachable from {start}. Add an edge to it, or remove its row."
        if name not in finishing:
            yield f"{name} cannot reach END. Give it, or a node after it, an edge to END."
    for guard in shape.guards:
        if path := _bypass(shape, guard):
            yield (
                f"{describe_guard(guard)} is broken by the path {path}. "
                f"Send that path through {guard.node}."
            )


def describe_guard(guard: GuardShape) -> str:
    """A guard as it is written."""
    return f"Guard({guard.node}, {guard.label!r}, protects={guard.protects})"


def behind(shape: Shape, guard: GuardShape) -> set[str]:
    """The nodes that reach the protected one with no further crossing of the guarded edge."""
    import networkx as nx

    return nx.ancestors(_unguarded(shape, guard), guard.protects) | {guard.protects}


def _bypass(shape: Shape, guard: GuardShape) -> str | None:
    """A way to the protected node, from the start or from itself, that avoids the guarded edge."""
    import networkx as nx

    network = _unguarded(shape, guard)
    towards = nx.shortest_path(network, target=guard.protects)
    loops = [[guard.protects, *towards[n]] for n in network[guard.protects] if n in towards]
    path = towards.get(shape.nodes[0]) or min(loops, key=len, default=None)
    if path is None:
        return None
    hops = ((network.edges[a, b]["label"], b) for a, b in pairwise(path))
    return str(path[0]) + "".join(
        f" -[{label}]-> {b}" if label else f" -> {b}" for label, b in hops
    )


def _unguarded(shape: Shape, guard: GuardShape) -> "DiGraph[str]":
    guarded = (guard.node, guard.label)
    return _network(shape, (edge for edge in shape.edges if (edge.source, edge.label) != guarded))


def _network(shape: Shape, edges: Iterable[Edge]) -> "DiGraph[str]":
    import networkx as nx

    network: DiGraph[str] = nx.DiGraph()
    network.add_nodes_from([*shape.nodes, _END])
    network.add_edges_from((e.source, e.target or _END, {"label": e.label}) for e in edges)
    return network
