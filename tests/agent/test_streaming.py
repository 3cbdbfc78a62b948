import asyncio
import json
import threading

import pytest
from pydantic import BaseModel

from agentgraph import Agent, open_store, tool
from agentgraph.agent import ask_model
from agentgraph.models import Message, Reply
from agentgraph.testing import call
from tests.agent.agents import add, agent_for
from tests.kit import Box, only


class Pieces:
    def __init__(self, *pieces):
        self.pieces = pieces

    async def generate(self, request, on_text=None):
        for piece in self.pieces if on_text else ():
            on_text(piece)
        return Reply(Message("assistant", "".join(self.pieces)))


class City(BaseModel):
    name: str
    people: int


def updates(events, kind="text"):
    return [e for e in events if e.kind == "progress" and e.data.kind == kind]


def test_tokens_from_any_depth_say_where_they_came_from():
    inner = Agent(Pieces("c", "d"), name="inner")
    lead = agent_for([call("inner", query="Go."), "e"], inner, name="lead")

    async def work(state, ctx):
        await ask_model(ctx, "draft", Pieces("a", "b"), "Go.")
        await ask_model(ctx, "hidden", Pieces("x"), "Go.", quiet=True)
        await inner.call(ctx, "secret", "Go.", quiet=True)
        await lead.call(ctx, "ask", "Go.")

    seen = [
        (e.data.text, e.path, e.node, e.data.key, e.data.agent)
        for e in updates(only(work).stream(Box()))
        if e.data.text
    ]
    assert seen == [
        *((text, (), "work", "draft", "") for text in "ab"),
        *((text, ("ask", "inner"), "think", "model", "inner") for text in "cd"),
        ("e", ("ask",), "think", "model", "lead"),
    ]


@pytest.mark.parametrize(
    ("format", "pieces", "values"),
    [
        (
            City,
            ['{"na', 'me": "Os', 'lo", "people', '": 7}'],
            [{}, {"name": "Os"}, {"name": "Oslo"}, {"name": "Oslo", "people": 7}],
        ),
        (list[int], ['```json\n{"value": [1,', " 2]}\n```"], [[1], [1, 2]]),
    ],
)
def test_a_structured_answer_streams_as_partial_objects(format, pieces, values):
    stream = Agent(Pieces(*pieces), response_format=format, display="off").stream("Go.")
    assert [event.data.value for event in updates(stream, "partial")] == values


def test_a_long_answer_is_not_parsed_for_every_token():
    text = json.dumps({"items": list(range(5000))})
    stream = Agent(Pieces(*text), response_format="json", display="off").stream("Go.")
    partial = updates(stream, "partial")
    assert (len(partial) < 600, partial[-1].data.value) == (True, stream.run.output)


def test_resume_and_recover_stream():
    script = [call("add", a=1, b=2), ZeroDivisionError, "Three."]
    agent = agent_for(script, tool(add, requires_approval="always"), approver=None)
    run, seen = agent.run("Add."), []
    with pytest.raises(ZeroDivisionError):
        seen.extend(agent.stream_resume(run, {run.questions[0].id: True}))
    assert updates(seen, "result")[0].data.text == "3"

    async def recover():
        stream = agent.astream_recover(run)
        return updates([event async for event in stream])[0].data.text, stream.run.output

    assert asyncio.run(recover()) == ("Three.", "Three.")
    assert agent.messages[-1].text == "Three."


def test_another_connection_follows_a_run_from_a_cursor():
    go = threading.Event()
    agent = agent_for(
        [call("hold"), "Done."], tool(lambda: go.wait(30), name="hold"), store=open_store("runs.db")
    )
    begun = threading.Event()
    runner = threading.Thread(target=lambda: agent.run("Go.", on_event=lambda _: begun.set()))
    runner.start()
    assert begun.wait(30)
    with open_store("runs.db") as store, agent.store:
        id, seen = store.runs()[0].id, []
        for event in store.follow(id, after=1):
            go.set()
            seen.append(event)
        runner.join()
        assert seen == store.load(id).events[2:]


def test_a_listener_that_raises_stops_neither_the_run_nor_the_display(caplog, capsys):
    run = agent_for("Hello.", display="detailed").run("Hi.", on_event=lambda event: 1 / 0)
    assert (run.output, capsys.readouterr().out) == ("Hello.", "Hello.\n")
    assert "ZeroDivisionError" in caplog.text
