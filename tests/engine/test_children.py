import asyncio
import threading
import uuid
from typing import Literal

import pytest
from pydantic import Field

from agentgraph import (
    END,
    Context,
    DriftError,
    Graph,
    GraphError,
    State,
    StepLimitError,
    Usage,
    node,
)
from agentgraph.models import Message, Request
from agentgraph.testing import ScriptedModel
from tests.kit import Box, Outside, answer, only, tries


class Order(State):
    item: str
    shipped: bool = False


async def confirm(order: Order, ctx: Context[Outside]) -> Literal["yes", "no"]:
    return "yes" if await ctx.ask("ship", f"Ship {order.item}?", answer=bool) else "no"


async def ship(order: Order, ctx: Context[Outside]) -> None:
    await ctx.effect("ship", ctx.deps, order.item)
    order.shipped = True


shipping = Graph(Order, {confirm: {"yes": ship, "no": END}, ship: END}, deps=Outside)
express = Graph(Order, {ship: END}, deps=Outside)


def fan_out(child, limit=None, **options):
    @node(**options)
    async def each(state, ctx):
        calls = [ctx.call(item, child, Order(item=item)) for item in state.items]
        state.value = [order.shipped for order in await ctx.gather(*calls, limit=limit)]

    return only(each, deps=Outside)


@pytest.mark.parametrize("limit", [None, 1, 2])
def test_three_branches_each_wait_for_their_own_approval(limit):
    graph, post = fan_out(shipping, limit), Outside()
    run = graph.run(Box(items=["a", "b", "c"]), deps=post)
    ids = {question.prompt: question.id for question in run.questions}
    run = graph.resume(run, {ids["Ship c?"]: True}, deps=post)
    assert (len(run.questions), post.calls) == (2, ["c"])
    run = graph.resume(run, {ids["Ship b?"]: False, ids["Ship a?"]: True}, deps=post)
    assert (run.path, run.state.value, post.calls) == (["each"], [True, False, True], ["c", "a"])
    children = run.store.load(run.id).steps[0].children
    assert {c.key: [s.node for s in c.steps] for c in children}["b"] == ["confirm"]


@pytest.mark.parametrize("again", ["retry", "recover"])
def test_only_the_failed_branches_run_again(again):
    calls, failing = [], {"b", "c"}
    barrier = threading.Barrier(3, timeout=30)

    class Post(Outside):
        def __call__(self, item):
            calls.append(item)
            if len(calls) <= 3:
                barrier.wait()
            if item in failing:
                failing.remove(item)
                raise ConnectionRefusedError(item)

    state = Box(items=["a", "b", "c"])
    if again == "retry":
        run = fan_out(express, retry=tries(2)).run(state, deps=Post())
    else:
        with pytest.raises(OSError, match="b") as caught:
            fan_out(express).run(state, deps=Post())
        run = fan_out(express).recover(caught.value.run, deps=Post())
    assert (run.state.value, sorted(calls)) == ([True] * 3, ["a", "b", "b", "c", "c"])


def test_no_branch_begins_after_one_failed():
    post = Outside(OSError())
    with pytest.raises(OSError):
        fan_out(express, limit=1).run(Box(items=["a", "b"]), deps=post)
    assert post.calls == ["a"]


def test_gather_keeps_order_and_its_limit():
    active, most = set(), []

    async def work(number):
        active.add(number)
        most.append(len(active))
        await asyncio.sleep(0.001 * (10 - number))
        active.remove(number)
        return number

    async def each(state, ctx):
        state.items = await ctx.gather(*(ctx.effect(str(i), work, i) for i in range(10)), limit=3)
        state.value = await ctx.gather()

    assert only(each).run(Box()).state == Box(items=list(range(10)), value=[])
    assert max(most) == 3


def test_a_branch_may_be_a_coroutine_with_several_steps():
    post = Outside()

    async def each(state, ctx):
        async def branch(item):
            if item == "asks":
                await ctx.ask(item, "OK?", answer=bool)
            await ctx.effect(f"pack {item}", post, f"pack {item}")
            await ctx.effect(f"ship {item}", post, f"ship {item}")

        await ctx.gather(branch("asks"), branch("free"))

    run = only(each).run(Box())
    assert (run.status, post.calls) == ("paused", ["pack free", "ship free"])


def test_a_model_call_in_a_child_counts_in_the_usage_of_the_run():
    model = ScriptedModel(["hello"], usage=Usage(3, 4))

    async def write(state, ctx):
        request = Request([Message(role="user", text="Hi")])
        state.value = (
            await ctx.effect("write", model.generate, request, idempotent=True)
        ).message.text

    async def outer(state, ctx):
        state.value = (await ctx.call("inner", only(write), Box())).value

    run = only(outer).run(Box())
    assert (run.state.value, run.usage, run.steps[0].usage) == ("hello", Usage(3, 4), Usage(3, 4))


