"""A run that waits again and again is woken without reading its whole journal."""

from typing import Literal

import pytest

from agentgraph import END, Client, Graph, Worker, open_store
from tests.kit import Box

TURNS = 20


async def add(box, ctx) -> Literal["again", "done"]:
    price = await ctx.effect("price", list, [box.count])
    number = await ctx.receive("number", int)
    box.count = price[0] + number
    return "again" if number else "done"


graph = Graph(Box, {add: {"again": add, "done": END}})


def send(store, number=1):
    return graph.send("sum", "number", number, store=store)


def begin(store, count=0):
    graph.run(Box(count=count), key="sum", store=store)
    for _ in range(TURNS):
        run = send(store)
    return run


@pytest.fixture
def lines_read(store, monkeypatch):
    read, lines = store.backend.read, []

    def counted(*args):
        lines.extend(found := read(*args))
        return found

    monkeypatch.setattr(store.backend, "read", counted)
    return lines


def test_an_event_costs_no_more_reading_as_the_run_grows(store, lines_read):
    run = begin(store)
    for turn in range(TURNS + 1, 3 * TURNS):
        lines_read.clear()
        run = send(store)
        assert run.state.count == turn
        assert len(lines_read) < 20
    assert run.events == store.load(run.id).events


def test_nor_through_a_worker(store, lines_read):
    id, worker = begin(store).id, Worker(graph, store=store)
    for _ in range(3):
        lines_read.clear()
        Client(store).send(id, "number", 1)
        worker.serve(once=True)
        assert len(lines_read) < 20
    assert store.load(id).state["count"] == TURNS + 3


def test_a_run_object_stays_as_it_was(store):
    kept = begin(store)
    assert [send(store, n).status for n in (1, 1, 0)] == ["waiting", "waiting", "done"]
    assert (kept.status, kept.state.count, len(kept.path)) == ("waiting", TURNS, TURNS)


def test_edits_to_a_run_object_change_nothing(store):
    begin(store).current.effects[0].result[0] = 1000
    assert [send(store).state.count for _ in range(3)] == [TURNS + 1, TURNS + 2, TURNS + 3]


def test_nor_do_edits_to_the_events_that_a_listener_got(store):
    begin(store)
    for turn in range(1, 5):
        events = []
        assert (
            graph.send("sum", "number", 1, store=store, on_event=events.append).state.count
            == TURNS + turn
        )
        next(event for event in events if event.kind == "effect_finished").result[0] = 1000


def test_what_another_process_did_meanwhile_counts():
    with open_store("runs.db") as here, open_store("runs.db") as there:
        begin(here)
        send(there, 100)
        assert send(here).state.count == TURNS + 101


def test_a_key_that_is_used_again_is_another_run():
    with open_store("runs.db") as here, open_store("runs.db") as there:
        there.delete(begin(here).id)
        begin(there, count=500)
        assert send(here).state.count == 500 + TURNS + 1
