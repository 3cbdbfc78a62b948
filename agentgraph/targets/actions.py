"""Acting on a stored run: answer, send, recover, fork and wait.

The command line, the web interface and HTTP all take the same three steps:

1. `action.check` refuses what the run cannot take, before any code is loaded or anything stored.
2. `goes_to_workers` says who carries the action out. Over HTTP that is always workers.
3. `action.by_workers` stores it for them, or `action.by_code` goes on with the run in this process.
"""

from __future__ import annotations

import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from operator import attrgetter
from typing import TYPE_CHECKING, Any, ClassVar, Literal, NamedTuple, TypeVar

from agentgraph import AgentGraphError, AnswerError, ConflictError, Question, Run, RunInfo, Store
from agentgraph.api.verbs import fork_points
from agentgraph.engine.answers import (
    answered_already,
    checked_answer,
    question_name,
    too_late,
    withdrawn,
)
from agentgraph.graph.checks import behind
from agentgraph.journal.events import Listener
from agentgraph.journal.fold import Record
from agentgraph.state.schema import violation
from agentgraph.stores.live_status import Polling
from agentgraph.support.secrets import MASK
from agentgraph.targets.target import NoCodeError, Origin, Target
from agentgraph.view.actions import action_of_call
from agentgraph.view.conversation import is_agent, is_approval, kind_of
from agentgraph.view.status import FAILED, question_state

if TYPE_CHECKING:
    from agentgraph.distributed import Client

T = TypeVar("T")
_PATIENCE = 5.0  # the seconds for which someone who answers is kept waiting
_MOST_TRIES = 3  # to claim a run that does not change meanwhile
_BUSY = ("running", "queued")


class BusyError(ConflictError):
    """A run stayed busy for longer than an answer would wait. The answer was not stored."""


class NoWorkersError(ConflictError):
    """A run belongs to workers, and the user has not said how to reach them."""


class Action(ABC):
    """Something to do to a stored run. Its fields are JSON, so that it can go to another process."""

    needs_code: ClassVar[bool] = False
    """Whether only the run's code can do it, and workers cannot."""

    def check(self, run: Run[Any], info: RunInfo) -> None:
        """Raise `ConflictError` if the run cannot take this now, or `AnswerError` for a bad value."""
        return

    def by_workers(self, run: Run[Any], workers: Client) -> None:
        """Store this for the run's workers. Every action has this, unless it `needs_code`."""
        raise ConflictError("Workers cannot do this. It takes the run's code.")

    @abstractmethod
    def by_code(self, run: Run[Any], target: Target, on_event: Listener) -> Run[Any]:
        """Do this in this process, and give the run once it stops."""

    def refusal_in(self, run: Run[Any]) -> ConflictError | None:
        """Why this does not count although it was stored, if the run has shown that by now."""
        return None


def goes_to_workers(
    action: type[Action],
    info: RunInfo,
    *,
    has_workers: bool = False,
    has_code: bool = False,
    chosen: Literal["workers", "code"] | None = None,
) -> bool:
    """Whether workers carry out this kind of action, rather than the run's code in a local process.

    What the user has `chosen` for this very run holds. Otherwise a run that belongs to workers
    stays theirs, since they may have other deps. Any other goes on with the code that it has on
    record, else with workers, else with code that the user has named for its graph (`has_code`).
    """
    if chosen:
        return chosen == "workers"
    is_on_record = Origin.of(info) is not None
    if not action.needs_code:
        if has_workers and (info.scheduled or not is_on_record):
            return True
        if info.scheduled:
            raise NoWorkersError(f"Run {info.id} belongs to workers, which have its code and deps.")
    if not (is_on_record or has_code):
        raise NoCodeError.of(info)
    return False


def run_to_change(store: Store, name: str, *, whole_id: bool = False) -> RunInfo:
    """Find a run as `store.find` does, but by the start of its id only if it has no key.

    Otherwise a mistyped key, such as 35, would change the run whose id begins with it. With
    `whole_id`, the start of an id is never enough.
    """
    info = store.find(name)
    is_exact = name == info.key or name.strip().lower() in (info.id, "last")
    if not is_exact and (whole_id or info.key is not None):
        raise AgentGraphError(
            f"No run has the key {name!r}. For run {info.id}, give all of its id."
        )
    return info


