import pytest

from agentgraph import (
    END,
    Agent,
    GraphError,
    ModelError,
    ReActAgent,
    StepLimitError,
    tool,
)
from agentgraph import agent as agents
from agentgraph.agent import AGENT, REACT, act, approve, finalize, general, observe, think
from agentgraph.models.messages import history_problem
from agentgraph.testing import ScriptedModel, call
from tests.agent.agents import add, agent_for, results

ADD, FINAL = call("add", a=1, b=2), call("finalAnswer")
SOLVED = ["I will add.", ADD, "I am done.", FINAL, "It is 3."]


def react(script, **options):
    return agent_for(script, cls=ReActAgent, **options)


def test_the_table_is_the_designs():
    assert (
        {
            think: {"tools": approve, "finalAnswer": finalize},
            approve: {"approved": act, "denied": observe},
            act: observe,
            observe: {"continue": think, "limit": finalize},
            finalize: END,
        }
        == REACT
        == react([]).graph.table
    )
    assert AGENT.keys() & REACT.keys() == {approve, act, observe}


def test_a_step_is_a_thought_an_action_and_an_observation(capsys):
    agent = react(SOLVED, system_prompt="Be exact.", display="detailed")
    run = agent.run("1+2?")
    requests = agent.model.requests
    assert (run.output, run.steps[-2].edge) == ("It is 3.", "finalAnswer")
    assert [request.tool_choice for request in requests] == [
        "none",
        "required",
        "none",
        "required",
        "none",
    ]
    assert [(t.name, len(t.parameters["properties"])) for t in requests[1].tools] == [
        ("add", 2),
        ("finalAnswer", 0),
    ]
    system = requests[0].messages[0].text
    assert system.startswith("Be exact.") and "finalAnswer" in system
    assert capsys.readouterr().out.splitlines() == [
        "User: 1+2?",
        "[Thought] I will add.",
        '[Action] add({"a": 1, "b": 2})',
        "[Observation] 3",
        "[Thought] I am done.",
        "[Action] finalAnswer({})",
        "[Answer] It is 3.",
    ]


def test_final_answer_among_other_calls_does_not_stop_the_run():
    agent = react(["Both.", [FINAL, ADD], "Now.", FINAL, "3"])
    assert agent.run("1+2?").path.count("think") == 2
    ignored, added, _ = results(agent)
    assert ("call it alone" in ignored, added) == (True, "3")


def test_ten_steps_without_final_answer_raise_with_the_whole_run():
    agent = react(["Again.", ADD] * 10)
    with pytest.raises(StepLimitError, match="max_iterations=10") as caught:
        agent.run("1+2?")
    run = caught.value.run
    assert (run.status, run.path.count("act"), run.steps[-1].edge) == ("failed", 10, "limit")
    assert history_problem(agent.messages) is None


def test_final_answer_in_the_last_step_is_in_time():
    assert react(SOLVED, max_iterations=2).run("1+2?").output == "It is 3."


def test_a_server_that_ignores_the_choice_is_held_to_it():
    agent = react([["Plan.", ADD], "No tool.", ADD, "Done.", FINAL, ADD, "3"])
    assert (agent.run("1+2?").output, results(agent)[:-1]) == ("3", ["3"])
    with pytest.raises(ModelError, match="must call a tool"):
        react(lambda request: "Talk.").run("1+2?")


def test_a_failure_in_finalize_leaves_a_valid_history_and_recovers():
    agent = react([*SOLVED[:-1], ModelError("down"), '{"sum": 3}'], response_format={"sum": 0})
    with pytest.raises(ModelError) as caught:
        agent.run("1+2?")
    assert history_problem(agent.messages) is None
    assert agent.recover(caught.value.run.id).output == {"sum": 3}


def test_tool_choice_names_the_first_action_or_takes_the_tools_away():
    agent = react(SOLVED * 2)
    agent.run("1+2?", tool_choice="add")
    agent.run("1+2?", tool_choice="none")
    assert [request.tool_choice for request in agent.model.requests[1:4:2]] == ["add", "required"]
    assert results(agent)[::2] == ["3", "No tool is available but finalAnswer."]


def test_the_name_final_answer_is_taken():
    with pytest.raises(GraphError, match="its own tool finalAnswer"):
        react([], tools=tool(add, name="finalAnswer"))


@pytest.mark.parametrize(
    ("kind", "own", "other"), [(Agent, general, agents), (ReActAgent, agents, general)]
)
def test_the_other_agents_think_or_finalize_is_an_error_that_says_so(kind, own, other):
    table = kind(ScriptedModel()).graph.table
    with pytest.raises(KeyError, match=rf"has {own.think.__module__}.think, not"):
        table[other.think]
    table[own.think][list(table[own.think])[-1]] = other.finalize
    with pytest.raises(GraphError, match=r"Agent's are in agentgraph\.agent\.general"):
        kind(ScriptedModel(), table=table)
