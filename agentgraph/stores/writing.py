"""Storing a run that one owns: its lines, and the summary and labels that lists are made from."""

from collections.abc import Sequence
from contextlib import suppress
from threading import RLock
from typing import Any

from agentgraph.errors import AgentGraphError, StoreError
from agentgraph.journal.events import EffectFinished, RunStarted, RunStopped, StepFinished
from agentgraph.journal.fold import Record
from agentgraph.journal.storage import decode_lines
from agentgraph.journal.summary import as_line, input_text, leaves, problem_of, subject_of
from agentgraph.state.patch import Patch
from agentgraph.stores.base import Backend, Labels, Position, searchable


class Writer:
    """Stores a claimed run. `stored` counts the events in the store, and `lines` has the rest."""

    def __init__(self, backend: Backend, record: Record, token: int) -> None:
        self.scheduled: bool | None = None  # see `Position`
        self.backend = backend
        self.record = record
        self.token = token
        self.lines: list[bytes] = []
        self.stored = len(record.events)
        self.sync_wanted = self._synced = 0
        self.cancel_requested = False
        self.has_let_go = False
        self._lock = RLock()

    def store(self) -> None:
        """Store `lines`, and where the run stands. The first `sync_wanted` survive a power cut."""
        with self._lock:
            position, lines = position_of(self.record, self.scheduled), self.lines[:]
            sync, seq, count = self.sync_wanted > self._synced, self.stored, len(lines)
            if not (count or sync):
                return
            self.cancel_requested = self.backend.append(
                self.record.id, self.token, seq, lines, position, sync
            )
            # In one statement, so that Ctrl-C cannot come between the two.
            self.stored, self.lines[:count] = seq + count, ()
            self.has_let_go = position.status != "running"
            if sync:
                self._synced = self.stored

    def release(self) -> None:
        """Give up the run, however it ended."""
        if not self.has_let_go:
            with suppress(AgentGraphError):
                self.backend.release(self.record.id, self.token)


def create(backend: Backend, record: Record, first_line: bytes, scheduled: bool = False) -> int:
    """Add a run to a store, and give its owner's token."""
    start = record.start
    parent = start.parent.id if start.parent and start.parent.events else None
    position, labels = position_of(record, scheduled), labels_of(record)
    after_turn = bool(start.turn and start.turn.number > 1)
    return backend.create(
        record.id, start.shape.name, parent, [first_line], position, labels, after_turn
    )


_LONGEST_WORDS = 20_000
_PROGRESS = (StepFinished, EffectFinished)


def position_of(record: Record, scheduled: bool | None = None) -> Position:
    """Work out the status and counts that a store keeps in the run's row."""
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
    if top.shape.summary:
        return top.state.get(top.shape.summary.output)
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


def _words(value: Any) -> str:
    return searchable("".join(f"{word}\n" for word in leaves(value, _LONGEST_WORDS)))
