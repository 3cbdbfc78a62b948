"""Which part of a long conversation goes to the model. The history and the journal keep it all."""

import json
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

from agentgraph.errors import GraphError
from agentgraph.models import Message, Request

CHARACTERS_PER_TOKEN = 4
LEFT_OUT = "[Earlier messages are left out.]"
_TOKENS_PER_MESSAGE = 4
_TOKENS_PER_IMAGE = 1000


@dataclass(frozen=True)
class Limits:
    """What an agent may send and spend. `Agent` takes these as `limits=`.

    Attributes:
        context_tokens: The budget of one request. Older turns are left out to keep within it.
        summarize: Have the model summarize the turns that are left out.
        result_characters: A longer tool result is cut, with a marker.
        run_tokens: No model call begins once a run, with its sub-agents, has used this many.
    """

    context_tokens: int | None = None
    summarize: bool = False
    result_characters: int = 100_000
    run_tokens: int | None = None

    def __post_init__(self) -> None:
        for name in ("context_tokens", "result_characters", "run_tokens"):
            value = getattr(self, name)
            if not (type(value) is int and value > 0) and (
                value is not None or name == "result_characters"
            ):
                raise GraphError(f"Limits({name}={value!r}) must be a positive integer.")
        if self.summarize and not self.context_tokens:
            raise GraphError("Limits(summarize=True) needs a budget. Add context_tokens.")

    @property
    def longest_result(self) -> int:
        """The characters of one result: no more than a quarter of any budget."""
        quarter = self.context_tokens and self.context_tokens * CHARACTERS_PER_TOKEN // 4
        return min(self.result_characters, quarter or self.result_characters)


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
        m if len(m.text) <= longest else cut(m, longest) for m in messages[window.start :]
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
    if message.role != "tool" or len(message.text) <= longest:
        return message
    marker = f"\n[Cut: these are the first {longest} of {len(message.text)} characters.]"
    return replace(message, text=message.text[:longest] + marker)


def estimate(message: Message) -> int:
    """A message's tokens, from its length in bytes, since no one tokenizer fits every model."""
    texts = [
        message.text,
        message.reasoning,
        *(call.name + call.arguments for call in message.tool_calls),
    ]
    size = sum(len(text.encode()) for text in texts)
    return (
        size // CHARACTERS_PER_TOKEN + _TOKENS_PER_MESSAGE + _TOKENS_PER_IMAGE * len(message.images)
    )


def estimate_request(request: Request) -> int:
    """The tokens of a request's messages and tools."""
    tools = json.dumps([[tool.name, tool.description, tool.parameters] for tool in request.tools])
    return sum(map(estimate, request.messages)) + len(tools) // CHARACTERS_PER_TOKEN
