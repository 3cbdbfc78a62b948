"""A run's events as they happen."""

from __future__ import annotations

import asyncio
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Generator, Iterator
from typing import Any, Generic, Self, TypeVar
from weakref import ref

from agentgraph.engine.executors import Executor
from agentgraph.errors import ConflictError
from agentgraph.journal.events import Event, Listener

R_co = TypeVar("R_co", covariant=True)


class BaseStream(Generic[R_co]):
    """What `Stream` and `AsyncStream` share."""

    def __init__(self, events: Any, get_run: Callable[[], R_co | None]) -> None:
        self._events = events
        self._get_run = get_run
        self._loop: ref[_Loop] | None = None
        self._is_entered = False

    @property
    def run(self) -> R_co:
        """The run so far, from the first event on."""
        if (run := self._get_run()) is None:
            raise ConflictError("The run has not begun. Read an event from the stream first.")
        return run

    @property
    def is_left(self) -> bool:
        """Whether a loop over it was left, and neither a later read nor a `with` block keeps it."""
        return not self._is_entered and self._loop is not None and self._loop() is None

    def _iterator(self) -> _Loop:
        if (loop := self._loop() if self._loop else None) is None:
            self._loop = ref(loop := _Loop(self))
        return loop


class _Loop:
    """The iterator that a `for` loop gets. Python shows a `break` only by dropping it."""

    def __init__(self, stream: BaseStream[Any]) -> None:
        self._stream = stream

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Event:
        return next(self._stream._events)  # type: ignore[no-any-return]

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Event:
        return await anext(self._stream._events)  # type: ignore[no-any-return]


class Stream(BaseStream[R_co]):
    """An iterator of events. The run keeps in step with it, and leaving early cancels the run."""

    _events: Generator[Event, None, None]

    def __iter__(self) -> Iterator[Event]:
        return self._iterator()

    def __next__(self) -> Event:
        self._loop = None
        return next(self._events)

    def close(self) -> None:
        """Cancel the run, unless it has stopped."""
        self._events.close()

    def __enter__(self) -> Self:
        self._is_entered = True
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


class AsyncStream(BaseStream[R_co]):
    """The async twin of `Stream`."""

    _events: AsyncGenerator[Event, None]

    def __aiter__(self) -> AsyncIterator[Event]:
        return self._iterator()

    async def __anext__(self) -> Event:
        self._loop = None
        return await anext(self._events)

    async def aclose(self) -> None:
        """Cancel the run, unless it has stopped."""
        self._loop = None
        await self._events.aclose()

    async def __aenter__(self) -> Self:
        self._is_entered = True
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.aclose()


class QueueExecutor(Executor):
    """Puts a run's events in a queue, and takes no step until its reader has had them all."""

    steps_per_turn = 1

    def __init__(self, *listeners: Listener | None) -> None:
        super().__init__(*listeners, self._put)
        self.queue: asyncio.Queue[Event | None] = asyncio.Queue()
        self._loop = asyncio.get_running_loop()

    def _put(self, event: Event | None) -> None:
        self._loop.call_soon_threadsafe(self.queue.put_nowait, event)

    def end(self, _: object) -> None:
        """Tell the reader that no more will come."""
        self._put(None)

    async def between_steps(self) -> None:
        await super().between_steps()
        await self.queue.join()
