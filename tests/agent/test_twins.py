"""The streaming and async forms of the verbs that go on with a run, on a graph and on an agent."""

import asyncio
import inspect

import pytest

from agentgraph import Agent, Client, Graph, tool
from agentgraph.testing import call
from tests.agent.agents import agent_for
from tests.kit import Box, only


@pytest.fixture(params=["graph", "agent"])
def paused(request):
    """A subject, and its run that waits for a yes."""

    async def confirm(box, ctx):
        await ctx.ask("ok", "Go on?", answer=bool)

    def script(request):
        return call("pay") if request.messages[-1].role == "user" else "Paid."

    if request.param == "graph":
        return (graph := only(confirm)), graph.run(Box())
    pay = tool(lambda: "paid", name="pay", requires_approval="always")
    return (agent := agent_for(script, pay, approver=None)), agent.run("Pay.")


def test_astream_resume(paused):
    subject, run = paused

    async def kinds():
        return [e.kind async for e in subject.astream_resume(run, {run.questions[0].id: True})]

    assert "question_answered" in asyncio.run(kinds())
    assert run.store.info(run.id).status == "done"


def test_stream_recover(paused):
    subject, run = paused
    run.store.cancel(run.id)
    stream = subject.stream_recover(run)
    assert "run_resumed" in [event.kind for event in stream]
    assert stream.run.questions[0].id == run.questions[0].id


def test_afork(paused):
    subject, run = paused
    fork = asyncio.run(subject.afork(run, at=0))
    assert (fork.parent.id, fork.status) == (run.id, "paused")


@pytest.mark.parametrize("owner", [Graph, Agent, Client])
def test_help_shows_each_form_with_its_own_name_and_its_verbs_parameters(owner):
    methods = dict(inspect.getmembers(owner, inspect.isfunction))
    twins = 0
    for name, method in methods.items():
        if name.startswith("_"):
            continue
        assert method.__qualname__ == f"{owner.__name__}.{name}"
        assert "BaseJob" not in str(inspect.signature(method))
        if (doc := inspect.getdoc(method)).startswith("The async twin of"):
            verb, twins = methods[doc.split("`")[1]], twins + 1
            assert inspect.signature(method).parameters == inspect.signature(verb).parameters
            assert inspect.iscoroutinefunction(method) == ("stream" not in name)
    assert twins >= 8


def test_wrong_arguments_are_reported_under_the_verbs_name(paused):
    subject, run = paused
    with pytest.raises(TypeError, match=r"\.resume\(\) missing .*'answers'"):
        subject.resume(run)
