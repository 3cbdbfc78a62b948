"""Letting concurrent effects of a replay end in the order in which they were recorded."""

import asyncio
from heapq import heappop, heappush
from itertools import count
from math import inf

from agentgraph.journal.events import EffectFailed, EffectFinished
from agentgraph.journal.fold import Record
from agentgraph.journal.steps import Effect, Scope

# Turns of the event loop for a branch that was let through to reach its next effect.
_TURNS_TO_SETTLE = 8


class Turnstile:
    """Of the effects that wait, the one that ended first in `record` goes first."""

    def __init__(self, record: Record) -> None:
        self._waiting: list[tuple[float, int, asyncio.Future[None]]] = []
        self._arrivals = count()
        self._endings: dict[tuple[int, str, str], list[int]] = {}
        if any(getattr(event, "aside", None) for event in record.events):
            for e in record.events:
                if isinstance(e, EffectFinished | EffectFailed):
                    self._endings.setdefault((e.scope, e.key, e.digest), []).append(e.seq)

    async def wait(self, scope: Scope, effect: Effect, call: int) -> None:
        """Return when it is the turn of this call of a recorded effect."""
        if not self._endings:  # nothing ran side by side
            return
        if effect.status == "started" and call >= len(effect.errors):
            place = inf  # it was cut off
        else:
            endings = self._endings[scope.number, effect.key, effect.digest]
            place = endings[min(call, len(endings) - 1)]
        loop = asyncio.get_running_loop()
        if not self._waiting:
            loop.call_soon(self._turn, _TURNS_TO_SETTLE)
        turn = loop.create_future()
        heappush(self._waiting, (place, next(self._arrivals), turn))
        await turn

    def _turn(self, turns_left: int) -> None:
        if not turns_left and not (turn := heappop(self._waiting)[2]).done():
            turn.set_result(None)
        if self._waiting:
            again = turns_left - 1 if turns_left else _TURNS_TO_SETTLE
            asyncio.get_running_loop().call_soon(self._turn, again)
