"""A run that was paused is the same run as one that never was."""

import asyncio
import logging
from collections import Counter
from dataclasses import dataclass
from random import Random

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pydantic import BaseModel

from agentgraph import END, Graph, RefusedError, StateError, node, open_store
from tests.engine.random_graphs import fork
from tests.kit import Box, answer, only


def then_asking(body):
    async def work(state, ctx):
        await body(state, ctx)
        await ctx.ask("ok", "Go on?", answer=bool)

    return only(work)


@pytest.mark.parametrize("how", ["gather", "task group", "asyncio.gather"])
@pytest.mark.parametrize("delay", [0, 0.02])
def test_branches_get_their_results_in_the_order_in_which_they_finished(how, delay, store):
    async def body(state, ctx):
        has_fast = asyncio.Event()

        async def wait_for_fast() -> str:
            await has_fast.wait()
            return "slow"

        async def slow():
            state.items.append(await ctx.effect("slow", wait_for_fast))

        async def fast():
            await asyncio.sleep(delay)  # which the journal knows nothing of
            state.items.append(await ctx.effect("fast", str, "fast"))
            has_fast.set()

        await fork(how, [slow, fast], ctx)

    graph = then_asking(body)
    run = answer(graph, graph.run(Box(), store=store), True)
    assert run.state.items == graph.replay(run).state.items == ["fast", "slow"]


def test_answers_and_events_come_in_the_order_in_which_they_were_given():
    async def collect(state, ctx):
        async def one(wait):
            state.items.append(await wait)

        waits = (
            ctx.ask("a", "A?", answer=str),
            ctx.receive("b", str),
            ctx.ask("c", "C?", answer=str),
        )
        await ctx.gather(*map(one, waits))

    graph = only(collect)
    run = graph.run(Box())
    a, c = run.questions
    graph.resume(run, {c.id: "c"})
    graph.send(run, "b", "b")
    run = graph.resume(run, {a.id: "a"})
    assert run.state.items == graph.replay(run).state.items == ["c", "b", "a"]


LEAVES = ["effect", "read", "refused", "failed"]
FORKS = ["in turn", "gather", "limited", "task group", "asyncio.gather", "child"]


def graphs(leaves, forks):
    """The programs of each node of a line."""
    programs = st.recursive(
        st.sampled_from(leaves),
        lambda parts: st.tuples(st.sampled_from(forks), st.lists(parts, min_size=1, max_size=3)),
        max_leaves=7,
    )
    return st.lists(st.lists(programs, min_size=1, max_size=2), min_size=1, max_size=2)


def final_state(steps, seed, pauses):
    """Run programs that append to the state as they finish, with a question after each."""
    under_way, calls = set(), Counter()

    async def act(name: str, kind: str) -> str:
        """Of the calls under way, the seed decides which ends next, and not the clock."""
        calls[name] += 1
        under_way.add(rank := Random(f"{seed} {name}").random())
        try:
            quiet_turns = 0
            while quiet_turns < 80:
                await asyncio.sleep(0)
                quiet_turns = quiet_turns + 1 if rank == min(under_way) else 0
        finally:
            under_way.remove(rank)
        if kind in ("refused", "failed"):
            raise (RefusedError if kind == "refused" else KeyError)(name)
        return name

    def ask(ctx, key):
        return ctx.ask(key, "Go on?", answer=bool, responder=None if pauses else lambda: True)

    async def do(program, name, state, ctx):
        match program:
            case "ask":
                got = await ask(ctx, f"in {name}") and name
            case str(kind):
                try:
                    got = await ctx.effect(name, act, name, kind, read_only=kind == "read")
                except (RefusedError, KeyError) as error:
                    got = repr(error)
            case ("child", parts):
                child = only(as_node(parts, name, asks=False))
                below = await ctx.call(name, child, Box())
                state.items += below.items
                got = name
            case ("race", parts):
                named = {f"{name}.{i}": part for i, part in enumerate(parts)}
                got = (await ctx.race(**{n: do(p, n, state, ctx) for n, p in named.items()}))[0]
            case (how, parts):
                named = {f"{name}.{i}": part for i, part in enumerate(parts)}
                await fork(how, [lambda n=n: do(named[n], n, state, ctx) for n in named], ctx)
                got = name
        state.items.append(got)

    def as_node(parts, name, asks):
        async def fn(state, ctx):
            for i, part in enumerate(parts):
                await do(part, f"{name}.{i}", state, ctx)
                if asks:
                    await ask(ctx, f"after {name}.{i}")

        return node(fn, name=f"n{name}")

    nodes = [as_node(parts, str(i), asks=True) for i, parts in enumerate(steps)]
    graph = Graph(Box, dict(zip(nodes, [*nodes[1:], END], strict=True)))
    run = graph.run(Box())
    while run.questions:
        assert not run.questions[-1].in_doubt
        run = graph.resume(run, {run.questions[-1].id: True})
    assert (run.status, set(calls.values()) - {1}) == ("done", set())
    assert graph.replay(run).state == run.state
    return run.state


