"""The node `approve`: which of a round's tool calls may run, and with which arguments."""

import json
import logging
from collections.abc import Iterable
from contextlib import suppress
from copy import deepcopy
from dataclasses import replace
from functools import partial
from typing import Any, Literal

from agentgraph.agent.approvals import Decision, NobodyToAskError, ask_user
from agentgraph.agent.deps import AgentDeps
from agentgraph.agent.display import Update
from agentgraph.agent.middleware import (
    Ruling,
    ToolUse,
    rules_for,
    ruling_on,
)
from agentgraph.agent.state import AgentState
from agentgraph.engine.context import Context
from agentgraph.errors import (
    AnswerError,
)
from agentgraph.journal.failure import Failure
from agentgraph.models import ToolCall
from agentgraph.support.functions import ManagedEffect
from agentgraph.support.read_only import only_reads, reader
from agentgraph.support.secrets import MASK
from agentgraph.tools.parameters import ArgumentError, as_shown, json_object, read_arguments
from agentgraph.tools.tool import Tool

_ONLY_READING = (
    "This call did not run. An earlier call is still waiting, and until then only tools that "
    "change nothing may run."
)
DENIED = "The user denied this call."
TOO_LATE = "This call did not run, because nobody approved it in time."
_IN_DOUBT = "An earlier call of {} may or may not have taken effect."
_REPLACED = "A turn that has been replaced already called {}, which cannot be undone."


async def approve(state: AgentState, ctx: Context[AgentDeps]) -> Literal["approved", "denied"]:
    """Ask about each call that needs approval. A round goes on if any of its calls may run."""
    state.approved = {}
    tools, calls, asking = ctx.deps.tools, state.calls, []
    is_ruled, read_only_caller = bool(rules_for(ctx, "before_tool")), reader.get()
    state.is_screened = state.is_screened or bool(rules_for(ctx, "after_tool"))
    for key, call in keyed(calls):
        if call.id in state.results or (tool := tools.get(call.name)) is None:
            continue
        is_handoff = getattr(tool.fn, "stays_inside", False) is True
        is_harmless = tool.read_only or is_handoff
        if state.read_only and not (is_harmless and tool.requires_approval == "never"):
            refuse_call(state, ctx, call, _ONLY_READING)
        elif read_only_caller and not (
            tool.delegates or tool.read_only or (tool.idempotent and not tool.uses_key)
        ):
            refuse_call(state, ctx, call, only_reads(read_only_caller, tool.name))
        elif (
            is_ruled or tool.requires_approval != "never" or _repeat_warning(state, ctx, tool, call)
        ):
            asking.append(decide(state, ctx, key, call, tool))
    if asking:
        await ctx.gather(*asking, limit=1)
    return "denied" if all(call.id in state.results for call in calls) else "approved"


def _repeat_warning(
    state: AgentState, ctx: Context[AgentDeps], tool: Tool[..., Any], call: ToolCall
) -> str:
    """Why this call may be a repeat, if it may. Then only a person can approve it."""
    if tool.name in state.doubts:
        return _IN_DOUBT.format(tool.name)
    with suppress(ArgumentError):
        if not tool.read_only and ctx.repeats_replaced(tool.name, json_object(call.arguments)):
            return _REPLACED.format(tool.name)
    return ""


def refuse_call(state: AgentState, ctx: Context[AgentDeps], call: ToolCall, reason: str) -> None:
    """Keep `call` from running, and tell the model and any listeners why."""
    state.refuse(call, reason)
    ctx.emit(Update("result", reason))


def keyed(calls: Iterable[ToolCall]) -> Iterable[tuple[str, ToolCall]]:
    """Each call with the key of its question and effect: `add`, then `add:2` for a second `add`."""
    counts: dict[str, int] = {}
    for call in calls:
        count = counts[call.name] = counts.get(call.name, 0) + 1
        yield (call.name if count == 1 else f"{call.name}:{count}"), call


def _may_hold_mask(state: AgentState, call: ToolCall) -> bool:
    """Whether a call's arguments have the mask for secrets as plain text: the model has seen none masked."""
    return MASK in call.arguments and not (
        MASK in state.window.summary
        or any(
            MASK in text
            for message in state.messages
            if message.role == "tool" and not message.is_verbatim
            for text in (message.text, *(document.text for document in message.documents))
        )
    )


def read_call(
    state: AgentState, tool: Tool[..., Any], call: ToolCall
) -> tuple[dict[str, Any], list[str]]:
    """A call's validated values, and the names that were dropped. Raises `ArgumentError`."""
    may_drop = tool.read_only and not tool.final
    return read_arguments(call.arguments, tool.parameters, may_drop, _may_hold_mask(state, call))


def values_shown_as(
    shown: dict[str, Any], state: AgentState, tool: Tool[..., Any], call: ToolCall
) -> dict[str, Any]:
    """The values to run a call with, given the JSON that was `shown` of them. Raises `ArgumentError`.

    They are read from the call if they can be, since a validator must not convert a value twice.
    """
    values = read_call(state, tool, call)[0]
    if as_shown(values) != shown:  # they were edited, or have a default such as the time
        with suppress(ArgumentError):
            values = tool.parameters.validate(shown)
        if as_shown(values) != shown:
            raise ArgumentError("they have not been approved")
    return values


class _Validation(ManagedEffect):
    """Validates a call's arguments. As an effect, it keeps a default such as the time on resuming."""

    __name__ = "validate"
    stays_inside = True  # so `explore` gives it no faults

    def __init__(self, state: AgentState, tool: Tool[..., Any], call: ToolCall) -> None:
        self._read = partial(read_call, state, tool, call)

    async def __call__(self, arguments: str) -> dict[str, Any] | None:
        try:
            return as_shown(self._read()[0])
        except ArgumentError:
            return None


