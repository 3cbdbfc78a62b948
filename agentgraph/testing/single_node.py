"""One node or hook with no graph, and the state and deps that an agent's nodes need."""

import inspect
from collections.abc import Awaitable, Callable, Iterable, Mapping
from dataclasses import dataclass, field, replace
from types import NoneType
from typing import Any, Generic, TypeVar, get_args, get_origin, overload

from agentgraph import Context, GraphError, Run, StateError
from agentgraph.agent import AgentDeps, AgentState, Middleware
from agentgraph.agent.approvals import Approver
from agentgraph.agent.middleware import wanted_deps
from agentgraph.agent.output import output_for
from agentgraph.api import verbs
from agentgraph.graph.nodes import END, labels_of, node_options
from agentgraph.graph.plan import Plan, build_plan
from agentgraph.graph.shape import Edge
from agentgraph.journal.failure import Failure
from agentgraph.journal.steps import Effect, Question
from agentgraph.models import Message, Model, ToolCall
from agentgraph.replay.missing_deps import Absent
from agentgraph.state.state import S, State
from agentgraph.support.functions import Function, resolve
from agentgraph.testing.given import GivenHooks, InTurn, OwnDeps, as_failure, finish
from agentgraph.testing.scripted import ScriptedModel, ScriptError
from agentgraph.tools.parameters import as_shown, read_arguments
from agentgraph.tools.tool import Tools, by_name

T = TypeVar("T")
A = TypeVar("A", bound=AgentState)


@dataclass(frozen=True)
class NodeResult(Generic[S]):
    """What a node did. One that `paused` on a question or event has no edge and no changes.

    `changes` maps each field that changed to its new value. `questions` and `effects` include
    those of child graphs. `failures` has the error of each attempt that was retried.
    """

    edge: str | None
    state: S
    changes: dict[str, Any]
    paused: bool
    questions: list[Question]
    effects: list[Effect]
    failures: list[Failure]
    run: Run[S] = field(repr=False)

    @classmethod
    def of(cls, run: Run[S]) -> "NodeResult[S]":
        """What the only step of `run` did."""
        top = run.record.top
        return cls(
            edge=top.visits[0].edge,
            state=run.state,
            changes=changes_between(top.state_before(0), top.state, run.state),
            paused=bool(run.waits),
            questions=list(run.record.questions.values()),
            effects=[e for scope in top.walk() for step in scope.visits for e in step.effects],
            failures=top.visits[0].failures,
            run=run,
        )


def run_node(
    node: Function,
    state: S,
    *,
    deps: Any = None,
    answers: Mapping[str, Any] | None = None,
    effects: Mapping[str, Any] | None = None,
    events: Mapping[str, Any] | None = None,
    winner: str | InTurn | None = None,
    error: Exception | None = None,
) -> NodeResult[S]:
    """Run one node, with no graph. `state` is left as it is, and neither retries nor timers wait.

    Args:
        deps: Needed only by effects that are not given, and by a node that reads them itself.
        answers: Answers by the key of their question. `TimeoutError` misses its deadline.
        events: Events by name. `TimeoutError` misses the deadline.
        effects: Results, or exceptions to raise, by the key of their effect.
        winner: The branch that wins each `ctx.race` that has it.
        error: What the node finds in `ctx.error`.
    """
    __tracebackhide__ = True
    if not callable(node):
        raise GraphError(
            f"run_node takes a node's function, not {node!r}. For a graph, use run_graph."
        )
    if not isinstance(state, State):
        raise StateError(f"run_node takes an instance of a State, not a {type(state).__name__}.")
    wanted = _hint(node, 0)
    if type(state) is AgentState and isinstance(wanted, type) and issubclass(wanted, AgentState):
        state = wanted.model_validate({n: getattr(state, n) for n in state.model_fields_set})  # type: ignore[assignment]
    deps_type = next(iter(get_args(_hint(node, 1))), Any)  # the D of its Context[D]
    plan = _plan_for(node, type(state), deps_type)
    if deps is None and deps_type is not NoneType:
        deps = agent_deps() if deps_type is AgentDeps else Absent(deps_type)
    hooks = GivenHooks(answers, effects, events, OwnDeps(deps, deps_type, may_lack=True), winner)
    job = verbs.start(plan, state, deps, None, error=as_failure(error), hooks=hooks)
    return NodeResult.of(finish(hooks, job.wait))


