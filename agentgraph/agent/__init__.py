"""Agents: five nodes, two tables, and a conversation in front of them.

`think` and `finalize` here are `ReActAgent`'s. `Agent`'s are in `agentgraph.agent.general`.
"""

from agentgraph.agent import general
from agentgraph.agent.agent import Agent, ReActAgent
from agentgraph.agent.approvals import Decision, ask_user
from agentgraph.agent.approving import approve
from agentgraph.agent.compaction import compact
from agentgraph.agent.deps import AgentDeps
from agentgraph.agent.display import Update
from agentgraph.agent.limits import Limits
from agentgraph.agent.middleware import Middleware, ToolUse
from agentgraph.agent.model_call import ask_model
from agentgraph.agent.output import AgentRun
from agentgraph.agent.react import finalize, think
from agentgraph.agent.state import AgentState
from agentgraph.agent.tables import AGENT, REACT
from agentgraph.agent.tool_calls import act, observe

__all__ = [
    "AGENT",
    "REACT",
    "Agent",
    "AgentDeps",
    "AgentRun",
    "AgentState",
    "Decision",
    "Limits",
    "Middleware",
    "ReActAgent",
    "ToolUse",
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
