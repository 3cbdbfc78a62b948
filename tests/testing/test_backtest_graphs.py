import asyncio
import sqlite3
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from dataclasses import dataclass
from pathlib import Path
from tempfile import mkdtemp

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from agentgraph import END, Agent, Graph, GraphError, RefusedError, node, open_store, tool
from agentgraph.distributed import Client, Worker
from agentgraph.graphs import refund
from agentgraph.replay.backtest import _READING
from agentgraph.stores.base import Backend
from agentgraph.testing import ScriptedModel, abacktest, backtest, call
from tests.kit import Box, Outside, answer, only, tries


def one(graph, run, **options):
    [result] = backtest(graph, [run], **options).results
    return result


def pay(amount: int, currency: str = "USD", reference: str = "") -> str:
    with Path("paid.txt").open("a") as ledger:
        ledger.write(f"{amount}\n")
    return f"paid {amount}"


def paying(*amounts, **options):
    async def work(box, ctx):
        for place, amount in enumerate(amounts):
            box.items.append(await ctx.effect(f"pay {place}", pay, amount, **options))

    return work


def test_the_refund_example_needs_no_deps():
    run = answer(refund.graph, refund.graph.run(refund.Ticket(amount=250)), True)
    result = one(refund.graph.bind(None), run)
    assert (result.outcome, result.run.state) == ("same", run.state)
    assert [action.kind for action in result.actions] == ["question", "call"]
    assert len(Path("refunds.txt").read_text().splitlines()) == 1


def test_steps_keys_and_defaults_do_not_count():
    async def old(box, ctx):
        box.value = await ctx.effect("pay", pay, 5, reference=ctx.idempotency_key("pay"))

    def first(box):
        pass

    async def new(box, ctx):
        key = ctx.idempotency_key("charge")
        box.value = await ctx.effect("charge", pay, amount=5, currency="USD", reference=key)

    run = only(old).run(Box())
    assert one(Graph(Box, {first: new, new: END}), run).outcome == "same"
    assert Path("paid.txt").read_text() == "5\n"


def test_another_last_state_is_a_changed_answer():
    async def counts(box, ctx):
        box.count = len(await ctx.effect("pay", pay, 5))

    assert one(only(counts), only(paying(5)).run(Box())).outcome == "changed_answer"


def test_another_function_under_the_same_key_is_a_change():
    def charge(amount: int) -> str:
        pytest.fail("it ran")

    async def work(box, ctx):
        await ctx.effect("pay 0", charge, 5)

    assert one(only(work), only(paying(5)).run(Box())).change.title == "charge in the place of pay"


def test_what_a_lambda_captured_counts():
    def graph(amount):
        async def work(box, ctx):
            await ctx.effect("pay", lambda: pay(amount))

        return only(work)

    run = graph(5).run(Box())
    assert one(graph(5), run).outcome == "same"
    assert one(graph(6), run).change.title == "pay: another object, or other captured values"


class Bank:
    def pay(self, amount: int) -> str:
        return "paid"


@dataclass
class Banks:
    first: Bank
    second: Bank
    notify: Callable[[str], str]


def test_whose_method_it_is_counts_with_or_without_deps():
    def graph(name):
        async def work(box, ctx):
            await ctx.effect("pay", getattr(ctx.deps, name).pay, 5)
            await ctx.effect("tell", ctx.deps.notify, "done")

        return only(work, deps=Banks)

    def make():
        return Banks(Bank(), Bank(), Outside())

    run = graph("first").run(Box(), deps=make())
    for options in ({}, {"make_deps": make}):
        assert one(graph("first"), run, **options).outcome == "same"
        assert one(graph("second"), run, **options).outcome == "changed_actions"


def test_branches_match_in_any_order_and_the_steps_of_one_child_do_not():
    def graph(*branches, name="till"):
        async def work(box, ctx):
            children = [only(paying(*amounts), name=name) for amounts in branches]
            await ctx.gather(*(ctx.call(str(i), c, Box()) for i, c in enumerate(children)), limit=1)
            await ctx.effect("last", pay, 9)

        return only(work)

    run = graph((1, 2), (3,)).run(Box())
    assert one(graph((3,), (1, 2)), run).outcome == "same"
    assert one(graph((2, 1), (3,)), run).problem.endswith("pay(amount=2), recorded 1.")
    assert one(graph((1, 2)), run).outcome == "changed_actions"
    assert one(graph((1, 2), (3,), name="other"), run).change.title == "pay: made in other"


