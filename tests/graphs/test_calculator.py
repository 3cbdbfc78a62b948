from copy import copy

from agentgraph.graphs import calculator
from agentgraph.testing import ScriptedModel, call


def scripted(*script):
    agent = copy(calculator.agent)
    agent.model = ScriptedModel(script)
    return agent


def test_it_multiplies_and_adds():
    agent = scripted(call("multiply", a=1234, b=5678), call("add", a=7006652, b=0.5), "Done.")
    assert agent.run("1234 * 5678 + 0.5?").output == "Done."
    assert [m.text for m in agent.messages if m.role == "tool"] == ["7006652.0", "7006652.5"]


def test_the_comparison_tries_each_tool_choice(monkeypatch):
    product = call("multiply", a=1234, b=5678)
    agent = scripted("A guess.", "A guess.", product, "7006652", product, "7006652")
    monkeypatch.setattr(calculator, "agent", agent)
    calculator.compare_tool_choices()
    choices = [request.tool_choice for request in agent.model.requests]
    assert choices == ["auto", "none", "required", "auto", "multiply", "auto"]
