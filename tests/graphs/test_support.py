import copy
from pathlib import Path

import pytest
from agentgraph.graphs import support

from agentgraph import Decision, open_store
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


@pytest.mark.filterwarnings("ignore:The agent reached max_iterations")
@pytest.mark.parametrize("first", [[], [call("transfer_to_billing")]], ids=["support", "billing"])
def test_each_agent_keeps_to_its_limits(first):
    agent = service(*first, *["word " * 3000] * 4, refund(240), refund(240), "No.")
    edges = {step.edge for _ in range(4) for step in agent.run("Go on.", thread="t").steps}
    assert "trimmed" in edges
    agent.approver = lambda tool, arguments: False
    assert agent.run("Refund.", thread="t", max_iterations=1).truncated
    assert agent.run("Refund.", thread="t").output == "No."
    assert not Path("refunds.txt").exists()