def test_a_question_counts_by_its_words_and_its_place():
    def graph(prompt="Pay?", pays_first=False):
        async def work(box, ctx):
            if pays_first:
                await ctx.effect("pay", pay, 5)
            if await ctx.ask("sure", prompt, answer=bool) and not pays_first:
                await ctx.effect("pay", pay, 5)

        return only(work)

    run = answer(graph(), graph().run(Box()), True)
    assert one(graph("Pay it?"), run).change.title == "sure: other prompt"
    assert one(graph("Pay it?"), run, ignore={"sure": ["prompt"]}).outcome == "same"
    assert one(graph(pays_first=True), run).change.title == "pay in the place of sure"


def test_timers_are_skipped_and_events_come_by_name():
    def graph(*names, delay=0):
        async def work(box, ctx):
            await ctx.sleep("rest", delay)
            box.value = {name: await ctx.receive(name, int) for name in names}

        return only(work)

    old = graph("a", "b")
    run = old.run(Box())
    assert one(old, run).outcome == "same"
    for name, value in [("unread", 3), ("a", 1), ("b", 2)]:
        run = old.send(run, name, value)
    assert one(graph("b", "a", delay=9000), run).outcome == "same"
    assert one(graph("unread"), run).run.state.value == {"unread": 3}
    assert one(graph("c"), run).problem == "It waits for 'c', which the recording lacks."


def test_a_race_has_its_recorded_winner():
    async def work(box, ctx):
        box.value, _ = await ctx.race(
            paid=ctx.receive("paid", int),
            late=ctx.sleep("late", box.count),
            given_up=ctx.ask("stop", "Stop?", answer=bool),
        )

    graph = only(work)
    waiting = graph.run(Box(count=9000))
    runs = [graph.run(Box()), graph.send(graph.run(Box(count=9000)), "paid", 1), waiting]
    report = backtest(graph, runs)
    assert [(r.outcome, r.run.state.value) for r in report.results] == [
        ("same", "late"),
        ("same", "paid"),
        ("same", None),
    ]


def test_polling_for_ever_ends():
    def graph(wanted):
        async def work(box, ctx):
            while await ctx.effect(f"poll {box.count}", status, read_only=True) != wanted:
                box.count += 1

        return only(work)

    status = Outside("busy", "busy", "ready")
    run = graph("ready").run(Box())
    assert one(graph("ready"), run).outcome == "same"
    assert (one(graph("never"), run).outcome, len(status.calls)) == ("unfinished", 3)


def test_retries_and_recoveries_come_to_their_last_outcome():
    outside = Outside(RefusedError("busy"), TimeoutError(), "ok", *[RefusedError("no")] * 2)

    async def work(box, ctx):
        box.value = await ctx.effect("send", outside, retry=tries(2))

    graph = only(work)
    with pytest.raises(TimeoutError) as raised:
        graph.run(Box())
    recovered = answer(graph, graph.recover(raised.value.run), "retry")
    with pytest.raises(RefusedError) as raised:
        graph.run(Box())
    report = backtest(graph, [recovered, raised.value.run])
    assert [(r.outcome, r.run.status) for r in report.results] == [
        ("same", "done"),
        ("same", "failed"),
    ]
    assert len(outside.calls) == 5


def test_a_cancelled_run_does_not_show_what_came_next():
    async def rest(box, ctx):
        await ctx.sleep("rest", 9000)

    run = Graph(Box, {rest: (work := paying(5)), work: END}).run(Box())
    result = one(only(paying(5)), run.store.cancel(run.id))
    assert (result.outcome, "is cancelled" in result.problem) == ("unfinished", True)


def test_a_run_that_the_state_no_longer_fits_is_unfinished():
    result = one(refund.graph, only(paying(5)).run(Box()))
    assert (result.outcome, result.run, result.problem[:10]) == ("unfinished", None, "DriftError")


def test_a_run_inside_a_node_has_a_live_model_whose_cost_counts():
    from tests.testing.desk import follower

    async def work(box, ctx):
        box.value = (await Agent(follower(), display="off").arun("[]")).text

    result = one(only(work), only(work).run(Box()))
    assert (result.outcome, result.tokens) == ("same", 1000)


# Any recording, under any other code.

