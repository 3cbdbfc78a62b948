"""Running today's code on a recorded run's effects and answers, until the two part."""

from __future__ import annotations

import difflib
import json
import re
from collections import Counter
from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any, NoReturn

from agentgraph.api import verbs
from agentgraph.api.forms import BaseJob
from agentgraph.api.job import Job
from agentgraph.api.run import Run
from agentgraph.engine.executors import Executor
from agentgraph.engine.hooks import UNANSWERED, Hooks
from agentgraph.engine.signals import Halt, Interrupt, Stop
from agentgraph.errors import DriftError, GraphError, ReplayError, StateError
from agentgraph.graph.plan import Plan
from agentgraph.journal.events import RaceDecided
from agentgraph.journal.failure import Failure
from agentgraph.journal.outcomes import ErrorOutcome
from agentgraph.journal.rules import Call
from agentgraph.journal.steps import Activity, Effect, Question, Scope, Step
from agentgraph.replay.missing_deps import AbsentDepsError
from agentgraph.replay.recording import Recording, retried_errors
from agentgraph.support.functions import Function
from agentgraph.support.secrets import known_secrets, masked, redact
from agentgraph.support.text import visible

_MOST_LINES = 60  # of a diff
_WIDEST_LINE = 160
_ONLY_A_SECRET = "They differ only in a value that the journal masks. Keep secrets in deps."


class Playback(Hooks):
    """Hooks that run `plan` from where `run` began, and give its effects their recorded outcomes.

    A subclass says which recorded call a new one stands for, and what to do if there is none.
    """

    def __init__(self, run: Run[Any], plan: Plan) -> None:
        self.record = run.record
        self.recording = Recording(run.record, plan)
        self._outcomes: dict[tuple[int, str], ErrorOutcome | None] = {}  # of the last tries

    async def sleep(self, seconds: float, wait: Callable[[float], Awaitable[Any]]) -> None:
        """No time passes."""

    async def respond(self, scope: Scope, question: Question, responder: Any) -> None:
        """No responder is asked."""

    def known_outcome(self, scope: Scope, call: Call) -> ErrorOutcome | None:
        return self._outcomes.pop((scope.number, call.key), None)

    def first_state(self) -> Any:
        """What the recorded run was given, as today's model."""
        return self.recording.state(self.record.top.visits[0])[0]

    def job(self, state: Any, deps: Any, max_steps: int) -> Job:
        """The run again, under the same id, in a store of its own."""
        start = self.record.start
        same: dict[str, Any] = {"run_id": self.record.id, "nonce": start.nonce, "tags": start.tags}
        return verbs.start(
            self.recording.plan, state, deps, None, max_steps, hooks=self, **same, **self._entry()
        )

    def _entry(self) -> dict[str, Any]:
        """The node that the run begins at, the error that it finds there, and its breakpoints."""
        top, start, nodes = self.record.top, self.record.start, self.recording.plan.nodes
        first, node = top.visits[0], None
        if start.node != start.shape.nodes[0]:
            node = self.recording.name(first, first.node)
            if node not in nodes:
                raise divergence(self.record.id, top, first, "is no longer in the graph")
        renamed = (top.renamed.get(name, name) for name in start.pause_before)
        breakpoints = [name for name in renamed if name in nodes]
        return {"node": node, "error": start.error, "pause_before": breakpoints}

    def _last_outcome(self, scope: Scope, step: Step, effect: Effect, call: Call) -> Any:
        """Return or raise what `effect`, of the recorded `step`, ended with."""
        if effect.status == "done":
            try:
                return call.result.decode(effect.result, effect.details)
            except StateError as error:
                self._diverge(scope, f"cannot use the recorded result of {effect.key!r}: {error}")
        if effect.status != "failed" and _last_doubt(step, effect.key):
            raise Interrupt
        if effect.errors and effect.status != "started":
            self._outcomes[scope.number, call.key] = effect.outcomes[-1]
            raise effect.errors[-1].rebuild()
        # A timeout cut it off: the node's, a parent node's, or one that the node handled.
        failures = (step.error, *step.failures[-1:], self.record.error)
        timeout = next((f for f in failures if f and f.name == "TimeoutError"), None)
        raise timeout.rebuild() if timeout else TimeoutError()

    def _diverge(
        self, scope: Scope, what: str, step: Step | None = None, diff: str = ""
    ) -> NoReturn:
        raise Halt(self._divergence(scope, what, step, diff))

    def _divergence(
        self, scope: Scope, what: str, step: Step | None = None, diff: str = ""
    ) -> DriftError:
        step = step or scope.current
        assert step is not None
        return divergence(self.record.id, scope, step, what, diff)


