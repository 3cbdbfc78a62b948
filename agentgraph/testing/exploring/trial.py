"""One trial: a subject on fresh deps, taken from stop to stop until nothing more can happen."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, Self

from agentgraph import (
    Agent,
    AnswerError,
    ConflictError,
    EffectError,
    ModelError,
    Run,
    StepLimitError,
    Store,
    TokenLimitError,
)
from agentgraph.agent.agent import unattended
from agentgraph.api import verbs
from agentgraph.api.job import Job
from agentgraph.journal.events import AnswerRejected
from agentgraph.journal.steps import Question
from agentgraph.testing.exploring.choices import distinct, every_answer, shown
from agentgraph.testing.exploring.event_loop import StuckError, TimelessExecutor
from agentgraph.testing.exploring.world import Move, World, is_injected, ran_out
from agentgraph.testing.given import full_key
from agentgraph.testing.scripted import ScriptError

_MOMENT = 0.001
# What the model's replies, or a person who gave a call up, may rightly end a run with.
_NOBODYS_FAULT = (ModelError, StepLimitError, TokenLimitError, EffectError)


class Trial:
    """Runs a subject in one `world`. `problem` is what the invariant or the user's code raised."""

    run: Run[Any]

    def __init__(self, world: World, executor: TimelessExecutor) -> None:
        self.world = world
        self.chooser = world.chooser
        self._deps = world.deps
        self._error: Exception | None = None  # that the run last failed with
        self.problem: Exception | None = None
        self.broke_invariant = False
        self.met: set[int] = set()
        self._setting = setting = world.setting
        self._executor = executor
        self._store = Store(self.world)
        self._subject = setting.subject
        if isinstance(self._subject, Agent):
            self._subject = unattended(self._subject, self._store)
        self._plan = setting.subject.plan
        self._wrap: Callable[[Run[Any]], Run[Any]] = lambda run: run
        self._graph_deps: Any = None
        self._unsent = list(setting.inputs)
        self._open: dict[str, Run[Any]] = {}
        self._crashed: set[str] = set()
        self._faults_at_failure: dict[str, int] = {}

    def play(self) -> Self:
        """Go on until nothing more can happen, or something is wrong."""
        self._executor.begin_trial(self.world.release_one, self.world.is_calling)
        while not (self.problem or self.world.is_too_deep) and (moves := list(self._moves())):
            options = distinct(text for text, _ in moves)
            text, move = moves[self.chooser.choose("next", options) if len(moves) > 1 else 0]
            if text:
                self.world.tell(text)
            move()
        return self

    def result(self) -> Run[Any]:
        """The run. Raises the error that it failed with, if any."""
        if error := self.problem or self._error:
            raise error
        return self.run

    def _moves(self) -> Iterator[Move]:
        for run in self._open.values():
            if not run.waits or run.id in self._crashed:
                yield "the run was recovered", partial(self._go, verbs.recover, run.id, None)
                continue
            if not self.world.ends_waits:
                continue
            if all(
                q.event and q.deadline is None and self._setting.events.get(q.event) is None
                for q in run.waits
            ):
                name = run.waits[0].event
                raise ScriptError(f"The run would wait for ever. Give events={{{name!r}: [...]}}.")
            first = next((q for q in run.waits if q.deadline == run.wakes_at is not None), None)
            for question in run.waits:
                for words, move in self._answers(run, question):
                    if first and first is not question:
                        move = partial(self._before, first, move)
                    yield words, move
            if first:
                yield ran_out(first), partial(self._wake_at, run.id, run.wakes_at)
        if self._unsent:
            words = f"the user said {shown(self._unsent[0])}" if self._setting.has_turns else ""
            yield words, self._start

    def _answers(self, run: Run[Any], question: Question) -> Iterator[Move]:
        key = full_key(run.record.scopes[question.scope], question.key)
        if question.is_overdue(self.world.clock):
            return
        if question.event:
            for value in self.world.events_for(question.event):
                yield (
                    f"the event {question.event} came: {shown(value)}",
                    partial(self._send, run.id, question.event, value),
                )
        elif question.in_doubt:
            others = (
                self._load(info.id).record for info in self._store.runs() if info.id != run.id
            )
            truth = self.world.truth_about(question, run.record, others)
            said = {"retry": "had not taken place", "fail": "was past finding out"}.get(
                str(truth), "had taken place"
            )
            yield (
                f"a person found that {key} {said}",
                partial(self._go, verbs.resume, run.id, {question.id: truth}, None),
            )
        elif question.is_for_a_person:
            if (values := self._setting.answers.get(key) or every_answer(question)) is None:
                raise ScriptError(
                    f"The question {key!r} has too many answers to try. "
                    f"Give some: answers={{{key!r}: [...]}}."
                )
            for value in values:
                yield (
                    f"the answer to {key} was {shown(value)}",
                    partial(self._go, verbs.resume, run.id, {question.id: value}, None),
                )

    def _before(self, other: Question, move: Callable[[], None]) -> None:
        """Make a move at once or at the last moment, since that orders the timers that it starts."""
        assert other.deadline is not None
        options = ["at once", f"just before {ran_out(other)}"]
        if other.deadline - _MOMENT > self.world.clock and self.chooser.choose("when", options):
            self.world.tell(f"that was {options[1]}")
            self.world.clock = other.deadline - _MOMENT
        move()

    def _start(self) -> None:
        given, options = self._unsent.pop(0), dict(self._setting.options)
        steps = options.pop("max_steps", self._setting.max_writes + 1)  # so max_writes comes first
        common: dict[str, Any] = {"store": self._store, "max_steps": steps, "hooks": self.world}
        if isinstance(self._subject, Agent):
            options["deps"] = self._deps
            query = self._subject.job(given, **options)
            self._graph_deps, self._wrap = query.setup.live_deps(), query.setup.wrap
            try:
                job = query.graph_job(self._graph_deps, **common)
            except ConflictError:
                self.world.story.append("That was refused.")
                return
            # The new turn may have ended earlier ones.
            self._open = {
                id: run for id in self._open if not (run := self._load(id)).record.is_closed
            }
        else:
            self._graph_deps = self._subject.deps_for(self._deps)
            job = verbs.start(self._plan, given, self._graph_deps, **common, **options)
        self._do(job)

    def _send(self, id: str, name: str, value: Any) -> None:
        self._store.send(id, name, value)
        self._go(verbs.wake, id)
        for reason in self.run.record.mailbox.rejected.values():
            raise ScriptError(f"The event {name!r} cannot be {shown(value)}: {reason}.")

    def _wake_at(self, id: str, moment: float | None) -> None:
        self.world.clock = max(self.world.clock, moment or 0)
        self._go(verbs.wake, id)

    def _go(self, verb: Callable[..., Job], id: str, *arguments: Any) -> None:
        # A crash that stored nothing lost the request, and its sender tries again.
        is_heard = False
        while not (is_heard or self.world.is_too_deep):
            job = verb(self._plan, self._open[id], *arguments, self._graph_deps, self._store)
            job.hooks, job.run_id = self.world, id
            is_heard = self._do(job, len(self.world.read(id)))

    def _do(self, job: Job, stored: int = 0) -> bool:
        """Advance a run to its next stop, and check it there.

        Returns False if it crashed before adding to the `stored` events that it began with.
        """
        world, error = self.world, None
        world.run_id = job.run_id
        try:
            self._executor.run(job.on(self._executor))
        except StuckError as stuck:
            self.run, self.problem = self._wrap(self._load(job.run_id)), stuck
            return True
        except Exception as raised:
            if isinstance(raised, AnswerError) and job.run and self._is_turned_down(job.run):
                self._open.pop(job.run_id, None)  # other trials give the other answers
                world.is_dead, world.run_id = False, ""
                return True
            if job.run is None or isinstance(raised, ScriptError | AnswerError):
                raise
            error = raised
            if world.has_hung and isinstance(error, TimeoutError):
                vars(error)["is_injected"] = True
        self._error = error
        has_crashed, world.is_dead, world.run_id = world.is_dead, False, ""
        assert job.run is not None
        if has_crashed and len(world.read(job.run_id)) == stored:
            return False
        self._crashed.discard(job.run_id)
        if has_crashed and self._store.info(job.run_id).status == "running":
            self._open[job.run_id] = job.run
            self._crashed.add(job.run_id)
            return True
        self.run = self._open[job.run_id] = run = self._wrap(
            self._load(job.run_id) if has_crashed else job.run
        )
        if not run.waits and not (run.status == "failed" and self._is_worth_recovering(error)):
            del self._open[run.id]
        if run.status == "failed" and not (is_injected(error) or isinstance(error, _NOBODYS_FAULT)):
            self.problem = error
        else:
            self._check(run)
        return True

    def _is_turned_down(self, run: Run[Any]) -> bool:
        """Whether a question's `check` has refused an answer that the test did not give."""
        record = run.record
        refused = [record.questions[e.id] for e in record.events if isinstance(e, AnswerRejected)]
        keys = [full_key(record.scopes[question.scope], question.key) for question in refused]
        return bool(keys) and self._setting.answers.get(keys[-1]) is None

    def _is_worth_recovering(self, error: Exception | None) -> bool:
        """Whether a new fault failed the run. Without one, it would only fail in the same way again."""
        before, now = self._faults_at_failure.get(self.run.id), self.chooser.faults
        self._faults_at_failure[self.run.id] = now
        self.world.story.append(f"The run failed with {type(error).__name__}.")
        return is_injected(error) and before != now

    def _check(self, run: Run[Any]) -> None:
        setting = self._setting
        self.met.update(
            i for i, condition in enumerate(setting.sometimes) if condition(run, self._deps)
        )
        try:
            verdict = setting.invariant(run, self._deps) if setting.invariant else None
            if verdict is not None and not verdict:
                raise AssertionError(f"it returned {shown(verdict)}")
        except Exception as error:
            self.problem, self.broke_invariant = error, True

    def _load(self, id: str) -> Run[Any]:
        return Run(self._store.load(id).record, self._store, self._plan.drafts.whole)
