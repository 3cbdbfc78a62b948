"""The rules for repeats, as an agent meets them."""

import pytest

from agentgraph import (
    Agent,
    AgentGraphWarning,
    DriftError,
    GraphError,
    Migration,
    ModelError,
    ReActAgent,
    Usage,
    Workspace,
    tool,
)
from agentgraph.agent import ask_model
from agentgraph.models import Message, Reply, ToolCall
from agentgraph.testing import ScriptedModel, call
from tests.kit import Box, Outside, answer, only


def agent(script, tools=(), prompt="", **options):
    return Agent(ScriptedModel(script), prompt, tools, display="off", approver=None, **options)


def results(agent):
    return [message.text for message in agent.messages if message.role == "tool"]


def charging(bank, **options):
    return tool(lambda cents: bank(cents), name="charge", example={"cents": 1}, **options)


def test_calling_a_tool_again_after_its_timeout_asks_whatever_its_place_in_the_reply():
    bank = Outside("ok", TimeoutError())
    script = [[call("charge", cents=1), call("charge", cents=2)], call("charge", cents=3), "Done."]
    clerk = agent(script, charging(bank))
    run = clerk.run("Charge.")
    assert (run.questions[0].about["arguments"], bank.calls) == (
        {"arguments": {"cents": 2}},
        [1, 2],
    )
    run = answer(clerk, run, "retry")
    assert (run.output, bank.calls, run.in_doubt) == ("Done.", [1, 2, 3], [])
    assert clerk.replay(run).output == "Done."


def test_a_model_that_leaves_a_timeout_alone_finishes_with_the_doubt_listed():
    run = agent([call("charge", cents=5), "Unsure."], charging(Outside(TimeoutError()))).run("Go.")
    assert (run.output, [effect.name for effect in run.in_doubt]) == ("Unsure.", ["charge"])


def test_a_sub_agent_that_fails_tells_its_lead_what_it_had_done():
    script = [call("charge", cents=5), call("charge", cents=6), ModelError("HTTP 503")]
    billing = agent(script, charging(Outside("receipt", TimeoutError())), name="billing")
    lead = agent([call("billing", query="Charge."), "Sorry."], billing)
    lead.run("Bill.")
    assert results(lead)[0].splitlines()[2:4] == [
        '- charge({"cents": 5}) returned "receipt"',
        '- charge({"cents": 6}) may have taken effect',
    ]


def test_a_sub_agent_that_fails_does_not_show_its_workspace():
    def keep(workspace: Workspace) -> str:
        workspace["card"] = "4111"
        return "kept"

    helper = agent([call("keep"), ModelError("HTTP 503")], keep, name="helper")
    lead = agent([call("helper", query="Go."), "Sorry."], helper)
    lead.run("Go.")
    assert results(lead)[0].splitlines()[2] == '- keep({}) returned "kept"'


@pytest.mark.parametrize("thread", ["t", None])
@pytest.mark.parametrize("through_graph", [False, True])
def test_a_doubt_from_an_earlier_run_holds_for_a_sub_agent_until_a_person_weighs_it(
    thread, through_graph
):
    bank = Outside(TimeoutError())
    helper = agent([call("charge", cents=5), "Paid."] * 2, charging(bank), name="billing")

    async def delegate(state, ctx):
        await helper.call(ctx, "helper", "Charge.")

    below = only(delegate, name="billing") if through_graph else helper
    order = call("billing") if through_graph else call("billing", query="Charge.")
    script = [call("charge", cents=5), "Unsure.", order, "Done.", order, "Done."]
    lead = agent(script, [charging(bank), below])
    lead.run("Charge.", thread=thread)
    run = lead.run("Have billing do it.", thread=thread)
    assert (run.status, bank.calls) == ("paused", [5])
    assert "may or may not" in run.questions[0].prompt
    assert lead.replay(answer(lead, run, True)).output == "Done."
    assert (lead.run("Once more.", thread=thread).status, bank.calls) == ("done", [5, 5, 5])


def test_a_tool_that_needs_approval_is_a_plain_function_only_outside_a_run():
    bank = Outside()
    charge = charging(bank, requires_approval="always")

    def tidy() -> str:
        return charge(1)

    async def in_effect(state, ctx):
        await ctx.effect("charge", lambda: charge(1))

    for go in (
        lambda: only(lambda state: charge(1)).run(Box()),
        lambda: only(in_effect).run(Box()),
        lambda: agent([call("tidy"), "Done."], tidy).run("Tidy."),
    ):
        with pytest.raises(GraphError, match=r"would skip its approval.*charge\.fn"):
            go()
    only(lambda state: charge.fn(2) and None).run(Box())
    assert (charge(3), bank.calls) == (3, [2, 3])


