"""The checks of a graph: each node's function against its row, and what can reach what."""

import inspect
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import pairwise
from types import NoneType, UnionType
from typing import TYPE_CHECKING, Any, Union, get_args, get_origin

from agentgraph.graph.nodes import NodeOptions, labels_of
from agentgraph.graph.shape import Edge, GuardShape, Shape
from agentgraph.support.functions import is_async, resolve
from agentgraph.support.retrying import policy_problem

if TYPE_CHECKING:
    import networkx as nx

_END = "END"


@dataclass(frozen=True)
class NodeSignature:
    """What a node takes and returns. `labels` is None where its annotation does not list them."""

    takes_context: bool
    labels: list[Any] | None
    problems: list[str]


def read_signature(options: NodeOptions, state: type, deps: Any) -> NodeSignature:
    """Inspect a node for a graph over `state` and `deps`."""
    fn, name = options.fn, options.name
    signature = inspect.signature(fn)
    known = {cls.__name__: cls for t in (state, deps) for cls in getattr(t, "__mro__", ())}
    problems = list(_option_problems(options))

    def hint(annotation: Any) -> Any:
        try:
            return resolve(annotation, fn, known)
        except NameError as error:
            problems.append(
                f"{name} has an annotation that cannot be read: {error}. "
                "Import or define that name at the top of its module."
            )
            return Any

    positional = [p for p in signature.parameters.values() if p.kind <= p.POSITIONAL_OR_KEYWORD]
    takes_context = len(positional) > 1 and (
        positional[1].default is inspect.Parameter.empty
        or "Context" in str(positional[1].annotation)
    )
    try:
        signature.bind(*[None] * (1 + takes_context))
    except TypeError:
        problems.append(f"{name} must take (state) or (state, ctx). Put anything else in deps.")
    if positional and not _accepts(wanted := hint(positional[0].annotation), state):
        problems.append(
            f"{name} takes the state {_name(wanted)}, but this graph's state is {state.__name__}. "
            f"Annotate it with {state.__name__}."
        )
    if takes_context:
        if not is_async(fn):
            problems.append(f"{name} takes ctx, so it must be async. Write `async def {name}`.")
        problems += _context_problems(name, hint(positional[1].annotation), deps)
    returns = hint(signature.return_annotation)
    labels = labels_of(returns)
    if labels is None and not _accepts(returns, str):
        problems.append(
            f"{name} returns {_name(returns)}, but a node edits its state in place and returns "
            'the label of an edge. Declare `-> Literal["a", "b"]` or `-> None`.'
        )
    return NodeSignature(takes_context, labels, problems)


def _context_problems(name: str, hint: Any, deps: Any) -> Iterator[str]:
    if hint is not Any and not hasattr(get_origin(hint) or hint, "effect"):
        yield f"{name}'s second parameter is {_name(hint)}. Annotate it with Context[{_name(deps)}]."
    elif (wanted := next(iter(get_args(hint)), Any)) is not NoneType and not _accepts(wanted, deps):
        yield (
            f"{name} needs deps of type {_name(wanted)}, but this graph's deps are {_name(deps)}. "
            f"Build the graph with deps={_name(wanted)}, or change the annotation."
        )


def _option_problems(options: NodeOptions) -> Iterator[str]:
    name, timeout = options.name, options.timeout
    if not isinstance(name, str) or not name.strip() or name == "END":
        yield f"{name!r} cannot name a node. Choose another with node(fn, name=...)."
    if timeout is not None and not (isinstance(timeout, int | float) and timeout > 0):
        yield f"{name} has the timeout {timeout!r}. Give a positive number of seconds."
    if problem := policy_problem(options.retry):
        yield f"{name} {problem}"
    for child in options.calls:
        if not hasattr(child, "plan"):
            yield f"{name} lists {child!r} in calls. List only graphs and agents."


def _accepts(wanted: Any, given: Any) -> bool:
    """Whether a value of type `given` may be a `wanted`. True where that cannot be told."""
    if get_origin(wanted) in (Union, UnionType):
        return any(_accepts(option, given) for option in get_args(wanted))
    wanted, given = get_origin(wanted) or wanted, get_origin(given) or given
    if wanted is Any or not isinstance(wanted, type) or not isinstance(given, type):
        return True
    if getattr(wanted, "_is_protocol", False):
        return given is not NoneType
    return issubclass(given, wanted)


def _name(hint: Any) -> str:
    return "None" if hint is NoneType else getattr(hint, "__name__", str(hint))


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
    if start == protected:
        return start
    from_start, from_itself = ([e for e in edges if e.source == n] for n in (start, protected))
    return _shortest(from_start, edges, protected) or _shortest(from_itself, edges, protected)


def escape(shape: Shape, after: str, reaches: list[str]) -> str | None:
    """A way from an ordinary edge of `after` to END that leaves none of `reaches` by an ordinary one."""
    edges = [edge for edge in shape.edges if edge.on_error or edge.source not in reaches]
    return _shortest([e for e in shape.edges if e.source == after and not e.on_error], edges, _END)


def _shortest(first: list[Edge], edges: list[Edge], goal: str) -> str | None:
    """In words, the shortest way to `goal` by one of the edges `first` and then along `edges`."""
    if _leading_to(goal, edges).isdisjoint(edge.target or _END for edge in first):
        return None
    import networkx as nx

    network: nx.DiGraph[str] = nx.DiGraph()
    network.add_edges_from((e.source, e.target or _END, {"label": e.label}) for e in edges)
    # They start from a node of their own, since the way may come back to where they start.
    network.add_edges_from(("", e.target or _END, {"label": e.label}) for e in first)
    hops = pairwise(nx.shortest_path(network, "", goal))
    steps = ((network.edges[a, b]["label"], b) for a, b in hops)
    return first[0].source + "".join(f" -[{at}]-> {b}" if at else f" -> {b}" for at, b in steps)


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
    """The nodes and edges of `shape`, as a networkx graph."""
    import networkx as nx

    network: nx.MultiDiGraph[str] = nx.MultiDiGraph(name=shape.name, start=shape.nodes[0])
    network.add_nodes_from([*shape.nodes, _END])
    for edge in shape.edges:
        network.add_edge(edge.source, edge.target or _END, label=edge.label, on_error=edge.on_error)
    return network
