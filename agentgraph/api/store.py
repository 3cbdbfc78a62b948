"""A store: listing, loading, following, cancelling, exporting and deleting runs, without their code."""

from __future__ import annotations

import asyncio
import os
import re
import time
from collections.abc import AsyncIterator, Iterator, Mapping, Sequence
from contextlib import suppress
from os import PathLike
from pathlib import Path
from typing import Any, Self, get_args

from agentgraph.api.run import Run
from agentgraph.engine.answers import event_for
from agentgraph.engine.executors import InlineExecutor
from agentgraph.engine.hooks import confinement
from agentgraph.engine.nesting import inside
from agentgraph.engine.session import Session
from agentgraph.errors import ConflictError, GraphError, StoreError
from agentgraph.journal.events import (
    EventReceived,
    RunStopped,
    Status,
    Stored,
    encode,
)
from agentgraph.journal.fold import Inheritance, Record
from agentgraph.journal.storage import Encoder, decode_lines, fold, standalone_lines
from agentgraph.stores import deleting
from agentgraph.stores.base import (
    MAX_UNREAD_BYTES,
    Backend,
    MissingRunError,
    Query,
    RunInfo,
    missing,
)
from agentgraph.stores.last_turns import forget_turns
from agentgraph.stores.live_status import follow_events
from agentgraph.stores.loading import (
    load_mail,
    load_recent,
    load_record,
    load_skipped,
    look_up_keys,
)
from agentgraph.stores.memory import MemoryBackend
from agentgraph.stores.rows import labels_of, position_of
from agentgraph.stores.search import search_words
from agentgraph.stores.writing import Writer
from agentgraph.support.extras import how_to_install
from agentgraph.support.text import checked_name
from agentgraph.support.threads import in_thread
from agentgraph.support.times import Delay, moment

_MOST_TAGS = 32
_STATUSES = get_args(Status)
WITHDRAWN = "withdrawn"
"""The name of the event which tells that a turn was cancelled before it began."""


