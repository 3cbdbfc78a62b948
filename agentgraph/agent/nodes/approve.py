"""The `approve` node."""

from collections.abc import Iterable
from copy import deepcopy
from typing import Any, Literal

from agentgraph.agent.approvals import Decision, NobodyToAskError
from agentgraph.agent.display import Update
from agentgraph.agent.state import AgentDeps, AgentState
from agentgraph.engine.context import Context
from agentgraph.errors import AnswerError
from agentgraph.models import ToolCall
from agentgraph.tools.arguments import as_shown, read_arguments
from agentgraph.tools.parameters import ArgumentError
from agentgraph.tools.tool import Tool


async def approve(state: AgentState, ctx: Context[AgentDeps]) -> Literal["approved", "denied"]:
    """Ask about each call that needs approval. A round goes on if any of its calls may run."""
    state.approved = {}
    tools = ctx.deps.tools
    await ctx.gather(
        *(
            _decide(state, ctx, key, call, tools[call.name])
            for key, call in keyed(state.calls)
            if call.id not in state.results
            and call.name in tools
            and tools[call.name].requires_approval != "never"
        ),
        limit=1,
    )
    return "denied" if all(call.id in state.results for call in state.calls) else "approved"


def keyed(calls: Iterable[ToolCall]) -> Iterable[tuple[str, ToolCall]]:
    """Each call with the key of its question and effect: `add`, then `add:2` for a second `add`."""
    counts: dict[str, int] = {}
    for call in calls:
        count = counts[call.name] = counts.get(call.name, 0) + 1
        yield (call.name if count == 1 else f"{call.name}:{count}"), call


class _Validation:
    """An effect, so that a default such as the time is the same when the run resumes."""

    __name__ = "validate"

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
    return await ctx.effect(f"validate {key}", _Validation(tool), call.arguments, idempotent=True)


async def _decide(
    state: AgentState, ctx: Context[AgentDeps], key: str, call: ToolCall, tool: Tool[..., Any]
) -> None:
    arguments = await validated(ctx, key, tool, call)
    if arguments is None:
        return  # there is nothing to approve, and `act` tells the model what is wrong
    may_be_trusted = tool.requires_approval == "once"

    async def respond() -> Decision | None:
        if may_be_trusted and state.trusted.get(tool.name) == ctx.run_id:
            return Decision(True)
        return await _ask_approver(ctx, tool, arguments)

    answer = await ctx.ask(
        key,
        f"Approve this call of {tool.name}?",
        answer=Decision | bool,
        about={
            "tool": tool.name,
            "arguments": arguments,
            "call_id": call.id,
            "requires_approval": tool.requires_approval,
        },
        responder=respond,
    )
    decision = answer if isinstance(answer, Decision) else Decision(answer)
    if not decision.approved:
        state.refuse(
            call, "The user denied this call." + (decision.reason and f" Reason: {decision.reason}")
        )
        ctx.emit(Update("result", state.results[call.id].text))
        return
    state.approved[call.id] = arguments
    if decision.permanent and may_be_trusted:
        state.trusted[tool.name] = ctx.run_id
    if decision.reason:
        state.remarks.append(f"I approved the call of {tool.name}, and add: {decision.reason}")


async def _ask_approver(
    ctx: Context[AgentDeps], tool: Tool[..., Any], arguments: dict[str, Any]
) -> Decision | None:
    if ctx.deps.approver is None:
        return None
    try:
        given = await ctx.invoke(ctx.deps.approver, tool, deepcopy(arguments))
    except NobodyToAskError:
        return None
    if not isinstance(given, Decision | bool):
        raise AnswerError(
            f"The approver returned a {type(given).__name__}. Return a Decision or a bool."
        )
    return given if isinstance(given, Decision) else Decision(given)
