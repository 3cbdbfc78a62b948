"""Stored runs: reading, listing, cancelling, moving and deleting them. No user code is needed."""

from __future__ import annotations

import os
import re
from collections.abc import Sequence
from os import PathLike
from pathlib import Path
from types import TracebackType
from typing import Any, Self

from agentgraph.api.run import Run
from agentgraph.engine.session import Writer, position_of
from agentgraph.errors import ConflictError, StoreError
from agentgraph.executors.sync import InlineExecutor
from agentgraph.journal.events import RunStopped, Status, encode
from agentgraph.stores.base import Backend, Query, RunInfo, missing, taken
from agentgraph.stores.files import read_journal, write_journal
from agentgraph.stores.loading import load_record
from agentgraph.stores.memory import MemoryBackend
from agentgraph.support.extras import how_to_install


class Store:
    """A place for runs. Get one from `open_store`."""

    def __init__(self, backend: Backend) -> None:
        self.backend = backend

    def load(self, id: str) -> Run[dict[str, Any]]:
        """A run, with its state as JSON. `graph.load` gives the typed state."""
        return Run(load_record(self.backend, id), self)

    def runs(
        self,
        *,
        status: Status | Sequence[Status] = (),
        graph: str | None = None,
        parent: str | None = None,
        limit: int | None = None,
        offset: int = 0,
    ) -> list[RunInfo]:
        """The runs that match, newest first."""
        statuses = (status,) if isinstance(status, str) else status
        return self.backend.runs(Query(statuses, graph, parent, "", limit, offset))

    def __contains__(self, id: str) -> bool:
        return any(run.id == id for run in self.backend.runs(Query(prefix=id, limit=1)))

    def find(self, name: str) -> RunInfo:
        """The run that an id, the start of an id, or `last` stands for."""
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
        writer = Writer(self.backend, executor := InlineExecutor(), id)
        try:
            while not self._claim_or_ask_to_cancel(writer, executor):
                if self.find(id).owned:
                    return self.load(id)
            if writer.record.status == "done":
                raise ConflictError(f"Run {id} is done, so there is nothing to cancel.")
            if writer.record.status != "cancelled":
                writer.add(RunStopped(status="cancelled"))
                writer.store_now()
            return Run(writer.record, self)
        finally:
            writer.release()

    def _claim_or_ask_to_cancel(self, writer: Writer, executor: InlineExecutor) -> bool:
        try:
            executor.run(writer.claim())
        except ConflictError:
            self.backend.request_cancel(writer.run_id)
            return False
        return True

    def delete(self, id: str, *, cascade: bool = False) -> list[str]:
        """Delete a run, and give the ids that went. Runs that build on it need `cascade`."""
        doomed = [id]
        for parent in doomed if cascade else ():
            doomed += (child.id for child in self.runs(parent=parent))
        for run_id in doomed:
            if self.find(run_id).owned:
                raise taken(run_id)
        for run_id in reversed(doomed):
            self.backend.delete(run_id)
        return doomed

    def export(self, id: str, path: str | PathLike[str]) -> None:
        """Write a run to a JSON Lines file that needs nothing else."""
        write_journal(load_record(self.backend, id), Path(path))

    def import_run(self, path: str | PathLike[str]) -> Run[dict[str, Any]]:
        """Add the run in an exported file."""
        record = read_journal(Path(path))
        lines, position = [encode(event) for event in record.events], position_of(record)
        token = self.backend.create(record.id, record.start.shape.name, None, lines, position)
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
