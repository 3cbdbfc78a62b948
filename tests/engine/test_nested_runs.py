"""A run that a node starts by itself, outside its journal."""

import asyncio
import subprocess
import sys
import threading
from contextlib import suppress

import pytest

from agentgraph import END, Agent, Client, Graph, GraphError, open_store, tool
from agentgraph.testing import ScriptedModel, call
from tests.kit import Box, answer, only


@pytest.fixture
def paid():
    return []


@pytest.fixture
def payer(paid):
    def payer(idempotent=False):
        @tool(idempotent=idempotent)
        def pay() -> str:
            """Pay."""
            paid.append(1)
            return "paid"

        return Agent(ScriptedModel([call("pay"), "Done."]), tools=[pay], display="off")

    return payer


def graph_that(work):
    async def settle(state, ctx):
        await work(ctx)
        await ctx.ask("ok", "Close it?", answer=bool)

    return only(settle)


def run_to_end(graph):
    return answer(graph, graph.run(Box()), True)


async def blocking(agent, ctx):
    agent.run("Pay.")


async def swallowing(agent, ctx):
    try:
        await agent.arun("Pay.")
    except Exception:
        return


async def after_an_effect(agent, ctx):
    await ctx.effect("note", str, 1)
    await agent.arun("Pay.")


OUTSIDE_THE_JOURNAL = {
    "awaited": lambda agent, ctx: agent.arun("Pay."),
    "blocking": blocking,
    "swallowing the error": swallowing,
    "after an effect": after_an_effect,
    "in a branch": lambda agent, ctx: ctx.gather(agent.arun("Pay."), asyncio.sleep(0)),
    "in a thread": lambda agent, ctx: asyncio.to_thread(agent.run, "Pay."),
}


@pytest.mark.parametrize("way", OUTSIDE_THE_JOURNAL)
def test_a_tool_that_a_resume_would_repeat_is_refused(way, payer, paid):
    graph = graph_that(lambda ctx: OUTSIDE_THE_JOURNAL[way](payer(), ctx))
    with pytest.raises(GraphError, match=r"^settle starts a run .* pay again.*agent\.call\("):
        graph.run(Box())
    assert paid == []


def output_of(agent) -> str:
    return agent.run("Pay.").output


IN_THE_JOURNAL = {
    "as a child": lambda agent, ctx: agent.call(ctx, "payer", "Pay."),
    "in an effect": lambda agent, ctx: ctx.effect("payer", lambda: output_of(agent)),
}


@pytest.mark.parametrize("way", IN_THE_JOURNAL)
def test_the_fixes_that_the_error_names_pay_once(way, payer, paid):
    assert run_to_end(graph_that(lambda ctx: IN_THE_JOURNAL[way](payer(), ctx))).status == "done"
    assert paid == [1]


def test_an_idempotent_tool_may_repeat(payer, paid):
    run_to_end(graph_that(lambda ctx: payer(idempotent=True).arun("Pay.")))
    assert paid == [1, 1]


def test_a_responder_may_run_an_agent(payer, paid):
    async def consult(state, ctx):
        await ctx.ask("ok", "Well?", answer=str, responder=lambda: output_of(payer()))

    assert only(consult).run(Box()).status == "done"
    assert paid == [1]


def test_runs_beside_a_node_or_after_it_are_free(payer, paid):
    async def main():
        entered, released, tasks = asyncio.Event(), asyncio.Event(), []
        over = asyncio.Event()

        async def outlive():
            await over.wait()
            await payer().arun("Pay.")

        async def linger(state, ctx):
            tasks.append(asyncio.create_task(outlive()))
            entered.set()
            await released.wait()

        graph = only(linger)
        lingering = asyncio.create_task(graph.arun(Box()))
        await entered.wait()
        await payer().arun("Pay.")
        released.set()
        await lingering
        over.set()
        await tasks[0]
        await graph.arun(Box())
        await payer().arun("Pay.")
        await tasks[1]

    asyncio.run(main())
    assert len(paid) == 4