@dataclass(frozen=True)
class Answer(Action):
    """Answer questions, by their ids.

    An answer to another of the run's questions may have set it going. This one then waits until
    the run pauses again, and raises `BusyError` after `patience` seconds.
    """

    answers: Mapping[str, Any]
    by: str
    patience: float = _PATIENCE

    def check(self, run: Run[Any], info: RunInfo) -> None:
        """Each question must be open, and its answer must fit it."""
        questions = self._questions(record := run.record_with(self.answers))
        for question in questions:
            if question.lost_race:
                raise withdrawn(question)
            if question.answered:
                raise answered_already(question)
            if question_state(record, question) == "expired":
                raise too_late(question)
        if info.standing != "paused" and not (questions and info.standing in _BUSY):
            # The run may have been read just before someone else answered.
            self._refuse_if_second(run.store.load(run.id).record_with(self.answers))
            raise _takes_no_answer(
                run.id, info.standing, "" if questions else " This one was dropped."
            )
        for question in questions:
            if (state := question_state(record, question)) != "open":
                raise ConflictError(f"{question_name(question)} is {state} already.")
            answer = checked_answer(question, self.answers[question.id])
            edited = answer.get("arguments") if isinstance(answer, dict) else None
            schema = edited is not None and arguments_schema(run.record, question)
            if schema and (problem := violation(schema, edited)):
                raise AnswerError(f"The tool cannot take these arguments: {problem}.")

    def by_workers(self, run: Run[Any], workers: Client) -> None:
        """Store the answers."""
        self._when_free(run, lambda: workers.answer(run.id, self.answers, by=self.by))

    def by_code(self, run: Run[Any], target: Target, on_event: Listener) -> Run[Any]:
        """Resume the run."""

        def resume() -> Run[Any]:
            verb = target.subject.resume
            return target.advance(verb, run, self.answers, by=self.by, on_event=on_event)

        return self._when_free(run, resume)

    def refusal_in(self, run: Run[Any]) -> ConflictError | None:
        """An answer does not count if its question has lost a race."""
        questions = self._questions(run.record_with(self.answers))
        return next((withdrawn(q) for q in questions if q.lost_race), None)

    def _questions(self, record: Record) -> list[Question]:
        for id in self.answers:
            if id not in record.questions or not record.questions[id].is_for_a_person:
                raise AnswerError(f"Run {record.id} has no question {id!r}.")
        return [record.questions[id] for id in self.answers]

    def _refuse_if_second(self, record: Record) -> None:
        for question in self._questions(record):
            if question.answered and not question.lost_race:
                raise answered_already(question) from None

    def _when_free(self, run: Run[Any], give: Callable[[], T]) -> T:
        """Call `give` once nobody is advancing the run, and again if someone was just ahead."""
        store, polling = run.store, Polling(self.patience)
        info, tries = store.info(run.id), 0
        while True:
            if info.standing not in _BUSY and not info.owned:
                try:
                    return give()
                except ConflictError as error:
                    record, tries = store.load(run.id).record_with(self.answers), tries + 1
                    if not error.run:  # or else this answer was stored
                        self._refuse_if_second(record)
                        if record.status in ("failed", "cancelled"):
                            raise _takes_no_answer(run.id, record.status) from None
                    states = {question_state(record, q) for q in self._questions(record)}
                    if states != {"open"} or tries == _MOST_TRIES:
                        raise
            if polling.has_timed_out:
                raise BusyError(f"Run {run.id} is busy. Answer again once it has paused.")
            time.sleep(polling.pause())
            if (latest := store.info(run.id)) != info:
                info, tries = latest, 0
                self.check(store.load(run.id), info)


def _takes_no_answer(id: str, standing: str, more: str = "") -> ConflictError:
    return ConflictError(f"Run {id} is {standing}, so it takes no answer.{more}")


def arguments_schema(record: Record, question: Question) -> dict[str, Any] | None:
    """For an approval: the tool's parameters, as the model was last shown them.

    None also if a secret was masked in the arguments, since an edit would send the mask.
    """
    scope, about = record.scopes[question.scope], question.about
    if not (is_agent(scope.shape) and is_approval(question)):
        return None
    if MASK in repr(about):
        return None
    for step in reversed(scope.steps):
        for effect in reversed(step.effects):
            if kind_of(effect, arguments := effect.arguments) == "model":
                tools = {tool["name"]: tool["parameters"] for tool in arguments["request"]["tools"]}
                return tools.get(about["tool"])
    return {"type": "object"}  # a fork that began after the model's call


@dataclass(frozen=True)
class Send(Action):
    """Send an event. A busy run gets it in its mailbox. A repeat of `key` is dropped."""

    name: str
    value: Any
    key: str | None = None

    def check(self, run: Run[Any], info: RunInfo) -> None:
        """The run must not have ended, and if it waits for the event, the value must fit."""
        run.store._event_for(run.recent, self.name, self.value, self.key)

    def by_workers(self, run: Run[Any], workers: Client) -> None:
        """Store the event."""
        workers.send(run.id, self.name, self.value, idempotency_key=self.key)

    def by_code(self, run: Run[Any], target: Target, on_event: Listener) -> Run[Any]:
        """Store the event, and go on with the run if it waits for it."""
        verb, event = target.subject.send, (self.name, self.value)
        return target.advance(verb, run, *event, idempotency_key=self.key, on_event=on_event)


