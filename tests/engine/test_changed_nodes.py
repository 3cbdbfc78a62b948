"""A node that takes another way when it runs again, which no check of names and types can see."""

import asyncio
from itertools import count

import pytest

from agentgraph import END, Agent, DriftError, Graph, Guard, node, tool
from agentgraph.testing import ScriptedModel, call
from tests.kit import Box, Outside, answer, only, tries


def test_a_denial_is_not_ignored_by_a_node_that_stopped_asking():
    bank, limit = Outside(), [100]

    async def review(state, ctx):
        return "yes" if limit[0] > 250 or await ctx.ask("ok", "Pay?", answer=bool) else "no"

    async def pay(state, ctx):
        await ctx.effect("pay", bank, 250)

    table = {review: {"yes": pay, "no": END}, pay: END}
    graph = Graph(Box, table, guards=[Guard(review, "yes", protects=pay)])
    run = graph.run(Box())
    limit[0] = 500
    for go_on in (lambda: answer(graph, run, False), lambda: graph.recover(run)):
        with pytest.raises(DriftError, match=r"ctx.ask\('ok'\).*ignored. Undo"):
            go_on()
    limit[0] = 100
    assert (graph.recover(run).path, bank.calls) == (["review"], [])


def test_a_denied_tool_does_not_run_once_it_needs_no_approval():
    bank = Outside()

    def agent(approval, *script):
        refund = tool(lambda: bank(250), name="refund", requires_approval=approval)
        return Agent(ScriptedModel(script), tools=[refund], approver=None, display="off")

    run = agent("always", call("refund")).run("Refund it.")
    with pytest.raises(DriftError, match="refund"):
        answer(agent("never", "Done."), run, False)
    assert bank.calls == []


@pytest.mark.parametrize(("choice", "paid"), [("retry", [250]), ({"result": None}, [])])
def test_an_effect_in_the_place_of_an_answered_question_waits_for_a_person(choice, paid):
    bank, asks = Outside(), [True]

    async def pay(state, ctx):
        if not asks[0] or await ctx.ask("ok", "Pay?", answer=bool):
            await ctx.effect("pay", bank, 250)

    graph = only(pay)
    run = graph.run(Box())
    asks[0] = False
    run = answer(graph, run, False)
    assert (run.questions[0].about["passed_over"], bank.calls) == ("ctx.ask('ok')", [])
    assert (answer(graph, run, choice).status, bank.calls) == ("done", paid)


def test_each_renamed_effect_is_in_doubt_and_a_new_one_after_them_is_not():
    bank, keys = Outside(), ["pay", "mail"]

    async def work(state, ctx):
        for number, key in enumerate(keys):
            await ctx.effect(key, bank, number)
        await ctx.ask("close", "Close?", answer=bool)
        await ctx.effect("log", bank, 2)

    graph = only(work)
    run = graph.run(Box())
    keys[:] = ["charge", "notify"]
    run = answer(graph, run, True)
    assert run.questions[0].about["passed_over"] == "ctx.effect('pay')"
    run = answer(graph, run, {"result": 0})
    assert run.questions[0].about["passed_over"] == "ctx.effect('mail')"
    run = answer(graph, run, {"result": 1})
    assert (run.status, bank.calls) == ("done", [0, 1, 2])


def test_a_renamed_child_does_not_repeat_its_effects():
    bank, key = Outside(), ["order"]

    async def pay(state, ctx):
        await ctx.effect("pay", bank, 250)

    child = only(pay)

    async def work(state, ctx):
        await ctx.call(key[0], child, Box())
        await ctx.ask("close", "Close?", answer=bool)

    graph = only(work)
    run = graph.run(Box())
    key[0] = "purchase"
    run = answer(graph, run, True)
    assert (run.questions[0].in_doubt, run.questions[0].about["passed_over"]) == (
        "purchase",
        "ctx.call('order')",
    )
    run = answer(graph, run, {"result": {}})
    assert (run.status, bank.calls) == ("done", [250])


@pytest.mark.parametrize("how", ["gather", "one at a time", "tasks"])
def test_branches_may_go_on_in_any_order(how):
    bank = Outside()

    async def work(state, ctx):
        async def branch(number):
            await ctx.ask(f"ok:{number}", "Pay?", answer=bool)
            await ctx.effect(f"pay:{number}", bank, number)

        if how == "tasks":
            await asyncio.gather(branch(0), branch(1))
        else:
            await ctx.gather(branch(0), branch(1), limit=None if how == "gather" else 1)

    graph = only(work)
    run = answer(graph, graph.run(Box()), True, True)
    assert (run.status, sorted(bank.calls)) == ("done", [0, 1])