class Replay(Playback):
    """Hooks that play back the effects and answers of `run`, and halt where today's code differs."""

    def __init__(self, run: Run[Any], plan: Plan) -> None:
        if not isinstance(run, Run):
            raise GraphError(
                f"replay takes a Run, not a {type(run).__name__}. "
                "Get one from store.load(id) or load_run(path)."
            )
        super().__init__(run, plan)
        self._recordings: dict[Any, Recording] = {(): self.recording}  # by address
        self._plans: dict[int, Plan] = {}  # of the children, by the id of their shape
        self._scopes = {scope.address: scope for scope in run.record.scopes}
        self._calls: Counter[Effect] = Counter()
        self.now = lambda: run.record.start.at  # so that only the recording lets a deadline pass
        # Formats 1 and 2 counted every step, so a run may have hit a limit that today's would not.
        has_hit_limit = run.error is not None and run.error.name == "StepLimitError"
        self.counts_every_step = has_hit_limit and not run.record.is_at_limit

    def conclude(self, run: Run[Any], error: Exception | None) -> Run[Any]:
        """The replayed run, if it stopped where and as the recorded one did. Else raise."""
        __tracebackhide__ = True
        if run.current is None or run.status == "cancelled":
            return run
        scope = _innermost(run.record.top)
        assert scope.current is not None
        then, now = self._ending(self.record.top.current, run), ending(run.status, run.error)
        if then != now:
            stopped = "is waiting" if run.status == "waiting" else "paused"
            what = f"raised {run.error}" if run.error else stopped
            change = show_change(then, now)
            found = self._divergence(scope, f"{what}, unlike the recorded step", diff=change)
        elif skipped := self._skipped(self._step(scope), scope.current):
            found = self._divergence(scope, f"left out the recorded {skipped}")
        else:
            return run
        found.run = run
        raise found from error

    def _ending(self, recorded: Step | None, run: Run[Any]) -> dict[str, Any]:
        if recorded is None or recorded.index != len(run.steps):
            return ending("finished", None)
        return ending(self.record.status, self.record.error)

    def deps_of_child(self, graph: Any, deps: Any, is_bound: bool) -> Any:
        self._plans[id(graph.plan.shape)] = graph.plan
        return deps

    def entering(self, scope: Scope, step: Step, fn: Function) -> None:
        if scope.address and step.index == 0:
            if (recorded := self._scopes.get(scope.address)) is None:
                self._diverge(scope, f"began the child {scope.key!r}, which was not recorded")
            plan = self._plans[id(scope.shape)]
            self._recordings[scope.address] = Recording(self.record, plan, recorded)
            self._compare_states(scope, step, self._step(scope), is_after=False)
        expected = self._step(scope)
        if self._recordings[scope.address].name(expected, expected.node) != step.node:
            self._diverge(scope, f"is where the recording has {expected.node}")
        if expected is self.record.top.current and self.record.status in ("running", "cancelled"):
            raise Stop

    def left(self, scope: Scope, step: Step) -> None:
        recorded = self._scopes[scope.address]
        if step.index >= len(recorded.steps):
            why = self.record.error or f"it is {self.record.status}"
            self._diverge(scope, f"finished, but the recording stops here: {why}", step)
        then = recorded.steps[step.index]
        target = self._recordings[scope.address].name(then, then.target)
        if (then.edge, target, bool(then.error)) != (step.edge, step.target, bool(step.error)):
            self._diverge(scope, "took another edge", step, show_change(_way(then), _way(step)))
        if skipped := self._skipped(then, step):
            self._diverge(scope, f"left out the recorded {skipped}", step)
        if then.patch != step.patch:
            self._compare_states(scope, step, then, is_after=True)

    def stand_in(self, scope: Scope, call: Call) -> Callable[[], Any]:
        step = self._step(scope)
        same_key = step.activity.effects.get(call.key)
        if not same_key and _last_doubt(step, call.key):  # the recorded run had more to ask about
            return _interrupt
        if not same_key:
            self._diverge(scope, f"ran the effect {call.key!r}, which was not recorded")
        # Failing that, the same values may be passed by keyword now, which changes the digest.
        effect = step.activity.effect(call.key, call.digest, call.alias) or next(
            (e for e in same_key if _text(e.arguments) == _text(call.arguments)), None
        )
        if effect is None:
            change = show_change(same_key[-1].arguments, masked(call.arguments, known_secrets()))
            what = f"gave the effect {call.key!r} other arguments"
            self._diverge(scope, what, diff=change or _ONLY_A_SECRET)
        return partial(self._play, scope, step, effect, call)

    def recorded(self, scope: Scope, step: Step) -> Activity:
        return self._step(scope).activity

    def decided_race(self, scope: Scope, key: str, names: list[str]) -> RaceDecided | None:
        return self._step(scope).activity.races.get(key)

    def _play(self, scope: Scope, step: Step, effect: Effect, call: Call) -> Any:
        recorded, number = self._scopes[scope.address], self._calls[effect]
        self._calls[effect] += 1
        if number < len(errors := retried_errors(self.record, recorded, step, effect)):
            self._outcomes[scope.number, call.key] = effect.outcomes[number]
            raise errors[number].rebuild()
        return self._last_outcome(scope, step, effect, call)

    def answer(self, scope: Scope, question: Question) -> Any:
        step = self._step(scope)
        if question.in_doubt:
            return self._ruling(scope, step, question.key)
        if recorded := self.record.questions.get(question.id):
            return (
                recorded if recorded.answered else TimeoutError if recorded.expired else UNANSWERED
            )
        for asked in reversed(step.questions):
            if asked.key == question.key and not asked.in_doubt:
                change = show_change(_asked(asked), _asked(question))
                self._diverge(scope, f"asked {question.key!r} differently", diff=change)
        return self._diverge(scope, f"asked {question.key!r}, which was not recorded")

    def has_event(self, scope: Scope, name: str, id: str) -> bool:
        return id in self.record.questions

    def _ruling(self, scope: Scope, step: Step, key: str) -> Any:
        """The answer to a doubt: "retry" for as long as the recording has outcomes to give."""
        recorded, doubt = self._scopes[scope.address], _last_doubt(step, key)
        if doubt is None or any(
            self._calls[effect] < len(retried_errors(self.record, recorded, step, effect))
            for effect in step.activity.effects.get(key, ())
        ):
            unspent = step.activity.doubts.get(("call", key))
            return unspent.answer if unspent and unspent.answered else "retry"
        return doubt.answer if doubt.answered else UNANSWERED

    def _step(self, scope: Scope) -> Step:
        """The recorded step that matches the one under way."""
        step = self._recordings[scope.address].step(len(scope.steps))
        assert step is not None, "`left` compares the targets"
        return step

    @staticmethod
    def _skipped(then: Step, now: Step) -> str | None:
        # What came before a `recover` may be the work of code that was since mended.
        if not (then.effects or then.questions or then.children) or then.activity.recoveries:
            return None
        return min(_done_in(then) - _done_in(now), default=None)

    def _compare_states(self, scope: Scope, step: Step, recorded: Step, is_after: bool) -> None:
        recording = self._recordings[scope.address]
        if (then := recording.stored(recorded, is_after)) == scope.state:
            return
        # A field that is new, and still has its default, is no change of behaviour.
        compared = {*then, *(change["path"][0] for change in step.patch if change["path"])}
        try:
            typed, then = recording.state(recorded, is_after, then)
        except DriftError as error:
            self._diverge(scope, "cannot use the recorded state", step, visible(str(error)))
        if recording.is_migrated(recorded):
            compared = {*then}
        if then != scope.state:  # each process writes a set in another order
            values = vars(recording.plan.drafts.whole.decode(scope.state, scope.details))
            compared -= {name for name, value in vars(typed).items() if value == values[name]}
        then, now = ({k: v for k, v in s.items() if k in compared} for s in (then, scope.state))
        if then != now:
            what = "left another state" if is_after else "was given another state"
            self._diverge(scope, what, step, show_change(then, now))


