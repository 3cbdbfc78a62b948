"""From a table to a checked plan. All reflection happens here, once."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from pydantic import PydanticUserError
from pydantic.errors import PydanticUndefinedAnnotation

from agentgraph.errors import GraphError
from agentgraph.graph.checks import escape, path_problems, read_signature
from agentgraph.graph.nodes import (
    END,
    Ensure,
    Guard,
    Migration,
    NodeOptions,
    label_value,
    node_options,
)
from agentgraph.graph.shape import Edge, GuardShape, Shape
from agentgraph.state.commit import Drafts, drafts_for
from agentgraph.state.schema import outline
from agentgraph.state.state import State
from agentgraph.support.functions import Function, is_async, may_block


@dataclass(frozen=True, slots=True)
class Node:
    """A row of the table, ready to run."""

    options: NodeOptions
    is_async: bool
    may_block: bool
    takes_context: bool
    edges: dict[str | None, Edge]
    error_edges: dict[type, Edge]

    def edge_for_error(self, error: Exception) -> Edge | None:
        """The edge of the most specific class that `error` belongs to."""
        return next(filter(None, map(self.error_edges.get, type(error).__mro__)), None)


@dataclass(frozen=True, slots=True, eq=False, weakref_slot=True)
class Plan:
    """A graph that passed every check."""

    shape: Shape
    nodes: dict[str, Node]
    drafts: Drafts[Any]
    migrations: tuple[Migration, ...]
    needs_loop: bool
    takes_context: bool  # whether any node does

    def name_of(self, node: Function | str) -> str:
        """The name of the row that a function or a name means."""
        if isinstance(node, str):
            names = [node] if node in self.nodes else []
        else:
            wanted = node_options(node)
            names = [name for name, row in self.nodes.items() if row.options.fn == wanted.fn]
            names = [wanted.name] if wanted.name in names else names
        if len(names) != 1:
            given = node if isinstance(node, str) else node_options(node).name
            raise GraphError(
                f"{given} is not one node of the graph {self.shape.name}. "
                f"Name one of these: {', '.join(self.nodes)}."
            )
        return names[0]


def build_plan(
    name: str,
    state: type[State],
    table: Mapping[Any, Any],
    deps: Any,
    guards: Sequence[Guard | Ensure],
    migrations: Sequence[Migration] = (),
) -> Plan:
    """Check a table, and raise one `GraphError` that lists all that is wrong with it."""
    builder = _Builder(table)
    nodes = {options.name: builder.row(key, state, deps) for key, options in builder.rows.items()}
    shape = Shape(
        name,
        tuple(nodes),
        tuple(builder.edges),
        tuple(builder.guards(g for g in guards if not isinstance(g, Ensure))),
        version=len(migrations),
        summary=getattr(state, "__summary__", None),
        calls={
            name: tuple(child.plan.shape for child in node.options.calls if hasattr(child, "plan"))
            for name, node in nodes.items()
            if node.options.calls
        },
    )
    if nodes and len(nodes) == len(builder.rows):
        builder.problems += path_problems(shape)
        for ensure in (guard for guard in guards if isinstance(guard, Ensure)):
            builder.check_ensure(ensure, shape)
    try:
        state.model_rebuild()
        drafts = drafts_for(state)
        builder.problems += drafts.whole.unstorable
        if not drafts.whole.unstorable:
            shape = replace(shape, fields=outline(drafts.whole.json_schema))
    except (PydanticUserError, PydanticUndefinedAnnotation) as error:
        builder.problems.append(
            f"{state.__name__} must hold only JSON data, so move live objects to deps. "
            + str(error).splitlines()[0]
        )
    if problems := list(dict.fromkeys(builder.problems)):
        count = "a problem" if len(problems) == 1 else f"{len(problems)} problems"
        raise GraphError("\n- ".join([f"The graph {name} has {count}:", *problems]))
    needs_loop = any(n.is_async or n.options.retry or n.options.timeout for n in nodes.values())
    takes_context = any(node.takes_context for node in nodes.values())
    return Plan(shape, nodes, drafts, tuple(migrations), needs_loop, takes_context)


class _Builder:
    """Reads a table's rows and guards, and collects its `edges` and `problems` on the way."""

    def __init__(self, table: Mapping[Any, Any]) -> None:
        self.table = table
        self.rows = {key: node_options(key) for key in table if callable(key)}
        self.edges: list[Edge] = []
        self.problems = [
            f"The row {key!r} is not a node. Use the function itself as the key."
            for key in table
            if not callable(key)
        ]
        if not table:
            self.problems.append("The table is empty. Add a row such as {my_node: END}.")
        self.by_function: dict[Function, list[NodeOptions]] = defaultdict(list)
        names: set[str] = set()
        for options in self.rows.values():
            self.by_function[options.fn].append(options)
            if options.name in names:
                self.problems.append(
                    f"Two nodes have the name {options.name}. Rename one with node(fn, name=...)."
                )
            names.add(options.name)

    def find(self, fn: Any, user: str) -> str | None:
        """The name of the row that `fn` means. A bare function also means its one `node(fn)`."""
        if isinstance(fn, list | tuple | set):
            self.problems.append(
                f"{user} a {type(fn).__name__}, which is not one node. To choose, write "
                '{"label": node}; to work side by side, use ctx.gather in a node.'
            )
            return None
        if not callable(fn):
            self.problems.append(f"{user} {fn!r}, which is not a node. Use the function, or END.")
            return None
        if fn in self.rows:
            return self.rows[fn].name
        options = node_options(fn)
        rows = self.by_function.get(options.fn, [])
        meant = [row for row in rows if options.fn is fn or row == options]
        if len(meant) == 1:
            return meant[0].name
        fix = (
            "Keep the result of node(...) in a variable, and use that for the row and here."
            if rows
            else f"Add one, such as {{{options.name}: END}}."
        )
        self.problems.append(f"{user} {options.name}, which has no row. {fix}")
        return None

    def row(self, key: Function, state: type[State], deps: Any) -> Node:
        options, row = self.rows[key], self.table[key]
        name = options.name
        signature = read_signature(options, state, deps)
        self.problems += signature.problems
        node = Node(
            options, is_async(options.fn), may_block(options.fn), signature.takes_context, {}, {}
        )
        labels: set[str | None] = set()
        for way, to in (row if isinstance(row, Mapping) else {None: row}).items():
            # A missing target counts as END, so that one mistake is reported once.
            target = None if to is END else self.find(to, f"{name} leads to")
            if isinstance(way, type) and issubclass(way, Exception):
                edge = node.error_edges[way] = Edge(name, way.__name__, target, on_error=True)
            elif (label := label_value(way)) is None or isinstance(label, str):
                edge = node.edges[label] = Edge(name, label, target)
            else:
                self.problems.append(
                    f"{name} has the edge key {way!r}. Use a string, None or a class of Exception."
                )
                continue
            if edge.label in labels:
                self.problems.append(f"{name} has two edges called {edge.label}. Rename one.")
            labels.add(edge.label)
            self.edges.append(edge)
        if signature.labels is not None:
            self._match_labels(name, signature.labels, node.edges)
        return node

    def _match_labels(self, name: str, returned: list[Any], edges: Mapping[Any, Edge]) -> None:
        for label in returned:
            if label not in edges:
                self.problems.append(
                    f"{name} can return {label!r}, which has no edge. Add {label!r}: ... to its row."
                )
        for label in edges:
            if label not in returned:
                edge = "an edge without a label" if label is None else f"the edge {label!r}"
                self.problems.append(
                    f"{name} has {edge}, but never returns {label!r}. "
                    "Remove the edge, or add the label to its return type."
                )

    def check_ensure(self, ensure: Ensure, shape: Shape) -> None:
        given = ensure.reaches if isinstance(ensure.reaches, Collection) else [ensure.reaches]
        after = self.find(ensure.after, "An Ensure names")
        reaches = [self.find(fn, "An Ensure names") for fn in given]
        names = [name for name in reaches if name]
        if not given:
            self.problems.append("An Ensure reaches no node. Name at least one.")
        elif after and len(names) == len(reaches) and (path := escape(shape, after, names)):
            self.problems.append(
                f"Ensure(after={after}, reaches=[{', '.join(names)}]) is broken by the path {path}. "
                f"Send that path through {' or '.join(names)}, and let none of them end it by an error."
            )

    def guards(self, guards: Iterable[Guard]) -> Iterable[GuardShape]:
        for guard in guards:
            source = self.find(guard.node, "A guard names")
            protected = self.find(guard.protects, "A guard protects")
            label = label_value(guard.label)
            if source and not any((e.source, e.label) == (source, label) for e in self.edges):
                self.problems.append(
                    f"A guard names the edge {label!r}, which {source} does not have. "
                    "Use one of its labels."
                )
            elif source and protected:
                yield GuardShape(source, label, protected)
