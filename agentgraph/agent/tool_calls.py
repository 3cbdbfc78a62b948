"""The nodes `act` and `observe`: running a round's tool calls, and giving the model their results."""

import asyncio
import json
import warnings
from collections.abc import Iterable, Sequence
from copy import deepcopy
from itertools import groupby
from typing import Any, Literal

from agentgraph.agent.approving import DENIED, REPLACED, decide
from agentgraph.agent.deps import AgentDeps, inherited, passing_down
from agentgraph.agent.display import Update
from agentgraph.agent.middleware import (
    is_from_middleware,
    is_made_by_middleware,
    ruled_result,
    rules_for,
    ruling_on,
)
from agentgraph.agent.pending_call import PendingCall, keyed
from agentgraph.agent.state import AgentState
from agentgraph.engine.context import Context
from agentgraph.errors import AgentGraphWarning, FatalError, InDoubtError, TokenLimitError
from agentgraph.journal.failure import Failure
from agentgraph.journal.steps import Effect
from agentgraph.models import Message, ToolCall, ToolSpec
from agentgraph.support.agent_keys import FRONT_END, HAND_OVER
from agentgraph.support.functions import ManagedEffect, name_of, never_blocks
from agentgraph.support.read_only import only_reading, reader
from agentgraph.support.text import shorten
from agentgraph.tools.calling import call_tool
from agentgraph.tools.graphs import NodeBody, NodeCall
from agentgraph.tools.parameters import ArgumentError, as_shown, json_object
from agentgraph.tools.results import MAX_RESULT_BYTES, ToolResult, is_too_large
from agentgraph.tools.signature import CallSite
from agentgraph.tools.tool import Tool
from agentgraph.tools.workspace import (
    LiveObjectError,
    Workspace,
    changes,
    join,
    split,
    with_changes,
)

_NO_APPROVALS = "This call did not run. It needs approval, which a front end's tool cannot have."
_NOT_FINAL = "This call did not run, because another call failed or was refused. Read that first."
_ALREADY_FINAL = "This call did not run, because an earlier one gave the answer."
_TOO_MANY_CHANGES = (
    "The call ran, but its changes to the workspace were lost: "
    f"they are over the limit of {MAX_RESULT_BYTES >> 20} MiB."
)
MAX_CONCURRENT_CALLS = 16
_MOST_LINES = 20
_PLAIN = (str, int, float, bool)


async def act(state: AgentState, ctx: Context[AgentDeps]) -> None:
    """Run the round's calls in order, with `read_only` or `parallel` neighbours side by side.

    Those of final tools come last.
    """
    tools, calls = ctx.deps.tools, state.calls
    due = [(key, call) for key, call in keyed(calls) if call.id not in state.results]
    finals = [one for one in due if one[1].name in tools and tools[one[1].name].final]
    others = [one for one in due if one not in finals] if finals else due
    for kind, group in groupby(others, lambda pair: _side_by_side(tools.get(pair[1].name))):
        for batch in [list(group)] if kind else [[one] for one in group]:
            await ctx.gather(
                *(_answer(state, ctx, *one) for one in batch), limit=MAX_CONCURRENT_CALLS
            )
    for key, call in finals:
        await _answer_finally(PendingCall(state, ctx, key, call, tools[call.name]))
    if len(calls) > 1:  # so that the state does not depend on which finished first
        state.results = {call.id: state.results[call.id] for call in calls}


def _side_by_side(tool: Tool[..., Any] | None) -> str | None:
    """The kind of calls that a call of `tool` may run beside."""
    if tool and (tool.parallel or tool.read_only):
        return "parallel" if tool.parallel else "read_only"
    return None


async def _answer_finally(pending: PendingCall) -> None:
    """Call a final tool, unless the round has a result that the model should read first."""
    state, ctx, key, call, _ = pending
    if state.is_final or any(result.is_error for result in state.results.values()):
        return pending.refuse(_ALREADY_FINAL if state.is_final else _NOT_FINAL)
    await _answer(state, ctx, key, call)
    if (result := state.results[call.id]).is_error:
        return None
    try:
        ctx.deps.output.parse(result.text)
    except ValueError as error:  # it has run, so the model must not be led to call it again
        raise FatalError(
            f"The result of the final tool {call.name} does not fit the response_format: {error}. "
            "Have the tool, and any after_tool, return that type."
        ) from None
    state.answer, state.is_final = result.text, True
    return ctx.emit(Update("answer", result.text, key="final", agent=ctx.deps.name))


