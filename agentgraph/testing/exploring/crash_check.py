"""`check_crashes`: crashing a run at every write, to show that recovery changes nothing."""

from collections import Counter
from collections.abc import Callable, Mapping
from contextlib import suppress
from copy import deepcopy
from dataclasses import dataclass
from typing import Any, Generic

from agentgraph import Graph, GraphError, Run, Store, StoreError
from agentgraph.api import verbs
from agentgraph.api.job import Job
from agentgraph.journal.events import EffectFailed, EffectFinished
from agentgraph.journal.fold import Record
from agentgraph.journal.rules import Call
from agentgraph.journal.steps import Question, Scope
from agentgraph.models import Reply
from agentgraph.replay.replay import show_change
from agentgraph.state.state import S
from agentgraph.stores.memory import MemoryBackend
from agentgraph.testing.given import GivenHooks, InTurn, OwnDeps, finish
from agentgraph.testing.paths import plan_of
from agentgraph.testing.scripted import ScriptError

# One id for all trials, so that idempotency keys, and whatever is made of them, agree.
_RUN_ID = "c" * 16


@dataclass(frozen=True)
class CrashReport(Generic[S]):
    """The undisturbed `run`, how many `crashes` it survived, and the effects left `in_doubt`."""

    run: Run[S]
    crashes: int
    in_doubt: list[str]


def check_crashes(
    graph: Graph[S, Any],
    state: S,
    *,
    make_deps: Callable[[], Any] | None = None,
    answers: Mapping[str, Any] | None = None,
    events: Mapping[str, Any] | None = None,
    winner: str | InTurn | None = None,
    observe: Callable[[Any], Any] | None = None,
) -> CrashReport[S]:
    """Crash a run just before and just after each write to its journal, and recover it.

    Raises `AssertionError` unless every trial ends with the path and state of an undisturbed run,
    and repeats no effect that is not idempotent. An effect in doubt is settled as a person who
    looked it up would: if it took place its outcome is used, and if not it runs.

    Args:
        make_deps: Makes the outside world anew for each trial. It survives that trial's crash.
        answers, events: Answers by key, and events by name.
        winner: The branch that wins each `ctx.race` that has it.
        observe: Takes the deps after a trial, and gives what must be the same in all, such as
            the payments made.
    """
    __tracebackhide__ = True
    plan_of(graph)
    if make_deps is None and graph.bound_deps is not None:
        raise GraphError(
            "This graph is bound to deps, and its effects would run on them in every trial. "
            "Pass make_deps=, a function that makes new ones."
        )

    def trial(crash_at: int | None = None) -> _Trial:
        deps = graph.deps_for(make_deps() if make_deps else None)
        return _Trial(graph, deps, answers, events, winner, observe, crash_at)

    usual = trial()
    run = finish(usual.start(state), usual)
    for question in run.waits:
        option = "events" if question.event else "answers"
        raise ScriptError(f"The run pauses on {question.key!r}. Give it in {option}=.")
    expected = usual.outcome(run.record)
    again = trial()
    if (outcome := again.outcome(again.start(state).wait().record)) != expected:
        raise AssertionError(
            "Two runs differ with no crash at all. Take the time and random values from deps, "
            "and fix them in make_deps.\n" + show_change(expected, outcome, ("first", "second"))
        )
    in_doubt: set[str] = set()
    for point in range(usual.backend.points):
        crashed = trial(point)
        record = crashed.crash_and_recover(state)
        in_doubt |= {question.key for question in record.questions.values() if question.in_doubt}
        if (outcome := crashed.outcome(record)) != expected:
            raise AssertionError(
                f"After a crash {crashed.moment}, {_fault(expected, outcome)}\n"
                + show_change(expected, outcome, ("undisturbed", "recovered"))
            )
    return CrashReport(run, usual.backend.points, sorted(in_doubt))


def _fault(expected: dict[str, Any], outcome: dict[str, Any]) -> str:
    if repeated := outcome["effects"] - expected["effects"]:
        return (
            f"the effect {min(repeated)} ran again. "
            "Its key and arguments must be the same each time that the node runs."
        )
    return (
        "the recovered run has another outcome. "
        "A node runs again from its top, so put all that touches the outside in ctx.effect, "
        "under the same key each time."
    )


class _CrashError(StoreError):
    """Stands for the death of the process."""


