"""The outside of one trial: effects and their fates, the clock, and a store that can crash."""

import asyncio
import copy
import time
from collections import Counter
from collections.abc import Awaitable, Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from functools import lru_cache, partial
from itertools import count
from math import inf, nextafter
from typing import Any, NamedTuple

from agentgraph import Agent, AnswerError, Graph, ModelError, StateError
from agentgraph.agent.approvals import Decision
from agentgraph.agent.threads import STEER
from agentgraph.engine.answers import checked_answer
from agentgraph.engine.branches import current_contender
from agentgraph.engine.hooks import UNANSWERED, Hooks, Turns
from agentgraph.engine.signals import Halt
from agentgraph.graph.shape import Edge, Shape
from agentgraph.journal.events import EventReceived, QuestionAsked, decode, encode
from agentgraph.journal.failure import Failure
from agentgraph.journal.fold import Record
from agentgraph.journal.outcomes import outcome_of
from agentgraph.journal.rules import Call
from agentgraph.journal.steps import Effect, Question, Scope, Step
from agentgraph.models import AutoModel, Fallback, LocalModel, Reply
from agentgraph.models.hosted import HostedModel
from agentgraph.stores.base import News, Position, UnreachableError
from agentgraph.stores.memory import MemoryBackend
from agentgraph.support.functions import Function, name_of
from agentgraph.testing.exploring.choices import (
    AFTER,
    BEFORE,
    Chooser,
    CrashPoints,
    Offer,
    Write,
    distinct,
    every_answer,
    shown,
)
from agentgraph.testing.given import OwnDeps, full_key
from agentgraph.testing.scripted import ScriptedModel, ScriptError
from agentgraph.view.diagram import Fault

_MOST_NEW_EVENTS = 2  # of one name, for `ctx.receive_new` in one visit
Check = Callable[[Any, Any], Any]
Move = tuple[str, Callable[[], None]]
Place = tuple[str, int, int, str, str]  # the run, scope, step, key and digest of an effect


class ClientError(Exception):
    """Stands for an error of a client library that neither the node nor the engine knows."""


class Fate(NamedTuple):
    """What becomes of one try of an effect. One that `hangs` raises once no timer is left."""

    words: str
    takes_place: bool
    error: Any = None
    hangs: bool = False


_WORKS, _SLOW = Fate("works", True), Fate("was slow", False)
_NO_REPLY = Fate("got no reply", False, ModelError("The model gave no reply.", retryable=True))
_USUAL = (
    Fate("was refused", False, ConnectionRefusedError("The connection was refused.")),
    Fate("timed out", False, TimeoutError("The call timed out.")),
    Fate("lost its connection", False, ConnectionResetError("The connection was lost.")),
    Fate("failed with an unknown error", False, ClientError("The call failed.")),
)
_HUNG = Fate("hung", False, TimeoutError("The call timed out."), hangs=True)


def _fates(call: Call, errors: Sequence[Any], has_timer: bool) -> list[Fate]:
    """The ways that a try can go. Only a refusal shows that it did not take place."""
    is_model = call.result.hint is Reply
    own = [Fate(f"raised {shown(error)}", False, _injected(error)) for error in errors]
    fates = [_WORKS]
    for fate in (*([_NO_REPLY] if is_model else _USUAL), *own, *[_HUNG] * has_timer):
        if not (is_model or call.read_only or outcome_of(fate.error) == "refused"):
            fates.append(fate._replace(words=f"took place, but {fate.words}", takes_place=True))
        fates.append(fate)
    return fates + [_SLOW] * has_timer


@dataclass(frozen=True)
class Setting:
    """What all the trials of one search share: what is run, what must hold, and what the test offers.

    `inputs` has a graph's state, or an agent's queries. With `reduces`, crashes that equal others
    are skipped.
    """

    subject: Graph[Any, Any] | Agent
    inputs: Sequence[Any]
    options: Mapping[str, Any]
    make_deps: Callable[[], Any] | None
    max_writes: int
    reduces: bool
    invariant: Check | None = None
    sometimes: Sequence[Check] = ()
    answers: Offer = field(default_factory=Offer)
    events: Offer = field(default_factory=Offer)
    errors: Offer = field(default_factory=Offer)
    replies: Offer = field(default_factory=Offer)
    any_reply: Sequence[Any] = ()
    left_out: dict[str, None] = field(default_factory=dict)  # what the test gave no way to try
    began: float = field(default_factory=time.time)
    # Trials have the same ids and clock, so most of their lines are the same too.
    read: Callable[[bytes], Write] = field(default_factory=lambda: lru_cache(1024)(Write.of))

    @property
    def has_turns(self) -> bool:
        """Whether the inputs are several turns of one thread."""
        return len(self.inputs) > 1


