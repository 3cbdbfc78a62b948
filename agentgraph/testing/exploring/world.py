"""The outside of one trial: effects and their fates, the clock, and a store that can crash."""

import asyncio
import copy
import time
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import lru_cache, partial
from itertools import count
from typing import Any

from agentgraph import ModelError, StateError
from agentgraph.engine.hooks import UNANSWERED, Hooks
from agentgraph.engine.signals import Halt
from agentgraph.graph.shape import Edge, Shape
from agentgraph.journal.failure import Failure
from agentgraph.journal.fold import Record
from agentgraph.journal.outcomes import outcome_of
from agentgraph.journal.rules import Call
from agentgraph.journal.steps import Question, Scope, Step
from agentgraph.models import Reply
from agentgraph.stores.base import Position, UnreachableError
from agentgraph.stores.memory import MemoryBackend
from agentgraph.support.functions import Function
from agentgraph.testing.children import OwnDeps
from agentgraph.testing.exploring.choices import Chooser, distinct, shown
from agentgraph.testing.exploring.crashes import AFTER, BEFORE, CrashPoints, Write
from agentgraph.testing.exploring.offers import Offer
from agentgraph.testing.given import full_key
from agentgraph.testing.scripted import ScriptedModel, ScriptError
from agentgraph.view.marking import Fault

_REFUSED, _TIMED_OUT = "was refused", "took place, but timed out"
_HUNG = "took place, but hung"
Place = tuple[str, int, int, str, str]  # the run, scope, step, key and digest of an effect


@dataclass(frozen=True)
class Setting:
    """What all the trials of one search share. With `reduces`, it skips crashes that equal others."""

    answers: Offer
    events: Offer
    errors: Offer
    replies: Offer
    any_reply: Sequence[Any]
    max_writes: int
    reduces: bool
    has_turns: bool
    began: float = field(default_factory=time.time)
    # Trials have the same ids and clock, so most of their lines are the same too.
    read: Callable[[bytes], Write] = field(default_factory=lambda: lru_cache(1024)(Write.of))


class DeathError(UnreachableError):
    """Stands for the end of the process."""


