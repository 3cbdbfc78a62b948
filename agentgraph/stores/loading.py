"""Reading a run from a store, whole or from its snapshot on, and keeping that snapshot fresh."""

from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import cache, lru_cache, partial
from hashlib import sha256
from typing import Any

from agentgraph.errors import StoreError
from agentgraph.graph.shape import Shape
from agentgraph.journal.events import EventReceived, RunStarted, StepFinished, Stored, decode
from agentgraph.journal.fold import Inheritance, Record
from agentgraph.journal.snapshot import restore, snapshot_of
from agentgraph.journal.storage import damage_in, decode_lines, fold, parse_lines
from agentgraph.stores.base import Backend, Snapshot
from agentgraph.stores.last_turns import kept_turn

FEWEST_EVENTS = 32  # between two snapshots
EVENT_WEIGHT = 2000  # folding an event costs about as much as restoring this many bytes


def load_record(backend: Backend, run_id: str, stop: int | None = None) -> Record:
    """Read a run or its first `stop` events, and as much of its ancestors as it builds on."""
    return _fold_whole(backend, run_id, backend.read(run_id, 0, stop))


def load_in_order(backend: Backend, run_ids: Iterable[str]) -> Iterator[Record]:
    """Read these runs. One that builds on the run before it does not read its ancestors again."""
    last, shapes = None, cache(lambda id: _shape_of(backend, id, id))
    for run_id in run_ids:
        source = f"Run {run_id} in {backend.name}"
        first, events = decode_lines(backend.read(run_id, 0, None), source, shapes)
        parent = first.parent
        if last and parent and (parent.id, parent.events) == (last.id, len(last.events)):
            inherited = last.inheritance()
        else:
            inherited = _inheritance(backend, first, source)
        yield (last := fold(first, events, inherited, source))


def load_recent(backend: Backend, run_id: str, stop: int | None = None) -> Record:
    """`load_record`, but from the run's snapshot on, if it has one that fits."""
    return _fold_recent(backend, run_id, *backend.read_recent(run_id), stop)


def _fold_recent(
    backend: Backend, run_id: str, snapshot: Snapshot | None, lines: list[bytes], stop: int | None
) -> Record:
    if snapshot is None:
        return _fold_whole(backend, run_id, lines[:stop])
    lines = lines if stop is None else lines[: max(stop - snapshot.seq, 0)]
    with suppress(ValueError, LookupError, TypeError, AttributeError):  # the journal will tell
        record, events = restore(snapshot.body, lines[0]), list[Stored]()

        def earlier(seq: int) -> Stored:
            return record.events[seq] if seq < record.skipped else events[seq - record.skipped]

        for line in lines[1:]:
            events.append(decode(line, earlier))
        look_up_keys(backend, record, ((e.name, e.key) for e in events if type(e) is EventReceived))
        for event in events:
            record.apply(event)
        return record
    return load_record(backend, run_id, stop)


def _fold_whole(backend: Backend, run_id: str, lines: list[bytes]) -> Record:
    source = f"Run {run_id} in {backend.name}"
    kept = kept_turn(backend, run_id, lines[0]) if lines else None
    first, events = decode_lines(
        lines, source, lambda id: kept.start.shape if kept else _shape_of(backend, run_id, id)
    )
    inherited = kept.inherited if kept else _inheritance(backend, first, source)
    record = fold(first, events, inherited, source)
    if kept and len(kept.events) == len(events) == 1:  # it is as this process queued it
        record.cached = kept.cached
    return record


def _shape_of(backend: Backend, run_id: str, shape_from: str) -> Shape:
    """The shape that a run's first line points at."""
    if kept := kept_turn(backend, run_id):
        return kept.start.shape
    lines = backend.read(shape_from, 0, 1)
    return decode_lines(lines, f"Run {shape_from} in {backend.name}")[0].shape


def _inheritance(backend: Backend, start: RunStarted, source: str) -> Inheritance:
    """What a run builds on: from a turn that this process has kept, or else from all its ancestors."""
    parent = start.parent
    if parent and (kept := kept_turn(backend, parent.id)) and len(kept.events) == parent.events:
        return kept.inheritance()
    ancestors: dict[str, list[dict[str, Any]]] = {}
    id, count = (parent.id, parent.events) if parent else ("", 0)
    chain = backend.read_chain(id) if start.turn and count else {}
    with damage_in(source):
        while count and id not in ancestors:
            lines = chain[id][:count] if id in chain else backend.read(id, 0, count)
            ancestors[id] = events = parse_lines(lines)
            above = events[0].get("parent")
            id, count = (above["id"], above["events"]) if above else ("", 0)
        inherited = Inheritance()
        for events in reversed(ancestors.values()):
            inherited.absorb(events)
    return inherited


