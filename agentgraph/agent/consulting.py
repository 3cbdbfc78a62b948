"""Asking the model from a node, and holding it to the tool choice and the format."""

import json
import warnings
from collections.abc import Sequence
from dataclasses import replace

from agentgraph.agent.display import Kind, Update
from agentgraph.agent.output import TEXT, Output
from agentgraph.agent.state import AgentDeps, AgentState
from agentgraph.errors import AgentGraphWarning, ModelError
from agentgraph.models import Message, Reply, Request, ToolSpec
from agentgraph.runtime.context import Context
from agentgraph.text import shorten

MAX_TRIES = 3
_CUT_SHORT = {
    "length": "The model's reply was truncated at its token limit",
    "content_filter": "The provider's content filter cut the model's reply",
    "refusal": "The model gave a refusal",
}


class _ModelCall:
    """The effect. It keeps `on_text` out of the arguments, which identify the call."""

    __name__ = "model"

    def __init__(self, ctx: Context[AgentDeps], kind: Kind) -> None:
        self._ctx = ctx
        self._kind = kind
        self.has_streamed = False

    async def __call__(self, request: Request) -> Reply:
        deps = self._ctx.deps
        return await deps.model.generate(request, on_text=self._pass_on if deps.streaming else None)

    def _pass_on(self, text: str) -> None:
        self.has_streamed = True
        self._ctx.emit(Update(self._kind, text, more=True))


async def consult(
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
) -> tuple[Message, int]:
    """Add to the history a reply that obeys `tool_choice` and `output`; give it and the calls made.

    A reply that does not obey goes back to the model with what is wrong, and stays out of the history.
    """
    corrections: list[Message] = []
    problem = ""
    for number in range(1, tries + 1):
        messages = [*preamble, *state.messages, *corrections]
        request = Request(messages, tools, tool_choice if tools else "auto", output.format)
        call = _ModelCall(ctx, kind)
        reply = await ctx.effect(
            key if number == 1 else f"{key}:{number}", call, request, idempotent=True
        )
        ctx.emit(Update(kind, "" if call.has_streamed else reply.message.text))
        message = _within_choice(reply.message, tool_choice)
        needs_more = output is not TEXT or tool_choice not in ("auto", "none")
        if reply.finish in _CUT_SHORT and not message.tool_calls:
            _report_cut(reply, is_fatal=needs_more)
        problem = _problem(message, reply, tool_choice, output, kind)
        if not problem:
            message = _with_new_ids(message, messages)
            state.messages.append(message)
            return message, number
        said = [Message(role="assistant", text=message.text)] if message.text else []
        corrections += [*said, Message(role="user", text=f"That reply cannot be used: {problem}")]
    raise ModelError(
        f"The model gave no usable reply in {tries} tries. It was last told: {shorten(problem, 500)}"
    )


def _within_choice(message: Message, tool_choice: str) -> Message:
    """`message` without the calls that the choice forbids, since some servers ignore it."""
    if tool_choice in ("auto", "required"):
        return message
    allowed = tuple(
        c for c in message.tool_calls if tool_choice != "none" and c.name == tool_choice
    )
    # What the provider wants echoed belongs to the reply as it was.
    return (
        message
        if allowed == message.tool_calls
        else replace(message, tool_calls=allowed, echo=None)
    )


def _report_cut(reply: Reply, is_fatal: bool) -> None:
    what = _CUT_SHORT[reply.finish]
    what += (
        ". Raise max_tokens."
        if reply.finish == "length"
        else f": {shorten(reply.message.text, 200)!r}"
    )
    if is_fatal:
        raise ModelError(what, code=reply.finish)
    warnings.warn(what, AgentGraphWarning, stacklevel=2)


def _problem(message: Message, reply: Reply, tool_choice: str, output: Output, kind: Kind) -> str:
    if message.tool_calls:
        return ""
    if tool_choice not in ("auto", "none"):
        return (
            f"you must call {'a tool' if tool_choice == 'required' else f'the tool {tool_choice}'}."
        )
    if reply.message.tool_calls and not message.text and kind != "thought":
        return "you cannot call tools now. Reply in text."
    try:
        output.parse(message.text)
    except ValueError as error:
        schema = "" if isinstance(output.format, str) else f" that fits {json.dumps(output.format)}"
        return f"{error}. Reply with only JSON{schema}."
    return ""


def _with_new_ids(message: Message, history: Sequence[Message]) -> Message:
    """`message` with call ids that the conversation has not seen, since some servers reuse them."""
    if not message.tool_calls:
        return message
    used = {"", *(earlier.tool_call_id for earlier in history)}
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


def system_message(*parts: str) -> list[Message]:
    """One system message of the parts that are not empty, or none."""
    text = "\n\n".join(filter(None, parts))
    return [Message(role="system", text=text)] if text else []


def announce_calls(message: Message, ctx: Context[AgentDeps]) -> None:
    """Emit each call of a reply."""
    for call in message.tool_calls:
        ctx.emit(Update("call", f"{call.name}({call.arguments})"))
