"""The part of a conversation that goes to the model, and an estimate of its tokens."""

import json
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

from agentgraph.agent.limits import CHARACTERS_PER_TOKEN, Limits
from agentgraph.models import Message, Request
from agentgraph.models.messages import with_texts_inline

TOO_LONG = "context_length_exceeded"
LEFT_OUT = "[Earlier messages are left out.]"
_FILES_LEFT_OUT = "[The files of this message are left out, since they could not be sent.]"
_REFUSED = "[This message is left out, since it was refused.]"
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
    longest = limits.longest_result
    lead = [cut(messages[first], longest)] if first < window.start else []
    if window.start or window.dropped:
        summary = window.summary and f" A summary of them:\n{window.summary}"
        lead.insert(0, Message(role="user", text=LEFT_OUT + summary + skills_note(window.skills)))
    return lead + [
        m
        if len(m.text) <= longest and not m.documents and m.sent_characters is None
        else cut(m, longest)
        for m in messages[window.start :]
    ]


def skills_note(skills: Iterable[tuple[str, str | None]]) -> str:
    """What the model is told of the skills that it loaded before the window."""
    return "".join(
        f"\n\n[You loaded the skill {name}, which no longer fits. Load it again if you need it.]"
        if text is None
        else f"\n\n[You loaded the skill {name}, which still holds:]\n{text}"
        for name, text in skills
    )


def cut(message: Message, longest: int) -> Message:
    """`message` as the model gets it, with a marker for whatever is missing.

    It keeps to its `sent_characters`, and a tool's result also to `longest` characters.
    """
    if message.role == "tool" and message.documents:
        message = with_texts_inline(message)  # or a long text file would escape the limit
    text, most = message.text, message.sent_characters
    length = len(text) if most is None else most
    length = min(length, longest) if message.role == "tool" else length
    if len(text) > length:
        text = f"{text[:length]}\n[Cut: these are the first {length} of {len(text)} characters.]"
    if most is None:
        return message if text is message.text else replace(message, text=text)
    if message.images or message.documents:
        text = f"{text}\n{_FILES_LEFT_OUT}".lstrip()
    text = text if most else _REFUSED
    return replace(message, text=text, images=(), documents=(), sent_characters=None)


def with_send_limit(message: Message, characters: int) -> Message:
    """`message`, of which no more than `characters` and no files are to be sent from now on."""
    before = message.sent_characters
    if before is None and len(message.text) <= characters:
        is_within = not (message.images or message.documents)
    else:
        is_within = before is not None and before <= characters
    return message if is_within else replace(message, sent_characters=characters)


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
