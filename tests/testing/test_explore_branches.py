import pytest

from agentgraph import Agent, AgentGraphWarning
from agentgraph.testing import ScriptedModel, call, explore
from tests.kit import Box, only


def buy(topic: str) -> str:
    """Buy a paper."""
    return "ok"


def script(request):
    last = request.messages[-1]
    return call("buy", topic=last.text) if last.role == "user" else "Found."


def test_the_order_of_sub_agents_does_not_depend_on_earlier_trials():
    scout = Agent(ScriptedModel(script), "Find.", [buy], name="scout")

    async def search(box, ctx):
        await ctx.gather(*(scout.call(ctx, topic, topic) for topic in "ab"))

    with pytest.warns(AgentGraphWarning, match="max_trials"):
        assert (
            explore(only(search), Box(), faults=1, replies=[script], max_trials=100).trials == 100
        )