class World(Hooks, MemoryBackend):
    """Both the hooks and the store of a trial. `story` tells what it chose, and what came of that."""

    def __init__(self, setting: Setting, chooser: Chooser, deps: Any, deps_type: Any) -> None:
        MemoryBackend.__init__(self)
        self.clock = setting.began
        self.story: list[str] = []
        self.faults: list[Fault] = []
        self.taken: set[tuple[str, Edge]] = set()
        self.shapes: dict[str, Shape] = {}
        self.run_id = ""  # the one that is being advanced, if any
        self.is_dead = False
        self.is_too_deep = False
        self.has_hung = False
        self._deps = OwnDeps(deps, deps_type)
        self._has_timer = False
        self._models: dict[int, ScriptedModel] = {}
        self._setting = setting
        self._chooser = chooser
        self._crashes = CrashPoints(setting.reduces, setting.has_turns)
        self._ids = count(1)
        self._writes = 0
        self._scopes: dict[int, Scope] = {}
        self._gate: list[tuple[str, asyncio.Future[None]]] = []
        self._under_way = 0
        self._truths: dict[Place, Any] = {}
        self._replies: dict[Place, Reply] = {}
        self._script = ScriptedModel()
        self._offered: set[str] = set()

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
        self._chooser.steps += 1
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
    ) -> bool:
        crash = self._crash(lines[-1]) if lines and self.run_id and not self.is_dead else None
        self.is_dead |= crash == BEFORE
        if not self.is_dead:
            super().append(run_id, token, seq, lines, position, sync)
        self.is_dead |= crash == AFTER
        if self.is_dead:
            raise DeathError("The process crashed.")
        return False

    def _crash(self, line: bytes) -> str | None:
        self._writes += 1
        if self._writes > self._setting.max_writes:
            self.is_too_deep = True
            return BEFORE
        write = self._setting.read(line)
        options = ["no crash", *self._crashes.at(write)]
        if not (index := self._chooser.choose(write.words, options, is_fault=True)):
            return None
        when = "before" if options[index] == BEFORE else "after"
        if scope := self._scopes.get(write.scope):
            self._note_fault(scope, write.node, f"the process died just {when} {write.words}")
        return options[index]

    # Effects

    def stand_in(self, scope: Scope, call: Call) -> Callable[[], Any] | None:
        assert call.invoke and scope.current
        if getattr(call.invoke.args[0], "stays_inside", False) is True:
            self._crashes.has_user_code_run |= call.name == "requires_approval"
            return None
        place = self.run_id, scope.number, scope.current.index, call.key, call.digest
        self._truths[place] = "retry"
        return partial(self._perform, scope, call, place)

    def release_one(self, has_timer: bool) -> bool:
        """Once all the branches have come to a stand, let one effect go."""
        self._gate = [(key, turn) for key, turn in self._gate if not turn.done()]
        if not self._gate or (self._under_way and has_timer):
            return False
        index = 0
        if len(self._gate) > 1 and not self.is_dead:
            index = self._chooser.choose(
                "first of the branches", distinct(key for key, _ in self._gate)
            )
        self._has_timer = has_timer
        self._gate.pop(index)[1].set_result(None)
        return True

    async def _perform(self, scope: Scope, call: Call, place: Place) -> Any:
        key, is_model = full_key(scope, call.key), call.result.hint is Reply
        self._gate.append((key, turn := asyncio.get_running_loop().create_future()))
        await turn
        if self.is_dead:
            raise Halt(DeathError("The process crashed."))
        own = self._setting.errors.get(key) or ()
        usual = ["got no reply"] if is_model else [_REFUSED, _TIMED_OUT, *[_HUNG] * self._has_timer]
        options = distinct(["works", *usual, *(f"raised {shown(error)}" for error in own)])
        if index := self._chooser.choose(key, options, is_fault=True):
            self._note_fault(scope, None, f"{key} {options[index]}")
            self._crashes.has_user_code_run |= not is_model  # its error must not be lost unnoticed
        if index > len(usual):
            raise _injected(own[index - len(usual) - 1])
        if index == 1:
            no_reply = ModelError("The model gave no reply.", retryable=True)
            raise _injected(no_reply if is_model else ConnectionRefusedError(f"{key} was refused"))
        self._under_way += 1
        try:
            result = await (self._reply if is_model else self._act)(call, key, place)
        finally:
            self._under_way -= 1
            self._crashes.has_user_code_run |= not is_model
        if options[index] == _HUNG:
            self.has_hung = True
            await asyncio.sleep(10**9)  # until its node's timeout, if that is what the timer is
        if index:
            raise _injected(TimeoutError(f"{key} timed out"))
        if not is_model:
            self.story.append(f"{key} took place.")
        return result

    async def _act(self, call: Call, key: str, place: Place) -> Any:
        assert call.invoke
        try:
            result = await call.invoke()
        except Exception as error:
            failure = Failure.of(error)
            self._truths[place] = "fail" if outcome_of(error) != "refused" else "retry"
            self.story.append(f"{key} raised {failure}.")
            raise
        if not call.idempotent:
            with suppress(StateError):  # the engine will say so
                self._truths[place] = {"result": call.result.settle(result)[1]}
        return result

    async def _reply(self, call: Call, key: str, place: Place) -> Reply:
        assert call.invoke
        fn, *arguments = call.invoke.args
        if not (lines := self._setting.replies.get(key) or self._setting.any_reply):
            if isinstance(script := getattr(fn, "model", None), ScriptedModel):
                if id(script) not in self._models:  # each trial plays it from its first line
                    self._models[id(script)] = copy.copy(script)
                    self._models[id(script)].requests = []
                fn.model = self._models[id(script)]
            elif type(script).__module__.startswith("agentgraph.models"):
                raise Halt(
                    ScriptError(f"{key} would call a real model. Give explore replies=[...].")
                )
            if place not in self._replies:  # or a crash would use up a line of its script
                self._replies[place] = await call.invoke()
            return self._replies[place]
        options = distinct(map(shown, lines))
        line = lines[self._chooser.choose(f"reply to {key}", options)]
        if callable(line) and not isinstance(line, type):
            line = line(*arguments)
        self.story.append(f"The model said {shown(line)}.")
        reply = self._script.reply_for(line)
        return fn.checked(reply) if hasattr(fn, "checked") else reply

    # People and events

    def answer(self, scope: Scope, question: Question) -> Any:
        """An event may have come before its node did, in which case the run never stops for it."""
        if question.event is None or question.id in self._offered:
            return UNANSWERED
        self._offered.add(question.id)
        values = self._setting.events.get(question.event) or ()
        options = distinct(["not yet", *map(shown, values)])
        if not (index := self._chooser.choose(f"early {question.event}", options)):
            return UNANSWERED
        self.story.append(f"The event {question.event} had come early: {options[index]}.")
        return values[index - 1]

    def truth_about(self, record: Record, doubt: Question) -> Any:
        """What a person who looked it up would answer."""
        about = doubt.about
        if "passed_over" in about or "child" in about:
            return "retry"
        if "result" in about:
            return {"result": about["result"]}
        suspects = [
            (
                effect.key == doubt.key,
                effect.seq,
                (record.id, scope.number, step.index, effect.key, effect.digest),
            )
            for scope in record.scopes
            for step in scope.visits
            for effect in step.effects
            if effect.is_suspect
            and (effect.name, effect.arguments) == (about["effect"], about["arguments"])
        ]
        return self._truths[max(suspects)[2]]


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
