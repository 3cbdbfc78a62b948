"""What a picture says, apart from any format. All text in it is raw, and a writer escapes it.

A `Region` counts what runs did on each node and edge, and a `Marker` turns those counts into a
`Diagram`. Each kind of picture has its own marker.
"""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from textwrap import wrap
from typing import Literal, NamedTuple

from agentgraph.graph.shape import Edge, Shape
from agentgraph.journal.fold import Record
from agentgraph.journal.steps import Scope, Step
from agentgraph.journal.summary import open_races
from agentgraph.view.conversation import (
    Refusal,
    is_agent,
    is_unnamed,
    name_called,
    refusals_in,
    ruling_of,
    shown_effects,
    tools_of,
)
from agentgraph.view.status import (
    ShownStatus,
    Standings,
    Statuses,
    awaited,
    branches_of,
    edge_of,
    node_of,
    race_result,
)
from agentgraph.view.wording import counted, duration, one_line, some, times

Tone = Literal["plain", "dim", "taken", "missed", "first", "second"] | ShownStatus
Fault = tuple[str, str, str]  # its graph, its node, and what happened
LONGEST_TEXT = 48
BOLD = 2.0
_WIDEST = 7.0
_NUMBERS_KEPT = 4
_WAIT_LINES = 4
_EFFECTS_SHOWN = 4
_TOP = "g"
_NUMBERING = re.compile(r"[\s:_(-]*\d+\)?$")
_MOST_URGENT_FIRST: tuple[ShownStatus, ...] = (
    "failed",
    "crashed",
    "paused",
    "waiting",
    "running",
    "queued",
    "cancelled",
    "lost the race",
)


@dataclass(frozen=True, slots=True)
class Colours:
    """A tone's outline, fill and text."""

    line: str
    fill: str
    text: str


_BLUE = Colours("#0284c7", "#e0f2fe", "#075985")
_AMBER = Colours("#b45309", "#fef3c7", "#78350f")
_RED = Colours("#dc2626", "#fee2e2", "#991b1b")
_GREY = Colours("#475569", "#e2e8f0", "#1e293b")
PALETTE: dict[Tone, Colours] = {
    "plain": Colours("#64748b", "#f8fafc", "#0f172a"),
    "dim": Colours("#b9c4d4", "#ffffff", "#6b7a90"),
    "taken": Colours("#4f46e5", "#eef2ff", "#312e81"),
    "missed": Colours("#dc2626", "#ffffff", "#b91c1c"),
    "first": _BLUE,
    "second": Colours("#ea580c", "#ffedd5", "#9a3412"),
    "running": _BLUE,
    "paused": _AMBER,
    "waiting": Colours("#0f766e", "#ccfbf1", "#134e4a"),
    "done": Colours("#15803d", "#dcfce7", "#14532d"),
    "failed": _RED,
    "crashed": _RED,
    "queued": _GREY,
    "no answer": _AMBER,
    "cancelled": _GREY,
    "lost the race": _GREY,
}


@dataclass(frozen=True, slots=True)
class Note:
    """A short text. Without a tone it takes that of what it belongs to."""

    text: str
    tone: Tone | None = None


@dataclass(slots=True)
class Marks:
    """How a node or an edge looks. `count` stands beside its name and `notes` below."""

    tone: Tone = "plain"
    count: str = ""
    notes: list[Note] = field(default_factory=list)
    width: float = 1.2


@dataclass(frozen=True, slots=True)
class Box:
    """A node, the start or END."""

    id: str
    name: str
    marks: Marks
    kind: Literal["node", "start", "end"] = "node"


@dataclass(frozen=True, slots=True)
class Arrow:
    """An edge between two boxes. `guards` names the nodes that it protects."""

    id: str
    source: str
    target: str
    label: str
    marks: Marks
    on_error: bool = False
    guards: tuple[str, ...] = ()


@dataclass(frozen=True, slots=True)
class Group:
    """One graph. `children` are the graphs that it calls, each with the id of the calling box.

    `tools` are those of an agent.
    """

    id: str
    title: str
    tone: Tone
    boxes: list[Box]
    arrows: list[Arrow]
    children: list[tuple[str, "Group"]]
    tools: tuple[str, ...] = ()

    def walk(self) -> Iterator["Group"]:
        """This group and all below it."""
        yield self
        for _, child in self.children:
            yield from child.walk()


