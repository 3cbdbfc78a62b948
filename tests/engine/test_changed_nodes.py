"""A node that takes another way when it runs again, which no check of names and types can see."""

import asyncio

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
    with pytest.raises(DriftError, match=r"'purchase' without coming to ctx.call\('order'\)"):
        answer(graph, run, True)
    assert bank.calls == [250]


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


def test_a_retry_may_take_another_way():
    bank, attempts = Outside(), []

    @node(retry=tries(2))
    async def work(state, ctx):
        if not attempts:
            await ctx.ask("ok", "Pay?", answer=bool)
            attempts.append(await ctx.effect("first", bank, 1))
            raise OSError
        await ctx.effect("second", bank, 2)

    graph = only(work)
    assert (answer(graph, graph.run(Box()), True).status, bank.calls) == ("done", [1, 2])