def test_a_retry_that_takes_another_way_asks():
    bank, attempts = Outside(), []

    @node(retry=tries(2))
    async def work(state, ctx):
        if not attempts:
            await ctx.ask("ok", "Pay?", answer=bool)
            attempts.append(await ctx.effect("first", bank, 1))
            raise OSError
        await ctx.effect("second", bank, 2)

    graph = only(work)
    run = answer(graph, graph.run(Box()), True)
    assert (run.questions[0].about["passed_over"], bank.calls) == ("ctx.effect('first')", [1])


def test_a_denial_is_not_ignored_by_a_node_that_lost_its_ctx():
    async def asking(state, ctx):
        await ctx.ask("ok", "Pay?", answer=bool)

    run = only(node(asking, name="review")).run(Box())
    with pytest.raises(DriftError, match=r"ctx.ask\('ok'\)"):
        answer(only(node(lambda state: None, name="review")), run, False)


@pytest.mark.parametrize("idempotent", [False, True])
def test_a_doubt_names_an_unread_answer_before_any_effect_runs(idempotent):
    bank, asks = Outside(), [True]

    async def pay(state, ctx):
        if asks[0]:
            await ctx.effect("notify", str, 1)
        if not asks[0] or await ctx.ask("ok", "Pay?", answer=bool):
            await ctx.effect("pay", bank, 250, idempotent=idempotent)

    graph = only(pay)
    run = graph.run(Box())
    asks[0] = False
    run = answer(graph, run, False)
    assert "ctx.ask('ok')" in run.questions[0].prompt
    assert (run.questions[0].in_doubt, bank.calls) == ("pay", [])


def test_an_idempotent_effect_may_have_other_arguments_before_a_question():
    clock = count()

    async def work(state, ctx):
        await ctx.effect("log", str, next(clock), idempotent=True)
        await ctx.ask("ok", "Go on?", answer=bool)

    graph = only(work)
    assert answer(graph, graph.run(Box()), True).status == "done"


def shipping(outside):
    async def ship(state, ctx):
        await ctx.effect("ship", outside, "ship")

    return only(ship)


HANDLERS = {
    "effect": lambda ctx: ctx.effect("alert", str, 1),
    "question": lambda ctx: ctx.ask("skip", "Go on unpaid?", answer=bool, responder=lambda: False),
    "child": lambda ctx: ctx.call("alert", shipping(Outside()), Box()),
}


@pytest.mark.parametrize("handler", HANDLERS)
def test_a_recovered_node_need_not_come_to_what_handled_its_error(handler):
    outside = Outside(ConnectionRefusedError())

    async def work(state, ctx):
        try:
            await ctx.effect("charge", outside, "charge")
        except ConnectionError:
            await HANDLERS[handler](ctx)
            raise
        await ctx.call("ship", shipping(outside), Box())

    graph = only(work)
    with pytest.raises(ConnectionError) as failure:
        graph.run(Box())
    assert graph.recover(failure.value.run).status == "done"
    assert outside.calls == ["charge", "charge", "ship"]


def test_a_run_that_began_in_its_callers_handler_is_still_held_to_its_way():
    key = ["pay"]

    async def work(state, ctx):
        await ctx.effect(key[0], str, 1)
        await ctx.ask("close", "Close?", answer=bool)

    graph = only(work)
    try:
        raise OSError
    except OSError:
        run = graph.run(Box())
    key[0] = "charge"
    assert answer(graph, run, True).questions[0].in_doubt == "charge"


def test_a_resumed_node_need_not_wait_for_its_side_tasks():
    outside = Outside()

    async def work(state, ctx):
        async def notify():
            await ctx.effect("notify", outside, "notify")

        task = asyncio.create_task(notify())
        await ctx.effect("quote", asyncio.sleep, 0)
        await ctx.ask("ok", "Ship?", answer=bool)
        await ctx.call("ship", shipping(outside), Box())
        await task

    graph = only(work)
    run = answer(graph, graph.run(Box()), True)
    assert (run.status, outside.calls) == ("done", ["notify", "ship"])
