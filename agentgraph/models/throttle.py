"""Keeping one model's requests within its `concurrency`, and holding them back after a 429."""

import asyncio
import os
import threading
import time
from collections.abc import AsyncGenerator, Callable
from contextlib import aclosing, nullcontext, suppress

from agentgraph.models.errors import RequestError
from agentgraph.support import greenlets

Pieces = AsyncGenerator[bytes, None]
_SHORTEST_HOLD = 0.5


class Throttle:
    """Decides when a model's requests may start, from whichever thread or event loop they come.

    With a `concurrency`, they are sent from one loop that always runs. A caller's own loop may
    stand still, as between two events of a sync stream, and would keep its slot meanwhile.
    """

    def __init__(self, concurrency: int | None) -> None:
        self._concurrency = concurrency
        self._slots: dict[int, asyncio.Semaphore] = {}  # by process
        self._held_until = 0.0

    def hold(self, seconds: float) -> None:
        """Start no request for that long."""
        self._held_until = max(self._held_until, time.monotonic() + seconds)

    async def admit(self, pieces: Pieces, has_waited: bool) -> Pieces:
        """The `pieces` of a request that is not yet sent, to be read in its turn.

        One that `has_waited` out its own 429 keeps its own time, so that retries stay spread out.
        """
        if self._concurrency:
            return self._in_turn(pieces, self._concurrency)
        if not has_waited:
            await self._wait()
        return pieces

    async def _wait(self) -> None:
        while (left := self._held_until - time.monotonic()) > 0:
            await asyncio.sleep(left)

    async def _in_turn(self, pieces: Pieces, slots: int) -> Pieces:
        loop, arrived = asyncio.get_running_loop(), asyncio.Queue[bytes | None]()

        def give(piece: bytes | None) -> None:
            with suppress(RuntimeError):  # the caller's loop has closed
                loop.call_soon_threadsafe(arrived.put_nowait, piece)

        sending = asyncio.run_coroutine_threadsafe(self._send(pieces, slots, give), _shared_loop())
        sending.add_done_callback(lambda _: give(None))
        try:
            while (piece := await arrived.get()) is not None:
                yield piece
            sending.result()
        finally:
            sending.cancel()

    async def _send(self, pieces: Pieces, slots: int, give: Callable[[bytes], None]) -> None:
        async with self._slots.setdefault(os.getpid(), asyncio.Semaphore(slots)), aclosing(pieces):
            await self._wait()
            try:
                async for piece in pieces:
                    give(piece)
            except RequestError as failure:
                # The next in line would start before this one's retry policy has chosen a wait.
                if failure.status == 429 and failure.retryable:
                    self.hold(_SHORTEST_HOLD)
                raise


_loops: dict[int, asyncio.AbstractEventLoop] = {}  # by process, since a fork has no threads


def _shared_loop() -> asyncio.AbstractEventLoop:
    if (loop := _loops.get(os.getpid())) is None:
        loop = _loops.setdefault(os.getpid(), new := asyncio.new_event_loop())
        if loop is new:
            threading.Thread(target=_run, args=[new], name="agentgraph models", daemon=True).start()
        else:
            new.close()
    return loop


def _run(loop: asyncio.AbstractEventLoop) -> None:
    with greenlets.apart() if greenlets.is_patched() else nullcontext():
        loop.run_forever()
