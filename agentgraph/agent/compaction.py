"""The `compact` node, which an agent with a context budget passes before each `think`."""

from collections.abc import Collection
from contextlib import suppress
from dataclasses import replace
from typing import Literal

from agentgraph.agent.deps import AgentDeps
from agentgraph.agent.display import Update
from agentgraph.agent.limits import (
    CHARACTERS_PER_TOKEN,
    LEFT_OUT,
    cut,
    estimate,
    estimate_request,
    kept,
    sent_messages,
)
from agentgraph.agent.model_call import call_model, system_message
from agentgraph.agent.state import AgentState
from agentgraph.engine.context import Context
from agentgraph.errors import TokenLimitError
from agentgraph.models import Message, Request
from agentgraph.support.text import shorten
from agentgraph.tools.parameters import ArgumentError, json_object
from agentgraph.tools.skills import LOAD_SKILL

# A cut leaves room to grow, or every request would begin differently and miss the provider's cache.
_KEPT_SHARE = 0.6
_SKILLS_SHARE = 0.5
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
    start, skills = _new_window(state, deps, room - summary_tokens)
    summary = await _summarize(state, ctx, start, budget, summary_tokens) if summary_tokens else ""
    state.window = replace(window, start=start, summary=summary, skills=skills)
    way: Literal["trimmed", "summarized"] = "summarized" if summary_tokens else "trimmed"
    ctx.emit(Update("context", f"{way} the first {start} of {len(state.messages)} messages"))
    return way


def _new_window(
    state: AgentState, deps: AgentDeps, room: int
) -> tuple[int, tuple[tuple[str, str | None], ...]]:
    """Its start, and the skills from before it. The oldest give way if they take too much room."""
    texts, places = _loaded_skills(state, deps)
    for oldest in [*(name for name, text in texts.items() if text is not None), None]:
        size = len(kept(texts.items()).encode()) // CHARACTERS_PER_TOKEN
        counted = [place for name, place in places.items() if texts[name] is not None]
        if size <= room * _SKILLS_SHARE or oldest is None:
            start = _new_start(state, deps, room - size, counted)
            if start is not None:
                return start, tuple((n, t) for n, t in texts.items() if places.get(n, -1) < start)
        if oldest is not None:
            texts[oldest] = None
    raise TokenLimitError(
        f"The system prompt, the tools, the query and the latest turn do not fit in "
        f"context_tokens={deps.limits.context_tokens}. Raise it, or lower result_characters."
    )


def _loaded_skills(
    state: AgentState, deps: AgentDeps
) -> tuple[dict[str, str | None], dict[str, int]]:
    """The text of each skill so far, the latest last, and the index of those in the window."""
    window, names, places = state.window, dict[str, str](), dict[str, int]()
    texts = dict(window.skills if window.start or window.dropped else ())
    for index, message in enumerate(state.messages[window.start :], window.start):
        for call in message.tool_calls:
            names.pop(call.id, None)
            if call.name == LOAD_SKILL:
                with suppress(ArgumentError, KeyError):
                    names[call.id] = str(json_object(call.arguments)["name"]).casefold()
        if (name := names.get(message.tool_call_id)) and not message.is_error:
            texts.pop(name, None)
            texts[name], places[name] = cut(message, deps.limits.longest_result).text, index
    return texts, places


def _new_start(
    state: AgentState, deps: AgentDeps, room: int, counted: Collection[int]
) -> int | None:
    """Where the window should begin: never between a call and its result."""
    messages, start, free = state.messages, None, {state.first, *counted}
    size = estimate(messages[state.first]) + len(LEFT_OUT)
    for index in reversed(range(state.window.start, len(messages))):
        message = messages[index]
        size += 0 if index in free else estimate(cut(message, deps.limits.longest_result))
        if size > (room if start is None else room * _KEPT_SHARE):
            break
        if message.role != "tool":
            start = index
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
        reply = await call_model(
            ctx, "summary" if number == 1 else f"summary:{number}", ctx.deps, request
        )
        summary = shorten(reply.message.text, tokens * (CHARACTERS_PER_TOKEN - 1))
    return summary


def _as_line(message: Message) -> str:
    calls = "".join(f" [calls {call.name}({call.arguments})]" for call in message.tool_calls)
    return f"{message.role}: {message.text}{calls}"
