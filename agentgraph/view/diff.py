"""Where two runs part, as text and as a diagram. The runs are called A and B.

What runs did is compared as a backtest compares it, and apart from the wording of prompts and
replies. Call ids, idempotency keys and an agent's bookkeeping never count.
"""

import json
import os.path
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import cached_property
from itertools import zip_longest
from operator import itemgetter
from typing import Any, NamedTuple

from agentgraph.graph.shape import Edge
from agentgraph.journal.fold import Record
from agentgraph.journal.steps import Effect, Question, Scope, Step
from agentgraph.state.patch import Path, identical
from agentgraph.view.actions import (
    ABSENT,
    Action,
    action_of_call,
    action_of_question,
    call_differences,
    value_at,
)
from agentgraph.view.conversation import is_agent, is_message, reply_of, shown_effects
from agentgraph.view.diagram import BOLD, Diagram, Marker, Marks, Note, Region, Tone
from agentgraph.view.status import NO_STANDINGS, Standings, Statuses, edge_of, node_of
from agentgraph.view.wording import counted, json_line, one_line, place, times

_SIDES: tuple[tuple[str, Tone], ...] = (("A", "first"), ("B", "second"))
_MOST_DIFFERENCES = 8
_MOST_NODES = 12
_CONTEXT = 20
_OF_A_MESSAGE = ("role", "text", "is_error", "images", "documents")
# Fields of an agent's state that have ids, hashes or counts of tokens, or that repeat its messages.
_BOOKKEEPING = {
    *("results", "approved", "edited", "remarks", "trusted", "window", "earlier_usage", "live"),
    *("thread", "heard", "replaced_calls", "front_end", "origin", "owner", "functions"),
    "is_screened",
}


class Difference(NamedTuple):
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


def _plain(value: Any) -> Any:
    """`value` with only what was said in its messages: no ids, and no provider's own parts."""
    if is_message(value):
        said = {name: value[name] for name in _OF_A_MESSAGE if value.get(name)}
        return {"text": "", **said, "tool_calls": _calls(value)}
    if isinstance(value, dict):
        return {name: _plain(part) for name, part in value.items()}
    return [_plain(item) for item in value] if isinstance(value, list) else value


def _calls(message: dict[str, Any]) -> list[dict[str, Any]]:
    calls = [{"name": c["name"], "arguments": c["arguments"]} for c in message["tool_calls"]]
    for call in calls:
        with suppress(ValueError, TypeError):
            call["arguments"] = json.loads(call["arguments"])
    return calls


def _state(scope: Scope, index: int) -> Any:
    """What counts in the state that a step was given."""
    state = scope.state_before(min(index, len(scope.steps)))
    hidden = _BOOKKEEPING if is_agent(scope.shape) else ()
    return _plain({name: part for name, part in state.items() if name not in hidden})


class Parting(NamedTuple):
    """Where two runs part, perhaps in a child. `trail` is the pair of children at each level down.

    `position` is the place of the pair of top steps, and `step` the index of A's step at the trail's end.
    A child that only one run called has None for its twin.
    """

    position: int
    trail: list[tuple[Scope | None, Scope | None]]
    step: int
    found: Sequence[Difference] = ()


_Found = tuple[int, list[Difference]]  # after the `seq` of what differs


