import asyncio
import contextvars
import gc
import os
import signal
import sqlite3
import threading
import time
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Literal

import pytest
import tenacity

from agentgraph import END, Context, Graph, GraphError, StepLimitError, StoreError, node, open_store
from tests.kit import Box, Outside, answer, only, tries
from tests.servers import eventually


def count(state: Box) -> Literal["again", "done"]:
    state.count += 1
    return "again" if state.count < state.value else "done"


counter = Graph(Box, {count: {"again": count, "done": END}})


async def ask(state: Box, ctx: Context[None]) -> None:
    state.value = await ctx.ask("go", "Go on?", answer=bool)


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


def test_a_run_with_async_nodes_works_inside_a_running_loop():
    async def notebook():
        graph = only(ask)
        return answer(graph, graph.run(Box()), True), list(graph.stream(Box()))

    run, events = asyncio.run(notebook())
    assert (run.state.value, events[-1].status) == (True, "paused")


def test_a_stream_yields_events_before_the_work_that_follows_them():
    order = []

    async def work(state, ctx):
        ctx.emit("half way")
        await ctx.effect("send", lambda: order.append("sent"))

    for event in only(work).stream(Box()):
        order.append(getattr(event, "data", event.kind))
    assert order[:4] == ["run_started", "half way", "effect_started", "sent"]


def test_leaving_a_stream_cancels_a_run_that_can_be_recovered():
    async def leave_async():
        async with counter.astream(Box(value=50)) as stream:
            async for event in stream:
                if event.seq == 2:
                    break
        return stream.run

    with counter.stream(Box(value=50)) as stream:
        next(event for event in stream if event.seq == 2)
    for run in (stream.run, asyncio.run(leave_async())):
        assert (run.status, run.state.count) == ("cancelled", 2)
        assert counter.recover(run).state.count == 50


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


def test_sync_code_in_a_lone_run_stays_on_the_callers_thread_and_may_start_a_loop():
    connection = sqlite3.connect(":memory:")  # usable on this thread alone
    variable = contextvars.ContextVar("variable")
    variable.set("kept")

    def use():
        return [
            asyncio.run(asyncio.sleep(0, connection.execute("SELECT 1").fetchone()[0])),
            variable.get(),
        ]

    def plain(state):
        state.items += use()

    async def with_effect(state, ctx):
        state.items += await ctx.effect("use", use)

    assert only(plain).run(Box()).state.items == [1, "kept"]
    assert (
        Graph(Box, {plain: with_effect, with_effect: END}).run(Box()).state.items == [1, "kept"] * 2
    )
    connection.close()


def test_sync_code_never_blocks_a_shared_loop():
    barrier = threading.Barrier(40, timeout=30)

    def meet(state):
        barrier.wait()

    async def meet_in_effect(state, ctx):
        state.count = await ctx.effect("meet", barrier.wait)

    graph = Graph(Box, {meet: meet_in_effect, meet_in_effect: END})

    async def together():
        return await asyncio.gather(*(graph.arun(Box()) for _ in range(40)))

    assert sorted(run.state.count for run in asyncio.run(together())) == list(range(40))


def test_a_nodes_own_timeout_holds_around_a_sync_effect():
    release = threading.Event()

    async def impatient(state, ctx):
        async with asyncio.timeout(0.02):
            await ctx.effect("wait", release.wait, 60)

    with pytest.raises(TimeoutError):
        only(impatient).run(Box())
    release.set()


@pytest.mark.parametrize("how", ["sync node", "sync effect", "async node"])
@pytest.mark.parametrize("in_notebook", [False, True])
def test_ctrl_c_leaves_a_cancelled_run_that_recovers(how, in_notebook):
    pressed = []

    def press():
        if not pressed:
            pressed.append(True)
            threading.Timer(0.01, os.kill, [os.getpid(), signal.SIGINT]).start()
            return 60
        return 0

    def sync_node(state):
        time.sleep(press())

    async def sync_effect(state, ctx):
        await ctx.effect("wait", lambda: time.sleep(press()), idempotent=True)

    async def async_node(state):
        await asyncio.sleep(press())

    fn = locals()[how.replace(" ", "_")]
    graph = Graph(Box, {count: {"again": count, "done": fn}, fn: END})

    async def interrupted():
        with pytest.raises(KeyboardInterrupt) as caught:
            graph.run(Box(value=2), store=store)
        return caught.value.run

    with open_store("runs.db") as store:
        if in_notebook:
            loop = asyncio.new_event_loop()
            run = loop.run_until_complete(interrupted())
            loop.close()
        else:
            with pytest.raises(StopIteration) as finished:
                interrupted().send(None)
            run = finished.value.value
        assert (run.status, store.load(run.id).status) == ("cancelled", "cancelled")
        assert graph.recover(run.id, store=store).state.count == 2


def test_a_run_that_never_waits_can_still_be_cancelled():
    async def spin(state):
        return "again"

    async def main():
        with open_store() as store:
            task = asyncio.create_task(
                Graph(Box, {spin: {"again": spin, "done": END}}).arun(Box(), store=store)
            )
            await asyncio.sleep(0)
            task.cancel()
            await asyncio.wait([task])
            return task.cancelled(), store.runs()[0].status

    assert asyncio.run(main()) == (True, "cancelled")


