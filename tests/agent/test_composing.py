import uuid
from collections import Counter
from pathlib import Path
from typing import Literal

import pytest
from pydantic import BaseModel, Field

from agentgraph import (
    END,
    Agent,
    Context,
    GraphError,
    Limits,
    ModelError,
    State,
    StepLimitError,
    TokenLimitError,
    Usage,
    node,
    open_store,
    tool,
)
from agentgraph.agent import AgentDeps, AgentState, act, approve, ask_model, general, observe
from agentgraph.graphs import refund
from agentgraph.models import Message, Price
from agentgraph.testing import ScriptedModel, call
from tests.agent.agents import add, agent_for, results
from tests.kit import Box, answer, only


class Reviewed(AgentState):
    verdicts: list[str] = []


async def critic(state: Reviewed, ctx: Context[AgentDeps]) -> Literal["good", "redo"]:
    verdict = await ask_model(ctx, "critic", ctx.deps.model, state.messages[-1].text)
    state.verdicts.append(verdict)
    if verdict == "good":
        return "good"
    state.messages.append(Message(role="user", text=verdict))
    return "redo"


def with_critic(script, **options):
    table = agent_for([]).graph.table
    table[general.think]["answer"] = critic
    table[critic] = {"good": general.finalize, "redo": general.think}
    return agent_for(script, table=table, state=Reviewed, usage=Usage(1, 1), **options)


def test_an_option_that_a_verb_would_ignore_is_refused():
    helper = agent_for(["Yes."])

    async def delegate(state, ctx):
        await helper.call(ctx, "helper", "Well?", thread="ada")

    with pytest.raises(TypeError, match="no option 'thread'"):
        only(delegate).run(Box())
    with pytest.raises(TypeError, match="no option 'max_iterations'"):
        helper.recover(helper.run("Well?"), max_iterations=50)


def test_a_critic_sends_an_answer_back_and_only_the_last_is_the_output():
    run = with_critic(["Draft.", "Shorter.", "Final.", "good"]).run("Write.")
    assert run.path == ["think", "critic", "think", "critic", "finalize"]
    assert (run.output, run.state.verdicts, run.usage) == (
        "Final.",
        ["Shorter.", "good"],
        Usage(4, 4),
    )


def test_max_iterations_bounds_a_changed_loop():
    agent = with_critic(lambda request: "Again.", max_iterations=3)
    with pytest.raises(StepLimitError, match="came back to think"):
        agent.run("Write.")
    assert len(agent.model.requests) == 6


def test_a_policy_node_refuses_calls_before_anyone_is_asked():
    def policy(state: AgentState) -> None:
        for pending in state.calls:
            if "999" in pending.arguments:
                state.refuse(pending, "Over the limit.")

    table = agent_for([]).graph.table | {policy: approve}
    table[general.think]["tools"] = policy
    asked = []
    script = [[call("add", a=999, b=1), call("add", a=1, b=1)], "ok"]
    agent = agent_for(
        script,
        tool(add, requires_approval="always"),
        table=table,
        approver=lambda _, a: not asked.append(a),
    )
    agent.run("Go.")
    assert (results(agent), asked) == (["Over the limit.", "2"], [{"a": 1, "b": 1}])


def test_a_table_that_gets_round_approve_is_refused():
    shortcut = node(act, name="shortcut")
    for changes in [
        {approve: {"approved": act, "denied": act}},
        {act: {None: observe, OSError: act}},
        {approve: {"approved": act, "denied": shortcut}, shortcut: observe},
    ]:
        with pytest.raises(
            GraphError, match=r"Guard\(approve, 'approved', protects=\w+\) is broken"
        ):
            agent_for([], table=agent_for([]).graph.table | changes)
    with pytest.raises(GraphError, match="approve, which has no row"):
        agent_for([], table={act: END})


