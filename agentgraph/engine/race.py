"""`ctx.race`: the first of several branches to finish wins, and the journal keeps which.

A wait in a race does not settle itself. It stands until the outermost open race gives it its turn,
so that of several that are due, the one that came first wins, whenever a worker looks.
"""

import asyncio
from collections.abc import Awaitable, Mapping
from math import inf
from typing import Any

from agentgraph.engine.attempt import Attempt
from agentgraph.engine.branches import (
    TURNS_TO_SETTLE,
    Contender,
    contenders,
    current_contender,
    moving,
)
from agentgraph.engine.signals import Lost, Pause, Signal
from agentgraph.journal.events import RaceDecided
from agentgraph.journal.steps import Question

_MAIL_SECONDS = 0.05


class Race:
    """One `ctx.race` in one attempt of its node."""

    def __init__(self, attempt: Attempt, key: str, branches: Mapping[str, Awaitable[Any]]) -> None:
        self._attempt = attempt
        self._session = session = attempt.session
        self._key = key
        self._branches = branches
        self._decided = attempt.step.activity.races.get(key) or session.hooks.decided_race(
            attempt.scope, key, list(branches)
        )
        winner = (
            self._decided.winner
            if self._decided
            else session.hooks.winner(attempt.scope, key, list(branches))
        )
        self._outer = contenders(session)
        self._changed, self._has_looked = asyncio.Event(), asyncio.Event()
        above = self._outer[0] if self._outer else None
        self._contenders = {
            name: Contender(
                session,
                attempt,
                (attempt.scope.number, key, name),
                above,
                self._changed,
                self._has_looked,
                winner is None,
            )
            for name in branches
        }
        self._all = list(self._contenders.values())
        self._may_use = set(self._decided.used if self._decided else ())
        for name, contender in self._contenders.items():
            contender.has_lost = winner not in (None, name)
            contender.may_begin = contender.has_lost and not self._decided
            contender.may_use = self._may_use
        self._ending: tuple[str, Any, BaseException | None] | None = None

    async def run(self) -> tuple[str, Any]:
        """The winner's name and value. Raises its error, or pauses if no branch can finish."""
        attempt = self._attempt
        if self._outer:
            self._outer[0].races.append(self._all)
        caller = asyncio.current_task()
        attempt.count_branches(len(self._all) - 1)
        tasks = [
            asyncio.create_task(self._run_branch(index, name, caller))
            for index, name in enumerate(self._branches)
        ]
        try:
            await self._referee()
        finally:
            for contender, task in zip(self._all, tasks, strict=True):
                contender.is_cancelled = task.cancel()
            await asyncio.gather(*tasks, return_exceptions=True)
            if self._outer:
                self._outer[0].races.remove(self._all)
        self._session.check()
        if self._ending is None:
            raise Pause([])
        name, value, error = self._ending
        if self._key not in attempt.step.activity.races and not isinstance(error, Signal):
            attempt.add(self._decision(name, failed=error is not None))
            with moving(self._outer):
                await self._session.flush()
        attempt.forget_withdrawn()
        if error:
            raise error
        return name, value

    async def _run_branch(self, index: int, name: str, caller: asyncio.Task[Any] | None) -> None:
        attempt, contender = self._attempt, self._contenders[name]
        current_contender.set(contender)
        value, error = None, None
        try:
            with attempt.in_branch(caller, index):
                value = await self._branches[name]
        except (Exception, Signal, BaseExceptionGroup) as raised:
            error = attempt.unwrapped(raised)
        finally:
            contender.has_ended = True
            is_last = all(c.has_ended for c in self._all)
            attempt.count_branches(0 if is_last else -1)
            for racing in (contender, *self._outer):
                racing.changed.set()
        if not (contender.has_lost or isinstance(error, Pause)):
            self._ending = name, value, error
            for other in self._all:
                if other is not contender:
                    # A wait in one of the node's own tasks may outlive its branch.
                    for _, turn in list(other.every_wait()):
                        turn.set_exception(Lost())
                other.is_open, other.has_lost = False, other is not contender

    def _decision(self, winner: str, failed: bool) -> RaceDecided:
        losers = (contender for name, contender in self._contenders.items() if name != winner)
        calls = {label: is_used for loser in losers for label, is_used in loser.calls.items()}
        return RaceDecided(
            key=self._key,
            winner=winner,
            failed=failed,
            used=[label for label, is_used in calls.items() if is_used],
            dropped=[label for label, is_used in calls.items() if not is_used],
        )

    def _have_ended(self) -> bool:
        """Whether each branch that could still win has finished or paused."""
        return all(contender.has_ended or contender.has_lost for contender in self._all)

    def _is_over(self) -> bool:
        return self._have_ended() and not any(
            contender.writes or (self._may_use and not contender.has_ended)
            for contender in self._all
        )

    async def _referee(self) -> None:
        """Return once the race is over. Meanwhile, give waits their turns."""
        is_outermost = not any(contender.is_open for contender in self._outer)
        if is_outermost and self._all[0].is_open:
            await self._until_quiet()
        while not self._is_over():
            self._changed.clear()
            if is_outermost and self._all[0].is_open and self._waits():
                if (seconds := await self._look()) != 0:
                    self._has_looked.set()
                    await self._session.hooks.wait_in_race(self._waits(), self._changed, seconds)
                continue
            self._has_looked.set()
            # Changed code may never come to the results that the losers had used.
            patience = self._attempt.patience() if self._may_use and self._have_ended() else None
            try:
                async with asyncio.timeout(patience):
                    await self._changed.wait()
            except TimeoutError:
                self._may_use.clear()

    async def _look(self) -> float | None:
        """Give the first wait that is due its turn. Returns the seconds until the next look."""
        await self._until_quiet()
        now = self._session.hooks.now()  # before the mail, so that nothing sent in time is missed
        if any(question.event for question in self._waits()):
            await self._session.collect_mail()
            await self._until_quiet()
        if not (waits := self._waits()):
            return 0
        first = min(waits, key=self._due_at)
        if self._due_at(first) <= now or first.answered or self._event_time(first) is not None:
            waits[first].set_result(now)
            return 0
        if not all(contender.is_stuck for contender in self._all):
            has_events = any(question.event for question in waits)
            seconds = min(self._due_at(first) - now, _MAIL_SECONDS if has_events else inf)
            return None if seconds == inf else seconds
        self._has_looked.set()
        # Each will now pause, unless a test has an answer for it or skips its timer.
        for question in sorted(waits, key=lambda q: (q.waits_for == "clock", self._due_at(q))):
            if self._ending is None and not waits[question].done():
                waits[question].set_result(now)
                await self._until_quiet()
        return 0

    def _waits(self) -> dict[Question, asyncio.Future[float]]:
        return {q: turn for c in self._all for q, turn in c.every_wait()}

    def _event_time(self, question: Question) -> float | None:
        event = self._session.record.mailbox.next_for(question)
        return event.sent_at if event else None

    def _due_at(self, question: Question) -> float:
        times = question.answered_at, self._event_time(question), question.deadline
        return next((time for time in times if time is not None), inf)

    async def _until_quiet(self) -> None:
        """Return once each branch has ended, waits, or is in a call that takes its own time."""
        turns = TURNS_TO_SETTLE
        while turns:
            turns -= 1
            await asyncio.sleep(0)
            if any(contender.moving for contender in self._all):
                self._changed.clear()
                await self._changed.wait()
                turns = TURNS_TO_SETTLE
