"""Starting the test server, and calling its tools through an agent."""

import json
import subprocess
import sys
from contextlib import contextmanager
from importlib.util import find_spec
from pathlib import Path
from types import SimpleNamespace

import pytest

from agentgraph.testing import call
from tests.agent.agents import agent_for

COMMAND = [sys.executable, Path(__file__).with_name("mcp_server.py")]
needs_mcp = pytest.mark.skipif(
    find_spec("mcp") is None, reason='needs the mcp extra: pip install ".[mcp]"'
)


@contextmanager
def http_server(*arguments, port=0, cwd=None):
    """The URL of a server on 127.0.0.1."""
    command = [*COMMAND, "--http", str(port), *arguments]
    with subprocess.Popen(command, stdout=subprocess.PIPE, cwd=cwd) as process:
        try:
            yield f"http://127.0.0.1:{int(process.stdout.readline())}/mcp"
        finally:
            process.kill()


def result_of(source, name, /, **arguments):
    """The message that a model gets for one approved call of a tool in `source.tools`."""
    agent = agent_for([call(name, **arguments), "ok"], source.tools, approver=lambda *_: True)
    assert agent.run("Go.").status == "done"
    return agent.messages[-2]


def calls(folder="."):
    file = Path(folder, "calls")
    return file.read_text(encoding="utf-8").split() if file.exists() else []


def message_for(fn, **arguments):
    """The message that a model gets for one call of a function."""
    return result_of(SimpleNamespace(tools=[fn]), fn.__name__, **arguments)


def plain_server(*tools, cursor=None):
    """The command of a server with no SDK, which lists `tools` as given and echoes each call."""
    return [
        sys.executable,
        str(Path(__file__).with_name("plain_server.py")),
        json.dumps([tools, cursor]),
    ]