def test_a_node_without_ctx_may_not_start_a_run_that_acts():
    bank = Outside()

    def delegate(state):
        agent([call("charge", cents=5), "Done."], charging(bank)).run("Charge.")

    with pytest.raises(GraphError, match="delegate starts a run of its own"):
        only(delegate).run(Box())
    assert bank.calls == []


def drop_staging(table: str) -> str:
    return "staging"


def drop_production(table: str) -> str:
    return "production"


def dropping(fn, script=("Done.",), **options):
    return agent(script, tool(fn, name="drop", requires_approval="always"), **options)


def paused(fn, **options):
    return dropping(fn, [call("drop", table="users")], **options).run("Drop.")


@pytest.mark.parametrize("name", [None, "admin"])
def test_another_function_behind_an_approved_tool_needs_a_migration(name):
    run = paused(drop_staging, name=name)
    with pytest.raises(DriftError, match=r"drop_staging.*Migration\(tools=\['drop'\]\)"):
        answer(dropping(drop_production, name=name), run, True)
    moved = dropping(drop_production, name=name, migrations=[Migration(tools=["drop"])])
    answer(moved, run, True)
    assert results(moved) == ["production"]


def test_unnamed_agents_are_told_apart_by_their_prompts_where_their_functions_look_alike():
    def drop_in(where):
        def drop(table: str) -> str:
            return where

        return drop

    run = paused(drop_in("staging"), prompt="Staging.")
    with pytest.raises(DriftError, match="an unnamed agent with another system prompt"):
        answer(dropping(drop_in("production"), prompt="Production."), run, True)
    assert answer(dropping(drop_in("staging"), prompt="Staging."), run, True).status == "done"
    run = paused(drop_staging, prompt="It is Monday.")
    assert answer(dropping(drop_staging, prompt="It is Tuesday."), run, True).status == "done"


def cut(text="", *calls):
    return Reply(Message(role="assistant", text=text, tool_calls=calls), Usage(5, 7), "length")


def test_no_call_of_a_reply_that_was_cut_off_runs():
    bank = Outside()
    whole, partial = ToolCall("1", "charge", '{"cents": 1}'), ToolCall("2", "charge", "")
    clerk = agent([cut("", whole, partial), call("charge", cents=2), "Done."], charging(bank))
    assert (clerk.run("Charge.").output, bank.calls) == ("Done.", [2])
    assert "cut off" in clerk.model.requests[1].messages[-1].text


def test_text_that_was_cut_off_fails_the_run_counts_its_tokens_and_can_be_recovered():
    writer = agent([cut("Transfer 1"), "Transfer 1,000."])
    with pytest.raises(ModelError, match="Raise max_tokens") as caught:
        writer.run("How much?")
    assert (caught.value.text, caught.value.run.usage.total_tokens) == ("Transfer 1", 12)
    assert writer.recover(caught.value.run).output == "Transfer 1,000."


def test_text_that_was_cut_off_is_no_answer_for_a_lead_a_node_or_react():
    lead = agent([call("sub", query="?"), "ok"], agent([cut("Transfer 1")], name="sub"))
    lead.run("Ask.")
    assert "Transfer 1" not in results(lead)[0]

    async def write(state, ctx):
        state.value = await ask_model(ctx, "w", ScriptedModel([cut("Transfer 1")]), "?")

    react = ReActAgent(ScriptedModel(["Done.", call("finalAnswer"), cut("1")]), display="off")
    for go in (lambda: only(write).run(Box()), lambda: react.run("?")):
        with pytest.raises(ModelError, match="truncated"):
            go()


def test_a_run_that_reaches_its_limit_can_be_told_from_one_that_finished():
    with pytest.warns(AgentGraphWarning, match="max_iterations"):
        run = agent(
            [["So far.", call("charge", cents=1)]], charging(Outside()), max_iterations=1
        ).run("Go.")
    assert (run.status, run.output, run.truncated) == ("done", "So far.", True)
    assert not agent(["Done."]).run("Go.").truncated


def test_masking_spares_ordinary_text_and_its_mask_is_never_written_back(monkeypatch):
    monkeypatch.setenv("POSTGRES_PASSWORD", "postgres")
    monkeypatch.setenv("USE_AUTH", "oauth2-proxy")
    monkeypatch.setenv("SHOP_TOKEN", "t0ken-t0ken")
    ordinary, written = "postgres:16 oauth2-proxy sk-0a1b2c3d4e5f60718293a4b5.png", []

    def read() -> str:
        return f"{ordinary} t0ken-t0ken"

    def write(text: str) -> None:
        written.append(text)

    editor = agent(
        [call("read"), call("write", text=f"{ordinary} [redacted]"), "Done."], [read, write]
    )
    editor.run("Edit.")
    assert (results(editor)[0], written) == (f"{ordinary} [redacted]", [])
    assert "stands for a secret" in results(editor)[1]
