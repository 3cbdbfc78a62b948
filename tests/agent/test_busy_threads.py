"""Messages that arrive while a turn is open."""

import asyncio
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from agentgraph import (
    Agent,
    Client,
    ConflictError,
    GraphError,
    Worker,
    open_store,
)
from agentgraph.agent import AGENT
from agentgraph.models import Message, Reply
from agentgraph.testing import ScriptedModel
from tests.agent.agents import agent_for
from tests.agent.desk import PATIENCE, Desk, echo, texts
from tests.servers import eventually


def test_queued_messages_are_answered_in_order(store):
    runs = (desk := Desk(store)).while_busy("queue", "queue")
    assert [run.output for run in runs] == ["re held", "re m2", "re m3"]
    assert desk.history() == ["!hold", "held", "re held", "m2", "re m2", "m3", "re m3"]
    assert desk.agent.replay(runs[2]).output == "re m3"


def test_refuse_stores_nothing(store):
    with pytest.raises(ConflictError, match="busy"):
        (desk := Desk(store)).while_busy("refuse")
    assert desk.history() == ["!hold", "held", "re held"]
    assert desk.say("later", if_busy="refuse").output == "re later"


def test_interrupt_cancels_and_keeps_what_was_done(store):
    first, second = (desk := Desk(store)).while_busy("interrupt")
    assert (first.status, second.output) == ("cancelled", "re m2")
    assert desk.history() == ["!hold", "held", "m2", "re m2"]
    with pytest.raises(ConflictError, match="thread has moved on"):
        desk.agent.recover(first.id)


def test_interrupt_stops_the_model_in_mid_stream_and_keeps_its_words(store):
    class Slow:
        async def generate(self, request, on_text=None):
            if len(request.messages) == 1:
                on_text("Once upon")
                await asyncio.sleep(PATIENCE)
            return Reply(Message("assistant", "Stopped."))

    agent = Agent(Slow(), store=store, display="off")

    async def main():
        async for event in agent.astream("A story.", thread="t"):
            if event.kind == "progress":
                second = asyncio.create_task(agent.arun("Stop.", thread="t", if_busy="interrupt"))
        await second
        return await agent.ahistory("t")

    assert texts(asyncio.run(main())) == ["A story.", "Once upon", "Stop.", "Stopped."]


def test_steering_reaches_the_running_turn_once(store):
    runs = (desk := Desk(store)).while_busy("steer", "steer")
    assert [run.output for run in runs] == ["re m3"] * 3
    assert desk.history() == ["!hold", "held", "m2", "m3", "re m3"]
    assert len(desk.agent.model.requests) == 2
    assert desk.agent.replay(runs[0]).output == "re m3"
    assert desk.say("next", if_busy="steer").state.heard == {}


def test_a_keyed_message_that_was_heard_before_its_turn_was_stored_can_be_repeated(monkeypatch):
    desk, options = Desk(open_store()), {"key": "m2", "if_busy": "steer"}
    with ThreadPoolExecutor() as pool:
        pool.submit(desk.say, "!hold")
        assert desk.reached.wait(PATIENCE)
        with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
            patch.setattr(desk.store.backend, "create", lambda *_: 1 / 0)
            desk.say("m2", **options)
        desk.go.set()
    assert [desk.say("m2", **options).output for _ in range(2)] == ["re m2"] * 2
    assert desk.history() == ["!hold", "held", "m2", "re m2"]
    with pytest.raises(ConflictError, match="query"):
        desk.say("other", **options)


def test_steering_that_comes_too_late_is_a_turn_of_its_own(store):
    def model(request):
        if len(request.messages) == 1:
            Client(store).submit(agent, "two", thread="t", if_busy="steer")
        return echo(request)

    agent = agent_for(model, store=store, name="a")
    agent.run("one", thread="t")
    Worker(agent, store=store).serve(once=True)
    assert texts(agent.history("t")) == ["one", "re one", "two", "re two"]


def test_messages_beside_an_open_approval_change_nothing(store):
    desk = Desk(store)
    run = desk.say("!pay")
    assert "only tools that change nothing" in desk.say("!tip").output
    assert desk.say("!look").output == "re saw {}"
    assert "waiting for a person" in desk.agent.model.requests[-1].messages[2].text
    with pytest.raises(ConflictError):
        desk.say("no", if_busy="refuse")
    desk.agent.resume(run.id, {run.questions[0].id: True})
    assert (desk.say("!tip").output, desk.paid) == ("re paid 2", [1, 1])
    assert texts(desk.agent.history("t"), "user") == ["!pay", "!tip", "!look", "!tip"]
    assert desk.history()[-5:] == ["paid 1", "re paid 1", "!tip", "paid 2", "re paid 2"]


def test_interrupt_withdraws_an_approval(store):
    desk = Desk(store)
    run = desk.say("!pay")
    desk.say("news?")
    assert desk.say("!tip", if_busy="interrupt").output == "re paid 1"
    with pytest.raises(ConflictError):
        desk.agent.resume(run.id, {run.questions[0].id: True})
    assert "This call did not run." in desk.history()


