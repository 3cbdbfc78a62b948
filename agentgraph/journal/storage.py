"""From events to the lines that are stored, and from stored lines back to a record."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

from pydantic import ValidationError
from pydantic_core import from_json

from agentgraph.errors import StoreError
from agentgraph.graph.shape import Shape
from agentgraph.journal.events import (
    FORMAT,
    ChildStarted,
    EffectFinished,
    EffectStarted,
    Pointer,
    RunStarted,
    StepFinished,
    Stored,
    decode,
    encode,
    fill_in_texts,
)
from agentgraph.journal.fold import Inheritance, Record
from agentgraph.state.copying import clone
from agentgraph.state.patch import Path, apply, whole

_LONG = 200
_MAY_REPEAT = {
    StepFinished: "patch",
    ChildStarted: "patch",
    EffectStarted: "arguments",
    EffectFinished: "result",
}


class Encoder:
    """Makes the lines of one run, in order, after any that hold the `earlier` events.

    A long text that an effect returned is stored once, and later lines point at it. An event in
    memory always has the text itself.
    """

    def __init__(self, earlier: Iterable[Stored] = ()) -> None:
        self._places: dict[str, tuple[int, Path]] = {}
        for event in earlier:
            if type(event) is EffectFinished:
                self._note(event)

    def encode(self, event: Stored) -> bytes:
        """The line for the run's next event."""
        if not self._places and type(event) is not EffectFinished:
            return encode(event)
        pointers: list[Pointer] = []
        if self._places and (name := _MAY_REPEAT.get(type(event))):
            value = getattr(event, name)
            for text, path in _long_texts(value, [name]):
                if place := self._places.get(text):
                    pointers.append((path, *place))
            if pointers:
                rest = _without(value, [path[1:] for path, _, _ in pointers])
                line = encode(replace(event, **{name: rest}), pointers)
        if not pointers:
            line = encode(event)
        if len(line) > _LONG and type(event) is EffectFinished:
            self._note(event)
        return line

    def _note(self, event: EffectFinished) -> None:
        for text, path in _long_texts(event.result, []):
            self._places.setdefault(text, (event.seq, path))


def _long_texts(value: Any, path: Path) -> Iterator[tuple[str, Path]]:
    cls = type(value)
    if cls is str and len(value) >= _LONG:
        yield value, path
    elif cls is dict or cls is list:
        for key, part in value.items() if cls is dict else enumerate(value):
            kind = type(part)
            if kind is dict or kind is list or (kind is str and len(part) >= _LONG):
                yield from _long_texts(part, [*path, key])


def _without(value: Any, paths: list[Path]) -> Any:
    """A copy of `value` with null at each of `paths`."""
    if not paths[0]:
        return None
    below: dict[str | int, list[Path]] = {}
    for path in paths:
        below.setdefault(path[0], []).append(path[1:])
    copy = value.copy()
    for key, rest in below.items():
        copy[key] = _without(value[key], rest)
    return copy


def decode_lines(
    lines: Sequence[bytes], source: str, shape_of: Callable[[str], Shape] | None = None
) -> tuple[RunStarted, list[Stored]]:
    """A journal's first event and all its events, checked to be one run with no gaps."""
    events: list[Stored] = []
    try:
        for seq, line in enumerate(lines):
            event = decode(line, events.__getitem__, shape_of)
            if event.seq != seq or (events and event.run_id != events[0].run_id):
                raise ValueError("an event is missing, out of order or from another run")
            events.append(event)
    except Exception:
        with damage_in(f"{source}, event {len(events)}"):
            raise
    if not events or not isinstance(events[0], RunStarted):
        raise StoreError(f"{source} is not a journal: it does not begin with run_started.")
    return events[0], events


def parse_lines(lines: Sequence[bytes]) -> list[dict[str, Any]]:
    """A journal as JSON, which is all that a run needs of its ancestors, and far cheaper than events."""
    events = list(map(from_json, lines))
    for data in events:
        if "texts" in data:
            fill_in_texts(data, lambda seq: events[seq].get("result"))
    return events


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
    except (ValueError, LookupError, TypeError, AttributeError) as error:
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
    start = replace(record.start, format=FORMAT, parent=parent, shape_from=None)
    yield encode(replace(start, patch=whole(state)))
    seen: set[str] = set()
    for event in record.events[1:]:
        if isinstance(event, EffectStarted) and event.series not in seen:
            seen.add(event.series)
            arguments = apply(clone(record.inherited.arguments.get(event.series)), event.arguments)
            event = replace(event, arguments=whole(arguments))
        yield encode(event)