LEAVES = ["write", "idempotent", "read", "ask", "store", "send", "delete", "resume"]
WRAPPERS = [
    "child",
    "branches",
    "race",
    "catch",
    "retry",
    "nested",
    "thread",
    "pool",
    "live",
    "tool",
    "agent",
]
programs = st.recursive(
    st.lists(st.tuples(st.sampled_from(LEAVES), st.integers(0, 1)), min_size=1, max_size=3),
    lambda inner: st.lists(st.tuples(st.sampled_from(WRAPPERS), inner), min_size=1, max_size=2),
    max_leaves=4,
)


async def waits(box, ctx):
    await ctx.ask("go", "Go?", answer=bool)


class World:
    """Builds a graph from a program, and notes each write that really runs."""

    def __init__(self, store):
        self.store, self.written = store, []
        self.paused = only(waits).run(Box(), store=store)
        self.is_recording = True

    def write(self, value: int) -> int:
        self.written.append(value)
        return value

    def graph(self, program, **options):
        async def work(box, ctx):
            await self.run(program, ctx, "")

        return only(node(work, **options))

    async def run(self, program, ctx, prefix):
        for place, (kind, part) in enumerate(program):
            await (self.leaf if kind in LEAVES else self.wrap)(kind, part, ctx, f"{prefix}{place}.")

    async def leaf(self, kind, value, ctx, key):
        store, id = self.store, self.paused.id
        if kind in ("write", "idempotent"):
            await ctx.effect(key, self.write, value, idempotent=kind == "idempotent")
        elif kind == "read":
            await ctx.effect(key, abs, value, read_only=True)
        elif kind == "ask":
            await ctx.ask(key, "Sure?", answer=bool, responder=lambda: True)
        elif self.is_recording:
            pass
        elif kind == "store":
            await self.graph([("write", value)]).arun(Box(), store=store)
        elif kind == "send":
            store.send(id, "news", value, idempotency_key="once")
        elif kind == "delete":
            store.delete(id)
        else:
            await only(waits).aresume(id, {self.paused.questions[0].id: True}, store=store)

    async def wrap(self, kind, inner, ctx, key):
        graph = self.graph(inner, retry=tries(2) if kind == "retry" else None)

        async def start() -> None:
            await graph.arun(Box())

        if kind in ("child", "retry"):
            await ctx.call(key, graph, Box())
        elif kind == "branches":
            await ctx.gather(self.run(inner, ctx, f"{key}a"), self.run(inner, ctx, f"{key}b"))
        elif kind == "race":
            await ctx.race(a=self.run(inner, ctx, f"{key}a"), b=self.run(inner, ctx, f"{key}b"))
        elif kind == "catch":
            with suppress(BaseException):
                await self.run(inner, ctx, key)
        elif kind == "nested":
            with suppress(Exception):
                await start()
        elif kind == "thread":
            await asyncio.to_thread(graph.run, Box())
        elif kind == "pool":
            await asyncio.get_running_loop().run_in_executor(None, graph.run, Box())
        elif kind == "live":
            await ctx.effect(key, start, read_only=True)
        else:
            used = tool(start, read_only=True) if kind == "tool" else tool(graph, name="start")
            model = ScriptedModel(lambda r: "ok" if len(r.messages) > 1 else call("start"))
            await Agent(model, tools=used).call(ctx, key, "Go.")

    def record(self, program):
        try:
            run = self.graph(program).run(Box(), store=self.store)
        except Exception as error:
            run = error.run
        self.written.clear()
        self.is_recording = False
        return run


quickly = settings(
    max_examples=120, deadline=None, derandomize=True, suppress_health_check=list(HealthCheck)
)
never_awaited = pytest.mark.filterwarnings("ignore:coroutine .* was never awaited")


@never_awaited
@quickly
@given(programs, programs, st.booleans(), st.booleans())
def test_no_write_ever_runs(old, new, begins_alike, live_reads):
    world = World(open_store())
    run = world.record(old)
    result = one(world.graph(old * begins_alike + new), run, live_reads=live_reads)
    assert world.written == []
    if result.passed:
        assert sorted(map(str, result.actions)) == sorted(map(str, result.recorded_actions))


@never_awaited
@settings(quickly, max_examples=40)
@given(programs, programs, st.booleans())
def test_the_store_is_never_written_to(old, new, live_reads):
    path = Path(mkdtemp(dir="."), "runs.db")
    with open_store(path) as store, closing(sqlite3.connect(path)) as reader:
        world = World(store)
        run = world.record(old)

        def contents():  # the version changes with any commit by another connection
            return reader.execute("PRAGMA data_version").fetchall(), reader.serialize()

        before = contents()
        one(world.graph(new), run.id, store=store, live_reads=live_reads)
        assert contents() == before