class ReplayJob(BaseJob[Any]):
    """The job of the verb `replay`. `wrap` makes its result from the replayed run."""

    def __init__(
        self, replay: Replay, deps: Any, wrap: Callable[[Run[Any]], Any] = lambda run: run
    ) -> None:
        self._replay = replay
        self._deps = deps
        self._wrap = wrap

    async def on(self, executor: Executor) -> Any:
        __tracebackhide__ = True
        replay = self._replay
        job = replay.job(replay.first_state(), self._deps, replay.record.max_steps)
        try:
            run = await job.on(executor)
        except (ReplayError, DriftError, AbsentDepsError):
            raise
        except Exception as error:  # which may be the very failure that was recorded
            if job.run is None:
                raise
            return self._wrap(replay.conclude(job.run, error))
        return self._wrap(replay.conclude(run, None))

    def end(self, error: BaseException | None) -> None:
        __tracebackhide__ = True
        if isinstance(error, ReplayError):
            raise error.with_traceback(None)  # the engine's frames would bury the diff


def _innermost(scope: Scope) -> Scope:
    """The child whose error ended the step under way in `scope`, or else `scope`."""
    assert scope.current is not None
    failures = scope.current.failures[-1:]
    for child in scope.current.children if failures else ():
        if child.current and child.current.failures[-1:] == failures:
            return _innermost(child)
    return scope


