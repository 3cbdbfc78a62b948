import pytest

from agentgraph import Decision, Deps, ModelError, Workspace
from agentgraph.agent import act, approve, finalize, general, observe, think
from agentgraph.testing import ScriptedModel, agent_deps, agent_state, call, in_turn, run_node
from tests.testing.shop import add, guarded_add


def test_a_model_effect_takes_a_text_or_a_call():
    assert run_node(general.think, agent_state(), effects={"model": "Hi"}).edge == "answer"
    result = run_node(think, agent_state(), effects={"thought": "Add.", "action": call("add", a=1)})
    assert result.edge == "tools"
    assert [(c.name, c.arguments) for c in result.state.calls] == [("add", '{"a": 1}')]


def test_a_model_effect_can_fail():
    with pytest.raises(ModelError, match="busy"):
        run_node(general.think, agent_state(), effects={"model": ModelError("busy")})


def test_deps_carry_the_model_and_the_prompt():
    model = ScriptedModel(["Hi"])
    deps = agent_deps(add, model=model, system_prompt="Be brief.")
    run_node(general.think, agent_state(query="Hello"), deps=deps)
    assert [m.text for m in model.requests[0].messages] == ["Be brief.", "Hello"]


def test_approvals_are_keyed_by_tool():
    state, deps = agent_state(call("add", a=1), call("add", a=2)), agent_deps(guarded_add)
    assert [q.key for q in run_node(approve, state, deps=deps).questions] == ["add", "add:2"]
    result = run_node(approve, state, deps=deps, answers={"add": Decision(False), "add:2": True})
    assert (result.edge, result.state.approved) == ("approved", {"call_2": {"a": 2, "b": 1}})


def test_a_tool_effect_takes_a_plain_value():
    state = agent_state(call("add", a=1), call("add", a=2), call("add", a=3))
    effects = {"add": {"sum": 9}, "add:3": in_turn(OverflowError("big"))}
    result = run_node(act, state, deps=agent_deps(add), effects=effects)
    first, second, third = (message.text for message in result.state.results.values())
    assert (first, second) == ('{"sum": 9}', "3")
    assert "OverflowError: big" in third


def test_act_runs_a_guarded_tool_only_if_it_is_approved():
    def text(state):
        return run_node(act, state, deps=agent_deps(guarded_add)).state.results["call_1"].text

    assert text(agent_state(call("add", a=1), approved=guarded_add)) == "2"
    assert "not been approved" in text(agent_state(call("add", a=1)))


def test_other_fields_can_be_set():
    def double(workspace: Workspace):
        workspace["n"] *= 2

    state = agent_state(call("double"), workspace={"n": 2}, max_iterations=1)
    assert run_node(act, state, deps=agent_deps(double)).state.workspace == {"n": 4}
    assert run_node(observe, state).edge == "limit"


def test_both_finalize_nodes():
    assert run_node(general.finalize, agent_state("Done")).changes == {"answer": "Done"}
    result = run_node(finalize, agent_state(call("finalAnswer")), effects={"answer": "It is 3."})
    assert result.state.answer == "It is 3."


def test_a_tool_gets_the_deps():
    def whoami(user: Deps[str]) -> str:
        return user

    state = agent_state(call("whoami"))
    result = run_node(act, state, deps=agent_deps(whoami, deps="Ada"))
    assert result.state.results["call_1"].text == "Ada"
