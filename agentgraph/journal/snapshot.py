"""A snapshot: all that a run carries from one visit of its own graph to the next.

It is made from stored events alone, so it holds no secret that they lack, and can always be made
again. A record that is restored from it takes later events just as the whole record would.

As bytes it is a checksum, a line with `Carried`, and the lines of the few events that are still
needed: the first, the last, the unread ones, and those that the visit under way points at.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cache
from zlib import crc32

from pydantic import ConfigDict, TypeAdapter

from agentgraph.graph.shape import Shape
from agentgraph.journal.events import (
    ChildStarted,
    EventReceived,
    RunStarted,
    StepFinished,
    Stored,
    decode,
    encode,
)
from agentgraph.journal.fold import Inheritance, Record
from agentgraph.journal.steps import Effect, Scope, Sparse, Step
from agentgraph.journal.usage import Bill, Usage
from agentgraph.state.details import Details
from agentgraph.state.patch import whole

# Raise it whenever `Carried` or its meaning changes. Older snapshots are then made anew.
_VERSION = 3
_Places = list[tuple[tuple[str, ...], int]]


@dataclass(slots=True, kw_only=True)
class Carried:
    """The fields of the record, its top scope, suspects and mailbox. Effects go by their `seq`."""

    __pydantic_config__ = ConfigDict(extra="forbid", ser_json_inf_nan="constants")

    inheritance: Inheritance
    details: Details
    shape: Shape | None  # if it has changed since the start
    shape_from: str | None  # that of the first event, which a snapshot stores with its shape
    renamed: dict[str, str]
    steps: int
    counted_from: int
    edges: list[tuple[str, str | None]]
    scopes: int
    shapes: dict[int, Shape]  # of the earlier children that the visit under way points at
    max_steps: int
    went_on_at: float
    usage: Usage
    bill: Bill
    effects: list[Effect]
    left: _Places
    open_keys: _Places
    suspects: list[int]
    weighed: set[str]
    mail: int
    rejected: list[tuple[tuple[str, str], str]]


@cache
def _adapter() -> TypeAdapter[Carried]:
    return TypeAdapter(Carried)


def _checksum(body: bytes, step_line: bytes) -> bytes:
    """It covers the line of the step too, so a snapshot fits no other run or place."""
    return b"%08x" % crc32(body, crc32(step_line, _VERSION))


def snapshot_of(record: Record, lines: Sequence[bytes]) -> bytes:
    """Make the snapshot of a record whose last event finished a step of the run's own graph.

    `lines` are that event's, and all that the journal has after it.
    """
    top, mailbox, suspects = record.top, record.mailbox, record.suspects
    cited, shapes = _cited_by(lines[1:], record)
    effects = dict.fromkeys([*suspects.left.values(), *suspects.open_keys.values()])
    effects |= dict.fromkeys(effect for effect in suspects.all() if effect.is_suspect)
    carried = Carried(
        inheritance=record.inheritance(),
        details=top.details,
        shape=None if top.shape is record.start.shape else top.shape,
        shape_from=record.start.shape_from,
        renamed=top.renamed,
        steps=len(top.steps),
        counted_from=top.counted_from,
        edges=list(dict.fromkeys(top.edges_taken())),
        scopes=len(record.scopes),
        shapes=shapes,
        max_steps=record.max_steps,
        went_on_at=record.went_on_at,
        usage=record.usage,
        bill=record.bill,
        effects=[replace(e, patch=whole(e.arguments), base=None) for e in effects],
        left=[(place, effect.seq) for place, effect in suspects.left.items()],
        open_keys=[(place, effect.seq) for place, effect in suspects.open_keys.items()],
        suspects=[e.seq for e in dict.fromkeys(suspects.all()) if e in effects],
        weighed=suspects.weighed,
        mail=mailbox.count,
        rejected=list(mailbox.rejected.items()),
    )
    start, step = replace(record.start, patch=[], details=None, shape_from=None), record.events[-1]
    assert isinstance(step, StepFinished)
    events = [start, replace(step, patch=[], details=None), *mailbox.unread(), *cited]
    body = b"\n".join([_adapter().dump_json(carried), *map(encode, events)])
    return _checksum(body, lines[0]) + body


def _cited_by(lines: Sequence[bytes], record: Record) -> tuple[list[Stored], dict[int, Shape]]:
    """The record's events whose texts these next lines point at, and likewise its scopes' shapes."""
    count, later = len(record.events), list[Stored]()
    cited: dict[int, Stored] = {}

    def earlier(seq: int) -> Stored:
        return later[seq - count] if seq >= count else cited.setdefault(seq, record.events[seq])

    for line in lines:
        later.append(decode(line, earlier))
    numbers = (e.shape for e in later if type(e) is ChildStarted and isinstance(e.shape, int))
    shapes = {n: record.scopes[n].shape for n in numbers if n < len(record.scopes)}
    return list(cited.values()), shapes


def restore(snapshot: bytes, step_line: bytes) -> Record:
    """The record as it was after the step in that line. Raises `ValueError` if the two do not fit.

    Its mailbox does not know which events had been read. Those are in the store's index.
    """
    if snapshot[:8] != _checksum(body := snapshot[8:], step_line):
        raise ValueError("the snapshot is not that of this step")
    head, *lines = body.split(b"\n")
    carried, (start, step, *others) = _adapter().validate_json(head), map(decode, lines)
    assert isinstance(start, RunStarted) and isinstance(step, StepFinished) and step.target

    start.shape_from = carried.shape_from
    record = Record(start, carried.inheritance)
    record.skipped, record.is_in_line = step.seq + 1, False
    record.events = Sparse.of(record.skipped, {e.seq: e for e in (start, step, *others)})
    record.max_steps, record.went_on_at = carried.max_steps, carried.went_on_at
    record.usage, record.bill = carried.usage, carried.bill

    top = record.top
    top.shape, top.renamed, top.details = (
        carried.shape or top.shape,
        carried.renamed,
        carried.details,
    )
    top.steps, top.earlier_edges = Sparse.of(carried.steps, {}), carried.edges
    top.current = Step(carried.steps, step.target, step.at, step.seq + 1)
    top.counted_from, top.arrived_by = carried.counted_from, step.error
    children = {n: Scope(shape, {}, None, n) for n, shape in carried.shapes.items()}
    record.scopes = Sparse.of(carried.scopes, children | {0: top})

    effects, suspects = {effect.seq: effect for effect in carried.effects}, record.suspects
    suspects.left = {place: effects[seq] for place, seq in carried.left}
    suspects.open_keys = {place: effects[seq] for place, seq in carried.open_keys}
    for seq in carried.suspects:
        suspects.index(effects[seq])
    suspects.weighed = carried.weighed
    suspects.in_doubt = {effects[seq]: None for seq in sorted(effects) if effects[seq].in_doubt}

    for event in others:
        if isinstance(event, EventReceived):
            record.mailbox.put(event)
    record.mailbox.count, record.mailbox.rejected = carried.mail, dict(carried.rejected)
    return record
