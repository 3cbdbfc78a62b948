"""AI agents as explicit, checked and durable state machines."""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from agentgraph.agent import Agent, Decision, Limits, Middleware, ReActAgent, ToolUse
    from agentgraph.api.graph import Graph, Table
    from agentgraph.api.run import Run, RunRef
    from agentgraph.api.store import Store, load_run, open_store
    from agentgraph.api.streams import AsyncStream, Stream
    from agentgraph.distributed import Client, Schedule, Worker
    from agentgraph.engine.context import Context
    from agentgraph.errors import (
        AgentGraphError,
        AgentGraphWarning,
        AnswerError,
        ConflictError,
        DriftError,
        EffectError,
        FatalError,
        GraphError,
        InDoubtError,
        MCPError,
        ModelError,
        RefusedError,
        ReplayError,
        StateError,
        StepLimitError,
        StoreError,
        TokenLimitError,
    )
    from agentgraph.graph.nodes import END, Ensure, Guard, Migration, node, node_options
    from agentgraph.journal.failure import Failure
    from agentgraph.journal.steps import Effect, Question, Step
    from agentgraph.journal.usage import Usage
    from agentgraph.state.log import Log
    from agentgraph.state.state import State
    from agentgraph.stores.base import RunInfo
    from agentgraph.tools import Deps, Workspace, tool
else:
    # Names load on first use: pytest imports this package for its plugin in every project, and a
    # program with only graphs should not wait for the agent layer. The rest are in `errors`.
    _MODULES = {
        "agent": ("Agent", "Decision", "Limits", "Middleware", "ReActAgent", "ToolUse"),
        "distributed": ("Client", "Schedule", "Worker"),
        "api.graph": ("Graph", "Table"),
        "api.run": ("Run", "RunRef"),
        "api.store": ("Store", "load_run", "open_store"),
        "api.streams": ("AsyncStream", "Stream"),
        "journal.failure": ("Failure",),
        "journal.steps": ("Effect", "Question", "Step"),
        "graph.nodes": ("END", "Ensure", "Guard", "Migration", "node", "node_options"),
        "journal.usage": ("Usage",),
        "engine.context": ("Context",),
        "state.state": ("State",),
        "state.log": ("Log",),
        "stores.base": ("RunInfo",),
        "tools": ("Deps", "Workspace", "tool"),
    }

    def __getattr__(name: str) -> object:
        if name not in __all__:
            raise AttributeError(f"module 'agentgraph' has no attribute {name!r}")
        module = next((module for module, names in _MODULES.items() if name in names), "errors")
        value = globals()[name] = getattr(import_module(f"agentgraph.{module}"), name)
        return value

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__})


__all__ = [
    "END",
    "Agent",
    "AgentGraphError",
    "AgentGraphWarning",
    "AnswerError",
    "AsyncStream",
    "Client",
    "ConflictError",
    "Context",
    "Decision",
    "Deps",
    "DriftError",
    "Effect",
    "EffectError",
    "Ensure",
    "Failure",
    "FatalError",
    "Graph",
    "GraphError",
    "Guard",
    "InDoubtError",
    "Limits",
    "Log",
    "MCPError",
    "Middleware",
    "Migration",
    "ModelError",
    "Question",
    "ReActAgent",
    "RefusedError",
    "ReplayError",
    "Run",
    "RunInfo",
    "RunRef",
    "Schedule",
    "State",
    "StateError",
    "Step",
    "StepLimitError",
    "Store",
    "StoreError",
    "Stream",
    "Table",
    "TokenLimitError",
    "ToolUse",
    "Usage",
    "Worker",
    "Workspace",
    "load_run",
    "node",
    "node_options",
    "open_store",
    "tool",
]
