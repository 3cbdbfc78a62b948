"""Letting concurrent effects of a replay end in the order in which they were recorded."""

import asyncio
from heapq import heappop, heappush
from itertools import count

# Turns of the event loop for a branch that was let through to reach its next effect.
_TURNS_TO_SETTLE = 8


class Turnstile:
    """Of those who wait, the one with the lowest place goes first."""

    def __init__(self) -> None:
        self._waiting: list[tuple[int, int, asyncio.Future[None]]] = []
        self._arrivals = count()

    async def wait(self, place: int) -> None:
        """Return once no one who waits has a lower place."""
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
