"""`ReActAgent`'s own `think` and `finalize`: a thought before each action, until `finalAnswer`."""

from typing import Literal

from agentgraph.agent import prompts
from agentgraph.agent.consulting import system_message, take_turn
from agentgraph.agent.display import Update
from agentgraph.agent.state import AgentDeps, AgentState
from agentgraph.agent.window import estimate_request
from agentgraph.engine.context import Context
from agentgraph.errors import StepLimitError
from agentgraph.models import Message, Model, Request, ToolSpec

FINAL_ANSWER = ToolSpec("finalAnswer", prompts.FINAL_ANSWER_DESCRIPTION)
_CALL_IT_ALONE = (
    "finalAnswer was ignored, because there were other calls. When you are done, call it alone."
)


async def think(state: AgentState, ctx: Context[AgentDeps]) -> Literal["tools", "finalAnswer"]:
    """Have the model plan its next step (the Thought), then carry it out (the Action)."""
    state.iterations_left()
    preamble, tools = _preamble(ctx.deps), _tools(state, ctx.deps)
    state.messages.append(
        Message(role="user", text=prompts.plan_prompt(state.query, state.iterations))
    )
    await take_turn(
        state, ctx, "thought", "thought", preamble=preamble, tools=tools, tool_choice="none"
    )

    is_named = state.iterations == 0 and state.tool_choice in ctx.deps.tools
    choice = state.tool_choice if is_named else "required"
    state.messages.append(Message(role="user", text=prompts.ACT_PROMPT))
    action, *_ = await take_turn(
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


async def finalize(state: AgentState, ctx: Context[AgentDeps]) -> None:
    """Answer the `finalAnswer` call, and ask for the answer as a statement."""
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
    answer, *_ = await take_turn(
        state,
        ctx,
        "answer",
        "answer",
        preamble=_preamble(deps),
        tools=_tools(state, deps),
        tool_choice="none",
        output=deps.output,
    )
    state.answer = answer.text


def reserved_tokens(model: Model) -> int:
    """What ReAct adds to a request, beside the user's system prompt, tools and history."""
    step = Message(role="user", text=prompts.answer_prompt("") * 4)
    return estimate_request(Request([*_preamble(AgentDeps(model)), step], [FINAL_ANSWER]))


def _preamble(deps: AgentDeps) -> list[Message]:
    # A small model needs to see the steps done once, or it answers from memory.
    example = prompts.EXAMPLE if getattr(deps.model, "wants_example", False) else ()
    return [*system_message(deps.system_prompt, prompts.REACT_SYSTEM), *example]


def _tools(state: AgentState, deps: AgentDeps) -> list[ToolSpec]:
    offered = () if state.tool_choice == "none" else deps.tools.values()
    return [*(tool.spec for tool in offered), FINAL_ANSWER]
