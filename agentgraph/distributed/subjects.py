"""Graphs and agents, as clients and workers need them."""

from collections.abc import Iterable
from functools import partial
from types import NoneType
from typing import Any

from agentgraph.agent import Agent
from agentgraph.agent.agent import unattended
from agentgraph.agent.call import Call
from agentgraph.agent.settings import anew
from agentgraph.api import verbs
from agentgraph.api.graph import Graph
from agentgraph.api.job import open_only
from agentgraph.api.store import Store
from agentgraph.errors import GraphError

Subject = Graph[Any, Any] | Agent
_GRAPH_OPTIONS = {"after", "max_steps", "key", "tags", "pause_before"}
_AGENT_OPTIONS = _GRAPH_OPTIONS - {"max_steps"} | {
    "thread",
    "if_busy",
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
    graph = subject if isinstance(subject, Graph) else Call(unattended(anew(subject)), {}).graph()
    return graph.deps_for(None)


def submit(subject: Subject, given: Any, store: Store, options: Any) -> str:
    """Store a run on a graph's state or an agent's query, and give its id. It needs no deps."""
    allowed = _GRAPH_OPTIONS if isinstance(subject, Graph) else _AGENT_OPTIONS
    if unknown := options.keys() - allowed:
        raise TypeError(
            f"{name_of(subject)} cannot be submitted with {min(unknown)!r}. "
            f"Use {', '.join(sorted(allowed))}."
        )

    def create(state: Any, **options: Any) -> str:
        kept = {name: options[name] for name in options.keys() & {*_GRAPH_OPTIONS, "turn"}}
        job = verbs.start(
            subject.plan, state, None, store, **{"max_steps": verbs.DEFAULT_MAX_STEPS, **kept}
        )
        return open_only(store, job.run_id, partial(job.opening, job))

    if isinstance(subject, Graph):
        return create(given, **options)
    call = Call(unattended(anew(subject), store), options, is_queued=True)
    while True:
        with call.racing():
            return create(**call.starting(given))
