"""From counts to a diagram. Each kind of picture is one way to mark nodes and edges."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from textwrap import wrap

from agentgraph.graph.shape import Edge, Shape
from agentgraph.journal.fold import Record
from agentgraph.journal.summary import problem_of
from agentgraph.view.diagram import LONGEST_TEXT, Arrow, Box, Diagram, Group, Marks, Note, Tone
from agentgraph.view.facts import Mood, Standings, mood_of, totals, warning_of
from agentgraph.view.regions import Region, Visits
from agentgraph.view.wording import counted, duration, times

Fault = tuple[str, str, str]
BOLD = 2.0
_WIDEST = 7.0
_EFFECTS_SHOWN = 4
_MOST_URGENT_FIRST: tuple[Mood, ...] = (
    "failed",
    "crashed",
    "paused",
    "waiting",
    "running",
    "queued",
    "cancelled",
    "lost the race",
)


class Marker:
    """Marks nothing: the picture of a graph alone."""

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

    def tone(self, stops: list[Mood]) -> Tone:
        """The tone of a visited node in which runs stand with these statuses."""
        return stops[0] if stops else "taken"

    def notes(self, visits: Visits) -> list[Note]:
        """What a visited node did."""
        return _notes(visits.effects) + _notes(visits.troubles, "failed") + _notes(visits.races)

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


class TrafficMarker(PathMarker):
    """Many runs: an edge is as wide as it is busy."""

    def __init__(self, top: Region) -> None:
        counts = (edge.count for region in top.walk() for edge in region.tally.edges.values())
        self._busiest = max(counts, default=1)

    def tone(self, stops: list[Mood]) -> Tone:
        return "failed" if {"failed", "crashed"} & set(stops) else "taken"

    def notes(self, visits: Visits) -> list[Note]:
        notes = []
        if finished := visits.count - visits.stops.total():
            notes.append(Note(f"{duration(visits.seconds / finished)} a visit"))
        if visits.tokens:
            notes.append(Note(counted(visits.tokens, "token")))
        if visits.errors:
            notes.append(Note(counted(visits.errors, "handled error"), "failed"))
        return notes + _notes(visits.troubles, "failed") + _notes(visits.races)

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


def graph_diagram(shape: Shape) -> Diagram:
    """The diagram of a graph alone."""
    return Diagram(Marker().group(Region(shape)))


def run_diagram(record: Record, region: Region, standings: Standings) -> Diagram:
    """The diagram of a run that `region` has counted."""
    facts = totals(record)
    if record.status == "failed" and record.error:
        facts.insert(0, record.error.name)
    badges = [Note(mood := mood_of(record, standings), mood)]
    if mood == "done" and (problem := problem_of(record)):
        badges.append(Note(warning_of(problem), "paused"))
    return Diagram(PathMarker().group(region), badges, " · ".join(facts))


def fault_diagram(record: Record, region: Region, faults: Sequence[Fault], verdict: str) -> Diagram:
    """The diagram of a run that went wrong under `faults`."""
    badges = [Note("counterexample", "failed"), Note(counted(len(faults), "fault"), "second")]
    return Diagram(FaultMarker(faults).group(region), badges, verdict)


def traffic_diagram(shape: Shape, records: Iterable[Record], standings: Standings) -> Diagram:
    """The diagram of many runs, which are read one at a time."""
    region, statuses = Region(shape), Counter[Mood]()
    for record in records:
        region.add(record, standings=standings)
        statuses[mood_of(record, standings)] += 1
    badges = [Note(f"{count:,} {status}", status) for status, count in statuses.most_common()]
    return Diagram(TrafficMarker(region).group(region), badges, counted(statuses.total(), "run"))


def coverage_diagram(shape: Shape, taken: Mapping[Edge, int]) -> Diagram:
    """The diagram of how often tests have `taken` each edge."""
    covered, edges = sum(bool(taken.get(edge)) for edge in shape.edges), len(shape.edges)
    badge = Note(f"{covered} of {edges} edges taken", "done" if covered == edges else "failed")
    return Diagram(CoverageMarker(taken).group(Region(shape)), [badge])


def _notes(counts: Counter[str], tone: Tone | None = None) -> list[Note]:
    notes = [Note(_repeated(text, count), tone) for text, count in counts.items()]
    hidden = len(notes) - _EFFECTS_SHOWN
    return notes if hidden < 2 else [*notes[:_EFFECTS_SHOWN], Note(f"and {hidden} more")]


def _repeated(text: str, count: int) -> str:
    return text if count == 1 else f"{text} {times(count)}"
