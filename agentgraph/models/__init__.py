"""Messages, requests and the model providers."""

from agentgraph.journal.usage import Usage
from agentgraph.models.anthropic import Anthropic
from agentgraph.models.base import Model, Reply, Request, ToolSpec
from agentgraph.models.fallback import Fallback
from agentgraph.models.gemini import Gemini
from agentgraph.models.local import LocalModel
from agentgraph.models.messages import Document, Image, Message, ToolCall
from agentgraph.models.openai_chat import OpenAIChat
from agentgraph.models.openai_responses import OpenAIResponses
from agentgraph.models.prices import Price
from agentgraph.models.resolve import AutoModel, configured_model, default_model, resolve_model

__all__ = [
    "Anthropic",
    "AutoModel",
    "Document",
    "Fallback",
    "Gemini",
    "Image",
    "LocalModel",
    "Message",
    "Model",
    "OpenAIChat",
    "OpenAIResponses",
    "Price",
    "Reply",
    "Request",
    "ToolCall",
    "ToolSpec",
    "Usage",
    "configured_model",
    "default_model",
    "resolve_model",
]
