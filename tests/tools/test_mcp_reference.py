"""Published reference servers, found on PATH. Only tools that touch no network are taken."""

import json
import shutil

import pytest

from agentgraph.tools import MCPServer
from tests.tools.servers import needs_mcp, result_of

pytestmark = needs_mcp


def installed(program, package):
    return shutil.which(program) or pytest.skip(f"needs {program} on PATH, from {package}")


def test_the_time_server():
    program = installed("mcp-server-time", "PyPI's mcp-server-time")
    with MCPServer([program, "--local-timezone", "UTC"]) as server:
        zones = {"source_timezone": "UTC", "target_timezone": "Asia/Tokyo"}
        converted = result_of(server, "convert_time", time="12:00", **zones)
        failed = result_of(server, "get_current_time", timezone="Mars/Olympus")
    assert json.loads(converted.text)["target"]["datetime"].endswith("T21:00:00+09:00")
    assert failed.is_error
    assert "Mars/Olympus" in failed.text


def test_the_everything_server():
    program = installed("mcp-server-everything", "npm's @modelcontextprotocol/server-everything")
    names = ["get-sum", "get-tiny-image", "get-structured-content", "get-resource-links"]
    with MCPServer([program], only=names) as server:
        total = result_of(server, "get-sum", a=20, b=22)
        picture = result_of(server, "get-tiny-image")
        weather = result_of(server, "get-structured-content", location="Chicago")
        links = result_of(server, "get-resource-links", count=2)
    assert total.text == "The sum of 20 and 22 is 42."
    assert picture.images[0].url.startswith("data:image/png;base64,iVBOR")
    assert json.loads(weather.text).keys() == {"temperature", "conditions", "humidity"}
    assert links.text.count("[link to ") == 2
