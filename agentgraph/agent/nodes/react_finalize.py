"""`ReActAgent`'s `finalize` node."""

from agentgraph.agent import prompts
from agentgraph.agent.consulting import add_reply
from agentgraph.agent.react import react_preamble, react_tools
from agentgraph.agent.state import AgentDeps, AgentState
from agentgraph.engine.context import Context
from agentgraph.errors import StepLimitError
from agentgraph.models import Message


async def finalize(state: AgentState, ctx: Context[AgentDeps]) -> None:
    """Answer the `finalAnswer` call, and ask for the answer as a statement."""
    if state.is_answered:
        return
    if not state.calls and state.iterations >= state.max_iterations:
        raise StepLimitError(
            f"The model did not call finalAnswer within max_iterations={state.max_iterations} steps. "
            "Raise the limit, or see error.run for where it went round."
        )
    state.messages += [
        *(
            Message(role="tool", text=prompts.FINAL_ANSWER_RESULT, tool_call_id=call.id)
            for call in state.calls
        ),
        Message(role="user", text=prompts.answer_prompt(state.query)),
    ]
    deps = ctx.deps
    answer, *_ = await add_reply(
        state,
        ctx,
        "answer",
        "answer",
        preamble=react_preamble(deps),
        tools=react_tools(state, deps),
        tool_choice="none",
        output=deps.output,
    )
    state.answer = answer.text
