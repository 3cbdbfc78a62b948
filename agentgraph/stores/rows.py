"""What a store keeps beside a run's journal for lists and searches, and how that is worked out."""

from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from decimal import Decimal
from typing import Any, cast

from pydantic_core import from_json

from agentgraph.errors import StoreError
from agentgraph.journal.events import EffectFinished, RunStarted, RunStopped, StepFinished
from agentgraph.journal.fold import Record
from agentgraph.journal.storage import decode_lines
from agentgraph.journal.summary import (
    as_line,
    doubts_of,
    input_text,
    leaves,
    other_risks_of,
    problem_of,
    subject_of,
    waits_of,
)
from agentgraph.journal.usage import total_cost
from agentgraph.state.patch import Patch
from agentgraph.stores.base import Backend, Labels, Position
from agentgraph.stores.last_turns import keep_turn
from agentgraph.stores.loading import load_record
from agentgraph.stores.search import searchable

_LONGEST_WORDS = 20_000
_PROGRESS = (StepFinished, EffectFinished)


def position_of(record: Record, scheduled: bool | None = None, stored: int = 0) -> Position:
    """Work out the status and counts for the run's row, in a store that has `stored` of its events."""
    top, wakes_at, waits_for, problem, outcome = record.top, None, None, None, ""
    if record.waiting:
        wakes_at, waits_for = record.wakes_at, waits_of(record)
    elif record.status != "running":
        problem = problem_of(record)
        problem, outcome = problem and as_line(problem), _words([problem, _output(record)])
    node = top.current.node if top.current else None
    steps, tokens, mail = len(top.steps), record.usage.total_tokens, record.mailbox.count
    events = record.events
    has_moved = type(events[-1]) in _PROGRESS or (
        len(events) > stored + 1
        and any(type(events[seq]) in _PROGRESS for seq in reversed(range(stored, len(events))))
    )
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
            record.bill.cost,
            *doubts_of(record),
            *((None, None) if status == "running" else other_risks_of(record)),
        ),
    )


def _output(record: Record) -> Any:
    top = record.top
    if top.shape.summary:
        return top.state.get(top.shape.summary.output)
    return top.state if record.skipped else _left_by([step.patch for step in top.steps])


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
    """Work out the names and the text by which a search finds the run."""
    start = record.start
    state = (record if len(record.events) == 1 else record.after(1)).top.state
    if (text := input_text(start.shape, state)) is not None:
        return _labels(start, text, as_line(text))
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
    """For upgrading format 1: work out a run's words, outcome, subject, fork's parent and problem.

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
    if summary := start.shape.summary:
        patches = [[c for c in patch if c["path"] == [summary.output]] for patch in patches]
        newest = state.get(summary.input[0])
        while isinstance(newest, list) and newest:  # the input is the last item that it added
            newest = newest[-1]
        if isinstance(newest, dict) and isinstance(text := newest.get(summary.input[-1]), str):
            given, subject = text, as_line(text)
    error = events[-1].error if isinstance(events[-1], RunStopped) else None
    labels, problem = _labels(start, given, subject), str(error) if error else None
    outcome = _words([problem, _left_by(patches)])
    return labels.words, outcome, subject, labels.forked_from, problem and as_line(problem)


def cost_in(lines: Iterable[bytes]) -> Decimal | None:
    """For upgrading: add up what a run's lines say that it cost. A damaged one's is not known."""
    try:
        charges = [
            event.get("charge") or {} for event in map(from_json, lines) if event.get("usage")
        ]
        return total_cost(*(Decimal(charge["cost"]) for charge in charges))
    except (ValueError, ArithmeticError, LookupError, TypeError, AttributeError):
        return None


class _OldStore:
    """As much of a `Backend` as `load_record` needs, over a store that is being upgraded."""

    name = "the store"
    durable = False

    def __init__(self, lines_of: Callable[[str], list[bytes]]) -> None:
        self._lines_of = lines_of

    def read(self, run_id: str, start: int, stop: int | None) -> list[bytes]:
        return self._lines_of(run_id)[start:stop]

    def read_chain(self, run_id: str) -> dict[str, list[bytes]]:
        return {}


def standings_in(
    ids: Sequence[str],
    lines_of: Callable[[str], list[bytes]],
    heirs_of: Callable[[str], list[str]],
) -> list[tuple[str | None, ...]]:
    """For upgrading: the four columns of risks, `waits_for` and id of each run that is not damaged.

    Those are the runs with these `ids`, and the ones to which they may have passed a doubt on.
    """
    store, todo = cast("Backend", _OldStore(lines_of)), list(reversed(ids))
    rows: dict[str, tuple[str | None, ...]] = {}
    while todo:
        if (id := todo.pop()) in rows:
            continue
        with suppress(StoreError):
            record = load_record(store, id)
            (in_doubt, in_flight), (failed, earlier) = doubts_of(record), other_risks_of(record)
            rows[id] = in_doubt, in_flight, failed, earlier, waits_of(record) or None, id
            if record.start.turn and record.status == "done":
                keep_turn(store, record)  # or each turn would read all those before it
            if in_doubt or earlier:
                todo += heirs_of(id)
    return list(rows.values())


def _words(value: Any) -> str:
    return searchable("".join(f"{word}\n" for word in leaves(value, _LONGEST_WORDS)))