def test_a_listener_may_run_an_agent(payer, paid):
    async def report(state, ctx):
        ctx.emit("Halfway.")

    def listener(event):
        if event.kind == "progress":
            payer().run("Pay.")

    assert only(report).run(Box(), on_event=listener).status == "done"
    assert paid == [1]


# A cancel reaches them.


def paying_twice(paid, between, **marks):
    """A graph that pays, calls `between` in an effect that only reads, and pays again."""

    async def pay(state, ctx):
        if state.count:
            await ctx.effect("first", paid.append, 1)
        await ctx.effect("between", between, read_only=True)
        await ctx.effect("second", paid.append, 2, **marks)

    return only(pay)


def around(inner, way="sync"):
    """A graph whose one effect runs `inner`."""

    def sync(count: int) -> None:
        inner.run(Box(count=count))

    async def awaited(count: int) -> None:
        await inner.arun(Box(count=count))

    async def in_a_thread(count: int) -> None:
        await asyncio.to_thread(sync, count)

    async def outer(state, ctx):
        fn = {"sync": sync, "awaited": awaited, "in a thread": in_a_thread}[way]
        await ctx.effect("inner", fn, state.count)

    return only(outer)


@pytest.fixture(params=["memory", "sqlite"])
def home(request, tmp_path):
    with open_store(tmp_path / "runs.db") if request.param == "sqlite" else open_store() as store:
        yield store


def cancelling(store):
    def cancel() -> None:
        for run in store.runs(status="running"):
            store.cancel(run.id)

    return cancel


@pytest.mark.parametrize("depth", [1, 2])
@pytest.mark.parametrize("is_async", [False, True])
@pytest.mark.parametrize("way", ["sync", "awaited", "in a thread"])
def test_a_cancel_stops_a_run_inside_an_effect(way, is_async, depth, home, paid):
    graph = paying_twice(paid, cancelling(home))
    for _ in range(depth):
        graph = around(graph, way)
    given = Box(count=1)
    run = asyncio.run(graph.arun(given, store=home)) if is_async else graph.run(given, store=home)
    assert (run.status, paid) == ("cancelled", [1])
    # The effect was half done, so it neither counts as done nor runs again unasked.
    assert [effect.key for effect in run.in_doubt] == ["inner"]
    assert (graph.recover(run).status, paid) == ("paused", [1])


@pytest.mark.parametrize("read_only", [False, True])
def test_a_call_whose_run_is_stopped_may_have_acted_by_itself(read_only, home, paid):
    inner = paying_twice(paid, cancelling(home))

    @tool(read_only=read_only)
    def pay() -> None:
        """Pay, then write a receipt."""
        paid.append(0)
        inner.run(Box())

    model = ScriptedModel([call("pay")] * 2)
    agent = Agent(model, tools=[pay], display="off", approver=None)
    run = agent.run("Pay.", thread="t", store=home)
    assert (run.status, len(run.in_doubt), paid) == ("cancelled", not read_only, [0])
    if not read_only:
        assert (agent.run("Go on.", thread="t", store=home).status, paid) == ("paused", [0])
        assert "may have taken effect" in model.requests[-1].messages[2].text


def test_a_cancel_by_another_process_stops_it_before_it_writes(tmp_path, paid):
    with open_store(tmp_path / "runs.db") as store:

        def cancel() -> None:
            command = ["cancel", store.runs()[0].id, "--store", str(tmp_path / "runs.db")]
            subprocess.run([sys.executable, "-m", "agentgraph", *command], check=False)

        run = around(paying_twice(paid, cancel)).run(Box(count=1), store=store)
        assert (run.status, paid) == ("cancelled", [1])


def test_a_cancel_stops_a_run_without_effects_before_its_next_step(home, paid):
    def first(state) -> None:
        cancelling(home)()

    def second(state) -> None:
        paid.append(1)

    run = around(Graph(Box, {first: second, second: END})).run(Box(), store=home)
    assert (run.status, paid) == ("cancelled", [])


