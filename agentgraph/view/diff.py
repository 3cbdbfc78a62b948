"""Where two runs part, as text and as a diagram. The runs are called A and B."""

import os.path
from collections.abc import Iterator, Sequence

from agentgraph.graph.shape import Edge
from agentgraph.journal.fold import Record
from agentgraph.journal.steps import Scope, Step
from agentgraph.view.comparing import ABSENT, Comparison, Difference, Parting, differences
from agentgraph.view.diagram import Diagram, Marks, Note, Tone
from agentgraph.view.facts import NO_STANDINGS, Standings, mood_of, node_of, outcome
from agentgraph.view.marking import BOLD, Marker
from agentgraph.view.regions import Region
from agentgraph.view.wording import counted, json_line, one_line, place, times

_SIDES: tuple[tuple[str, Tone], ...] = (("A", "first"), ("B", "second"))
_MOST_DIFFERENCES = 8
_MOST_NODES = 12
_CONTEXT = 20


def diff_text(first: Record, second: Record, *, standings: Standings = NO_STANDINGS) -> str:
    """How two runs' inputs differ, the first step that differs, where their paths part, and their ends."""
    comparison = Comparison(first, second)
    heading = [
        f"{name}  {one_line(f'{record.id} {record.top.shape.name}', 100)}: {outcome(record, standings)}"
        for name, record in zip("AB", (first, second), strict=True)
    ]
    sections = []
    if inputs := comparison.states(0):
        sections.append([f"The states differ going into {_step(comparison, 0)}:", *_list(inputs)])
    if unlike := comparison.first_unlike_steps(same_input=not inputs):
        position, found = unlike
        sections.append(
            [f"They first act differently in {_step(comparison, position)}:", *_list(found)]
        )
    if inner := comparison.fork_in_children():
        scopes = inner.trail[-1]
        ways = _rest(scopes, [scope.visits if scope else [] for scope in scopes], inner.index)
        sections.append([f"The paths part {_inside(comparison, inner)}:", *ways])
    if (fork := comparison.fork_in_path()) is not None:
        ways = _rest(comparison.scopes, comparison.steps, fork)
        sections.append([f"The paths part at {_step(comparison, fork)}:", *ways])
    elif sections and not inner:
        sections.append(["The paths are the same."])
    if ends := list(differences(first.top.state, second.top.state, ["state"])):
        sections.append(["The last states differ:", *_list(ends)])
    same = ["The runs took the same path, with the same effects, answers and states."]
    return "\n\n".join("\n".join(lines) for lines in [heading, *(sections or [same])])


def _step(comparison: Comparison, position: int) -> str:
    one, other = (start + position for start in comparison.starts)
    number = f"step {one}" if one == other else f"step {one} of A and step {other} of B"
    nodes = {steps[position].node for steps in comparison.steps if position < len(steps)}
    return f"{number} ({one_line(nodes.pop(), 60)})" if len(nodes) == 1 else number


def _inside(comparison: Comparison, parting: Parting) -> str:
    keys = " > ".join(one_line(next(filter(None, pair)).key, 40) for pair in parting.trail)
    return f"inside {keys}, which {_step(comparison, parting.position)} calls"


def _list(found: list[Difference]) -> Iterator[str]:
    for difference in found[:_MOST_DIFFERENCES]:
        yield f"  {place(difference.path)}"
        values = [difference.first, difference.second]
        if all(isinstance(value, str) for value in values):
            # Long texts are shown from just before they part.
            skipped = len(os.path.commonprefix(values)) - _CONTEXT  # noqa: RUF071
            values = [f"…{text[skipped:]}" if skipped > _CONTEXT else text for text in values]
        for name, value in zip("AB", values, strict=True):
            yield f"    {name}  {'(absent)' if value is ABSENT else json_line(value)}"
    if len(found) > _MOST_DIFFERENCES:
        yield f"  and {counted(len(found) - _MOST_DIFFERENCES, 'more difference')}"


