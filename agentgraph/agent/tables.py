"""The two agents' control flow, whole."""

from agentgraph.agent import general, react
from agentgraph.agent.acting import act, observe
from agentgraph.agent.approving import approve
from agentgraph.agent.state import AgentDeps, AgentState
from agentgraph.api.graph import Table
from agentgraph.graph.nodes import END, Guard

REACT: Table[AgentState, AgentDeps] = {
    react.think: {"tools": approve, "finalAnswer": react.finalize},
    approve: {"approved": act, "denied": observe},
    act: observe,
    observe: {"continue": react.think, "limit": react.finalize},
    react.finalize: END,
}

AGENT: Table[AgentState, AgentDeps] = {
    general.think: {"tools": approve, "answer": general.finalize},
    approve: {"approved": act, "denied": observe},
    act: observe,
    observe: {"continue": general.think, "limit": general.finalize},
    general.finalize: END,
}

APPROVAL_GUARD = Guard(approve, "approved", protects=act)
