"""Which part of a long conversation goes to the model. The history and the journal keep it all."""

import json
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

from agentgraph.agent.limits import CHARACTERS_PER_TOKEN, Limits
from agentgraph.models import Message, Request
from agentgraph.models.messages import with_texts_inline

LEFT_OUT = "[Earlier messages are left out.]"
_TOKENS_PER_MESSAGE = 4
_TOKENS_PER_IMAGE = 1000
_TOKENS_PER_PAGE = 2000


@dataclass(frozen=True)
class Window:
    """The messages before `start` are not sent, and `summary` stands for them.

    `used` is the input tokens that the provider counted for the last request, and `estimated` is
    what `estimate` made of it, where there is a budget. A thread's turn has `dropped` such messages.
    `skills` has each skill that was loaded in those, with its text, or None if there is no room.
    """

    start: int = 0
    summary: str = ""
    used: int = 0
    estimated: int = 0
    dropped: bool = False
    skills: tuple[tuple[str, str | None], ...] = ()

    @property
    def scale(self) -> float:
        """How much denser than estimated this conversation's text is."""
        return max(1.0, self.used / self.estimated) if self.estimated else 1.0


def sent_messages(
    messages: Sequence[Message], first: int, window: Window, limits: Limits
) -> list[Message]:
    """The history as the model gets it. The run's query, at `first`, is never left out."""
    lead = [messages[first]] if first < window.start else []
    if window.start or window.dropped:
        summary = window.summary and f" A summary of them:\n{window.summary}"
        lead.insert(0, Message(role="user", text=LEFT_OUT + summary + kept(window.skills)))
    longest = limits.longest_result
    return lead + [
        m if len(m.text) <= longest and not m.documents else cut(m, longest)
        for m in messages[window.start :]
    ]


def kept(skills: Iterable[tuple[str, str | None]]) -> str:
    """What the model is told of the skills that it loaded before the window."""
    return "".join(
        f"\n\n[You loaded the skill {name}, which no longer fits. Load it again if you need it.]"
        if text is None
        else f"\n\n[You loaded the skill {name}, which still holds:]\n{text}"
        for name, text in skills
    )


def cut(message: Message, longest: int) -> Message:
    """`message`, if it is a tool's result, with no more than `longest` characters and a marker."""
    if message.role == "tool" and message.documents:
        message = with_texts_inline(message)  # or a long text file would escape the limit
    if message.role != "tool" or len(message.text) <= longest:
        return message
    marker = f"\n[Cut: these are the first {longest} of {len(message.text)} characters.]"
    return replace(message, text=message.text[:longest] + marker)


def estimate(message: Message) -> int:
    """A message's tokens, from its length in bytes, since no one tokenizer fits every model."""
    texts = [
        message.text,
        message.reasoning,
        *(document.text for document in message.documents),
        *(call.name + call.arguments for call in message.tool_calls),
    ]
    size = sum(len(text.encode()) for text in texts)
    pages = sum(document.pages for document in message.documents)
    attached = _TOKENS_PER_IMAGE * len(message.images) + _TOKENS_PER_PAGE * pages
    return size // CHARACTERS_PER_TOKEN + _TOKENS_PER_MESSAGE + attached


def estimate_request(request: Request) -> int:
    """The tokens of a request's messages and tools."""
    tools = json.dumps([[tool.name, tool.description, tool.parameters] for tool in request.tools])
    return sum(map(estimate, request.messages)) + len(tools) // CHARACTERS_PER_TOKEN
