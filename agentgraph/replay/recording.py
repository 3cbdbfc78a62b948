"""A recorded run, read in the terms of today's code."""

from dataclasses import replace
from typing import Any

from agentgraph.engine.drift import carry_over
from agentgraph.graph.plan import Plan
from agentgraph.graph.shape import Shape
from agentgraph.journal.events import CodeChanged, EffectFailed, EffectFinished
from agentgraph.journal.failure import Failure
from agentgraph.journal.fold import Record
from agentgraph.journal.steps import Effect, Scope, Step
from agentgraph.state.patch import apply


class Recording:
    """`record` with the migrations of `plan` applied to its node names and states."""

    def __init__(self, record: Record, plan: Plan) -> None:
        self.record = record
        self.plan = plan
        self._code_changes = [
            e for e in record.events if isinstance(e, CodeChanged) and not e.scope
        ]
        self._endings: dict[tuple[int, str, str], list[int]] = {}
        for event in record.events:
            if isinstance(event, EffectFinished | EffectFailed):
                self._endings.setdefault((event.scope, event.key, event.digest), []).append(
                    event.seq
                )

    def _shape_at(self, step: Step) -> Shape:
        visits = self.record.top.visits
        end = visits[step.index + 1].events if step is not visits[-1] else len(self.record.events)
        shapes = [change.shape for change in self._code_changes if change.seq < end]
        return shapes[-1] if shapes else self.record.start.shape

    def name(self, step: Step, node: str | None) -> str | None:
        """Today's name for a node that the run's own `step` names."""
        if self.plan.migrations:
            for migration in self.plan.migrations[self._shape_at(step).version :]:
                node = node and (migration.nodes.get(node) or node)
        return node

    def is_migrated(self, step: Step) -> bool:
        """Whether the graph has gained a migration since `step`."""
        return self._shape_at(step).version != self.plan.shape.version

    def state(
        self, step: Step, stored: dict[str, Any], is_after: bool = False
    ) -> tuple[Any, dict[str, Any]]:
        """A state from the time of `step` as today's model, and as its JSON."""
        # Without nodes, since one that is gone matters only if the run comes to it.
        shape = replace(self._shape_at(step), nodes=())
        details = self.record.top.details_before(step.index + is_after)
        state, document, _ = carry_over(self.plan, shape, stored, self.record.id, details)
        return state, document

    def retried_errors(self, scope: Scope, step: Step, effect: Effect) -> list[Failure]:
        """What an effect raised before its last outcome, unless it took a `recover` to get past."""
        own = self.record.top.visits[scope.address[0][0]] if scope.address else step
        if own.activity.recoveries:
            return []
        return effect.errors[:-1] if effect.status == "failed" else effect.errors

    def place(self, scope: Scope, effect: Effect, call: int) -> int:
        """Where in the journal a call of an effect ended. One that was cut off comes last."""
        endings = self._endings.get((scope.number, effect.key, effect.digest), [])
        if effect.status == "started" and call >= len(effect.errors):
            return len(self.record.events)
        return endings[min(call, len(endings) - 1)]


def state_after(scope: Scope, step: Step) -> dict[str, Any]:
    """The JSON that `step` left, before any migration that came next."""
    return apply(scope.state_before(step.index), step.patch)  # type: ignore[no-any-return]