class DeathError(UnreachableError):
    """Stands for the end of the process."""


class World(Hooks, MemoryBackend):
    """Both the hooks and the store of a trial, with fresh deps. It takes the `choices` that it is given.

    `story` tells what it chose, and what came of that.
    """

    ends_waits = True  # whether a run that has stopped gets answers and events, and its timers end

    def __init__(self, setting: Setting, choices: Mapping[str, str]) -> None:
        MemoryBackend.__init__(self)
        self.setting = setting
        self.chooser = Chooser(choices)
        self.deps = setting.make_deps() if setting.make_deps else None
        self.clock = setting.began
        self.story: list[str] = []
        self.faults: list[Fault] = []
        self.taken: set[tuple[str, Edge]] = set()
        self.shapes: dict[str, Shape] = {}
        self.run_id = ""  # the one that is being advanced, if any
        self.is_dead = False
        self.stored_at_crash = 0  # how many of its events the last run to crash had stored
        self.is_too_deep = False
        self.has_hung = False
        self._deps = OwnDeps(self.deps, setting.subject.deps_type)
        self._has_timer = False
        self._models: dict[int, ScriptedModel] = {}
        self._crashes = CrashPoints(setting.reduces, setting.has_turns)
        self._ids = count(1)
        self._writes = 0
        self._scopes: dict[int, Scope] = {}
        self._gate: list[tuple[str, asyncio.Future[None]]] = []
        self._races: dict[asyncio.Event, Turns] = {}
        self._slow: list[asyncio.Future[None]] = []  # until the next timer has run out
        self._hung: list[asyncio.Future[None]] = []  # until the last one has
        self._under_way = 0
        self._names: dict[Place, set[str]] = {}
        self._coming: dict[str, Any] = {}  # the events that are on their way, by question
        self._new_events: Counter[tuple[Any, ...]] = Counter()
        self._truths: dict[Place, Any] = {}
        self._replies: dict[Place, Reply] = {}
        self._script = ScriptedModel()
        self._offered: set[str] = set()
        self._polled: set[str] = set()

    def now(self) -> float:
        return self.clock

    def new_id(self) -> str:
        return f"{next(self._ids):016x}"

    async def sleep(self, seconds: float, wait: Callable[[float], Awaitable[Any]]) -> None:
        """No time passes."""

    def deps_of_child(self, graph: Any, deps: Any, is_bound: bool) -> Any:
        return self._deps.for_child(graph, deps, is_bound)

    def entering(self, scope: Scope, step: Step, fn: Function) -> None:
        self._scopes[scope.number] = scope
        self._crashes.enter(scope, step.node, fn)
        self.shapes[scope.shape.name] = scope.shape

    def left(self, scope: Scope, step: Step) -> None:
        self.chooser.steps += 1
        self.taken.add(
            (scope.shape.name, Edge(step.node, step.edge, step.target, step.error is not None))
        )
        if step.error:
            self.story.append(f"The error edge went from {step.node} to {step.target or 'END'}.")

    def _note_fault(self, scope: Scope, node: str | None, text: str) -> None:
        last = scope.current or scope.steps[-1]
        self.faults.append((scope.shape.name, node or last.node, text))
        self.story.append(f"FAULT: {text}.")

    # The store

    def append(
        self,
        run_id: str,
        token: int,
        seq: int,
        lines: Sequence[bytes],
        position: Position,
        sync: bool,
    ) -> News:
        crash = self._crash(lines[-1]) if lines and self.run_id and not self.is_dead else None
        self.is_dead |= crash == BEFORE
        if not self.is_dead:
            super().append(run_id, token, seq, lines, position, sync)
        self.is_dead |= crash == AFTER
        if self.is_dead:
            self.stored_at_crash = len(self.read(run_id))
            raise DeathError("The process crashed.")
        return None

    def post(self, run_id: str, line: bytes, after: int, room: int) -> None:
        if isinstance(event := decode(line), EventReceived):
            event.sent_at = nextafter(self.clock, -inf)  # by the trial's clock
        super().post(run_id, encode(event), after, room)

    def _crash(self, line: bytes) -> str | None:
        self._writes += 1
        if self._writes > self.setting.max_writes:
            self.is_too_deep = True
            return BEFORE
        write = self.setting.read(line)
        if write.kind == "race_decided":
            self.story.append(write.words.replace("storing that", "Then") + ".")
        options = ["no crash", *self._crashes.at(write)]
        if not (index := self.chooser.choose(write.words, options, is_fault=True)):
            return None
        when = "before" if options[index] == BEFORE else "after"
        if scope := self._scopes.get(write.scope):
            self._note_fault(scope, write.node, f"the process died just {when} {write.words}")
        return options[index]

    # Effects

    def stand_in(self, scope: Scope, call: Call) -> Callable[[], Any] | None:
        assert call.invoke
        if getattr(call.invoke.args[0], "stays_inside", False) is True:
            self._crashes.has_user_code_run |= call.name == "requires_approval"
            return None
        place = self._place(scope, call)
        function = getattr(call.invoke.args[0], "function", None)  # of a tool
        self._names[place] = {call.name, name_of(function) if function else call.name}
        return partial(self._perform, scope, call, place)

    def _place(self, scope: Scope, call: Call) -> Place:
        return self.run_id, scope.number, len(scope.steps), call.key, call.digest

    @contextmanager
    def _calling(self) -> Iterator[None]:
        self._under_way += 1
        try:
            yield
        finally:
            self._under_way -= 1

    def is_calling(self) -> bool:
        """Whether the function of some effect is running."""
        return bool(self._under_way)

    async def _perform(self, scope: Scope, call: Call, place: Place) -> Any:
        key, is_model = full_key(scope, call.key), call.result.hint is Reply
        fate = await self._fate(scope, call, key)
        if not fate.takes_place:
            await self._fail(fate)
        try:
            with self._calling():
                result = await (self._reply if is_model else self._act)(call, key, place)
        finally:
            self._crashes.has_user_code_run |= not is_model
        if fate is _WORKS and not is_model:
            self.story.append(f"{key} took place.")
        if current_contender.get() and not (is_model or call.read_only):
            await self._turn(f"the result of {key}", goes_first=True)  # it may yet lose its race
        if fate.error:
            await self._fail(fate)
        return result

    async def _fate(self, scope: Scope, call: Call, key: str) -> Fate:
        while True:
            await self._turn(key)
            fates = _fates(call, self.setting.errors.get(key) or (), self._has_timer)
            options = distinct(fate.words for fate in fates)
            if index := self.chooser.choose(key, options, is_fault=True):
                self._note_fault(scope, None, f"{key} {options[index]}")
                # Its error must not be lost unnoticed.
                self._crashes.has_user_code_run |= call.result.hint is not Reply
            if fates[index] is not _SLOW:
                return fates[index]
            await self._hold(self._slow)

    async def _fail(self, fate: Fate) -> None:
        if fate.hangs:
            await self._hold(self._hung)
        raise _injected(fate.error)

    async def _hold(self, among: list[asyncio.Future[None]]) -> None:
        self.has_hung = True
        among.append(released := asyncio.get_running_loop().create_future())
        await released

    async def _act(self, call: Call, key: str, place: Place) -> Any:
        assert call.invoke
        try:
            result = await call.invoke()
        except Exception as error:
            if outcome_of(error) != "refused":
                self._truths.setdefault(place, "fail")
            self.story.append(f"{key} raised {Failure.of(error)}.")
            raise
        if call.is_irreversible:
            with suppress(StateError):  # the engine will say so
                self._truths[place] = {"result": call.result.round_trip(result)[1]}
        return result

    async def _reply(self, call: Call, key: str, place: Place) -> Reply:
        assert call.invoke
        fn, *arguments = call.invoke.args
        if not (lines := self.setting.replies.get(key) or self.setting.any_reply):
            if isinstance(script := getattr(fn, "model", None), ScriptedModel):
                if id(script) not in self._models:  # each trial plays it from its first line
                    self._models[id(script)] = copy.copy(script)
                    self._models[id(script)].requests = []
                fn.model = self._models[id(script)]
            elif isinstance(script, HostedModel | LocalModel | Fallback | AutoModel):
                raise Halt(
                    ScriptError(f"{key} would call a real model. Give explore replies=[...].")
                )
            if place not in self._replies:  # or a crash would use up a line of its script
                self._replies[place] = await call.invoke()
            return self._replies[place]
        options = distinct(map(shown, lines))
        line = lines[self.chooser.choose(f"reply to {key}", options)]
        if callable(line) and not isinstance(line, type):
            line = line(*arguments)
        self.story.append(f"The model said {shown(line)}.")
        reply = self._script.reply_for(line)
        return fn.checked(reply) if hasattr(fn, "checked") else reply

    # The order of branches

    async def _turn(self, name: str, goes_first: bool = False) -> None:
        """Wait until this branch is chosen to go on."""
        turn = asyncio.get_running_loop().create_future()
        self._gate.insert(0 if goes_first else len(self._gate), (name, turn))
        await turn
        if self.is_dead:
            raise Halt(DeathError("The process crashed."))

    async def wait_in_race(
        self, waits: Turns, changed: asyncio.Event, seconds: float | None
    ) -> None:
        self._races[changed] = waits
        try:
            await changed.wait()
        finally:
            del self._races[changed]

    def release_one(self, has_timer: bool) -> bool:
        """Once every branch has come to a stand, let one go on. False lets the next timer run out."""
        self._has_timer = has_timer
        self._gate = [(name, turn) for name, turn in self._gate if not turn.done()]
        may_wait = has_timer and self._writes <= self.setting.max_writes
        moves: list[Move] = []
        if not (self._under_way and may_wait):
            moves += ((name, partial(turn.set_result, None)) for name, turn in self._gate)
            moves += self._ends_of_waits()
        if moves:
            options = distinct([name for name, _ in moves])
            options += ["time passed"] * (may_wait and not self._gate)
            is_choice = len(options) > 1 and not self.is_dead
            index = self.chooser.choose("first of the branches", options) if is_choice else 0
            if index < len(moves):
                moves[index][1]()
                return True
        if not may_wait:
            return _release(self._slow) or _release(self._hung)
        if self._races or self._hung:  # a branch that only sleeps might do so for ever
            self._writes += 1
        _release(self._slow)  # they go on as the timer runs out, which is before the next choice
        return False

    def _ends_of_waits(self) -> Iterator[Move]:
        """What may end a wait in a race while another branch is at work."""
        waits = {
            q: turn for race in self._races.values() for q, turn in race.items() if not turn.done()
        }
        for question, turn in waits.items():
            for value in self.events_for(question.event) if question.event else ():
                words = f"the event {question.event} came: {shown(value)}"
                yield words, partial(self._bring, words, question, value, turn)
        if timed := [question for question in waits if question.deadline is not None]:
            first = min(timed, key=lambda question: question.deadline or inf)
            yield ran_out(first), partial(self._bring, ran_out(first), first, None, None)

    def _bring(
        self, words: str, question: Question, value: Any, turn: asyncio.Future[float] | None
    ) -> None:
        self.tell(words)
        if turn:
            self._coming[question.id] = value
            turn.set_result(self.clock)
        else:
            self.clock = max(self.clock, question.deadline or 0)
        for changed in self._races:
            changed.set()

    # People and events

    def tell(self, words: str) -> None:
        """Add these words to the story, as a sentence."""
        self.story.append(f"{words[0].upper()}{words[1:]}.")

    def events_for(self, name: str) -> Sequence[Any]:
        """The events of that name that the test offers. With no list for it, the search has a gap."""
        if (values := self.setting.events.get(name)) is None:
            gap = (
                f"no {name!r} event was tried: give events={{{name!r}: [...]}}, or [] if none comes"
            )
            self.setting.left_out[gap] = None
        return values or ()

    def has_event(self, scope: Scope, name: str, id: str) -> bool:
        # Only the first time, since a node that runs again finds what it found before.
        if id not in self._polled and not (name == STEER and self._crashes.is_in_agent(scope)):
            self._polled.add(id)
            visit = self.run_id, scope.number, len(scope.steps), name
            if self._new_events[visit] < _MOST_NEW_EVENTS and self._comes_early(name, id):
                self._new_events[visit] += 1
        return id in self._coming

    def answer(self, scope: Scope, question: Question) -> Any:
        """An event that was sent before the node came to wait for it, if the trial has one."""
        if question.event and question.id not in self._offered and question.id not in self._coming:
            self._offered.add(question.id)
            self._comes_early(question.event, question.id)
        return self._coming.get(question.id, UNANSWERED)

    def _comes_early(self, name: str, id: str) -> bool:
        values = self.events_for(name)
        options = distinct(["not yet", *map(shown, values)])
        if index := self.chooser.choose(f"early {name}", options):
            self.story.append(f"The event {name} had come early: {options[index]}.")
            self._coming[id] = values[index - 1]
        return bool(index)

    async def respond(
        self, scope: Scope, question: Question, responder: Callable[[], Awaitable[Any]]
    ) -> Any:
        """The responder's answer, or any other that it could have given."""
        key, is_racing = full_key(scope, question.key), bool(current_contender.get())
        if is_racing:
            await self._turn(f"the responder of {key}")
        if (own := await responder()) is None:
            return None
        if (values := self.setting.answers.get(key)) is None:
            values = every_answer(question)
        if values is None:
            gap = f"only its responder answered {key!r}: give answers={{{key!r}: [...]}}, or [] for no others"
            self.setting.left_out[gap] = None
        if not values:
            return own
        answers = [own, *(v for v in values if v is not None and not _is_same(v, own))]
        options = distinct(["its own answer", *map(shown, answers[1:])])
        if is_racing or question.deadline is not None or None in values:
            answers, options = [*answers, None], [*options, "no answer"]
        if index := self.chooser.choose(f"responder of {key}", options):
            self.story.append(f"The responder of {key} gave {options[index]}.")
        return answers[index]

    def truth_about(self, doubt: Question, record: Record, earlier: Iterable[Record]) -> Any:
        """What a person who looked it up would answer. `earlier` are the thread's other runs."""
        about = doubt.about
        if about.keys() & {"passed_over", "child", "new_keys"}:  # this call has never been made
            return "retry"
        if "result" in about:
            return {"result": about["result"]}
        if about.get("earlier_run"):
            places = [
                place
                for run in earlier
                for place, effect in _effects(run)
                if effect.in_doubt and about["effect"] in self._names[place]
            ]
        else:
            asked = record.events[doubt.seq]
            assert isinstance(asked, QuestionAsked)
            places = [place for place, effect in _effects(record) if effect.seq == asked.suspect]
        truth = next((self._truths[place] for place in places if place in self._truths), "retry")
        try:
            return checked_answer(doubt, truth)
        except AnswerError:  # it took place as a tool, whose result is no use to this call
            return "fail"


