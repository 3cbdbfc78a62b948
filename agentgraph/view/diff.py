"""Where two runs part, as text and as a diagram. The runs are called A and B.

What runs did is compared as a backtest compares it, and apart from the wording of prompts and
replies. Call ids, idempotency keys and an agent's bookkeeping never count.
"""

import json
import os.path
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from itertools import zip_longest
from typing import Any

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
from agentgraph.view.status import (
    NO_STANDINGS,
    Standings,
    condition_of,
    edge_of,
    node_of,
    status_line,
)
from agentgraph.view.wording import counted, json_line, one_line, place, times

_OF_A_MESSAGE = ("role", "text", "is_error", "images", "documents")
# Fields of an agent's state that have ids, hashes or counts of tokens, or that repeat its messages.
_BOOKKEEPING = {
    *("results", "approved", "edited", "remarks", "trusted", "window", "earlier_usage", "live"),
    *("thread", "heard", "replaced_calls", "front_end", "origin", "owner", "functions"),
    "is_screened",
}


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


@dataclass(frozen=True, slots=True)
class Parting:
    """Where two runs part, perhaps in a child. `trail` is the pair of children at each level down.

    `position` is the place of the pair of top steps that called it, and `index` that of the child's.
    A child that only one run called has None for its twin.
    """

    position: int
    trail: list[tuple[Scope | None, Scope | None]]
    index: int
    found: Sequence[Difference] = ()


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
            _state(scope, start + position)
            for scope, start in zip(self.scopes, self.starts, strict=True)
        )
        return list(differences(first, second, ["state"]))

    def fork_in_path(self) -> int | None:
        """The position of the first pair of steps that are not in one node, leaving by one edge."""
        return _first_other_way(self.scopes, self.steps)

    def fork_in_children(self) -> Parting | None:
        """The first place inside a child at which the paths part, unless the runs' own part earlier."""
        return _parting_below(self.scopes, self.steps)

    @cached_property
    def first_act(self) -> Parting | None:
        """The first call, result, answer, edge or change of state that differs, at any depth."""
        return _first_unlike(self.scopes, self.steps, _Acts(same_input=not self.states(0)))

    @cached_property
    def first_wording(self) -> Parting | None:
        """The first prompt or reply that differs, unless that comes of an earlier act."""
        found, act = _first_unlike(self.scopes, self.steps, _Wording()), self.first_act
        return found if found and not (act and self._when(act) < self._when(found)) else None

    def _when(self, parting: Parting) -> int:
        scope = parting.trail[-1][0] if parting.trail else self.scopes[0]
        assert scope is not None
        return scope.visits[parting.index].events


class _Wording:
    """Compares what models were sent and what they said."""

    def effects(self, scopes: Sequence[Scope], one: Effect, other: Effect) -> list[Difference]:
        if not (_is_model(one) and _is_model(other)):
            return []
        # Writing out every request would cost its square, and those before were the same.
        is_added_to = all(isinstance(effect.base, Effect | None) for effect in (one, other))
        is_same = one.digest == other.digest or (
            is_added_to and _plain(one.patch) == _plain(other.patch)
        )
        sent = (
            ()
            if is_same
            else differences(_plain(one.arguments), _plain(other.arguments), ["arguments"])
        )
        texts = [(reply_of(effect) or {}).get("text", "") for effect in (one, other)]
        return [*sent, *differences(texts[0], texts[1], ["reply"])]

    def others(self, scopes: Sequence[Scope], steps: Sequence[Step]) -> list["_Found"]:
        return []

    def outcomes(self, scopes: Sequence[Scope], steps: Sequence[Step]) -> list[Difference]:
        return []


_Found = tuple[int, list[Difference]]  # after the `seq` of what differs


@dataclass(frozen=True)
class _Acts:
    """Compares all else. States count only if the runs had the `same_input`."""

    same_input: bool

    def effects(self, scopes: Sequence[Scope], one: Effect, other: Effect) -> list[Difference]:
        found: list[Difference] = []
        is_same = one.digest == other.digest or (one.request and one.request == other.request)
        if not (_is_model(one) or (is_same and one.function == other.function)):
            found += _unlike_calls(action_of_call(scopes[0], one), action_of_call(scopes[1], other))
        return [*found, *differences(_outcome(one), _outcome(other), [])]

    def others(self, scopes: Sequence[Scope], steps: Sequence[Step]) -> list[_Found]:
        """Questions that differ, and the effects and children that only one of the steps has."""
        found: list[_Found] = []
        for one, other in zip_longest(*(sorted(s.questions, key=_name_of) for s in steps)):
            path: Path = ["questions", _name_of(one or other)]
            if one and other and _name_of(one) == _name_of(other):
                asked = action_of_question(steps[0], one), action_of_question(steps[1], other)
                answers = (
                    one.answer if one.answered else ABSENT,
                    other.answer if other.answered else ABSENT,
                )
                unlike = [*_unlike_calls(*asked), *differences(*answers, ["answer"])]
                found.append((one.seq, _below(path, unlike)))
            else:
                prompts = [q.prompt or _name_of(q) if q else ABSENT for q in (one, other)]
                found.append(((one or other).seq, [Difference(path, *prompts)]))
        calls = [
            {("effects", e.key): (e.seq, e.name) for e in shown_effects(step)}
            | {("children", c.key): (c.seq, c.shape.name) for c in step.children}
            for step in steps
        ]
        for key in calls[0].keys() ^ calls[1].keys():
            names = (side[key][1] if key in side else ABSENT for side in calls)
            seq, _ = calls[0].get(key) or calls[1][key]
            found.append((seq, [Difference(list(key), *names)]))
        return found

    def outcomes(self, scopes: Sequence[Scope], steps: Sequence[Step]) -> list[Difference]:
        found = list(differences(_ending(steps[0]), _ending(steps[1]), []))
        sides = list(zip(scopes, steps, strict=True))
        if self.same_input and not identical(*(_changes(*side) for side in sides)):
            first, second = (_state(scope, step.index + 1) for scope, step in sides)
            found += (
                d for d in differences(first, second, ["state"]) if _counts(scopes[0], d.path[1:])
            )
        return found


