"""Handing runs to workers, and following them. Each change goes to the journal first."""

from __future__ import annotations

import asyncio
from collections.abc import AsyncIterator, Callable, Iterator, Mapping
from typing import TYPE_CHECKING, Any

from agentgraph.api import verbs
from agentgraph.api.forms import as_job, awaitable, blocking
from agentgraph.api.job import open_only
from agentgraph.api.run import Run
from agentgraph.api.store import Store
from agentgraph.distributed.subjects import Subject, log, name_of, submit
from agentgraph.engine.answers import refuse_if_beaten
from agentgraph.engine.session import Session
from agentgraph.errors import SchedulerError, StoreError
from agentgraph.journal.events import RunResumed, Stored
from agentgraph.stores.live_status import Polling
from agentgraph.support.threads import in_thread

if TYPE_CHECKING:
    from agentgraph.distributed.temporal.scheduler import Scheduler


class Client:
    """Hands runs to the workers of a store. `temporal` is HOST:PORT, for workers that use Temporal.

    Only `submit` needs a run's code. Every verb has an async twin, and takes a key for an id.
    """

    def __init__(self, store: Store, temporal: str | None = None) -> None:
        self.temporal = temporal
        self._store = store
        self._scheduler: Scheduler | None = None
        if temporal is not None:
            from agentgraph.distributed.temporal.scheduler import Scheduler as Temporal

            self._scheduler = Temporal(store, temporal)
        elif not isinstance(store, Store):
            raise StoreError("store= takes a Store. Pass open_store(path).")

    @as_job
    async def _submit(self, subject: Subject, given: Any, **options: Any) -> str:
        """Start a run on a graph's state or an agent's query, and give its id at once.

        With a `key` that was used before it starts nothing, as for `graph.run`. The other options
        are `tags`, `after` and `pause_before`; for a graph `max_steps`; and for an agent
        `thread`, `if_busy`, `replace`, `images`, `documents`, `max_iterations` and `tool_choice`.
        """
        name_of(subject)  # raises if no worker could find it
        return await self._hand_over(lambda: submit(subject, given, self._store, options))

    submit, asubmit = blocking(_submit), awaitable(_submit)

    @as_job
    async def _send(
        self, id: str, name: str, value: Any, *, idempotency_key: str | None = None
    ) -> None:
        """Store an event for a run. If the run waits for it, a worker goes on."""

        def post() -> str:
            self._store.send(run_id := self._id(id), name, value, idempotency_key=idempotency_key)
            return run_id

        await self._hand_over(post)

    send, asend = blocking(_send), awaitable(_send)

    @as_job
    async def _answer(self, id: str, answers: Mapping[str, Any], *, by: str | None = None) -> None:
        """Answer a paused run's questions, by their ids, and have a worker go on with it."""

        async def opening(session: Session) -> None:
            events, late = await verbs.claim_to_answer(session, answers, by)
            if late:
                raise late
            record = session.record
            if racing := [q for event in events if (q := record.questions[event.id]).races]:
                await session.collect_mail()
            for question in racing:  # a worker could not tell the caller that it had lost
                refuse_if_beaten(record, question, session.hooks.now())
            for event in events:
                session.add(event)
            session.add(RunResumed(max_steps=session.record.max_steps))

        await self._hand_over(lambda: open_only(self._store, self._id(id), opening))

    answer, aanswer = blocking(_answer), awaitable(_answer)

    @as_job
    async def _recover(self, id: str, *, max_steps: int | None = None) -> None:
        """Have a worker go on with a run that failed, was cancelled, or crashed outside a worker."""

        async def opening(session: Session) -> None:
            await verbs.claim_to_recover(session, max_steps)
            session.add(RunResumed(max_steps=max_steps or session.record.max_steps))

        await self._hand_over(lambda: open_only(self._store, self._id(id), opening))

    recover, arecover = blocking(_recover), awaitable(_recover)

    def _id(self, id: str) -> str:
        return self._store.info(id).id

    async def _hand_over(self, commit: Callable[[], str]) -> str:
        """Change the journal, then tell Temporal if it is in use. Gives the run's id."""
        if self._scheduler:
            await self._scheduler.connect()  # first, so that a wrong address changes nothing
        run_id = await in_thread(commit)
        await self._tell_temporal(run_id)
        return run_id

    async def _tell_temporal(self, run_id: str) -> None:
        """Tell Temporal of a stored request. A failure is only logged, since workers find it anyway."""
        if self._scheduler:
            try:
                await self._scheduler.tell(run_id)
            except (SchedulerError, StoreError) as error:
                log.warning("%s", error)

    @as_job
    async def _cancel(self, id: str) -> Run[dict[str, Any]]:
        """Cancel a run. One that a worker has stops before its next effect or step."""
        run = await in_thread(self._store.cancel, id)
        await self._tell_temporal(run.id)
        return run

    cancel, acancel = blocking(_cancel), awaitable(_cancel)

    def stream(self, id: str, *, start: int = 0) -> Iterator[Stored]:
        """The journal from event `start` on, until the run stops. Leaving early changes nothing."""
        return self._store.follow(id, _before(start), workers=True)

    def astream(self, id: str, *, start: int = 0) -> AsyncIterator[Stored]:
        """The async twin of `stream`."""
        return self._store.afollow(id, _before(start), workers=True)

    @as_job
    async def _wait(self, id: str, *, timeout: float | None = None) -> Run[dict[str, Any]]:
        """The run once it is done, paused, failed or cancelled. `graph.load` gives it its types.

        After `timeout` seconds this raises `TimeoutError`, and the run goes on.
        """
        run_id, polling = await in_thread(self._id, id), Polling(timeout)
        while True:
            info = await in_thread(self._store.info, run_id)
            if not (info.is_due or info.status == "waiting"):
                run = await in_thread(self._store.load, run_id)
                if run.status == info.status:  # unless someone has answered it meanwhile
                    return run
            if polling.has_timed_out:
                is_queued = info.standing == "queued"
                advice = f"See that a worker serves {info.graph}" if is_queued else "Wait again"
                raise TimeoutError(
                    f"Run {id} is still {info.standing} after {timeout} s. {advice}."
                )
            await asyncio.sleep(polling.pause())

    wait, await_run = blocking(_wait), awaitable(_wait, "await_run")

    def load(self, id: str) -> Run[dict[str, Any]]:
        """The run as it stands."""
        return self._store.load(id)

    @as_job
    async def _obstacle(self, id: str) -> str | None:
        """Why a run that waits for a worker gets none, if Temporal knows of a reason."""
        info = await in_thread(self._store.info, id)
        if info.status != "running" or info.owned or not self._scheduler:
            return None
        return await self._scheduler.obstacle(info.id, info.graph)

    obstacle, aobstacle = blocking(_obstacle), awaitable(_obstacle)


def _before(start: int) -> int:
    if type(start) is not int or start < 0:
        raise ValueError(f"start is the number of an event, counted from 0, not {start!r}.")
    return start - 1
