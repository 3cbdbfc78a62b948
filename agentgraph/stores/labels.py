"""What a store keeps beside a journal, worked out from that journal."""

import unicodedata
from collections.abc import Sequence
from typing import Any

from agentgraph.errors import StoreError
from agentgraph.journal.events import EffectFinished, RunStarted, RunStopped, StepFinished
from agentgraph.journal.fold import Record
from agentgraph.journal.reading import decode_lines
from agentgraph.journal.summary import as_line, is_agent, leaves, problem_of, query_in, subject_of
from agentgraph.state.patch import Patch
from agentgraph.stores.base import Labels, Position
from agentgraph.support.text import encodable

_LONGEST_WORDS = 20_000
_PROGRESS = (StepFinished, EffectFinished)


def position_of(record: Record, scheduled: bool | None = None) -> Position:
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
    has_moved = type(record.events[-1]) in _PROGRESS
    status = record.status
    # Made for every step, and a named tuple's own constructor is written in Python.
    return tuple.__new__(
        Position,
        (
            status,
            node,
            steps,
            tokens,
            wakes_at,
            waits_for,
            mail,
            problem,
            outcome,
            has_moved,
            scheduled,
        ),
    )


def _output(record: Record) -> Any:
    top = record.top
    if is_agent(top.shape):
        return top.state.get("answer")
    return _left_by([step.patch for step in top.steps])


def _left_by(patches: Sequence[Patch]) -> list[Any]:
    """The values that these patches wrote and no later one replaced, newest first."""
    values, replaced = [], set[tuple[str | int, ...]]()
    for patch in reversed(patches):
        for change in reversed(patch):
            path = tuple(change["path"])
            if path not in replaced and not any(path[:n] in replaced for n in range(len(path))):
                values.append(change.get("value"))
                if change["op"] in ("set", "remove"):
                    replaced.add(path)
    return values


def labels_of(record: Record) -> Labels:
    """What the run can be found by."""
    start = record.start
    state = (record if len(record.events) == 1 else record.after(1)).top.state
    if (query := query_in(state)) is not None:
        return _labels(start, query, as_line(query))
    if start.parent and start.parent.relation == "after":  # or each turn would store its history
        state = _new_fields(start.patch)
    return _labels(start, state, subject_of(state))


def _new_fields(patch: Patch) -> dict[str, Any]:
    fields: dict[str, Any] = {}
    for change in patch:
        if not change["path"]:
            return dict(change["value"])
        fields.setdefault(str(change["path"][0]), []).append(change.get("value"))
    return fields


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
    state = _new_fields(start.patch)
    patches = [e.patch for e in events if isinstance(e, StepFinished) and not e.scope]
    given: Any = state
    subject = subject_of(state)
    if is_agent(start.shape):
        patches = [
            [change for change in patch if change["path"] == ["answer"]] for patch in patches
        ]
        match state:
            case {"messages": [*_, {"text": str(given)} | [*_, {"text": str(given)}]]}:
                subject = as_line(given)
    error = events[-1].error if isinstance(events[-1], RunStopped) else None
    labels, problem = _labels(start, given, subject), str(error) if error else None
    outcome = _words([problem, _left_by(patches)])
    return labels.words, outcome, subject, labels.forked_from, problem and as_line(problem)


def searchable(text: str) -> str:
    """`text` as a search compares it."""
    return unicodedata.normalize("NFC", encodable(text).casefold()).replace("\0", "")


def _words(value: Any) -> str:
    return searchable("".join(f"{word}\n" for word in leaves(value, _LONGEST_WORDS)))
