"""The branches of a node: the order in which they get recorded results, and which have lost a race."""

from __future__ import annotations

import asyncio
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from heapq import heapify, heappop, heappush
from itertools import count

from agentgraph.journal.events import RaceBranch
from agentgraph.journal.steps import Activity, Question, label_of

TURNS_TO_SETTLE = 8
"""Turns of the event loop in which a task that has been woken comes to its next call of `ctx`."""


class ResultOrder:
    """Gives the branches of a node their results in the journal's order, the first time and again.

    A result waits for the earlier ones while some branch may still ask for them. Of the node's
    own tasks nothing is known, so after `patience` seconds the results that nobody has asked for are
    passed over.
    """

    def __init__(self, recorded: Activity, patience: float) -> None:
        self._at_work = 1  # branches
        self._patience = patience
        self._has_tasks = False
        self._ended = {label_of("race", key): race.seq for key, race in recorded.races.items()}
        for label, _, mark in recorded.marks():
            self._has_tasks |= mark.aside == "task"
            if mark.ended is not None and mark.expected:
                self._ended.setdefault(label, mark.ended)
        self._absent = [(place, label) for label, place in self._ended.items()]
        heapify(self._absent)
        self._waiting: list[tuple[int, int, asyncio.Future[None]]] = []
        self._new_places = count(2**62)  # after all that are recorded
        self._is_turning = False
        self._timer: asyncio.TimerHandle | None = None

    def reserve(self, label: str) -> None:
        """Keep the place of a result that has yet to be handed to one of the node's own tasks."""
        self._has_tasks = True
        if label not in self._ended:
            self._ended[label] = next(self._new_places)
            heappush(self._absent, (self._ended[label], label))

    def cancel(self, label: str) -> None:
        """Give up a place that nobody will ask for."""
        self._ended.pop(label, None)
        self.count_branches(0)

    def turn(self, label: str, turns_to_settle: int) -> asyncio.Future[None] | None:
        """What to await, if anything, until the call `label` is next. The rest come some turns later."""
        if self._ended or self._is_turning or self._waiting:
            place = self._ended.pop(label, None) or next(self._new_places)
            turn = asyncio.get_running_loop().create_future()
            heappush(self._waiting, (place, turns_to_settle, turn))
            self.count_branches(0)
            return turn
        if turns_to_settle:
            self._turn_after(turns_to_settle)
        return None

    def count_branches(self, change: int) -> None:
        """Count branches that begin or, with a negative number, that end or pause."""
        self._at_work += change
        if self._waiting and not self._is_turning:
            self._turn_after(0)

    def stop_waiting(self) -> None:
        """Pass over the results that nobody has asked for."""
        self._absent.clear()
        if self._timer:
            self._timer.cancel()
            self._timer = None
        self.count_branches(0)

    def _turn_after(self, turns: int) -> None:
        self._is_turning = True
        loop = asyncio.get_running_loop()
        if turns:
            loop.call_soon(self._turn_after, turns - 1)
        else:
            loop.call_soon(self._let_one_through)

    def _let_one_through(self) -> None:
        self._is_turning = False
        while self._waiting and self._waiting[0][2].done():
            heappop(self._waiting)
        while self._absent and self._absent[0][1] not in self._ended:
            heappop(self._absent)
        if not self._waiting:
            return
        is_early = bool(self._absent) and self._absent[0][0] < self._waiting[0][0]
        if is_early and (self._has_tasks or len(self._waiting) < self._at_work):
            loop = asyncio.get_running_loop()
            self._timer = self._timer or loop.call_later(self._patience, self.stop_waiting)
            return
        if self._timer:
            self._timer.cancel()
            self._timer = None
        *_, turns, turn = heappop(self._waiting)
        turn.set_result(None)
        self._turn_after(turns)


@dataclass(eq=False)
class Contender:
    """One branch of a `ctx.race` in `attempt`, within the contender `outer` of another race, if any.

    `calls` has the label of each call that it has begun, and whether it got the result. Having
    lost, it gets only the results in `may_use`. `changed` is set whenever the race should look again.
    """

    session: object
    attempt: object
    branch: RaceBranch
    outer: Contender | None
    changed: asyncio.Event
    has_looked: asyncio.Event  # set once its race has found no wait to be due at its start
    is_open: bool  # whether its race has yet to be decided
    has_lost: bool = False
    may_begin: bool = False  # effects, though a test has said that it loses
    has_ended: bool = False
    is_cancelled: bool = False  # by its race, which is over
    may_use: set[str] = field(default_factory=set)
    calls: dict[str, bool] = field(default_factory=dict)
    waits: dict[Question, asyncio.Future[float]] = field(default_factory=dict)
    races: list[list[Contender]] = field(default_factory=list)
    writes: set[object] = field(default_factory=set)  # the irreversible effects under way
    moving: int = 0  # its calls that are about to end or come to a wait

    def every_wait(self) -> Iterator[tuple[Question, asyncio.Future[float]]]:
        """What it waits for, in races of its own too."""
        if not self.has_lost:
            yield from (
                (question, turn) for question, turn in self.waits.items() if not turn.done()
            )
            yield from (w for race in self.races for inner in race for w in inner.every_wait())

    @property
    def is_stuck(self) -> bool:
        """Whether it cannot finish before something comes from outside."""
        return (
            self.has_ended
            or bool(self.waits)
            or any(all(c.is_stuck and c.is_open for c in race) for race in self.races)
        )


current_contender: ContextVar[Contender | None] = ContextVar("contender", default=None)


def contenders(session: object) -> list[Contender]:
    """The branches of races that the present code is in, the innermost first."""
    found, contender = [], current_contender.get()
    while contender and contender.session is session:
        found.append(contender)
        contender = contender.outer
    return found


@contextmanager
def moving(racing: list[Contender]) -> Iterator[None]:
    """Keep these races from settling a wait, since the present code may be about to win them."""
    for contender in racing:
        contender.moving += 1
    try:
        yield
    finally:
        for contender in racing:
            contender.moving -= 1
            contender.changed.set()
