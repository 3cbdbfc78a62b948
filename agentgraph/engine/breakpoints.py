"""A breakpoint: a question before a node, whose answer may change the state."""

from typing import Any

from agentgraph.engine.forms import digest_of
from agentgraph.engine.session import Session
from agentgraph.engine.waits import put, settle
from agentgraph.graph.plan import Plan
from agentgraph.journal.events import QuestionAsked, StateChanged
from agentgraph.journal.steps import Scope, Step
from agentgraph.state.details import with_details
from agentgraph.state.patch import diff

_SCHEMA = {"anyOf": [{"const": True, "type": "boolean"}, {"type": "object"}]}


async def pause_before(session: Session, plan: Plan, scope: Scope, step: Step, state: Any) -> Any:
    """The state to give the node, once a person has said to go on."""
    id, codec = digest_of(session.run_id, step.index, "breakpoint")[:12], plan.drafts.whole
    if (asked := session.record.questions.get(id)) and asked.seq < step.events:
        return state  # its changes are made

    def changed(answer: Any, details: Any) -> tuple[Any, Any]:
        changes = {} if answer is True else answer
        kept = {key: part for key, part in scope.details.items() if key[1:] not in changes}
        return plan.drafts.adopt(with_details(codec.decode(scope.state | changes, kept), details))

    prompt = f"Go on to {step.node}? Answer true, or an object of the fields to change first."
    event = QuestionAsked(
        id=id, key=step.node, prompt=prompt, about=None, schema=_SCHEMA, waits_for="breakpoint"
    )
    after, document = await settle(session, scope, await put(session, scope, event), changed)
    details = plan.drafts.detail_changes(state, after, scope.details)
    session.add(StateChanged(patch=list(diff(scope.state, document, [])), details=details))
    return after
