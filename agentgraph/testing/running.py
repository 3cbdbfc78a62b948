"""Running one node, or a stretch of a graph, under the engine's own rules."""

from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from types import NoneType
from typing import Any, Generic

from agentgraph import Graph, GraphError, Run, StateError
from agentgraph.agent import AgentDeps
from agentgraph.api import verbs
from agentgraph.api.job import Job
from agentgraph.engine.signals import Stop
from agentgraph.graph.plan import Plan
from agentgraph.journal.failure import Failure
from agentgraph.journal.steps import Effect, Question, Scope, Step
from agentgraph.replay.missing_deps import Absent
from agentgraph.state.state import S, State
from agentgraph.support.functions import Function
from agentgraph.testing.agents import agent_deps
from agentgraph.testing.children import OwnDeps
from agentgraph.testing.given import GivenHooks, InTurn
from agentgraph.testing.lone import deps_type_of, lone_plan
from agentgraph.testing.scripted import ScriptError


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
    deps_type = deps_type_of(node)
    plan = lone_plan(node, type(state), deps_type)
    if deps is None and deps_type is not NoneType:
        deps = agent_deps() if deps_type is AgentDeps else Absent(deps_type)
    hooks = GivenHooks(answers, effects, events, OwnDeps(deps, deps_type, may_lack=True), winner)
    limit = verbs.DEFAULT_MAX_STEPS
    job = verbs.start(plan, state, deps, None, limit, error=_arrival(error), hooks=hooks)
    return NodeResult.of(finish(job, hooks))


def run_graph(
    graph: Graph[S, Any],
    state: S,
    *,
    start: Function | str | None = None,
    stop_before: Function | str | None = None,
    deps: Any = None,
    answers: Mapping[str, Any] | None = None,
    effects: Mapping[str, Any] | None = None,
    events: Mapping[str, Any] | None = None,
    winner: str | InTurn | None = None,
    error: Exception | None = None,
) -> Run[S]:
    """Run a graph from the node `start`, until an edge leads to the node `stop_before`.

    A run that stops there is `cancelled`. The other options are those of `run_node`.
    """
    __tracebackhide__ = True
    plan = plan_of(graph)
    # Bound deps are often the real ones, which a mistyped key in `effects` must not reach.
    unbound = graph if graph.deps_type is AgentDeps else graph.bind(None)
    deps = unbound.deps_for(deps, absent=True)
    hooks = _StoppingHooks(
        answers, effects, events, OwnDeps(deps, graph.deps_type, may_lack=True), winner
    )
    hooks.stop_before = None if stop_before is None else plan.name_of(stop_before)
    job = verbs.start(
        plan,
        state,
        deps,
        None,
        verbs.DEFAULT_MAX_STEPS,
        node=None if start is None else plan.name_of(start),
        error=_arrival(error),
        hooks=hooks,
    )
    return finish(job, hooks)


def plan_of(graph: Graph[Any, Any]) -> Plan:
    """The plan of what must be a graph."""
    if not isinstance(graph, Graph):
        raise GraphError(
            f"This takes a Graph, not a {type(graph).__name__}. For an agent, pass agent.graph."
        )
    return graph.plan


def finish(job: Job, hooks: GivenHooks) -> Run[Any]:
    """Do `job`, and insist that it uses all that the test gave."""
    __tracebackhide__ = True
    try:
        run = job.wait()
    except Exception as error:
        if unused := hooks.unused():
            BaseException.__setattr__(
                error, "__notes__", [*getattr(error, "__notes__", ()), unused]
            )
        raise
    if unused := hooks.unused():
        raise ScriptError(unused)
    return run


def changes_between(before: dict[str, Any], after: dict[str, Any], state: State) -> dict[str, Any]:
    """The fields of `state` whose JSON differs between `before` and `after`."""
    return {name: getattr(state, name) for name in after if before.get(name, ...) != after[name]}


class _StoppingHooks(GivenHooks):
    stop_before: str | None = None

    def entering(self, scope: Scope, step: Step, fn: Function) -> None:
        # Not at the first step, so that a test can go once round a loop.
        if step.node == self.stop_before and step.index and not scope.address:
            raise Stop


def _arrival(error: Exception | None) -> Failure | None:
    """`error` as the cause of a run's first step. The node gets the very object, as over an edge."""
    if error is None:
        return None
    if not isinstance(error, Exception):
        raise GraphError(f"error= takes an exception such as TimeoutError(), not {error!r}.")
    given = error

    class Given(Failure):
        def rebuild(self) -> Exception:
            return given

    failure = Failure.of(error)
    return Given(*(getattr(failure, part.name) for part in fields(Failure)))
