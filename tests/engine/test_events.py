"""An event is read once, and as it was sent."""

import asyncio

import pytest
from pydantic import BaseModel, Field

from agentgraph import AnswerError, Client, GraphError, Worker, node, open_store
from tests.kit import Box, Outside, answer, only, tries


def receiver(hint):
    async def receive(state, ctx):
        state.value = repr(await ctx.receive("x", hint))

    return only(receive)


class Payment(BaseModel):
    id: str = Field(alias="paymentId")
    cents: int = Field(0, alias="amountCents")


class Hidden(BaseModel):
    pin: int = Field(0, exclude=True)


@pytest.mark.parametrize(
    "value",
    [
        {"paymentId": "a", "amountCents": 5},
        {"id": "a", "cents": 5},
        Payment(paymentId="a", amountCents=5),
    ],
)
def test_fields_may_go_by_their_aliases(value):
    graph = receiver(Payment)
    assert graph.send(graph.run(Box()), "x", value).state.value == "Payment(id='a', cents=5)"


@pytest.mark.parametrize(
    ("hint", "value"), [(str | bytes, b"a"), (dict, {1: 1}), (Hidden, Hidden(pin=7))]
)
def test_what_would_come_back_changed_is_refused(hint, value):
    run = (graph := receiver(hint)).run(Box())
    with pytest.raises(AnswerError):
        graph.send(run, "x", value)
    assert graph.load(run).status == "waiting"


@pytest.mark.parametrize(("hint", "value"), [(bytes, b"a"), (dict[int, int], {1: 1})])
def test_declared_bytes_and_keys_come_back(hint, value):
    graph = receiver(hint)
    assert graph.send(graph.run(Box()), "x", value).state.value == repr(value)


def test_branches_keep_their_events_whatever_order_they_run_in():
    give = Outside()

    async def share(state, ctx):
        async def branch(who, seconds):
            await ctx.effect(f"prepare {who}", asyncio.sleep, seconds)
            await ctx.effect(f"give {who}", give, [who, await ctx.receive("slot", str)])

        await ctx.gather(branch("slow", 0.02), branch("quick", 0))

    graph, client = only(share), Client(store := open_store())
    client.send(id := client.submit(graph, Box()), "slot", "one")
    Worker(graph, store=store).serve(once=True)
    assert graph.send(id, "slot", "two", store=store).status == "done"
    assert sorted(slot for _, slot in give.calls) == ["one", "two"]


def test_an_event_that_a_handler_read_goes_to_no_other_receive():
    flaky = Outside(ConnectionRefusedError())

    @node(retry=tries(2))
    async def work(state, ctx):
        try:
            await ctx.effect("try", flaky)
        except OSError:
            await ctx.receive("x", str)
            raise
        state.value = await ctx.receive("x", str)

    graph = only(work)
    run = graph.send(graph.run(Box()), "x", "for the handler")
    assert graph.send(run, "x", "for the node").state.value == "for the node"


def test_early_repeats_mend_a_bad_event_and_count_once_even_if_unread():
    async def later(state, ctx):
        await ctx.ask("go", "Go?", answer=bool)
        state.items = [await ctx.receive("x", int), await ctx.receive("x", int)]

    run = (graph := only(later)).run(Box())
    for name, value, key in [
        ("x", "bad", "a"),
        ("x", 1, "a"),
        ("x", 1, "a"),
        ("x", 2, "b"),
        ("y", 0, "c"),
    ]:
        Client(run.store).send(run.id, name, value, idempotency_key=key)
    assert answer(graph, run, True).state.items == [1, 2]
    assert graph.send(run, "y", 0, idempotency_key="c").status == "done"


async def two_types(state, ctx):
    await ctx.gather(ctx.receive("x", int), ctx.receive("x", str))


async def two_tasks(state, ctx):
    async def one():
        await ctx.receive("x", int)

    await asyncio.gather(one(), one())


async def no_json(state, ctx):
    await ctx.receive("x", Outside)


async def sends(state, ctx):
    await (other := receiver(int)).asend(await other.arun(Box()), "x", 1)


@pytest.mark.parametrize(
    ("fn", "message"),
    [
        (two_types, "two types"),
        (two_tasks, "Use ctx.gather"),
        (no_json, "not JSON data"),
        (sends, "idempotency_key"),
    ],
)
def test_mistakes_are_named(fn, message):
    with pytest.raises(GraphError, match=message):
        only(fn).run(Box())