async def _answer(state: AgentState, ctx: Context[AgentDeps], key: str, call: ToolCall) -> None:
    """Put a result for `call` into `state.results`."""
    tools = ctx.deps.tools
    if spec := next((spec for spec in state.front_end_tools if spec.name == call.name), None):
        stand_in = Tool(lambda: None, name=spec.name, description=spec.description)
        await _ask_front_end(PendingCall(state, ctx, key, call, stand_in), spec)
    elif (tool := tools.get(call.name)) is None:
        others = f"Call one of these: {', '.join(tools)}." if tools else "There are no tools."
        state.refuse(call, f"Error: there is no tool {shorten(call.name, 80)!r}. {others}")
    else:
        await _call_own_tool(PendingCall(state, ctx, key, call, tool))
    if ctx.is_heard:
        ctx.emit(Update("result", state.results[call.id].text))


async def _ask_front_end(pending: PendingCall, spec: ToolSpec) -> None:
    """Wait for the result of a chat front end's own tool. Middleware sees it as any other."""
    state, ctx, key, call, _ = pending
    try:
        use = pending.as_use(json_object(call.arguments))
    except ArgumentError as error:
        return state.refuse(call, _bad_arguments(spec, error))
    ruling = await ruling_on(ctx, key, use)
    if ruling.refusal or ruling.asks:
        return state.refuse(call, ruling.refusal or _NO_APPROVALS)
    if not await _hand_over(pending):
        return state.refuse(call, DENIED)
    record_result(state, call, await ctx.receive(FRONT_END + call.id, str))
    state.results[call.id] = await ruled_result(ctx, key, use, state.results[call.id])
    return None


async def _hand_over(pending: PendingCall) -> bool:
    """Journal a front end's call as an effect. False if a person will not have it repeated.

    The question is no approval, since a page that is shown a call of its own tool runs it at once.
    """
    state, ctx, key, call, _ = pending
    idempotent = state.front_end is not None and call.name in state.front_end.idempotent
    arguments = json_object(call.arguments)
    if not idempotent and ctx.deps.replaced_run(ctx.top_state, call.name, arguments):
        prompt = f"{REPLACED.format(call.name)} Have the user's page do it again?"
        if not await ctx.ask(key, prompt, answer=bool, about={"arguments": arguments}):
            return False
    await ctx.effect(HAND_OVER + key, _HandOver(call.name), arguments, idempotent=idempotent)
    return True


class _HandOver(ManagedEffect):
    """Stands in the journal for a call that a front end makes."""

    stays_inside = True

    def __init__(self, name: str) -> None:
        self.__name__ = name

    async def __call__(self, arguments: dict[str, Any]) -> str:
        return "The user's page was told to do this."


async def _call_own_tool(pending: PendingCall) -> None:
    """Read the arguments, run one of the agent's tools, and have middleware check the result."""
    state, ctx, key, call, tool = pending
    try:
        values, note = _arguments(pending)
        if call.id not in state.approved and rules_for(ctx, "before_tool"):
            await decide(pending)  # the call or the rule came after `approve`
            if call.id in state.results:
                return
            values, note = _arguments(pending)
        # A child goes on only if it is given the same values, random defaults included.
        may_differ = tool.as_node or any(type(value) not in _PLAIN for value in values.values())
        if tool.delegates and may_differ and call.id not in state.approved:
            shown = await pending.shown() or {}
            values = pending.values_of(shown) if tool.as_node else tool.parameters.validate(shown)
    except ArgumentError as error:
        state.refuse(call, _bad_arguments(tool.spec, error))
        return
    use = pending.as_use(deepcopy(values)) if rules_for(ctx, "after_tool") else None
    with only_reading(tool.name if tool.read_only else reader.get()):
        await _Invocation(pending, values, note).run()
    if use:
        state.results[call.id] = await ruled_result(ctx, key, use, state.results[call.id])


def _bad_arguments(spec: ToolSpec, error: ArgumentError) -> str:
    schema = json.dumps(spec.parameters, ensure_ascii=False)
    return (
        f"Error: {spec.name} did not run, because of its arguments: {shorten(str(error), 1000)}. "
        f"Call it again with JSON that fits this schema: {schema}"
    )


