"""Handing runs to workers, and following them. Each change goes to the journal, then to Temporal."""

import asyncio
import hashlib
import os
import time
from collections.abc import AsyncIterator, Callable, Iterator, Mapping
from contextlib import suppress
from typing import Any

from agentgraph.api import verbs
from agentgraph.api.job import open_only
from agentgraph.api.run import Run, Store
from agentgraph.distributed.scheduler import Scheduler
from agentgraph.distributed.subjects import Subject, name_of, new_run
from agentgraph.engine.answers import answer_events
from agentgraph.engine.session import Session
from agentgraph.errors import ConflictError, SchedulerError
from agentgraph.executors.sync import DrivenExecutor
from agentgraph.executors.threads import in_thread
from agentgraph.journal.events import RunResumed, RunStopped, Stored, decode
from agentgraph.journal.reading import damage_in

_SHORTEST_PAUSE, _LONGEST_PAUSE = 0.02, 0.5


class Client:
    """Submits runs to the workers of a store at a `postgresql://` URL. `temporal` is HOST:PORT.

    Only `submit` needs a run's code. Every verb has an async twin.
    """

    def __init__(self, store: Store, temporal: str) -> None:
        self._store = store
        self._scheduler = Scheduler(store, temporal)

    def submit(
        self, subject: Subject, given: Any, *, key: str | None = None, **options: Any
    ) -> str:
        """Start a run on a graph's state or an agent's query, and give its id at once.

        A `key` of yours, such as an order number, fixes the id: submitting it again starts nothing.
        A graph takes the options `after` and `max_steps`; an agent `after`, `images`,
        `max_iterations` and `tool_choice`.
        """
        return DrivenExecutor().run(self.asubmit(subject, given, key=key, **options))

    async def asubmit(
        self, subject: Subject, given: Any, *, key: str | None = None, **options: Any
    ) -> str:
        """The async twin of `submit`."""
        name = name_of(subject)
        if key is not None and not (isinstance(key, str) and key):
            raise TypeError(f"A key is a string that is not empty, not {key!r}.")
        seed = os.urandom(16) if key is None else f"{name}\0{key}".encode(errors="surrogatepass")
        id = hashlib.sha256(seed).hexdigest()[:16]

        def create() -> None:
            job = new_run(subject, given, self._store, id, options)
            with suppress(ConflictError):  # the key was submitted before
                open_only(self._store, id, job.opening)

        await self._hand_over(id, create, graph=name)
        return id

    def answer(self, id: str, answers: Mapping[str, Any], *, by: str | None = None) -> None:
        """Answer a paused run's questions, by their ids, and have a worker go on with it."""
        DrivenExecutor().run(self.aanswer(id, answers, by=by))

    async def aanswer(self, id: str, answers: Mapping[str, Any], *, by: str | None = None) -> None:
        """The async twin of `answer`."""

        async def opening(session: Session) -> None:
            await session.claim()
            if (status := session.record.status) != "paused":
                raise ConflictError(f"Run {id} is {status}, so it takes no answer.")
            for event in answer_events(session.record, answers, by):
                session.add(event)
            session.add(RunResumed(max_steps=session.record.max_steps))

        await self._hand_over(id, lambda: open_only(self._store, id, opening))

    def recover(self, id: str, *, max_steps: int | None = None) -> None:
        """Have a worker go on with a run that failed, was cancelled, or crashed outside a worker."""
        DrivenExecutor().run(self.arecover(id, max_steps=max_steps))

    async def arecover(self, id: str, *, max_steps: int | None = None) -> None:
        """The async twin of `recover`."""

        async def opening(session: Session) -> None:
            await verbs.claim_to_recover(session, max_steps)
            session.add(RunResumed(max_steps=max_steps or session.record.max_steps))

        await self._hand_over(id, lambda: open_only(self._store, id, opening))

    async def _hand_over(self, id: str, commit: Callable[[], None], graph: str = "") -> None:
        """Change the journal, then tell Temporal. `graph` is given for a new run."""
        await self._scheduler.connect()  # first, so that a wrong address changes nothing

        def store() -> str:
            commit()
            self._scheduler.backend.set_scheduled(id)
            return graph or self._store.find(id).graph

        await self._scheduler.schedule(id, await in_thread(store), hint=not graph)

    def cancel(self, id: str) -> Run[dict[str, Any]]:
        """Cancel a run. One that a worker has stops before its next effect or step."""
        return DrivenExecutor().run(self.acancel(id))

    async def acancel(self, id: str) -> Run[dict[str, Any]]:
        """The async twin of `cancel`."""
        run = await in_thread(lambda: self._store.cancel(id))
        # The journal has it. The hint only closes a waiting workflow sooner than its timer would.
        with suppress(SchedulerError):
            await self._scheduler.schedule(id, run.record.start.shape.name, hint=True)
        return run

    def stream(self, id: str, *, start: int = 0) -> Iterator[Stored]:
        """The journal from event `start` on, until the run stops. Leaving early changes nothing."""
        tail = _Tail(self._store, id, start)
        while True:
            yield from tail.read()
            if tail.has_ended:
                return
            time.sleep(tail.pause)

    async def astream(self, id: str, *, start: int = 0) -> AsyncIterator[Stored]:
        """The async twin of `stream`."""
        tail = _Tail(self._store, id, start)
        while True:
            for event in await in_thread(tail.read):
                yield event
            if tail.has_ended:
                return
            await asyncio.sleep(tail.pause)

    def wait(self, id: str, *, timeout: float | None = None) -> Run[dict[str, Any]]:
        """The run once it is done, paused, failed or cancelled. `graph.load` gives it its types.

        After `timeout` seconds this raises `TimeoutError`, and the run goes on.
        """
        return DrivenExecutor().run(self.await_run(id, timeout=timeout))

    async def await_run(self, id: str, *, timeout: float | None = None) -> Run[dict[str, Any]]:
        """The async twin of `wait`."""
        backend, pause = self._scheduler.backend, _SHORTEST_PAUSE
        deadline = None if timeout is None else time.monotonic() + timeout
        while True:
            standing = await in_thread(lambda: backend.standing(id))
            if standing is None or standing.status != "running":
                run = await in_thread(lambda: self._store.load(id))
                if run.status != "running":  # unless someone has answered it meanwhile
                    return run
            if deadline is not None and time.monotonic() >= deadline:
                raise TimeoutError(f"Run {id} is still running after {timeout} s. Wait again.")
            await asyncio.sleep(pause := _longer(pause))

    def obstacle(self, id: str) -> str | None:
        """Why a run that waits for a worker gets none, if Temporal knows of a reason."""
        return DrivenExecutor().run(self.aobstacle(id))

    async def aobstacle(self, id: str) -> str | None:
        """The async twin of `obstacle`."""
        info = await in_thread(lambda: self._store.find(id))
        if info.status != "running" or info.owned:
            return None
        return await self._scheduler.obstacle(info.id, info.graph)


class _Tail:
    """Reads a journal as it grows."""

    def __init__(self, store: Store, id: str, start: int) -> None:
        if type(start) is not int or start < 0:
            raise ValueError(f"start is the number of an event, counted from 0, not {start!r}.")
        self.has_ended = False
        self.pause = _SHORTEST_PAUSE
        self._store = store
        self._id = id
        self._start = start
        self._next = max(start - 1, 0)  # the event before may be the one that stopped the run
        self._has_begun = False

    def read(self) -> list[Stored]:
        lines = self._store.backend.read(self._id, self._next)
        if not (
            lines or self._has_begun
        ):  # `start` is past the end, where the run may have stopped
            self._next = 0
        self._has_begun = True
        with damage_in(f"Run {self._id} in {self._store.backend.name}"):
            events = [decode(line) for line in lines]
        self._next += len(events)
        self.has_ended = bool(events) and isinstance(events[-1], RunStopped)
        self.pause = _SHORTEST_PAUSE if events else _longer(self.pause)
        return [event for event in events if event.seq >= self._start]


def _longer(pause: float) -> float:
    return min(1.5 * pause, _LONGEST_PAUSE)
