"""Timers, events and deadlines."""

import asyncio
import time
from datetime import UTC, datetime, timedelta

import pytest
from pydantic import BaseModel, field_validator

from agentgraph import (
    END,
    AnswerError,
    Client,
    ConflictError,
    Graph,
    GraphError,
    load_run,
)
from agentgraph.testing import ScriptError, check_crashes, in_turn, run_graph, run_node
from tests.kit import Box, Outside, answer, only

SOON = 0.05


def after_deadline(run):
    time.sleep(max(run.wakes_at - time.time(), 0) + 0.002)


class Shipped(BaseModel):
    tracking: str

    @field_validator("tracking")
    @classmethod
    def not_blank(cls, value):
        assert value.strip(), "it is blank"
        return value


class Cancelled(BaseModel):
    reason: str = ""


class Lost(BaseModel):
    reason: str = ""


def parcels(timeout=None, first=None):
    async def await_parcel(state, ctx):
        if first:
            await first(ctx)
        news = await ctx.receive("news", Shipped | Cancelled | Lost, timeout=timeout)
        state.value = repr(news)

    def refund(state):
        state.value = "refunded"

    return Graph(Box, {await_parcel: {None: END, TimeoutError: refund}, refund: END})


async def pause(ctx):
    await ctx.ask("ok", "Go on?", answer=bool)


@pytest.mark.parametrize("delay", [3600, timedelta(hours=1), "datetime"])
def test_a_sleeping_run_holds_nothing_and_says_when_it_wakes(delay, store):
    async def nap(state, ctx):
        await ctx.sleep(
            "nap", datetime.now(UTC) + timedelta(hours=1) if delay == "datetime" else delay
        )

    run = only(nap).run(Box(), store=store)
    info = store.info(run.id)
    assert (run.status, run.questions, info.owned, info.wakes_at) == (
        "waiting",
        [],
        False,
        run.wakes_at,
    )
    assert run.wakes_at == pytest.approx(time.time() + 3600, abs=60)
    assert only(nap).replay(run).status == "waiting"
    with pytest.raises(TimeoutError, match="still waiting"):
        only(nap).wait(run.id, store=store, timeout=0.01)


def test_a_deadline_is_journaled_once_and_effects_before_it_do_not_repeat(store):
    outside = Outside()

    async def nap(state, ctx):
        await ctx.effect("before", outside)
        await ctx.gather(ctx.sleep("long", 3 * SOON), ctx.sleep("short", SOON))
        await ctx.sleep("over", datetime(2020, 1, 1, tzinfo=UTC))

    graph = only(nap)
    run = graph.run(Box(), store=store)
    done = asyncio.run(graph.await_run(run.id, store=store))
    assert (done.status, len(outside.calls), len(done.steps[0].questions)) == ("done", 1, 3)
    assert done.events[-1].at >= done.steps[0].questions[0].deadline
    assert graph.replay(done).status == "done"


@pytest.mark.parametrize(
    "delay", [datetime(2030, 1, 1), "soon", None, float("inf"), float("nan"), True]
)
def test_a_bad_delay_is_named(delay):
    async def nap(state, ctx):
        await ctx.sleep("nap", delay)

    with pytest.raises(GraphError, match=r"nap .*Give"):
        only(nap).run(Box())


def test_an_event_wakes_its_run_by_key(store):
    graph = parcels(3600)
    run = graph.run(Box(), key="order-17", store=store)
    assert (run.status, store.info(run.id).waits_for) == ("waiting", "news")
    run = graph.send("order-17", "news", {"tracking": "1Z", "carrier": "any"}, store=store)
    assert run.state.value == graph.replay(run).state.value == "Shipped(tracking='1Z')"
    with pytest.raises(ConflictError, match="has finished"):
        graph.send("order-17", "news", {"tracking": "2"}, store=store)


def test_an_event_keeps_its_class_where_two_have_the_same_fields():
    graph = parcels()
    assert (
        graph.send(graph.run(Box()), "news", Lost(reason="sea")).state.value == "Lost(reason='sea')"
    )


def test_early_events_are_read_oldest_first_and_repeats_are_dropped(store):
    async def collect(state, ctx):
        await pause(ctx)
        state.items = [await ctx.receive("item", int) for _ in range(3)]

    graph = only(collect)
    run = graph.run(Box(), store=store)
    for name, value, key in [
        ("item", 1, "a"),
        ("other", 9, None),
        ("item", 1, "a"),
        ("item", 2, None),
    ]:
        assert graph.send(run, name, value, idempotency_key=key).status == "paused"
    assert store.info(run.id).wakes_at is None
    assert answer(graph, run, True).status == "waiting"
    assert graph.send(run, "item", 7, idempotency_key="a").status == "waiting"
    assert graph.send(run, "item", 3, idempotency_key="c").state.items == [1, 2, 3]
    assert graph.send(run, "item", 3, idempotency_key="c").status == "done"


@pytest.mark.parametrize("wrong", ["1Z", {"tracking": " "}, {"trackng": "1Z"}, object()])
def test_a_wrong_event_gets_an_error_and_harms_no_run(wrong, store):
    graph = parcels()
    run = graph.run(Box(), store=store)
    with pytest.raises(AnswerError, match="cannot take this 'news' event"):
        graph.send(run, "news", wrong, idempotency_key="k")
    assert store.info(run.id).status == "waiting"
    assert graph.send(run, "news", {"tracking": "1Z"}, idempotency_key="k").status == "done"