def run_hook(
    hook: Callable[..., Awaitable[T]],
    *args: Any,
    deps: Any = None,
    tags: Mapping[str, str] | None = None,
    answers: Mapping[str, Any] | None = None,
    effects: Mapping[str, Any] | None = None,
    events: Mapping[str, Any] | None = None,
) -> T:
    """Call a function that takes a `ctx` with `args`, with no agent. Gives its result, or raises its error.

    It may be a method of middleware, a system prompt or a tool that runs as a node. The options are
    those of `run_node`.
    """
    __tracebackhide__ = True
    fn, results = getattr(hook, "fn", hook), []
    hints = {n: resolve(p.annotation, fn) for n, p in inspect.signature(fn).parameters.items()}
    name = next((n for n, hint in hints.items() if (get_origin(hint) or hint) is Context), "ctx")
    place = [*hints].index(name) if name in hints else len(args)
    deps_type = next(iter(get_args(hints.get(name))), Any)

    async def call(state: State, ctx: Context[Any]) -> None:
        if place <= len(args):
            results.append(await ctx.invoke(fn, *args[:place], ctx, *args[place:]))
        else:
            results.append(await ctx.invoke(fn, *args, **{name: ctx}))

    if isinstance(owner := getattr(fn, "__self__", None), Middleware):
        deps_type = wanted_deps(owner) or deps_type
    if deps is None and deps_type is not NoneType:
        deps = Absent(deps_type)
    hooks = GivenHooks(answers, effects, events, OwnDeps(deps, deps_type, may_lack=True))
    plan = _plan_for(call, State, Any)
    run = finish(hooks, verbs.start(plan, State(), deps, None, tags=tags, hooks=hooks).wait)
    if run.waits:
        raise ScriptError(f"It waits for {run.waits[0].key!r}. Give that in answers= or events=.")
    return results[-1]  # type: ignore[no-any-return]


def changes_between(before: dict[str, Any], after: dict[str, Any], state: State) -> dict[str, Any]:
    """The fields of `state` whose JSON differs between `before` and `after`."""
    return {name: getattr(state, name) for name in after if before.get(name, ...) != after[name]}


@dataclass(frozen=True, slots=True)
class SingleNodePlan(Plan):
    """One node whose every edge leads to END. It is no graph, as far as coverage goes."""


class _AnyLabel(dict[str | None, Edge]):
    """The edges of a node whose annotation does not list its labels."""

    def __contains__(self, label: object) -> bool:
        return True

    def __missing__(self, label: str | None) -> Edge:
        return replace(self[None], label=label)


def _plan_for(node: Function, state: type[State], deps: Any) -> SingleNodePlan:
    """A plan that runs `node` alone, checked as a graph would check it."""
    name = node_options(node).name
    labels = labels_of(_hint(node, "return"))
    plan = build_plan(name, state, {node: dict.fromkeys(labels or [None], END)}, deps, ())
    row = plan.nodes[name]
    if labels is None:
        row = replace(row, edges=_AnyLabel(row.edges))
    return SingleNodePlan(
        plan.shape, {name: row}, plan.drafts, (), plan.needs_loop, plan.takes_context
    )


def _hint(node: Function, place: int | str) -> Any:
    fn = node_options(node).fn
    signature = inspect.signature(fn)
    annotations: dict[int | str, Any] = {"return": signature.return_annotation}
    annotations.update(enumerate(p.annotation for p in signature.parameters.values()))
    try:
        return resolve(annotations.get(place, inspect.Parameter.empty), fn)
    except NameError:
        return Any  # building the plan reports it


@overload
def agent_state(
    *reply: str | ToolCall, query: str = ..., approved: Tools = (), state: type[A], **fields: Any
) -> A: ...
@overload
def agent_state(
    *reply: str | ToolCall, query: str = ..., approved: Tools = (), **fields: Any
) -> AgentState: ...
def agent_state(
    *reply: str | ToolCall,
    query: str = "Go ahead.",
    approved: Tools = (),
    state: type[AgentState] = AgentState,
    **fields: Any,
) -> AgentState:
    """The state in which the model has just answered `query` with these calls or this text.

    With no `reply`, it has yet to be asked. Calls of the `approved` tools have passed `approve`.
    `fields` sets other fields, such as `workspace`, or those of the subclass that is given as `state`.
    """
    messages = [Message(role="user", text=query)]
    if reply:
        messages.append(ScriptedModel().reply_for(reply).message)
    tools = by_name(approved)
    approvals = {
        call.id: as_shown(
            read_arguments(call.arguments, tools[call.name].parameters, may_drop=False)[0]
        )
        for call in messages[-1].tool_calls
        if call.name in tools
    }
    usual = {"messages": messages, "iterations": len(messages) - 1, "approved": approvals}
    return state.model_validate(usual | fields)


def agent_deps(
    tools: Tools = (),
    *,
    model: Model | None = None,
    system_prompt: str = "",
    approver: Approver | None = None,
    response_format: Any = "text",
    deps: Any = None,
    middleware: Iterable[Middleware[Any]] = (),
) -> AgentDeps:
    """An agent's deps. By default the model has an empty script, and approvals pause.

    `deps` is what its tools' `Deps` parameters get.
    """
    return AgentDeps(
        model=ScriptedModel() if model is None else model,
        tools=by_name(tools),
        system_prompt=system_prompt,
        approver=approver,
        output=output_for(response_format),
        given=deps,
        middleware=tuple(middleware),
    )
