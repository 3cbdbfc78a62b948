"""`ReActAgent`'s `think` node."""

from typing import Literal

from agentgraph.agent import prompts
from agentgraph.agent.consulting import add_reply
from agentgraph.agent.display import Update
from agentgraph.agent.react import FINAL_ANSWER, react_preamble, react_tools
from agentgraph.agent.state import AgentDeps, AgentState
from agentgraph.agent.steering import hear
from agentgraph.engine.context import Context
from agentgraph.models import Message

_CALL_IT_ALONE = (
    "finalAnswer was ignored, because there were other calls. When you are done, call it alone."
)


async def think(state: AgentState, ctx: Context[AgentDeps]) -> Literal["tools", "finalAnswer"]:
    """Have the model plan its next step (the Thought), then carry it out (the Action)."""
    if state.is_answered:
        return "finalAnswer"
    state.iterations_left()
    await hear(state, ctx)
    preamble, tools = react_preamble(ctx.deps), react_tools(state, ctx.deps)
    state.messages.append(
        Message(role="user", text=prompts.plan_prompt(state.query, state.iterations))
    )
    await add_reply(
        state, ctx, "thought", "thought", preamble=preamble, tools=tools, tool_choice="none"
    )

    is_named = state.iterations == 0 and state.tool_choice in ctx.deps.tools
    choice = state.tool_choice if is_named else "required"
    state.messages.append(Message(role="user", text=prompts.ACT_PROMPT))
    action, *_ = await add_reply(
        state, ctx, "action", "thought", preamble=preamble, tools=tools, tool_choice=choice
    )
    state.iterations += 1

    finals = [call for call in action.tool_calls if call.name == FINAL_ANSWER.name]
    if len(finals) == len(action.tool_calls):
        return "finalAnswer"
    for call in action.tool_calls:
        if call in finals:
            state.refuse(call, _CALL_IT_ALONE)
        elif state.tool_choice == "none":
            state.refuse(call, "No tool is available but finalAnswer.")
        if call.id in state.results:
            ctx.emit(Update("result", state.results[call.id].text))
    return "tools"
