"""Running a child graph inside its parent's journal."""

from typing import Any

from agentgraph.errors import DriftError
from agentgraph.graph.plan import Plan
from agentgraph.journal.events import ChildStarted
from agentgraph.runtime.attempt import Attempt
from agentgraph.runtime.drift import catch_up
from agentgraph.runtime.forms import digest_of
from agentgraph.runtime.signals import Halt
from agentgraph.state.patch import Patch
from agentgraph.state.values import clone

MAX_NESTING = 20


async def call_child(attempt: Attempt, key: str, plan: Plan, given: Any, deps: Any) -> Any:
    """The child's final state. A child that began earlier goes on from where it was."""
    execution, activity = attempt.execution, attempt.step.activity
    if len(attempt.track.address) >= MAX_NESTING:
        attempt.misuse(
            f"calls graphs more than {MAX_NESTING} deep. End the recursion sooner, or loop."
        )
    state, document = plan.drafts.adopt(given)
    digest = digest_of({name: document[name] for name in _chosen(given) & document.keys()})
    if track := activity.children.get((key, digest)):
        try:
            state, change = catch_up(plan, track, execution.writer.run_id, deps)
        except DriftError as error:
            raise Halt(error) from None
        if change:
            execution.writer.add(change)
    else:
        _refuse_repeat(attempt, key)
        record = execution.writer.record
        scope = len(record.tracks)
        first_use = execution.shapes.setdefault(id(plan.shape), (scope, plan.shape))[0]
        shape = plan.shape if first_use == scope else first_use
        patch: Patch = [{"op": "set", "path": [], "value": document}]
        attempt.add(ChildStarted(key=key, digest=digest, child=scope, shape=shape, patch=patch))
        track = record.tracks[scope]
        await execution.writer.flush()
    await execution.advance(plan, track, state, deps)
    return plan.drafts.whole.decode(track.state)


def _chosen(given: Any) -> set[str]:
    """The fields that the caller set or edited. A new field or a random default is the same call."""
    if isinstance(given, dict):
        return set(given)
    return given.model_fields_set | {  # type: ignore[no-any-return]
        name
        for name, field in type(given).model_fields.items()
        if clone(value := getattr(given, name)) is not value
        and value != field.get_default(call_default_factory=True, validated_data=vars(given))
    }


def _refuse_repeat(attempt: Attempt, key: str) -> None:
    """A replayed node that gives a child another state would have it do its work a second time."""
    activity = attempt.step.activity
    for (earlier_key, _), child in activity.children.items() if key in activity.child_keys else ():
        if earlier_key != key or child.attempt != activity.retries:
            continue
        for step in (step for track in child.walk() for step in track.visits):
            for effect in (effect for effect in step.effects if not effect.idempotent):
                problem = (
                    f"{attempt.step.node} gives its child {key!r} another state than before, and that "
                    f"child has already run the effect {effect.key!r}. Compute the child's state "
                    "the same way each time (take times and random values from an effect), then recover."
                )
                raise Halt(DriftError(problem))