def test_a_wrong_event_that_came_early_is_passed_over():
    graph = parcels(first=pause)
    run = graph.run(Box())
    graph.send(run, "news", 5)
    graph.send(run, "news", {"tracking": "1Z"})
    run = answer(graph, run, True)
    assert (run.status, [e.kind for e in run.events].count("event_rejected")) == ("done", 1)


@pytest.mark.parametrize("moment", ["in an effect", "as it stops"])
def test_an_event_that_comes_while_the_run_has_an_owner_is_not_lost(moment, store):
    def send(*_):
        assert graph.send("k", "news", {"tracking": "1Z"}, store=store).status == "running"

    def listen(event):
        if event.kind == "attempt_failed" or (
            moment == "as it stops" and event.kind == "effect_finished"
        ):
            send()

    async def work(state, ctx):
        async def other():
            await ctx.effect("slow", asyncio.sleep, 0.02)

        if moment == "in an effect":
            await ctx.effect("ship", send)
            await ctx.receive("news", Shipped)
        else:
            await ctx.gather(ctx.receive("news", Shipped), other())

    graph = only(work)
    assert graph.run(Box(), key="k", store=store, on_event=listen).status == "done"


def test_the_deadline_decides_and_not_the_moment_of_looking(store):
    graph, client = parcels(10 * SOON), Client(store)
    in_time = graph.run(Box(), store=store)
    client.send(in_time.id, "news", {"tracking": "1Z"})
    late = graph.run(Box(), store=store)
    after_deadline(late)
    assert graph.wait(in_time).state.value == "Shipped(tracking='1Z')"
    run = graph.send(late, "news", {"tracking": "1Z"})
    assert run.state.value == graph.replay(run).state.value == "refunded"


def test_a_late_answer_does_not_count(store):
    bank = Outside()

    async def review(state, ctx):
        if await ctx.ask("ok", "Pay?", answer=bool, timeout=SOON):
            await ctx.effect("pay", bank)

    graph = Graph(Box, {review: {None: END, TimeoutError: END}})
    run = graph.run(Box(), store=store)
    answers = {run.questions[0].id: True}
    after_deadline(run)
    for resume in (
        Client(store).answer,
        lambda *given: graph.resume(*given, store=store),
        Client(store).answer,
    ):
        with pytest.raises(ConflictError, match=r"closed at .* UTC, so this answer does not count"):
            resume(run.id, answers)
    assert (store.load(run.id).steps[0].edge, bank.calls) == ("TimeoutError", [])


def test_a_responder_that_takes_too_long_is_late():
    async def review(state, ctx):
        await ctx.ask(
            "ok", "Pay?", answer=bool, timeout=0.01, responder=lambda: time.sleep(0.02) or True
        )

    with pytest.raises(TimeoutError, match="No answer to 'ok' came before the deadline"):
        only(review).run(Box())


def test_a_child_waits_and_a_person_outranks_the_clock():
    child = parcels()

    async def parent(state, ctx):
        _, done = await ctx.gather(pause(ctx), ctx.call("child", child, Box()))
        state.value = done.value

    graph = only(parent)
    run = graph.run(Box())
    assert (run.status, len(run.questions), len(run.waits)) == ("paused", 1, 2)
    with pytest.raises(AnswerError, match="no open question"):
        graph.resume(run, {next(q.id for q in run.waits if q.event): {}})
    assert answer(graph, run, True).status == "waiting"
    assert graph.send(run, "news", Cancelled()).state.value == "Cancelled(reason='')"


def test_an_export_carries_events_that_are_not_yet_in_the_journal(store):
    graph = parcels(first=pause)
    run = graph.run(Box(), key="k", tags={"a": "b"})
    Client(run.store).send("k", "news", {"tracking": "1Z"})
    run.store.export(run.id, "run.jsonl")
    store.import_run("run.jsonl")
    graph.send("k", "other", 1, store=store)
    assert answer(graph, graph.load("k", store=store), True).state.value == "Shipped(tracking='1Z')"
    assert (load_run("run.jsonl").key, len(store.runs(tags={"a": "b"}))) == ("k", 1)


def test_a_breakpoint_pauses_at_each_visit_and_may_change_the_state():
    def count(state):
        state.count += 1
        return "again" if state.count < 10 else None

    graph = Graph(Box, {count: {"again": count, None: END}})
    run = answer(graph, graph.run(Box(), pause_before=[count]), True)
    assert (run.status, run.state.count) == ("paused", 1)
    for wrong in (False, {"count": "many"}, {"colour": 1}):
        with pytest.raises(AnswerError):
            answer(graph, run, wrong)
    run = answer(graph, run, {"count": 20})
    assert (run.status, run.state_before(1).count, run.state.count) == ("done", 20, 21)
    assert graph.replay(run).state == graph.fork(run, at=1).state == run.state
    with pytest.raises(GraphError, match="cuont is not one node"):
        graph.run(Box(), pause_before=["cuont"])


def test_the_kit_delivers_events_and_skips_the_clock():
    async def nap(ctx):
        await ctx.sleep("nap", timedelta(days=30))

    graph = parcels(timedelta(days=3), first=nap)
    node = next(iter(graph.table))
    assert run_node(node, Box(), events={"news": Lost()}).changes == {"value": "Lost(reason='')"}
    assert run_node(node, Box()).paused
    run = run_graph(graph, Box(), events={"news": TimeoutError})
    assert run.state.value == graph.replay(run).state.value == "refunded"
    assert run.events[-1].at - run.events[0].at >= 33 * 86400
    assert check_crashes(graph, Box(), events={"news": in_turn(Lost())}).crashes > 4
    with pytest.raises(ScriptError, match="The event 'nwes' was given but never used"):
        run_graph(graph, Box(), events={"nwes": 1})
