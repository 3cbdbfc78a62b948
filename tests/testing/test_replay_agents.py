import pytest

from agentgraph import Agent, Decision, ReActAgent, ReplayError, Workspace, tool
from agentgraph.testing import ScriptedModel, call
from tests.kit import tries
from tests.testing.shop import add


def agent(script=(), prompt="Be brief.", tools=add, cls=Agent, **options):
    return cls(ScriptedModel(script), prompt, tools, display="off", **options)


def diff(changed):
    with pytest.raises(ReplayError) as raised:
        changed.replay(agent([call("add", a=1), "2"]).run("1+1?"))
    assert (raised.value.step, raised.value.node) == (0, "think")
    return raised.value.diff


def test_no_model_tool_or_approver_is_called():
    touched = []

    @tool(requires_approval="once", retry=tries(2))
    def keep(workspace: Workspace, n: int):
        touched.append(n)
        workspace["n"] = n / (len(touched) - 2)

    def approver(tool, arguments):
        touched.append("asked")
        return Decision(True, permanent=True)

    script = [call("keep", n=1), call("keep", n=4), "Kept"]
    run = agent(script, tools=keep, approver=approver).run("Keep")
    today = agent(tools=keep, approver=approver)
    again = today.replay(run)
    assert (again.output, again.state.workspace) == ("Kept", {"n": 2.0})
    assert (touched, today.model.requests, today.messages) == (["asked", 1, 1, 4], [], [])


def test_a_changed_system_prompt():
    assert '+        "text": "Be kind."' in diff(agent(prompt="Be kind."))


def test_a_changed_tool_schema():
    def add(a: float, b: int = 1):
        """Add two numbers."""

    assert '+              "type": "number"' in diff(agent(tools=add))


def test_a_later_turn_of_a_react_conversation():
    turn = ["Add.", call("add", a=1), "Done.", call("finalAnswer")]
    talker = agent([*turn, "2", *turn, "Still 2"], cls=ReActAgent)
    talker.run("1+1?")
    run = talker.run("Sure?")
    assert agent(cls=ReActAgent).replay(run.store.load(run.id)).output == "Still 2"
