"""From stored lines to a record, and from a record to lines that stand alone."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace

from pydantic import ValidationError

from agentgraph.errors import StoreError
from agentgraph.journal.events import FORMAT, EffectStarted, RunStarted, Stored, decode
from agentgraph.journal.fold import Inheritance, Record
from agentgraph.journal.texts import Encoder
from agentgraph.state.copying import clone
from agentgraph.state.patch import apply, whole


def decode_lines(lines: Sequence[bytes], source: str) -> tuple[RunStarted, list[Stored]]:
    """A journal's first event and all its events, checked to be one run with no gaps."""
    events: list[Stored] = []
    try:
        for seq, line in enumerate(lines):
            event = decode(line, events.__getitem__)
            if event.seq != seq or (events and event.run_id != events[0].run_id):
                raise ValueError("an event is missing, out of order or from another run")
            events.append(event)
    except Exception:
        with damage_in(f"{source}, event {len(events)}"):
            raise
    if not events or not isinstance(events[0], RunStarted):
        raise StoreError(f"{source} is not a journal: it does not begin with run_started.")
    return events[0], events


def fold(start: RunStarted, events: list[Stored], inherited: Inheritance, source: str) -> Record:
    """The run that these events, from `decode_lines`, tell of."""
    with damage_in(source):
        record = Record(start, inherited)
        for event in events[1:]:
            record.apply(event)
        if (
            not isinstance(record.top.state, dict)
            or not set(record.waiting) <= record.questions.keys()
        ):
            raise ValueError("its events do not fit together")
    return record


@contextmanager
def damage_in(source: str) -> Iterator[None]:
    """Report whatever bad data raises as damage to `source`."""
    try:
        yield
    except (ValueError, LookupError, TypeError) as error:
        reason = str(error)
        if isinstance(error, ValidationError):
            problem = error.errors()[0]
            reason = f"{'.'.join(map(str, problem['loc']))}: {problem['msg']}"
        raise StoreError(f"{source} is damaged: {reason}. Restore it from a copy.") from None


def standalone_lines(record: Record) -> Iterator[bytes]:
    """The run's events, with what it inherited written out, so that it needs no parent."""
    parent = record.start.parent and replace(record.start.parent, events=0)
    state = apply(clone(record.inherited.state), record.start.patch)
    encode = Encoder().encode
    yield encode(replace(record.start, format=FORMAT, patch=whole(state), parent=parent))
    seen: set[str] = set()
    for event in record.events[1:]:
        if isinstance(event, EffectStarted) and event.series not in seen:
            seen.add(event.series)
            arguments = apply(clone(record.inherited.arguments.get(event.series)), event.arguments)
            event = replace(event, arguments=whole(arguments))
        yield encode(event)
