"""Every edge of both agents' tables and of the refund graph is taken by a whole run."""

import pytest

from agentgraph import Agent, ReActAgent, StepLimitError, tool
from agentgraph.graphs import refund
from agentgraph.testing import Route, ScriptedModel, call, covering_routes, in_turn, run_graph


@tool(requires_approval="always")
def ring() -> str:
    """Ring the bell."""
    return "rang"


def agent_on(route, cls, lines):
    """An agent whose model, approver and limit make it go the way of `route`."""
    decisions = iter(label == "approved" for label in route.labels("approve"))
    script = [line for label in route.labels("think") for line in lines[label]]
    return cls(
        ScriptedModel(script),
        tools=ring,
        approver=lambda tool, arguments: next(decisions),
        max_iterations=len(route.labels("think")),
        display="off",
    )


@pytest.mark.filterwarnings("ignore:The agent reached max_iterations")
@pytest.mark.parametrize("route", covering_routes(Agent(ScriptedModel())), ids=str)
def test_agent(route):
    agent = agent_on(route, Agent, {"tools": [call("ring")], "answer": ["Done."]})
    assert Route.of(agent.run("Ring.")) == route


@pytest.mark.parametrize("route", covering_routes(ReActAgent(ScriptedModel())), ids=str)
def test_react_agent(route):
    lines = {
        "tools": ["Ring.", call("ring")],
        "finalAnswer": ["Stop.", call("finalAnswer"), "Done."],
    }
    agent = agent_on(route, ReActAgent, lines)
    if "limit" in route.labels("observe"):
        with pytest.raises(StepLimitError) as raised:
            agent.run("Ring.")
        assert Route.of(raised.value.run).edges == route.edges[:-1]
    else:
        assert Route.of(agent.run("Ring.")) == route


@pytest.mark.parametrize("route", covering_routes(refund.graph), ids=str)
def test_refund(route):
    ticket = refund.Ticket(amount=0 if route.labels("triage") == ["spam"] else 250)
    approvals = [label == "yes" for label in route.labels("review")]
    answers = {"refund": in_turn(*approvals)} if approvals else {}
    run = run_graph(refund.graph, ticket, deps=refund.graph.bound_deps, answers=answers)
    assert Route.of(run) == route