def _arguments(pending: PendingCall) -> tuple[dict[str, Any], str]:
    """The values to call a tool with, and a note on any that were dropped.

    If the call needed approval, they are exactly those that were approved.
    """
    state, _, _, call, tool = pending
    values, dropped = pending.read()
    note = ""
    if dropped:
        names = shorten(", ".join(map(repr, dropped)), 200)
        warnings.warn(
            f"Dropped arguments that {tool.name} does not take: {names}.",
            AgentGraphWarning,
            stacklevel=1,
        )
        # Or the model would take a search that ignored its filter for a filtered one.
        note = f"[It ran without {names}, which it does not take.]\n"
    approved = state.approved.get(call.id)
    if approved is None and tool.requires_approval != "never":
        raise ArgumentError("they have not been approved")
    if approved is not None and as_shown(values) != approved:
        values = pending.values_of(approved)
    return values, note


class _Invocation(ManagedEffect):
    """Calls a tool with these `values`, as an effect or a child. `note` goes before its result."""

    def __init__(self, pending: PendingCall, values: dict[str, Any], note: str) -> None:
        tool = pending.tool
        self.__name__ = tool.name
        self.function = tool.fn
        self.takes_key = tool.uses_key
        self.stays_inside = getattr(tool.fn, "stays_inside", False)
        self._pending = pending
        self._values = values
        self._note = note
        self._unstorable: LiveObjectError | None = None

    async def run(self) -> None:
        """Put the call's result or its error into the state, from the journal if that has it."""
        state, ctx, key, call, tool = self._pending
        # The model's own words identify the call, since validation may add a random default.
        given = state.approved[call.id] if call.id in state.edited else json_object(call.arguments)
        try:
            if tool.delegates:  # the child journals its own effects
                result = await self._as_child(given)
            else:
                with ctx.doubts_by_name():  # `approve` has asked about those of earlier runs
                    result = await ctx.effect(
                        key,
                        self,
                        given,
                        idempotent=tool.idempotent,
                        read_only=tool.read_only,
                        retry=tool.retry,
                    )
        except (FatalError, LiveObjectError, TokenLimitError):
            raise
        except Exception as error:
            if is_from_middleware(error):
                raise
            is_in_doubt = ctx.outcome_of(key) == "in_doubt"
            made = already_made(ctx.effects_of(key), ctx.states_of(key))
            record_failure(state, call, str(Failure.of(error)), is_in_doubt, made)
        else:
            if self._unstorable:
                raise self._unstorable
            record_result(state, call, result)

    async def _as_child(self, given: dict[str, Any]) -> ToolResult | str:
        """Run a tool that is a graph, an agent or a node. Calls in doubt need a person inside it too."""
        state, ctx, key, _, tool = self._pending
        tools = ctx.deps.tools
        # A node knows a tool by its function's name.
        names = {n: {n, name_of(tools[n].fn)} if n in tools else {n} for n in state.doubts}
        earlier = {name for same in names.values() for name in same} - {"<lambda>"}
        passed = inherited(ctx)._replace(doubts=state.doubts)
        with passing_down(passed), ctx.doubts_by_name(earlier):
            if tool.graph:
                body = NodeBody(self._with_workspace, ctx.deps.given)
                ended = await ctx.call(key, tool.graph, NodeCall(arguments=given), deps=body)
                result = ended.tool_result or ""
            else:
                result = await self(given)
        if weighed := {effect.name for effect in ctx.effects_of(key)} & earlier:
            state.doubts = [name for name in state.doubts if not names[name] & weighed]
        return result

    async def __call__(self, arguments: dict[str, Any]) -> ToolResult | str:
        return await self._with_workspace(self._pending.ctx)

    async def _with_workspace(self, own: Context[Any]) -> ToolResult | str:
        """Call the tool on a copy of the workspace. `own` is the context of its node, if it is one."""
        state, ctx, _, _, tool = self._pending
        if not tool.uses_workspace:
            return (await self._call(own, None)).or_text()
        objects, meanwhile = ctx.deps.objects, ctx.deps.meanwhile
        values, before = join(state.workspace, state.live, objects), (state.workspace, state.live)
        if meanwhile:
            values = meanwhile.upon(values)
            before = split(values, objects, ctx.durable) if tool.read_only else before
        result = await self._call(own, workspace := Workspace(values))
        try:
            data, handles = split(workspace, objects, ctx.durable, known=state.workspace)
        except LiveObjectError as error:
            # The tool has done its work, so the journal must not say that it raised.
            self._unstorable = error
            result.text += "\nIts changes to the workspace were lost."
            return result
        patch, live = changes(before[0], data), None if handles == before[1] else handles
        if tool.read_only and (patch or live is not None):
            raise PermissionError("a read_only tool cannot change the workspace")
        if patch and is_too_large([result, patch]):
            result.text = f"{_TOO_MANY_CHANGES}\n{result.text}"
            return result
        if meanwhile and not tool.read_only:
            meanwhile.is_taken_in = True
        result.workspace, result.live = patch, live
        return result

    async def _call(self, own: Context[Any], workspace: Workspace | None) -> ToolResult:
        """Call the tool's function once, within its timeout."""
        _, ctx, key, _, tool = self._pending
        # A copy, so that a retry does not see what a failed try did to its arguments.
        values = deepcopy(self._values) if tool.retry or tool.as_node else self._values
        site = CallSite(own, key)
        call = tool.prepare(values, workspace, site, ctx.deps.given, self.idempotency_key)
        if tool.delegates or tool.timeout is None:  # a child's timeout is its node's
            result = await call_tool(call, own, self._note)
            result.is_verbatim &= not tool.delegates  # a secret may have been masked below
            return result
        try:
            async with asyncio.timeout(tool.timeout) as deadline:
                return await call_tool(call, own, self._note)
        except TimeoutError:
            if not deadline.expired():
                raise
            late = f"it timed out after {tool.timeout} s"
            if tool.idempotent:
                raise TimeoutError(late) from None
            raise InDoubtError(late, pause=tool.on_timeout == "ask") from None


