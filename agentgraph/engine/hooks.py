"""All that a run takes from outside itself. Replay, tests and workers put in their own."""

import asyncio
import os
import sys
import threading
import time
from collections.abc import Awaitable, Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from typing import Any

from agentgraph.journal.events import RaceDecided
from agentgraph.journal.outcomes import ErrorOutcome
from agentgraph.journal.rules import Call
from agentgraph.journal.steps import Activity, Question, Scope, Step
from agentgraph.stores.base import Backend
from agentgraph.support.context_vars import restore
from agentgraph.support.functions import Function

UNANSWERED: Any = object()
Turns = Mapping[Question, asyncio.Future[float]]
"""The waits in a race. Setting a wait's future to the time has it look for its answer."""


class Hooks:
    """As they are here, effects run, waits take time, and answers come from people."""

    now: Callable[[], float] = staticmethod(time.time)
    is_backtest = False
    """Whether effects are only simulated, so that the run must never go on under other hooks."""
    counts_every_step = False  # for `max_steps`, and not only those since the last wait ended

    async def sleep(self, seconds: float, wait: Callable[[float], Awaitable[Any]]) -> None:
        """Let time pass, which `wait` does for real."""
        await wait(seconds)

    def new_id(self) -> str:
        """The id of a new run. Those of its questions are made from it."""
        return os.urandom(8).hex()

    def branch_order(self, branches: int) -> Iterable[int]:
        """The order in which the branches of a `ctx.gather` begin."""
        return range(branches)

    def deps_of_child(self, graph: Any, deps: Any, is_bound: bool) -> Any:
        """What a child is to get in the place of `deps`, which may be those that it `is_bound` to."""
        return deps

    def stand_in(self, scope: Scope, call: Call) -> Callable[[], Any] | None:
        """What to call in the place of an effect's function. By waiting, it lets other branches by."""
        return None

    def known_outcome(self, scope: Scope, call: Call) -> ErrorOutcome | None:
        """The outcome of the error that a stand-in has just raised, if that is not to be judged."""
        return None

    def recorded(self, scope: Scope, step: Step) -> Activity:
        """The activity whose order the results of a visit's branches are to follow."""
        return step.activity

    def decided_race(self, scope: Scope, key: str, names: list[str]) -> RaceDecided | None:
        """How a race among these branches is to end, if that is known beforehand."""
        return None

    def winner(self, scope: Scope, key: str, names: list[str]) -> str | None:
        """The branch that is to win a new race. The others begin their first effects all the same."""
        return None

    async def wait_in_race(
        self, waits: Turns, changed: asyncio.Event, seconds: float | None
    ) -> None:
        """While a branch is at work, wait until the race has `changed`, or for at most `seconds`."""
        with suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                await changed.wait()

    async def respond(
        self, scope: Scope, question: Question, responder: Callable[[], Awaitable[Any]]
    ) -> Any:
        """What the question's responder answers, or None to leave it open."""
        return await responder()

    def answer(self, scope: Scope, question: Question) -> Any:
        """An answer that is known beforehand, or `UNANSWERED`, or `TimeoutError` to skip the wait."""
        return UNANSWERED

    def has_event(self, scope: Scope, name: str, id: str) -> bool:
        """Whether `answer` has an event of that name for `ctx.receive_new`, under this question's id."""
        return False

    def entering(self, scope: Scope, step: Step, fn: Function) -> None:
        """A node is about to run. Raising `Suspend` here leaves it to the run's next owner."""

    def left(self, scope: Scope, step: Step) -> None:
        """A node's step was committed."""

    def backend_for(self, backend: Backend) -> Backend:
        """What code that is `confined` to these hooks gets in the place of a store's backend."""
        return backend


NO_HOOKS = Hooks()
confined: ContextVar[Hooks | None] = ContextVar("confined", default=None)
"""In a backtest's case, the hooks of any run that its code starts. `NO_HOOKS` marks `own_code`."""
confining_all: list[Hooks] = []
"""While a backtest runs, the hooks for code that lacks that variable, as in a bare thread."""

# The main thread is the program's own, with its tasks and their `to_thread` calls. Not so where new
# threads inherit a context, since a pool's thread would keep the mark while it works for a case.
if threading.current_thread() is threading.main_thread():
    confined.set(None if getattr(sys.flags, "thread_inherit_context", False) else NO_HOOKS)


def confinement() -> Hooks | None:
    """The hooks that the present code is confined to, if any."""
    hooks = confined.get() or next(reversed(confining_all), None)
    return None if hooks is NO_HOOKS else hooks


@contextmanager
def own_code() -> Iterator[None]:
    """Mark code that may write while a backtest runs, in any thread, unless a case began it."""
    token = confined.set(confined.get() or NO_HOOKS)
    try:
        yield
    finally:
        restore(confined, token)
