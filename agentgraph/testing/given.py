"""What a test gives a run in the place of the outside: answers, events, outcomes and deps."""

import time
from collections import Counter
from collections.abc import Awaitable, Callable, Iterable, Mapping
from dataclasses import dataclass, fields
from functools import partial
from types import NoneType
from typing import Any, get_args

from agentgraph import GraphError, Run, StateError
from agentgraph.agent import AgentDeps
from agentgraph.engine.hooks import UNANSWERED, Hooks
from agentgraph.engine.signals import Halt
from agentgraph.journal.failure import Failure
from agentgraph.journal.rules import Call
from agentgraph.journal.steps import Question, Scope
from agentgraph.models import Model, Reply
from agentgraph.replay.missing_deps import Absent
from agentgraph.support.functions import name_of
from agentgraph.support.makers import Maker
from agentgraph.testing.scripted import ScriptedModel, ScriptError, is_error
from agentgraph.tools.results import ResultReader, ToolResult, render


@dataclass(frozen=True)
class OwnDeps:
    """Gives children a test's own `deps`, since those that they are bound to may be real.

    `deps_type` is that of the graph under test. With `may_lack`, the test need not have any deps.
    """

    deps: Any
    deps_type: Any
    may_lack: bool = False

    def for_child(self, graph: Any, deps: Any, is_bound: bool) -> Any:
        """What a child gets in the place of `deps`."""
        template = deps.template if isinstance(deps, Maker) else deps
        if isinstance(template, AgentDeps):
            bound_type = template.bound_type
        else:
            bound_type = graph.deps_type if is_bound else None
        # In a test's own `AgentDeps`, the children are tools that it chose.
        if bound_type in (None, NoneType, Model) or isinstance(self.deps, AgentDeps):
            return deps
        own = self._of_type(bound_type, graph.shape.name)
        return template.with_given(own) if isinstance(template, AgentDeps) else own

    def _of_type(self, cls: Any, child: str) -> Any:
        fits = self.deps_type in (None, NoneType, cls) or cls in type(self.deps).__mro__
        if fits and self.deps is not None:
            return self.deps
        if self.may_lack:
            return Absent(cls)
        raise Halt(
            ScriptError(
                f"The child {child} is bound to deps, which its effects would run on in every "
                f"trial. Have make_deps give a {name_of(cls)}, or pass it deps from the node."
            )
        )


@dataclass(frozen=True)
class InTurn:
    """What `in_turn` returns."""

    values: tuple[Any, ...]


def in_turn(*values: Any) -> InTurn:
    """Outcomes or answers for one key, one for each use: `in_turn(TimeoutError, "ok")`."""
    return InTurn(values)


def full_key(scope: Scope, key: str) -> str:
    """`key` after the keys of the children that it is inside, as in `research/search`."""
    return "/".join([*(child for _, child in scope.address), key])


class _Supply:
    """The values that a test gave for one kind of key, and how often each key was wanted."""

    def __init__(self, kind: str, values: Mapping[str, Any] | None) -> None:
        if not isinstance(values, Mapping | None):
            raise ScriptError(f"Give {kind}s as a dict by key, not as a {type(values).__name__}.")
        self.kind = kind
        self.values = values or {}
        self.wanted: Counter[str] = Counter()

    def take(self, key: str, default: Any) -> Any:
        """The next value for `key`, or `default` if the test gave none."""
        self.wanted[key] += 1
        value = self.values.get(key, default)
        if not isinstance(value, InTurn):
            return value
        if self.wanted[key] > len(value.values):
            raise ScriptError(
                f"The {self.kind} {key!r} ran out: in_turn has {len(value.values)}, and one more "
                "is wanted. Add one."
            )
        return value.values[self.wanted[key] - 1]

    def has_more(self, key: str) -> bool:
        """Whether some value for `key` has not been taken yet."""
        value = self.values.get(key, InTurn(()))
        return self.wanted.setdefault(key, 0) < (len(value.values) if type(value) is InTurn else 1)

    def unused(self) -> list[str]:
        """A sentence for each value that was given and never taken."""
        used = ", ".join(map(repr, self.wanted))
        advice = f"Use one of these keys: {used}." if used else "Remove it: none was wanted."
        problems = []
        for key, value in self.values.items():
            if not self.wanted[key]:
                problems.append(f"The {self.kind} {key!r} was given but never used. {advice}")
            elif isinstance(value, InTurn) and self.wanted[key] < len(value.values):
                problems.append(
                    f"The {self.kind} {key!r} used {self.wanted[key]} of its {len(value.values)} "
                    "values. Remove the rest."
                )
        return problems


_NOT_GIVEN = object()


