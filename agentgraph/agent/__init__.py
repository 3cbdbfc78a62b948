"""Agents: five nodes, two tables, and a conversation in front of them.

`think` and `finalize` here are `ReActAgent`'s. `Agent`'s are in `agentgraph.agent.general`.
"""

from agentgraph.agent import general
from agentgraph.agent.acting import act, observe
from agentgraph.agent.agent import Agent, ReActAgent
from agentgraph.agent.approvals import Decision, ask_user
from agentgraph.agent.approving import approve
from agentgraph.agent.display import Update
from agentgraph.agent.react import finalize, think
from agentgraph.agent.reply import AgentRun
from agentgraph.agent.state import AgentDeps, AgentState
from agentgraph.agent.tables import AGENT, APPROVAL_GUARD, REACT

__all__ = [
    "AGENT",
    "APPROVAL_GUARD",
    "REACT",
    "Agent",
    "AgentDeps",
    "AgentRun",
    "AgentState",
    "Decision",
    "ReActAgent",
    "Update",
    "act",
    "approve",
    "ask_user",
    "finalize",
    "general",
    "observe",
    "think",
]
