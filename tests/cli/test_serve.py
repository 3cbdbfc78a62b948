import json

import pytest

pytest.importorskip("agentgraph.serve", reason="needs the serve extra", exc_type=ImportError)

from tests.cli.driving import refusal, write
from tests.serve.load import server
from tests.serve.serving import User
from tests.servers import free_ports
from tests.tools.servers import needs_mcp, plain_server

SITE = """
from agentgraph.graphs.refund import graph
from agentgraph.serve import Served
from tests.serve.serving import authenticate

refunds = Served(graph, output=["amount"])
"""


def test_a_served_graph_and_its_authenticate_come_from_one_file():
    write("site.py", SITE)  # a name that Python has a module of
    [port] = free_ports(1)
    with server(".", port, "site.py:refunds", "--authenticate", "site.py:authenticate"):
        ada = User(f"http://127.0.0.1:{port}", "ada")
        assert ada.stop(ada.start("refund", {"amount": 0}))["output"] == {"amount": 0}


def test_authenticate_must_be_a_function():
    write("site.py", SITE)
    assert "is no function" in refusal("serve", "refund", "--authenticate", "site.py:refunds")


BOT = """
from agentgraph import Agent
from agentgraph.testing import ScriptedModel
from tests.serve.serving import authenticate

agent = Agent(ScriptedModel(lambda request: request.tools[0].name), name="bot")
"""


@needs_mcp
def test_a_served_agent_has_the_tools_of_an_mcp_config():
    write("bot.py", BOT)
    write(
        "mcp.json", json.dumps({"mcpServers": {"a": {"command": plain_server({"name": "look"})}}})
    )
    [port] = free_ports(1)
    with server(".", port, "bot.py", "--authenticate", "bot.py:authenticate", "--mcp", "mcp.json"):
        ada = User(f"http://127.0.0.1:{port}", "ada")
        assert ada.stop(ada.start("bot", "Which tool?"))["output"] == "a__look"
