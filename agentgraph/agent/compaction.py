"""Fitting a conversation into a request: ahead of time in `compact`, and after an overflow in `make_room`.

Both decide from the state and from journaled errors alone, so a node that runs again does the same.
"""

import warnings
from collections.abc import Collection, Iterator
from contextlib import suppress
from dataclasses import replace
from itertools import count
from typing import Literal

from agentgraph.agent.deps import AgentDeps, with_prompt
from agentgraph.agent.display import Update
from agentgraph.agent.history_repair import add_way_out, is_rejection
from agentgraph.agent.limits import CHARACTERS_PER_TOKEN
from agentgraph.agent.model_call import MAX_TRIES, ModelCall, system_message
from agentgraph.agent.state import AgentState
from agentgraph.agent.window import (
    LEFT_OUT,
    TOO_LONG,
    Window,
    cut,
    estimate,
    estimate_request,
    sent_messages,
    skills_note,
    with_send_limit,
)
from agentgraph.engine.context import Context
from agentgraph.errors import AgentGraphWarning, ModelError, RefusedError, TokenLimitError
from agentgraph.models import Message, Request
from agentgraph.models.messages import with_texts_inline
from agentgraph.support.text import shorten
from agentgraph.tools.parameters import ArgumentError, json_object
from agentgraph.tools.skills import LOAD_SKILL

# A cut leaves room to grow, or every request would begin differently and miss the provider's cache.
_KEPT_SHARE = 0.6
_SKILLS_SHARE = 0.5
_SUMMARY_SHARE = 0.15
_FEWEST_CHARACTERS = 200  # that are worth sending of a message, or of a transcript
_FEWEST_SUMMARY_TOKENS = 8
_SUMMARY_PROMPT = (
    "Summarize this conversation in at most {words} words. Keep the facts, names, numbers and "
    "decisions, and say which actions were taken.\n\n{transcript}"
)


async def compact(
    state: AgentState, ctx: Context[AgentDeps]
) -> Literal["fits", "trimmed", "summarized"]:
    """Move the window on, if the next request would be over the budget."""
    deps = ctx.deps
    if (most := deps.limits.context_tokens) is None or state.is_answered:
        return "fits"
    deps, budget = (await with_prompt(ctx)).deps, int(most / state.window.scale)
    specs = [tool.spec for tool in deps.tools.values()]
    fixed = (
        estimate_request(Request(system_message(deps.system_prompt), specs)) + deps.reserved_tokens
    )
    if _size(state, deps, state.window) <= budget - fixed:
        return "fits"
    before, latest = _in_window(state, deps), _first_to_keep(state, replies=0)
    summary_tokens = int(budget * _SUMMARY_SHARE) if deps.limits.summarize else 0
    if not (found := _new_window(state, deps, budget - fixed - summary_tokens, latest)):
        found, summary_tokens = _squeezed(state, deps, budget - fixed, latest, summary_tokens)
        # How dense an earlier turn was must not keep this one's first request from being sent.
        if fixed + _size(state, deps, found) > (budget if state.iterations else most):
            error = TokenLimitError(
                f"{smallest_request(state, fixed)} do not fit in context_tokens={most}. "
                "Raise it, or send less."
            )
            vars(error)["code"] = TOO_LONG
            raise error
    return await _move_window(state, ctx, "summary", before, found, budget, summary_tokens)


def is_overflow(error: ModelError) -> bool:
    """Whether the provider rejected a request for its length."""
    return error.code == TOO_LONG or error.status == 413


def smallest_request(state: AgentState, fixed: int) -> str:
    """For an error: the parts that every request must have, of which `fixed` tokens never change."""
    return (
        f"The system prompt and the tools (about {fixed} tokens), the query (about "
        f"{estimate(state.messages[state.first])}) and any latest calls"
    )


async def make_room(state: AgentState, ctx: Context[AgentDeps], key: str, share: float) -> bool:
    """Shrink all that is sent beside the query to this `share`. False if it can be no smaller."""
    deps = ctx.deps
    size, query = _size(state, deps, state.window), estimate(state.messages[state.first])
    room, before = query + int((size - query) * share), _in_window(state, deps)
    budget = min(room, deps.limits.context_tokens or room)
    summary_tokens = int(budget * _SUMMARY_SHARE) if deps.limits.summarize else 0
    # ReAct's thought stands between a round's results and the request for its action.
    found, summary_tokens = _squeezed(
        state, deps, room, _first_to_keep(state, replies=1), summary_tokens
    )
    if _size(state, deps, found) >= size:
        return False
    await _move_window(state, ctx, f"{key} summary", before, found, budget, summary_tokens)
    return True


