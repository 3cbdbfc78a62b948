"""Which calls are at work on each conversation in this process.

The runs of an agent's own conversation wait for each other here. A thread's turns wait in their
store. For both, a call that could only wait for ever is refused, and a stream that its reader has
broken out of is cancelled.
"""

import asyncio
import threading
from collections.abc import Hashable
from concurrent.futures import Future
from contextvars import ContextVar
from typing import Any
from weakref import ref

from agentgraph.api.streams import AsyncStream, Stream
from agentgraph.errors import ConflictError

_lock = threading.RLock()
_places: dict[Hashable, list["Place"]] = {}
# The ends of the calls that the present code is inside of, such as the run that calls a tool.
_enclosing: ContextVar[tuple[Future[None], ...]] = ContextVar("enclosing", default=())


class Place:
    """One call's place among those on a `conversation`. It is made in the caller's thread or task.

    A sync caller `blocks` its thread. The call goes on once this is `reached`, and must `leave` it.
    """

    def __init__(
        self, conversation: Hashable, stream: ref[Any] | None, *, blocks: bool, is_own: bool
    ) -> None:
        self._conversation = conversation
        self._stream = stream
        self._thread = threading.get_ident()
        self._task = None if blocks else asyncio.current_task()
        self._end: Future[None] = Future()
        self._end.set_running_or_notify_cancel()  # so that a waiter's cancellation does not reach it
        for other in self._left_streams():
            if isinstance(left := other._stream and other._stream(), Stream):
                left.close()
        with _lock:
            others = list(_places.get(conversation, ()))
            self._to_close = [] if blocks else self._left_streams()
            self._refuse_deadlock([o for o in others if o not in self._to_close], blocks, is_own)
            self._earlier = [other._end for other in (others if is_own else self._to_close)]
            _places.setdefault(conversation, []).append(self)
        if is_own:
            _enclosing.set((*(end for end in _enclosing.get() if not end.done()), self._end))

    def _left_streams(self) -> list["Place"]:
        """The places of the streams that this thread has broken out of, or dropped."""
        others = list(_places.get(self._conversation, ()))
        return [other for other in others if other._thread == self._thread and other._is_left]

    @property
    def _is_left(self) -> bool:
        if self._stream is None:
            return False
        stream = self._stream()
        return stream.is_left if isinstance(stream, Stream | AsyncStream) else True

    def _refuse_deadlock(self, others: list["Place"], blocks: bool, is_own: bool) -> None:
        """Raise if one of `others` can go on only once this call has returned."""
        for other in others:
            holds_its_thread = blocks and other._thread == self._thread
            if is_own and (holds_its_thread or other._end in _enclosing.get()):
                raise ConflictError(
                    "This agent is in a run that cannot end while this call waits for it. "
                    "Finish or close that run first, or use a second agent."
                )
            if not is_own and (holds_its_thread or (self._task and other._task is self._task)):
                raise ConflictError(
                    "This thread is in a turn that cannot end while this call waits for it. "
                    "Finish or close that run first, or send the message from another task or thread."
                )

    async def reached(self) -> None:
        """Return once the calls that this one must wait for have ended."""
        while self._to_close:
            other = self._to_close.pop()
            # One that was dropped is closed by the event loop, when that next turns.
            if isinstance(left := other._stream and other._stream(), AsyncStream) and left.is_left:
                await left.aclose()
        for end in reversed(self._earlier):
            if not end.done():
                await asyncio.wrap_future(end)

    def leave(self) -> None:
        """Let the next call go on."""
        with _lock:
            (places := _places[self._conversation]).remove(self)
            if not places:
                del _places[self._conversation]
        self._end.set_result(None)