class Comparison:
    """Two runs or two children, step against step. A's first `lead` steps are left out, or B's."""

    def __init__(self, first: Scope, second: Scope, lead: int = 0) -> None:
        self.scopes = first, second
        self.starts = min(max(lead, 0), len(first.steps)), min(max(-lead, 0), len(second.steps))
        self.steps = first.visits[self.starts[0] :], second.visits[self.starts[1] :]

    @classmethod
    def of_runs(cls, first: Record, second: Record) -> "Comparison":
        """Compare two runs. A fork is laid against the step that it was forked from."""
        return cls(first.top, second.top, _fork_step(second, first) - _fork_step(first, second))

    def states(self, one: int, other: int) -> list[Difference]:
        """How the states differ that A's and B's steps with these indexes were given."""
        return list(differences(_state(self.scopes[0], one), _state(self.scopes[1], other), []))

    @cached_property
    def inputs(self) -> list[Difference]:
        """How the states differ that the first pair of steps was given."""
        return self.states(*self.starts)

    @cached_property
    def first_act(self) -> Parting | None:
        """The first call, result, answer, edge or change of state that differs, at any depth."""
        return self._first_unlike(in_wording=False)

    @cached_property
    def first_wording(self) -> Parting | None:
        """The first prompt or reply that differs, unless that comes of an earlier act."""
        found, act = self._first_unlike(in_wording=True), self.first_act
        return found if found and not (act and self._when(act) < self._when(found)) else None

    def _when(self, parting: Parting) -> int:
        scope = parting.trail[-1][0] if parting.trail else self.scopes[0]
        assert scope is not None
        return scope.visits[parting.step].events

    def path_partings(self) -> list[Parting]:
        """Where the paths of two children first part, if that is no later, and then where these do."""
        ways = (
            [node_of(scope, s) if s is scope.current else edge_of(scope, s) for s in steps]
            for scope, steps in zip(self.scopes, self.steps, strict=True)
        )
        partings: list[Parting] = []
        for position, (way, other_way) in enumerate(zip_longest(*ways)):
            if way and other_way and not partings:
                partings = self._parting_children(position)
            if way != other_way:
                return [*partings, Parting(position, [], self.starts[0] + position)]
        return partings

    def _parting_children(self, position: int) -> list[Parting]:
        pair = [steps[position] for steps in self.steps]
        ones, others = ({(c.key, c.shape.name): c for c in step.children} for step in pair)
        for key in ones | others if pair[0].node == pair[1].node else ():
            one, other = ones.get(key), others.get(key)
            if one is None or other is None:
                return [Parting(position, [(one, other)], 0)]
            for inner in Comparison(one, other).path_partings():
                return [Parting(position, [(one, other), *inner.trail], inner.step)]
        return []

    def _first_unlike(self, in_wording: bool) -> Parting | None:
        """The first pair of steps that differ in wording or else in acts, or the child where they do."""
        for position, (step, twin) in enumerate(zip(*self.steps, strict=False)):
            own = [] if in_wording else _unlike_questions(step, twin) + _unpaired(step, twin)
            compare = _unlike_wording if in_wording else self._unlike_effects
            effects, others = ({e.key: e for e in shown_effects(s)} for s in (step, twin))
            for key, one in effects.items():
                if key in others:
                    own.append((one.seq, _below(["effects", key], compare(one, others[key]))))
            own = sorted((found for found in own if found[1]), key=itemgetter(0))
            children = {child.key: child for child in twin.children}
            for child in step.children:
                if (own and own[0][0] < child.seq) or child.key not in children:
                    continue
                below = Comparison(child, children[child.key])
                path: Path = ["children", child.key]
                if not in_wording and below.inputs:
                    own.insert(0, (child.seq, _below([*path, "input"], below.inputs)))
                elif inner := below._first_unlike(in_wording):
                    found = _below([*path, "steps", inner.position], inner.found)
                    return Parting(position, [below.scopes, *inner.trail], inner.step, found)
            found = [difference for _, some in own for difference in some]
            found += [] if in_wording else self._unlike_endings(step, twin)
            if found:
                return Parting(position, [], step.index, found)
        return None

    def _unlike_effects(self, one: Effect, other: Effect) -> list[Difference]:
        """How two calls differ, and what came of them. Of model calls, only the second counts."""
        found: list[Difference] = []
        is_same = one.digest == other.digest or (one.request and one.request == other.request)
        if not (_is_model(one) or (is_same and one.function == other.function)):
            found += _unlike_calls(*map(action_of_call, self.scopes, (one, other)))
        return [*found, *differences(_outcome(one), _outcome(other), [])]

    def _unlike_endings(self, step: Step, twin: Step) -> list[Difference]:
        """How two steps ended differently. Their changes of state count if the inputs were the same."""
        found = list(differences(_ending(step), _ending(twin), []))
        if not self.inputs and not identical(*map(_changes, self.scopes, (step, twin))):
            after = self.states(step.index + 1, twin.index + 1)
            found += _below(["state"], [d for d in after if _counts(self.scopes[0], d.path)])
        return found


def _unlike_wording(one: Effect, other: Effect) -> list[Difference]:
    """How two model calls differ in what was sent and what was said."""
    if not (_is_model(one) and _is_model(other)):
        return []
    # Writing out every request would cost its square, and those before were the same.
    is_added_to = all(isinstance(effect.base, Effect | None) for effect in (one, other))
    found: list[Difference] = []
    if one.digest != other.digest and not (
        is_added_to and _plain(one.patch) == _plain(other.patch)
    ):
        found += differences(_plain(one.arguments), _plain(other.arguments), ["arguments"])
    first, second = ((reply_of(effect) or {}).get("text", "") for effect in (one, other))
    return [*found, *differences(first, second, ["reply"])]


