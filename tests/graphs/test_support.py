import copy
from dataclasses import replace
from pathlib import Path

import pytest

from agentgraph import Agent, Decision, Middleware, RefusedError, open_store
from agentgraph.graphs import support
from agentgraph.testing import ScriptedModel, call


def service(*script):
    agent = copy.copy(support.agent)
    agent.model, agent.store = ScriptedModel(script), open_store()
    agent.approver, agent.display = None, "off"
    return agent


def refund(amount, order=17):
    return call("refund", order=order, amount=amount)


def test_a_large_refund_waits_for_a_person_who_may_change_it():
    agent = service(call("transfer_to_billing"), refund(240), "It is waiting.", "Paid.", "Welcome.")
    run = agent.run("Refund order 17.", thread="ada", tags={"user": "ada"})
    assert agent.run("Any news?", thread="ada").output == "It is waiting."
    less = Decision(True, arguments={"order": 17, "amount": 90})
    assert agent.resume(run.id, {run.questions[0].id: less}).output == "Paid."
    assert agent.run("Thanks.", thread="ada").path[-1] == "billing.finalize"
    assert Path("refunds.txt").read_text() == "ada 17 90.00\n"


def test_a_customer_reaches_only_their_own_orders():
    agent = service(call("look_up", order=17), call("transfer_to_billing"), refund(5), "No.")
    agent.run("Refund order 17.", thread="bob", tags={"user": "bob"})
    errors = [m.text for m in agent.history("bob") if m.is_error]
    assert ["bob has no order 17" in error for error in errors] == [True, True]
    assert not Path("refunds.txt").exists()


def test_a_hand_off_beside_a_paused_turn_pays_nothing():
    agent = service(call("transfer_to_billing"), refund(5), "Later.")
    agent.run("One.", thread="t", pause_before=["think"])
    assert agent.run("Two.", thread="t").state.active == "billing"
    assert not Path("refunds.txt").exists()


def test_a_rule_can_keep_the_conversation_from_billing():
    class Closed(Middleware):
        async def before_tool(self, use, ctx):
            raise RefusedError("Billing is closed.")

    agent = service(call("transfer_to_billing"), "Tomorrow.")
    agent.middleware = [Closed()]
    assert agent.run("Refund.", thread="t").state.active == "support"


@pytest.mark.filterwarnings("ignore:The agent reached max_iterations")
@pytest.mark.parametrize("first", [[], [call("transfer_to_billing")]], ids=["support", "billing"])
@pytest.mark.parametrize("way", ["trimmed", "summarized"])
def test_each_agent_keeps_to_its_limits(first, way):
    def model(request):
        text = request.messages[-1].text
        return lines.pop() if lines else refund(240) if text == "Refund." else "word " * 3000

    lines, example = list(first), support.agent
    agent = Agent(
        ScriptedModel(model),
        example.system_prompt,
        example.tools,
        name=example.name,
        deps=support.Shop,
        handoffs=example.handoffs,
        limits=replace(example.limits, summarize=way == "summarized"),
        approver=lambda tool, arguments: False,
        display="off",
    ).bind(support.Shop("ada"))
    assert way in {step.edge for _ in range(4) for step in agent.run("Go on.", thread="t").steps}
    assert agent.run("Refund.", thread="t", max_iterations=1).truncated
    assert not Path("refunds.txt").exists()