@dataclass(frozen=True, slots=True)
class Diagram:
    """A graph under a heading: its title, then `badges`, then `caption`."""

    top: Group
    badges: list[Note] = field(default_factory=list)
    caption: str = ""


@dataclass(slots=True)
class Crossings:
    """How often an edge was taken, and the numbers of the first few and the last time."""

    count: int = 0
    first: list[int] = field(default_factory=list)
    last: int = 0

    def add(self, number: int) -> None:
        """Count the crossing that leads into the step with this number."""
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
    rulings: Counter[str] = field(default_factory=Counter)
    races: Counter[str] = field(default_factory=Counter)
    stops: Counter[ShownStatus] = field(default_factory=Counter)
    waits: list[str] = field(default_factory=list)

    def add(self, step: Step, statuses: Statuses, refusals: Iterable[Refusal]) -> None:
        """Count a visit, with the calls that it refused."""
        self.count += 1
        self.seconds += step.seconds
        self.errors += step.error is not None
        if step.failures:  # asking a step for its activity makes one
            self.retries += step.activity.retries
        if step.effects or step.children:
            self.tokens += step.usage.total_tokens
        for effect in shown_effects(step):
            if ruling := ruling_of(effect):
                self.rulings[ruling.partition(":")[0]] += 1
                continue
            match word := statuses.of_effect(effect):
                case "done" | "not finished" | "to run again":
                    self.effects[name_called(effect)] += 1
                case "cancelled" | "settled by a person":
                    self.effects[_with_status(name_called(effect), word)] += 1
                case _:
                    self.troubles[_with_status(name_called(effect), word)] += 1
        for call in refusals:
            if call.status != "refused":  # its rule has a line
                self.troubles[_with_status(call.name, call.status)] += 1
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
    """One graph in a picture: an id for each node and edge, and what runs did there.

    Runs that are compared are counted on a `side` each. All calls of one child graph from one node
    share a region, so a fan-out of any width is one box. Agents share one only if they also have the
    same tools and are called as the same tool.
    """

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
        """The counts of the first side, which is the only one unless two runs are compared."""
        return self.sides[0]

    def include(self, shape: Shape) -> None:
        """Give ids to the nodes, edges and declared children of `shape`."""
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
        key = (node, shape.name, shape.nodes, (tool, tools_of(called)))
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

    def add(self, statuses: Statuses, side: int = 0) -> "Region":
        """Count a run."""
        self._add_scope(statuses.record.top, statuses, _waits_by_scope(statuses.record), side)
        return self

    def _add_scope(
        self, scope: Scope, statuses: Statuses, waits: dict[int, list[str]], side: int
    ) -> None:
        tally, refusals = self.sides[side], refusals_in(scope)
        if scope.number:
            self._keys.add(_NUMBERING.sub("", scope.key) or scope.key)
        self.tools = self.tools or tools_of(scope)
        tally.starts[node_of(scope, scope.visits[0])] += 1
        tally.ends += scope.current is None
        tally.unanswered += statuses[scope] == "no answer"
        for step in scope.visits:
            self.node_id(name := node_of(scope, step))
            visits = tally.nodes[name]
            visits.add(step, statuses, refusals.get(step, ()))
            if step is scope.current:
                visits.stops[statuses[scope]] += 1
                visits.waits = waits.get(scope.number, [])
            else:
                self.edge_id(edge := edge_of(scope, step))
                tally.edges[edge].add(step.index + 1)
            for child in step.children:
                self.child(name, child)._add_scope(child, statuses, waits, side)


def _waits_by_scope(record: Record) -> dict[int, list[str]]:
    """What the node at which each scope stands waits for, in short lines."""
    lines = defaultdict[int, list[str]](list)
    for (scope, _), waits in open_races(record.waits).items():
        lines[scope] += ["for the first of:", *some(branches_of(waits), "wait", 4)]
    for question in record.waits:
        is_told = question.races and question.races[0][0] == question.scope
        if not is_told and len(lines[question.scope]) < _WAIT_LINES:
            lines[question.scope] += awaited(question)
    return lines


class Finding(NamedTuple):
    """What makes a run a counterexample: the faults that were brought on it, and the verdict."""

    faults: Sequence[Fault]
    verdict: str