def _rest(
    scopes: Sequence[Scope | None], visits: Sequence[list[Step]], position: int
) -> Iterator[str]:
    for name, scope, steps in zip("AB", scopes, visits, strict=True):
        if scope is None:
            yield f"  {name}  (not called)"
            continue
        rest, way = steps[position:], ""
        for step in rest[:_MOST_NODES]:
            arrow = f"--{one_line(step.edge, 40)}-->" if step.edge else "-->"
            way += (
                f"{one_line(step.node, 40)} {'(unfinished)' if step is scope.current else arrow} "
            )
        if len(rest) > _MOST_NODES:
            way += f"and {counted(len(rest) - _MOST_NODES, 'more step')}"
        elif scope.current is None:
            way += "END"
        yield f"  {name}  {way.rstrip()}"


class _DiffMarker(Marker):
    def __init__(self, parting: tuple[Region, str] | None) -> None:
        self._parting = parting

    def node(self, region: Region, name: str) -> Marks:
        visits = [side.nodes[name] for side in region.sides]
        marks = _marks([times(v.count) if v.count else "" for v in visits])
        for (side, _), visit in zip(_SIDES, visits, strict=True):
            marks.notes += (Note(f"{side} {status} here", status) for status in visit.stops)
        if (region, name) == self._parting:
            marks.tone = "paused"
            marks.notes.append(Note("the paths part here", "paused"))
        return marks

    def edge(self, region: Region, edge: Edge) -> Marks:
        texts = []
        for side in region.sides:
            crossings = side.edges[edge]
            is_many = side.starts.total() > 1 and crossings.count
            texts.append(times(crossings.count) if is_many else str(crossings))
        return _marks(texts)

    def starts(self, region: Region) -> dict[str, Marks]:
        names = region.sides[0].starts | region.sides[1].starts or region.shape.nodes[:1]
        return {name: _look([name in side.starts for side in region.sides]) for name in names}

    def end(self, region: Region) -> Marks:
        return _look([side.ends > 0 for side in region.sides])


def _look(has: list[bool]) -> Marks:
    if not any(has):
        return Marks("dim")
    return Marks("plain" if all(has) else _SIDES[has.index(True)][1], width=BOLD)


def _marks(texts: list[str]) -> Marks:
    """The marks for what A and B each have to say. An empty text means that it did not go there."""
    marks = _look([bool(text) for text in texts])
    if texts[0] == texts[1]:
        marks.count = texts[0]
    else:
        sides = zip(_SIDES, texts, strict=True)
        marks.notes = [Note(f"{name} {text}", tone) for (name, tone), text in sides if text]
    return marks


def diff_diagram(first: Record, second: Record, standings: Standings) -> Diagram:
    """Both runs on the graph of the first, with whatever else the second's has."""
    region, comparison = Region(first.top.shape), Comparison(first, second)
    region.include(second.top.shape)
    region.add(first, 0, standings).add(second, 1, standings)
    caption, parting = "the paths are the same", None
    if inner := comparison.fork_in_children():
        caption, parting = (
            f"the paths part {_inside(comparison, inner)}",
            _box(region, comparison, inner),
        )
    elif (position := comparison.fork_in_path()) is not None:
        caption = f"the paths part at {_step(comparison, position)}"
        if position < len(comparison.steps[0]):
            parting = region, node_of(first.top, comparison.steps[0][position])
    badges = [
        Note(f"{name} {record.id[:8]} {mood_of(record, standings)}", tone)
        for (name, tone), record in zip(_SIDES, (first, second), strict=True)
    ]
    return Diagram(_DiffMarker(parting).group(region), badges, caption)


def _box(region: Region, comparison: Comparison, parting: Parting) -> tuple[Region, str]:
    """The node in which two children part, or the one from which only one run calls a child."""
    caller = comparison.scopes[0]
    for one, other in parting.trail:
        called = one or other
        assert called is not None
        if one is None or other is None:
            return region, called.route[-2]
        region = region.child(node_of(caller, caller.visits[one.address[-1][0]]), one)
        caller = one
    return region, node_of(caller, caller.visits[min(parting.index, len(caller.visits) - 1)])