def test_a_tool_that_times_out_takes_its_run_with_it(paid):
    released, ended = threading.Event(), threading.Event()
    inner = paying_twice(paid, lambda: released.wait(30))

    @tool(timeout=0.05)
    def slow() -> None:
        """Pay in a run of its own."""
        try:
            inner.run(Box())
        finally:
            ended.set()

    Agent(ScriptedModel([call("slow"), "Done."]), tools=[slow], display="off").run("Pay.")
    released.set()
    assert ended.wait(30) and paid == []


def test_a_node_whose_own_run_is_stopped_takes_no_error_edge(home, paid):
    inner = paying_twice(paid, cancelling(home), read_only=True)

    def look(state) -> None:
        inner.run(Box())

    run = Graph(Box, {look: {None: END, Exception: END}}).run(Box(), store=home)
    assert (run.status, run.path, paid) == ("cancelled", [], [])


@pytest.mark.parametrize("how", ["effect", "node", "timeout"])
def test_a_run_in_a_thread_stops_once_nobody_waits_for_it(how, paid):
    entered, released, ended = threading.Event(), threading.Event(), threading.Event()
    inner = paying_twice(paid, lambda: entered.set() or released.wait(30))

    def work(state=None) -> None:
        try:
            inner.run(Box())
        finally:
            ended.set()

    async def timed() -> None:
        async with asyncio.timeout(None) as limit:
            thread = asyncio.ensure_future(asyncio.to_thread(work))
            await asyncio.to_thread(entered.wait, 30)
            limit.reschedule(0)
            await thread

    async def outer(state, ctx):
        await ctx.effect("inner", timed if how == "timeout" else work)

    async def main():
        task = asyncio.create_task(only(work if how == "node" else outer).arun(Box()))
        await asyncio.to_thread(entered.wait, 30)
        if how != "timeout":
            task.cancel()
        await asyncio.gather(task, return_exceptions=True)
        released.set()

    asyncio.run(main())
    assert ended.wait(30) and paid == []


@pytest.mark.parametrize("has_context", [False, True])
@pytest.mark.parametrize("how", ["effect", "node"])
def test_a_task_that_outlives_an_interrupted_call_may_start_runs(how, has_context, paid):
    def count(state) -> None:
        paid.append(2)

    later = paying_twice(paid, lambda: None) if has_context else only(count)

    async def main():
        entered, over, consumers = asyncio.Event(), asyncio.Event(), []

        async def consume():
            await over.wait()
            return await later.arun(Box())

        async def work(state=None) -> None:
            consumers.append(asyncio.create_task(consume()))
            entered.set()
            await over.wait()

        async def outer(state, ctx):
            await ctx.effect("work", work)

        task = asyncio.create_task(only(work if how == "node" else outer).arun(Box()))
        await entered.wait()
        task.cancel()
        await asyncio.gather(task, return_exceptions=True)
        over.set()
        return await consumers[0]

    assert (asyncio.run(main()).status, paid) == ("done", [2])


def test_a_thread_that_nobody_waits_for_starts_no_run(paid):
    entered, released, ended = threading.Event(), threading.Event(), threading.Event()

    def work() -> None:
        entered.set()
        released.wait(30)
        with suppress(Exception):
            asyncio.run(paying_twice(paid, lambda: None).arun(Box(count=1)))
        ended.set()

    async def outer(state, ctx):
        await ctx.effect("work", work)

    async def main():
        task = asyncio.create_task(only(outer).arun(Box()))
        await asyncio.to_thread(entered.wait, 30)
        task.cancel()
        await asyncio.gather(task, return_exceptions=True)
        released.set()

    asyncio.run(main())
    assert ended.wait(30) and paid == []


def test_a_run_that_an_effect_queues_outlives_the_cancel(home, paid):
    queued, ids = paying_twice(paid, lambda: None), []

    def submit() -> None:
        [own] = home.runs()
        ids.append(Client(home).submit(queued, Box()))
        home.cancel(own.id)

    async def outer(state, ctx):
        await ctx.effect("submit", submit)

    assert only(outer).run(Box(), store=home).status == "cancelled"
    assert home.info(ids[0]).standing == "queued"
    assert (queued.recover(ids[0], store=home).status, paid) == ("done", [2])
