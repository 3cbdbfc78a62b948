"""Counting what runs did on each node and edge.

All calls of one child graph from one node share a region, so a fan-out of any width is one box.
Agents share one only if they also have the same tools and are called as the same tool.
"""

import re
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field

from agentgraph.graph.shape import Edge, Shape
from agentgraph.journal.fold import Record
from agentgraph.journal.steps import Scope, Step
from agentgraph.journal.summary import is_agent
from agentgraph.view.calls import refusals_in
from agentgraph.view.effects import shown_effects
from agentgraph.view.facts import (
    NO_STANDINGS,
    Mood,
    Standings,
    awaited,
    edge_of,
    effect_status,
    first_of,
    is_unnamed,
    node_of,
    open_races,
    race_result,
    statuses_of,
    visit_status,
)
from agentgraph.view.wording import some

_NUMBERS_KEPT = 4
_WAIT_LINES = 4
_TOP = "g"
_NUMBERING = re.compile(r"[\s:_(-]*\d+\)?$")


@dataclass(slots=True)
class Crossings:
    """How often an edge was taken, and the numbers of the first few and the last time."""

    count: int = 0
    first: list[int] = field(default_factory=list)
    last: int = 0

    def add(self, number: int) -> None:
        """Count one more."""
        self.count += 1
        self.last = number
        if self.count <= _NUMBERS_KEPT:
            self.first.append(number)

    def __str__(self) -> str:
        if self.count <= _NUMBERS_KEPT:
            return ", ".join(map(str, self.first))
        return f"{self.first[0]}, {self.first[1]} … {self.last}"


@dataclass(slots=True)
class Visits:
    """What happened in one node. `stops` counts the runs and children that stand in it."""

    count: int = 0
    seconds: float = 0.0
    tokens: int = 0
    errors: int = 0
    retries: int = 0
    effects: Counter[str] = field(default_factory=Counter)
    troubles: Counter[str] = field(default_factory=Counter)
    races: Counter[str] = field(default_factory=Counter)
    stops: Counter[Mood] = field(default_factory=Counter)
    waits: list[str] = field(default_factory=list)

    def add(self, step: Step, status: Mood) -> None:
        """Count one more, which has this status."""
        self.count += 1
        self.seconds += step.seconds
        self.errors += step.error is not None
        if step.failures:  # asking a step for its activity makes one
            self.retries += step.activity.retries
        if step.effects or step.children:
            self.tokens += step.usage.total_tokens
        for effect in shown_effects(step):
            match word := effect_status(effect, status):
                case "done" | "not finished" | "to run again":
                    self.effects[effect.name] += 1
                case "cancelled":
                    self.effects[f"{effect.name} {word}"] += 1
                case _:
                    self.troubles[f"{effect.name} {word}"] += 1
        for race in step.races:
            self.races[race_result(race)] += 1


@dataclass(slots=True)
class Tally:
    """The counts of one region. `starts` counts its runs, or calls, by their first node."""

    nodes: defaultdict[str, Visits] = field(default_factory=lambda: defaultdict(Visits))
    edges: defaultdict[Edge, Crossings] = field(default_factory=lambda: defaultdict(Crossings))
    starts: Counter[str] = field(default_factory=Counter)
    ends: int = 0
    unanswered: int = 0  # how many of those ends