class Store:
    """A place for runs. Get one from `open_store`. A run's key stands for its id in any method."""

    def __init__(self, backend: Backend, location: str | None = None) -> None:
        self._backend = backend
        self._location = location  # of a durable one
        self._is_closed = False

    @property
    def backend(self) -> Backend:
        """What keeps its runs. Code under a backtest cannot write through it."""
        hooks = confinement()
        return hooks.backend_for(self._backend) if hooks else self._backend

    @property
    def durable(self) -> bool:
        """Whether its runs outlive this process."""
        return self.backend.durable

    def load(self, id: str) -> Run[dict[str, Any]]:
        """A run, with its state as JSON. `graph.load` gives the typed state."""
        with suppress(MissingRunError):
            return Run(load_recent(self.backend, id), self)
        return Run(load_recent(self.backend, self.info(id).id), self)

    def _load_skipped(self, recent: Record) -> Record:
        """What a `Run` loads on demand. A store that is closed is opened again just for that."""
        if not (self._is_closed and self._location):
            return load_skipped(self.backend, recent)
        if "://" not in self._location and not Path(self._location).exists():
            raise missing(recent.id, self.backend.name)
        with open_store(self._location) as store:
            return load_skipped(store.backend, recent)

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
        """The runs that match, newest first. `search` has words of a run's input, output, error or names."""
        statuses = (status,) if isinstance(status, str) else tuple(status)
        if unknown := [one for one in statuses if one not in _STATUSES]:
            raise GraphError(f"A status is one of {', '.join(_STATUSES)}, not {unknown[0]!r}.")
        _check_page(limit, offset)
        if parent is not None and parent in self:
            parent = self.info(parent).id
        return self.backend.runs(
            Query(
                statuses=statuses,
                graph=graph,
                parent=parent,
                limit=limit,
                offset=offset,
                tags=checked_tags(tags or {}),
                thread=thread,
                search=search_words(search),
            )
        )

    def __contains__(self, id: str) -> bool:
        return bool(self._named(id))

    def _named(self, name: str) -> list[RunInfo]:
        """The run with this id, or else up to two with this key. No key can hide another run."""
        return self.backend.runs(Query(id=name)) or self.backend.runs(Query(key=name, limit=2))

    def info(self, id: str) -> RunInfo:
        """Where a run stands, without reading its journal."""
        if not (found := self._named(id)):
            raise missing(id, self.backend.name)
        if found[1:]:
            runs = " and ".join(f"run {info.id} of {info.graph}" for info in found)
            raise StoreError(f"{id!r} is the key of both {runs}. Give the run's id.")
        return found[0]

    def find(self, name: str) -> RunInfo:
        """The run that an id, the start of an id, a key or `last` stands for."""
        with suppress(MissingRunError):
            return self.info(name)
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
        batches = self._batches(id, after, workers)
        while batch := await in_thread(lambda: next(batches, None)):
            events, pause = batch
            for event in events:
                yield event
            await asyncio.sleep(pause)

    def _batches(
        self, id: str, after: int | None, workers: bool
    ) -> Iterator[tuple[list[Stored], float]]:
        if not (after is None or (type(after) is int and after >= -1)):
            raise ValueError(f"A cursor is the number of an event, counted from 0, not {after!r}.")
        id = self.info(id).id
        yield from follow_events(
            self.backend, lambda: self.info(id), 0 if after is None else after + 1, workers
        )

    def send(self, id: str, name: str, value: Any, *, idempotency_key: str | None = None) -> str:
        """Store an event for a run without advancing the run, and give the event's key."""
        if idempotency_key is None and (place := inside.get()) and not place.is_journaled:
            place.refuse(
                "sends an event, and would again each time it runs. Send it inside a ctx.effect, "
                "or with idempotency_key=ctx.idempotency_key(name)."
            )
        record = self.load(id).recent
        if record.is_finished:  # then a repeat of an event that it never read is still no error
            self._add_mail(record)
        event = self._event_for(record, name, value, idempotency_key)
        is_awaited = any(question.event == name for question in record.waits)
        known, unread = record.mailbox.count, record.mailbox.unread_bytes
        if event:
            # So that events which nobody reads cannot keep out the one that the run waits for.
            limit = MAX_UNREAD_BYTES * (2 if is_awaited else 1)
            self.backend.post(record.id, encode(event), known, limit - unread)
            Writer.requests += 1
        return event.key if event else str(idempotency_key)

    def _event_for(
        self, record: Record, name: str, value: Any, key: str | None
    ) -> EventReceived | None:
        """Check an event and make it, or give None for a repeat, however old its first copy is."""
        if isinstance(name, str) and isinstance(key, str):
            look_up_keys(self.backend, record, [(name, key)])
        return event_for(record, name, value, key, time.time())

    def cancel(
        self, id: str, *, for_good: bool = False, at_rest: bool = False, keep_input: bool = False
    ) -> Run[dict[str, Any]]:
        """Cancel a run. One that is being advanced stops before its next effect or step.

        With `for_good`, one that has no owner can never be recovered. If it failed, it stays failed.
        With `at_rest`, one that is being advanced is left alone, and that is a `ConflictError`.
        A turn that has not begun takes its input out of its thread, unless you `keep_input`.
        """
        id = (info := self.info(id)).id
        is_stoppable = info.status not in ("done", "cancelled") and not (at_rest and info.owned)
        if info.thread is not None and is_stoppable and not keep_input:
            self._withdraw(info)
        session = Session(self.backend, executor := InlineExecutor(), id)
        try:
            if at_rest:
                executor.run(session.claim())
            while not at_rest and not self._claim_or_ask_to_cancel(session, executor):
                # The run may have been between two owners when it was asked.
                if self.backend.is_asked_to_cancel(id) and self.info(id).owned:
                    return self.load(id)
            record = session.record
            if record.status == "done":
                raise ConflictError(f"Run {id} is done, so there is nothing to cancel.")
            if not record.is_closed and (for_good or record.status != "cancelled"):
                has_failed = for_good and record.status == "failed"
                error = record.error if has_failed else None
                session.add(
                    RunStopped(
                        status="failed" if has_failed else "cancelled",
                        error=error,
                        for_good=for_good,
                    )
                )
                session.store_now()
            return Run(record, self)
        finally:
            session.release()

    def _withdraw(self, turn: RunInfo) -> None:
        """Take back a turn's input, and cancel the later turns whose input it has taken over."""
        record = load_record(self.backend, turn.id)
        if record.start.turn and record.start.turn.sent_to:
            self._take_back(turn.id, *record.start.turn.sent_to)
        if not record.has_begun:
            with suppress(ConflictError):  # it has just ended
                self.send(turn.id, WITHDRAWN, None, idempotency_key=WITHDRAWN)
        for later in self.runs(thread=turn.thread, status=("running", "paused", "waiting")):
            if (later.turn or 0) <= (turn.turn or 0):
                break
            place = load_record(self.backend, later.id).start.turn
            sent = place and place.sent_to
            if sent and sent[0] == turn.id and _has_taken(record, *sent[1:]):
                with suppress(ConflictError):
                    self.send(later.id, WITHDRAWN, None, idempotency_key=WITHDRAWN)
                    self.cancel(later.id, keep_input=True)

    def _take_back(self, id: str, reader: str, name: str, key: str) -> None:
        """Keep the run `reader` from acting on the input of run `id`, or raise if it is too late."""

        def refuse_if_taken() -> None:
            record = load_record(self.backend, reader)
            is_given_up = record.status == "cancelled" or record.is_closed
            if not is_given_up and _has_taken(record, name, key):
                advice = "It is done." if record.status == "done" else f"Cancel run {reader}."
                raise ConflictError(
                    f"Run {id} cannot be cancelled alone, since run {reader} has read its message. "
                    f"{advice}"
                )

        refuse_if_taken()
        with suppress(ConflictError):  # it has ended
            self.send(reader, withdrawal_of(key), key, idempotency_key=key)
        # The reader journals the event and then looks for this one, so one of us sees the other.
        refuse_if_taken()

    def _claim_or_ask_to_cancel(self, session: Session, executor: InlineExecutor) -> bool:
        try:
            executor.run(session.claim())
        except ConflictError:
            self.backend.request_cancel(session.run_id)
            Writer.requests += 1
            return False
        return True

    def threads(
        self,
        *,
        graph: str | None = None,
        tags: Mapping[str, str] | None = None,
        limit: int | None = None,
        offset: int = 0,
    ) -> list[RunInfo]:
        """The last turn of each thread, newest first. A turn that is paused stands in its place.

        The cost grows with the runs that have the first of `tags`, so put the rarest first.
        """
        tags = checked_tags(tags or {})
        _check_page(limit, offset)
        last = self.backend.runs(
            Query(graph=graph, tags=tags, limit=limit, offset=offset, is_last_turn=True)
        )
        longer = [str(info.thread) for info in last if info.turn != 1]
        found = self.backend.runs(Query(("paused",), tags=tags, threads=longer)) if longer else []
        paused = {info.thread: info for info in found}
        return [paused.get(info.thread, info) for info in last]

    def delete_thread(self, thread: str, *, wait: bool = True) -> list[str]:
        """Delete every turn of a thread, with any forks of them, and give the ids that went.

        A SQLite file is then rewritten, as by `erase`. Unless you `wait`, a large one is so later.
        """
        if not (turns := self.runs(thread=checked_name(thread, "A thread"))):
            return []
        with self.backend.erasing(wait):
            return self.delete(turns[-1].id, cascade=True)

    def delete(self, id: str, *, cascade: bool = False) -> list[str]:
        """Delete a run, and give the ids that went. Runs that build on it need `cascade`.

        So do the later turns of its thread. They all go at once, or none does.
        """
        if cascade:
            return [run.id for run in deleting.cascade(self.backend, lambda: [self.info(id)])]
        self.backend.delete(id := self.info(id).id)
        forget_turns(self.backend)
        return [id]

    def erase(self, *, tags: Mapping[str, str]) -> list[str]:
        """Delete every run that has all of these tags, and what builds on them, and give their ids.

        `ConflictError` while one is running, paused or waiting, or has an effect in doubt. A SQLite
        file is then rewritten, so that no byte of any deleted run is left. Other writers wait for that.
        """
        return [run.id for run in deleting.erase(self.backend, checked_tags(tags))]

    def prune(self, *, older_than: Delay) -> list[str]:
        """Delete the finished runs that last changed longer ago than this, and give their ids.

        Finished is done, or given up with `cancel`. A run stays if it has an effect in doubt, or a
        kept run builds on it. A thread goes whole or not at all.
        """
        return [run.id for run in deleting.prune(self.backend, moment(older_than, time.time(), -1))]

    def export(self, id: str, path: str | PathLike[str]) -> None:
        """Write a run to a JSON Lines file that needs nothing else."""
        _write_journal(self._add_mail(load_record(self.backend, self.info(id).id)), Path(path))

    def import_run(self, path: str | PathLike[str]) -> Run[dict[str, Any]]:
        """Add the run in an exported file. A thread's turns must come in order."""
        record = _read_journal(Path(path))
        if record.start.turn and record.id not in self:
            self._check_thread_of(record, record.start.turn.thread)
        lines, position = list(map(Encoder().encode, record.events)), position_of(record)
        token = self.backend.create(
            record.id, record.start.shape.name, None, lines, position, labels_of(record)
        )
        self.backend.release(record.id, token)
        return Run(record, self)

    def _check_thread_of(self, turn: Record, thread: str) -> None:
        """Raise unless `turn` comes after the last turn of that thread here, or there is none."""
        links = turn.top.state.get("thread") or {}
        earlier = {links.get("previous"), *links.get("replaces", ())}
        if any(last.id not in earlier for last in self.runs(thread=thread, limit=1)):
            raise StoreError(
                f"This store has another thread named {thread!r}, which run {turn.id} would take "
                "over. Import it into another store, or if it is the same thread, import its turns in order."
            )

    def _add_mail(self, record: Record) -> Record:
        for event in load_mail(self.backend, record):
            record.apply(event)
        return record

    def close(self) -> None:
        """Close the store. `Run` objects stay readable."""
        self._is_closed = True
        forget_turns(self._backend)
        self.backend.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<Store {self.backend.name}>"


