"""A replay in which models are live, calls are matched by what they do, and no write ever runs."""

import inspect
import time
from bisect import insort
from collections import Counter, defaultdict, deque
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain, takewhile
from typing import Any, Literal, NoReturn, Protocol, cast

from agentgraph.api.run import Run
from agentgraph.engine.hooks import UNANSWERED, Hooks, confining_all, own_code
from agentgraph.engine.signals import Halt
from agentgraph.errors import AgentGraphError, DriftError, GraphError
from agentgraph.graph.plan import Plan
from agentgraph.journal.events import RaceDecided
from agentgraph.journal.failure import Failure
from agentgraph.journal.rules import Call
from agentgraph.journal.steps import Effect, Question, Scope, Step
from agentgraph.journal.usage import Bill, Charge
from agentgraph.replay.missing_deps import Absent, AbsentDepsError
from agentgraph.replay.replay import Playback, ending
from agentgraph.state.patch import Path
from agentgraph.stores.base import Backend
from agentgraph.support.agent_keys import FRONT_END
from agentgraph.support.functions import Function, ManagedEffect
from agentgraph.support.secrets import known_secrets, masked
from agentgraph.view.actions import (
    Action,
    Change,
    Fill,
    Ignore,
    Json,
    Placed,
    action_of_call,
    action_of_question,
    call_differences,
    placed_in,
)

Outcome = Literal["same", "changed_actions", "changed_answer", "unfinished"]
_MOST_REPEATS = 100  # of one recorded read, or changed code could poll for ever
_NEVER_ENDED = "The recorded run is {}, so it does not show what came next."
_READING = {  # of a backend's members
    *("name", "durable", "close", "runs", "graphs", "count_free", "is_asked_to_cancel"),
    *("read", "read_chain", "read_recent", "find_keys", "mail", "was_deleted"),
}


class CaseStoppedError(AgentGraphError):
    """A backtest's case cannot go on. It has a `change` if that is because its actions differ."""

    def __init__(self, why: str | Change) -> None:
        super().__init__(str(why))
        self.change = why if isinstance(why, Change) else None


class Tools(Protocol):
    """What a backtest knows of today's tools, which are above this layer."""

    def learn(self, deps: Any) -> None:
        """Take note of the tools in a child's deps."""

    def only_reads(self, name: str) -> bool:
        """Whether the tool is `read_only`."""

    def runs_alone(self, name: str) -> bool:
        """Whether there is such a tool, and it never runs beside another."""

    def is_prompt(self, function: Function) -> bool:
        """Whether a tool's function only gives instructions, which are a part of what is tested."""

    def filled(self, name: str, arguments: Json) -> Json:
        """The arguments that the tool would get, or these as they are."""


@dataclass(frozen=True)
class Policy:
    """The options of `backtest` that bear on one case."""

    live_reads: bool
    reuse_replies: bool
    ignore: Ignore

    def __post_init__(self) -> None:
        if not isinstance(self.ignore, Mapping) or not all(
            isinstance(names, list | tuple | set) and all(isinstance(name, str) for name in names)
            for names in self.ignore.values()
        ):
            raise GraphError('ignore has a list of arguments for each call: {"email": ["body"]}.')


