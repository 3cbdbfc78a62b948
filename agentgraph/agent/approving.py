"""The node `approve`: which of a round's tool calls may run, and with which arguments."""

import json
import logging
from contextlib import suppress
from copy import deepcopy
from dataclasses import replace
from typing import Any, Literal

from agentgraph.agent.approvals import Decision, NobodyToAskError, ask_user
from agentgraph.agent.deps import AgentDeps
from agentgraph.agent.display import Update
from agentgraph.agent.middleware import Ruling, rules_for, ruling_on
from agentgraph.agent.pending_call import PendingCall, keyed
from agentgraph.agent.state import AgentState
from agentgraph.engine.context import Context
from agentgraph.errors import AnswerError
from agentgraph.journal.failure import Failure
from agentgraph.support.functions import ManagedEffect
from agentgraph.support.read_only import only_reads, reader
from agentgraph.tools.parameters import ArgumentError, json_object, read_arguments

_ONLY_READING = (
    "This call did not run. An earlier call is still waiting, and until then only tools that "
    "change nothing may run."
)
DENIED = "The user denied this call."
TOO_LATE = "This call did not run, because nobody approved it in time."
_IN_DOUBT = "An earlier call of {} may or may not have taken effect."
REPLACED = "A turn that has been replaced already called {}, which cannot be undone."


async def approve(state: AgentState, ctx: Context[AgentDeps]) -> Literal["approved", "denied"]:
    """Ask about each call that needs approval. A round goes on if any of its calls may run."""
    state.approved = {}
    tools, calls, asking = ctx.deps.tools, state.calls, []
    is_ruled, read_only_caller = bool(rules_for(ctx, "before_tool")), reader.get()
    state.is_screened = state.is_screened or bool(rules_for(ctx, "after_tool"))
    for key, call in keyed(calls):
        if call.id in state.results or (tool := tools.get(call.name)) is None:
            continue
        pending = PendingCall(state, ctx, key, call, tool)
        is_handoff = getattr(tool.fn, "stays_inside", False) is True
        is_harmless = tool.read_only or is_handoff
        if state.read_only and not (is_harmless and tool.requires_approval == "never"):
            pending.refuse(_ONLY_READING)
        elif read_only_caller and not (
            tool.delegates or tool.read_only or (tool.idempotent and not tool.uses_key)
        ):
            pending.refuse(only_reads(read_only_caller, tool.name))
        elif is_ruled or tool.requires_approval != "never" or _repeat_warning(pending):
            asking.append(decide(pending))
    if asking:
        await ctx.gather(*asking, limit=1)
    return "denied" if all(call.id in state.results for call in calls) else "approved"


async def decide(pending: PendingCall) -> None:
    """Put the call into `state.approved`, or refuse it. Middleware sees it first, and a person if need be."""
    state, ctx, key, call, tool = pending
    if (arguments := await pending.shown()) is None:
        return None  # there is nothing to approve, and `act` tells the model what is wrong
    ruling = await _ruling(pending, arguments)
    # A question that has been asked must be answered, even if a rule has since changed its mind.
    if not ctx.has_asked(key):
        if ruling.refusal:
            return pending.refuse(ruling.refusal)
        if not (ruling.asks or _repeat_warning(pending) or await _tool_asks(pending, arguments)):
            state.approved[call.id] = arguments
            return None
    try:
        decision = await _ask(pending, arguments, may_trust=not ruling.asks)
    except TimeoutError:
        if tool.approval_timeout is None:  # the approver's own
            raise
        return pending.refuse(TOO_LATE)
    if not decision.approved:
        return pending.refuse(DENIED + (decision.reason and f" Reason: {decision.reason}"))
    if decision.arguments is not None:
        text = json.dumps(decision.arguments, ensure_ascii=False)
        edited = pending._replace(key=f"edited {key}")
        arguments = await edited._replace(call=replace(call, arguments=text)).shown()
        if arguments is None:
            return pending.refuse("The user changed this call, but it is no longer valid.")
        ruling = await _ruling(edited, arguments)
        state.edited.append(call.id)
        state.remarks.append(f"I changed the arguments of your call of {tool.name} to: {text}")
    if ruling.refusal:
        return pending.refuse(ruling.refusal)
    state.approved[call.id] = arguments
    if decision.permanent and tool.requires_approval == "once":
        state.trusted[tool.name] = _trust_scope(pending)
    if decision.reason:
        state.remarks.append(f"I approved the call of {tool.name}, and add: {decision.reason}")
    return None