class Marker:
    """Decides how nodes and edges look. This base class draws a graph with no run on it."""

    def node(self, region: Region, name: str) -> Marks:
        """How a node looks."""
        return Marks()

    def edge(self, region: Region, edge: Edge) -> Marks:
        """How an edge looks."""
        return Marks("missed" if edge.on_error else "plain")

    def starts(self, region: Region) -> dict[str, Marks]:
        """The arrows from the start, by the node that each leads to."""
        return {region.shape.nodes[0]: Marks()}

    def end(self, region: Region) -> Marks:
        """How END looks."""
        return Marks()

    def group(self, region: Region) -> Group:
        """A region and those below it, marked."""
        start, starts = f"{region.id}_start", self.starts(region)
        start_marks = next(iter(starts.values()))
        calls = max(side.starts.total() for side in region.sides)
        boxes = [
            Box(start, "", start_marks, "start"),
            *(Box(id, name, self.node(region, name)) for name, id in region.nodes.items()),
            Box(region.node_id(None), "END", self.end(region), "end"),
        ]
        arrows = [
            Arrow(f"{region.node_id(name)}_start", start, region.node_id(name), "", marks)
            for name, marks in starts.items()
        ]
        arrows += (self._arrow(region, edge) for edge in region.edges)
        children = [
            (region.node_id(node), self.group(child))
            for (node, *_), child in sorted(region.children.items(), key=lambda pair: pair[1].id)
        ]
        title = region.title
        if calls > 1 and not region.is_top:
            title += f" {times(calls)}"
        return Group(region.id, title, start_marks.tone, boxes, arrows, children, region.tools)

    def _arrow(self, region: Region, edge: Edge) -> Arrow:
        guards = region.shape.guards
        return Arrow(
            region.edge_id(edge),
            region.node_id(edge.source),
            region.node_id(edge.target),
            edge.label or "",
            self.edge(region, edge),
            edge.on_error,
            tuple(g.protects for g in guards if (g.node, g.label) == (edge.source, edge.label)),
        )


class PathMarker(Marker):
    """One run: what it took is bold and numbered, and the rest is dim."""

    def node(self, region: Region, name: str) -> Marks:
        visits = region.tally.nodes[name]
        if not visits.count:
            return Marks("dim")
        stops = [status for status in _MOST_URGENT_FIRST if visits.stops[status]]
        notes = self.notes(visits)
        if visits.retries:
            notes.append(Note(f"retried {times(visits.retries)}", "paused"))
        for status in stops:
            count = f" {times(visits.stops[status])}" if region.tally.starts.total() > 1 else ""
            notes.append(Note(f"{status} here{count}", status))
        if region.tally.starts.total() == 1:
            notes += (
                Note(part)
                for line in visits.waits
                for part in wrap(line, LONGEST_TEXT, max_lines=3)
            )
        return Marks(self.tone(stops), times(visits.count), notes, BOLD)

    def tone(self, stops: list[ShownStatus]) -> Tone:
        """The tone of a visited node in which runs stand with these statuses."""
        return stops[0] if stops else "taken"

    def notes(self, visits: Visits) -> list[Note]:
        """The lines beneath a visited node's name."""
        return _notes(visits.effects) + _incidents(visits)

    def edge(self, region: Region, edge: Edge) -> Marks:
        crossings = region.tally.edges[edge]
        if not crossings.count:
            return Marks("dim")
        # Several calls of a child have no one order.
        is_alone = region.tally.starts.total() == 1
        count = str(crossings) if is_alone else times(crossings.count)
        is_cut = is_alone and crossings.count > len(crossings.first)
        notes = [Note(counted(crossings.count, "time"))] if is_cut else []
        return Marks("failed" if edge.on_error else "taken", count, notes, BOLD)

    def starts(self, region: Region) -> dict[str, Marks]:
        taken = {name: Marks("taken", width=BOLD) for name in region.tally.starts}
        return taken or {region.shape.nodes[0]: Marks("dim")}

    def end(self, region: Region) -> Marks:
        if region.tally.unanswered:
            return Marks("no answer", width=BOLD)
        return Marks("done", width=BOLD) if region.tally.ends else Marks("dim")


class FaultMarker(PathMarker):
    """One run, with the faults that were brought on it by graph and node."""

    def __init__(self, faults: Sequence[Fault]) -> None:
        self._faults = faults

    def node(self, region: Region, name: str) -> Marks:
        marks = super().node(region, name)
        for graph, node, text in self._faults:
            if (graph, node) == (region.shape.name, name):
                marks.tone = "second"
                marks.notes += (Note(line, "failed") for line in wrap(f"FAULT: {text}", 34))
        return marks

    def end(self, region: Region) -> Marks:
        is_reached = region.is_top and region.tally.ends
        return Marks("failed", width=BOLD) if is_reached else super().end(region)


