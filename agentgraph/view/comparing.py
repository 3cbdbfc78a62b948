"""Finding where two runs part."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import zip_longest
from typing import Any

from agentgraph.journal.fold import Record
from agentgraph.journal.steps import Effect, Scope, Step
from agentgraph.state.patch import Path, identical
from agentgraph.view.facts import edge_of, node_of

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
        """The first place inside a child at which the paths part, before or where the runs' own do."""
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