def _unlike_questions(step: Step, twin: Step) -> list[_Found]:
    """How two steps differ in what they asked, and in the answers."""
    found: list[_Found] = []
    for one, other in zip_longest(*(sorted(s.questions, key=_name_of) for s in (step, twin))):
        path: Path = ["questions", _name_of(one or other)]
        if one and other and _name_of(one) == _name_of(other):
            unlike = _unlike_calls(action_of_question(step, one), action_of_question(twin, other))
            first, second = (q.answer if q.answered else ABSENT for q in (one, other))
            unlike += differences(first, second, ["answer"])
            found.append((one.seq, _below(path, unlike)))
        else:
            prompts = [q.prompt or _name_of(q) if q else ABSENT for q in (one, other)]
            found.append(((one or other).seq, [Difference(path, *prompts)]))
    return found


def _unpaired(step: Step, twin: Step) -> list[_Found]:
    """The effects and children that only one of two steps has."""
    found: list[_Found] = []
    calls = [
        {("effects", e.key): (e.seq, e.name) for e in shown_effects(side)}
        | {("children", c.key): (c.seq, c.shape.name) for c in side.children}
        for side in (step, twin)
    ]
    for key in sorted(calls[0].keys() ^ calls[1].keys()):
        names = (side[key][1] if key in side else ABSENT for side in calls)
        seq, _ = calls[0].get(key) or calls[1][key]
        found.append((seq, [Difference(list(key), *names)]))
    return found


def _below(path: Path, found: Sequence[Difference]) -> list[Difference]:
    return [Difference([*path, *one.path], one.first, one.second) for one in found]


def _is_model(effect: Effect) -> bool:
    return effect.name == "model" and effect.idempotent


def _name_of(question: Question) -> str:
    return "front end" if question.key.startswith("front end ") else question.key  # then a call id


def _unlike_calls(one: Action, other: Action) -> list[Difference]:
    if one.name != other.name:
        return [Difference(["name"], one.name, other.name)]
    found = []
    for path in call_differences(one, other):
        if path:
            values = [_plain(value_at(action.arguments, path)) for action in (one, other)]
            path = path if one.kind == "question" else ["arguments", *path]
        else:
            values = [f"{a.holder or ''} {a.function}".strip() for a in (one, other)]
        found.append(Difference(path or ["function"], *values))
    return found


def _outcome(effect: Effect) -> dict[str, Any]:
    """What came of an effect. Of a model's reply, that is the calls that it asks for."""
    if reply := reply_of(effect):
        return {"calls": _calls(reply)}
    if effect.status == "done":
        return {"result": _plain(effect.result)}
    return {"error": str(effect.error)} if effect.error else {}


def _ending(step: Step) -> dict[str, Any]:
    return {
        "node": step.node,
        "races": {race.key: race.winner for race in step.races},
        "errors": [str(failure) for failure in [*step.failures, step.error] if failure],
        "edge": step.edge,
    }


def _counts(scope: Scope, path: Path) -> bool:
    """Whether a change of state is an act. A sub-agent's answer is, being the result of a call."""
    wording = ("messages",) if scope.number else ("messages", "answer")
    return not (path and is_agent(scope.shape) and (path[0] in _BOOKKEEPING or path[0] in wording))


def _changes(scope: Scope, step: Step) -> Any:
    return _plain([change for change in step.patch if _counts(scope, change["path"])])


def _fork_step(fork: Record, other: Record) -> int:
    """The step that `fork` began at, if it is a fork of `other` or of the same run as `other`."""
    parent, others = fork.start.parent, other.start.parent
    if parent is None or parent.step is None:
        return 0
    is_sibling = others is not None and others.step is not None and others.id == parent.id
    return parent.step if parent.id == other.id or is_sibling else 0


def diff_text(first: Record, second: Record, *, standings: Standings = NO_STANDINGS) -> str:
    """How two runs' inputs differ, the first step that differs, where their paths part, and their ends."""
    comparison, sections = Comparison.of_runs(first, second), []
    heading = [
        f"{name}  {one_line(f'{run.id} {run.top.shape.name}', 100)}: {Statuses(run, standings)}"
        for name, run in zip("AB", (first, second), strict=True)
    ]
    if inputs := _below(["state"], comparison.inputs):
        sections.append([f"The states differ going into {_step(comparison, 0)}:", *_list(inputs)])
    for parting, words in (
        (comparison.first_wording, "Their wording first differs"),
        (comparison.first_act, "They first act differently"),
    ):
        if parting:
            sections.append([f"{words} {_where(comparison, parting)}:", *_list(parting.found)])
    for parting in (partings := comparison.path_partings()):
        where = _where(comparison, parting, "at")
        sections.append([f"The paths part {where}:", *_ways_on(comparison, parting)])
    if sections and not partings:
        sections.append(["The paths are the same."])
    if ends := comparison.states(len(first.top.steps), len(second.top.steps)):
        sections.append(["The last states differ:", *_list(_below(["state"], ends))])
    same = ["The runs took the same path, with the same effects, answers and states."]
    return "\n\n".join("\n".join(lines) for lines in [heading, *(sections or [same])])


