"""One run at a time on one conversation, across threads and event loops."""

import asyncio
import threading
from collections.abc import AsyncIterator, Callable, Iterator
from concurrent.futures import Future
from contextlib import asynccontextmanager, contextmanager
from contextvars import ContextVar

from agentgraph.api.streams import AsyncStream, Stream
from agentgraph.errors import ConflictError

_held: ContextVar[tuple[Future[None], ...]] = ContextVar("turns", default=())


class RunQueue:
    """A queue in which each run waits for the one before it."""

    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._threads: dict[Future[None], int] = {}

    @contextmanager
    def take(self) -> Iterator[None]:
        """Block until it is the caller's turn."""
        with self._queue(blocks_thread=True) as earlier:
            for turn in earlier:
                turn.result()
            yield

    @asynccontextmanager
    async def atake(self) -> AsyncIterator[None]:
        """Wait until it is the caller's turn."""
        with self._queue(blocks_thread=False) as earlier:
            for turn in earlier:
                if not turn.done():
                    await asyncio.wrap_future(turn)
            yield

    @contextmanager
    def _queue(self, blocks_thread: bool) -> Iterator[list[Future[None]]]:
        mine: Future[None] = Future()
        mine.set_running_or_notify_cancel()  # so that a waiter's cancellation does not reach it
        thread = threading.get_ident()
        held = [turn for turn in _held.get() if not turn.done()]
        with self._lock:
            if any(turn in self._threads for turn in held) or (
                blocks_thread and thread in self._threads.values()
            ):
                raise ConflictError(
                    "This agent is in a run that cannot end while this call waits for it. "
                    "Finish or close that run first, or use a second agent."
                )
            earlier = list(reversed(self._threads))
            self._threads[mine] = thread
        try:
            _held.set((*held, mine))
            yield earlier
        finally:
            with self._lock:
                del self._threads[mine]
            mine.set_result(None)


# By the conversation and the caller's thread: the task of each turn, or a mark for one that blocks.
_in_turns: dict[tuple[object, int], set[object]] = {}


@contextmanager
def unless_stuck(thread: object, blocks: bool) -> Iterator[None]:
    """Refuse a turn of `thread` that would wait for one which only its own caller can advance."""
    key, mine = (thread, threading.get_ident()), object() if blocks else asyncio.current_task()
    others = _in_turns.setdefault(key, set())
    if mine in others or (blocks and others):
        raise ConflictError(
            "This thread is in a turn that cannot end while this call waits for it. "
            "Finish or close that run first, or send the message from another task or thread."
        )
    others.add(mine)
    try:
        yield
    finally:
        others.remove(mine)
        if not others:
            del _in_turns[key]


Opened = Callable[[], object]
"""A weak reference to a stream."""
# By the conversation and the reader's thread, each with a future for its end.
_open: dict[tuple[object, int], dict[Future[None], Opened]] = {}


@contextmanager
def under_way(conversation: object, stream: Opened) -> Iterator[None]:
    """Note that `stream` has a turn in `conversation`, or waits for one."""
    key, end = (conversation, threading.get_ident()), Future[None]()
    end.set_running_or_notify_cancel()  # so that a waiter's cancellation does not reach it
    (streams := _open.setdefault(key, {}))[end] = stream
    try:
        yield
    finally:
        del streams[end]
        if not streams:
            del _open[key]
        end.set_result(None)


def close_left(conversation: object) -> None:
    """Cancel the runs of the sync streams that this thread has broken out of."""
    for _, stream in _streams_of(conversation):
        if isinstance(stream, Stream) and stream.is_left:
            stream.close()


async def aclose_left(conversation: object) -> None:
    """`close_left`, for async streams too."""
    close_left(conversation)
    for end, stream in _streams_of(conversation):
        if isinstance(stream, AsyncStream) and stream.is_left:
            await stream.aclose()
        elif stream is None:  # the event loop closes it, but only when it next turns
            await asyncio.wrap_future(end)


def _streams_of(conversation: object) -> list[tuple[Future[None], object]]:
    streams = _open.get((conversation, threading.get_ident()), {})
    return [(end, stream()) for end, stream in list(streams.items())]
