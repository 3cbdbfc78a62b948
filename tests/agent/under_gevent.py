"""Prints "ok" for each kind of work that several greenlets did at once."""

# ruff: noqa: E402

import sys

from gevent import monkey

if sys.argv[1] == "import first":
    import agentgraph.agent  # noqa: F401
monkey.patch_all()

import asyncio
import json
import threading
import time
from pathlib import Path

import gevent
from gevent.pywsgi import WSGIServer

from agentgraph import Agent, open_store, tool
from agentgraph.models import OpenAIChat
from agentgraph.testing import ScriptedModel, call
from agentgraph.tools import MCPServer

together = threading.Barrier(3, timeout=60)  # so greenlets that only took turns would fail


def meet(n: int) -> int:
    together.wait()
    return n


async def meet_in_the_loop(n: int) -> int:
    together.wait()
    await asyncio.sleep(0.01)
    return n


def ask(fn, n, **options):
    script = ScriptedModel([call(fn.__name__, n=n), "Done."])
    agent = Agent(script, tools=fn, display="off", **options)
    for _ in agent.stream("Go."):
        time.sleep(0)
    return json.loads(agent.messages[-2].text)


def check(work):
    jobs = gevent.joinall([gevent.spawn(work, n) for n in range(3)], raise_error=True)
    print("ok" if sorted(job.value for job in jobs) == [0, 1, 2] else jobs)


def model_server(environ, start_response):
    text = json.loads(environ["wsgi.input"].read())["messages"][-1]["content"]
    together.wait()
    start_response("200 OK", [("content-type", "application/json")])
    choice = {
        "index": 0,
        "message": {"role": "assistant", "content": text},
        "finish_reason": "stop",
    }
    return [json.dumps({"choices": [choice]}).encode()]


check(lambda n: ask(meet, n))
check(lambda n: ask(meet_in_the_loop, n))
check(lambda n: ask(tool(meet, timeout=60), n))
with open_store("runs.db") as store:
    check(lambda n: ask(meet, n, store=store))
(web := WSGIServer(("127.0.0.1", 0), model_server, log=None)).start()
model = OpenAIChat("mock", base_url=f"http://127.0.0.1:{web.server_port}/v1", api_key="test-key")
shared = Agent(model, display="off")
check(lambda n: int(shared.run(str(n), thread=f"user-{n}").output))
command = [
    sys.executable,
    Path(__file__).parents[1] / "tools/plain_server.py",
    '[[{"name": "echo"}], null]',
]
with MCPServer(command, requires_approval="never") as server:
    check(lambda n: ask(server.tools[0], n)["arguments"]["n"])