def _step(comparison: Comparison, position: int) -> str:
    one, other = (start + position for start in comparison.starts)
    number = f"step {one}" if one == other else f"step {one} of A and step {other} of B"
    nodes = {steps[position].node for steps in comparison.steps if position < len(steps)}
    return f"{number} ({one_line(nodes.pop(), 60)})" if len(nodes) == 1 else number


def _where(comparison: Comparison, parting: Parting, preposition: str = "in") -> str:
    step = _step(comparison, parting.position)
    keys = " > ".join(one_line(next(filter(None, pair)).key, 40) for pair in parting.trail)
    return f"inside {keys}, which {step} calls" if parting.trail else f"{preposition} {step}"


def _list(found: Sequence[Difference]) -> Iterator[str]:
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


def _ways_on(comparison: Comparison, parting: Parting) -> Iterator[str]:
    """A line each for the paths that A and B take from where they part."""
    scopes = parting.trail[-1] if parting.trail else comparison.scopes
    for name, scope, start in zip("AB", scopes, comparison.starts, strict=True):
        if scope is None:
            yield f"  {name}  (not called)"
            continue
        rest, way = scope.visits[parting.step if parting.trail else start + parting.position :], ""
        for step in rest[:_MOST_NODES]:
            arrow = f"--{one_line(step.edge, 40)}-->" if step.edge else "-->"
            way += f"{one_line(step.node, 40)} "
            way += "(unfinished) " if step is scope.current else f"{arrow} "
        if len(rest) > _MOST_NODES:
            way += f"and {counted(len(rest) - _MOST_NODES, 'more step')}"
        elif scope.current is None:
            way += "END"
        yield f"  {name}  {way.rstrip()}"


class _DiffMarker(Marker):
    def __init__(self, notes: dict[tuple[Region, str], str]) -> None:
        self._notes = notes

    def node(self, region: Region, name: str) -> Marks:
        visits = [side.nodes[name] for side in region.sides]
        marks = _marks([times(v.count) if v.count else "" for v in visits])
        for (side, _), visit in zip(_SIDES, visits, strict=True):
            marks.notes += (Note(f"{side} {status} here", status) for status in visit.stops)
        if text := self._notes.get((region, name)):
            marks.tone = "paused"
            marks.notes.append(Note(text, "paused"))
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
    region, comparison = Region(first.top.shape), Comparison.of_runs(first, second)
    region.include(second.top.shape)
    sides = Statuses(first, standings), Statuses(second, standings)
    region.add(sides[0], 0).add(sides[1], 1)
    caption, notes = "the paths are the same", {}
    if unlike := comparison.first_act or comparison.first_wording:
        caption += f", but they first differ {_where(comparison, unlike)}"
        notes[_box(region, comparison, unlike)] = "the first difference is here"
    elif comparison.inputs and comparison.steps[0]:
        caption += ", but the inputs differ"
        notes[region, node_of(first.top, comparison.steps[0][0])] = "the inputs differ"
    if partings := comparison.path_partings():
        caption = f"the paths part {_where(comparison, partings[0], 'at')}"
        notes[_box(region, comparison, partings[0])] = "the paths part here"
    badges = [
        Note(f"{name} {side.record.id[:8]} {side.condition}", tone)
        for (name, tone), side in zip(_SIDES, sides, strict=True)
    ]
    return Diagram(_DiffMarker(notes).group(region), badges, caption)


def _box(region: Region, comparison: Comparison, parting: Parting) -> tuple[Region, str]:
    """The node in which two runs part, or the one from which only one run calls a child."""
    caller = comparison.scopes[0]
    for one, other in parting.trail:
        called = one or other
        assert called is not None
        if one is None or other is None:
            return region, called.route[-2]
        region = region.child(node_of(caller, caller.visits[one.address[-1][0]]), one)
        caller = one
    return region, node_of(caller, caller.visits[min(parting.step, len(caller.visits) - 1)])
