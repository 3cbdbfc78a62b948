"""A run's journal as its owner sees it: the record, and the way to the store."""

from asyncio import CancelledError
from collections.abc import Callable
from contextlib import suppress
from threading import RLock
from typing import TypeVar

from agentgraph.engine.signals import Halt
from agentgraph.errors import AgentGraphError
from agentgraph.executors.base import Executor
from agentgraph.journal.events import RunStarted, RunStopped, Stored, encode
from agentgraph.journal.failure import Failure
from agentgraph.journal.fold import Inheritance, Record
from agentgraph.stores.base import Backend, Position
from agentgraph.stores.loading import load_record

T = TypeVar("T")


class Writer:
    """`add` applies an event to the record at once; `flush` stores and publishes what was added."""

    record: Record

    def __init__(self, backend: Backend, executor: Executor, run_id: str) -> None:
        self.backend = backend
        self.executor = executor
        self.run_id = run_id
        self.cancel_requested = False
        self.waited_for: list[str] = []
        self._token: int | None = None
        self._unstored: list[bytes] = []
        self._stored = self._synced = self._sync_wanted = 0
        self._published = 0
        self._let_go = False
        self._lock = RLock()

    async def create(self, start: RunStarted, inherited: Inheritance) -> None:
        """Begin a new run."""
        start.run_id = self.run_id
        line = encode(start)
        record = Record(start, inherited)
        parent = start.parent.id if start.parent and start.parent.events else None

        def create() -> None:
            self._token = self.backend.create(
                self.run_id, start.shape.name, parent, [line], position_of(record)
            )
            self.record, self._stored = record, 1

        await self._use_store(create)

    async def claim(self, token: int | None = None) -> None:
        """Take over a stored run, and only then read it. `token` is that of a claim already made."""

        def claim() -> None:
            self._token = self.backend.claim(self.run_id) if token is None else token
            self.record = load_record(self.backend, self.run_id)
            self._stored = self._published = len(self.record.events)
            self.waited_for = self.record.waiting

        await self._use_store(claim)

    async def load(self, run_id: str) -> Record:
        """Read another run from the same store."""
        return await self._use_store(lambda: load_record(self.backend, run_id))

    def add(self, event: Stored) -> None:
        """Make `event` the run's next."""
        event.run_id, event.seq = self.run_id, len(self.record.events)
        self._unstored.append(encode(event))
        self.record.apply(event)

    async def flush(self, sync: bool = False) -> None:
        """Store what was added; with `sync`, so that it survives a power cut."""
        if sync:
            self._sync_wanted = len(self.record.events)
        try:
            if self.backend.durable:
                await self.executor.wait_for_store(self._store)
            else:
                self._store()
            if self.executor.listeners:
                self._publish()
        except Exception as error:
            raise Halt(error) from None

    async def abandon(self, interruption: BaseException) -> None:
        """Leave a run that was interrupted at any line as cancelled."""

        def stop() -> None:
            self._store()
            self.record = load_record(self.backend, self.run_id)
            if self.record.status == "running":
                self.add(RunStopped(status="cancelled", error=Failure.of(interruption)))
                self.store_now()

        # If the store fails too, the run counts as crashed and the interruption is what matters.
        with suppress(AgentGraphError):
            await self._wind_up(stop, interruption)
            self._publish()

    async def release_after(self, error: BaseException | None) -> None:
        """`release`, for an owner whose turn ended with `error` or with none."""
        if self._token is not None and not self._let_go:
            await self._wind_up(self.release, error)

    async def _wind_up(self, fn: Callable[[], None], error: BaseException | None) -> None:
        if isinstance(error, Exception | CancelledError | None):
            await self._use_store(fn)
        else:  # Ctrl-C, or a coroutine that is being closed, which may not wait
            fn()

    def store_now(self) -> None:
        """Store what was added so that it survives a power cut, blocking the caller."""
        self._sync_wanted = len(self.record.events)
        self._store()

    def release(self) -> None:
        """Give up the run, however it ended."""
        if self._token is not None and not self._let_go:
            with suppress(AgentGraphError):
                self.backend.release(self.run_id, self._token)

    async def _use_store(self, fn: Callable[[], T]) -> T:
        return await self.executor.wait_for_store(fn) if self.backend.durable else fn()

    def _store(self) -> None:
        with self._lock:
            position, lines = position_of(self.record), self._unstored.copy()
            sync = self._sync_wanted > self._synced
            if not (lines or sync) or self._token is None:
                return
            seq = self._stored
            self.cancel_requested = self.backend.append(
                self.run_id, self._token, seq, lines, position, sync
            )
            # In one statement, so that Ctrl-C cannot come between the two.
            self._stored, self._unstored[: len(lines)] = seq + len(lines), ()
            self._let_go = position.status != "running"
            if sync:
                self._synced = self._stored

    def _publish(self) -> None:
        events = self.record.events
        while self._published < self._stored:
            self._published += 1
            self.executor.publish(events[self._published - 1])


def position_of(record: Record) -> Position:
    """Where the run stands."""
    top = record.top
    node = top.current.node if top.current else None
    # Made for every step, and a named tuple's own constructor is written in Python.
    return tuple.__new__(Position, (record.status, node, len(top.steps), record.usage.total_tokens))
