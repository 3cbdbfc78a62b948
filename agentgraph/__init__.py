"""AI agents as explicit, checked and durable state machines."""

from importlib import import_module
from typing import TYPE_CHECKING

from agentgraph.api.graph import Graph, Table
from agentgraph.api.run import Run
from agentgraph.api.store import Store, load_run, open_store
from agentgraph.errors import (
    AgentGraphError,
    AgentGraphWarning,
    AnswerError,
    ConflictError,
    DriftError,
    EffectError,
    GraphError,
    InDoubtError,
    ModelError,
    ReplayError,
    StateError,
    StepLimitError,
    StoreError,
)
from agentgraph.graph.nodes import END, Guard, Migration, node
from agentgraph.journal.usage import Usage
from agentgraph.runtime.context import Context
from agentgraph.state.base import State

if TYPE_CHECKING:
    from agentgraph.agent import Agent, Decision, ReActAgent
    from agentgraph.tools import Workspace, tool
else:
    # On first use, so that a program with only graphs does not wait for the agent layer.
    def __getattr__(name: str) -> object:
        if name not in __all__:
            raise AttributeError(f"module 'agentgraph' has no attribute {name!r}")
        layer = "tools" if name in ("Workspace", "tool") else "agent"
        return getattr(import_module(f"agentgraph.{layer}"), name)


__all__ = [
    "END",
    "Agent",
    "AgentGraphError",
    "AgentGraphWarning",
    "AnswerError",
    "ConflictError",
    "Context",
    "Decision",
    "DriftError",
    "EffectError",
    "Graph",
    "GraphError",
    "Guard",
    "InDoubtError",
    "Migration",
    "ModelError",
    "ReActAgent",
    "ReplayError",
    "Run",
    "State",
    "StateError",
    "StepLimitError",
    "Store",
    "StoreError",
    "Table",
    "Usage",
    "Workspace",
    "load_run",
    "node",
    "open_store",
    "tool",
]
