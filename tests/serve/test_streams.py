import asyncio
import threading

import pytest
from tenacity import Retrying, stop_after_attempt

from agentgraph import END, Agent, Graph, GraphError, ModelError, node
from agentgraph.agent import ask_model
from agentgraph.models import Message, Reply
from agentgraph.testing import call
from tests.agent.agents import agent_for
from tests.kit import Box, only
from tests.serve.serving import serving
from tests.servers import PATIENCE, eventually


class Halting:
    """Says "one ", and the rest once it may. The first `failures` calls break off instead."""

    def __init__(self, failures=0):
        self.go, self.failures = threading.Event(), failures

    async def generate(self, request, on_text=None):
        on_text("one ")
        assert await asyncio.to_thread(self.go.wait, PATIENCE)
        self.failures -= 1
        if self.failures >= 0:
            raise ModelError("The stream broke.")
        on_text("two ")
        on_text("three")
        return Reply(Message("assistant", "one two three"))


def text_of(events):
    return "".join(data["text"] for _, kind, data in events if kind == "text")


@pytest.mark.parametrize("kind", ["sqlite", "postgres"])
def test_a_dropped_stream_is_rejoined_on_another_server_in_the_middle_of_a_reply(kind, request):
    location = request.getfixturevalue("store_url") if kind == "postgres" else "runs.db"
    agent = Agent(model := Halting(), "A secret prompt.", name="a")
    with serving(agent, location=location) as one:
        stream = one["ada"].events(id := one["ada"].start("a", "Count."))
        first = next(stream)
        stream.close()
        with serving(agent, location=location) as two:
            threading.Timer(0.1, model.go.set).start()
            rest = list(two["ada"].events(id, after=first[0]))
            assert (text_of([first]), text_of(rest), rest[-1][2]["output"]) == (
                "one ",
                "two three",
                "one two three",
            )
            assert list(two["ada"].events(id)) == [first, *rest]
            assert list(two["ada"].events(id, after=rest[-1][0])) == []
            assert "secret" not in str(rest)


def test_a_graph_streams_the_models_of_only_the_nodes_that_are_named():
    from agentgraph.serve import Served

    def speaking(name):
        model, helper = (agent_for(lambda _, t=t: f"{name} {t}. ", name="h") for t in "12")

        async def speak(state, ctx):
            ctx.emit(name)
            await ask_model(ctx, "own", model.model, "Go.")
            await helper.call(ctx, "child", "Go.")

        return node(speak, name=name)

    screen, write, grade = map(speaking, ["screen", "write", "grade"])
    graph = Graph(Box, {screen: write, write: grade, grade: END}, name="g")
    for served, text in [(graph, ""), (Served(graph, stream=[write]), "write 1. write 2. ")]:
        with serving(served) as site:
            events = list(site["ada"].events(site["ada"].start("g", {})))
        assert text_of(events) == text
        progress = [data["data"] for _, kind, data in events if kind == "progress"]
        assert progress == ["screen", "write", "grade"]
    with pytest.raises(GraphError, match="Name one of these: screen, write, grade"):
        Served(graph, stream=["right"])
    with pytest.raises(GraphError, match="a list of nodes"):
        Served(graph, stream=write)


def test_a_node_that_runs_again_repeats_nothing_and_a_broken_reply_is_retracted():
    from agentgraph.serve import Served

    (model := Halting(failures=1)).go.set()

    @node(retry=Retrying(stop=stop_after_attempt(2)))
    async def work(state, ctx):
        ctx.emit({"done": 0})
        ctx.emit(object())
        await ask_model(ctx, "hidden", agent_for("Quiet.").model, "Go.", quiet=True)
        await ask_model(ctx, "draft", model, "Go.")
        await ctx.ask("ok", "Ok?", answer=bool)
        ctx.emit({"done": 1})

    with serving(Served(only(work, name="g"), stream=[work])) as site:
        id = (solo := site["solo"]).start("g", {})
        solo.post(f"/runs/{id}/answers", {solo.stop(id)["questions"][0]["id"]: True})
        events = list(solo.events(id))
    kinds = [kind for _, kind, _ in events]
    assert [data["data"] for _, kind, data in events if kind == "progress"] == [
        {"done": 0},
        {"done": 1},
    ]
    assert text_of(events[(cut := kinds.index("retract")) :]) == "one two three"
    assert (events[cut][2]["id"], kinds.count("stop")) == (events[cut - 1][2]["id"], 1)


def test_an_agents_tools_and_sub_agents_are_not_streamed():
    inner = agent_for("Inner words.", name="inner")
    with serving(agent_for([call("inner", query="Go."), "Outer."], inner, name="a")) as site:
        events = list(site["ada"].events(id := site["ada"].start("a", "Hi.")))
        assert (text_of(events), "Inner" in str(events)) == ("Outer.", False)
        run = site.store.load(id)
    replayed = agent_for([], agent_for([], name="inner"), name="a").replay(run)
    assert (replayed.output, "<svg" in run.draw().svg) == ("Outer.", True)


def test_a_reader_that_stalls_holds_back_no_run_and_misses_nothing():
    async def chatter(state, ctx):
        for number in range(3000):
            ctx.emit([number, "x" * 3000])
            await asyncio.sleep(0)

    with serving(only(chatter, Box, name="g")) as site:
        stream = site["ada"].events(id := site["ada"].start("g", {}))
        seen = [next(stream)]
        eventually(lambda: site.store.info(id).status == "done")
        seen += stream
    assert [data["data"][0] for _, _, data in seen[:-1]] == list(range(3000))


def test_progress_is_known_by_its_place_and_not_by_its_value():
    async def work(state, ctx):
        ctx.emit(len(calls))
        calls.append(1)
        await ctx.effect("a", ctx.emit, "half")
        await ctx.ask("ok", "Ok?", answer=bool)
        await ctx.effect("b", ctx.emit, "half")

    calls = []
    with serving(only(work, name="g")) as site:
        id = (solo := site["solo"]).start("g", {})
        solo.post(f"/runs/{id}/answers", {solo.stop(id)["questions"][0]["id"]: True})
        assert [data["data"] for _, kind, data in solo.events(id) if kind == "progress"] == [
            0,
            "half",
            "half",
        ]
