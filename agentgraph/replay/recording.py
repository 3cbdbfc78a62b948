"""A recorded run, read in the terms of today's code."""

from dataclasses import replace
from math import inf
from typing import Any

from agentgraph.engine.drift import carry_over
from agentgraph.graph.plan import Plan
from agentgraph.graph.shape import Shape
from agentgraph.journal.events import CodeChanged
from agentgraph.journal.failure import Failure
from agentgraph.journal.fold import Record
from agentgraph.journal.steps import Effect, Scope, Step
from agentgraph.state.patch import apply


class Recording:
    """A `scope` of `record`, by default its own, with the migrations of `plan` applied."""

    def __init__(self, record: Record, plan: Plan, scope: Scope | None = None) -> None:
        self.plan = plan
        self.scope = scope = scope or record.top
        self._id = record.id
        self._code_changes = [
            event
            for event in (record.events if scope.first_shape else ())
            if isinstance(event, CodeChanged) and event.scope == scope.number
        ]

    def step(self, index: int) -> Step | None:
        """The visit with this index, if the recording has it."""
        steps = self.scope.steps
        if index == len(steps):
            return self.scope.current
        return steps[index] if index < len(steps) else None

    def _shape_at(self, step: Step) -> Shape:
        end = later.events if (later := self.step(step.index + 1)) else inf
        shapes = [change.shape for change in self._code_changes if change.seq < end]
        return shapes[-1] if shapes else self.scope.first_shape or self.scope.shape

    def name(self, step: Step, node: str | None) -> str | None:
        """Today's name for a node that `step` names."""
        if self.plan.migrations:
            for migration in self.plan.migrations[self._shape_at(step).version :]:
                node = node and (migration.nodes.get(node) or node)
        return node

    def is_migrated(self, step: Step) -> bool:
        """Whether the graph has gained a migration since `step`."""
        return self._shape_at(step).version != self.plan.shape.version

    def stored(self, step: Step, is_after: bool = False) -> dict[str, Any]:
        """The JSON that `step` was given, or that it left before any migration that came next."""
        state: dict[str, Any] = apply(
            self.scope.state_before(step.index), step.patch if is_after else []
        )
        return state

    def state(
        self, step: Step, is_after: bool = False, stored: dict[str, Any] | None = None
    ) -> tuple[Any, dict[str, Any]]:
        """What is `stored` for `step` as today's model, and as its JSON."""
        # Without nodes, since one that is gone matters only if the run comes to it.
        shape = replace(self._shape_at(step), nodes=())
        details = self.scope.details_before(step.index + is_after)
        stored = stored or self.stored(step, is_after)
        state, document, _ = carry_over(self.plan, shape, stored, self._id, details)
        return state, document


def retried_errors(record: Record, scope: Scope, step: Step, effect: Effect) -> list[Failure]:
    """What an effect raised before its last outcome, unless it took a `recover` to get past."""
    if not effect.errors:
        return []
    own = record.top.visits[scope.address[0][0]] if scope.address else step
    if own.activity.recoveries:
        return []
    return effect.errors[:-1] if effect.status == "failed" else effect.errors
