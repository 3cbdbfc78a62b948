"""`Agent`'s own `think` and `finalize`: call tools until the model replies with text."""

import warnings
from typing import Literal

from agentgraph.agent.deps import AgentDeps, with_prompt
from agentgraph.agent.model_call import MAX_TRIES, system_message
from agentgraph.agent.next_message import add_reply
from agentgraph.agent.state import AgentState
from agentgraph.agent.threads import add_steering
from agentgraph.engine.context import Context
from agentgraph.errors import AgentGraphWarning
from agentgraph.support.functions import never_blocks


async def think(state: AgentState, ctx: Context[AgentDeps]) -> Literal["tools", "answer"]:
    """Ask the model what to do next."""
    if state.keeps_answer():
        return "answer"
    await add_steering(state, ctx)
    ctx = await with_prompt(ctx)
    deps = ctx.deps
    is_chosen = state.tool_choice == "none" or state.iterations == 0
    reply = await add_reply(
        state,
        ctx,
        "model",
        "text",
        preamble=system_message(deps.system_prompt) + state.front_end_context,
        tools=[*(tool.spec for tool in deps.tools.values()), *state.front_end_tools],
        tool_choice=state.tool_choice if is_chosen else "auto",
        output=deps.output,
        tries=min(MAX_TRIES, state.iterations_left()),
    )
    state.iterations += reply.model_calls
    return "tools" if reply.message.tool_calls else "answer"


@never_blocks
def finalize(state: AgentState) -> None:
    """Take the last reply as the answer unless there is one, or warn that the limit came first."""
    if state.answer is not None:
        return
    last = state.messages[-1]
    if last.role == "assistant":
        state.answer = last.text
    else:
        warnings.warn(
            f"The agent reached max_iterations={state.max_iterations} before the model answered, so "
            "its output is only the text so far. Raise the limit, or run it again to go on.",
            AgentGraphWarning,
            stacklevel=1,
        )
