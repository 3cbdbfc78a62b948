"""A run that a node starts by itself, outside its journal."""

import asyncio

import pytest

from agentgraph import Agent, GraphError, tool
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
