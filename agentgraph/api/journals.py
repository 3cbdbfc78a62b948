"""All that a store does without making a `Run`: listing, following, exporting and deleting."""

from __future__ import annotations

import asyncio
import time
from collections.abc import AsyncIterator, Iterator, Mapping, Sequence
from os import PathLike
from pathlib import Path
from types import TracebackType
from typing import Any, Self

from agentgraph.api.keys import checked_tags
from agentgraph.engine.answers import event_for
from agentgraph.engine.nesting import inside
from agentgraph.errors import ConflictError, StoreError
from agentgraph.executors.threads import in_thread
from agentgraph.journal.events import Status, Stored, encode
from agentgraph.journal.fold import Record
from agentgraph.stores.base import MAX_UNREAD_BYTES, Backend, Query, RunInfo, missing
from agentgraph.stores.files import write_journal
from agentgraph.stores.following import batches
from agentgraph.stores.labels import searchable
from agentgraph.stores.loading import load_mail, load_record
from agentgraph.stores.pruning import prune, with_descendants
from agentgraph.stores.recent import keep, recall
from agentgraph.support.text import checked_name
from agentgraph.support.times import Delay, moment


class Journals:
    """The base of `Store`."""

    def __init__(self, backend: Backend) -> None:
        self.backend = backend

    @property
    def durable(self) -> bool:
        """Whether its runs outlive this process."""
        return self.backend.durable

    def runs(
        self,
        *,
        status: Status | Sequence[Status] = (),
        graph: str | None = None,
        parent: str | None = None,
        tags: Mapping[str, str] | None = None,
        thread: str | None = None,
        search: str = "",
        limit: int | None = None,
        offset: int = 0,
    ) -> list[RunInfo]:
        """The runs that match, newest first. `search` is text in a run's input, output, error or names."""
        statuses = (status,) if isinstance(status, str) else status
        return self.backend.runs(
            Query(
                statuses,
                graph,
                parent,
                "",
                limit,
                offset,
                None,
                checked_tags(tags or {}),
                thread,
                searchable(search),
            )
        )

    def __contains__(self, id: str) -> bool:
        return any(run.id == id for run in self.backend.runs(Query(prefix=id, limit=1)))

    def info(self, id: str) -> RunInfo:
        """Where a run stands, without reading its journal."""
        for info in self.backend.runs(Query(prefix=id, limit=1)):
            if info.id == id:
                return info
        raise missing(id, self.backend.name)

    def find(self, name: str) -> RunInfo:
        """The run that an id, the start of an id, a key or `last` stands for."""
        keyed = self.backend.runs(Query(key=name, limit=2))
        if len(keyed) > 1:
            raise StoreError(
                f"{name!r} is a key of both {keyed[0].graph} and {keyed[1].graph}. Give the run's id."
            )
        if keyed:
            return keyed[0]
        name = name.strip().lower()
        query = Query(limit=1) if name == "last" else Query(prefix=name, limit=2)
        found = self.backend.runs(query) if name else []
        if not found:
            raise missing(name, self.backend.name)
        if len(found) > 1:
            raise StoreError(
                f"{name!r} starts several ids, such as {found[0].id} and {found[1].id}. Type more of it."
            )
        return found[0]

    def follow(
        self, id: str, after: int | None = None, *, workers: bool = False
    ) -> Iterator[Stored]:
        """A run's events as they are stored, from the one past the `seq` in `after`, until it stops.

        Leaving early changes nothing. With `workers`, it waits for them to take up a crashed or due run.
        """
        for events, pause in self._batches(id, after, workers):
            yield from events
            time.sleep(pause)

    async def afollow(
        self, id: str, after: int | None = None, *, workers: bool = False
    ) -> AsyncIterator[Stored]:
        """The async twin of `follow`."""
        lots = self._batches(id, after, workers)
        while lot := await in_thread(lambda: next(lots, None)):
            for event in lot[0]:
                yield event
            await asyncio.sleep(lot[1])

    def _batches(
        self, id: str, after: int | None, workers: bool
    ) -> Iterator[tuple[list[Stored], float]]:
        if not (after is None or (type(after) is int and after >= -1)):
            raise ValueError(f"A cursor is the number of an event, counted from 0, not {after!r}.")
        return batches(
            self.backend, lambda: self.info(id), 0 if after is None else after + 1, workers
        )

    def send(self, id: str, name: str, value: Any, *, idempotency_key: str | None = None) -> str:
        """Keep an event for a run, and leave it to others to go on. Gives the event's key."""
        if idempotency_key is None and (place := inside.get()) and not place.is_journaled:
            place.refuse(
                "sends an event, and would again each time it runs. Send it inside a ctx.effect, "
                "or with idempotency_key=ctx.idempotency_key(name)."
            )
        record = recall(self.backend, id)
        if record.is_finished:  # then a repeat of an event that it never read is still no error
            self._add_mail(record)
        event = event_for(record, name, value, idempotency_key, time.time())
        is_awaited = any(question.event == name for question in record.waits)
        known, unread = record.mailbox.count, record.mailbox.unread_bytes
        keep(self.backend, record)
        if event:
            # So that events which nobody reads cannot keep out the one that the run waits for.
            limit = MAX_UNREAD_BYTES * (2 if is_awaited else 1)
            self.backend.post(id, encode(event), known, limit - unread)
        return event.key if event else str(idempotency_key)

    def threads(
        self, *, graph: str | None = None, limit: int | None = None, offset: int = 0
    ) -> list[RunInfo]:
        """The last turn of each thread, newest first."""
        return self.backend.runs(Query(graph=graph, limit=limit, offset=offset, is_last_turn=True))

    def delete_thread(self, thread: str) -> list[str]:
        """Delete every turn of a thread, with any forks of them, and give the ids that went."""
        turns = self.runs(thread=checked_name(thread, "A thread"))
        return self.delete(turns[-1].id, cascade=True) if turns else []

    def delete(self, id: str, *, cascade: bool = False) -> list[str]:
        """Delete a run, and give the ids that went. Runs that build on it need `cascade`.

        So do the later turns of its thread. They all go at once, or none does.
        """
        doomed = self._family(id) if cascade else [self.info(id).id]
        while True:
            try:
                self.backend.delete(*doomed)
                return doomed
            except ConflictError:
                if not cascade or (family := self._family(id)) == doomed:
                    raise
                doomed = family  # a turn or a fork came meanwhile

    def _family(self, id: str) -> list[str]:
        """The ids of a run, the later turns of its thread, and all that build on any of them."""
        runs = [info := self.info(id)]
        if info.thread is not None:
            turns = reversed(self.runs(thread=info.thread))
            runs += [turn for turn in turns if (turn.turn or 0) > (info.turn or 0)]
        return [run.id for run in with_descendants(self.backend, runs)]

    def prune(self, *, older_than: Delay) -> list[str]:
        """Delete the finished runs that last changed longer ago than this, and give their ids.

        Finished is done, or given up with `cancel`. A run stays if it has an effect in doubt, or a
        kept run builds on it. A thread goes whole or not at all.
        """
        return prune(self.backend, moment(older_than, time.time(), -1))

    def export(self, id: str, path: str | PathLike[str]) -> None:
        """Write a run to a JSON Lines file that needs nothing else."""
        write_journal(self._add_mail(load_record(self.backend, id)), Path(path))

    def _add_mail(self, record: Record) -> Record:
        for event in load_mail(self.backend, record):
            record.apply(event)
        return record

    def close(self) -> None:
        """Close the store. `Run` objects stay readable."""
        self.backend.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        trace: TracebackType | None,
    ) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<Store {self.backend.name}>"
