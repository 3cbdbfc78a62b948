"""Tools and a response format, on a server that cannot take both in one request.

Some refuse the pair. Others hold every token to the format, so the model cannot call a tool and
makes its answer up. So the model first gets the tools, and the format in words. Only if it then
answers in another shape is it asked again, with the format and no tools.
"""

from collections.abc import Awaitable, Callable
from dataclasses import replace

from agentgraph.errors import ModelError
from agentgraph.journal.usage import total_cost
from agentgraph.models.base import OnText, Reply, Request
from agentgraph.models.hosted.arranging import format_in_words, with_instruction
from agentgraph.models.hosted.wire import Json, parse_object
from agentgraph.models.messages import Message

Ask = Callable[[Request, OnText | None], Awaitable[Reply]]
_AGAIN = Message(role="user", text="Now give that answer as JSON.")


async def tools_then_format(ask: Ask, request: Request, on_text: OnText | None) -> Reply:
    """The reply to `request`, from one or two that each have only tools or only a format."""
    if request.tool_choice == "none":
        return await ask(replace(request, tools=()), on_text)
    if request.tool_choice != "auto":  # the reply is a call, which has no format
        return await ask(replace(request, response_format="text"), on_text)
    wanted = request.response_format
    messages = with_instruction(
        request.messages, f"Call tools as needed. {format_in_words(wanted)}"
    )
    gate = _Gate(on_text)
    draft = await ask(Request(messages, request.tools), None if on_text is None else gate.feed)
    if gate.is_open or draft.finish != "stop" or _fits(draft.message.text, wanted):
        gate.open()
        return draft
    try:
        reply = await ask(Request([*messages, draft.message, _AGAIN], (), "none", wanted), on_text)
    except ModelError as error:
        vars(error).update(usage=draft.usage, model=draft.model, cost=draft.cost)
        raise
    return replace(reply, usage=draft.usage + reply.usage, cost=total_cost(draft.cost, reply.cost))


class _Gate:
    """Holds a text back unless it begins as JSON does, since prose is only a draft."""

    def __init__(self, on_text: OnText | None) -> None:
        self.is_open = False
        self._on_text = on_text
        self._first = ""
        self._held: list[str] = []

    def feed(self, piece: str) -> None:
        self._first = self._first or piece.lstrip()[:1]
        self._held.append(piece)
        if self._first == "{":
            self.open()

    def open(self) -> None:
        self.is_open, held, self._held = True, self._held, []
        if held and self._on_text is not None:
            self._on_text("".join(held))


def _fits(text: str, wanted: str | Json) -> bool:
    if (value := parse_object(text)) is None or not isinstance(wanted, dict):
        return value is not None
    from jsonschema import Draft202012Validator
    from referencing import Registry
    from referencing.exceptions import Unresolvable

    try:
        return Draft202012Validator(wanted, registry=Registry()).is_valid(value)  # fetches nothing
    except Unresolvable:
        return False