@dataclass(frozen=True)
class Recover(Action):
    """Go on with a run that crashed, failed or was cancelled, or take over one that is queued."""

    max_steps: int | None = None

    def check(self, run: Run[Any], info: RunInfo) -> None:
        """Refuse also a run that would only stop again at once."""
        if info.standing == "queued":
            return
        if (recovery := recovery_of(run.recent, info.standing)) is None:
            raise _nothing_to_recover(info)
        if recovery.obstacle:
            raise ConflictError(recovery.obstacle)
        if recovery.limit and (self.max_steps or 0) <= recovery.limit:
            raise ConflictError(
                f"Run {run.id} has reached its max_steps. "
                f"Give a limit above the {recovery.limit} steps that it has taken."
            )

    def by_workers(self, run: Run[Any], workers: Client) -> None:
        """Queue the run, unless it is queued already, as after a second click."""
        if (info := run.store.info(run.id)).standing == "queued":
            raise _nothing_to_recover(info)
        workers.recover(run.id, max_steps=self.max_steps)

    def by_code(self, run: Run[Any], target: Target, on_event: Listener) -> Run[Any]:
        """Recover the run."""
        limit = target.step_limit(self.max_steps)
        return target.advance(target.subject.recover, run, on_event=on_event, **limit)


class Recovery(NamedTuple):
    """What stands in the way of recovering a run: an `obstacle`, or a step `limit` to be raised."""

    obstacle: str | None
    limit: int | None


def recovery_of(record: Record, standing: str) -> Recovery | None:
    """What recovering a run would take. None unless it has failed, crashed or been cancelled."""
    if standing not in ("failed", "crashed", "cancelled"):
        return None
    if record.is_closed:
        why = "This run was stopped for good, or its thread has moved on."
        return Recovery(f"{why} Fork it instead.", None)
    if record.error and record.error.name == "StepLimitError":
        if is_agent(record.top.shape):
            why = "Recovering would stop at the same limit."
            return Recovery(f"{why} Fork its last step with a higher max_iterations.", None)
        if record.is_at_limit:
            return Recovery(None, record.max_steps)
    return Recovery(None, None)


def _nothing_to_recover(info: RunInfo) -> ConflictError:
    return ConflictError(f"Run {info.id} is {info.standing}, so there is nothing to recover.")


@dataclass(frozen=True)
class Fork(Action):
    """Start a new run from step `at` of a run in any status, with `changes` to its state."""

    needs_code = True
    at: int
    changes: Mapping[str, Any]

    def by_code(self, run: Run[Any], target: Target, on_event: Listener) -> Run[Any]:
        """Fork the run, and give the new one."""
        verb = target.subject.fork
        return target.advance(verb, run, at=self.at, changes=self.changes, on_event=on_event)


class Repeats(NamedTuple):
    """The `step` and `node` at which a fork begins, and the irreversible `calls` that it may repeat."""

    step: int
    node: str
    calls: list[str]


def repeats_of(record: Record, at: int) -> Repeats:
    """What a fork from step `at` may do again, going by the run's own graph and what it did from there."""
    top = record.top
    steps = fork_points(record, at)
    guarded = {node for guard in top.shape.guards for node in behind(top.shape, guard)}
    first = next((step for step in steps if step.node not in guarded), top.visits[0])
    calls = []
    for step in top.visits[first.index :]:
        below = ((s, visit) for child in step.children for s in child.walk() for visit in s.visits)
        for scope, visit in ((top, step), *below):
            for effect in filter(attrgetter("is_binding"), visit.effects):
                unsure = FAILED if effect.risk == "failed" else "may have taken place"
                fate = "took place" if effect.status == "done" else unsure
                calls.append(f"{action_of_call(scope, effect)} {fate} in step {step.index}")
    return Repeats(first.index, first.node, calls)


@dataclass(frozen=True)
class Wait(Action):
    """Stay with a run until it is done or needs a person, or for `timeout` seconds at most."""

    timeout: float | None = None

    def by_workers(self, run: Run[Any], workers: Client) -> None:
        """Only watch, and leave waking the run to them."""
        with suppress(TimeoutError):
            workers.wait(run.id, timeout=self.timeout)

    def by_code(self, run: Run[Any], target: Target, on_event: Listener) -> Run[Any]:
        """Wake the run as its timers and events come."""
        try:
            return target.advance(target.subject.wait, run, timeout=self.timeout, on_event=on_event)
        except TimeoutError as error:
            if hasattr(error, "run"):  # a node raised it
                raise
            return target.load(run.id, store=run.store)