def _first_unlike(
    scopes: Sequence[Scope], steps: Sequence[list[Step]], judge: _Acts | _Wording
) -> Parting | None:
    """The first pair of steps in which `judge` finds differences, or the child in which they begin."""
    for position, pair in enumerate(zip(*steps, strict=False)):
        own, inner = judge.others(scopes, pair), None
        effects = {effect.key: effect for effect in shown_effects(pair[1])}
        for key, one in {effect.key: effect for effect in shown_effects(pair[0])}.items():
            if key in effects:
                own.append(
                    (one.seq, _below(["effects", key], judge.effects(scopes, one, effects[key])))
                )
        own = sorted((found for found in own if found[1]), key=lambda found: found[0])
        children = {child.key: child for child in pair[1].children}
        for child in pair[0].children:
            if (own and own[0][0] < child.seq) or (twin := children.get(child.key)) is None:
                continue
            path: Path = ["children", child.key]
            given = differences(_state(child, 0), _state(twin, 0), [*path, "input"])
            if isinstance(judge, _Acts) and (inputs := list(given)):
                own.insert(0, (child.seq, inputs))
            elif inner := _first_unlike(
                (child, twin),
                (child.visits, twin.visits),
                judge if isinstance(judge, _Wording) else _Acts(True),
            ):
                found = _below([*path, "steps", inner.position], inner.found)
                return Parting(position, [(child, twin), *inner.trail], inner.index, found)
        if found := [*(d for _, some in own for d in some), *judge.outcomes(scopes, pair)]:
            return Parting(position, [], pair[0].index, found)
    return None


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
        if not path:
            found.append(
                Difference(
                    ["function"], *(f"{a.holder or ''} {a.function}".strip() for a in (one, other))
                )
            )
        else:
            values = (_plain(value_at(action.arguments, path)) for action in (one, other))
            found.append(Difference([*["arguments"] * (one.kind != "question"), *path], *values))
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
    for parting, words in (
        (comparison.first_wording, "Their wording first differs"),
        (comparison.first_act, "They first act differently"),
    ):
        if parting:
            sections.append([f"{words} {_where(comparison, parting)}:", *_list(parting.found)])
    if inner := comparison.fork_in_children():
        scopes = inner.trail[-1]
        ways = _rest(scopes, [scope.visits if scope else [] for scope in scopes], inner.index)
        sections.append([f"The paths part {_inside(comparison, inner)}:", *ways])
    if (fork := comparison.fork_in_path()) is not None:
        ways = _rest(comparison.scopes, comparison.steps, fork)
        sections.append([f"The paths part at {_step(comparison, fork)}:", *ways])
    elif sections and not inner:
        sections.append(["The paths are the same."])
    last = [_state(record.top, len(record.top.steps)) for record in (first, second)]
    if ends := list(differences(last[0], last[1], ["state"])):
        sections.append(["The last states differ:", *_list(ends)])
    same = ["The runs took the same path, with the same effects, answers and states."]
    return "\n\n".join("\n".join(lines) for lines in [heading, *(sections or [same])])


def _step(comparison: Comparison, position: int) -> str:
    one, other = (start + position for start in comparison.starts)
    number = f"step {one}" if one == other else f"step {one} of A and step {other} of B"
    nodes = {steps[position].node for steps in comparison.steps if position < len(steps)}
    return f"{number} ({one_line(nodes.pop(), 60)})" if len(nodes) == 1 else number


def _where(comparison: Comparison, parting: Parting) -> str:
    if parting.trail:
        return _inside(comparison, parting)
    return f"in {_step(comparison, parting.position)}"


def _inside(comparison: Comparison, parting: Parting) -> str:
    keys = " > ".join(one_line(next(filter(None, pair)).key, 40) for pair in parting.trail)
    return f"inside {keys}, which {_step(comparison, parting.position)} calls"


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
    region, comparison = Region(first.top.shape), Comparison(first, second)
    region.include(second.top.shape)
    region.add(first, 0, standings).add(second, 1, standings)
    caption, notes = "the paths are the same", {}
    if unlike := comparison.first_act or comparison.first_wording:
        caption += f", but they first differ {_where(comparison, unlike)}"
        notes[_box(region, comparison, unlike)] = "the first difference is here"
    elif comparison.states(0) and comparison.steps[0]:
        caption += ", but the inputs differ"
        notes[region, node_of(first.top, comparison.steps[0][0])] = "the inputs differ"
    if inner := comparison.fork_in_children():
        caption = f"the paths part {_inside(comparison, inner)}"
        notes[_box(region, comparison, inner)] = "the paths part here"
    elif (position := comparison.fork_in_path()) is not None:
        caption = f"the paths part at {_step(comparison, position)}"
        if position < len(comparison.steps[0]):
            notes[region, node_of(first.top, comparison.steps[0][position])] = "the paths part here"
    badges = [
        Note(f"{name} {record.id[:8]} {condition_of(record, standings)}", tone)
        for (name, tone), record in zip(_SIDES, (first, second), strict=True)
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
    return region, node_of(caller, caller.visits[min(parting.index, len(caller.visits) - 1)])
