"""Messages, requests and the model providers."""

from agentgraph.journal.usage import Usage
from agentgraph.models.base import Model, Reply, Request, ToolSpec
from agentgraph.models.messages import Image, Message, ToolCall

__all__ = ["Image", "Message", "Model", "Reply", "Request", "ToolCall", "ToolSpec", "Usage"]