class Backtest(Playback):
    """The hooks of one case. Whatever stops it is kept in `stopped`, since a node may catch errors.

    `actions` are those that it came to, and `bill` is what its live model calls cost.
    """

    is_backtest = True

    def __init__(self, run: Run[Any], plan: Plan, policy: Policy, tools: Tools) -> None:
        super().__init__(run, plan)
        self.actions: list[Action] = []
        self.bill = Bill()
        self.stopped: CaseStoppedError | None = None
        self.policy, self.tools = policy, tools
        began = time.time()
        self.now = lambda: run.record.start.at + time.time() - began
        self._named: dict[str, str] = {}  # the recorded effects' names, by key
        self._graphs: dict[tuple[Any, ...], str] = {}  # the names of today's, by address
        self._steps = 0  # that the top graph has finished
        self._recorded: dict[Placed, None] = {}  # the recording's actions, in order
        self._pending: dict[Placed, None] = {}  # those that the case has not come to
        self._written: list[Placed] = []  # the effects among the others, in order
        # The reads that nobody has had yet, under their name and under their digest.
        self._unread = defaultdict[str, dict[Placed, None]](dict)
        self._read = defaultdict[str, list[Placed]](list)
        self._repeats = Counter[Placed]()
        self._waits = defaultdict[tuple[str, str], deque[Placed]](deque)
        self._doubts = defaultdict[str, list[Question]](list)
        self._races = defaultdict[str, deque[RaceDecided]](deque)
        self._given: dict[Any, Any] = {}  # by call, so that a node that runs again gets the same
        self._open: set[str] = set()  # the ids of questions that the recording has no answer to
        for placed in placed_in(run.record.top, tools.runs_alone):
            self._index(placed)
        for step in run.record.top.every_step():
            for race in step.races:
                self._races[race.key].append(race)

    def _index(self, placed: Placed) -> None:
        if isinstance(mark := placed.mark, Effect):
            self._named.setdefault(mark.key, _labels(placed)[0])
        if placed.is_action and not (placed.is_tool and self.tools.only_reads(placed.action.name)):
            self._recorded[placed] = self._pending[placed] = None
        elif isinstance(mark, Effect):
            self._add_read(placed)
        elif mark.in_doubt:
            self._doubts[_doubted(mark)].append(mark)
        elif not mark.lost_race:
            self._waits[_awaited(mark)].append(placed)

    def _add_read(self, placed: Placed) -> None:
        for label in _labels(placed):
            self._unread[label][placed] = None

    @property
    def recorded_actions(self) -> list[Action]:
        """The recording's actions, without any that unchanged code need not come to and it did not."""
        return [p.action for p in self._recorded if p.is_expected or p not in self._pending]

    # Stopping.

    def stop(self, why: str | Change) -> NoReturn:
        """End the case. The first reason stands."""
        self.stopped = self.stopped or CaseStoppedError(why)
        raise Halt(self.stopped)

    def check(self) -> None:
        """Raise if the case has been stopped, as it may have been inside a nested run."""
        if self.stopped:
            raise Halt(self.stopped)

    def entering(self, scope: Scope, step: Step, fn: Function) -> None:
        self.check()
        self._graphs[scope.address] = scope.shape.name
        if not scope.number:
            self._steps = step.index

    def left(self, scope: Scope, step: Step) -> None:
        self.check()

    def deps_of_child(self, graph: Any, deps: Any, is_bound: bool) -> Any:
        self.tools.learn(deps)
        return deps

    def _diverge(
        self, scope: Scope, what: str, step: Step | None = None, diff: str = ""
    ) -> NoReturn:
        self.stop(f"It {what}.")

    def _within(self, scope: Scope) -> tuple[str, ...]:
        address = scope.address
        return tuple(self._graphs[address[: depth + 1]] for depth in range(len(address)))

    # Effects. A real function is called only by `call_live`, or after `missed_read`.

    def stand_in(self, scope: Scope, call: Call) -> Callable[[], Any] | None:
        self.check()
        if self.is_own(call):
            replies = self._unread.get(call.digest, ()) if self.policy.reuse_replies else ()
            for reply in replies if call.name == "model" else ():
                if _effect(reply).status == "done":
                    self._use_read(reply)
                    return partial(self._last_outcome, scope, reply.step, _effect(reply), call)
            return partial(self.call_live, call)
        place = scope.number, len(scope.steps), call.key, call.digest
        if (placed := self._given.get(place)) is None:
            action, fill = self._action(scope, call), self._fill(call)
            if not call.read_only:
                placed = self._take(action, fill)
            elif (placed := self._find_read(action, fill)) is None:
                return self.missed_read(action)
            self._given[place] = placed
        elif _effect(placed).status not in ("done", "failed"):
            self.stop(f"The recording does not show how {placed.action} ended.")
        return partial(self._last_outcome, scope, placed.step, _effect(placed), call)

    def is_own(self, call: Call) -> bool:
        """Whether it is a model call, an agent's check of a tool call, or the reading of a skill."""
        fn = _function(call)
        return (
            call.read_only
            and isinstance(fn, ManagedEffect)
            and (fn.function is None or self.tools.is_prompt(fn.function))
        )

    async def call_live(self, call: Call) -> Any:
        """Make the call, and count what it costs."""
        assert call.invoke is not None
        outcome: Any = None
        try:
            return (outcome := await call.invoke())
        except Exception as error:
            outcome = error
            raise
        finally:
            if charge := Charge.of(outcome):
                self.bill.add(outcome.usage, charge)

    def missed_read(self, action: Action) -> Callable[[], Any] | None:
        """Stop the case, unless reads may be live."""
        if self.policy.live_reads:
            return None
        advice = "See live_reads."
        if (status := self.record.status) in ("running", "cancelled", "failed"):
            advice = _NEVER_ENDED.format(status)
        self.stop(f"It would have read {action}, which was not recorded there. {advice}")

    def _action(self, scope: Scope, call: Call) -> Action:
        action = _shown(action_of_call(scope, call, self._within(scope)))
        fn = _function(call)
        if isinstance(fn, Absent) or getattr(fn, "__module__", "") == Absent.__module__:
            # It stands for a function in deps that are not there, whose name only the recording has.
            name = self._named.get(call.key, action.name)
            action = replace(action, name=name, function=None, holder=None)
        return action

    def _fill(self, call: Call) -> Fill:
        if isinstance(fn := _function(call), ManagedEffect):
            return partial(self.tools.filled, call.name)
        return partial(_with_defaults, fn)

    def _differences(self, then: Action, now: Action, fill: Fill | None) -> list[Path]:
        return call_differences(then, now, self.policy.ignore, fill)

    def _is_same(self, then: Action, now: Action, fill: Fill | None) -> bool:
        is_alike = (then.kind, then.name, then.within) == (now.kind, now.name, now.within)
        return is_alike and not self._differences(then, now, fill)

    def _take(self, action: Action, fill: Fill | None) -> Placed:
        """The recorded action that `action` repeats, if it is its turn. Else the case stops."""
        self.actions.append(action)
        same = (placed for placed in self._pending if self._is_same(placed.action, action, fill))
        if (found := next(same, None)) is None:
            expected = [placed.action for placed in self._pending if placed.is_expected]
            namesakes = sorted(
                (then for then in expected if then.name == action.name),
                key=lambda then: (
                    then.kind != action.kind,
                    len(self._differences(then, action, fill)),
                ),
            )
            if namesakes:
                paths = self._differences(namesakes[0], action, fill)
                self.stop(Change(namesakes[0], action, paths))
            self.stop(Change(next(iter(expected), None), action, []))
        # An approval is tied to its call, and may come before or after those of other calls.
        for earlier in self._ahead_of(found) if action.kind != "approval" else ():
            if earlier.action.kind != "approval":
                is_namesake = earlier.action.name == action.name
                paths = self._differences(earlier.action, action, fill) if is_namesake else []
                self.stop(Change(earlier.action, action, paths))
        del self._pending[found]
        if _is_write(found):
            insort(self._written, found, key=lambda placed: placed.mark.seq)
        return found

    def _ahead_of(self, placed: Placed) -> Iterable[Placed]:
        """The actions that came before `placed`, and that the case has yet to come to."""
        earlier = takewhile(lambda other: other.mark.seq < placed.mark.seq, self._pending)
        return (other for other in earlier if other.is_expected and other.precedes(placed))

    def _follows_same_writes(self, read: Placed) -> bool:
        later = takewhile(lambda write: write.mark.seq > read.mark.seq, reversed(self._written))
        return not (any(map(_is_write, self._ahead_of(read))) or any(map(read.precedes, later)))

    def _find_read(self, action: Action, fill: Fill) -> Placed | None:
        """The next such read after the same writes, or else the last one that was given."""

        def fits(placed: Placed) -> bool:
            return self._is_same(placed.action, action, fill) and self._follows_same_writes(placed)

        unread = chain(self._unread.get(action.digests[0], ()), self._unread.get(action.name, ()))
        # The recording may be from before the call was marked as a read.
        for placed in filter(fits, chain(unread, filter(_is_write, self._pending))):
            if placed in self._pending:
                del self._pending[placed], self._recorded[placed]
            self._use_read(placed)
            return placed
        for placed in filter(fits, reversed(self._read[action.name])):
            self._repeats[placed] += 1
            return placed if self._repeats[placed] <= _MOST_REPEATS else None
        return None

    def _use_read(self, placed: Placed) -> None:
        for label in (labels := _labels(placed)):
            self._unread[label].pop(placed, None)
        self._read[labels[0]].append(placed)

    # Questions, timers, events and races.

    def answer(self, scope: Scope, question: Question) -> Any:
        self.check()
        if question.id not in self._given:
            self._given[question.id] = self._answer(scope, question)
        return self._given[question.id]

    def _answer(self, scope: Scope, question: Question) -> Any:
        assert scope.current is not None
        if question.waits_for != "person":
            if waits := self._waits[_awaited(question)]:
                return self._as_recorded(question, cast(Question, waits.popleft().mark))
            for event in self.record.mailbox.named(question.event or ""):  # sent, but never read
                if ("event", event.number) not in self._given:
                    return self._given.setdefault(("event", event.number), event.value)
            return {"clock": TimeoutError, "breakpoint": True}.get(question.waits_for, UNANSWERED)
        if question.in_doubt and (doubts := self._doubts.get(_doubted(question))):
            # Any that a person settled led to a call, whose recorded outcome is the one to give.
            calls = (p.mark.seq for p in self._pending if p.action.name == _doubted(question))
            then = next((doubt for doubt in doubts if doubt.answer in (None, "fail")), None)
            if then is None or next(calls, then.seq) < then.seq:
                return "retry"
            doubts.remove(then)
            return self._as_recorded(question, then)
        action = action_of_question(scope.current, question, self._within(scope))
        fill = partial(self.tools.filled, action.name) if action.kind == "approval" else None
        return self._as_recorded(question, cast(Question, self._take(action, fill).mark))

    def _as_recorded(self, question: Question, then: Question) -> Any:
        if then.answered:
            return then
        if then.expired and question.deadline is not None:
            return TimeoutError
        self._open.add(question.id)
        return UNANSWERED

    def has_event(self, scope: Scope, name: str, id: str) -> bool:
        # Not before the step that read it, or a model would see a steering message too soon.
        if id not in self._given and (waits := self._waits.get(("event", name))):
            then = cast(Question, waits[0].mark)
            if then.answered and waits[0].trail[0][0].index <= self._steps:
                self._given[id] = waits.popleft().mark
        return id in self._given

    def decided_race(self, scope: Scope, key: str, names: list[str]) -> RaceDecided | None:
        place = scope.number, len(scope.steps), key
        if place not in self._given:
            self._given[place] = self._races[key].popleft() if self._races[key] else None
        return cast(RaceDecided | None, self._given[place])

    # The verdict.

    def verdict(
        self, run: Run[Any] | None, error: Exception | None
    ) -> tuple[Outcome, str | None, Change | None]:
        """How the case went, any problem, and any change. `run` ended with `error`, if there is one."""
        record, stopped = self.record, self.stopped
        is_cut_short = record.status in ("running", "cancelled")
        never_ended = _NEVER_ENDED.format(record.status)
        if stopped:
            if stopped.change and not stopped.change.then and is_cut_short:
                return "unfinished", never_ended, None
            return (
                "changed_actions" if stopped.change else "unfinished",
                str(stopped),
                stopped.change,
            )
        if isinstance(error, AbsentDepsError):
            return "unfinished", f"It needs {error.path}. Pass make_deps=.", None
        if run is None or (
            error and ending(run.status, run.error) != ending(record.status, record.error)
        ):
            assert error is not None
            return "unfinished", str(Failure.of(error)), None
        for wait in run.waits:
            if wait.id not in self._open and not wait.races:
                return "unfinished", f"It waits for {wait.key!r}, which the recording lacks.", None
        if left_out := next((placed for placed in self._pending if placed.is_expected), None):
            change = Change(left_out.action, None, [])
            return "changed_actions", str(change), change
        if run.status != "done":
            if error or any(wait.id in self._open for wait in run.waits):
                return "same", None, None
            return "unfinished", f"It is {run.status}, unlike the recorded run.", None
        if is_cut_short:
            return "unfinished", never_ended, None
        return "same" if self._has_same_answer(run) else "changed_answer", None, None

    def _has_same_answer(self, run: Run[Any]) -> bool:
        then, now = self.record.top, run.record.top
        if self.record.status != "done":
            return False
        if summary := now.shape.summary:
            return bool(then.state.get(summary.output) == now.state[summary.output])
        try:
            last = self.recording.state(then.steps[-1], is_after=True, stored=then.state)[0]
        except DriftError:
            return False
        return bool(vars(last) == vars(run.state))


