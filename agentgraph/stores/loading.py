"""Reading a run from a store: its record, a slice of its events, or its mail."""

from functools import lru_cache

from agentgraph.journal.events import EventReceived, Stored, decode
from agentgraph.journal.fold import Inheritance, Record
from agentgraph.journal.storage import damage_in, decode_lines, fold
from agentgraph.stores.base import Backend


def load_record(backend: Backend, run_id: str) -> Record:
    """Read a run, and as much of its ancestors as it builds on, and fold it."""
    source = f"Run {run_id} in {backend.name}"
    first, events = decode_lines(backend.read(run_id), source)
    parent = first.parent
    ancestors: dict[str, list[Stored]] = {}
    while parent and parent.events and parent.id not in ancestors:
        start, ancestors[parent.id] = decode_lines(
            backend.read(parent.id, 0, parent.events), f"Run {parent.id} in {backend.name}"
        )
        parent = start.parent
    inherited = Inheritance()
    with damage_in(source):
        for ancestor in reversed(ancestors.values()):
            inherited.absorb(ancestor)
    return fold(first, events, inherited, source)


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
    return events


def read_events(backend: Backend, id: str, start: int, stop: int | None = None) -> list[Stored]:
    """A slice of a run's events."""
    return decoded(backend, id, backend.read(id, start, stop))


def decoded(backend: Backend, id: str, lines: list[bytes]) -> list[Stored]:
    """The events in some lines of a run, which may point at texts in earlier ones."""

    @lru_cache(maxsize=32)
    def earlier(seq: int) -> Stored:
        return decode(backend.read(id, seq, seq + 1)[0], earlier)

    with damage_in(f"Run {id} in {backend.name}"):
        return [decode(line, earlier) for line in lines]
