"""An agent's streams that are under way, so that one whose loop was left cannot block the next run."""

import asyncio
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager

from agentgraph.api.streams import AsyncStream, Stream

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
