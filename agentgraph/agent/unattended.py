"""An agent for a place where nobody is at a terminal."""

import copy

from agentgraph.agent.agent import Agent
from agentgraph.agent.approvals import ask_user
from agentgraph.api.store import Store


def unattended(agent: Agent, store: Store | None = None) -> Agent:
    """A copy that shares no conversation, prints nothing, and pauses where it would prompt."""
    twin = copy.copy(agent)
    twin.store, twin.display = store or twin.store, "off"
    if twin.approver is ask_user:
        twin.approver = None
    return twin
