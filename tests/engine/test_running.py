import asyncio
import gc
import threading
from dataclasses import dataclass
from typing import Literal

import pytest
import tenacity

from agentgraph import END, Graph, GraphError, StepLimitError, StoreError, node
from agentgraph.testing import run_graph
from tests.engine.counting import ask, counter
from tests.kit import Box, Outside, answer, only, tries


def test_a_run_tells_its_path_steps_and_state():
    run = counter.run(Box(value=2))
    assert (run.status, run.path, run.state.count, run.current) == ("done", ["count"] * 2, 2, None)
    assert [(step.index, step.edge, step.target) for step in run.steps] == [
        (0, "again", "count"),
        (1, "done", None),
    ]
    assert run.store.load(run.id).state == {"value": 2, "count": 2, "items": []}


def test_every_way_to_run_gives_the_same_journal():
    async def in_a_loop():
        streamed = [event async for event in counter.astream(Box(value=3))]
        return [
            (await counter.arun(Box(value=3))).events,
            streamed,
            counter.run(Box(value=3)).events,
        ]

    heard = []
    counter.run(Box(value=3), on_event=heard.append)
    for events in [heard, list(counter.stream(Box(value=3))), *asyncio.run(in_a_loop())]:
        assert [event.kind for event in events] == [
            "run_started",
            *["step_finished"] * 3,
            "run_stopped",
        ]
        assert [event.seq for event in events] == [0, 1, 2, 3, 4]
        assert len({event.run_id for event in events}) == 1


def test_a_stream_yields_events_before_the_work_that_follows_them():
    order = []

    async def work(state, ctx):
        ctx.emit("half way")
        await ctx.effect("send", lambda: order.append("sent"))

    for event in only(work).stream(Box()):
        order.append(getattr(event, "data", event.kind))
    assert order[:4] == ["run_started", "half way", "effect_started", "sent"]


async def read(box, ctx):
    box.value = await ctx.receive("number", int)


async def doze(box, ctx):
    await ctx.sleep("nap", 0)


async def inquire(box, ctx):
    await ctx.ask("go", "Go on?", answer=bool, responder=lambda: True)


async def read_in_a_child(box, ctx):
    await ctx.call("child", Graph(Box, {read: END}), Box())


def count_to_ten(box) -> Literal["again", "done"]:
    box.count += 1
    return "again" if box.count < 10 else "done"


@pytest.mark.parametrize("wait", [read, doze, inquire, read_in_a_child])
def test_max_steps_counts_from_the_end_of_the_last_wait(wait):
    graph = Graph(Box, {wait: count_to_ten, count_to_ten: {"again": wait, "done": END}})
    run = graph.run(Box(), max_steps=2)
    while run.status == "waiting":
        run = graph.send(run, "number", 1)
    assert (run.status, len(run.path)) == ("done", 20)


def test_max_steps_stops_a_loop_that_begins_after_a_wait():
    graph = Graph(Box, {read: count_to_ten, count_to_ten: {"again": count_to_ten, "done": END}})
    with pytest.raises(StepLimitError) as caught:
        graph.send(graph.run(Box(), max_steps=4), "number", 1)
    assert caught.value.run.state.count == 4


def test_the_test_kit_stops_a_loop_whose_timers_it_skips():
    async def poll(box, ctx) -> Literal["again", "done"]:
        await ctx.sleep("nap", 60)
        return "again"

    with pytest.raises(StepLimitError):
        run_graph(Graph(Box, {poll: {"again": poll, "done": END}}), Box())


def test_max_steps_stops_a_loop_and_recover_can_raise_it():
    assert counter.run(Box(value=5), max_steps=5).status == "done"
    with pytest.raises(StepLimitError, match="max_steps=5") as caught:
        counter.run(Box(value=6), max_steps=5)
    assert (caught.value.run.status, len(caught.value.run.path)) == ("failed", 5)
    assert counter.recover(caught.value.run, max_steps=6).status == "done"
    with pytest.raises(GraphError, match="positive integer"):
        counter.run(Box(), max_steps=0)