def load_skipped(backend: Backend, recent: Record) -> Record:
    """The whole record of a run, up to the snapshot that `recent` began from."""
    record = load_record(backend, recent.id, recent.skipped)
    if (len(record.events), record.start.nonce) != (recent.skipped, recent.start.nonce):
        raise StoreError(f"Run {recent.id} was deleted from {backend.name}, with its older steps.")
    return record


def check_still_stored(backend: Backend, record: Record) -> None:
    """Raise if a run with a key was deleted, even if a new run has that key, and so its id."""
    with damage_in(f"Run {record.id} in {backend.name}"):
        (first,) = parse_lines(backend.read(record.id, 0, 1))
    if first.get("nonce") != record.start.nonce:
        raise StoreError(
            f"Run {record.id} was deleted from {backend.name}, and its key now names another run. "
            "To go on from that one, give the key in place of the old Run."
        )


def refreshed(backend: Backend, record: Record) -> Record:
    """Apply the events that were stored since a whole `record` was read, and give the run's record."""
    run_id, events = record.id, record.events
    lines = backend.read(run_id, len(events) - 1)
    with damage_in(f"Run {run_id} in {backend.name}"):
        if (
            not lines
            or decode(lines[0], events.__getitem__, lambda _: record.start.shape) != events[-1]
        ):
            return load_record(backend, run_id)  # it was deleted, and its key used again
        for line in lines[1:]:
            record.apply(decode(line, events.__getitem__))
    return record


def place_for_snapshot(record: Record) -> int | None:
    """The `seq` of the last step of a run's own graph, if it is far enough on for a new snapshot.

    A turn gets none, since it is soon over, and its state is mostly its thread's history.
    """
    if record.top.current and not record.start.turn:
        for seq in reversed(range(record.skipped + FEWEST_EVENTS, record.top.current.events)):
            if type(event := record.events[seq]) is StepFinished and not event.scope:
                return seq
    return None


def save_snapshot(backend: Backend, owned: Record, token: int, seq: int) -> None:
    """Store the snapshot of a claimed run at `seq`, if the events since the last one outweigh that.

    It is folded anew from the store, since nodes and listeners may have edited the owner's record.
    """
    run_id = owned.id
    last, lines = backend.read_recent(run_id) if owned.skipped else (None, backend.read(run_id))
    since = seq - (last.seq if last else 0)
    if last and sum(len(line) + EVENT_WEIGHT for line in lines[1 : since + 1]) < len(last.body):
        return
    record = _fold_recent(backend, run_id, last, lines, seq + 1)
    body = snapshot_of(record, lines[since:])
    keys = [_digest(*place) for place, unread in record.mailbox.keys.items() if not unread]
    backend.save_snapshot(run_id, token, Snapshot(seq, body), keys)


def look_up_keys(backend: Backend, record: Record, events: Iterable[tuple[str, str]]) -> None:
    """Tell a record which of these names and keys were read before the snapshot that it began from."""
    if record.skipped and (wanted := {_digest(*place): place for place in events}):
        for digest in backend.find_keys(record.id, record.skipped - 1, wanted):
            record.mailbox.note_read(*wanted[digest])


def _digest(name: str, key: str) -> bytes:
    return sha256(f"{len(name)}:{name}{key}".encode(errors="surrogatepass")).digest()[:16]


def load_mail(backend: Backend, record: Record) -> list[EventReceived]:
    """The events that were sent to a run, and are not yet in its journal."""
    known, events = record.mailbox.count, list[EventReceived]()
    with damage_in(f"An event for run {record.id} in {backend.name}"):
        for number, line in enumerate(backend.mail(record.id, known), known + 1):
            if not isinstance(event := decode(line), EventReceived):
                raise ValueError("it is no event")
            event.run_id, event.seq, event.number = (
                record.id,
                len(record.events) + len(events),
                number,
            )
            events.append(event)
    look_up_keys(backend, record, ((event.name, event.key) for event in events))
    return events


def read_events(backend: Backend, id: str, start: int, stop: int | None = None) -> list[Stored]:
    """A slice of a run's events."""
    return decoded(backend, id, backend.read(id, start, stop))


def step_before(backend: Backend, id: str, seq: int) -> int:
    """The `seq` of the last step of a run's own graph up to that event, or 0 if there is none."""
    while events := read_events(backend, id, max(seq - 15, 0), seq + 1):
        for event in reversed(events):
            if type(event) is StepFinished and not event.scope:
                return event.seq
        seq = events[0].seq - 1
    return 0


def decoded(backend: Backend, id: str, lines: list[bytes]) -> list[Stored]:
    """The events in some lines of a run, which may point at texts in earlier ones."""

    @lru_cache(maxsize=32)
    def earlier(seq: int) -> Stored:
        return decode(backend.read(id, seq, seq + 1)[0], earlier)

    with damage_in(f"Run {id} in {backend.name}"):
        return [decode(line, earlier, partial(_shape_of, backend, id)) for line in lines]
