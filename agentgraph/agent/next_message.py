"""Adding the model's next message to the history, and sending less if the provider rejects a request."""

import warnings
from collections.abc import Iterable, Sequence
from dataclasses import replace
from itertools import chain
from operator import attrgetter

from agentgraph.agent.compaction import is_overflow, make_room, smallest_request
from agentgraph.agent.deps import AgentDeps
from agentgraph.agent.display import Kind, Update
from agentgraph.agent.history_repair import add_way_out, follows_a_refusal, hold_back, is_filtered
from agentgraph.agent.model_call import MAX_TRIES, UsableReply, usable_reply
from agentgraph.agent.output import TEXT, Output
from agentgraph.agent.state import AgentState
from agentgraph.agent.window import TOO_LONG, estimate_request, sent_messages
from agentgraph.engine.context import Context
from agentgraph.errors import AgentGraphWarning, ModelError, RefusedError, TokenLimitError
from agentgraph.models import Message, Request, ToolSpec

_RETRIED_SHARE = 0.8  # of a history that overflowed; then half of that, a third, and so on


async def add_reply(
    state: AgentState,
    ctx: Context[AgentDeps],
    key: str,
    kind: Kind,
    *,
    preamble: Sequence[Message],
    tools: Sequence[ToolSpec],
    tool_choice: str,
    output: Output = TEXT,
    tries: int = MAX_TRIES,
) -> UsableReply:
    """Add the model's next message to the history. Replies that could not be used stay out of it.

    If the provider rejects the request, it is sent again with less, as long as that can help.
    """
    limits, messages = ctx.deps.limits, state.messages
    errors: list[ModelError] = []
    call_key = key
    while True:
        sent = [*preamble, *sent_messages(messages, state.first, state.window, limits)]
        request = Request(sent, tools, tool_choice, output.format)
        try:
            reply = await usable_reply(
                ctx, call_key, ctx.deps.model, request, kind, output=output, tries=tries
            )
            break
        except ModelError as error:
            errors.append(last := error)
        except (RefusedError, TokenLimitError) as error:
            add_way_out(error, state, limits.summarize and any(map(is_overflow, errors)))
            raise
        call_key = f"{key} shorter {len(errors)}"
        if not is_overflow(last):
            if _leave_out_unanswered(state, ctx, last) or _leave_out_history(state, ctx, last):
                continue
        elif await make_room(state, ctx, call_key, _RETRIED_SHARE / len(errors)):
            continue
        raise _giving_up(state, errors, estimate_request(Request(preamble, tools)))
    if any(map(is_overflow, errors)):
        warnings.warn(
            "The conversation outgrew the model's context, so older messages were left out or long "
            "ones cut. To make room ahead of time, set Limits(context_tokens=...) below that size.",
            AgentGraphWarning,
            stacklevel=1,
        )
    reply = reply._replace(message=_with_new_ids(reply.message, chain(preamble, messages)))
    messages.append(reply.message)
    # What a server adds to each request must not pass for dense text, which would shrink the budget.
    added = getattr(ctx.deps.model, "tokens_added_for_tools", 0) if tools else 0
    estimated = estimate_request(request) + added if limits.context_tokens else 0
    state.window = replace(state.window, used=reply.input_tokens, estimated=estimated)
    for call in reply.message.tool_calls if ctx.is_heard else ():
        ctx.emit(Update("call", f"{call.name}({call.arguments})"))
    return reply


def _with_new_ids(message: Message, history: Iterable[Message]) -> Message:
    """`message` with call ids that the conversation has not seen, since some servers reuse them."""
    if not message.tool_calls:
        return message
    used = {"", *map(attrgetter("tool_call_id"), history)}
    calls = []
    for call in message.tool_calls:
        number, id = len(used), call.id
        while id in used:
            id, number = f"call_{number}", number + 1
        used.add(id)
        calls.append(call if id == call.id else replace(call, id=id))
    return (
        message if tuple(calls) == message.tool_calls else replace(message, tool_calls=tuple(calls))
    )


def _leave_out_unanswered(state: AgentState, ctx: Context[AgentDeps], error: ModelError) -> bool:
    """Hold back what a turn that failed or was cancelled left unsent. False if that changes nothing."""
    if state.iterations or not hold_back(state.messages, state.first, vars(error)):
        return False
    ctx.emit(Update("context", "held back earlier messages that were never answered"))
    return True


def _leave_out_history(state: AgentState, ctx: Context[AgentDeps], error: ModelError) -> bool:
    """Begin the window at the query, if a filter has now refused two turns in a row.

    Then it may object to something older. If it is the query after all, the step fails and changes nothing.
    """
    if state.iterations or not (follows_a_refusal(state) and is_filtered(vars(error))):
        return False
    state.window = replace(state.window, start=state.first, summary="", skills=())
    ctx.emit(Update("context", "left out all earlier messages, which a content filter refuses"))
    return True


def _giving_up(state: AgentState, errors: list[ModelError], fixed: int) -> ModelError:
    """The error to end with. All tries are its causes, so `recover` begins with the whole request."""
    error = last = errors[-1]
    if is_overflow(last):
        error = ModelError(
            f"{smallest_request(state, fixed)} do not fit in the model's context. Send less, or use a model "
            f"with a longer context. The model's error: {last}",
            status=last.status,
            code=TOO_LONG,
        )
    if causes := [cause for cause in errors if cause is not error]:
        error.__cause__ = (
            ExceptionGroup("Earlier tries failed.", causes) if causes[1:] else causes[0]
        )
    return error
