"""The `compact` node, which an agent with a context budget passes before each `think`."""

from dataclasses import replace
from typing import Literal

from agentgraph.agent.consulting import generate, system_message
from agentgraph.agent.display import Update
from agentgraph.agent.limits import CHARACTERS_PER_TOKEN
from agentgraph.agent.state import AgentDeps, AgentState
from agentgraph.agent.window import (
    LEFT_OUT,
    cut,
    estimate,
    estimate_request,
    sent_messages,
)
from agentgraph.engine.context import Context
from agentgraph.errors import TokenLimitError
from agentgraph.models import Message, Request
from agentgraph.support.text import shorten

# A cut leaves room to grow, or every request would begin differently and miss the provider's cache.
_KEPT_SHARE = 0.6
_SUMMARY_SHARE = 0.15
_SUMMARY_PROMPT = (
    "Summarize this conversation in at most {words} words. Keep the facts, names, numbers and "
    "decisions, and say which actions were taken.\n\n{transcript}"
)


async def compact(
    state: AgentState, ctx: Context[AgentDeps]
) -> Literal["fits", "trimmed", "summarized"]:
    """Move the window on, if the next request would be over the budget."""
    deps, window = ctx.deps, state.window
    if deps.limits.context_tokens is None or state.is_answered:
        return "fits"
    budget = int(deps.limits.context_tokens / window.scale)
    specs = [tool.spec for tool in deps.tools.values()]
    room = (
        budget
        - estimate_request(Request(system_message(deps.system_prompt), specs))
        - deps.reserved_tokens
    )
    if sum(map(estimate, sent_messages(state.messages, state.first, window, deps.limits))) <= room:
        return "fits"
    summary_tokens = int(budget * _SUMMARY_SHARE) if deps.limits.summarize else 0
    start = _new_start(state, deps, room - summary_tokens)
    summary = await _summarize(state, ctx, start, budget, summary_tokens) if summary_tokens else ""
    state.window = replace(window, start=start, summary=summary)
    way: Literal["trimmed", "summarized"] = "summarized" if summary_tokens else "trimmed"
    ctx.emit(Update("context", f"{way} the first {start} of {len(state.messages)} messages"))
    return way


def _new_start(state: AgentState, deps: AgentDeps, room: int) -> int:
    """Where the window should begin: never between a call and its result."""
    messages, start = state.messages, None
    size = estimate(messages[state.first]) + len(LEFT_OUT)
    for index in reversed(range(state.window.start, len(messages))):
        message = messages[index]
        size += 0 if index == state.first else estimate(cut(message, deps.limits.longest_result))
        if size > (room if start is None else room * _KEPT_SHARE):
            break
        if message.role != "tool":
            start = index
    if start is None:
        raise TokenLimitError(
            f"The system prompt, the tools, the query and the latest turn do not fit in "
            f"context_tokens={deps.limits.context_tokens}. Raise it, or lower result_characters."
        )
    return start


async def _summarize(
    state: AgentState, ctx: Context[AgentDeps], start: int, budget: int, tokens: int
) -> str:
    """Fold what leaves the window into the summary, in pieces that each fit the budget."""
    leaving = (
        cut(m, ctx.deps.limits.longest_result) for m in state.messages[state.window.start : start]
    )
    transcript = "\n".join(map(_as_line, leaving)).encode()
    summary, piece = state.window.summary, budget * CHARACTERS_PER_TOKEN * 2 // 3
    for number, offset in enumerate(range(0, len(transcript), piece), 1):
        part = transcript[offset : offset + piece].decode(errors="ignore")
        text = _SUMMARY_PROMPT.format(
            words=tokens // 2, transcript=f"Earlier: {summary}\n{part}" if summary else part
        )
        request = Request([Message(role="user", text=text)])
        reply = await generate(
            ctx, "summary" if number == 1 else f"summary:{number}", ctx.deps, request
        )
        summary = shorten(reply.message.text, tokens * (CHARACTERS_PER_TOKEN - 1))
    return summary


def _as_line(message: Message) -> str:
    calls = "".join(f" [calls {call.name}({call.arguments})]" for call in message.tool_calls)
    return f"{message.role}: {message.text}{calls}"