@pytest.mark.parametrize("kind", ["store", "send", "delete", "resume"])
def test_code_that_would_write_to_the_store_stops_its_case(kind):
    world = World(open_store())
    run = world.record([("write", 1)])
    result = one(world.graph([("catch", [(kind, 0)]), ("write", 1)]), run)
    assert result.problem.startswith("It would have written to the store")
    assert (len(world.store.runs()), world.store.info(world.paused.id).status) == (2, "paused")


@pytest.mark.parametrize("kind", ["nested", "thread", "live", "tool"])
def test_a_write_in_a_run_that_the_code_starts_itself_is_a_change(kind):
    world = World(open_store())
    run = world.record([("read", 1)])
    result = one(world.graph([(kind, [("idempotent", 1)])]), run, live_reads=True)
    assert (result.change.title, world.written) == ("write: new call", [])


@pytest.mark.parametrize("is_async", [False, True])
@pytest.mark.parametrize(
    ("kind", "attempt"),
    [("write", "called write(value=1)"), ("ask", "asked"), ("store", "written to the store")],
)
def test_a_run_in_a_bare_thread_is_refused_until_the_backtest_ends(kind, attempt, is_async):
    world = World(open_store())
    run, graph = world.record([("read", 1)]), world.graph([("pool", [(kind, 1)])])
    report = asyncio.run(abacktest(graph, [run])) if is_async else backtest(graph, [run])
    [result], [refused] = report.results, report.refused
    assert (world.written, len(world.store.runs()), result.outcome) == ([], 2, "unfinished")
    assert attempt in refused and refused in result.problem and refused in str(report)
    assert "bare thread" in result.problem and "asyncio.to_thread" in result.problem
    with ThreadPoolExecutor() as pool:
        pool.submit(world.graph([("write", 2)]).run, Box()).result()
    assert world.written == [2]


def during_a_backtest(world, work):
    """Await `work()` in a task of the program's, while a case is under way."""
    run = world.record([("read", 1)])

    async def main():
        began, ended = asyncio.Event(), asyncio.Event()

        async def hold(box):
            began.set()
            await ended.wait()

        async def beside():
            await began.wait()
            try:
                await work()
            finally:
                ended.set()

        return (await asyncio.gather(abacktest(only(hold), [run]), beside()))[0]

    return asyncio.run(main())


async def in_a_bare_thread(fn):
    return await asyncio.get_running_loop().run_in_executor(None, fn)


def test_the_programs_tasks_and_workers_write_meanwhile_and_its_bare_threads_do_not():
    world = World(open_store())
    store, graph = world.store, only(paying(7), name="pays")

    async def work():
        await graph.arun(Box(), store=store)
        await asyncio.to_thread(graph.run, Box(), store=store)
        Client(store).submit(graph, Box())
        await in_a_bare_thread(lambda: Worker(graph, store=store).serve(once=True))
        with pytest.raises(GraphError, match="a process of its own"):
            await in_a_bare_thread(lambda: graph.run(Box()))

    assert len(during_a_backtest(world, work).refused) == 1
    assert Path("paid.txt").read_text() == "7\n" * 3


def test_a_served_app_writes_meanwhile():
    testclient = pytest.importorskip("fastapi.testclient")
    from agentgraph.serve import Caller, make_app

    world = World(open_store())

    def serve():
        graph = only(paying(7), name="pays")
        app = make_app(graph, store=world.store, authenticate=lambda request: Caller("ada"))
        with testclient.TestClient(app) as client:
            id = client.post("/pays/runs", json={"input": {}}).json()["id"]
            assert '"done"' in client.get(f"/runs/{id}/events").text

    assert during_a_backtest(world, lambda: in_a_bare_thread(serve)).refused == []
    assert Path("paid.txt").read_text() == "7\n"


def test_a_scorer_may_write():
    graph = only(paying(7))
    run = graph.run(Box())
    one(graph, run, scorers={"paid": lambda result: graph.run(Box()).status == "done"})
    assert Path("paid.txt").read_text() == "7\n" * 2


def test_each_method_of_a_backend_is_known_to_read_or_to_write():
    writing = {"create", "last_tick", "claim", "append", "release", "save_snapshot", "post"}
    writing |= {"request_cancel", "set_target", "delete", "erasing"}
    assert {name for name in vars(Backend) if not name.startswith("_")} - _READING == writing
