"""What a run was asked, what came of it and what went wrong, told from its JSON alone."""

import json
from collections.abc import Iterator
from typing import Any

from agentgraph.graph.shape import Shape
from agentgraph.journal.fold import Record
from agentgraph.journal.steps import Scope
from agentgraph.support.text import shorten

_LONGEST_LINE = 300


def input_text(shape: Shape, state: dict[str, Any]) -> str | None:
    """The text that a run was given, if its state declares where that is."""
    if shape.summary is None:
        return None
    value: Any = state
    try:
        for name in shape.summary.input:
            value = value[state[name] if isinstance(value, list) else name]
    except LookupError:
        return ""
    return "".join(leaves(value))


def subject_of(state: dict[str, Any]) -> str:
    """The fields of a state that are not empty, in one line."""
    parts: list[str] = []
    for name, value in state.items():
        if value and len(parts) < 8:
            text = json.dumps(value) if type(value) is bool else " ".join(leaves(value, 100))
            parts += [f"{name}: {text}"] if text else []
    return as_line(", ".join(parts))


def has_no_answer(scope: Scope) -> bool:
    """Whether a run or child came to its end at the limit that its state declares, with no output."""
    state, summary = scope.state, scope.shape.summary
    return (
        scope.current is None
        and summary is not None
        and state.get(summary.output) is None
        and state.get(summary.count, 0) >= state[summary.limit]
    )


def problem_of(record: Record) -> str | None:
    """A run's error, or what is amiss with one that is done."""
    if record.error:
        return str(record.error)
    if record.status != "done":
        return None
    if (summary := record.top.shape.summary) and has_no_answer(record.top):
        return f"It reached {summary.limit}={record.top.state[summary.limit]} with no answer."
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