def _size(state: AgentState, deps: AgentDeps, window: Window) -> int:
    """The tokens of the history as it is sent with this `window`."""
    return sum(map(estimate, sent_messages(state.messages, state.first, window, deps.limits)))


def _in_window(state: AgentState, deps: AgentDeps) -> list[Message]:
    return [cut(m, deps.limits.longest_result) for m in state.messages[state.window.start :]]


def _first_to_keep(state: AgentState, replies: int) -> int:
    """The index from which nothing may be left out, or the model would make its calls again.

    It is that of the run's last round, unless more than so many `replies` have followed it.
    """
    for index in reversed(range(max(state.first, state.window.start), len(state.messages))):
        if (message := state.messages[index]).tool_calls:
            return index
        if (replies := replies - (message.role == "assistant")) < 0:
            break
    return len(state.messages) - 1


def _squeezed(
    state: AgentState, deps: AgentDeps, room: int, latest: int, summary_tokens: int
) -> tuple[Window, int]:
    """Cut long messages, then give a window for `room`, or else the smallest, and its summary's tokens.

    The query and the model's own messages are never cut. Of the room beside those, the messages
    from `latest` on share a half, and no older one keeps more than a half.
    """
    messages, longest = state.messages, deps.limits.longest_result
    sizes = {
        index: estimate(cut(messages[index], longest))
        for index in range(state.window.start, len(messages))
        if index != state.first and messages[index].role in ("user", "tool")
    }
    whole = {state.first, *range(latest, len(messages))} - sizes.keys()
    free = max(0, room - len(LEFT_OUT) - sum(estimate(messages[index]) for index in whole))
    share = _fair_share([size for index, size in sizes.items() if index >= latest], free // 2)
    uncut = {}
    for index, size in sizes.items():
        if size > (tokens := share if index >= latest else free // 2):
            head = cut(messages[index], longest).text.encode()[: tokens * CHARACTERS_PER_TOKEN]
            characters = max(len(head.decode(errors="ignore")), _FEWEST_CHARACTERS)
            shorter = with_send_limit(messages[index], characters)
            if estimate(cut(shorter, longest)) < size:
                uncut[index], messages[index] = messages[index], shorter
    summary_tokens = min(summary_tokens, free // 4)
    if not (window := _new_window(state, deps, room - summary_tokens, latest)):
        skills = tuple((name, None) for name in _loaded_skills(state, deps)[0])
        window = replace(state.window, start=latest, skills=skills, summary="")
    if window.start == state.first + 1 and state.window.start <= state.first:
        window = replace(window, start=state.first)  # the query is sent anyway
    for index in [index for index in uncut if index < window.start]:  # which are left out whole
        messages[index] = uncut[index]
    return window, summary_tokens


def _fair_share(sizes: list[int], room: int) -> int:
    """The most that each may keep for all to fit `room`, if the small ones stay whole."""
    for done, size in enumerate(sorted(sizes)):
        if size > (share := room // (len(sizes) - done)):
            return share
        room -= size
    return max(sizes, default=0)


async def _move_window(
    state: AgentState,
    ctx: Context[AgentDeps],
    key: str,
    before: list[Message],
    found: Window,
    budget: int,
    summary_tokens: int,
) -> Literal["trimmed", "summarized"]:
    """Leave out what comes before the window that was `found`, and tell listeners what is missing."""
    start, summary, is_whole = found.start, "", False
    gone = start - state.window.start
    if summary_tokens >= _FEWEST_SUMMARY_TOKENS:
        summary, is_whole = await _summarize(state, ctx, key, before[:gone], budget, summary_tokens)
    state.window = replace(found, summary=summary)
    way: Literal["trimmed", "summarized"] = "summarized" if is_whole else "trimmed"
    done = [f"{way} the first {start} of {len(state.messages)} messages"] if start else []
    if shorter := sum(
        a != b for a, b in zip(before[gone:], _in_window(state, ctx.deps), strict=True)
    ):
        done.append(f"cut {shorter} long message{'s' * (shorter > 1)}")
    ctx.emit(Update("context", ", and ".join(done) or "shortened what stands for earlier messages"))
    return way


def _new_window(state: AgentState, deps: AgentDeps, room: int, latest: int) -> Window | None:
    """A window that fits `room`, with no summary yet. The oldest skills give way if they take too much."""
    texts, places = _loaded_skills(state, deps)
    for oldest in [*(name for name, text in texts.items() if text is not None), None]:
        size = len(skills_note(texts.items()).encode()) // CHARACTERS_PER_TOKEN
        counted = [place for name, place in places.items() if texts[name] is not None]
        if size <= room * _SKILLS_SHARE or oldest is None:
            start = _new_start(state, deps, room - size, counted, latest)
            if start is not None:
                skills = tuple((n, t) for n, t in texts.items() if places.get(n, -1) < start)
                return replace(state.window, start=start, skills=skills, summary="")
        if oldest is not None:
            texts[oldest] = None
    return None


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
    state: AgentState, deps: AgentDeps, room: int, counted: Collection[int], latest: int
) -> int | None:
    """Where the window should begin: no later than `latest`, and never between a call and its result."""
    messages, start, free = state.messages, None, {state.first, *counted}
    size = estimate(messages[state.first]) + len(LEFT_OUT)
    for index in reversed(range(state.window.start, len(messages))):
        message = messages[index]
        size += 0 if index in free else estimate(cut(message, deps.limits.longest_result))
        if size > (room if start is None else room * _KEPT_SHARE):
            break
        if message.role != "tool" and index <= latest:
            start = index
    return start


async def _summarize(
    state: AgentState,
    ctx: Context[AgentDeps],
    key: str,
    leaving: list[Message],
    budget: int,
    tokens: int,
) -> tuple[str, bool]:
    """Fold the `leaving` messages into the summary, in pieces that fit. Also gives whether it has all.

    A piece of which the model gives no summary is left out, since every later turn would fail on it.
    """
    longest = (ctx.deps.limits.context_tokens or budget) * CHARACTERS_PER_TOKEN
    transcript = "\n".join(_as_line(message, longest) for message in leaving).encode()
    keys = (key if number == 1 else f"{key}:{number}" for number in count(1))
    width = tokens * (CHARACTERS_PER_TOKEN - 1)
    summary, piece = shorten(state.window.summary, width), budget * CHARACTERS_PER_TOKEN * 2 // 3
    offset, is_whole = 0, True
    while offset < len(transcript):
        part = transcript[offset : offset + piece].decode(errors="ignore")
        part = f"Earlier: {summary}\n{part}" if summary else part
        try:
            new = await _summary_of(ctx, keys, part, tokens // 2)
        except (RefusedError, TokenLimitError) as error:
            add_way_out(error, state, is_summarizing=True)
            raise
        except ModelError as error:
            if not is_rejection(vars(error)):
                raise
            new = ""
            if is_overflow(error):
                if (piece := min(piece, len(transcript) - offset) // 2) >= _FEWEST_CHARACTERS:
                    continue
                piece = len(transcript)
        summary, is_whole = shorten(new, width) or summary, is_whole and bool(new)
        offset += piece
    if not is_whole:
        warnings.warn(
            "The model gave no whole summary of some older messages, so they are left out without "
            "one. If its replies are cut off, raise max_tokens.",
            AgentGraphWarning,
            stacklevel=1,
        )
    return summary, is_whole


async def _summary_of(
    ctx: Context[AgentDeps], keys: Iterator[str], transcript: str, words: int
) -> str:
    """A whole summary, or "" if the model gives none. Each further try asks for fewer words."""
    for number in range(1, MAX_TRIES + 1):
        text = _SUMMARY_PROMPT.format(words=words // number, transcript=transcript)
        request = Request([Message(role="user", text=text)])
        reply = await ModelCall(ctx, next(keys), ctx.deps.model).reply_to(request)
        if reply.finish == "stop" and reply.message.text.strip():
            return reply.message.text
        if reply.finish in ("refusal", "content_filter"):
            break
    return ""


def _as_line(message: Message, longest: int) -> str:
    message = with_texts_inline(message)
    calls = "".join(f" [calls {call.name}({call.arguments})]" for call in message.tool_calls)
    files = "".join(f" [attaches {pdf.file_name}]" for pdf in message.documents)
    return f"{message.role}: {shorten(message.text + calls, longest)}{files}"
