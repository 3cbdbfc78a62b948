"""Agents: five nodes, two tables, and a conversation in front of them.

`think` and `finalize` here are `ReActAgent`'s. `Agent`'s are in `agentgraph.agent.general`.
"""

from agentgraph.agent import general
from agentgraph.agent.agent import Agent, ReActAgent
from agentgraph.agent.approvals import Decision, ask_user
from agentgraph.agent.asking import ask_model
from agentgraph.agent.display import Update
from agentgraph.agent.limits import Limits
from agentgraph.agent.nodes.act import act
from agentgraph.agent.nodes.approve import approve
from agentgraph.agent.nodes.compact import compact
from agentgraph.agent.nodes.observe import observe
from agentgraph.agent.nodes.react_finalize import finalize
from agentgraph.agent.nodes.react_think import think
from agentgraph.agent.run import AgentRun
from agentgraph.agent.state import AgentDeps, AgentState
from agentgraph.agent.tables import AGENT, REACT

__all__ = [
    "AGENT",
    "REACT",
    "Agent",
    "AgentDeps",
    "AgentRun",
    "AgentState",
    "Decision",
    "Limits",
    "ReActAgent",
    "Update",
    "act",
    "approve",
    "ask_model",
    "ask_user",
    "compact",
    "finalize",
    "general",
    "observe",
    "think",
]
