"""When a run's events reach its store, as another connection sees it."""

import asyncio
import time
from concurrent.futures import ThreadPoolExecutor
from threading import Event

import pytest
from pydantic_core import to_jsonable_python

from agentgraph import END, Agent, ConflictError, Graph, open_store, tool
from agentgraph.agent.threads import STEER, Steering
from agentgraph.journal.events import EventReceived, encode
from agentgraph.models import Message
from agentgraph.stores import writing
from agentgraph.testing import ScriptedModel, call
from tests.kit import Box, only
from tests.servers import eventually


@pytest.fixture
def store():
    with open_store("runs.db") as store:
        yield store


def stored_kinds(store):
    return [event.kind for event in store.load(store.find("last").id).events]


@pytest.mark.parametrize("is_async", [False, True])
def test_a_step_is_stored_while_the_next_node_blocks(store, is_async):
    def first(state): ...

    def second(state):
        eventually(lambda: store.find("last").node == "second", patience=20)

    graph = Graph(Box, {first: second, second: END})
    run = asyncio.run(graph.arun(Box(), store=store)) if is_async else graph.run(Box(), store=store)

    assert store.load(run.id).events == run.events


def test_a_store_that_hangs_delays_no_other_stores_commits(store, monkeypatch):
    hangs, is_over = Event(), Event()

    def first(state): ...

    def second(state):
        if state.value == "hung":
            is_over.wait(60)
        else:
            eventually(lambda: store.find("last").node == "second", patience=10)

    def hang(*arguments):
        hangs.set()
        is_over.wait(60)
        return append(*arguments)

    graph = Graph(Box, {first: second, second: END})
    monkeypatch.setattr(writing, "_OWNER_DELAY_SECONDS", 3600)  # so that only timers commit
    with open_store("other.db") as other, ThreadPoolExecutor(1) as pool:
        append = other.backend.append
        monkeypatch.setattr(other.backend, "append", hang)
        hung = pool.submit(graph.run, Box(value="hung"), store=other)
        try:
            assert hangs.wait(60) and graph.run(Box(), store=store).status == "done"
        finally:
            is_over.set()
        assert hung.result().status == "done"


@pytest.mark.parametrize("idempotent", [False, True])
def test_an_effect_that_may_change_something_has_a_commit_on_each_side(store, idempotent):
    async def pay(state, ctx):
        await ctx.effect("look", lambda: 1, read_only=True)
        during = await ctx.effect("pay", lambda: stored_kinds(store), idempotent=idempotent)
        assert during[1:] == ["effect_started", "effect_finished", "effect_started"]
        assert stored_kinds(store) == [*during, "effect_finished"]

    assert only(pay).run(Box(), store=store).status == "done"


def test_a_reply_is_stored_before_its_calls_run_and_only_the_stop_is_synced(store, monkeypatch):
    syncs, append = [], store.backend.append
    monkeypatch.setattr(store.backend, "append", lambda *a: syncs.append(a[-1]) or append(*a))

    @tool(read_only=True)
    def look() -> bool:
        return "effect_finished" in stored_kinds(store)

    agent = Agent(ScriptedModel([call("look"), "Done."]), tools=look, store=store, display="off")

    assert agent.run("Look.").state.messages[2].text.lower() == "true"
    assert syncs == [False] * (len(syncs) - 1) + [True]


def test_a_cancel_from_another_process_keeps_the_next_effect_from_beginning(store):
    paid = []

    async def pay(state, ctx):
        store.backend.request_cancel(ctx.run_id)  # which leaves no trace in this process
        await ctx.effect("pay", paid.append, 1)

    assert (only(pay).run(Box(), store=store).status, paid) == ("cancelled", [])


def test_a_cancel_that_comes_while_a_listener_holds_the_run_keeps_the_effect_from_beginning(store):
    paid = []

    async def pay(state, ctx):
        await ctx.effect("pay", paid.append, 1)

    def listener(event):
        if event.kind == "effect_started":
            store.backend.request_cancel(event.run_id)

    assert (only(pay).run(Box(), store=store, on_event=listener).status, paid) == ("cancelled", [])


def test_a_cancel_from_another_process_stops_a_loop_of_plain_steps(store):
    def spin(state):
        store.backend.request_cancel(store.find("last").id)

    graph = Graph(Box, {spin: {None: spin, ValueError: END}})

    assert graph.run(Box(), store=store).status == "cancelled"


def test_a_listener_hears_only_of_what_is_stored(store):
    def first(state): ...

    def second(state): ...

    for event in Graph(Box, {first: second, second: END}).stream(Box(), store=store):
        assert event in store.load(event.run_id).events


def test_steering_from_another_process_is_read_before_the_next_think(store):
    def first(request):
        steering = Steering("token", Message("user", "And be brief."))
        event = EventReceived(
            name=STEER, value=to_jsonable_python(steering), key="k", sent_at=time.time()
        )
        store.backend.post(store.find("last").id, encode(event), 0, 10**6)  # with no trace here
        return call("look")

    model = ScriptedModel([first, "Done."])
    look = tool(lambda: "Seen.", name="look", read_only=True)
    Agent(model, tools=look, name="a", store=store, display="off").run("Look.", thread="t")

    assert model.requests[1].messages[-1].text == "And be brief."


def test_the_row_fits_the_lines_though_a_branch_moves_during_a_commit(store, monkeypatch):
    position_of, is_committing, has_looked = writing.position_of, Event(), Event()

    def held_up(*arguments):
        position = position_of(*arguments)
        if position.in_flight == "pay":
            is_committing.set()
            time.sleep(0.1)
        return position

    def pay():
        has_looked.wait(20)

    def ship():
        in_flight = store.find("last").in_flight
        has_looked.set()
        return in_flight

    async def both(state, ctx):
        async def later():
            await asyncio.to_thread(is_committing.wait, 20)
            state.value = await ctx.effect("ship", ship)

        await ctx.gather(ctx.effect("pay", pay), later())

    monkeypatch.setattr(writing, "position_of", held_up)

    assert asyncio.run(only(both).arun(Box(), store=store)).state.value == "pay, ship"


def test_a_run_that_died_before_its_first_commit_is_not_called_queued(store, monkeypatch):
    graph = only(lambda state: None)
    with monkeypatch.context() as patch:
        patch.setattr(store.backend, "append", lambda *_: 1 / 0)
        with pytest.raises(ZeroDivisionError):
            graph.run(Box(), store=store)

    with pytest.raises(ConflictError, match=r"is crashed, not paused\. Use recover"):
        graph.resume(store.find("last").id, {}, store=store)