class Nested(Hooks):
    """The hooks of a run that a case's code starts by itself. The recording has nothing of it."""

    is_backtest = True

    def __init__(self, case: Backtest, source: Backend) -> None:
        self._case = case
        self._source = source
        self.sleep, self.respond = case.sleep, case.respond  # type: ignore[method-assign]

    def stand_in(self, scope: Scope, call: Call) -> Callable[[], Any] | None:
        case = self._case
        case.check()
        if case.is_own(call):
            return partial(case.call_live, call)
        action = _shown(action_of_call(scope, call, (scope.shape.name,)))
        return case.missed_read(action) if call.read_only else self._stop_at(action)

    def answer(self, scope: Scope, question: Question) -> Any:
        assert scope.current is not None
        if question.waits_for == "person":
            self._stop_at(action_of_question(scope.current, question, (scope.shape.name,)))
        return TimeoutError if question.waits_for == "clock" else UNANSWERED

    def _stop_at(self, action: Action) -> NoReturn:
        self._case.actions.append(action)
        self._case.stop(Change(None, action, []))

    def backend_for(self, backend: Backend) -> Backend:
        if backend.durable or backend is self._source:
            return cast(Backend, _ReadOnly(backend, self._case.stop))
        return backend


class _Untraced(Hooks):
    """The hooks of a run that may be a case's or the program's own, as one in a bare thread.

    It may call models, and read if the cases may. `refused` has all else that such runs tried.
    """

    is_backtest = True

    def __init__(self, live_reads: bool, sources: Collection[Backend]) -> None:
        self.refused: list[str] = []
        self._live_reads = live_reads
        self._sources = sources

    def stand_in(self, scope: Scope, call: Call) -> None:
        fn = _function(call)
        is_own = isinstance(fn, ManagedEffect) and fn.function is None
        if not (call.read_only and (is_own or self._live_reads)):
            action = _shown(action_of_call(scope, call))
            raise Halt(self._refusal(f"It would have called {action}."))

    async def respond(self, scope: Scope, question: Question, responder: Any) -> None:
        raise Halt(self._refusal(f"It would have asked the responder of {question.key!r}."))

    def backend_for(self, backend: Backend) -> Backend:
        if backend.durable or backend in self._sources:
            return cast(Backend, _ReadOnly(backend, self._refuse))
        return backend

    def _refuse(self, attempt: str) -> NoReturn:
        raise self._refusal(attempt)

    def _refusal(self, attempt: str) -> GraphError:
        self.refused.append(attempt)
        return GraphError(
            f"While a backtest runs, a run in a bare thread cannot be told from a case's. {attempt} "
            "If a node or a tool starts it, have that use asyncio.to_thread. If it is your "
            "program's own, give it to a Worker, or give the backtest a process of its own."
        )


