"""Running a child graph inside its parent's journal."""

from typing import Any

from agentgraph.errors import DriftError
from agentgraph.graph.plan import Plan
from agentgraph.journal.events import ChildStarted
from agentgraph.runtime.arguments import digest_of
from agentgraph.runtime.attempt import Attempt
from agentgraph.runtime.drift import catch_up
from agentgraph.runtime.signals import Halt
from agentgraph.state.patch import Patch

MAX_NESTING = 20


async def call_child(attempt: Attempt, key: str, plan: Plan, given: Any, deps: Any) -> Any:
    """The child's final state. A child that began earlier goes on from where it was."""
    execution, activity = attempt.execution, attempt.step.activity
    if len(attempt.track.address) >= MAX_NESTING:
        attempt.misuse(
            f"calls graphs more than {MAX_NESTING} deep. End the recursion sooner, or loop."
        )
    state, document = plan.drafts.adopt(given)
    # Only what the caller set, so that a new field or a random default leaves it the same call.
    chosen = given.keys() if isinstance(given, dict) else given.model_fields_set
    digest = digest_of({name: value for name, value in document.items() if name in chosen})
    if track := activity.children.get((key, digest)):
        try:
            state, change = catch_up(plan, track, execution.writer.run_id)
        except DriftError as error:
            raise Halt(error) from None
        if change:
            execution.writer.add(change)
    else:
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
