"""`Agent`'s own `think` and `finalize`: call tools until the model replies with text."""

from agentgraph.agent.nodes.finalize import finalize
from agentgraph.agent.nodes.think import think

__all__ = ["finalize", "think"]
