"""Making a stopped run's history one that a provider accepts.

Every call gets a result, and what the provider refused is marked so that it is not sent again.
"""

import time
from collections.abc import Mapping, Sequence
from typing import Any

from pydantic_core import to_json

from agentgraph.agent.approving import DENIED, TOO_LATE
from agentgraph.agent.middleware import FAILED_IN
from agentgraph.agent.pending_call import keyed
from agentgraph.agent.state import AgentState
from agentgraph.agent.tool_calls import (
    already_made,
    observe,
    record_failure,
    record_result,
)
from agentgraph.agent.window import TOO_LONG, with_send_limit
from agentgraph.api.run import Run
from agentgraph.errors import RefusedError, StateError, TokenLimitError
from agentgraph.journal.steps import Effect, Step
from agentgraph.models import Message
from agentgraph.models.messages import history_problem
from agentgraph.support.agent_keys import HAND_OVER
from agentgraph.tools.graphs import result_in
from agentgraph.tools.results import ToolResult

LIST_WITHDRAWN = "list_withdrawn_calls"
"""The call that a thread makes up, to give the model what replaced turns did as a tool's result."""
NOTED = "[I will not repeat those calls.]"
"""The reply that ends that round. With a round left open, Claude on a budget could not think."""
_INTERRUPTED = "This call was interrupted. It may or may not have taken effect."
_UNCHECKED = "This call ran. Its result is left out, since the run stopped before it was checked."
_BAD_REQUEST = (400, 413, 415, 422)
_UNREADABLE = ("unsupported_document", "unsupported_image", TOO_LONG)
_FILTERED = (
    "refusal",
    "content_filter",
    "content_policy_violation",
    "invalid_prompt",
    "data_inspection_failed",
)
_MODEL_ERRORS = {"agentgraph.errors.ModelError", "agentgraph.errors.TokenLimitError"}
_REFUSED_TWICE = (
    "{} has refused two turns in a row. If it objects to an earlier message, it will refuse all. "
    "Have it take that message out of the request, or replace= that turn, or begin a new conversation."
)
_NO_TOKENS_FOR_SUMMARY = (
    "This run had to summarize older messages first. Later turns must too, so they may all stop "
    "here until you raise the ceiling or leave out summarize=True."
)
_KEPT_CHARACTERS = 1000  # of a message that may be why a request was rejected
_OPEN = {
    "paused": "This call is waiting for a person's approval. It may still run, so do not repeat it.",
    "waiting": "This call has not finished yet. Do not repeat it.",
}


def check_history(messages: Sequence[Any]) -> None:
    """Raise unless a provider would accept these messages."""
    for message in messages:
        if not isinstance(message, Message):
            raise StateError(
                f"The history holds a {type(message).__name__}. Use Message(role=..., text=...)."
            )
    if problem := history_problem(messages):
        raise StateError(
            f"No provider would accept this history: {problem}. Mend agent.messages, or reset it."
        )


def is_open(run: Run[Any]) -> bool:
    """Whether a run is paused or waiting, and so may yet go on."""
    return run.status in _OPEN


def closed_state(run: Run[AgentState], history: Sequence[Message] = ()) -> AgentState:
    """A copy of the run's state in which every call has a result: its real one, if it got that far.

    Given the `history` that the run began with, it need not decode those messages again.
    """
    if not (history and _has_only_added_messages(run)):
        return close(run.state_before(len(run.steps)), run)
    data = run.record.top.state
    state = state_from(data | {"messages": data["messages"][len(history) :]})
    state.messages[:0] = history
    return close(state, run)


def _has_only_added_messages(run: Run[Any]) -> bool:
    return len(run.record.top.prologues) == 1 and all(
        (change["op"], change["path"]) == ("append", ["messages"])
        for step in run.steps
        for change in step.patch
        if change["path"][:1] in ([], ["messages"])
    )


def state_from(data: dict[str, Any]) -> AgentState:
    """The fields of `AgentState` in a state's JSON, whatever subclass wrote it."""
    return AgentState.model_validate_json(
        to_json({name: data[name] for name in data.keys() & AgentState.model_fields})
    )


def close(state: AgentState, run: Run[Any]) -> AgentState:
    """Edit `state`, the last of `run`, so that a later run can go on from it.

    Every call gets a result, a reply that was cut off is kept, messages that were refused are
    marked, and tools in doubt are noted.
    """
    current = run.current
    if current and state.calls:
        _answer_calls(state, current, run.status)
    elif state.calls:  # a node has ended the run in mid-round
        observe(state)
    elif current and run.status == "cancelled" and (said := _cut_off_text(current)):
        state.messages.append(Message(role="assistant", text=said))
    messages, error = state.messages, _last_error(run)
    hold_back(messages, len(messages) - (run.status == "done"), error)
    # A filter may object to a query only once it sees where that leads.
    for index in range(state.first, len(messages)) if is_filtered(error) else ():
        if messages[index].role == "user":
            messages[index] = with_send_limit(messages[index], 0)
    doubts, weighed = {effect.name for effect in run.in_doubt}, set[str]()
    for step in [*run.steps, *filter(None, [current])]:
        for child in step.children:
            done = child.binding_effects()
            if not _is_act(step):  # which has kept its own account
                weighed |= {effect.name for effect in done}
            # To call one that was stopped halfway would be to do its first half again.
            elif any(effect.in_doubt for effect in done) or (
                done and step is current and child.current
            ):
                doubts.add(child.key.partition(":")[0])
    state.doubts = sorted({*state.doubts} - weighed | doubts)
    return state