@pytest.mark.parametrize("location", [":memory:", "runs.db"])
def test_cancelling_does_not_wait_for_a_sync_node_and_its_late_result_is_dropped(location):
    entered, release, returned = threading.Event(), threading.Event(), threading.Event()

    def hang(state):
        entered.set()
        release.wait(10)
        state.count = 99
        returned.set()

    graph = Graph(Box, {count: {"again": count, "done": hang}, hang: END})

    async def main():
        task = asyncio.create_task(graph.arun(Box(value=2), store=store))
        await asyncio.to_thread(entered.wait, 10)
        task.cancel()
        with pytest.raises(asyncio.CancelledError) as caught:
            await task
        return caught.value.run

    with open_store(location) as store:
        run = asyncio.run(main())
        assert (store.load(run.id).status, returned.is_set()) == ("cancelled", False)
        release.set()
        assert returned.wait(10)
        assert (run.status, store.load(run.id).state["count"]) == ("cancelled", 2)
        assert asyncio.run(graph.arecover(run)).state.count == 99


def test_sync_nodes_see_the_callers_context_and_listeners_stay_on_its_loop():
    request, seen, threads = ContextVar("request"), [], set()

    def look(state):
        seen.append(request.get())
        request.set("changed")

    again = node(look, name="again")
    graph = Graph(Box, {look: again, again: END})

    async def main():
        request.set("mine")
        await graph.arun(Box())
        await graph.arun(Box(), on_event=lambda _: threads.add(threading.current_thread()))

    asyncio.run(main())
    assert (seen, threads) == (["mine"] * 4, {threading.current_thread()})


def test_the_default_store_lasts_as_long_as_its_run():
    graph = only(ask)
    run = graph.run(Box())
    assert graph.resume(run.id, {run.questions[0].id: True}).status == "done"
    run_id = graph.run(Box()).id
    gc.collect()
    with pytest.raises(StoreError, match="keep its Run in a variable"):
        graph.resume(run_id, {})


def test_a_listener_that_raises_fails_the_run_before_the_effect_and_leaves_no_doubt():
    outside = Outside()

    async def send(state, ctx):
        try:
            await ctx.effect("send", outside, 1)
        except Exception:
            state.value = "swallowed"

    def listener(event):
        if event.kind == "effect_started":
            raise BrokenPipeError

    graph = only(send)
    with pytest.raises(BrokenPipeError) as caught:
        graph.run(Box(), on_event=listener)
    assert outside.calls == []
    assert (graph.recover(caught.value.run).state.value, outside.calls) == (None, [1])


def test_a_run_cancelled_while_it_stores_a_step_begins_no_further_node(monkeypatch):
    storing, release, paid = threading.Event(), threading.Event(), threading.Event()

    def pay(state):
        paid.set()

    def append(*arguments):
        if arguments[4].node == "pay":
            storing.set()
            release.wait(10)
        return real_append(*arguments)

    graph = Graph(Box, {count: {"again": count, "done": pay}, pay: END})

    async def main():
        task = asyncio.create_task(graph.arun(Box(value=1), store=store))
        await asyncio.to_thread(storing.wait, 10)
        task.cancel()
        release.set()
        was_paid = paid.wait(0.2)  # on the loop, so the task has yet to hear of it
        with pytest.raises(asyncio.CancelledError) as caught:
            await task
        return caught.value.run, was_paid

    with open_store("runs.db") as store:
        real_append = store.backend.append
        monkeypatch.setattr(store.backend, "append", append)
        run, was_paid = asyncio.run(main())
        assert (was_paid, store.load(run.id).status, run.path) == (False, "cancelled", ["count"])


def test_a_run_does_not_outlive_its_loop():
    entered, release = threading.Event(), threading.Event()

    def hang(state):
        entered.set()
        release.wait(10)

    graph = Graph(Box, {hang: count, count: {"again": count, "done": END}})
    store, loop = open_store(), asyncio.new_event_loop()
    loop.set_exception_handler(lambda *_: None)  # it would complain of the pending task
    task = loop.create_task(graph.arun(Box(value=5), store=store))
    loop.run_until_complete(asyncio.sleep(0))
    assert entered.wait(10)
    loop.close()
    release.set()
    eventually(lambda: store.runs()[0].status != "running")
    run = store.load(store.runs()[0].id)
    assert (run.status, run.path, task.done()) == ("cancelled", [], False)


@pytest.mark.parametrize("kind", [asyncio.CancelledError, KeyboardInterrupt, SystemExit])
def test_an_interruption_in_a_sync_node_cancels_an_async_callers_run(kind):
    def interrupt(state):
        raise kind("from the node")

    async def main():
        with pytest.raises(kind, match="from the node") as caught:
            await only(interrupt).arun(Box())
        return caught.value.run.status, caught.value.run.error.name

    assert asyncio.run(main()) == ("cancelled", kind.__name__)
