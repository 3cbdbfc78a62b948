"""An agent with no thread keeps its own conversation, and nobody else's."""

import copy
import threading

import pytest

from agentgraph import ConflictError, GraphError, Workspace, open_store, tool
from agentgraph.agent import AGENT, AgentState, general
from agentgraph.models import Message
from agentgraph.testing import call
from tests.agent.agents import agent_for, results


def spend(workspace: Workspace, n: int) -> str:
    workspace["left"] -= n
    workspace.setdefault("log", []).append(n)
    return f"{workspace['left']} left"


TOOLS = [spend, tool(spend, name="spend_much", requires_approval="always")]


def shopper(script, store=None, left=100):
    return agent_for(script, TOOLS, store=store, approver=None, workspace={"left": left})


def test_resuming_anothers_run_leaves_the_agent_as_it_is():
    run = shopper([call("spend_much", n=60)], store := open_store()).run("Ada here.")
    bob = shopper(["Hi.", "Done."], store)
    bob.run("Bob here.")
    assert bob.resume(run.id, {run.questions[0].id: True}).state.workspace["left"] == 40
    assert ([m.text for m in bob.messages], bob.workspace) == (["Bob here.", "Hi."], {"left": 100})


@pytest.mark.parametrize(("left", "takes_it"), [(100, True), (5, False)])
def test_an_unused_agent_takes_a_conversation_that_began_as_its_own_would(left, takes_it):
    run = shopper([call("spend_much", n=60)], store := open_store()).run("Ada here.")
    (restarted := shopper("Done.", store, left)).resume(run.id, {run.questions[0].id: True})
    assert (bool(restarted.messages), restarted.workspace["left"]) == (
        takes_it,
        40 if takes_it else 5,
    )


def test_after_refuses_another_workspace_and_an_open_run():
    done = shopper([call("spend", n=1), "Ok."], store := open_store()).run("One.")
    with pytest.raises(ConflictError, match="workspace of its own"):
        shopper([], store, left=5).run("Two.", after=done.id)
    paused = shopper([call("spend_much", n=60)], store).run("Two.", after=done.id)
    with pytest.raises(ConflictError, match="thread="):
        shopper([], store).run("Three.", after=paused.id)


def test_a_resumed_call_sees_what_was_changed_meanwhile():
    agent = shopper(
        [[call("spend_much", n=60), call("spend", n=1)], call("spend", n=30), "Ok.", "Ok."]
    )
    paused = agent.run("Spend 61.")
    assert "waiting for a person" in results(agent)[0]
    agent.run("Spend 30.")
    agent.resume(paused.id, {paused.questions[0].id: True})
    assert agent.workspace == {"left": 9, "log": [30, 60, 1]}


def test_a_copy_shares_no_workspace():
    agent = agent_for([], workspace={"notes": set(), "cart": []})
    twin = copy.copy(agent)
    twin.workspace["notes"].add(1)
    twin.workspace["cart"].append(1)
    assert agent.workspace == {"notes": set(), "cart": []}
    with pytest.raises(GraphError, match="as deps"):
        copy.copy(agent_for([], workspace={"lock": threading.Lock()}))


def test_a_nodes_edit_of_an_earlier_message_reaches_the_agent():
    def censor(state: AgentState) -> None:
        state.messages[0] = Message("user", "[removed]")

    agent = agent_for(["One.", "Two."], table={censor: general.think, **AGENT})
    agent.messages = [Message("user", "secret"), Message("assistant", "Noted.")]
    agent.run("Next.")
    assert [message.text for message in agent.messages] == ["[removed]", "Noted.", "Next.", "One."]