def withdrawal_of(key: str) -> str:
    """The name of the event that takes back the one with this key."""
    return f"{WITHDRAWN} {key}"


def is_withdrawn(run: Run[Any]) -> bool:
    """Whether a turn was cancelled before it began, and took its input with it."""
    record = run.record
    if run.status != "cancelled" or record.has_begun:
        return False
    mail = [*record.mailbox.named(WITHDRAWN), *load_mail(run.store.backend, record)]
    return any(event.name == WITHDRAWN for event in mail)


def _has_taken(record: Record, name: str, key: str) -> bool:
    """Whether a run has read an event, and has not read that it was withdrawn."""
    mailbox = record.mailbox
    return mailbox.has_read(name, key) and not mailbox.has_read(withdrawal_of(key), key)


def open_store(location: str | PathLike[str] = ":memory:") -> Store:
    """Open the store in a SQLite file or at a `postgresql://` URL, making it if need be.

    `:memory:` gives a new store that lasts as long as this process.
    """
    location = os.fspath(location)
    if location == ":memory:":
        return Store(MemoryBackend())
    if location.startswith(("postgresql://", "postgres://")):
        return Store(_postgres_backend(location), location)
    if scheme := re.match(r"[a-z][a-z0-9+]+://", location, re.IGNORECASE):
        raise StoreError(
            f"There is no store for {scheme.group()} URLs. "
            "Give the path of a file, or a postgresql:// URL."
        )
    from agentgraph.stores.sqlite import SqliteBackend

    return Store(backend := SqliteBackend(Path(location)), backend.name)


