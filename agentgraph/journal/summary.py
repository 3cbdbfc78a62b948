"""What a run was asked, what came of it and what went wrong, told from its JSON alone."""

import json
from collections.abc import Iterator
from typing import Any

from agentgraph.graph.shape import Shape
from agentgraph.journal.fold import Record
from agentgraph.journal.steps import Scope
from agentgraph.support.text import shorten

_AGENTS_FIELDS = frozenset({"messages", "first", "max_iterations", "answer"})
_LONGEST_LINE = 300


def is_agent(shape: Shape) -> bool:
    """Whether a graph's state is an agent's."""
    schema = shape.fields
    state = schema.get("$defs", {}).get(schema.get("$ref", "").rpartition("/")[2], schema)
    return _AGENTS_FIELDS.issubset(state.get("properties", ()))


def query_in(state: Any) -> str | None:
    """What the user asked, if this is the JSON of an agent's state."""
    match state:
        case {"messages": list(messages), "first": int(first), "max_iterations": _}:
            return "".join(leaves([message.get("text") for message in messages[first : first + 1]]))
    return None


def subject_of(state: dict[str, Any]) -> str:
    """An input in one line: an agent's query, or the fields that are not empty."""
    if (query := query_in(state)) is not None:
        return as_line(query)
    parts: list[str] = []
    for name, value in state.items():
        if value and len(parts) < 8:
            text = json.dumps(value) if type(value) is bool else " ".join(leaves(value, 100))
            parts += [f"{name}: {text}"] if text else []
    return as_line(", ".join(parts))


def has_no_answer(scope: Scope) -> bool:
    """Whether this is an agent that came to its end at `max_iterations`, with no answer."""
    state = scope.state
    return (
        scope.current is None
        and is_agent(scope.shape)
        and state.get("answer") is None
        and state.get("iterations", 0) >= state["max_iterations"]
    )


def problem_of(record: Record) -> str | None:
    """A run's error, or what is amiss with one that is done."""
    if record.error:
        return str(record.error)
    if record.status != "done":
        return None
    if has_no_answer(record.top):
        return f"It reached max_iterations={record.top.state['max_iterations']} with no answer."
    names = dict.fromkeys(effect.name for effect in record.unsettled.values() if effect.in_doubt)
    if names:
        return f"{', '.join(names)} may or may not have taken place."
    for (name, _), reason in record.mailbox.rejected.items():
        return f"It passed over the event {name!r}: {reason}."
    return None


def as_line(text: str) -> str:
    """The start of `text` on one line, as every store can keep it."""
    return shorten(" ".join(text[: 2 * _LONGEST_LINE].replace("\0", "").split()), _LONGEST_LINE)


def leaves(value: Any, room: int = 2**62) -> Iterator[str]:
    """The texts and numbers in JSON, until they fill `room` characters. Embedded files are left out."""
    pending = [iter([value])]
    while pending and room > 0:
        item = next(pending[-1], pending)
        if item is pending:
            pending.pop()
        elif type(item) is list or type(item) is dict:
            pending.append(iter(item.values() if type(item) is dict else item))
        elif type(item) in (str, int, float) and not _is_file(text := str(item)):
            yield text[:room]
            room -= len(text) + 1


def _is_file(text: str) -> bool:
    return text.startswith("data:") and ";base64," in text[:100]
