"""Plans for nodes and tables that come without a graph, worked out from their annotations."""

import inspect
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, get_args

from agentgraph.errors import GraphError
from agentgraph.graph.hints import labels_of, resolve
from agentgraph.graph.nodes import END, Function, options_of
from agentgraph.graph.plan import Plan, build_plan
from agentgraph.graph.shape import Edge
from agentgraph.state.base import State


@dataclass(frozen=True, slots=True)
class LonePlan(Plan):
    """One node whose every edge leads to END. It is no graph, as far as coverage goes."""


class _AnyLabel(dict[str | None, Edge]):
    """The edges of a node whose annotation does not list its labels."""

    def __contains__(self, label: object) -> bool:
        return True

    def __missing__(self, label: str | None) -> Edge:
        return replace(self[None], label=label)


def lone_plan(node: Function, state: type[State], deps: Any) -> LonePlan:
    """A plan that runs `node` alone, checked as a graph would check it."""
    name = options_of(node).name
    labels = labels_of(_hint(node, "return"))
    plan = build_plan(name, state, {node: dict.fromkeys(labels or [None], END)}, deps, ())
    row = plan.nodes[name]
    if labels is None:
        row = replace(row, edges=_AnyLabel(row.edges))
    return LonePlan(plan.shape, {name: row}, plan.drafts, (), plan.needs_loop)


def table_plan(name: str, table: Any) -> Plan | None:
    """The plan of a table whose nodes declare their state. None for anything else."""
    if not (isinstance(table, Mapping) and table and all(map(inspect.isfunction, table))):
        return None
    states = [hint for node in table if _is_state(hint := _hint(node, 0))]
    if not states:
        return None
    deps = next((hint for hint in map(deps_type_of, table) if hint is not Any), Any)
    try:
        return build_plan(name, max(states, key=lambda cls: len(cls.__mro__)), table, deps, ())
    except GraphError:
        return None


def deps_type_of(node: Function) -> Any:
    """The `D` of a node's `Context[D]`, or Any."""
    return next(iter(get_args(_hint(node, 1))), Any)


def _is_state(hint: Any) -> bool:
    return isinstance(hint, type) and issubclass(hint, State)


def _hint(node: Function, place: int | str) -> Any:
    fn = options_of(node).fn
    signature = inspect.signature(fn)
    annotations: dict[int | str, Any] = {"return": signature.return_annotation}
    annotations.update(enumerate(p.annotation for p in signature.parameters.values()))
    try:
        return resolve(annotations.get(place, inspect.Parameter.empty), fn)
    except NameError:
        return Any  # building the plan reports it
