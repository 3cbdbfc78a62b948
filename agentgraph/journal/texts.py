"""A long text that an effect returned is stored once, and later lines point at it.

Only lines do. An event in memory always has the text itself.
"""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import Any

from agentgraph.journal.events import (
    ChildStarted,
    EffectFinished,
    EffectStarted,
    Pointer,
    StepFinished,
    Stored,
    encode,
)
from agentgraph.state.patch import Path

_LONG = 1000
_MAY_REPEAT = {
    StepFinished: "patch",
    ChildStarted: "patch",
    EffectStarted: "arguments",
    EffectFinished: "result",
}


class Encoder:
    """Makes the lines of one run, in order, after any that hold the `earlier` events."""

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
