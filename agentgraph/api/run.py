"""A run as its journal tells it, and the store that gives runs. Neither needs a user's code."""

from __future__ import annotations

import os
import re
import time
from collections.abc import Mapping, Sequence
from os import PathLike
from pathlib import Path
from types import TracebackType
from typing import TYPE_CHECKING, Any, Generic, Self, TypeVar

from agentgraph.api.keys import checked_tags
from agentgraph.engine.session import Session
from agentgraph.errors import ConflictError, StoreError
from agentgraph.executors.sync import InlineExecutor
from agentgraph.journal.events import Parent, RunStopped, Status, Stored, encode
from agentgraph.journal.failure import Failure
from agentgraph.journal.fold import Record
from agentgraph.journal.steps import Effect, Question, Step
from agentgraph.journal.usage import Usage
from agentgraph.state.codec import Codec
from agentgraph.stores.base import Backend, Query, RunInfo, missing, taken
from agentgraph.stores.files import read_journal, write_journal
from agentgraph.stores.labels import labels_of, position_of, searchable
from agentgraph.stores.loading import load_mail, load_record
from agentgraph.stores.memory import MemoryBackend
from agentgraph.stores.pruning import prune
from agentgraph.support.extras import how_to_install
from agentgraph.support.times import Delay, moment

if TYPE_CHECKING:
    from agentgraph.view import Picture

S_co = TypeVar("S_co", covariant=True)


class NodePath(list[str]):
    """A list of node names that knows its run, so that a failed assertion can show the steps."""

    record: Record


class Run(Generic[S_co]):
    """A run's status, state, steps and questions. `record` is the fold that they are read from.

    It `is_new` if the call that gave it also started it, as the first with its key does.
    """

    def __init__(
        self, record: Record, store: Store, codec: Codec | None = None, is_new: bool = False
    ) -> None:
        self.record = record
        self.store = store
        self.codec = codec
        self.is_new = is_new
        self._decoded: tuple[int, Any] = (0, None)

    @property
    def id(self) -> str:
        """What `resume`, `recover` and `store.load` know it by."""
        return self.record.id

    @property
    def status(self) -> Status:
        """`running`, `paused`, `waiting`, `done`, `failed` or `cancelled`."""
        return self.record.status

    @property
    def state(self) -> S_co:
        """The state after the last finished step. From `store.load`, it is a dict of JSON."""
        if self._decoded[0] != len(self.record.events):
            self._decoded = len(self.record.events), self.state_before(-1)
        return self._decoded[1]  # type: ignore[no-any-return]

    def state_before(self, step: int) -> S_co:
        """The state that `steps[step]` was given."""
        top = self.record.top
        index = range(len(top.steps) + 1)[step]
        if self.codec is None:
            return top.state_before(index)  # type: ignore[return-value]
        if index == len(top.steps):
            return self.codec.decode(top.state, top.details)  # type: ignore[no-any-return]
        return self.codec.decode(top.state_before(index), top.details_before(index))  # type: ignore[no-any-return]

    @property
    def steps(self) -> list[Step]:
        """The finished steps."""
        return list(self.record.top.steps)

    @property
    def path(self) -> list[str]:
        """The names of the nodes of `steps`."""
        path = NodePath(step.node for step in self.record.top.steps)
        path.record = self.record
        return path

    @property
    def current(self) -> Step | None:
        """The step that the run paused, failed or stopped in. None once it is done."""
        return self.record.top.current

    @property
    def questions(self) -> list[Question]:
        """The questions that a paused run waits for."""
        return [question for question in self.record.waits if question.is_for_a_person]

    @property
    def waits(self) -> list[Question]:
        """All that it waits for: people, timers and events."""
        return self.record.waits

    @property
    def wakes_at(self) -> float | None:
        """The Unix time of the first deadline that it waits for."""
        return self.record.wakes_at

    @property
    def key(self) -> str | None:
        """The key that it was started with."""
        return self.record.start.key

    @property
    def tags(self) -> dict[str, str]:
        """The tags that it was started with."""
        return dict(self.record.start.tags)

    @property
    def in_doubt(self) -> list[Effect]:
        """The irreversible effects that may or may not have taken place, even once it is done."""
        return [e for step in self.record.top.every_step() for e in step.effects if e.in_doubt]

    @property
    def usage(self) -> Usage:
        """The tokens of all its model calls, children included."""
        return self.record.usage

    @property
    def error(self) -> Failure | None:
        """What failed or interrupted it."""
        return self.record.error

    @property
    def parent(self) -> Parent | None:
        """The run that it follows or was forked from."""
        return self.record.start.parent

    @property
    def events(self) -> list[Stored]:
        """Its journal."""
        return list(self.record.events)

    def draw(self, path: str | PathLike[str] | None = None) -> Picture:
        """The graph with this run's path on it, saved if there is a `path`, by its suffix.

        With `.html` that is a self-contained page that steps through the run.
        """
        from agentgraph.view import draw_run

        return draw_run(self.record, path)

    def _repr_svg_(self) -> str:
        return self.draw().svg

    def _repr_html_(self) -> str:
        from agentgraph.view.page import notebook_frame

        return notebook_frame(self.record)

    if not TYPE_CHECKING:  # so that type checkers still find a misspelt name

        def __getattr__(self, name: str) -> Any:
            if name == "output" and not hasattr(type(self), name):
                raise AttributeError("Only an agent's run has an output. Read run.state.")
            return object.__getattribute__(self, name)

    def __repr__(self) -> str:
        where = f" at {self.current.node}" if self.current else ""
        return f"<Run {self.id} {self.status}{where}, {len(self.record.top.steps)} steps>"


