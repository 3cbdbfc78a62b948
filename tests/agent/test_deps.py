"""Deps, and the approvals that depend on arguments."""

import asyncio
import time
from contextlib import contextmanager
from pathlib import Path

import pytest

from agentgraph import (
    Agent,
    AnswerError,
    Client,
    ConflictError,
    Decision,
    Deps,
    FatalError,
    GraphError,
    ReActAgent,
    Worker,
    open_store,
    tool,
)
from agentgraph.testing import ScriptedModel, call
from tests.agent.agents import agent_for, results
from tests.kit import answer, tries


class Shop:
    def __init__(self, user="ada", limit=100):
        self.user, self.limit, self.password, self.paid = user, limit, "hunter2-in-deps", []


def refund(shop: Deps[Shop], amount: float, note: str = "") -> str:
    """Pay back."""
    shop.paid.append(amount)
    return f"{shop.user} got {amount}"


def clerk(script, approver=None, **options):
    return agent_for(script, tool(refund, **options), deps=Shop, approver=approver).bind(
        shop := Shop()
    ), shop


def test_deps_reach_the_prompt_tools_and_sub_agents_but_not_the_model_or_journal():
    inner = agent_for([call("refund", amount=5), "Paid."], refund, deps=Shop, name="inner")
    lead = agent_for(
        [call("inner", query="Pay."), "Ok."],
        inner,
        deps=Shop,
        system_prompt=lambda shop: f"Help {shop.user}.",
    )
    run = lead.run("Go.", deps=(shop := Shop("bob")))
    assert (shop.paid, lead.model.requests[0].messages[0].text) == ([5], "Help bob.")
    assert list(inner.model.requests[0].tools[0].parameters["properties"]) == ["amount", "note"]
    assert list(lead.model.requests[0].tools[0].parameters["properties"]) == ["query"]
    run.store.export(run.id, "run.jsonl")
    assert "hunter2" not in Path("run.jsonl").read_text()
    assert lead.replay(run, deps=Shop("bob")).output == "Ok."


def test_the_react_agent_takes_deps():
    script = ["Pay.", call("refund", amount=5), "Done.", call("finalAnswer"), "Paid."]
    agent = agent_for(script, refund, ReActAgent, deps=Shop)
    asyncio.run(agent.arun("Go.", deps=(shop := Shop())))
    assert shop.paid == [5]


def test_deps_are_made_from_tags_in_a_worker():
    closed = []

    @contextmanager
    def make(tags):
        yield (shop := Shop(tags["user"]))
        closed.append((shop.user, shop.paid))

    agent = agent_for([call("refund", amount=5), "Ok."], refund, deps=Shop, name="a").bind(
        make=make
    )
    Client(store := open_store()).submit(agent, "Go.", thread="t", tags={"user": "bob"})
    Worker(agent, store=store).serve(once=True)
    assert closed == [("bob", [5])]


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda: agent_for([], refund), "The tool refund needs deps of type Shop"),
        (lambda: agent_for([], refund, deps=str), "with deps=Shop"),
        (lambda: agent_for([], deps=Shop()), "takes the class Shop"),
        (lambda: agent_for([], deps=Shop).run("Go."), r"Pass deps=Shop"),
        (lambda: agent_for([], agent_for([], deps=Shop, name="inner")), "inner needs deps"),
        (lambda: Agent(ScriptedModel(), refund), "Pass tools as tools="),
        (lambda: tool(refund, requires_approval=lambda amout: True), "'amout'"),
        (lambda: tool(refund, approval_timeout=5), "needs requires_approval"),
    ],
)
def test_mistakes_are_named(mistake, message):
    with pytest.raises(GraphError, match=message):
        mistake()


@pytest.mark.parametrize(
    ("predicate", "status"),
    [
        (lambda amount: amount > 100, "done"),
        (lambda amount: amount > 10, "paused"),
        (lambda shop, amount: amount > shop.limit, "done"),
        (lambda note: note == "", "paused"),
        (lambda amount: amount / 0, "paused"),
        (lambda amount: None, "paused"),
    ],
)
def test_a_predicate_gets_validated_arguments_and_fails_safe(predicate, status):
    agent, shop = clerk([call("refund", amount="50"), "Ok."], requires_approval=predicate)
    assert (agent.run("Go.").status, len(shop.paid)) == (status, status == "done")


def test_a_no_stands_although_the_predicate_has_changed_its_mind():
    agent, shop = clerk(
        [call("refund", amount=500), "Ok."],
        requires_approval=lambda shop, amount: amount > shop.limit,
    )
    run, shop.limit = agent.run("Go."), 1000
    assert (answer(agent, run, False).status, shop.paid) == ("done", [])


def test_a_late_yes_pays_nothing():
    agent, shop = clerk(
        [call("refund", amount=5), "Sorry."], requires_approval="always", approval_timeout=0.05
    )
    run = agent.run("Go.")
    time.sleep(max(run.wakes_at - time.time(), 0) + 0.01)
    with pytest.raises(ConflictError, match="does not count"):
        answer(agent, run, True)
    assert (shop.paid, results(agent)) == (
        [],
        ["This call did not run, because nobody approved it in time."],
    )


def test_edited_arguments_are_checked_run_and_told():
    agent, shop = clerk(
        [call("refund", amount=500), "Ok."],
        lambda tool, arguments: None,
        requires_approval="always",
    )
    run = agent.run("Go.")
    for bad in ({"amount": "much"}, {"amount": 1, "shop": "x"}, {}):
        with pytest.raises(AnswerError, match="still open, because its arguments do not fit"):
            answer(agent, run, Decision(True, arguments=bad))
    run = answer(agent, run, {"approved": True, "arguments": {"amount": 90}})
    assert shop.paid == [90]
    assert run.steps[2].effects[0].arguments == {"arguments": {"amount": 90, "note": ""}}
    assert '{"amount": 90}' in agent.model.requests[-1].messages[-1].text
    assert agent.replay(run).output == "Ok."


def test_a_fatal_error_ends_the_run_and_is_not_retried_or_told():
    calls = []

    def check() -> str:
        calls.append(1)
        raise FatalError("The account is frozen.")

    inner = agent_for([call("check")], tool(check, retry=tries(3)), name="inner")
    with pytest.raises(FatalError, match="frozen") as raised:
        agent_for([call("inner", query="Go.")], inner).run("Go.")
    assert (raised.value.run.status, calls) == ("failed", [1])


@pytest.mark.parametrize(("on_timeout", "requests"), [("ask", 1), ("tell", 2)])
def test_a_timeout_goes_to_a_person_or_the_model_and_is_never_repeated_unasked(
    on_timeout, requests
):
    calls = []

    async def wire() -> None:
        calls.append(1)
        await asyncio.sleep(30)

    agent = agent_for([call("wire")] * 2, tool(wire, timeout=0.01, on_timeout=on_timeout))
    run = agent.run("Go.")
    assert (run.questions[0].in_doubt, calls, len(agent.model.requests)) == ("wire", [1], requests)
