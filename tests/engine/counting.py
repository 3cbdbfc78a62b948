"""A loop that counts, and a node that asks."""

from typing import Literal

from agentgraph import END, Context, Graph
from tests.kit import Box


def count(state: Box) -> Literal["again", "done"]:
    state.count += 1
    return "again" if state.count < state.value else "done"


counter = Graph(Box, {count: {"again": count, "done": END}})


async def ask(state: Box, ctx: Context[None]) -> None:
    state.value = await ctx.ask("go", "Go on?", answer=bool)