def record_result(state: AgentState, call: ToolCall, result: ToolResult | str) -> None:
    """Put a finished call's result, and its changes to the workspace, into the state."""
    if isinstance(result, str):
        result = ToolResult(text=result)
    if result.workspace:
        state.workspace = with_changes(state.workspace, result.workspace)
    if result.live is not None:
        state.live = result.live
    state.results[call.id] = Message(
        role="tool",
        text=result.text,
        images=result.images,
        documents=result.documents,
        tool_call_id=call.id,
        is_verbatim=result.is_verbatim,
    )


def record_failure(
    state: AgentState, call: ToolCall, failure: str, is_in_doubt: bool, made: str = ""
) -> None:
    """Tell the model what a call raised, and of any calls that a child behind it had `made`."""
    advice = "Correct the arguments, or try another way."
    if is_in_doubt:
        advice = "It may have taken effect. Repeat it only if doing it twice would do no harm."
    state.refuse(call, f"Error: {call.name} raised {failure}\n{made or advice}")


def already_made(done: Sequence[Effect], states: Iterable[dict[str, Any]]) -> str:
    """A tool's result that tells the model of irreversible calls, or "" if it need know of none.

    `states` are those of the graphs that made them, as JSON. If middleware checks the results of any
    agent among those, this has only the calls' names and what a model itself sent.
    """
    if not (done := [effect for effect in done if not is_made_by_middleware(effect)]):
        return ""
    is_screened = any(state.get("is_screened") is True for state in states)
    lines = [_as_line(effect, is_screened) for effect in done[:_MOST_LINES]]
    if len(done) > _MOST_LINES:
        lines.append(f"- and {len(done) - _MOST_LINES} more")
    return "\n".join(
        ["Before that, it had already made these calls:", *lines, "Do not repeat them."]
    )


def _as_line(effect: Effect, is_screened: bool) -> str:
    given, value = effect.arguments, effect.result
    if list(given) == ["arguments"]:  # a tool's call, of whose result only the text is for a model
        given = given["arguments"]
        value = value.get("text", "") if isinstance(value, dict) and "workspace" in value else value
    elif is_screened:
        return f"- {effect.name} {'took' if effect.status == 'done' else 'may have taken'} effect"
    arguments, result = (shorten(json.dumps(v, ensure_ascii=False), 200) for v in (given, value))
    outcome = "took effect" if is_screened else f"returned {result}"
    outcome = outcome if effect.status == "done" else "may have taken effect"
    return f"- {effect.name}({arguments}) {outcome}"


@never_blocks
def observe(state: AgentState) -> Literal["continue", "limit"]:
    """Hand the round's results to the model: exactly one for each call."""
    calls = state.calls
    for call in calls:
        if call.id not in state.results:
            state.refuse(call, "This call did not run.")
    if state.doubts:  # a person has weighed these
        weighed = {call.name for call in calls if call.id in state.approved}
        state.doubts = [name for name in state.doubts if name not in weighed]
    state.messages += [state.results[call.id] for call in calls]
    if state.remarks:
        state.messages.append(Message(role="user", text="\n".join(state.remarks)))
    state.results, state.approved, state.remarks, state.edited = {}, {}, [], []
    if state.is_final and state.answer and state.answer.strip():
        state.messages.append(Message(role="assistant", text=state.answer))
    is_spent = state.iterations >= state.max_iterations and not state.is_final
    return "limit" if is_spent else "continue"
