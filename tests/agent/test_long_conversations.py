import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from agentgraph import (
    Agent,
    GraphError,
    Limits,
    ReActAgent,
    TokenLimitError,
    Usage,
    open_store,
    tool,
)
from agentgraph.agent.window import estimate_request
from agentgraph.models import Message, Reply
from agentgraph.testing import call
from tests.agent.agents import agent_for, results

fetch = tool(lambda size: "x" * size, name="fetch", example={"size": 0})


def test_the_last_requests_size_is_reported():
    agent = agent_for(
        [call("fetch", size=1), Reply(Message("assistant", "ok"), Usage(70, 1))],
        fetch,
        usage=Usage(50, 1),
    )
    assert agent.run("Go.").context_tokens == agent.context_tokens == 70


def test_an_oversized_result_is_cut_for_the_model_alone():
    agent = agent_for([call("fetch", size=150_000), "ok"], fetch)
    agent.run("Go.")
    assert (
        agent.model.requests[1].messages[-1].text
        == "x" * 100_000 + "\n[Cut: these are the first 100000 of 150000 characters.]"
    )
    assert len(results(agent)[0]) == 150_000


@settings(max_examples=30)
@given(
    st.lists(
        st.lists(st.lists(st.integers(0, 4000), min_size=1, max_size=2), max_size=5),
        min_size=1,
        max_size=4,
    ),
    st.booleans(),
)
def test_every_request_is_valid_within_the_budget_and_has_the_query(runs, summarize):
    def model(request):
        assert estimate_request(request) <= 1000
        if not request.tools:
            return "A summary. " * 200
        assert request.messages[0].role == "user"
        assert query in [message.text for message in request.messages]
        return [call("fetch", size=size) for size in rounds.pop()] if rounds else "y" * 300

    agent = agent_for(model, fetch, limits=Limits(context_tokens=1000, summarize=summarize))
    for number, run in enumerate(runs):
        query, rounds = f"Query {number}.", list(run)
        agent.run(query)
    assert len(results(agent)) == sum(len(sizes) for run in runs for sizes in run)


def test_a_summary_is_a_visible_step_that_later_runs_and_processes_reuse():
    def model(request):
        return "y" * 800 if request.tools else "They said hello."

    def new_agent():
        return agent_for(
            model, fetch, store=store, limits=Limits(context_tokens=1000, summarize=True)
        )

    with open_store("runs.db") as store:
        agent = new_agent()
        runs = [agent.run("Hello.") for _ in range(6)]
        assert [run.steps[0].edge for run in runs] == ["fits"] * 5 + ["summarized"]
        later = new_agent()
        assert later.run("Hello.", after=runs[-1].id).steps[0].edge == "fits"
    assert later.model.requests[0].messages[0].text.endswith("They said hello.")
    assert len(later.messages) == 14
    later.store = None
    later.reset()
    later.run("Fresh.")
    assert [message.text for message in later.model.requests[-1].messages] == ["Fresh."]


def test_the_budget_follows_the_providers_own_count():
    def model(request):
        return Reply(
            Message(role="assistant", text="y" * 400), Usage(3 * estimate_request(request), 0)
        )

    agent = agent_for(model, (), limits=Limits(context_tokens=1000))
    assert max(agent.run("Hello.").context_tokens for _ in range(12)) <= 1000


@pytest.mark.parametrize("cls", [Agent, ReActAgent])
def test_a_query_over_the_budget_is_refused_before_any_request(cls):
    with pytest.raises(TokenLimitError, match="do not fit in context_tokens=500"):
        agent_for([], cls=cls, limits=Limits(context_tokens=500)).run("x" * 4000)


def test_react_keeps_within_a_budget_too():
    agent = agent_for(
        ["Fetch.", call("fetch", size=900)] * 6 + ["Done.", call("finalAnswer"), "ok"],
        fetch,
        ReActAgent,
        limits=Limits(context_tokens=1000),
    )
    assert "trimmed" in [step.edge for step in agent.run("Go.").steps]
    assert max(map(estimate_request, agent.model.requests)) <= 1000


@pytest.mark.parametrize(
    "options",
    [{"context_tokens": 0}, {"run_tokens": 1.5}, {"result_characters": None}, {"summarize": True}],
)
def test_bad_limits_raise(options):
    with pytest.raises(GraphError, match="Limits"):
        Limits(**options)
