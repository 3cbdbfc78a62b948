"""`ReActAgent`'s own `think` and `finalize`, and what they say to the model."""

from contextlib import suppress
from typing import Literal

from agentgraph.agent.deps import AgentDeps, with_prompt
from agentgraph.agent.display import Update
from agentgraph.agent.model_call import system_message
from agentgraph.agent.next_message import add_reply
from agentgraph.agent.state import AgentState
from agentgraph.agent.threads import add_steering
from agentgraph.agent.window import estimate_request
from agentgraph.engine.context import Context
from agentgraph.errors import StepLimitError
from agentgraph.models import Message, Model, Request, ToolCall, ToolSpec

REACT_SYSTEM = (
    "Work in steps. First say in one sentence what you will do next, then do it by calling a "
    "tool, then read its result. Rely on the tools, not on guesses. When you have all that you "
    "need, call finalAnswer."
)
ACT_PROMPT = "Call the tool for that step."
FINAL_ANSWER_DESCRIPTION = "Call this alone, when you are ready to give the answer."
FINAL_ANSWER_RESULT = "Ready."


def plan_prompt(query: str, step: int) -> str:
    """Ask for the Thought of a step. Steps count from 0."""
    if step == 0:
        return "Plan only your first step, in one sentence."
    return f"Plan only your next step, in one sentence. The request was: {query}"


def answer_prompt(query: str) -> str:
    """Ask for the final answer."""
    return f"The request was: {query}\nState the final answer, or say that there is none."


def _step(query: str, step: int, thought: str, call: ToolCall, result: str) -> list[Message]:
    return [
        Message("user", plan_prompt(query, step)),
        Message("assistant", thought),
        Message("user", ACT_PROMPT),
        Message("assistant", tool_calls=(call,)),
        Message("tool", result, tool_call_id=call.id),
    ]


_QUERY = "Which is the longest river in Peru?"

EXAMPLE: tuple[Message, ...] = (
    Message("user", _QUERY),
    *_step(
        _QUERY,
        0,
        "I will call listRivers with country = Peru.",
        ToolCall("example1", "listRivers", '{"country": "Peru"}'),
        '["Huallaga", "Ucayali"]',
    ),
    *_step(
        _QUERY,
        1,
        "I will call longerRiver with Huallaga and Ucayali.",
        ToolCall("example2", "longerRiver", '{"first": "Huallaga", "second": "Ucayali"}'),
        "Ucayali",
    ),
    *_step(
        _QUERY,
        2,
        "The result is Ucayali, so I will call finalAnswer.",
        ToolCall("example3", "finalAnswer"),
        FINAL_ANSWER_RESULT,
    ),
    Message("user", answer_prompt(_QUERY)),
    Message("assistant", "The longest river in Peru is the Ucayali."),
)
"""One worked run from an unrelated domain. Small models follow an example better than a rule."""


FINAL_ANSWER = ToolSpec("finalAnswer", FINAL_ANSWER_DESCRIPTION)


def reserved_tokens(model: Model) -> int:
    """What ReAct adds to a request, beside the user's system prompt, tools and history."""
    step = Message(role="user", text=answer_prompt("") * 4)
    return estimate_request(Request([*react_preamble(AgentDeps(model)), step], [FINAL_ANSWER]))


def react_preamble(deps: AgentDeps) -> list[Message]:
    """The messages that come before the history."""
    # A small model needs to see the steps done once, or it answers from memory.
    example = EXAMPLE if getattr(deps.model, "wants_example", False) else ()
    return [*system_message(deps.system_prompt, REACT_SYSTEM), *example]


def react_tools(state: AgentState, deps: AgentDeps) -> list[ToolSpec]:
    """The tools that the model is offered."""
    offered = () if state.tool_choice == "none" else deps.tools.values()
    return [*(tool.spec for tool in offered), *state.front_end_tools, FINAL_ANSWER]


_CALL_IT_ALONE = (
    "finalAnswer was ignored, because there were other calls. When you are done, call it alone."
)


async def think(state: AgentState, ctx: Context[AgentDeps]) -> Literal["tools", "finalAnswer"]:
    """Have the model plan its next step (the Thought), then carry it out (the Action)."""
    if state.keeps_answer():
        return "finalAnswer"
    state.iterations_left()
    await add_steering(state, ctx)
    ctx = await with_prompt(ctx)
    preamble, tools = react_preamble(ctx.deps), react_tools(state, ctx.deps)
    preamble += state.front_end_context
    state.messages.append(Message(role="user", text=plan_prompt(state.query, state.iterations)))
    await add_reply(
        state, ctx, "thought", "thought", preamble=preamble, tools=tools, tool_choice="none"
    )

    is_named = state.iterations == 0 and state.tool_choice in ctx.deps.tools
    choice = state.tool_choice if is_named else "required"
    state.messages.append(Message(role="user", text=ACT_PROMPT))
    action, *_ = await add_reply(
        state, ctx, "action", "thought", preamble=preamble, tools=tools, tool_choice=choice
    )
    state.iterations += 1

    # Only middleware can give a text in the place of a required call.
    if not action.tool_calls and action.text.strip():
        with suppress(ValueError):  # then `finalize` asks for an answer in the format
            ctx.deps.output.parse(action.text)
            state.answer = action.text
            ctx.emit(Update("answer", action.text, key="answer", agent=ctx.deps.name))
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
    if state.answer is not None:
        return
    if not state.calls and state.iterations >= state.max_iterations:
        raise StepLimitError(
            f"The model did not call finalAnswer within max_iterations={state.max_iterations} steps. "
            "Raise the limit, or see error.run for where it went round."
        )
    state.messages += [
        *(
            Message(role="tool", text=FINAL_ANSWER_RESULT, tool_call_id=call.id)
            for call in state.calls
        ),
        Message(role="user", text=answer_prompt(state.query)),
    ]
    ctx = await with_prompt(ctx)
    deps = ctx.deps
    answer, *_ = await add_reply(
        state,
        ctx,
        "answer",
        "answer",
        preamble=react_preamble(deps) + state.front_end_context,
        tools=react_tools(state, deps),
        tool_choice="none",
        output=deps.output,
    )
    state.answer = answer.text
