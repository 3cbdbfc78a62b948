"""Where two runs part, as text and as a diagram. The runs are called A and B."""

import os.path
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import zip_longest
from typing import Any

from agentgraph.graph.shape import Edge
from agentgraph.journal.fold import Record
from agentgraph.journal.steps import Effect, Scope, Step
from agentgraph.state.patch import Path, identical
from agentgraph.view.diagram import BOLD, Diagram, Marker, Marks, Note, Region, Tone
from agentgraph.view.status import (
    NO_STANDINGS,
    Standings,
    edge_of,
    node_of,
    shown_status,
    status_line,
)
from agentgraph.view.wording import counted, json_line, one_line, place, times

ABSENT: Any = object()


@dataclass(frozen=True, slots=True)
class Difference:
    """A place in which two JSON values differ. A side that lacks it is `ABSENT`."""

    path: Path
    first: Any
    second: Any


def differences(first: Any, second: Any, path: Path) -> Iterator[Difference]:
    """The innermost places in which two JSON values differ."""
    if isinstance(first, dict) and isinstance(second, dict):
        for key in first | second:
            yield from differences(first.get(key, ABSENT), second.get(key, ABSENT), [*path, key])
    elif isinstance(first, list) and isinstance(second, list):
        for index, (one, other) in enumerate(zip_longest(first, second, fillvalue=ABSENT)):
            yield from differences(one, other, [*path, index])
    elif not identical(first, second):
        yield Difference(path, first, second)


@dataclass(frozen=True, slots=True)
class Parting:
    """Where two calls of one child part. `trail` is the pair of scopes at each level, outermost first.

    `position` is the place of the pair of top steps that called it, and `index` that of the child's.
    A child that only one run called has None for its twin.
    """

    position: int
    trail: list[tuple[Scope | None, Scope | None]]
    index: int


class Comparison:
    """Two runs, step against step. A fork is laid against the step that it was forked from."""

    def __init__(self, first: Record, second: Record) -> None:
        self.scopes = (first.top, second.top)
        lead = _fork_step(second, first) - _fork_step(first, second)
        self.starts = (
            min(max(lead, 0), len(first.top.steps)),
            min(max(-lead, 0), len(second.top.steps)),
        )
        self.steps = (first.top.visits[self.starts[0] :], second.top.visits[self.starts[1] :])

    def states(self, position: int) -> list[Difference]:
        """How the states differ that the pair of steps at `position` was given."""
        first, second = (
            scope.state_before(min(start + position, len(scope.steps)))
            for scope, start in zip(self.scopes, self.starts, strict=True)
        )
        return list(differences(first, second, ["state"]))

    def fork_in_path(self) -> int | None:
        """The position of the first pair of steps that are not in one node, leaving by one edge."""
        return _first_other_way(self.scopes, self.steps)

    def fork_in_children(self) -> Parting | None:
        """The first place inside a child at which the paths part, unless the runs' own part earlier."""
        return _parting_below(self.scopes, self.steps)

    def first_unlike_steps(self, same_input: bool) -> tuple[int, list[Difference]] | None:
        """The first pair of steps that did different things, and what those were."""
        for position, (one, other) in enumerate(zip(*self.steps, strict=False)):
            # Digests stand for arguments here, since writing out every request costs its square.
            if not identical(_facts(one, in_full=False), _facts(other, in_full=False)):
                found = list(differences(_facts(one, True), _facts(other, True), []))
                if same_input:
                    found += self.states(position + 1)
                if found:
                    return position, found
        return None


def _first_other_way(scopes: Sequence[Scope], steps: Sequence[list[Step]]) -> int | None:
    ways = (
        [node_of(scope, s) if s is scope.current else edge_of(scope, s) for s in visits]
        for scope, visits in zip(scopes, steps, strict=True)
    )
    pairs = enumerate(zip_longest(*ways))
    return next((position for position, (one, other) in pairs if one != other), None)


def _parting_below(scopes: Sequence[Scope], steps: Sequence[list[Step]]) -> Parting | None:
    last = _first_other_way(scopes, steps)
    for position, pair in enumerate(zip(*steps, strict=False)):
        if (last is not None and position > last) or pair[0].node != pair[1].node:
            break
        ones, others = ({(c.key, c.shape.name): c for c in step.children} for step in pair)
        for key in ones | others:
            one, other = ones.get(key), others.get(key)
            if one is None or other is None:
                return Parting(position, [(one, other)], 0)
            visits = one.visits, other.visits
            if below := _parting_below((one, other), visits):
                return Parting(position, [(one, other), *below.trail], below.index)
            if (index := _first_other_way((one, other), visits)) is not None:
                return Parting(position, [(one, other)], index)
    return None


def _fork_step(fork: Record, other: Record) -> int:
    """The step that `fork` began at, if it is a fork of `other` or of the same run as `other`."""
    parent, others = fork.start.parent, other.start.parent
    if parent is None or parent.step is None:
        return 0
    is_sibling = others is not None and others.step is not None and others.id == parent.id
    return parent.step if parent.id == other.id or is_sibling else 0


def _facts(step: Step, in_full: bool) -> dict[str, Any]:
    facts = {
        "node": step.node,
        "effects": {effect.key: _effect_facts(effect, in_full) for effect in step.effects},
        "questions": {
            q.key: {"prompt": q.prompt, "about": q.about}
            | ({"answer": q.answer} if q.answered else {})
            for q in step.questions
        },
        "races": {race.key: race.winner for race in step.races},
        "children": {child.key: _child_facts(child, in_full) for child in step.children},
        "errors": [str(failure) for failure in [*step.failures, step.error] if failure],
        "edge": step.edge,
    }
    return facts if in_full else facts | {"patch": step.patch}


def _effect_facts(effect: Effect, in_full: bool) -> dict[str, Any]:
    facts: dict[str, Any] = {"arguments": effect.arguments if in_full else effect.digest}
    if effect.status == "done":
        facts["result"] = effect.result
    return facts | ({"error": str(effect.error)} if effect.error else {})


def _child_facts(child: Scope, in_full: bool) -> dict[str, Any]:
    return {"steps": [_facts(step, in_full) for step in child.visits], "state": child.state}


_SIDES: tuple[tuple[str, Tone], ...] = (("A", "first"), ("B", "second"))
_MOST_DIFFERENCES = 8
_MOST_NODES = 12
_CONTEXT = 20


def diff_text(first: Record, second: Record, *, standings: Standings = NO_STANDINGS) -> str:
    """How two runs' inputs differ, the first step that differs, where their paths part, and their ends."""
    comparison = Comparison(first, second)
    heading = [
        f"{name}  {one_line(f'{record.id} {record.top.shape.name}', 100)}: {status_line(record, standings)}"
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
        Note(f"{name} {record.id[:8]} {shown_status(record, standings)}", tone)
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
