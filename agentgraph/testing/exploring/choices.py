"""The points at which the world could go another way, and the way that it goes in one trial."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from agentgraph.models import ToolCall
from agentgraph.support.functions import name_of
from agentgraph.support.secrets import redact
from agentgraph.view.wording import one_line


class Point(NamedTuple):
    """`trail` is a hash of all the points up to this one, and `steps` is how many came before it."""

    name: str
    options: Sequence[str]
    is_fault: bool
    trail: int
    steps: int


class Chooser:
    """Takes the `wanted` option at each point that it names, and the first at any other."""

    def __init__(self, wanted: Mapping[str, str]) -> None:
        self.wanted = wanted
        self.made: dict[str, str] = {}
        self.points: list[Point] = []
        self.faults = 0
        self.steps = 0
        self.trail = 0
        self._seen: dict[str, int] = {}

    def choose(self, label: str, options: Sequence[str], is_fault: bool = False) -> int:
        """The index of an option. With `is_fault`, any but the first is a fault."""
        name = label
        while name in self._seen:  # a key may end in a number too
            self._seen[label] += 1
            name = f"{label} #{self._seen[label]}"
        self._seen[name] = 1
        self.trail = hash((self.trail, name, *options))
        self.points.append(Point(name, options, is_fault, self.trail, self.steps))
        if (option := self.wanted.get(name)) is None or option not in options:
            return 0
        self.made[name] = option
        self.faults += is_fault
        return options.index(option)


def distinct(texts: Iterable[str]) -> list[str]:
    """`texts`, with a number on each that has come before."""
    found: list[str] = []
    for text in texts:
        found.append(f"{text} ({len(found) + 1})" if text in found else text)
    return found


def shown(value: Any) -> str:
    """A value in a few words that are the same in every process."""
    if type(value) is bool:
        return str(value)
    if isinstance(value, ToolCall):
        return one_line(f"{value.name}({value.arguments})", 60)
    if isinstance(value, list | tuple) and any(isinstance(part, ToolCall) for part in value):
        return " and ".join(map(shown, value))
    return name_of(value) if callable(value) else one_line(redact(repr(value)), 60)
