"""Running a child graph inside its parent's journal."""

from typing import Any

from agentgraph.engine.attempt import Attempt
from agentgraph.engine.drift import carry_over, catch_up
from agentgraph.engine.signals import Halt
from agentgraph.engine.trail import drift
from agentgraph.errors import DriftError
from agentgraph.graph.plan import Plan
from agentgraph.journal.events import ChildStarted
from agentgraph.journal.steps import Scope
from agentgraph.state.patch import whole
from agentgraph.state.values import clone

MAX_NESTING = 20


async def call_child(attempt: Attempt, key: str, plan: Plan, given: Any, deps: Any) -> Any:
    """The child's final state. A child that began earlier goes on from where it was."""
    execution, writer = attempt.execution, attempt.execution.writer
    if len(attempt.scope.address) >= MAX_NESTING:
        attempt.misuse(
            f"calls graphs more than {MAX_NESTING} deep. End the recursion sooner, or loop."
        )
    state, document = plan.drafts.adopt(given)
    try:
        if scope := _earlier_call(attempt, key, plan, given, state):
            state, change = catch_up(plan, scope, writer.run_id, deps)
            if change:
                writer.add(change)
    except DriftError as error:
        raise Halt(error) from None
    if scope is None:
        if passed := attempt.passed_over():
            problem = f"begins the child {key!r} without coming to {passed}, as it did before"
            raise Halt(drift(attempt.step.node, problem))
        number = len(writer.record.scopes)
        first_use = execution.shapes.setdefault(id(plan.shape), (number, plan.shape))[0]
        shape = plan.shape if first_use == number else first_use
        patch, aside = whole(document), attempt.aside()
        attempt.add(ChildStarted(key=key, child=number, shape=shape, patch=patch, aside=aside))
        scope = writer.record.scopes[number]
        await writer.flush()
    elif scope.current and (failure := scope.current.activity.gave_up):
        raise failure.rebuild()  # like an effect, it runs again only by a retry or `recover`
    await execution.advance(plan, scope, state, deps)
    return plan.drafts.whole.decode(scope.state)


def _earlier_call(attempt: Attempt, key: str, plan: Plan, given: Any, state: Any) -> Scope | None:
    """The child of this visit that has this key and was given this state."""
    activity = attempt.step.activity
    if not (earlier := activity.children.get(key)):
        return None
    for child in reversed(earlier):
        recorded = child.prologues[0][0]["value"]
        shape = child.first_shape or child.shape
        then, _, _ = carry_over(plan, shape, recorded, attempt.execution.writer.run_id)
        if all(
            getattr(then, name) == getattr(state, name) for name in _chosen(given) & recorded.keys()
        ):
            return child
    # A retry may choose another state. A node that is merely replayed would do the work twice.
    for child in (child for child in earlier if child.attempt == activity.retries):
        for step in (step for scope in child.walk() for step in scope.visits):
            for effect in (effect for effect in step.effects if not effect.idempotent):
                raise DriftError(
                    f"{attempt.step.node} gives its child {key!r} another state than before, and "
                    f"that child has already run the effect {effect.key!r}. Compute the child's state "
                    "the same way each time (take times and random values from an effect), then recover."
                )
    return None


def _chosen(given: Any) -> set[str]:
    """The fields that the caller set or edited. A random default leaves it the same call."""
    if isinstance(given, dict):
        return set(given)
    return given.model_fields_set | {  # type: ignore[no-any-return]
        name
        for name, field in type(given).model_fields.items()
        if clone(value := getattr(given, name)) is not value
        and value != field.get_default(call_default_factory=True, validated_data=vars(given))
    }
