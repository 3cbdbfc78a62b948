"""What can reach what: the checks that need the whole graph."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from itertools import pairwise

from agentgraph.graph.shape import Edge, GuardShape, Shape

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
    import networkx as nx

    network: nx.DiGraph[str] = nx.DiGraph()
    network.add_node(protected)
    network.add_edges_from((e.source, e.target or _END, {"label": e.label}) for e in edges)
    towards = nx.shortest_path(network, target=protected)
    path = towards.get(start) or [protected, *min((towards[node] for node in loops), key=len)]
    hops = ((network.edges[a, b]["label"], b) for a, b in pairwise(path))
    return str(path[0]) + "".join(
        f" -[{label}]-> {b}" if label else f" -> {b}" for label, b in hops
    )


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
