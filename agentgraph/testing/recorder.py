"""Recording a test's runs once, and replaying them ever after."""

from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import Any, Unpack, overload

from agentgraph import Graph, Run, load_run, open_store
from agentgraph.agent import Agent, AgentRun, AgentState
from agentgraph.agent.agent import unattended
from agentgraph.agent.options import RunOptions
from agentgraph.api.graph import D
from agentgraph.engine.answers import checked_answer
from agentgraph.graph.plan import Plan
from agentgraph.replay.recording import Recording
from agentgraph.replay.replay import divergence, show_change
from agentgraph.state.state import S
from agentgraph.testing.given import GivenHooks
from agentgraph.testing.scripted import ScriptError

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