def _done_in(step: Step) -> set[str]:
    return {
        *(f"effect {e.key!r}" for e in step.effects if not e.lost_race),
        *(f"question {q.key!r}" for q in step.questions if not (q.in_doubt or q.lost_race)),
        *(f"child {child.key!r}" for child in step.children if not child.lost_race),
    }


def _text(arguments: dict[str, Any]) -> str:
    return json.dumps(arguments, sort_keys=True)


def _interrupt() -> NoReturn:
    raise Interrupt


def _last_doubt(step: Step, key: str) -> Question | None:
    """The doubt that the recorded call ended in: one that is still open, or was given up."""
    doubts = [question for question in step.questions if question.in_doubt == key][-1:]
    return next((doubt for doubt in doubts if doubt.answer in (None, "fail")), None)


def ending(status: str, error: Failure | None) -> dict[str, Any]:
    """How a run stopped, in terms that are equal for two that stopped alike."""
    # An address in a message differs from one process to the next.
    return {"step": status} | ({"error": re.sub("0x[0-9a-f]+", "0x", str(error))} if error else {})


def _way(step: Step) -> dict[str, Any]:
    way = {"edge": step.edge, "to": step.target or "END"}
    return way | ({"error": str(step.error)} if step.error else {})


def _asked(question: Question) -> dict[str, Any]:
    return {"prompt": question.prompt, "about": question.about, "answer": question.schema}


def divergence(run_id: str, scope: Scope, step: Step, what: str, diff: str = "") -> ReplayError:
    """The error for a step that did `what`."""
    inside = "".join(f"step {index}, child {key!r}, " for index, key in scope.address)
    message = visible(f"Run {run_id} diverges at {inside}step {step.index}: {step.node} {what}.")
    return ReplayError(f"{message}\n{diff}".rstrip(), step.index, step.node, diff)


def show_change(then: Any, now: Any, names: tuple[str, str] = ("recorded", "now")) -> str:
    """A unified diff of two JSON values, fit for a terminal."""
    found = list(difflib.unified_diff(_lines(then), _lines(now), *names, n=2, lineterm=""))
    if len(found) > _MOST_LINES:
        found[_MOST_LINES:] = [f"… and {len(found) - _MOST_LINES} more lines"]
    return "\n".join(map(visible, found))


def _lines(value: Any) -> list[str]:
    text = redact(json.dumps(value, indent=2, ensure_ascii=False, default=repr))
    # Long lines are folded, never cut: the change may be at the far end of a prompt.
    return [
        line[start : start + _WIDEST_LINE]
        for line in text.replace("\\n", "\\n\n").split("\n")
        for start in range(0, len(line), _WIDEST_LINE)
    ]