async def _ruling(pending: PendingCall, arguments: dict[str, Any]) -> Ruling:
    """What middleware says of the call, with the values that `arguments` stand for."""
    if not rules_for(pending.ctx, "before_tool"):
        return Ruling()
    try:
        values = pending.values_of(arguments)
    except ArgumentError as error:  # so no rule could see what would run
        name = pending.tool.name
        return Ruling(refusal=f"Error: {name} did not run, because of its arguments: {error}")
    return await ruling_on(pending.ctx, pending.key, pending.as_use(values))


def _repeat_warning(pending: PendingCall) -> str:
    """Why this call may be a repeat, if it may. Then only a person can approve it."""
    state, ctx, _, call, tool = pending
    if tool.name in state.doubts:
        return _IN_DOUBT.format(tool.name)
    with suppress(ArgumentError):
        if not tool.read_only and ctx.deps.replaced_run(
            ctx.top_state, tool.name, json_object(call.arguments)
        ):
            return REPLACED.format(tool.name)
    return ""


async def _tool_asks(pending: PendingCall, arguments: dict[str, Any]) -> bool:
    """Whether the tool's own `requires_approval` holds for this call."""
    if pending.tool.predicate is None:
        return pending.tool.requires_approval != "never"
    key = f"check {pending.key}"
    return await pending.ctx.effect(key, _Check(pending), arguments, read_only=True)


class _Check(ManagedEffect):
    """Asks a tool's predicate whether a call needs approval. As an effect, it is asked only once."""

    __name__ = "requires_approval"
    stays_inside = True

    def __init__(self, pending: PendingCall) -> None:
        self._pending = pending

    async def __call__(self, arguments: dict[str, Any]) -> bool:
        ctx, tool = self._pending.ctx, self._pending.tool
        assert tool.predicate is not None
        try:
            values = self._pending.values_of(arguments)
            said = await ctx.invoke(tool.predicate.bind(values, ctx.deps.given))
            return said is None or bool(said)
        except Exception as error:
            logging.getLogger("agentgraph").warning(
                "The predicate of %s raised %s, so a person is asked.", tool.name, Failure.of(error)
            )
            return True


def _trust_scope(pending: PendingCall) -> str:
    """How far "approve always" reaches: this agent's function in a whole thread, or else this run."""
    state, ctx, _, _, tool = pending
    if state.thread:
        return f"{ctx.deps.name} {ctx.deps.owner} {tool.origin.module}.{tool.origin.name}"
    return f"{ctx.run_id} {state.active}".strip()


async def _ask(pending: PendingCall, arguments: dict[str, Any], may_trust: bool) -> Decision:
    """Put the question to the approver, or pause for a person. "Approve always" counts if it `may_trust`."""
    state, ctx, key, call, tool = pending
    doubt = _repeat_warning(pending)

    async def respond() -> Decision | None:
        is_trusted = may_trust and state.trusted.get(tool.name) == _trust_scope(pending)
        if doubt:
            ctx.emit(Update("context", doubt))
        elif is_trusted and tool.requires_approval == "once":
            return Decision(True)
        approver = ctx.deps.approver
        if approver is None or (doubt and approver is not ask_user):
            return None
        try:
            given = await ctx.invoke(approver, tool, deepcopy(arguments))
        except NobodyToAskError:
            return None
        if not isinstance(given, Decision | bool | None):
            raise AnswerError(
                f"The approver returned a {type(given).__name__}. Return a Decision, a bool or None."
            )
        return Decision(given) if isinstance(given, bool) else given

    def check(answer: Decision | bool) -> None:
        if isinstance(answer, Decision) and answer.approved and answer.arguments is not None:
            try:
                text, has_mask = json.dumps(answer.arguments), pending.may_hold_mask()
                read_arguments(text, tool.parameters, may_drop=False, may_hold_mask=has_mask)
            except ArgumentError as error:
                raise ValueError(f"its arguments do not fit {tool.name}: {error}") from None

    answer = await ctx.ask(
        key,
        f"{doubt} Approve this call of {tool.name}?".lstrip(),
        answer=Decision | bool,
        about={
            "tool": tool.name,
            "arguments": arguments,
            "call_id": call.id,
            "requires_approval": "once" if tool.requires_approval == "once" else "always",
        },
        responder=respond,
        timeout=tool.approval_timeout,
        check=check,
    )
    return answer if isinstance(answer, Decision) else Decision(answer)