def team(top_script, inner_script, paid, **options):
    pay = tool(lambda: paid.append(1), name="pay", requires_approval="always")
    cashier = agent_for(
        inner_script, pay, name="cashier", usage=Usage(10, 0), system_prompt="Pay bills."
    )
    return agent_for(top_script, cashier, usage=Usage(1, 0), **options), cashier


def test_a_sub_agents_approval_surfaces_and_its_tokens_count_at_the_top():
    paid = []
    with open_store("runs.db") as store:
        top, _ = team([call("cashier", query="Pay Ada.")], [call("pay")], paid, store=store)
        run = top.run("Go.")
        assert "Pay bills." in top.model.requests[0].tools[0].description
        assert ([q.about["tool"] for q in run.questions], paid) == (["pay"], [])
        top, cashier = team(["All done."], ["Paid."], paid, store=store)
        run = top.resume(run.id, {run.questions[0].id: True})
    assert (run.output, results(top), paid, run.usage.input_tokens) == (
        "All done.",
        ["Paid."],
        [1],
        22,
    )
    assert cashier.messages == []
    assert top.replay(run).output == "All done."


def test_a_sub_agent_uses_the_approver_above_and_its_failure_is_a_tool_error():
    paid = []
    top, _ = team(
        [call("cashier", query="Pay."), "Sorry."],
        [call("pay"), ModelError("down")],
        paid,
        approver=lambda *_: True,
    )
    top.run("Go.")
    assert (paid, results(top)[0][:38]) == ([1], "Error: cashier raised ModelError: down")


def test_parallel_sub_agents_wait_side_by_side():
    ask = tool(lambda: "ok", name="ask", requires_approval="always")
    inner = agent_for(lambda r: call("ask") if len(r.messages) == 1 else r.messages[0].text, ask)
    top = agent_for(
        [[call("inner", query=q) for q in "ab"], "done"], tool(inner, name="inner", parallel=True)
    )
    run = top.run("Go.")
    top.resume(run.id, {question.id: True for question in run.questions})
    assert (len(run.questions), results(top)) == (2, ["a", "b"])


def test_a_graph_is_a_tool_whose_own_fields_the_model_cannot_set():
    script = [call("refund", amount=5, receipt="forged"), call("refund", amount=5), "Denied."]
    agent = agent_for(script, refund.graph)
    run = agent.run("Refund me.")
    assert run.questions[0].prompt == "Refund 5.00?"
    agent.resume(run.id, {run.questions[0].id: False})
    assert "it does not take 'receipt'" in results(agent)[0]
    assert results(agent)[1] == '{"amount": 5.0, "receipt": null}'
    assert not Path("refunds.txt").exists()


def test_a_node_calls_a_model_or_an_agent_in_one_line():
    model = ScriptedModel(["oops", '{"n": 2}'], usage=Usage(1, 0))
    agent = agent_for(
        [call("add", a=2, b=2), '{"sum": 4}'],
        tool(add, requires_approval="always"),
        usage=Usage(10, 0),
    )

    async def work(state, ctx):
        state.items.append(
            await ask_model(ctx, "plan", model, "How many?", response_format={"n": 0})
        )
        state.items.append(await agent.call(ctx, "sum", "Add.", response_format={"sum": 0}))

    graph = only(work)
    run = answer(graph, graph.run(Box()), True)
    assert (run.state.items, run.usage.input_tokens) == ([{"n": 2}, {"sum": 4}], 22)


def test_the_token_ceiling_covers_sub_agents_and_can_be_raised():
    inner = agent_for(lambda request: call("add", a=1, b=1), name="inner", usage=Usage(10, 0))
    with open_store() as store:
        top = agent_for(
            [call("inner", query="Go.")], inner, limits=Limits(run_tokens=25), store=store
        )
        with pytest.raises(TokenLimitError, match="used 30 tokens") as caught:
            top.run("Go.")
        inner.model = ScriptedModel(["Two."])
        assert (
            agent_for(["Done."], inner, store=store).recover(caught.value.run.id).output == "Done."
        )


