"""What a beginner gets wrong first. Each error names the fix."""

import operator
import re
from functools import partial, wraps

import pytest

from agentgraph import END, Agent, AgentGraphError, Graph, State, tool
from agentgraph.agent import ask_model
from agentgraph.testing import ScriptedModel, call


class Count(State):
    n: int = 0


def add(count: Count) -> None:
    count.n += 1


def divide(a: int, b: int) -> float:
    return a / b


def in_a_node(work):
    async def step(count, ctx):
        await work(ctx)

    Graph(Count, {step: END}).run(Count())


MODEL = ScriptedModel()
MISTAKES = {
    "open_store(path)": lambda: Agent(MODEL, store="runs.db"),
    "None to pause": lambda: Agent(MODEL, approver=True),
    "Pass ScriptedModel(...)": lambda: Agent(ScriptedModel),
    "OpenAIChat(NAME, base_url=...)": lambda: Agent("groq:llama"),
    "tool(fn, description=...)": lambda: tool("Adds numbers."),
    "apply tool(...) last": lambda: tool(partial(tool(divide), b=2)),
    "divide.fn": lambda: Agent(MODEL, tools=[wraps(tool(divide))(lambda a, b: 0)]),
    "use ctx.gather": lambda: Graph(Count, {add: [add, add]}),
    "Pass Count(...)": lambda: Graph(Count, {add: END}).run(Count),
    'ctx.effect("name", fn, x)': lambda: in_a_node(lambda ctx: ctx.effect(print, 1)),
    "agent.call(ctx, key, query)": lambda: in_a_node(lambda ctx: ctx.call("k", Agent(MODEL), "Hi")),
    "(ctx, key, model, prompt)": lambda: in_a_node(lambda ctx: ask_model(ctx, "k", "Hi", MODEL)),
    "resolve_model(name)": lambda: in_a_node(lambda ctx: ask_model(ctx, "k", "local", "Hi")),
}


@pytest.mark.parametrize("fix", MISTAKES)
def test_the_error_names_the_fix(fix):
    with pytest.raises(AgentGraphError, match=re.escape(fix)):
        MISTAKES[fix]()


def test_a_scripted_call_takes_a_name():
    with pytest.raises(TypeError, match=re.escape('call("add", ...)')):
        call(add)


HABITS = {
    "Write state.n,": lambda: Count()["n"],
    "not state['n']": lambda: operator.setitem(Count(), "n", 1),
    "graph.run(state)": lambda: Graph(Count, {add: END}).invoke(Count()),
    "Edit graph.table": lambda: Graph(Count, {add: END}).add_node(add),
    "Read run.state": lambda: Graph(Count, {add: END}).run(Count()).output,
    "no attribute 'rnu'": lambda: Graph(Count, {add: END}).rnu,
}


@pytest.mark.parametrize("fix", HABITS)
def test_a_habit_from_another_framework_is_corrected(fix):
    with pytest.raises((TypeError, AttributeError), match=re.escape(fix)):
        HABITS[fix]()
