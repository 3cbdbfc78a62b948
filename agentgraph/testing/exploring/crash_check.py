"""`check_crashes`: an exploration with one crash and no other fault, which must change no outcome."""

from collections import Counter
from collections.abc import Awaitable, Callable, Mapping, Sequence
from contextlib import closing
from copy import deepcopy
from dataclasses import dataclass
from typing import Any, Generic

from agentgraph import Graph, GraphError, Run
from agentgraph.api.verbs import DEFAULT_MAX_STEPS
from agentgraph.journal.fold import Record
from agentgraph.journal.rules import Call
from agentgraph.journal.steps import Question, Scope
from agentgraph.models import Reply
from agentgraph.replay.replay import show_change
from agentgraph.state.state import S
from agentgraph.testing.exploring.event_loop import TimelessExecutor
from agentgraph.testing.exploring.trial import Trial
from agentgraph.testing.exploring.world import Place, Setting, World
from agentgraph.testing.given import GivenHooks, InTurn, finish
from agentgraph.testing.paths import plan_of
from agentgraph.testing.scripted import ScriptError

_MOST_WRITES = 100_000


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

    options = {"max_steps": DEFAULT_MAX_STEPS}
    setting = Setting(graph, [state], options, make_deps, max_writes=_MOST_WRITES, reduces=False)

    def play(choices: Mapping[str, str]) -> tuple[Trial, _GivenWorld, dict[str, Any]]:
        world = _GivenWorld(setting, choices, GivenHooks(answers, events=events, winner=winner))
        trial = Trial(world, executor).play()
        if world.is_too_deep:
            raise ScriptError(f"The run does not end within {_MOST_WRITES:,} writes. Shorten it.")
        observed = deepcopy(observe(world.deps)) if observe else None
        return trial, world, world.outcome(trial.run.record) | {"observed": observed}

    with closing(TimelessExecutor()) as executor:
        usual, world, expected = play({})
        finish(world.given, usual.result)
        for question in usual.run.waits:
            option = "events" if question.event else "answers"
            raise ScriptError(f"The run pauses on {question.key!r}. Give it in {option}=.")
        if (outcome := play({})[2]) != expected:
            raise AssertionError(
                "Two runs differ with no crash at all. Take the time and random values from deps, "
                "and fix them in make_deps.\n" + show_change(expected, outcome, ("first", "second"))
            )
        points = [point for point in world.chooser.points if point.is_fault]
        crashes = [{point.name: crash} for point in points for crash in point.options[1:]]
        in_doubt: set[str] = set()
        for crash in crashes:
            trial, world, outcome = play(crash)
            record = trial.run.record
            in_doubt |= {
                question.key for question in record.questions.values() if question.in_doubt
            }
            if outcome != expected:
                raise AssertionError(
                    f"After a crash {_moment(record.after(world.stored_at_crash))}, "
                    f"{_fault(expected, outcome)}\n"
                    + show_change(expected, outcome, ("undisturbed", "recovered"))
                )
    return CrashReport(usual.run, len(crashes), sorted(in_doubt))


def _moment(stored: Record) -> str:
    last, step = stored.events[-1], stored.top.current
    where = f", in step {step.index} ({step.node})" if step else ""
    return f"with event {last.seq} ({last.kind}) the last one stored{where}"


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


class _GivenWorld(World):
    """A world in which only the crashes vary. Answers, events and winners are the `given` ones."""

    ends_waits = False

    def __init__(self, setting: Setting, choices: Mapping[str, str], given: GivenHooks) -> None:
        super().__init__(setting, choices)
        self.given = given
        self._answers: dict[str, Any] = {}  # by question, to give again one that the crash lost
        self._last_tries: dict[Place, tuple[Any, Exception | None]] = {}  # the result or the error
        self._done: Counter[str] = Counter()

    def outcome(self, record: Record) -> dict[str, Any]:
        """What must be the same after any crash."""
        return {
            "status": record.status,
            "error": record.error and str(record.error),
            "path": [step.node for step in record.top.steps],
            "state": record.top.state,
            "effects": self._done,
        }

    def stand_in(self, scope: Scope, call: Call) -> Callable[[], Any] | None:
        assert scope.current
        earlier = scope.current.activity.effect(call.key, call.digest)
        if not (earlier and earlier.status == "started"):  # then the journal has how it ended
            self._last_tries.pop(self._place(scope, call), None)
        return super().stand_in(scope, call)

    async def _perform(self, scope: Scope, call: Call, place: Place) -> Any:
        """Call the effect, or give the end of its try that the crash kept from the journal."""
        assert scope.current and call.invoke
        result, error = self._last_tries.get(place, (None, None))
        # An idempotent effect runs again, which tests that claim. A model would say something else.
        is_repeatable = call.idempotent and call.result.hint is not Reply
        if place not in self._last_tries or (is_repeatable and not error):
            try:
                with self._calling():
                    result = await call.invoke()
            except Exception as raised:
                error = raised
            self._last_tries[place] = result, error
            if not (call.idempotent or error):
                self._done[f"{call.name} in {scope.current.node}"] += 1
        if error:
            raise error
        return result

    def answer(self, scope: Scope, question: Question) -> Any:
        assert scope.current
        tries = scope.current.activity.effects.get(question.in_doubt or "", ())
        if any(
            e.in_doubt and e.status == "started" and e.seq < self.stored_at_crash for e in tries
        ):
            return "retry"  # and `_perform` knows how one that took place ended
        if question.id not in self._answers:
            self._answers[question.id] = self.given.answer(scope, question)
        if self._answers[question.id] is TimeoutError:
            self.clock = max(self.clock, question.deadline or 0)
        return self._answers[question.id]

    def winner(self, scope: Scope, key: str, names: list[str]) -> str | None:
        return self.given.winner(scope, key, names)

    def has_event(self, scope: Scope, name: str, id: str) -> bool:
        return self.given.has_event(scope, name, id)

    def events_for(self, name: str) -> Sequence[Any]:
        return ()

    async def respond(
        self, scope: Scope, question: Question, responder: Callable[[], Awaitable[Any]]
    ) -> Any:
        return await responder()
