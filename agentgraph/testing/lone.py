"""The plan for a node that comes without a graph, worked out from its annotations."""

import inspect
from dataclasses import dataclass, replace
from typing import Any, get_args

from agentgraph.graph.nodes import END, labels_of, node_options
from agentgraph.graph.plan import Plan, build_plan
from agentgraph.graph.shape import Edge
from agentgraph.state.state import State
from agentgraph.support.functions import Function, resolve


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
    name = node_options(node).name
    labels = labels_of(_hint(node, "return"))
    plan = build_plan(name, state, {node: dict.fromkeys(labels or [None], END)}, deps, ())
    row = plan.nodes[name]
    if labels is None:
        row = replace(row, edges=_AnyLabel(row.edges))
    return LonePlan(plan.shape, {name: row}, plan.drafts, (), plan.needs_loop)


def deps_type_of(node: Function) -> Any:
    """The `D` of a node's `Context[D]`, or Any."""
    return next(iter(get_args(_hint(node, 1))), Any)


def _hint(node: Function, place: int | str) -> Any:
    fn = node_options(node).fn
    signature = inspect.signature(fn)
    annotations: dict[int | str, Any] = {"return": signature.return_annotation}
    annotations.update(enumerate(p.annotation for p in signature.parameters.values()))
    try:
        return resolve(annotations.get(place, inspect.Parameter.empty), fn)
    except NameError:
        return Any  # building the plan reports it
