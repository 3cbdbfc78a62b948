"""Changes to a history on its way to a server. The conversation itself is left as it is."""

from collections.abc import Callable, Sequence
from dataclasses import replace

from agentgraph.models.hosted.wire import Json, to_text
from agentgraph.models.messages import Message

_OPENING = Message(role="user", text="(The conversation begins.)")
GO_ON = "Go on."
NO_TEXT = "(empty)"
# Google's documented stand-in for the signature of a call that Gemini did not make.
UNSIGNED = "skip_thought_signature_validator"


def rounds(messages: Sequence[Message]) -> list[tuple[list[Message], list[Message]]]:
    """Messages up to one that calls tools, each time with the results, wherever those stand."""
    found: list[tuple[list[Message], list[Message]]] = [([], [])]
    results_by_call: dict[str, list[Message]] = {}
    turn, results = found[0]
    for message in messages:
        if message.role == "tool":
            results_by_call.get(message.tool_call_id, turn).append(message)
        elif message.tool_calls:
            turn.append(message)
            for call in message.tool_calls:
                results_by_call[call.id] = results
            turn, results = [], []
            found.append((turn, results))
        elif message.role != "assistant" or message.text.strip():
            turn.append(message)
    return found


def with_hint(messages: Sequence[Message], hint: str) -> Sequence[Message]:
    """`messages` with `hint` last, which keeps the server's cache of the earlier ones valid."""
    if not hint:
        return messages
    if messages and messages[-1].role == "user":
        return [*messages[:-1], replace(messages[-1], text=f"{messages[-1].text}\n\n{hint}")]
    return [*messages, Message(role="user", text=hint)]


def with_earlier_hints(messages: Sequence[Message], producer: str) -> list[Message]:
    """`messages` with the hints that replies of `producer` are bound to, each where it was."""
    restored: list[Message] = []
    for message in messages:
        if (echo := message.echo) and echo.hint and echo.provider == producer:
            restored[-1:] = with_hint(restored[-1:], echo.hint)
        restored.append(message)
    return restored


def with_instruction(messages: Sequence[Message], words: str) -> list[Message]:
    """`messages` with `words` in the system prompt, which is the same place at every turn."""
    if messages and messages[0].role == "system":
        return [replace(messages[0], text=f"{messages[0].text}\n\n{words}"), *messages[1:]]
    return [Message(role="system", text=words), *messages]


def files_of_results(results: Sequence[Message], shown_id: Callable[[str], str]) -> list[Message]:
    """A user's message with the images and PDFs of each result that has some."""
    return [
        Message(
            role="user",
            text=f"From the result of call {shown_id(result.tool_call_id)}:",
            images=result.images,
            documents=tuple(document for document in result.documents if document.url),
        )
        for result in results
        if result.images or any(document.url for document in result.documents)
    ]


def format_in_words(wanted: str | Json) -> str:
    """An instruction in the place of a response format."""
    shape = f" of this schema: {to_text(wanted)}" if isinstance(wanted, dict) else "."
    return f"Give your final answer as only a JSON object{shape}"


def apart_from_system(messages: Sequence[Message]) -> tuple[str, list[Message], str]:
    """For an API with one system prompt: that, the rest from a user's turn on, and a last hint.

    A system message that comes later, or has files, stays in its place and is sent as the user's.
    """
    is_prompt = (m.role == "system" and not (m.images or m.documents) for m in messages)
    start = next((place for place, is_so in enumerate(is_prompt) if not is_so), len(messages))
    system = "\n\n".join(message.text for message in messages[:start] if message.text.strip())
    rest = list(messages[start:])
    if not rest or rest[0].role == "assistant":
        rest.insert(0, _OPENING)
    return system, rest, GO_ON if rest[-1].role == "assistant" else ""
