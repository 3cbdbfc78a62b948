"""Tests on recorded runs: the `recorded` fixture's runs, and one step of a run."""

from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import Any, Unpack, overload

from agentgraph import Graph, GraphError, Run, load_run, open_store
from agentgraph.agent import Agent, AgentRun, AgentState
from agentgraph.agent.agent import unattended
from agentgraph.agent.options import RunOptions
from agentgraph.api.graph import D
from agentgraph.engine.answers import checked_answer
from agentgraph.engine.hooks import UNANSWERED
from agentgraph.engine.signals import Stop
from agentgraph.graph.plan import Plan
from agentgraph.journal.rules import Call
from agentgraph.journal.steps import Question, Scope, Step
from agentgraph.replay.recording import Recording
from agentgraph.replay.replay import Replay, divergence, show_change
from agentgraph.state.state import S
from agentgraph.support.functions import Function
from agentgraph.testing.given import GivenHooks, finish
from agentgraph.testing.scripted import ScriptError
from agentgraph.testing.single_node import NodeResult, changes_between

Answers = Mapping[str, Any] | None


class Recorder:
    """What the `recorded` fixture gives. Its runs are kept in `folder` as `name.jsonl`, `name.2.jsonl`, ...

    Only with `record` does anything run for real.
    """

    def __init__(self, folder: Path, name: str, *, record: bool) -> None:
        self._folder = folder
        self._name = name
        self._record = record
        self._runs = 0

    @overload
    def __call__(
        self,
        subject: Agent,
        given: str,
        /,
        *,
        answers: Answers = None,
        **options: Unpack[RunOptions],
    ) -> AgentRun: ...
    @overload
    def __call__(
        self, subject: Graph[S, D], given: S, /, *, answers: Answers = None, deps: D | None = None
    ) -> Run[S]: ...
    def __call__(
        self, subject: Any, given: Any, /, *, answers: Answers = None, **options: Any
    ) -> Run[Any]:
        """Run an agent on a query, or a graph on a state. `answers` are by key."""
        __tracebackhide__ = True
        self._runs += 1
        path = self._folder / f"{self._name}{f'.{self._runs}' if self._runs > 1 else ''}.jsonl"
        hooks = GivenHooks(answers)
        if self._record:
            run = _record(subject, given, hooks, options, path)
        elif not path.exists():
            raise ScriptError(f"There is no recording {path}. Run pytest with --record to make it.")
        elif isinstance(subject, Agent):
            if options.get("thread"):  # its history is in the recording, and no store is to change
                subject = unattended(subject, open_store())
            # As `agent.run` does it, so that the conversation goes on to the test's next run.
            job = subject.job(given, **options)
            state, setup = job.beginning()["given"], job.setup
            run = _replay(subject.plan, state, hooks, path, lambda run: setup.replay(run).wait())
            job.finish(run)
        else:
            replay = partial(subject.replay, deps=options.get("deps"))
            run = _replay(subject.plan, given, hooks, path, replay)
        if run.status == "failed" and run.error:
            error = run.error.rebuild()
            vars(error)["run"] = run
            raise error
        if unused := hooks.unused():
            raise ScriptError(unused)
        return run


def _record(
    subject: Any, given: Any, hooks: GivenHooks, options: dict[str, Any], path: Path
) -> Run[Any]:
    def keep(run: Run[Any]) -> None:
        path.parent.mkdir(parents=True, exist_ok=True)
        run.store.export(run.id, path)

    try:
        run: Run[Any] = subject.run(given, **options)
        while answers := hooks.answers_to(run.questions, run):
            again = options.keys() & {"deps", "display", "on_event"}
            run = subject.resume(run, answers, **{name: options[name] for name in again})
    except Exception as error:
        if isinstance(failed := getattr(error, "run", None), Run):
            keep(failed)
        raise
    keep(run)
    return run


def _replay(
    plan: Plan, state: Any, hooks: GivenHooks, path: Path, replay: Callable[[Run[Any]], Run[Any]]
) -> Run[Any]:
    __tracebackhide__ = True
    try:
        recorded = load_run(path)
        _check_input(plan, state, recorded)
        _check_answers(hooks, recorded)
        return replay(recorded)
    except Exception as error:
        error.add_note(
            f"The recording is {path}. If the change is meant, run pytest with --record."
        )
        raise


def _check_input(plan: Plan, state: Any, recorded: Run[Any]) -> None:
    top = recorded.record.top
    then = Recording(recorded.record, plan).state(top.visits[0])[1]
    adopted, now = plan.drafts.adopt(state)
    chosen = state.keys() if isinstance(state, dict) else state.model_fields_set
    # A default that is made anew each time, such as an id, is no other input. An empty one is.
    made = {
        name
        for name, field in plan.drafts.cls.model_fields.items()
        if field.default_factory
        and name not in chosen
        and field.get_default(call_default_factory=True, validated_data=dict(adopted))
    }
    if isinstance(adopted, AgentState):
        made |= {"functions", "owner", "origin", "thread"}  # its notes of its own
    then, now = ({k: v for k, v in s.items() if k not in made} for s in (then, now))
    if recorded.thread and getattr(adopted, "thread", None):
        then, now = map(_without_history, (then, now))
    if then != now:
        change = show_change(then, now)
        raise divergence(recorded.id, top, top.visits[0], "is given another input", change)


def _without_history(turn: dict[str, Any]) -> dict[str, Any]:
    """What the caller gave a turn of a thread. The rest came from the turns before it."""
    options = ("tools", "tool_choice", "structured", "max_iterations")
    return {"query": turn["messages"][-1], **{name: turn[name] for name in options}}


def _check_answers(hooks: GivenHooks, recorded: Run[Any]) -> None:
    questions = recorded.record.questions
    for id, answer in hooks.answers_to(questions.values(), recorded).items():
        question = questions[id]
        if (now := checked_answer(question, answer)) != question.answer or not question.answered:
            raise ScriptError(
                f"The test gives another answer to {question.key!r} than the recorded one.\n"
                + show_change(question.answer, now)
            )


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
        given = GivenHooks(answers, effects)
        replay = _StepReplay(self._run, self._graph.plan, self._step, given)
        deps = self._graph.deps_for(deps, absent=True)
        job = replay.job(self.state, deps, self._run.record.max_steps)
        return NodeResult.of(finish(given, job.wait))


class _StepReplay(Replay):
    """Replays one step, without comparing its edge or state with the recorded ones."""

    def __init__(self, run: Run[Any], plan: Plan, step: Step, given: GivenHooks) -> None:
        super().__init__(run, plan)
        self._recorded = step
        self._given = given

    def _entry(self) -> dict[str, Any]:
        step, record = self._recorded, self.record
        error = record.top.steps[step.index - 1].error if step.index else record.start.error
        return {"node": self.recording.name(step, step.node), "error": error}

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