class Region:
    """A graph's place in a picture, with an id for each part. Runs to compare get a `side` each."""

    def __init__(self, shape: Shape, id: str = _TOP) -> None:
        self.shape = shape
        self.id = id
        self.nodes: dict[str, str] = {}
        self.edges: dict[Edge, str] = {}
        self.children: dict[tuple[str, str, tuple[str, ...], object], Region] = {}
        self.tools: tuple[str, ...] = ()
        self._keys: set[str] = set()
        self.sides = (Tally(), Tally())
        self.include(shape)

    @property
    def is_top(self) -> bool:
        """Whether this is the picture's own graph, and no child."""
        return self.id == _TOP

    @property
    def title(self) -> str:
        """Its graph's name. An agent without one goes by the key that it is called under."""
        has_one_key = is_unnamed(self.shape) and len(self._keys) == 1
        return next(iter(self._keys)) if has_one_key else self.shape.name

    @property
    def tally(self) -> Tally:
        """The counts, where there is nothing to compare."""
        return self.sides[0]

    def include(self, shape: Shape) -> None:
        """Make room for all that `shape` has."""
        for name in shape.nodes:
            self.node_id(name)
        for edge in shape.edges:
            self.edge_id(edge)
        for name, shapes in shape.calls.items():
            for called in shapes:
                if not any(key[:3] == (name, called.name, called.nodes) for key in self.children):
                    self._add_child((name, called.name, called.nodes, None), called)

    def node_id(self, name: str | None) -> str:
        """The id of a node or of END. One that the code no longer has is added."""
        if name is None:
            return f"{self.id}_end"
        return self.nodes.setdefault(name, f"{self.id}_n{len(self.nodes)}")

    def edge_id(self, edge: Edge) -> str:
        """The id of an edge. One that the code no longer has is added."""
        if edge not in self.edges:
            self.node_id(edge.source)
            self.node_id(edge.target)
            self.edges[edge] = f"{self.id}_e{len(self.edges)}"
        return self.edges[edge]

    def child(self, node: str, called: Scope) -> "Region":
        """The region of a call from `node`."""
        shape = called.shape
        tool = is_agent(self.shape) and is_agent(shape) and called.route[-1].partition(":")[0]
        key = (node, shape.name, shape.nodes, (tool, _tools_of(called)))
        if key not in self.children:
            if declared := self.children.pop((*key[:3], None), None):
                self.children[key] = declared
            else:
                self._add_child(key, shape)
        return self.children[key]

    def _add_child(self, key: tuple[str, str, tuple[str, ...], object], shape: Shape) -> None:
        self.children[key] = Region(shape, f"{self.id}_{len(self.children)}")

    def walk(self) -> Iterator["Region"]:
        """This region and all below it."""
        yield self
        for child in self.children.values():
            yield from child.walk()

    def add(self, record: Record, side: int = 0, standings: Standings = NO_STANDINGS) -> "Region":
        """Count a run."""
        self._add_track(record.top, statuses_of(record, standings), _waits_by_scope(record), side)
        return self

    def _add_track(
        self, scope: Scope, statuses: dict[Scope, Mood], waits: dict[int, list[str]], side: int
    ) -> None:
        tally, refusals = self.sides[side], refusals_in(scope)
        if scope.number:
            self._keys.add(_NUMBERING.sub("", scope.key) or scope.key)
        self.tools = self.tools or _tools_of(scope)
        for step in scope.visits:
            name = node_of(scope, step)
            self.node_id(name)
            tally.nodes[name].add(step, visit_status(scope, step, statuses))
            if step in refusals:
                tally.nodes[name].troubles.update(
                    f"{call.name} rejected" for call in refusals[step]
                )
            if not step.index:
                tally.starts[name] += 1
            if step is scope.current:
                tally.nodes[name].stops[statuses[scope]] += 1
                tally.nodes[name].waits = waits.get(scope.number, [])
            else:
                self.edge_id(edge := edge_of(scope, step))
                tally.edges[edge].add(step.index + 1)
            for child in step.children:
                self.child(name, child)._add_track(child, statuses, waits, side)
        tally.ends += scope.current is None
        tally.unanswered += statuses[scope] == "no answer"


def _waits_by_scope(record: Record) -> dict[int, list[str]]:
    """What the node at which each scope stands waits for, in short lines."""
    lines = defaultdict[int, list[str]](list)
    for (scope, _), waits in open_races(record.waits).items():
        lines[scope] += ["for the first of:", *some(first_of(waits), "wait", 4)]
    for question in record.waits:
        is_told = question.races and question.races[0][0] == question.scope
        if not is_told and len(lines[question.scope]) < _WAIT_LINES:
            lines[question.scope] += awaited(question)
    return lines


def _tools_of(scope: Scope) -> tuple[str, ...]:
    return tuple(map(str, scope.state.get("tools", ()))) if is_agent(scope.shape) else ()
