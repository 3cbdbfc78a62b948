"""What a store keeps beside a journal, worked out from that journal."""

from collections.abc import Iterator
from typing import Any

from agentgraph.errors import StoreError
from agentgraph.journal.events import RunStarted, decode
from agentgraph.journal.fold import Record
from agentgraph.stores.base import Labels, Position

_LONGEST_WORDS = 2000


def position_of(record: Record) -> Position:
    """Where the run stands."""
    top, wakes_at, waits_for = record.top, None, None
    if record.waiting:
        names = (q.event or ("clock" if q.waits_for == "clock" else "answer") for q in record.waits)
        wakes_at, waits_for = record.wakes_at, ", ".join(dict.fromkeys(names))
    node = top.current.node if top.current else None
    steps, tokens = len(top.steps), record.usage.total_tokens
    # Made for every step, and a named tuple's own constructor is written in Python.
    return tuple.__new__(
        Position, (record.status, node, steps, tokens, wakes_at, waits_for, record.mailbox.count)
    )


def labels_of(start: RunStarted) -> Labels:
    """What the run can be found by."""
    words, room = [], _LONGEST_WORDS
    changes = [change.get("value") for change in start.patch]
    for word in _leaves([start.key, list(start.tags.values()), changes]):
        words.append(word[:room])
        if (room := room - len(word) - 1) <= 0:
            break
    thread, turn = (start.turn.thread, start.turn.number) if start.turn else (None, None)
    return Labels(start.key, start.tags, thread, turn, searchable("\n".join(words)))


def searchable(text: str) -> str:
    """`text` as a search compares it."""
    return text.casefold().replace("\0", "")


def words_in(first_line: bytes) -> str:
    """The words of a run that was stored without them. A damaged one has none."""
    try:
        start = decode(first_line)
    except (ValueError, StoreError):
        return ""
    return labels_of(start).words if isinstance(start, RunStarted) else ""


def _leaves(value: Any) -> Iterator[str]:
    if type(value) is str or type(value) is int:
        yield str(value)
    elif type(value) is list or type(value) is dict:
        for item in value.values() if type(value) is dict else value:
            yield from _leaves(item)