class TrafficMarker(PathMarker):
    """Many runs: an edge is as wide as it is busy."""

    def __init__(self, top: Region) -> None:
        counts = (edge.count for region in top.walk() for edge in region.tally.edges.values())
        self._busiest = max(counts, default=1)

    def tone(self, stops: list[ShownStatus]) -> Tone:
        return "failed" if {"failed", "crashed"} & set(stops) else "taken"

    def notes(self, visits: Visits) -> list[Note]:
        notes = []
        if finished := visits.count - visits.stops.total():
            notes.append(Note(f"{duration(visits.seconds / finished)} a visit"))
        if visits.tokens:
            notes.append(Note(counted(visits.tokens, "token")))
        if visits.errors:
            notes.append(Note(counted(visits.errors, "handled error"), "failed"))
        return notes + _incidents(visits)

    def edge(self, region: Region, edge: Edge) -> Marks:
        count = region.tally.edges[edge].count
        if not count:
            return Marks("dim", notes=[Note("never taken", "missed")])
        width = 1 + (_WIDEST - 1) * count / self._busiest
        return Marks("failed" if edge.on_error else "taken", times(count), width=width)


class CoverageMarker(Marker):
    """Tests: the edges that none of them took stand out."""

    def __init__(self, taken: Mapping[Edge, int]) -> None:
        self._taken = taken

    def node(self, region: Region, name: str) -> Marks:
        if not region.is_top:
            return Marks()
        is_reached = any(n and name in (e.source, e.target) for e, n in self._taken.items())
        return Marks("done" if is_reached else "missed")

    def edge(self, region: Region, edge: Edge) -> Marks:
        if not region.is_top:
            return Marks()
        if count := self._taken.get(edge):
            return Marks("done", times(count))
        return Marks("missed", notes=[Note("never taken")], width=BOLD)


def run_diagram(statuses: Statuses, region: Region, finding: Finding | None = None) -> Diagram:
    """The diagram of a run that `region` has counted, or with a `finding`, of a counterexample."""
    if finding:
        faults, verdict = finding
        badges = [Note("counterexample", "failed"), Note(counted(len(faults), "fault"), "second")]
        return Diagram(FaultMarker(faults).group(region), badges, one_line(verdict, 70))
    record, facts = statuses.record, statuses.totals
    if record.status == "failed" and record.error:
        facts.insert(0, record.error.name)
    badges = [Note(*badge) for badge in statuses.condition.badges]
    return Diagram(PathMarker().group(region), badges, " · ".join(facts))


def traffic_diagram(shape: Shape, records: Iterable[Record], standings: Standings) -> Diagram:
    """The diagram of many runs, which are read one at a time."""
    region, counts = Region(shape), Counter[Note]()
    for record in records:
        region.add(statuses := Statuses(record, standings))
        counts[Note(str(statuses.condition), statuses.condition.tone)] += 1
    badges = [Note(f"{count:,} {note.text}", note.tone) for note, count in counts.most_common()]
    return Diagram(TrafficMarker(region).group(region), badges, counted(counts.total(), "run"))


def coverage_diagram(shape: Shape, taken: Mapping[Edge, int]) -> Diagram:
    """The diagram of how often tests have `taken` each edge."""
    covered, edges = sum(bool(taken.get(edge)) for edge in shape.edges), len(shape.edges)
    badge = Note(f"{covered} of {edges} edges taken", "done" if covered == edges else "failed")
    return Diagram(CoverageMarker(taken).group(Region(shape)), [badge])


def _with_status(name: str, status: str) -> str:
    """A call's name, cut short enough that its status and a count still fit the line."""
    return f"{one_line(name, LONGEST_TEXT - len(status) - 6)} {status}"


def _incidents(visits: Visits) -> list[Note]:
    rulings = _notes(visits.rulings, "paused")
    return [*rulings, *_notes(visits.troubles, "failed"), *_notes(visits.races)]


def _notes(counts: Counter[str], tone: Tone | None = None) -> list[Note]:
    notes = [Note(text if n == 1 else f"{text} {times(n)}", tone) for text, n in counts.items()]
    hidden = len(notes) - _EFFECTS_SHOWN
    return notes if hidden < 2 else [*notes[:_EFFECTS_SHOWN], Note(f"and {hidden} more")]
