"""Functions that a model can call."""

from agentgraph.tools.mcp.server import MCPServer, MCPServers
from agentgraph.tools.signature import Deps, IdempotencyKey
from agentgraph.tools.skills import Skills
from agentgraph.tools.tool import Tool, tool
from agentgraph.tools.workspace import Workspace

__all__ = [
    "Deps",
    "IdempotencyKey",
    "MCPServer",
    "MCPServers",
    "Skills",
    "Tool",
    "Workspace",
    "tool",
]
