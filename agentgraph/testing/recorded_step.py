"""One step of a recorded run, as a unit test of its node."""

from collections.abc import Callable, Mapping
from typing import Any

from agentgraph import Graph, GraphError, Run
from agentgraph.agent import Agent
from agentgraph.api import verbs
from agentgraph.engine.hooks import UNANSWERED
from agentgraph.engine.signals import Stop
from agentgraph.graph.plan import Plan
from agentgraph.journal.rules import Call
from agentgraph.journal.steps import Question, Scope, Step
from agentgraph.replay.recording import Recording
from agentgraph.replay.replay import Replay, divergence
from agentgraph.support.functions import Function
from agentgraph.testing.given import GivenHooks
from agentgraph.testing.running import NodeResult, changes_between, finish


class RecordedStep:
    """Step `index` of `run`: the name of its `node`, the `state` that it got, and its `changes`."""

    def __init__(self, subject: Graph[Any, Any] | Agent, run: Run[Any], index: int) -> None:
        self._graph: Graph[Any, Any] = subject.graph if isinstance(subject, Agent) else subject
        self._run = run
        top, recording = run.record.top, Recording(run.record, self._graph.plan)
        if type(index) is not int or not 0 <= index < len(top.visits):
            raise GraphError(
                f"Run {run.id} has no step {index!r}. Give a number from 0 to {len(top.visits) - 1}."
            )
        step = self._step = top.visits[index]
        self._arrived_by = top.steps[index - 1].error if index else run.record.start.error
        self.node = recording.name(step, step.node)
        if self.node not in self._graph.plan.nodes:
            raise divergence(run.id, top, step, "is no longer in the graph")
        self.state, before = recording.state(step)
        state, after = recording.state(step, is_after=True)
        touched = {change["path"][0] for change in step.patch if change["path"]}
        self.changes = {
            name: value
            for name, value in changes_between(before, after, state).items()
            # Otherwise it is a new field, whose default may be random.
            if name in touched or recording.is_migrated(step)
        }

    def run(
        self,
        *,
        deps: Any = None,
        answers: Mapping[str, Any] | None = None,
        effects: Mapping[str, Any] | None = None,
    ) -> NodeResult[Any]:
        """Run today's node on `state`, with the recorded effects and answers. No effect takes place.

        `answers` and `effects` replace or add to the recorded ones, as `run_node` takes them.
        """
        __tracebackhide__ = True
        plan, given = self._graph.plan, GivenHooks(answers, effects)
        job = verbs.start(
            plan,
            self.state,
            self._graph.deps_for(deps, absent=True),
            None,
            self._run.record.max_steps,
            node=self.node,
            error=self._arrived_by,
            tags=self._run.tags,
            run_id=self._run.id,
            hooks=_StepReplay(self._run, plan, self._step, given),
        )
        return NodeResult.of(finish(job, given))


class _StepReplay(Replay):
    """Leaves the step's edge and state for the test to judge."""

    def __init__(self, run: Run[Any], plan: Plan, step: Step, given: GivenHooks) -> None:
        super().__init__(run, plan)
        self._recorded = step
        self._given = given

    def _step(self, scope: Scope) -> Step:
        return super()._step(scope) if scope.address else self._recorded

    def entering(self, scope: Scope, step: Step, fn: Function) -> None:
        if scope.address:
            super().entering(scope, step, fn)
        elif scope.steps:
            raise Stop
        else:
            # The ids of its questions and its idempotency keys are made from this.
            step.index = self._recorded.index

    def left(self, scope: Scope, step: Step) -> None:
        if scope.address:
            super().left(scope, step)

    def stand_in(self, scope: Scope, call: Call) -> Callable[[], Any]:
        return self._given.stand_in(scope, call) or super().stand_in(scope, call)

    def answer(self, scope: Scope, question: Question) -> Any:
        given = self._given.given_for(scope, question)
        return super().answer(scope, question) if given is UNANSWERED else given
