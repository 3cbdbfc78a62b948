"""What can reach what: the checks that need the whole graph."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from itertools import pairwise
from typing import TYPE_CHECKING

from agentgraph.graph.shape import Edge, GuardShape, Shape

if TYPE_CHECKING:
    import networkx as nx

_END = "END"


def path_problems(shape: Shape) -> Iterator[str]:
    """Each unreachable node, dead end and broken guard."""
    start = shape.nodes[0]
    reachable = _reached(start, ((e.source, e.target or _END) for e in shape.edges))
    finishing = _leading_to(_END, shape.edges)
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
    return _leading_to(guard.protects, _unguarded(shape, guard))


def _bypass(shape: Shape, guard: GuardShape) -> str | None:
    """A way to the protected node, from the start or from itself, that avoids the guarded edge."""
    edges, start, protected = _unguarded(shape, guard), shape.nodes[0], guard.protects
    past = behind(shape, guard)
    loops = [edge.target for edge in edges if edge.source == protected and edge.target in past]
    if start not in past and not loops:
        return None
    return _shortest(
        [] if start in past else [e for e in edges if e.source == protected],
        edges,
        start,
        protected,
    )


def escape(shape: Shape, after: str, reaches: list[str]) -> str | None:
    """A way from an ordinary edge of `after` to END that leaves none of `reaches` by an ordinary one."""
    edges = [edge for edge in shape.edges if edge.on_error or edge.source not in reaches]
    ending = _leading_to(_END, edges)
    first = [
        e
        for e in shape.edges
        if e.source == after and not e.on_error and (e.target or _END) in ending
    ]
    return _shortest(first, edges, after, _END) if first else None


def _shortest(first: list[Edge], edges: list[Edge], start: str, goal: str) -> str:
    """The shortest way to `goal` in words: by one of the edges `first` if there are any."""
    import networkx as nx

    network: nx.DiGraph[str] = nx.DiGraph()
    network.add_node(goal)
    network.add_edges_from((e.source, e.target or _END, {"label": e.label}) for e in edges)
    towards = nx.shortest_path(network, target=goal)
    hops = []
    if possible := [edge for edge in first if (edge.target or _END) in towards]:
        edge = min(possible, key=lambda edge: len(towards[edge.target or _END]))
        start, hops = edge.source, [(edge.label, edge.target or _END)]
    hops += (
        (network.edges[a, b]["label"], b)
        for a, b in pairwise(towards[hops[0][1] if hops else start])
    )
    return start + "".join(f" -[{label}]-> {b}" if label else f" -> {b}" for label, b in hops)


def _unguarded(shape: Shape, guard: GuardShape) -> list[Edge]:
    return [edge for edge in shape.edges if (edge.source, edge.label) != (guard.node, guard.label)]


def _leading_to(node: str, edges: Iterable[Edge]) -> set[str]:
    return _reached(node, ((edge.target or _END, edge.source) for edge in edges))


def _reached(start: str, hops: Iterable[tuple[str, str]]) -> set[str]:
    # Importing networkx would add half to every program's start, so a sound graph does without it.
    onward = defaultdict(list)
    for source, target in hops:
        onward[source].append(target)
    reached, pending = {start}, [start]
    while pending:
        new = set(onward[pending.pop()]) - reached
        reached |= new
        pending += new
    return reached


def network_of(shape: Shape) -> "nx.MultiDiGraph[str]":
    """A graph for networkx."""
    import networkx as nx

    network: nx.MultiDiGraph[str] = nx.MultiDiGraph(name=shape.name, start=shape.nodes[0])
    network.add_nodes_from([*shape.nodes, _END])
    for edge in shape.edges:
        network.add_edge(edge.source, edge.target or _END, label=edge.label, on_error=edge.on_error)
    return network
