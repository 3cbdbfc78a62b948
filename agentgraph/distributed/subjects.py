"""Graphs and agents, as clients and workers need them."""

import copy
from typing import Any

from agentgraph.agent import Agent
from agentgraph.agent.approvals import ask_user
from agentgraph.agent.call import Call
from agentgraph.api import verbs
from agentgraph.api.graph import Graph
from agentgraph.api.job import Job
from agentgraph.api.run import Store
from agentgraph.errors import GraphError

Subject = Graph[Any, Any] | Agent
_GRAPH_OPTIONS = {"after", "max_steps", "key", "tags", "pause_before"}
_AGENT_OPTIONS = _GRAPH_OPTIONS - {"max_steps"} | {"images", "max_iterations", "tool_choice"}


def name_of(subject: Subject) -> str:
    """The name by which a run finds the workers that have its code."""
    if not isinstance(subject, Graph | Agent):
        raise GraphError(f"Workers run a Graph or an Agent, not a {type(subject).__name__}.")
    name = subject.plan.shape.name
    if isinstance(subject, Agent) and not subject.is_named:
        raise GraphError(
            f'Workers find an agent by its name, and all unnamed ones are "{name}". Give it name=.'
        )
    return name


def deps_for_run(subject: Subject) -> Any:
    """The deps of one turn on a worker."""
    return (subject if isinstance(subject, Graph) else _unattended(subject).graph).deps_for(None)


def new_run(subject: Subject, given: Any, store: Store, options: Any) -> Job:
    """The job that would start a run on a graph's state or an agent's query. It needs no deps."""
    allowed = _GRAPH_OPTIONS if isinstance(subject, Graph) else _AGENT_OPTIONS
    if unknown := options.keys() - allowed:
        raise TypeError(
            f"{name_of(subject)} cannot be submitted with {min(unknown)!r}. "
            f"Use {', '.join(sorted(allowed))}."
        )
    if isinstance(subject, Agent):
        agent = _unattended(subject)
        agent.store = store
        options = Call(agent, options).starting(given)
        given = options["state"]
    kept: dict[str, Any] = {"max_steps": verbs.DEFAULT_MAX_STEPS} | {
        n: options[n] for n in _GRAPH_OPTIONS & options.keys()
    }
    return verbs.start(subject.plan, given, None, store, **kept)


def _unattended(agent: Agent) -> Agent:
    """A copy that shares no conversation, prints nothing, and pauses where it would prompt."""
    twin = copy.copy(agent)
    twin.display = "off"
    if twin.approver is ask_user:
        twin.approver = None
    return twin