def test_a_nodes_exception_propagates_unchanged_with_a_note_and_the_run():
    error = KeyError("gone")

    def fail(state):
        state.count = 9
        raise error

    with pytest.raises(KeyError) as caught:
        only(fail).run(Box())
    run = error.run
    assert caught.value is error
    assert error.__notes__ == [f"in node 'fail' of run {run.id}"]
    assert (run.status, run.state.count, run.current.node, str(run.error)) == (
        "failed",
        0,
        "fail",
        "KeyError: 'gone'",
    )


def test_a_frozen_exception_propagates_too():
    @dataclass(frozen=True)
    class FrozenError(Exception):
        code: int

    with pytest.raises(FrozenError) as caught:
        only(lambda state: Outside(FrozenError(3))()).run(Box())
    assert caught.value.run.status == "failed"


@pytest.mark.parametrize("label", ["sideways", ["again"], 3])
def test_an_unknown_label_fails_the_run_even_past_an_error_edge(label):
    def stray(state):
        return label

    with pytest.raises(GraphError, match=r"stray returned .* which has no edge"):
        Graph(Box, {stray: {"again": END, Exception: END}}).run(Box())


def test_an_error_edge_takes_the_most_specific_class_and_drops_the_draft():
    def fail(state):
        state.count = 9
        raise FileNotFoundError(2, "No such file", "a.txt")

    async def handle(state, ctx):
        await ctx.ask("seen", "Seen?", answer=bool)
        state.items = [type(ctx.error).__name__, str(ctx.error), ctx.error.errno]

    async def afterwards(state, ctx):
        state.value = ctx.error is None

    graph = Graph(
        Box,
        {fail: {None: END, Exception: END, OSError: handle}, handle: afterwards, afterwards: END},
    )
    run = answer(graph, graph.run(Box()), True)
    assert run.steps[0].edge == "OSError"
    assert run.state == Box(
        value=True, items=["FileNotFoundError", "[Errno 2] No such file: 'a.txt'", 2]
    )


def test_retries_follow_the_policy_and_are_journaled():
    outside, waits = Outside(OSError("one"), OSError("two")), []
    policy = tries(3, wait=tenacity.wait_exponential(), sleep=waits.append)
    run = only(node(lambda state: outside(), retry=policy)).run(Box())
    assert waits == [1, 2]
    assert [str(failure) for failure in run.steps[0].failures] == ["OSError: one", "OSError: two"]


@pytest.mark.parametrize(("errors", "calls"), [([OSError()] * 5, 3), ([KeyError()], 1)])
def test_the_last_error_is_raised_as_it_is(errors, calls):
    outside = Outside(*errors)
    policy = tries(3, retry=tenacity.retry_if_exception_type(OSError))
    with pytest.raises(type(errors[0])):
        only(node(lambda state: outside(), retry=policy)).run(Box())
    assert len(outside.calls) == calls


@pytest.mark.parametrize("is_async", [True, False])
def test_a_timeout_takes_its_edge_and_a_late_node_changes_nothing(is_async):
    release = threading.Event()

    async def slow_async(state):
        state.count = 1
        await asyncio.sleep(60)

    def slow_sync(state):
        release.wait(60)
        state.count = 1

    slow = node(slow_async if is_async else slow_sync, timeout=0.02, name="slow")
    run = Graph(Box, {slow: {None: END, TimeoutError: END}}).run(Box())
    release.set()
    assert str(run.steps[0].error) == "TimeoutError: slow took longer than its timeout of 0.02 s"
    assert run.state.count == 0


def test_the_default_store_lasts_as_long_as_its_run():
    graph = only(ask)
    run = graph.run(Box())
    assert graph.resume(run.id, {run.questions[0].id: True}).status == "done"
    run_id = graph.run(Box()).id
    gc.collect()
    with pytest.raises(StoreError, match="keep its Run in a variable"):
        graph.resume(run_id, {})


def test_a_listener_that_raises_is_logged_and_the_run_goes_on(caplog):
    outside = Outside()

    async def send(state, ctx):
        try:
            await ctx.effect("send", outside, 1)
        except Exception:
            state.value = "swallowed"

    def listener(event):
        if event.kind == "effect_started":
            raise BrokenPipeError

    run = only(send).run(Box(), on_event=listener)
    assert (run.status, run.state.value, outside.calls) == ("done", None, [1])
    assert "BrokenPipeError" in caplog.text
