"""Which thread and loop a run's code gets, and how its caller interrupts it."""

import asyncio
import contextvars
import os
import signal
import sqlite3
import threading
import time
from contextvars import ContextVar

import pytest

from agentgraph import END, Graph, node, open_store
from tests.engine.counting import ask, count, counter
from tests.kit import Box, answer, only
from tests.servers import eventually


def test_a_run_with_async_nodes_works_inside_a_running_loop():
    async def notebook():
        graph = only(ask)
        return answer(graph, graph.run(Box()), True), list(graph.stream(Box()))

    run, events = asyncio.run(notebook())
    assert (run.state.value, events[-1].status) == (True, "paused")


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


def test_a_run_cancelled_while_it_stores_a_step_begins_no_further_node(monkeypatch):
    storing, release, paid = threading.Event(), threading.Event(), threading.Event()

    def pay(state):
        paid.set()

    def append(*arguments):
        if arguments[4].node == "pay":
            storing.set()
            release.wait(10)
        return real_append(*arguments)

    def linger(state):
        time.sleep(0.1)  # so that a commit is due

    graph = Graph(Box, {linger: pay, pay: END})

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
        assert (was_paid, store.load(run.id).status, run.path) == (False, "cancelled", ["linger"])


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
