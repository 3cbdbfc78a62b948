"""Graphs and agents over HTTP. It needs the `serve` extra."""

from importlib.util import find_spec

from agentgraph.support.extras import how_to_install

if not (find_spec("fastapi") and find_spec("ag_ui")):
    raise ImportError(f"agentgraph.serve needs the serve extra. {how_to_install('serve')}")

from agentgraph.serve.app import make_app
from agentgraph.serve.callers import Caller
from agentgraph.serve.served import Served

__all__ = ["Caller", "Served", "make_app"]
