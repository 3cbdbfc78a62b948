"""Finding a user's graph or agent by name, and acting on stored runs with it or through workers.

Exported tests import `load_target` from here.
"""

from agentgraph.targets.target import load_target

__all__ = ["load_target"]
