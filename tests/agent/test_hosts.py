"""Agents under gevent, on an event loop, and after a loop over a stream was left."""

import asyncio
import functools
import subprocess
import sys
import threading
from itertools import islice
from pathlib import Path

import pytest

from agentgraph import END, Agent, node
from agentgraph.agent import general
from agentgraph.testing import ScriptedModel
from tests.agent.agents import agent_for


@pytest.mark.parametrize("thread", [None, "t"])
@pytest.mark.parametrize("is_held", [False, True])
def test_the_next_run_works_after_a_break(thread, is_held):
    agent, held = agent_for(lambda request: "A long answer."), []

    def note(stream):
        held.extend([stream] * is_held)
        return stream

    async def main():
        for _ in range(2):
            async for event in note(agent.astream("First.", thread=thread)):
                if event.kind == "progress":
                    break
        return await agent.arun("Second.", thread=thread)

    assert asyncio.run(asyncio.wait_for(main(), 60)).status == "done"
    for _ in range(2):
        for event in note(agent.stream("Third.", thread=thread)):
            if event.kind == "progress":
                break
    assert agent.run("Fourth.", thread=thread).status == "done"
    assert [stream.run.status for stream in held] == ["cancelled"] * len(held)
    history = agent.history(thread) if thread else agent.messages
    asked = [message.text for message in history if message.role == "user"]
    assert asked == ["First.", "First.", "Second.", "Third.", "Third.", "Fourth."]


def test_a_stream_can_be_read_in_several_loops():
    stream = agent_for(["ok"]).stream("Go.")
    events = [*islice(stream, 2), next(stream), *stream]
    assert (events[0].kind, stream.run.output) == ("run_started", "ok")


@pytest.mark.parametrize("order", ["patch first", "import first"])
def test_greenlets_run_side_by_side(order):
    pytest.importorskip("gevent")
    pytest.importorskip("mcp")
    program = [sys.executable, Path(__file__).with_name("under_gevent.py"), order]
    assert subprocess.check_output(program, text=True, timeout=120).split() == ["ok"] * 6


def test_a_wrapper_of_the_agents_own_node_stays_off_the_event_loop():
    threads = []

    @functools.wraps(general.finalize)
    def finalize(state):
        threads.append(threading.current_thread())
        general.finalize(state)

    table = Agent(ScriptedModel([]), display="off").graph.table
    table[general.think]["answer"] = finalize
    table[node(finalize, name="wrapped")] = END
    agent = Agent(ScriptedModel(["Hi."]), table=table, display="off")
    assert asyncio.run(agent.arun("Hello.")).output == "Hi."
    assert threads and threading.main_thread() not in threads
