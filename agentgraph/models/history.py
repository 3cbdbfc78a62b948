"""The rules that every provider holds a conversation to."""

from collections.abc import Iterable

from agentgraph.models.messages import Message


def history_problem(messages: Iterable[Message]) -> str | None:
    """Why a provider would refuse these messages, if it would."""
    unanswered: set[str] = set()
    for index, message in enumerate(messages):
        if message.role == "tool":
            if message.tool_call_id not in unanswered:
                return f"message {index} is a result for {message.tool_call_id!r}, which is no open call"
            unanswered.remove(message.tool_call_id)
            continue
        if unanswered:
            return f"the call {min(unanswered)!r} has no result before message {index}"
        unanswered = {call.id for call in message.tool_calls}
        if unanswered and message.role != "assistant":
            return f"message {index} has tool calls, but is not the assistant's"
        if len(unanswered) < len(message.tool_calls) or "" in unanswered:
            return f"the calls of message {index} lack distinct ids"
    return f"the call {min(unanswered)!r} has no result" if unanswered else None
