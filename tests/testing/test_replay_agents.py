import pytest

from agentgraph import Agent, Decision, ReActAgent, ReplayError, Workspace, tool
from agentgraph.testing import ScriptedModel, call
from tests.kit import tries
from tests.testing.shop import add, guarded_add


def agent(script=(), prompt="Be brief.", tools=add, cls=Agent, **options):
    return cls(ScriptedModel(script), prompt, tools, display="off", **options)


def diff(changed):
    with pytest.raises(ReplayError) as raised:
        changed.replay(agent([call("add", a=1), "2"]).run("1+1?"))
    assert (raised.value.step, raised.value.node) == (0, "think")
    return raised.value.diff


def test_no_model_tool_or_approver_is_called():
    touched = []

    @tool(requires_approval="once", idempotent=True, retry=tries(2))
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


def test_a_sub_agents_changed_prompt():
    def team(prompt, outer=(), inner=()):
        return agent(outer, tools=tool(agent(inner, prompt), name="helper", description="Helps."))

    run = team("Add.", [call("helper", query="1+1?"), "2"], [call("add", a=1), "2"]).run("1+1?")
    assert team("Add.").replay(run).output == "2"
    with pytest.raises(ReplayError, match="step 2, child 'helper', step 0: think gave the effect"):
        team("Guess.").replay(run)


def test_a_pause_a_live_workspace_and_a_format():
    options = {"approver": None, "workspace": {"live": object()}, "response_format": {"sum": 0}}
    asker = agent([call("add", a=1), '{"sum": 2}'], tools=guarded_add, **options)
    run = asker.run("1+1?")
    assert asker.replay(run).questions[0].key == "add"
    assert asker.replay(asker.resume(run, {run.questions[0].id: True})).output == {"sum": 2}


def test_pytest_shows_a_divergence_without_the_engines_frames():
    run = Agent(ScriptedModel(["5"]), "Be brief.", display="off").run("2+3?")
    with pytest.raises(ReplayError) as caught:
        Agent(ScriptedModel(), "Be kind.").replay(run)
    assert [str(entry.path) for entry in caught.traceback.filter(caught)] == [__file__]
