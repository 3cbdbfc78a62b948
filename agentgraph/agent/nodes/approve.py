"""The `approve` node."""

import json
import logging
from collections.abc import Iterable
from copy import deepcopy
from dataclasses import replace
from typing import Any, Literal

from agentgraph.agent.approvals import Decision, NobodyToAskError, ask_user
from agentgraph.agent.display import Update
from agentgraph.agent.state import AgentDeps, AgentState
from agentgraph.engine.context import Context
from agentgraph.errors import AnswerError
from agentgraph.journal.failure import Failure
from agentgraph.models import ToolCall
from agentgraph.support.functions import ManagedEffect
from agentgraph.tools.arguments import as_shown, read_arguments
from agentgraph.tools.parameters import ArgumentError
from agentgraph.tools.predicates import Predicate
from agentgraph.tools.tool import Tool

_ONLY_READING = (
    "This call did not run. An earlier call is still waiting, and until then only tools that "
    "change nothing may run."
)
DENIED = "The user denied this call."
TOO_LATE = "This call did not run, because nobody approved it in time."
_IN_DOUBT = "An earlier call of {} may or may not have taken effect."


async def approve(state: AgentState, ctx: Context[AgentDeps]) -> Literal["approved", "denied"]:
    """Ask about each call that needs approval. A round goes on if any of its calls may run."""
    state.approved = {}
    tools, calls, asking = ctx.deps.tools, state.calls, []
    for key, call in keyed(calls):
        if call.id in state.results or (tool := tools.get(call.name)) is None:
            continue
        if state.read_only and not (tool.read_only and tool.requires_approval == "never"):
            _refuse(state, ctx, call, _ONLY_READING)
        elif tool.requires_approval != "never" or tool.name in state.doubts:
            asking.append(_decide(state, ctx, key, call, tool))
    if asking:
        await ctx.gather(*asking, limit=1)
    return "denied" if all(call.id in state.results for call in calls) else "approved"


def _refuse(state: AgentState, ctx: Context[AgentDeps], call: ToolCall, reason: str) -> None:
    state.refuse(call, reason)
    ctx.emit(Update("result", reason))


def keyed(calls: Iterable[ToolCall]) -> Iterable[tuple[str, ToolCall]]:
    """Each call with the key of its question and effect: `add`, then `add:2` for a second `add`."""
    counts: dict[str, int] = {}
    for call in calls:
        count = counts[call.name] = counts.get(call.name, 0) + 1
        yield (call.name if count == 1 else f"{call.name}:{count}"), call


class _Validation(ManagedEffect):
    """An effect, so that a default such as the time is the same when the run resumes."""

    __name__ = "validate"
    stays_inside = True  # so `explore` gives it no faults

    def __init__(self, tool: Tool[..., Any]) -> None:
        self._tool = tool

    async def __call__(self, arguments: str) -> dict[str, Any] | None:
        try:
            return as_shown(
                read_arguments(arguments, self._tool.parameters, self._tool.read_only)[0]
            )
        except ArgumentError:
            return None


async def validated(
    ctx: Context[AgentDeps], key: str, tool: Tool[..., Any], call: ToolCall
) -> dict[str, Any] | None:
    """A call's valid arguments as JSON, or None. They are the same each time the node runs."""
    return await ctx.effect(f"validate {key}", _Validation(tool), call.arguments, read_only=True)


class _Check(ManagedEffect):
    """An effect, so that what the predicate said still holds when the run resumes."""

    __name__ = "requires_approval"
    stays_inside = True

    def __init__(self, ctx: Context[AgentDeps], tool: Tool[..., Any], predicate: Predicate) -> None:
        self._ctx = ctx
        self._tool = tool
        self._predicate = predicate

    async def __call__(self, arguments: dict[str, Any]) -> bool:
        try:
            values = self._tool.parameters.validate(arguments)
            said = await self._ctx.invoke(self._predicate.bind(values, self._ctx.deps.given))
            return said is None or bool(said)
        except Exception as error:
            logging.getLogger("agentgraph").warning(
                "The predicate of %s raised %s, so a person is asked.",
                self._tool.name,
                Failure.of(error),
            )
            return True


async def _decide(
    state: AgentState, ctx: Context[AgentDeps], key: str, call: ToolCall, tool: Tool[..., Any]
) -> None:
    arguments = await validated(ctx, key, tool, call)
    if arguments is None:
        return None  # there is nothing to approve, and `act` tells the model what is wrong
    if tool.predicate and tool.name not in state.doubts:
        check = _Check(ctx, tool, tool.predicate)
        if not await ctx.effect(f"check {key}", check, arguments, read_only=True):
            state.approved[call.id] = arguments
            return None
    try:
        decision = await _ask(state, ctx, key, call, tool, arguments)
    except TimeoutError:
        if tool.approval_timeout is None:  # the approver's own
            raise
        return _refuse(state, ctx, call, TOO_LATE)
    if not decision.approved:
        reason = decision.reason and f" Reason: {decision.reason}"
        return _refuse(state, ctx, call, DENIED + reason)
    if decision.arguments is not None:
        text = json.dumps(decision.arguments, ensure_ascii=False)
        arguments = await validated(ctx, f"edited {key}", tool, replace(call, arguments=text))
        if arguments is None:
            return _refuse(
                state, ctx, call, "The user changed this call, but it is no longer valid."
            )
        state.edited.append(call.id)
        state.remarks.append(f"I changed the arguments of your call of {tool.name} to: {text}")
    state.approved[call.id] = arguments
    if decision.permanent and tool.requires_approval == "once":
        state.trusted[tool.name] = _reach(state, ctx, tool)
    if decision.reason:
        state.remarks.append(f"I approved the call of {tool.name}, and add: {decision.reason}")
    return None


def _reach(state: AgentState, ctx: Context[AgentDeps], tool: Tool[..., Any]) -> str:
    """What an "always" holds for: one agent's function in a thread, and else one run."""
    deps = ctx.deps
    if state.thread:
        return f"{deps.name} {deps.owner} {tool.origin.module}.{tool.origin.name}"
    return f"{ctx.run_id} {state.active}".strip()


async def _ask(
    state: AgentState,
    ctx: Context[AgentDeps],
    key: str,
    call: ToolCall,
    tool: Tool[..., Any],
    arguments: dict[str, Any],
) -> Decision:
    doubt = _IN_DOUBT.format(tool.name) if tool.name in state.doubts else ""

    async def respond() -> Decision | None:
        if doubt:
            ctx.emit(Update("context", doubt))
            return (
                await _ask_approver(ctx, tool, arguments) if ctx.deps.approver is ask_user else None
            )
        if tool.requires_approval == "once" and state.trusted.get(tool.name) == _reach(
            state, ctx, tool
        ):
            return Decision(True)
        return await _ask_approver(ctx, tool, arguments)

    def check(answer: Decision | bool) -> None:
        if isinstance(answer, Decision) and answer.approved and answer.arguments is not None:
            try:
                read_arguments(json.dumps(answer.arguments), tool.parameters, may_drop=False)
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


async def _ask_approver(
    ctx: Context[AgentDeps], tool: Tool[..., Any], arguments: dict[str, Any]
) -> Decision | None:
    if ctx.deps.approver is None:
        return None
    try:
        given = await ctx.invoke(ctx.deps.approver, tool, deepcopy(arguments))
    except NobodyToAskError:
        return None
    if not isinstance(given, Decision | bool | None):
        raise AnswerError(
            f"The approver returned a {type(given).__name__}. Return a Decision, a bool or None."
        )
    return Decision(given) if isinstance(given, bool) else given