RunRef = str | Run[Any]


class Store:
    """A place for runs. Get one from `open_store`."""

    def __init__(self, backend: Backend) -> None:
        self.backend = backend

    @property
    def durable(self) -> bool:
        """Whether its runs outlive this process."""
        return self.backend.durable

    def load(self, id: str) -> Run[dict[str, Any]]:
        """A run, with its state as JSON. `graph.load` gives the typed state."""
        return Run(load_record(self.backend, id), self)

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
        """The runs that match, newest first. `search` is text in a run's key, tags or input."""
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
        keyed = self.backend.runs(Query(key=name, limit=2)) if name != "last" else []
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

    def cancel(self, id: str) -> Run[dict[str, Any]]:
        """Cancel a run. One that is being advanced stops before its next effect or step."""
        session = Session(self.backend, executor := InlineExecutor(), id)
        try:
            while not self._claim_or_ask_to_cancel(session, executor):
                if self.info(id).owned:
                    return self.load(id)
            if session.record.status == "done":
                raise ConflictError(f"Run {id} is done, so there is nothing to cancel.")
            if session.record.status != "cancelled":
                session.add(RunStopped(status="cancelled"))
                session.store_now()
            return Run(session.record, self)
        finally:
            session.release()

    def _claim_or_ask_to_cancel(self, session: Session, executor: InlineExecutor) -> bool:
        try:
            executor.run(session.claim())
        except ConflictError:
            self.backend.request_cancel(session.run_id)
            return False
        return True

    def delete(self, id: str, *, cascade: bool = False) -> list[str]:
        """Delete a run, and give the ids that went. Runs that build on it need `cascade`."""
        doomed = [id]
        for parent in doomed if cascade else ():
            doomed += (child.id for child in self.runs(parent=parent))
        for run_id in doomed:
            if self.info(run_id).owned:
                raise taken(run_id)
        for run_id in reversed(doomed):
            self.backend.delete(run_id)
        return doomed

    def prune(self, *, older_than: Delay) -> list[str]:
        """Delete the finished runs that last changed longer ago than this, and give their ids.

        Finished is done, or given up with `cancel`. One that a kept run builds on stays.
        """
        return prune(self.backend, moment(older_than, time.time(), -1))

    def export(self, id: str, path: str | PathLike[str]) -> None:
        """Write a run to a JSON Lines file that needs nothing else."""
        record = load_record(self.backend, id)
        for event in load_mail(self.backend, record):
            record.apply(event)
        write_journal(record, Path(path))

    def import_run(self, path: str | PathLike[str]) -> Run[dict[str, Any]]:
        """Add the run in an exported file."""
        record = read_journal(Path(path))
        lines, position = [encode(event) for event in record.events], position_of(record)
        token = self.backend.create(
            record.id, record.start.shape.name, None, lines, position, labels_of(record.start)
        )
        self.backend.release(record.id, token)
        return Run(record, self)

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


def open_store(location: str | PathLike[str] = ":memory:") -> Store:
    """Open the store in a SQLite file or at a `postgresql://` URL, making it if need be.

    `:memory:` gives a new store that lasts as long as this process.
    """
    location = os.fspath(location)
    if location == ":memory:":
        return Store(MemoryBackend())
    if location.startswith(("postgresql://", "postgres://")):
        return Store(_postgres_backend(location))
    if scheme := re.match(r"[a-z][a-z0-9+]+://", location, re.IGNORECASE):
        raise StoreError(
            f"There is no store for {scheme.group()} URLs. "
            "Give the path of a file, or a postgresql:// URL."
        )
    from agentgraph.stores.sqlite import SqliteBackend

    return Store(SqliteBackend(Path(location)))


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
