"""What a store keeps beside a journal, worked out from that journal."""

import unicodedata
from collections.abc import Sequence
from typing import Any

from agentgraph.errors import StoreError
from agentgraph.journal.events import RunStarted, RunStopped, StepFinished
from agentgraph.journal.fold import Record
from agentgraph.journal.reading import decode_lines
from agentgraph.journal.summary import as_line, is_agent, leaves, problem_of, query_in, subject_of
from agentgraph.stores.base import Labels, Position
from agentgraph.support.text import encodable

_LONGEST_WORDS = 20_000


def position_of(record: Record) -> Position:
    """Where the run stands."""
    top, wakes_at, waits_for, problem, outcome = record.top, None, None, None, ""
    if record.waiting:
        names = (q.event or ("clock" if q.waits_for == "clock" else "answer") for q in record.waits)
        wakes_at, waits_for = record.wakes_at, ", ".join(dict.fromkeys(names))
    elif record.status != "running":
        problem = problem_of(record)
        problem, outcome = problem and as_line(problem), _words([problem, _output(record)])
    node = top.current.node if top.current else None
    steps, tokens, mail = len(top.steps), record.usage.total_tokens, record.mailbox.count
    # Made for every step, and a named tuple's own constructor is written in Python.
    return tuple.__new__(
        Position, (record.status, node, steps, tokens, wakes_at, waits_for, mail, problem, outcome)
    )


def _output(record: Record) -> Any:
    """An agent's answer, or the fields that a graph's steps have changed."""
    top = record.top
    if is_agent(top.shape):
        return top.state.get("answer")
    paths = (change["path"] for step in reversed(top.steps) for change in step.patch)
    changed = dict.fromkeys(name for path in paths for name in path[:1] or top.state)
    return [top.state.get(str(name)) for name in changed]


def labels_of(record: Record) -> Labels:
    """What the run can be found by."""
    start, top = record.start, record.top
    state = top.state if len(record.events) == 1 else record.after(1).top.state
    given: Any = query_in(state)
    if given is None:  # what is new comes first, since the rest may be long
        given = [_values(start.patch), state] if start.parent else state
    return _labels(start, given, subject_of(state))


def _labels(start: RunStarted, given: Any, subject: str) -> Labels:
    thread, turn = (start.turn.thread, start.turn.number) if start.turn else (None, None)
    tags = [f"{name}={value}" for name, value in start.tags.items()]
    words = _words([start.key, thread, tags]) + _words(given)
    forked_from = start.parent.id if start.parent and start.parent.relation == "fork" else None
    return Labels(start.key, start.tags, thread, turn, words, subject, forked_from)


def labels_in(lines: Sequence[bytes]) -> tuple[str, str, str, str | None, str | None]:
    """The words, outcome, subject, fork's parent and problem of a run that was stored without them.

    They come from its own patches, since reading all that each run builds on would cost the square
    of a conversation's length. A damaged run has none.
    """
    try:
        start, events = decode_lines(lines, "A run")
    except StoreError:
        return "", "", "", None, None
    fields = {str(c["path"][0]): c.get("value") for c in start.patch if c["path"]}
    state = fields or next(iter(_values(start.patch)), {})
    patches = [e.patch for e in reversed(events) if isinstance(e, StepFinished) and not e.scope]
    changes = [change for patch in patches for change in patch]
    given, subject = state, subject_of(state)
    if is_agent(start.shape):
        changes = [change for change in changes if change["path"] == ["answer"]]
        match state:
            case {"messages": [*_, {"text": str(given)}]}:
                subject = as_line(given)
    error = events[-1].error if isinstance(events[-1], RunStopped) else None
    labels, problem = _labels(start, given, subject), str(error) if error else None
    outcome = _words([problem, _values(changes)])
    return labels.words, outcome, subject, labels.forked_from, problem and as_line(problem)


def searchable(text: str) -> str:
    """`text` as a search compares it."""
    return unicodedata.normalize("NFC", encodable(text).casefold()).replace("\0", "")


def _words(value: Any) -> str:
    return searchable("".join(f"{word}\n" for word in leaves(value, _LONGEST_WORDS)))


def _values(patch: Sequence[Any]) -> list[Any]:
    return [change.get("value") for change in patch]