@settings(max_examples=100)
@given(graphs(LEAVES, [*FORKS, "race"]), st.integers(0, 99))
def test_paused_after_every_program_or_not_at_all_a_run_ends_in_the_same_state(steps, seed):
    assert final_state(steps, seed, pauses=True) == final_state(steps, seed, pauses=False)


@settings(max_examples=50)
@given(graphs([*LEAVES, "ask", "ask"], FORKS), st.integers(0, 99))
def test_paused_inside_branches_too_it_has_the_same_items(steps, seed):
    # A person answers later than a responder, so only the order may differ.
    paused, unbroken = (final_state(steps, seed, pauses).items for pauses in (True, False))
    assert sorted(paused) == sorted(unbroken)


class Line(BaseModel):
    cents: int = 0


def price(lines):
    lines[0].cents = 100


@pytest.mark.parametrize("idempotent", [False, True])
@pytest.mark.parametrize(
    ("fn", "value"),
    [(price, [Line()]), (list.clear, [1]), (lambda lines: lines.update(a=1), {})],
)
def test_an_effect_that_edits_its_argument_is_refused_by_name(fn, value, idempotent):
    async def work(state, ctx):
        await ctx.effect("prices", fn, value, idempotent=idempotent)

    graph = Graph(Box, {work: {None: END, Exception: END}})
    with pytest.raises(StateError, match=r"'prices' edited its argument (lines|0)\.") as caught:
        graph.run(Box())
    assert bool(caught.value.run.in_doubt) != idempotent


def test_an_effect_may_edit_what_deps_hold_and_other_branches_what_it_was_given():
    @dataclass
    class Shop:
        log: list

    async def count(items) -> int:
        await asyncio.sleep(0.01)
        return len(items)

    async def work(state, ctx):
        async def add():
            state.items.append(1)

        await ctx.effect("log", list.append, ctx.deps.log, "paid")
        state.count, _ = await ctx.gather(ctx.effect("count", count, state.items), add())

    shop = Shop([])
    assert (only(work, deps=Shop).run(Box(), deps=shop).state.items, shop.log) == ([1], ["paid"])


def test_receive_new_gives_every_unread_event_and_the_same_ones_when_the_node_runs_again(store):
    async def collect(state, ctx):
        await ctx.ask("begin", "Begin?", answer=bool)
        state.items = await ctx.receive_new("item", int)
        state.count = await ctx.receive("item", int)
        await ctx.ask("end", "End?", answer=bool)

    graph = only(collect)
    run = graph.run(Box(), store=store)
    for value in (1, "two", 2):
        store.send(run.id, "item", value)
    run = graph.send(answer(graph, run, True), "item", 3)
    store.send(run.id, "item", 4)
    run = answer(graph, run, True)
    assert run.state == graph.replay(run).state == Box(items=[1, 2], count=3)


def test_receive_new_does_not_wait_after_an_event_of_the_wrong_shape_which_is_logged(caplog):
    async def collect(state, ctx):
        await ctx.ask("begin", "Begin?", answer=bool)
        state.items = await ctx.receive_new("item", int)

    run = (graph := only(collect)).run(Box())
    run.store.send(run.id, "item", "two")
    with caplog.at_level(logging.WARNING, "agentgraph"):
        run = answer(graph, run, True)
    assert run.status == "done"
    assert "passed over the event 'item'" in caplog.text
    assert [name for name, _ in run.passed_over] == ["item"]
    assert "passed over" in run.store.info(run.id).problem


def test_an_idempotency_key_belongs_to_the_events_name():
    async def follow(state, ctx):
        state.items = [await ctx.receive(name, str) for name in ("paid", "shipped", "paid")]

    graph, store = only(follow), open_store()
    graph.run(Box(), key="17", store=store)
    for name, value, key in [("paid", "p", "17"), ("shipped", "s", "17"), ("paid", "again", "17")]:
        run = graph.send("17", name, value, idempotency_key=key, store=store)
    assert run.status == "waiting"
    assert graph.send("17", "paid", "q", store=store).state.items == ["p", "s", "q"]
