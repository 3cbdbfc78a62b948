"""`Agent`'s `think` node."""

from typing import Literal

from agentgraph.agent.consulting import MAX_TRIES, add_reply, system_message
from agentgraph.agent.state import AgentDeps, AgentState
from agentgraph.agent.steering import hear
from agentgraph.engine.context import Context


async def think(state: AgentState, ctx: Context[AgentDeps]) -> Literal["tools", "answer"]:
    """Ask the model what to do next."""
    if state.is_answered:
        return "answer"
    await hear(state, ctx)
    deps = ctx.deps
    is_chosen = state.tool_choice == "none" or state.iterations == 0
    reply = await add_reply(
        state,
        ctx,
        "model",
        "text",
        preamble=system_message(deps.system_prompt),
        tools=[tool.spec for tool in deps.tools.values()],
        tool_choice=state.tool_choice if is_chosen else "auto",
        output=deps.output,
        tries=min(MAX_TRIES, state.iterations_left()),
    )
    state.iterations += reply.model_calls
    return "tools" if reply.message.tool_calls else "answer"
