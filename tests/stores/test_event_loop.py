"""However an async run goes and ends, its store is never used on the event loop's thread."""

import asyncio
import threading

import pytest

from agentgraph import Agent, AnswerError, Store, open_store
from agentgraph.testing import ScriptedModel
from tests.kit import Box, only


class Watched:
    """A real backend that notes which of its methods the main thread calls."""

    def __init__(self, backend):
        self.backend, self.on_the_loop = backend, []

    def __getattr__(self, name):
        found = getattr(self.backend, name)
        if not callable(found):
            return found

        def call(*args):
            if threading.current_thread() is threading.main_thread():
                self.on_the_loop.append(name)
            return found(*args)

        return call


async def cancelled(store):
    waiting = asyncio.Event()

    async def wait(state):
        waiting.set()
        await asyncio.Event().wait()

    task = asyncio.create_task(only(wait).arun(Box(), store=store))
    await waiting.wait()
    while task.cancel():  # again and again, as a web framework does
        await asyncio.sleep(0)


async def refused(store):
    async def ask(state, ctx):
        await ctx.ask("ok", "Go on?", answer=bool)

    graph = only(ask)
    run = await graph.arun(Box(), store=store)
    with pytest.raises(AnswerError):
        await graph.aresume(run, {run.questions[0].id: "no"})


async def conversation(store):
    agent = Agent(ScriptedModel(["one", "two", "three"]), store=store, display="off")
    first = await agent.arun("First")
    await agent.arun("Second")
    await agent.arun("Instead", after=first.id)


@pytest.mark.parametrize(
    ("story", "status"), [(cancelled, "cancelled"), (refused, "paused"), (conversation, "done")]
)
def test_the_loop_never_waits_for_the_disk(story, status):
    with open_store("runs.db") as store:
        store = Store(watched := Watched(store.backend))
        asyncio.run(story(store))
        assert watched.on_the_loop == []
        assert {(run.status, run.owned) for run in store.runs()} == {(status, False)}
