"""`ctx.race`, and asyncio's own ways to take the first of several."""

import asyncio
import time

import pytest

from agentgraph import END, Client, ConflictError, Graph, GraphError, RefusedError, node, open_store
from agentgraph.journal.events import decode
from agentgraph.testing import run_graph
from tests.kit import Box, Outside, answer, only, tries


def racing(make, then_ask=False, **options):
    async def first(state, ctx):
        state.value = list(await ctx.race(**make(state, ctx)))
        if then_ask:
            await ctx.ask("close", "Close?", answer=bool)

    return only(node(first, **options))


def job(late=600):
    return lambda _, ctx: {
        "finished": ctx.receive("finished", str),
        "failed": ctx.receive("failed", str),
        "late": ctx.sleep("late", late),
    }


def unread(run):
    return [event.name for event in run.store.load(run.id).record.mailbox.unread()]


@pytest.mark.parametrize("name", ["finished", "failed"])
def test_the_first_event_wins_and_the_run_replays(name, store):
    graph = racing(job())
    run = graph.run(Box(), store=store)
    assert (run.status, len(run.waits)) == ("waiting", 3)
    assert graph.replay(run).status == "waiting"
    run = graph.send(run, name, "text")
    assert (run.status, run.state.value) == ("done", [name, "text"])
    assert graph.replay(run).state == run.state


def test_a_timer_wins(store):
    graph = racing(job(0.05))
    assert graph.wait(graph.run(Box(), store=store)).state.value == ["late", None]


@pytest.mark.parametrize("names", [("finished", "failed"), ("failed", "finished")])
def test_of_waits_that_are_all_due_the_earliest_wins_and_the_rest_stay_unread(names, store):
    graph = racing(job(0.2))
    run = graph.run(Box(), store=store)
    for name in names:
        store.send(run.id, name, "text")
    time.sleep(max(run.wakes_at - time.time(), 0))
    sent = [event.sent_at for event in map(decode, store.backend.mail(run.id, 0))]
    expected = names[0] if sent[0] < run.wakes_at else "late"
    run = asyncio.run(graph.await_run(run))
    assert run.state.value[0] == expected
    assert unread(run) == [name for name in names if name != expected]


def test_an_event_after_the_deadline_loses_however_late_the_worker_looks(store):
    graph = racing(job(0.2))
    run = graph.run(Box(), store=store)
    time.sleep(0.2)
    if run.status == "waiting":
        run = graph.send(run, "finished", "text")
        assert unread(run) == ["finished"]
    assert run.state.value == ["late", None]


def test_an_event_of_the_wrong_shape_does_not_keep_its_place():
    async def hold(state, ctx):
        await ctx.ask("go", "Go?", answer=bool)

    first = next(iter(racing(job()).table))
    graph = Graph(Box, {hold: first, first: END})
    run = graph.run(Box())
    for name, value in [("finished", 1), ("failed", "why"), ("finished", "text")]:
        run.store.send(run.id, name, value)
    assert answer(graph, run, True).state.value == ["failed", "why"]


def test_the_winner_stays_when_the_node_runs_again(store):
    graph = racing(job(), then_ask=True)
    run = graph.send(graph.run(Box(), store=store), "failed", "why")
    assert [question.key for question in run.waits] == ["close"]
    store.send(run.id, "finished", "text")
    run = answer(graph, run, True)
    assert run.state.value == ["failed", "why"]


def approval(late):
    return lambda _, ctx: {
        "asked": ctx.ask("ok", "Pay?", answer=bool),
        "paid": ctx.receive("paid", int),
        "late": ctx.sleep("late", late),
    }


def test_an_answer_wins():
    graph = racing(approval(600))
    run = answer(graph, graph.run(Box()), False)
    assert run.state.value == graph.replay(run).state.value == ["asked", False]


@pytest.mark.parametrize("then_ask", [False, True])
@pytest.mark.parametrize("has_looked", [False, True])
def test_whoever_answers_a_losing_question_is_told(has_looked, then_ask):
    graph = racing(approval(600), then_ask)
    run = graph.run(Box())
    id = run.questions[0].id
    run.store.send(run.id, "paid", 5)
    if has_looked:
        assert id not in [q.id for q in graph.wait(run).questions]
    with pytest.raises(ConflictError, match="withdrawn"):
        graph.resume(run, {id: True})
    run = graph.load(run)
    assert (answer(graph, run, True) if then_ask else run).state.value == ["paid", 5]