class _CrashingBackend(MemoryBackend):
    """Has two points for each write, before and after it. Past the one to crash at, it is dead."""

    def __init__(self, crash_at: int | None) -> None:
        super().__init__()
        self.crash_at = crash_at
        self.points = 0

    def append(self, *args: Any, **options: Any) -> bool:
        self._pass_point()
        cancelled = super().append(*args, **options)
        self._pass_point()
        return cancelled

    def _pass_point(self) -> None:
        if self.points == self.crash_at:
            raise _CrashError("The process crashed.")
        self.points += 1


class _Trial(GivenHooks):
    """One run, and hooks that remember what the crash kept from the journal."""

    def __init__(
        self,
        graph: Graph[Any, Any],
        deps: Any,
        answers: Mapping[str, Any] | None,
        events: Mapping[str, Any] | None,
        winner: str | InTurn | None,
        observe: Callable[[Any], Any] | None,
        crash_at: int | None,
    ) -> None:
        super().__init__(answers, events=events, deps=OwnDeps(deps, graph.deps_type), winner=winner)
        self.backend = _CrashingBackend(crash_at)
        self.moment = ""
        self._plan, self._deps, self._observe = graph.plan, deps, observe
        self._store = Store(self.backend)
        self._answered: dict[str, Any] = {}
        self._interrupted: set[tuple[int, str]] = set()
        self._lost: dict[tuple[int, str, str], EffectFinished | EffectFailed] = {}

    def start(self, state: Any) -> Job:
        limit = verbs.DEFAULT_MAX_STEPS
        return verbs.start(
            self._plan, state, self._deps, self._store, limit, run_id=_RUN_ID, hooks=self
        )

    def crash_and_recover(self, state: Any) -> Record:
        job = self.start(state)
        # What is stored tells whether a run failed, and how.
        with suppress(Exception):
            job.wait()
        assert job.run is not None
        stored = self._store.load(_RUN_ID).record
        self._note_losses(stored, job.run.record)
        self.backend.crash_at = None
        if stored.status == "running":
            job = verbs.recover(self._plan, _RUN_ID, None, self._deps, self._store)
            job.hooks = self
            with suppress(Exception):
                job.wait()
        return self._store.load(_RUN_ID).record

    def _note_losses(self, stored: Record, in_memory: Record) -> None:
        last, step = stored.events[-1], stored.top.current
        self.moment = f"with event {last.seq} ({last.kind}) the last one stored"
        self.moment += f", in step {step.index} ({step.node})" if step else ""
        for scope in stored.scopes:
            effects = scope.current.effects if scope.current else []
            self._interrupted |= {(scope.number, e.key) for e in effects if e.status != "failed"}
        for event in in_memory.events[len(stored.events) :]:
            if isinstance(event, EffectFinished) or (
                isinstance(event, EffectFailed) and event.error
            ):
                self._lost[event.scope, event.key, event.digest] = event

    def answer(self, scope: Scope, question: Question) -> Any:
        if question.in_doubt and (scope.number, question.key) in self._interrupted:
            self._interrupted.remove((scope.number, question.key))
            return "retry"  # and `stand_in` has the outcome of one that took place
        # An answer that the crash lost is given again.
        if question.id not in self._answered:
            self._answered[question.id] = super().answer(scope, question)
        return self._answered[question.id]

    def stand_in(self, scope: Scope, call: Call) -> Callable[[], Any] | None:
        lost = self._lost.pop((scope.number, call.key, call.digest), None)
        # An idempotent effect runs again, which tests that claim. A model would say something else.
        is_repeatable = call.idempotent and call.result.hint is not Reply
        if lost is None or (is_repeatable and isinstance(lost, EffectFinished)):
            return None

        def outcome() -> Any:
            if isinstance(lost, EffectFinished):
                return call.result.decode(lost.result, lost.details)
            assert lost.error is not None
            raise lost.error.rebuild()

        return outcome

    def outcome(self, record: Record) -> dict[str, Any]:
        took_place = {key for key, event in self._lost.items() if isinstance(event, EffectFinished)}
        effects = Counter(
            f"{effect.name} in {step.node}"
            for scope in record.scopes
            for step in scope.visits
            for effect in step.effects
            if not effect.idempotent
            and (effect.status == "done" or (scope.number, effect.key, effect.digest) in took_place)
        )
        return {
            "status": record.status,
            "error": record.error and str(record.error),
            "path": [step.node for step in record.top.steps],
            "state": record.top.state,
            "effects": effects,
            "observed": deepcopy(self._observe(self._deps)) if self._observe else None,
        }