def test_a_pause_does_not_renew_a_sub_agents_own_ceiling():
    guarded, limits = tool(add, requires_approval="always"), Limits(run_tokens=25)
    script = [call("add", a=1, b=1)] * 9
    inner = agent_for(script, guarded, name="inner", usage=Usage(10, 0), limits=limits)
    top = agent_for([call("inner", query="Go.")], inner, usage=Usage(100, 0))
    run = top.run("Go.")
    with pytest.raises(TokenLimitError):
        while run.questions:
            run = answer(top, run, True)
    assert len(inner.model.requests) == 3


@pytest.mark.parametrize("limits", [Limits(run_tokens=25), Limits(run_cost=25)])
@pytest.mark.parametrize("rounds", [2, 9])
def test_sub_agents_side_by_side_have_a_ceiling_each(limits, rounds):
    asked = Counter()

    def reply(request):
        asked[query := request.messages[0].text] += 1
        return call("add", a=1, b=1) if asked[query] <= (rounds if query == "c" else 2) else "Two."

    model = ScriptedModel(reply, usage=Usage(10, 0), price=Price(input=10**6, output=0))
    inner = Agent(model, tools=[add], name="inner", limits=limits)
    calls = [call("inner", query=query) for query in "abc"]
    top = agent_for([calls, "Done."], tool(inner, parallel=True))
    if rounds == 2:
        assert top.run("Go.").output == "Done."
    else:
        with pytest.raises(TokenLimitError, match=r"inner has (used 30 tokens|cost \$30.00)"):
            top.run("Go.")
    assert asked["c"] == 3


@pytest.mark.parametrize("how", ["child", "own run", "hand-off"])
def test_a_sub_agents_ceiling_counts_all_that_is_below_it(how):
    lowest = agent_for(lambda request: call("add", a=1, b=1), name="lowest", usage=Usage(10, 0))

    def delegate(query: str) -> str:
        """Ask the lowest."""
        return lowest.run(query).output

    script, options = {
        "child": ([call("lowest", query="Go.")], {"tools": [lowest]}),
        "own run": ([call("delegate", query="Go."), "Done."], {"tools": [delegate]}),
        "hand-off": ([call("transfer_to_lowest")], {"handoffs": [lowest]}),
    }[how]
    inner = agent_for(script, name="inner", limits=Limits(run_tokens=25), **options)
    with pytest.raises(TokenLimitError, match="inner has used 30 tokens"):
        agent_for([call("inner", query="Go.")], [inner], usage=Usage(100, 0)).run("Go.")
    assert len(lowest.model.requests) == 3


def test_skills_go_into_the_prompt_and_load_on_demand():
    Path("skills/haiku").mkdir(parents=True)
    Path("skills/haiku/SKILL.md").write_text(
        "---\nname: haiku\ndescription: Write haiku.\n---\nCount syllables."
    )
    agent = agent_for([call("load_skill", name="haiku"), "ok"], skills="skills")
    agent.run("Go.")
    system = agent.model.requests[0].messages[0].text
    assert ("haiku: Write haiku." in system, "syllables" in system) == (True, False)
    assert results(agent) == ["Count syllables."]


def test_a_graph_tool_with_a_random_default_goes_on_after_its_question():
    class Line(BaseModel):
        id: str = Field(default_factory=lambda: uuid.uuid4().hex)

    class Basket(State):
        line: Line

    async def confirm(basket, ctx):
        await ctx.ask("ok", "OK?", answer=bool)

    agent = agent_for([call("Basket", line={}), "Done."], only(confirm, Basket))
    assert answer(agent, agent.run("Go."), True).output == "Done."


def test_side_calls_leave_a_conversations_journal_linear():
    def size(turns):
        agent = with_critic(["y" * 1000, "good"] * turns)
        store = [agent.run("x" * 1000) for _ in range(turns)][-1].store
        return sum(len(line) for run in store.runs() for line in store.backend.read(run.id))

    assert size(30) < 3.2 * size(10)
