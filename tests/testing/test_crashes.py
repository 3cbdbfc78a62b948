import asyncio
from contextlib import closing
from itertools import count

import pytest

from agentgraph import Agent, Context, GraphError, ReActAgent
from agentgraph.testing import (
    ScriptedModel,
    ScriptError,
    agent_deps,
    agent_state,
    call,
    check_crashes,
    in_turn,
)
from tests.kit import Box, only
from tests.testing.shop import Bank, Order, guarded_add, shop


def check(node):
    return check_crashes(only(node, deps=Bank), Box(), make_deps=Bank, observe=lambda b: b.paid)


@pytest.mark.parametrize("errors", [0, 2, 3])
def test_a_sound_graph_pays_once_wherever_it_crashes(errors):
    banks = []

    def make_bank():
        banks.append(Bank(*(ConnectionRefusedError(n) for n in range(errors))))
        return banks[-1]

    report = check_crashes(shop, Order(), make_deps=make_bank, answers={"ok": in_turn(True)})
    assert report.in_doubt == ["pay"]
    assert report.crashes == len(banks) - 2 >= len(report.run.events)
    assert {tuple(bank.paid) for bank in banks} == {(5,) if errors < 3 else ()}


def test_finds_a_call_outside_an_effect():
    async def pay(box, ctx):
        ctx.deps.pay(5)

    with pytest.raises(
        AssertionError, match=r"event 0 \(run_started\).*step 0 \(pay\).*ctx.effect"
    ):
        check(pay)


def test_finds_an_effect_that_is_not_as_idempotent_as_it_says():
    async def pay(box, ctx):
        await ctx.effect("pay", ctx.deps.pay, 5, idempotent=True)

    with pytest.raises(AssertionError, match=r'"observed": \[\n\+    5,'):
        check(pay)


@pytest.mark.parametrize(
    ("changing", "words"),
    [("key", "under the same key each time"), ("argument", "the effect str in pay ran again")],
)
def test_finds_an_effect_whose_identity_changes(changing, words):
    async def pay(box, ctx):
        n = next(ctx.deps)
        await ctx.effect(f"pay{n if changing == 'key' else ''}", str, n)

    with pytest.raises(AssertionError, match=words):
        check_crashes(only(pay, deps=count), Box(), make_deps=count)


def test_tells_chance_from_a_crash():
    numbers = count()

    def draw(box):
        box.count = next(numbers)

    with pytest.raises(AssertionError, match="with no crash at all"):
        check_crashes(only(draw), Box())


def test_children_side_by_side():
    async def both(box, ctx: Context[Bank]):
        await ctx.gather(ctx.call("a", shop, Order(amount=1)), ctx.call("b", shop, Order(amount=2)))

    report = check_crashes(
        only(both, deps=Bank),
        Box(),
        make_deps=Bank,
        answers={"a/ok": True, "b/ok": True},
        observe=lambda bank: sorted(bank.paid),
    )
    assert report.run.status == "done"


@pytest.mark.parametrize(
    ("cls", "script"),
    [
        (Agent, [call("add", a=1), "2"]),
        (ReActAgent, ["Add.", call("add", a=1), "Done.", call("finalAnswer"), "2"]),
    ],
)
def test_the_agents_are_crash_safe(cls, script):
    report = check_crashes(
        cls(ScriptedModel()).graph,
        agent_state(),
        make_deps=lambda: agent_deps(guarded_add, model=ScriptedModel(script)),
        answers={"add": True},
    )
    assert (report.run.state.answer, report.in_doubt) == ("2", ["add"])


def test_a_run_that_does_not_finish_proves_nothing():
    with pytest.raises(ScriptError, match="pauses on 'ok'"):
        check_crashes(shop, Order(), make_deps=Bank)
    with pytest.raises(ZeroDivisionError):
        check_crashes(only(lambda box: 1 / 0), Box())


def test_bound_deps_are_never_used():
    with pytest.raises(GraphError, match="Pass make_deps="):
        check_crashes(shop.bind(Bank()), Order())


def test_nor_are_those_of_a_child():
    real = Bank()

    async def order(box, ctx):
        await ctx.call("shop", shop.bind(real), Order())

    options = {"answers": {"shop/ok": True}, "observe": lambda bank: bank.paid}
    report = check_crashes(only(order, deps=Bank), Box(), make_deps=Bank, **options)
    assert report.in_doubt == ["pay"]
    with pytest.raises(ScriptError, match="bound to deps"):
        check_crashes(only(order), Box(), answers=options["answers"])
    assert real.paid == []


def test_an_effect_may_talk_to_a_server_under_a_timeout():
    async def reply(reader, writer):
        await asyncio.sleep(0.01)
        writer.write(b"receipt")
        writer.close()

    async def fetch() -> str:
        async with asyncio.timeout(60), await asyncio.start_server(reply, "127.0.0.1") as server:
            reader, writer = await asyncio.open_connection(*server.sockets[0].getsockname())
            with closing(writer):
                return (await reader.read()).decode()

    async def pay(box, ctx):
        box.value = await ctx.effect("pay", fetch)

    assert check_crashes(only(pay), Box()).run.state.value == "receipt"
