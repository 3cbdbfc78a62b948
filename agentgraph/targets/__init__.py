"""Finding a user's graph or agent by name. Exported tests import `load_target` from here."""

from agentgraph.targets.target import load_target

__all__ = ["load_target"]