async def validated(
    state: AgentState, ctx: Context[AgentDeps], key: str, tool: Tool[..., Any], call: ToolCall
) -> dict[str, Any] | None:
    """A call's valid arguments as JSON, or None. They are the same each time the node runs."""
    validation = _Validation(state, tool, call)
    return await ctx.effect(f"validate {key}", validation, call.arguments, read_only=True)


class _Check(ManagedEffect):
    """Asks a tool's predicate whether a call needs approval. As an effect, it is asked only once."""

    __name__ = "requires_approval"
    stays_inside = True

    def __init__(
        self, state: AgentState, ctx: Context[AgentDeps], tool: Tool[..., Any], call: ToolCall
    ) -> None:
        self._state = state
        self._ctx = ctx
        self._tool = tool
        self._call = call

    async def __call__(self, arguments: dict[str, Any]) -> bool:
        assert self._tool.predicate is not None
        try:
            values = values_shown_as(arguments, self._state, self._tool, self._call)
            said = await self._ctx.invoke(self._tool.predicate.bind(values, self._ctx.deps.given))
            return said is None or bool(said)
        except Exception as error:
            logging.getLogger("agentgraph").warning(
                "The predicate of %s raised %s, so a person is asked.",
                self._tool.name,
                Failure.of(error),
            )
            return True


async def decide(
    state: AgentState, ctx: Context[AgentDeps], key: str, call: ToolCall, tool: Tool[..., Any]
) -> None:
    """Put the call into `state.approved`, or refuse it. Middleware sees it first, and a person if need be."""
    arguments = await validated(state, ctx, key, tool, call)
    if arguments is None:
        return None  # there is nothing to approve, and `act` tells the model what is wrong
    ruling = await _ruling(state, ctx, key, call, tool, arguments)
    # A question that has been put is seen through, even if a rule has since changed its mind.
    if not ctx.has_asked(key):
        if ruling.refusal:
            return refuse_call(state, ctx, call, ruling.refusal)
        is_risky = ruling.asks or _repeat_warning(state, ctx, tool, call)
        if not (is_risky or await _needs_approval(state, ctx, key, call, tool, arguments)):
            state.approved[call.id] = arguments
            return None
    try:
        decision = await _ask(state, ctx, key, call, tool, arguments, may_trust=not ruling.asks)
    except TimeoutError:
        if tool.approval_timeout is None:  # the approver's own
            raise
        return refuse_call(state, ctx, call, TOO_LATE)
    if not decision.approved:
        reason = decision.reason and f" Reason: {decision.reason}"
        return refuse_call(state, ctx, call, DENIED + reason)
    if decision.arguments is not None:
        text = json.dumps(decision.arguments, ensure_ascii=False)
        arguments = await validated(
            state, ctx, f"edited {key}", tool, replace(call, arguments=text)
        )
        if arguments is None:
            return refuse_call(
                state, ctx, call, "The user changed this call, but it is no longer valid."
            )
        ruling = await _ruling(state, ctx, f"edited {key}", call, tool, arguments)
        state.edited.append(call.id)
        state.remarks.append(f"I changed the arguments of your call of {tool.name} to: {text}")
    if ruling.refusal:
        return refuse_call(state, ctx, call, ruling.refusal)
    state.approved[call.id] = arguments
    if decision.permanent and tool.requires_approval == "once":
        state.trusted[tool.name] = _reach(state, ctx, tool)
    if decision.reason:
        state.remarks.append(f"I approved the call of {tool.name}, and add: {decision.reason}")
    return None


async def _ruling(
    state: AgentState,
    ctx: Context[AgentDeps],
    key: str,
    call: ToolCall,
    tool: Tool[..., Any],
    arguments: dict[str, Any],
) -> Ruling:
    if not rules_for(ctx, "before_tool"):
        return Ruling()
    try:
        values = values_shown_as(arguments, state, tool, call)
    except ArgumentError as error:  # so no rule could see what would run
        return Ruling(refusal=f"Error: {tool.name} did not run, because of its arguments: {error}")
    return await ruling_on(ctx, key, tool_use(state, tool, values))


def tool_use(state: AgentState, tool: Tool[..., Any], values: dict[str, Any]) -> ToolUse:
    """What middleware is shown of a call with these `values`."""
    return ToolUse(tool, dict(values), tuple(state.messages), state.window.dropped)


async def _needs_approval(
    state: AgentState,
    ctx: Context[AgentDeps],
    key: str,
    call: ToolCall,
    tool: Tool[..., Any],
    arguments: dict[str, Any],
) -> bool:
    """Whether the tool itself asks for it."""
    if tool.predicate is None:
        return tool.requires_approval != "never"
    check = _Check(state, ctx, tool, call)
    return await ctx.effect(f"check {key}", check, arguments, read_only=True)


def _reach(state: AgentState, ctx: Context[AgentDeps], tool: Tool[..., Any]) -> str:
    """How far "approve always" reaches: this agent's function in a whole thread, or else this run."""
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
    may_trust: bool,
) -> Decision:
    doubt = _repeat_warning(state, ctx, tool, call)

    async def respond() -> Decision | None:
        if doubt:
            ctx.emit(Update("context", doubt))
            return (
                await _ask_approver(ctx, tool, arguments) if ctx.deps.approver is ask_user else None
            )
        is_trusted = state.trusted.get(tool.name) == _reach(state, ctx, tool)
        if may_trust and is_trusted and tool.requires_approval == "once":
            return Decision(True)
        return await _ask_approver(ctx, tool, arguments)

    def check(answer: Decision | bool) -> None:
        if isinstance(answer, Decision) and answer.approved and answer.arguments is not None:
            try:
                text, has_mask = json.dumps(answer.arguments), _may_hold_mask(state, call)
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