@pytest.mark.parametrize("path", [":memory:", "runs.db"])
def test_a_timer_or_an_event_beats_a_read_that_is_under_way(path):
    store = open_store(path)

    async def hang(run_id, send):
        if send:
            store.send(run_id, "stop", 1, idempotency_key="stop")
        await asyncio.sleep(600)

    for send, expected in [(False, ["late", None]), (True, ["stop", 1])]:
        graph = racing(
            lambda _, ctx, send=send: {
                "read": ctx.effect("read", hang, ctx.run_id, send, read_only=True),
                "stop": ctx.receive("stop", int),
                "late": ctx.sleep("late", 600 if send else 0.05),
            },
            then_ask=True,
        )
        run = answer(graph, graph.run(Box(), store=store), True)
        assert (run.state.value, run.in_doubt) == (expected, [])
        assert graph.replay(run).state == run.state


@pytest.mark.parametrize("in_child", [False, True])
def test_a_losing_payment_finishes_and_is_not_made_again_unasked(in_child, store):
    paid, after = [], Outside()
    has_begun = None

    async def wire() -> str:
        has_begun.set()
        await asyncio.sleep(0.05)
        paid.append(1)
        return "receipt"

    async def pay(state, ctx):
        await ctx.effect("wire", wire)
        await ctx.effect("after", after)

    child = only(pay)

    async def first(state, ctx):
        nonlocal has_begun
        has_begun = asyncio.Event()
        paying = ctx.call("child", child, Box()) if in_child else pay(state, ctx)
        late = ctx.sleep("late", 600) if paid else has_begun.wait()
        return (await ctx.race(paid=paying, late=late))[0]

    run = Graph(Box, {first: {"paid": END, "late": first}}).run(Box(), store=store)
    assert (run.steps[0].edge, paid, after.calls, run.in_doubt) == ("late", [1], [], [])
    assert run.questions[0].about["result"] == "receipt"


@pytest.mark.parametrize("in_gather", [False, True])
def test_a_payment_that_a_loser_had_finished_is_not_made_again_unasked(in_gather):
    bank = Outside()

    async def pay_and_wait(ctx):
        await ctx.effect("pay", bank, 5)
        await ctx.receive("confirmed", bool)

    async def first(state, ctx):
        both = (
            ctx.gather(ctx.effect("pay", bank, 5), ctx.receive("confirmed", bool))
            if in_gather
            else pay_and_wait(ctx)
        )
        return (await ctx.race(paid=both, late=ctx.receive("late", int)))[0]

    graph = Graph(Box, {first: {"paid": END, "late": first}})
    run = graph.send(graph.run(Box()), "late", 1)
    assert ([q.in_doubt for q in run.questions], bank.calls) == (["pay"], [5])


def test_an_event_that_has_already_come_forestalls_a_payment(store):
    bank = Outside()

    async def first(state, ctx):
        await ctx.ask("go", "Go?", answer=bool)
        paying = ctx.effect("pay", bank, 5)
        state.value = (await ctx.race(paid=paying, stop=ctx.receive("stop", int)))[0]

    run = (graph := only(first)).run(Box(), store=store)
    store.send(run.id, "stop", 1)
    assert (answer(graph, run, True).state.value, bank.calls) == ("stop", [])


@pytest.mark.parametrize("in_child", [False, True])
def test_an_event_that_a_losing_gather_or_child_had_taken_is_unread_again(in_child):
    def both(ctx):
        return ctx.gather(ctx.receive("paid", int), ctx.gather(ctx.receive("packed", int)))

    async def collect(state, ctx):
        await both(ctx)

    child = only(collect)

    async def first(state, ctx):
        ready = ctx.call("child", child, Box()) if in_child else both(ctx)
        return (await ctx.race(ready=ready, late=ctx.receive("late", int)))[0]

    graph = Graph(Box, {first: {"ready": END, "late": first}})
    run = graph.run(Box())
    for name in ("packed", "late", "paid"):
        run = graph.send(run, name, 1)
    assert [step.edge for step in graph.replay(run).steps] == ["late", "ready"]


def test_a_loser_cleans_up_once_and_its_outcomes_replay():
    door = Outside()

    async def locked(ctx):
        await ctx.effect("lock", door, "lock")
        try:
            await ctx.effect("look", asyncio.sleep, 600, read_only=True)
        finally:
            await ctx.effect("unlock", door, "unlock")

    async def first(state, ctx):
        async def late():
            while not door.calls:
                await asyncio.sleep(0.01)
            await ctx.effect("nap", asyncio.sleep, 0.05, read_only=True)

        await ctx.race(done=locked(ctx), late=late())
        state.items = [ctx.outcome_of(key) for key in ("lock", "look", "unlock")]
        await ctx.ask("close", "Close?", answer=bool)

    run = answer(graph := only(first), graph.run(Box()), True)
    assert (run.state.items, door.calls) == (["done", "in_doubt", "done"], ["lock", "unlock"])
    assert graph.replay(run).state == run.state


def test_a_client_is_told_if_its_answer_would_lose():
    graph, store = racing(approval(600)), open_store()
    run = graph.run(Box(), store=store)
    Client(store).send(run.id, "paid", 5)
    with pytest.raises(ConflictError, match="'paid', which came first"):
        Client(store).answer(run.id, {run.questions[0].id: False})
    assert graph.wait(run).state.value == ["paid", 5]


