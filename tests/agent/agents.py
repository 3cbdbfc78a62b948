"""Tools and shortcuts that the agents' tests share."""

from agentgraph import Agent
from agentgraph.testing import ScriptedModel


def add(a: int, b: int) -> int:
    """Add two numbers."""
    return a + b


def agent_for(script, tools=(add,), cls=Agent, usage=None, **options):
    return cls(ScriptedModel(script, usage=usage), tools=tools, **{"display": "off", **options})


def results(agent):
    return [message.text for message in agent.messages if message.role == "tool"]


def roles(messages):
    return [message.role for message in messages]
