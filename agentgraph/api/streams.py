"""A run's events as they happen."""

from __future__ import annotations

import asyncio
from collections.abc import AsyncGenerator, Callable, Generator
from copy import copy
from typing import Any, Generic, Self, TypeVar
from weakref import ref

from agentgraph.api.job import Job
from agentgraph.api.run import Run
from agentgraph.engine.executors import DrivenExecutor, Executor
from agentgraph.errors import ConflictError
from agentgraph.journal.events import Event, Listener

R_co = TypeVar("R_co", covariant=True)


class _HasRun(Generic[R_co]):
    _get_run: Callable[[], R_co | None]
    _reader: ref[Self] | None = None
    _source: Self | None = None
    _is_entered = False

    @property
    def is_left(self) -> bool:
        """Whether a loop over it has ended, and neither a later read nor a `with` block keeps it."""
        return not self._is_entered and self._reader is not None and self._reader() is None

    def _for_a_loop(self) -> Self:
        """A twin that only the loop holds, and so is gone after a `break`."""
        if self._source is not None:
            return self
        if (twin := self._reader() if self._reader else None) is None:
            twin = copy(self)
            twin._source, twin._reader, self._reader = self, None, ref(twin)
        return twin

    @property
    def run(self) -> R_co:
        """The run so far, from the first event on."""
        if (run := self._get_run()) is None:
            raise ConflictError("The run has not begun. Read an event from the stream first.")
        return run


class Stream(_HasRun[R_co]):
    """An iterator of events. The run keeps in step with it, and leaving early cancels the run."""

    def __init__(
        self, events: Generator[Event, None, None], get_run: Callable[[], R_co | None]
    ) -> None:
        self._events = events
        self._get_run = get_run

    def __iter__(self) -> Self:
        return self._for_a_loop()

    def __next__(self) -> Event:
        self._reader = None
        return next(self._events)

    def close(self) -> None:
        """Cancel the run, unless it has stopped."""
        self._events.close()

    def __enter__(self) -> Self:
        self._is_entered = True
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


class AsyncStream(_HasRun[R_co]):
    """The async twin of `Stream`."""

    def __init__(
        self, events: AsyncGenerator[Event, None], get_run: Callable[[], R_co | None]
    ) -> None:
        self._events = events
        self._get_run = get_run

    def __aiter__(self) -> Self:
        return self._for_a_loop()

    async def __anext__(self) -> Event:
        self._reader = None
        return await anext(self._events)

    async def aclose(self) -> None:
        """Cancel the run, unless it has stopped."""
        self._reader = None
        await self._events.aclose()

    async def __aenter__(self) -> Self:
        self._is_entered = True
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.aclose()


def stream_of(job: Job, listener: Listener | None) -> Stream[Run[Any]]:
    """`job` as a stream."""
    return Stream(_events_of(job, listener), lambda: job.run)


def async_stream_of(job: Job, listener: Listener | None) -> AsyncStream[Run[Any]]:
    """`job` as an async stream."""
    return AsyncStream(_async_events_of(job, listener), lambda: job.run)


def _events_of(job: Job, listener: Listener | None) -> Generator[Event, None, None]:
    """Do `job` for a sync reader."""
    executor = DrivenExecutor(listener, streaming=True)
    try:
        yield from executor.drive(job.on(executor))
    except BaseException as error:
        job.mark(error)
        raise


class _QueueExecutor(Executor):
    steps_per_turn = 1

    def __init__(self, listener: Listener | None) -> None:
        super().__init__(listener, self._put)
        self.queue: asyncio.Queue[Event | None] = asyncio.Queue()
        self._loop = asyncio.get_running_loop()

    def _put(self, event: Event | None) -> None:
        self._loop.call_soon_threadsafe(self.queue.put_nowait, event)

    def end(self, _: object) -> None:
        self._put(None)

    async def between_steps(self) -> None:
        await super().between_steps()
        await self.queue.join()


async def _async_events_of(job: Job, listener: Listener | None) -> AsyncGenerator[Event, None]:
    """Do `job` for an async reader."""
    executor = _QueueExecutor(listener)
    task: asyncio.Task[Any] = asyncio.create_task(job.on(executor))
    task.add_done_callback(executor.end)
    try:
        while event := await executor.queue.get():
            yield event
            executor.queue.task_done()
    except BaseException as error:
        task.cancel()
        await asyncio.gather(task, return_exceptions=True)
        job.mark(error)
        raise
    await task
