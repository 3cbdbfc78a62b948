import pytest

from agentgraph import Agent, AgentGraphWarning
from agentgraph.testing import ScriptedModel, call, explore
from tests.kit import Box, only


def test_two_agents_side_by_side_survive_a_fault():
    def buy() -> str:
        return "bought"

    def reply(request):
        return call("buy") if request.messages[-1].role == "user" else "Found."

    scout = Agent(ScriptedModel(), tools=buy, name="scout")

    async def search(box, ctx):
        await ctx.gather(*(scout.call(ctx, topic, topic) for topic in "ab"))

    with pytest.warns(AgentGraphWarning, match="max_trials"):  # all of them take too long here
        assert explore(only(search), Box(), faults=1, replies=[reply], max_trials=150).trials == 150