def _postgres_backend(url: str) -> Backend:
    try:
        from agentgraph.stores.postgres import PostgresBackend
    except ImportError:
        raise StoreError(
            f"A PostgreSQL store needs the postgres extra. {how_to_install('postgres')}"
        ) from None
    return PostgresBackend(url)


def load_run(path: str | PathLike[str]) -> Run[dict[str, Any]]:
    """The run in an exported file, in a store of its own in memory."""
    return open_store().import_run(path)


def _write_journal(record: Record, path: Path) -> None:
    """Export a run as JSON Lines. Like the store, the file is readable by its owner alone."""
    content = b"".join(line + b"\n" for line in standalone_lines(record))
    try:
        path.touch(mode=0o600)
        if path.is_file():  # and not, say, /dev/stdout
            path.chmod(0o600)
        path.write_bytes(content)
    except OSError as error:
        raise StoreError(f"{path} cannot be written: {error.strerror}.") from None


def _read_journal(path: Path) -> Record:
    """Read the run in an exported file."""
    try:
        text = path.read_text(encoding="utf-8-sig")
    except OSError as error:
        raise StoreError(f"{path} cannot be read: {error.strerror}.") from None
    except UnicodeDecodeError:
        raise StoreError(
            f"{path} is not UTF-8 text. Save it as UTF-8, or export it again."
        ) from None
    lines = [line.encode() for line in text.split("\n") if line.strip()]
    record = fold(*decode_lines(lines, str(path)), Inheritance(), str(path))
    if not re.fullmatch("[0-9a-f]{16}", record.id):
        raise StoreError(f"{path} is damaged: its run_id is not 16 hex digits. Export it again.")
    if record.start.parent and record.start.parent.events:
        raise StoreError(f"{path} builds on another run. Export it with `agentgraph export`.")
    return record


def _check_page(limit: int | None, offset: int) -> None:
    if not all(isinstance(count, int) and count >= 0 for count in (limit or 0, offset)):
        raise GraphError(f"limit and offset count runs from 0, so not {limit!r} and {offset!r}.")


def checked_tags(tags: Mapping[str, str]) -> dict[str, str]:
    """`tags` as a dict of their own."""
    if not isinstance(tags, Mapping) or len(tags) > _MOST_TAGS:
        raise GraphError(
            f'tags is a dict of at most {_MOST_TAGS} strings, such as {{"tenant": "acme"}}.'
        )
    return {
        checked_name(name, "A tag's name"): checked_name(value, f"The tag {name}")
        for name, value in tags.items()
    }