def ran_out(question: Question) -> str:
    """Words for the end of a question's time."""
    return (
        f"the {'timer' if question.waits_for == 'clock' else 'deadline'} of {question.key} ran out"
    )


def _effects(record: Record) -> Iterator[tuple[Place, Effect]]:
    for scope in record.scopes:
        for step in scope.visits:
            for effect in step.effects:
                yield (record.id, scope.number, step.index, effect.key, effect.digest), effect


def _is_same(answer: Any, own: Any) -> bool:
    is_approval = isinstance(own, Decision) and isinstance(answer, bool)
    return bool(own == (Decision(answer) if is_approval else answer))


def _release(held: list[asyncio.Future[None]]) -> bool:
    """Let these effects go on, and say if there were any."""
    waiting = [future for future in held if not future.done()]
    held.clear()
    for future in waiting:
        future.set_result(None)
    return bool(waiting)


def _injected(error: Any) -> Exception:
    try:
        given = error() if isinstance(error, type) else error
    except TypeError:
        raise Halt(
            ScriptError(f"{error.__name__} needs arguments, so give errors= an instance of it.")
        ) from None
    # Not by its constructor, whose parameters may be other than its `args`.
    made: Exception = (
        copy.copy(given)
        if type(given).__module__ == "builtins"
        else given.__class__.__new__(given.__class__)
    )
    made.args = given.args
    vars(made).update(vars(given))
    vars(made)["is_injected"] = True
    return made


def is_injected(error: BaseException | None) -> bool:
    """Whether the world raised `error`, or what caused it."""
    if isinstance(error, BaseExceptionGroup):
        return all(map(is_injected, error.exceptions))
    return error is not None and (vars(error).get("is_injected") or is_injected(error.__cause__))
