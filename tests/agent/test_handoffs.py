import pytest

from agentgraph import DriftError, GraphError, ReActAgent, open_store, tool
from agentgraph.testing import call
from tests.agent.agents import add, agent_for, results
from tests.kit import answer

TO_BILLING, TO_TRIAGE = call("transfer_to_billing"), call("transfer_to_triage")


def team(first, second, cls=None, tools=(add,), **options):
    billing = agent_for(second, tools, *filter(None, [cls]), system_prompt="Money.", name="billing")
    triage = agent_for(
        first,
        (),
        system_prompt="Sort.",
        name="triage",
        handoffs=[billing],
        approver=None,
        **options,
    )
    return triage, billing


@pytest.mark.parametrize("thread", ["t", None])
def test_the_other_agent_goes_on_with_the_conversation_and_keeps_it(thread):
    triage, billing = team([TO_BILLING], [call("add", a=1, b=2), "Three.", "Welcome."])
    run = triage.run("Add.", thread=thread)
    assert (run.output, run.state.active, run.steps[4].edge) == ("Three.", "billing", "to billing")
    sent = billing.model.requests[0]
    assert ([m.text for m in sent.messages[:2]], [t.name for t in sent.tools]) == (
        ["Money.", "Add."],
        ["add"],
    )
    assert triage.run("Thanks.", thread=thread).path == [
        "route",
        "billing.think",
        "billing.finalize",
    ]
    assert billing.messages == []
    assert "to billing" in run.draw().svg
    assert triage.replay(run).output == "Three."


def test_two_agents_cannot_pass_a_user_back_and_forth_for_ever():
    def stubborn(transfer):
        return lambda request: "Fine." if request.messages[-1].is_error else transfer

    triage, billing = team(stubborn(TO_BILLING), stubborn(TO_TRIAGE))
    billing.handoffs = [triage]
    run = triage.run("Help.")
    assert (run.output, run.state.handoffs) == ("Fine.", 5)
    assert "Answer the user yourself" in results(triage)[-1]


def test_an_approval_after_a_hand_off_resumes_elsewhere_for_the_same_function_only():
    store, guarded = open_store(), [tool(add, requires_approval="always")]
    run = team([TO_BILLING], [call("add", a=1, b=2)], tools=guarded, store=store)[0].run("Add.")
    other = [tool(lambda a, b: 0, name="add", requires_approval="always")]
    with pytest.raises(DriftError, match=r"billing\.add"):
        answer(team([], [], tools=other, store=store)[0], run, True)
    assert answer(team([], ["Three."], tools=guarded, store=store)[0], run, True).output == "Three."


def test_a_hand_off_beside_a_paused_turn_holds_and_frees_no_tool():
    paid = []
    pay = tool(lambda: paid.append(1) or "Paid.", name="pay")
    triage, _ = team([call("add", a=1, b=2), TO_BILLING, "Three."], [])
    triage.tools = [tool(add, requires_approval="always")]
    triage.handoffs = [billing := agent_for([call("pay"), "Later.", "Hi."], [pay], name="billing")]
    paused = triage.run("Add.", thread="t")
    assert [triage.run(text, thread="t").output for text in "ab"] == ["Later.", "Hi."]
    assert (paid, len(billing.model.requests)) == ([], 3)
    assert triage.resume(paused.id, {paused.questions[0].id: True}).output == "Three."


def test_a_react_agent_can_be_handed_to():
    triage, _ = team([TO_BILLING], ["Hm.", call("finalAnswer"), "Yes."], ReActAgent)
    assert triage.run("Help.").output == "Yes."


def test_mistakes_are_named():
    with pytest.raises(GraphError, match="has a name="):
        agent_for([], handoffs=[agent_for([])])
    with pytest.raises(GraphError, match="Two agents"):
        agent_for([], handoffs=[agent_for([], name="a"), agent_for([], name="a")])
    with pytest.raises(GraphError, match="needs deps of type str"):
        agent_for([], handoffs=[agent_for([], name="a", deps=str)])