def test_messages_that_steer_at_once_are_each_heard_once(store):
    desk = Desk(store)
    with ThreadPoolExecutor(9) as pool:
        pool.submit(desk.say, "!hold")
        assert desk.reached.wait(PATIENCE)
        runs = [pool.submit(desk.say, f"m{n}", if_busy="steer") for n in range(8)]
        while len(store.runs(thread="t")) < 9 and not any(run.done() for run in runs):
            time.sleep(0.005)
        desk.go.set()
    assert sorted(texts(desk.agent.history("t"), "user")) == ["!hold", *(f"m{n}" for n in range(8))]


def test_an_agent_with_its_own_table_is_not_steered_past_its_checks():
    desk = Desk(open_store(), table=dict(AGENT))
    assert [run.output for run in desk.while_busy("steer")] == ["re held", "re m2"]


def test_a_message_that_is_refused_interrupts_nothing():
    run = (desk := Desk(open_store())).say("!pay")
    with pytest.raises(GraphError):
        desk.say("Stop.", if_busy="interrupt", tags={"a": 1})
    assert desk.store.info(run.id).status == "paused"


def test_a_turn_that_would_wait_for_its_own_caller_is_refused():
    agent = agent_for(echo)
    with agent.stream("one", thread="t") as stream:
        next(stream)
        with pytest.raises(ConflictError, match="cannot end"):
            agent.run("two", thread="t")
    assert agent.run("two", thread="t").output == "re two"


def held_with(desk, pool, text, if_busy):
    """The ids of a held turn, and of a message that has come meanwhile."""
    pool.submit(desk.say, "!hold")
    assert desk.reached.wait(PATIENCE)
    pool.submit(desk.say, text, if_busy=if_busy)
    eventually(lambda: len(desk.store.runs(thread="t")) == 2)
    return [info.id for info in reversed(desk.store.runs(thread="t"))]


@pytest.mark.parametrize("if_busy", ["steer", "queue"])
def test_a_message_that_is_cancelled_in_time_is_never_read(store, if_busy):
    desk = Desk(store)
    with ThreadPoolExecutor() as pool:
        first, second = held_with(desk, pool, "!tip", if_busy)
        store.cancel(second)
        desk.go.set()
    assert (store.info(second).status, desk.paid) == ("cancelled", [])
    assert desk.agent.replay(store.load(first)).output == "re held"
    desk.say("next")
    assert desk.history() == ["!hold", "held", "re held", "next", "re next"]


def test_a_message_that_was_read_is_cancelled_with_the_turn_that_read_it(store):
    desk, thinking, go = Desk(store), threading.Event(), threading.Event()

    def model(request):
        if request.messages[-1].text == "!tip":
            thinking.set()
            assert go.wait(PATIENCE)
        return echo(request)

    desk.agent.model = ScriptedModel(model)
    with ThreadPoolExecutor() as pool:
        first, second = held_with(desk, pool, "!tip", "steer")
        desk.go.set()
        assert thinking.wait(PATIENCE)
        with pytest.raises(ConflictError, match=f"Cancel run {first}"):
            store.cancel(second)
        store.cancel(first)
        go.set()
    assert [info.status for info in store.runs(thread="t")] == ["cancelled"] * 2
    assert (desk.say("next").output, desk.paid) == ("re next", [])


@pytest.mark.parametrize("earlier", [[], ["one", "re one"]])
def test_a_message_that_is_cancelled_before_a_worker_takes_it_is_never_read(store, earlier):
    desk, client = Desk(store), Client(store)
    for text in earlier[:1]:
        desk.say(text)
    client.cancel(client.submit(desk.agent, "!tip", thread="t"))
    assert desk.history() == earlier
    desk.say("next", if_busy="interrupt")
    assert desk.history() == [*earlier, "next", "re next"]


def test_messages_that_an_interrupt_displaces_stay_in_the_history(store):
    desk = Desk(store)
    for text in ("one", "two"):
        Client(store).submit(desk.agent, text, thread="t")
    desk.say("three", if_busy="interrupt")
    assert desk.history() == ["one", "two", "three", "re three"]


@pytest.mark.parametrize("if_busy", ["steer", "queue"])
def test_cancelling_the_task_of_a_waiting_message_takes_it_back(store, if_busy):
    desk = Desk(store)

    async def main():
        first = asyncio.create_task(desk.agent.arun("!hold", thread="t"))
        assert await asyncio.to_thread(desk.reached.wait, PATIENCE)
        second = asyncio.create_task(desk.agent.arun("!tip", thread="t", if_busy=if_busy))
        await asyncio.to_thread(eventually, lambda: len(store.runs(thread="t")) == 2)
        second.cancel()
        await asyncio.wait([second])
        desk.go.set()
        await first

    asyncio.run(main())
    assert (store.runs(thread="t")[0].status, desk.paid) == ("cancelled", [])
    assert desk.history() == ["!hold", "held", "re held"]
