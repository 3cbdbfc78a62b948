"""Tools for testing nodes, graphs and agents."""

from agentgraph.testing.scripted import ScriptedModel, ScriptError, call, raw_call

__all__ = ["ScriptError", "ScriptedModel", "call", "raw_call"]
