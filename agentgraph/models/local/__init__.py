"""A model that runs in this process. Importing it loads neither torch nor transformers."""

from agentgraph.models.local.model import DEFAULT_MODEL, LocalModel

__all__ = ["DEFAULT_MODEL", "LocalModel"]