def test_nesting_and_a_childs_steps_have_limits():
    async def recurse(state, ctx):
        await ctx.call("deeper", graph, state)

    graph = only(recurse)
    with pytest.raises(GraphError, match="more than 20 deep"):
        graph.run(Box())

    def spin(state):
        return "again"

    async def outer(state, ctx):
        await ctx.call("spin", Graph(Box, {spin: {"again": spin, "done": END}}), Box())

    with pytest.raises(StepLimitError):
        only(outer).run(Box(), max_steps=5)


@pytest.mark.parametrize("declared", [True, False])
def test_a_changed_child_is_drift_and_the_old_code_can_still_go_on(declared):
    renamed = node(confirm, name="check")
    changed = Graph(Order, {renamed: {"yes": ship, "no": END}, ship: END}, deps=Outside)
    post, old = Outside(), fan_out(shipping)
    run = old.run(Box(items=["a"]), deps=post)
    with pytest.raises(DriftError, match="confirm was removed"):
        answer(fan_out(changed, calls=[changed] * declared), run, True, deps=post)
    assert post.calls == []
    finished = answer(old, run, True, deps=post) if declared else old.recover(run, deps=post)
    assert finished.state.value == [True]


def test_a_child_is_the_same_call_despite_a_random_default_but_not_after_an_edit():
    class Stamped(Order):
        stamp: str = Field(default_factory=lambda: uuid.uuid4().hex)
        notes: list[str] = []

    child, post, notes = Graph(Stamped, {ship: END}, deps=Outside), Outside(), ["first"]

    async def outer(state, ctx):
        order = Stamped(item="a")
        order.notes.extend(notes)
        await ctx.call("ship", child, order)
        await ctx.ask("ok", "OK?", answer=bool)

    graph = only(outer, deps=Outside)
    run = graph.run(Box(), deps=post)
    notes.append("second")
    run = answer(graph, run, True, deps=post)
    assert "The child 'ship' already had effects" in run.questions[0].prompt
    notes.pop()
    assert (graph.resume(run, {}, deps=post).status, post.calls) == ("done", ["a"])


def test_a_childs_handled_failure_stays_a_failure_on_resume():
    post, courier = Outside(OSError("closed")), Outside()

    async def send(state, ctx):
        try:
            await ctx.call("post", child, Box())
        except OSError as error:
            await ctx.effect("courier", courier, str(error))
        await ctx.ask("ok", "OK?", answer=bool)

    child, graph = only(lambda state: post()), only(send)
    assert answer(graph, graph.run(Box()), True).status == "done"
    assert (len(post.calls), courier.calls) == (1, ["closed"])


def test_a_retry_that_gives_a_child_another_state_gets_no_old_approval():
    amounts, post = [10], Outside()

    async def pay(state, ctx):
        if await ctx.ask("pay", "Pay?", answer=bool):
            await ctx.effect("pay", post, state.count)

    @node(retry=tries(2))
    async def outer(state, ctx):
        await ctx.call("pay", only(pay), Box(count=amounts[0]))
        amounts[0] = 9999
        raise OSError

    graph = only(outer)
    assert (answer(graph, graph.run(Box()), True).status, post.calls) == ("paused", [10])


def test_a_doubt_in_one_child_is_asked_before_the_next_child_repeats_it():
    calls = []

    async def wire():
        calls.append(1)
        await asyncio.sleep(60)

    async def pay(state, ctx):
        await ctx.effect("wire", wire)

    child = only(pay)

    @node(timeout=0.5, retry=tries(2))
    async def outer(state, ctx):
        await ctx.call("pay", child, Box(value=uuid.uuid4().hex))

    assert (only(outer).run(Box()).questions[0].in_doubt, calls) == ("pay", [1])


def test_a_child_that_gets_its_parents_state_survives_a_new_field():
    class Tagged(Order):
        tags: set[str] = set("abcdefgh")

    class Bigger(Tagged):
        stamp: str = Field(default_factory=lambda: uuid.uuid4().hex)

    def build(cls):
        child = Graph(
            cls, {ship: confirm, confirm: {"yes": END, "no": END}}, deps=Outside, name="child"
        )

        async def outer(state, ctx):
            await ctx.call("ship", child, state)

        return only(outer, cls, deps=Outside, name="parent").bind(post)

    post = Outside()
    assert (
        answer(build(Bigger), build(Tagged).run(Tagged(item="a")), True).status,
        post.calls,
    ) == ("done", ["a"])