class GivenHooks(Hooks):
    """Uses what the test gave. Other effects run for real, other questions pause, timers are skipped."""

    counts_every_step = True  # or a loop whose waits take no time would never end

    def __init__(
        self,
        answers: Mapping[str, Any] | None,
        effects: Mapping[str, Any] | None = None,
        events: Mapping[str, Any] | None = None,
        deps: OwnDeps | None = None,
        winner: str | InTurn | None = None,
    ) -> None:
        self._own_deps = deps
        self._answers = _Supply("answer", answers)
        self._effects = _Supply("effect", effects)
        self._events = _Supply("event", events)
        self._winner = winner
        self._winners: dict[tuple[Any, ...], str] = {}  # by race, since a node may run again
        self._new_events: dict[str, Any] = {}  # for `ctx.receive_new`, by question
        self._skipped = 0.0
        self.now = lambda: time.time() + self._skipped
        self._model = ScriptedModel()

    async def sleep(self, seconds: float, wait: Callable[[float], Awaitable[Any]]) -> None:
        """No time passes."""

    def deps_of_child(self, graph: Any, deps: Any, is_bound: bool) -> Any:
        return self._own_deps.for_child(graph, deps, is_bound) if self._own_deps else deps

    def unused(self) -> str:
        """What was given and never used, if anything."""
        problems = [*self._answers.unused(), *self._effects.unused(), *self._events.unused()]
        names = self._winner.values if isinstance(self._winner, InTurn) else [self._winner]
        if self._winner is not None and len(self._winners) < len(names):
            name = names[len(self._winners)]
            problems.append(f"The winner {name!r} was given, but no race came with such a branch.")
        return "\n".join(problems)

    def winner(self, scope: Scope, key: str, names: list[str]) -> str | None:
        race, name = (scope.address, len(scope.steps), key), self._winner
        if isinstance(name, InTurn):
            name = next(iter(name.values[len(self._winners) :]), None)
        if isinstance(name, str) and name in names:
            self._winners.setdefault(race, name)
        return self._winners.get(race)

    def has_event(self, scope: Scope, name: str, id: str) -> bool:
        if id not in self._new_events:
            is_there = self._events.has_more(name)
            self._new_events[id] = self._events.take(name, None) if is_there else TimeoutError
        return self._new_events[id] is not TimeoutError

    def answer(self, scope: Scope, question: Question) -> Any:
        given = TimeoutError if question.waits_for == "clock" else self.given_for(scope, question)
        if given is TimeoutError:
            if question.deadline is None:
                raise Halt(
                    ScriptError(f"{question.key!r} has no timeout to miss. Give it a value.")
                )
            self._skipped += max(question.deadline - self.now(), 0)
        return given

    def given_for(self, scope: Scope, question: Question) -> Any:
        """The answer or the event that the test gave, or `UNANSWERED`."""
        if self._new_events.get(question.id, TimeoutError) is not TimeoutError:
            return self._new_events[question.id]
        if question.event:
            return _or_halt(lambda: self._events.take(str(question.event), UNANSWERED))
        if question.waits_for == "clock":
            return UNANSWERED
        return _or_halt(lambda: self._answer_to(scope, question))

    def answers_to(self, questions: Iterable[Question], run: Run[Any]) -> dict[str, Any]:
        """The answers that the test gave for these questions of `run`, by id, as `resume` takes them."""
        found = {q.id: self._answer_to(run.record.scopes[q.scope], q) for q in questions}
        return {id: answer for id, answer in found.items() if answer is not UNANSWERED}

    def _answer_to(self, scope: Scope, question: Question) -> Any:
        key = full_key(scope, question.key)
        is_plain = not isinstance(self._answers.values.get(key), InTurn)
        if question.in_doubt and is_plain and self._answers.wanted[key]:
            return UNANSWERED  # or "retry" would never end
        return self._answers.take(key, UNANSWERED)

    def stand_in(self, scope: Scope, call: Call) -> Callable[[], Any] | None:
        given = _or_halt(lambda: self._effects.take(full_key(scope, call.key), _NOT_GIVEN))
        return None if given is _NOT_GIVEN else partial(self._outcome, call, given)

    def _outcome(self, call: Call, given: Any) -> Any:
        if is_error(given):
            raise given
        return _or_halt(lambda: self._result(call, given))

    def _result(self, call: Call, given: Any) -> Any:
        codec = call.result
        if isinstance(given, list | tuple) and any(map(is_error, given)):
            raise ScriptError(
                f"The effect {call.key!r} is given a list that holds an exception. "
                "For one outcome after another, write in_turn(...)."
            )
        try:
            if codec.hint is Reply:
                return self._model.reply_for(given)
            if ToolResult in get_args(codec.hint) and not isinstance(given, ToolResult):
                return render(ResultReader().data(given)).or_text()
            return codec.round_trip(given)[0]
        except StateError as error:
            raise StateError(
                f"{call.name} could not return what is given for {call.key!r}: {error}. "
                "Give a value of its return type."
            ) from None


def _or_halt(work: Callable[[], Any]) -> Any:
    """Call `work`. A mistake in the test ends the run, so that the node cannot catch it."""
    try:
        return work()
    except (ScriptError, StateError) as error:
        raise Halt(error) from None


def finish(hooks: GivenHooks, get_run: Callable[[], Run[Any]]) -> Run[Any]:
    """The run, if it has used all that the test gave. An error of the run gets a note of the rest."""
    __tracebackhide__ = True
    try:
        run = get_run()
    except Exception as error:
        if unused := hooks.unused():
            BaseException.__setattr__(
                error, "__notes__", [*getattr(error, "__notes__", ()), unused]
            )
        raise
    if unused := hooks.unused():
        raise ScriptError(unused)
    return run


def as_failure(error: Exception | None) -> Failure | None:
    """`error` in the journal's form, for a first node to find in `ctx.error` as the same object."""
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