@contextmanager
def untraced_refused(policy: Policy, sources: Collection[Backend]) -> Iterator[list[str]]:
    """Let only the program's `own_code` write. Gives what other code outside the cases tried.

    `sources` hold the recorded runs.
    """
    confining_all.append(untraced := _Untraced(policy.live_reads, sources))
    try:
        with own_code():
            yield untraced.refused
    finally:
        confining_all.remove(untraced)


class _ReadOnly:
    """A backend that calls `stop` at anything but reading."""

    def __init__(self, backend: Backend, stop: Callable[[str], NoReturn]) -> None:
        self._backend = backend
        self._stop = stop

    def __getattr__(self, name: str) -> Any:
        if name not in _READING:
            self._stop(f"It would have written to the store {self._backend.name}.")
        return getattr(self._backend, name)


def _shown(action: Action) -> Action:
    """`action` with its secrets masked, as the journal would have it."""
    return replace(action, arguments=masked(action.arguments, known_secrets()))


def _function(call: Call) -> Any:
    assert call.invoke is not None
    return call.invoke.args[0]


def _effect(placed: Placed) -> Effect:
    assert isinstance(placed.mark, Effect)
    return placed.mark


def _labels(read: Placed) -> tuple[str, str]:
    effect = _effect(read)
    return effect.key if effect.name == "<lambda>" else effect.name, effect.digest


def _is_write(placed: Placed) -> bool:
    return placed.action.kind == "call"


def _awaited(question: Question) -> tuple[str, str]:
    name = question.event or question.key
    # A front end's results come in order, under call ids that a live model never repeats.
    return question.waits_for, FRONT_END if name.startswith(FRONT_END) else name


def _doubted(question: Question) -> str:
    return str(question.about.get("effect") or question.about.get("child"))


def _with_defaults(fn: Function, arguments: Json) -> Json:
    try:
        parameters = inspect.signature(fn).parameters.values()
    except (ValueError, TypeError):  # some functions written in C have no signature
        return arguments
    return {p.name: p.default for p in parameters if p.default is not p.empty} | arguments
