"""What clients and workers do alike with a `Subject`, which is a graph or an agent."""

import logging
from collections.abc import Iterable
from types import NoneType
from typing import Any

from agentgraph.agent import Agent
from agentgraph.agent.agent import anew, unattended
from agentgraph.api import verbs
from agentgraph.api.graph import Graph
from agentgraph.api.store import Store
from agentgraph.errors import GraphError

log = logging.getLogger("agentgraph.worker")
Subject = Graph[Any, Any] | Agent
_GRAPH_OPTIONS = {"after", "max_steps", "key", "tags", "pause_before"}
_AGENT_OPTIONS = _GRAPH_OPTIONS - {"max_steps"} | {
    "thread",
    "if_busy",
    "replace",
    "front_end",
    "images",
    "documents",
    "max_iterations",
    "tool_choice",
}


def name_of(subject: Subject) -> str:
    """The name by which a run finds the workers that have its code."""
    if not isinstance(subject, Graph | Agent):
        raise GraphError(f"Give a Graph or an Agent, not a {type(subject).__name__}.")
    name = subject.plan.shape.name
    if isinstance(subject, Agent) and not subject.is_named:
        raise GraphError(
            f'Workers find an agent by its name, and all unnamed ones are "{name}". Give it name=.'
        )
    return name


def check_deps(subjects: Iterable[Subject]) -> None:
    """Raise unless a worker, to which no caller passes deps, can run each."""
    for subject in subjects:
        if subject.bound_deps is None and subject.deps_type not in (None, NoneType):
            make = f"{getattr(subject.deps_type, '__name__', subject.deps_type)}(...)"
            raise GraphError(
                f"{name_of(subject)} needs deps. Give it as its .bind({make}), "
                f"or .bind(make=lambda tags: {make}) to make them for each run."
            )
        deps_for_run(subject)


def deps_for_run(subject: Subject) -> Any:
    """Make the deps that a run gets for one time slice on a worker."""
    if isinstance(subject, Graph):
        return subject.deps_for(None)
    return unattended(anew(subject)).setup().live_deps()


def submit(subject: Subject, given: Any, store: Store, options: Any) -> str:
    """Store a run on a graph's state or an agent's query, and give its id. It needs no deps."""
    allowed = _GRAPH_OPTIONS if isinstance(subject, Graph) else _AGENT_OPTIONS
    if unknown := options.keys() - allowed:
        raise TypeError(
            f"{name_of(subject)} cannot be submitted with {min(unknown)!r}. "
            f"Use {', '.join(sorted(allowed))}."
        )
    if isinstance(subject, Graph):
        return verbs.start(subject.plan, given, None, store, **options).submit()
    return unattended(anew(subject), store).job(given, **options).submit()
