"""A whole tool loop through a real OpenAI-compatible server that someone else wrote."""

import os
import shutil
import socket
import subprocess
import time
from http.client import HTTPConnection
from pathlib import Path

import pytest

from agentgraph import Agent
from agentgraph.models import Message, OpenAIChat, ToolCall
from tests.models.gguf_file import gguf_file
from tests.models.real_models import SMALL_MODEL, real_model_marks

SERVER = shutil.which(os.environ.get("LLAMA_SERVER") or "llama-server")
pytestmark = [
    *real_model_marks("gguf"),
    pytest.mark.skipif(not SERVER, reason="needs llama-server on PATH or in LLAMA_SERVER"),
]


def is_ready(port):
    connection = HTTPConnection("127.0.0.1", port, timeout=5)
    try:
        connection.request("GET", "/health")
        return connection.getresponse().status == 200
    except OSError:
        return False
    finally:
        connection.close()


@pytest.fixture
def base_url(tmp_path):
    weights = gguf_file(SMALL_MODEL)
    template = Path(__file__).with_name("tools_template.jinja")
    with socket.create_server(("127.0.0.1", 0)) as placeholder:
        port = placeholder.getsockname()[1]
    command = [SERVER, "--model", weights, "--jinja", "--chat-template-file", template]
    command += ["--host", "127.0.0.1", "--port", str(port), "--ctx-size", "2048"]
    command += ["--temp", "0", "--n-predict", "80", "--threads", "1"]
    log = tmp_path / "server.log"
    with log.open("w") as output, subprocess.Popen(command, stdout=output, stderr=output) as server:
        try:
            deadline = time.monotonic() + 120
            while not is_ready(port):
                if server.poll() is not None or time.monotonic() > deadline:
                    pytest.fail(f"llama-server did not start:\n{log.read_text()}")
                time.sleep(0.1)
            yield f"http://127.0.0.1:{port}/v1"
        finally:
            server.kill()


def earlier_round(city, degrees):
    call = ToolCall(city, "get_temperature", f'{{"city": "{city}"}}')
    result = f"It is {degrees} degrees in {city}."
    return [
        Message("user", f"What is the temperature in {city}?"),
        Message("assistant", tool_calls=(call,)),
        Message("tool", result, tool_call_id=call.id),
        Message("assistant", result),
    ]


def test_an_agent_calls_a_tool_and_answers_from_its_result(base_url):
    asked = []

    def get_temperature(city: str) -> str:
        """Get the temperature in a city."""
        asked.append(city)
        return f"It is 17 degrees in {city}."

    # The server lets text precede a required call, so a model this small needs rounds to copy.
    history = [*earlier_round("Rome", 25), *earlier_round("Oslo", 4)]
    model = OpenAIChat("m", base_url=base_url)
    agent = Agent(model, tools=[get_temperature], messages=history, display="off")
    run = agent.run("What is the temperature in Paris?", tool_choice="required")

    assert asked == ["Paris"]
    assert run.path == ["think", "approve", "act", "observe", "think", "finalize"]
    assert "17" in run.output
    assert run.usage.input_tokens > run.usage.output_tokens > 0
