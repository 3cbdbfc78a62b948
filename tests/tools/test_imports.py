import subprocess
import sys

import pytest

from agentgraph import MCPError
from agentgraph.tools import MCPServer


def test_importing_loads_neither_the_sdk_nor_yaml():
    program = "import sys, agentgraph.tools; print(*sys.modules)"
    loaded = set(subprocess.check_output([sys.executable, "-c", program], text=True).split())
    assert loaded & {"agentgraph.tools.mcp", "mcp", "anyio", "yaml"} == {"agentgraph.tools.mcp"}


def test_a_missing_extra_gives_the_command(monkeypatch):
    monkeypatch.setitem(sys.modules, "mcp", None)
    with pytest.raises(MCPError, match=r"mcp extra.*pip install.*anyio.*mcp"):
        MCPServer(["server"])