def test_what_a_loser_did_before_it_lost_is_done_again_on_resuming():
    async def slow(state, ctx):
        state.items.append(await ctx.effect("quote", str, 5))
        state.items.append(await ctx.receive("never", str))

    graph = racing(
        lambda state, ctx: {"slow": slow(state, ctx), "go": ctx.receive("go", int)}, then_ask=True
    )
    run = answer(graph, graph.send(graph.run(Box()), "go", 1), True)
    assert run.state == graph.replay(run).state == Box(value=["go", 1], items=["5"])


def test_races_gathers_and_children_nest():
    child = racing(job())

    async def inner(ctx):
        return (await ctx.call("child", child, Box())).value

    graph = racing(
        lambda _, ctx: {
            "both": ctx.gather(ctx.receive("a", int), inner(ctx)),
            "either": ctx.race(b=ctx.receive("b", int), c=ctx.ask("c", "C?", answer=bool)),
        },
        then_ask=True,
    )
    run = graph.send(graph.run(Box()), "failed", "why")
    assert len(run.waits) == 3
    run = graph.send(run, "a", 1)
    assert [question.key for question in run.waits] == ["close"]
    run = answer(graph, run, True)
    assert run.state.value == graph.replay(run).state.value == ["both", [1, ["failed", "why"]]]


def test_an_error_that_comes_first_is_raised_and_a_retry_races_anew():
    bank = Outside(RefusedError())
    graph = racing(
        lambda _, ctx: {"stop": ctx.receive("stop", int), "paid": ctx.effect("pay", bank, 5)},
        retry=tries(2),
    )
    assert (graph.run(Box()).state.value, bank.calls) == (["paid", 5], [5, 5])


@pytest.mark.parametrize("in_a_race", [False, True])
def test_a_wait_in_a_losers_task_ends_when_an_error_wins(in_a_race):
    async def refuse():
        await asyncio.sleep(0.05)
        raise RefusedError

    async def sleep_in_a_task(ctx):
        async with asyncio.TaskGroup() as group:
            sleep = ctx.sleep("nap", 600)
            group.create_task(ctx.race(nap=sleep) if in_a_race else sleep)

    graph = racing(lambda _, ctx: {"a": ctx.effect("a", refuse), "b": sleep_in_a_task(ctx)})
    with pytest.raises(RefusedError):
        graph.run(Box())


def test_a_race_in_a_loop_takes_each_event_once():
    async def collect(state, ctx):
        while (won := await ctx.race(item=ctx.receive("item", int), end=ctx.receive("end", int)))[
            0
        ] == "item":
            state.items.append(won[1])

    graph = only(collect)
    run = graph.send(graph.run(Box()), "item", 1)
    for name, value in [("item", 2), ("item", 3), ("end", 0), ("item", 4)]:
        run.store.send(run.id, name, value)
    run = graph.wait(run)
    assert (run.state.items, unread(run)) == ([1, 2, 3], ["item"])


@pytest.mark.parametrize(
    ("events", "expected"), [({"failed": "why"}, ["failed", "why"]), ({}, ["late", None])]
)
def test_in_the_test_kit_a_given_event_wins_and_else_the_timer(events, expected):
    assert run_graph(racing(job()), Box(), events=events).state.value == expected


async def first_completed(state, ctx):
    tasks = [asyncio.create_task(ctx.receive(name, str)) for name in ("finished", "failed")]
    await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)


async def with_wait_for(state, ctx):
    await asyncio.wait_for(ctx.receive("finished", str), 5)


async def with_wait_for_in_a_branch(state, ctx):
    await ctx.gather(asyncio.wait_for(ctx.ask("ok", "OK?", answer=bool), 5), asyncio.sleep(0))


async def with_wait_for_around_branches(state, ctx):
    await asyncio.wait_for(ctx.gather(ctx.sleep("a", 9), ctx.sleep("b", 9)), 5)


async def with_no_branches(state, ctx):
    await ctx.race()


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
@pytest.mark.parametrize(
    ("fn", "message"),
    [
        (first_completed, r"ctx.receive\('finished'\) .* asyncio.wait,.*ctx.race"),
        (with_wait_for, r"ctx.receive\('finished'\) inside asyncio.wait_for.*timeout="),
        (with_wait_for_in_a_branch, r"ctx.ask\('ok'\) inside asyncio.wait_for"),
        (with_wait_for_around_branches, r"ctx.sleep\('a'\) inside asyncio.wait_for"),
        (with_no_branches, "no branches"),
    ],
)
def test_a_way_that_would_hang_or_set_no_deadline_is_refused_by_name(fn, message):
    with pytest.raises(GraphError, match=message):
        Graph(Box, {fn: {None: END, Exception: END}}).run(Box())