def _is_act(step: Step) -> bool:
    return step.node.rpartition(".")[2] == "act"


def is_rejection(error: Mapping[str, Any]) -> bool:
    """Whether an error with these attributes rejects a request for its content, and so would again."""
    code = error.get("code")
    is_bad = error.get("status") in _BAD_REQUEST or code in _UNREADABLE or code in _FILTERED
    return is_bad and code != "insufficient_quota"


def is_filtered(error: Mapping[str, Any]) -> bool:
    """Whether an error with these attributes comes from a content filter."""
    return error.get("code") in _FILTERED


def hold_back(messages: list[Message], end: int, error: Mapping[str, Any]) -> bool:
    """Mark what may have caused a rejection: the messages before `end` that no reply has followed.

    True if any of them will be sent otherwise than it was.
    """
    characters = 0 if is_filtered(error) else _KEPT_CHARACTERS
    has_changed = False
    for index in reversed(range(end if is_rejection(error) else 0)):
        message = messages[index]
        calls = [call.name for call in message.tool_calls]
        if calls == [LIST_WITHDRAWN] or message.text == NOTED:  # no model gave these replies
            continue
        if message.role not in ("user", "tool"):
            break
        messages[index] = with_send_limit(message, characters)
        has_changed |= messages[index] is not message
    return has_changed


def follows_a_refusal(state: AgentState) -> bool:
    """Whether the turn before this one was refused, and this one still sends what came before it."""
    return state.first > state.window.start and state.messages[state.first - 1].sent_characters == 0


def add_way_out(error: Exception, state: AgentState, is_summarizing: bool) -> None:
    """If `error` from a model call may stop every later turn too, add why and what to do."""
    hook = str(vars(error).get(FAILED_IN))
    if isinstance(error, RefusedError) and hook.endswith("before_model"):
        advice = follows_a_refusal(state) and _REFUSED_TWICE.format(hook)
    else:
        advice = isinstance(error, TokenLimitError) and is_summarizing and _NO_TOKENS_FOR_SUMMARY
    if advice:  # in the message, since a run's journal keeps no notes
        error.args = (f"{error} {advice}".lstrip(),)


def _last_error(run: Run[Any]) -> Mapping[str, Any]:
    """The attributes of the error that ended a request of the run's own, or the code of a refusal."""
    if current := run.current:
        if _is_act(current) or not current.failures:
            return {}
        classes, attributes = {*current.failures[-1].classes}, current.failures[-1].attributes
        hook = str(attributes.get(FAILED_IN))
        if "agentgraph.errors.RefusedError" in classes and hook.endswith("before_model"):
            return {"code": "refusal"}
        return attributes if classes & _MODEL_ERRORS else {}
    effects = (effect for step in reversed(run.steps) for effect in reversed(step.effects))
    reply = next((effect.result for effect in effects if effect.name == "model"), None)
    is_refusal = isinstance(reply, dict) and reply.get("finish") == "refusal"
    return {"code": "refusal"} if is_refusal else {}


def _cut_off_text(step: Step) -> str:
    errors = [
        effect.errors[-1] for effect in step.effects if effect.errors and effect.status == "due"
    ]
    return str(errors[-1].attributes.get("so_far", "")).strip() if errors else ""


def _answer_calls(state: AgentState, current: Step, status: str) -> None:
    """Give each call of the unfinished round a result, from what the journal knows of it."""
    effects = {e.key: e for e in current.effects} if _is_act(current) else {}
    late = {q.key for q in current.questions if not q.answered and q.is_overdue(time.time())}
    denied = {
        q.key
        for q in current.questions
        if q.answer is False or (isinstance(q.answer, dict) and q.answer.get("approved") is False)
    }
    for key, call in keyed(state.calls):
        effect, children = effects.get(key), [c for c in current.children if c.key == key]
        if call.id in state.results:
            continue
        if key in denied:
            state.refuse(call, DENIED)
        elif (result := _result(effect, [child.state for child in children])) is not None:
            record_result(state, call, result if isinstance(result, str) else ToolResult(**result))
            if state.is_screened:
                state.results[call.id] = Message(role="tool", text=_UNCHECKED, tool_call_id=call.id)
        elif effect is None:
            if key in late:
                state.refuse(call, TOO_LATE)
            elif status in _OPEN:
                state.refuse(call, _OPEN["waiting" if children else status])
            elif HAND_OVER + key in effects:
                state.refuse(call, _INTERRUPTED)
            elif children:
                done = [effect for child in children for effect in child.binding_effects()]
                made = already_made(done, (s.state for c in children for s in c.walk()))
                state.refuse(call, f"{_INTERRUPTED}\n{made}".strip())
        elif effect.status == "started":
            state.refuse(call, _INTERRUPTED)
        elif effect.errors:
            error = effect.errors[-1]
            said = error.name if state.is_screened else str(error)
            record_failure(state, call, said, effect.outcome == "in_doubt")
    observe(state)


def _result(effect: Effect | None, states: list[dict[str, Any]]) -> Any:
    """The JSON that a tool's call gave, as an effect or as a node. None if it did not finish."""
    if effect:
        return effect.result if effect.status == "done" else None
    return result_in(states[-1]) if states else None
