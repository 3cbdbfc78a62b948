"""One connection to a store's file, shared between threads."""

import os
import sqlite3
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

from agentgraph.errors import AgentGraphError, StoreError
from agentgraph.stores.sqlite_file import checkpoint, connect, explain

T = TypeVar("T")
_ROWS_BETWEEN_LOOKS = 16  # at the size of the log


@dataclass(slots=True, eq=False)
class _Write:
    work: Callable[[sqlite3.Connection], Any]
    sync: bool
    outcome: tuple[Any, AgentGraphError | None] | None = None


class SharedConnection:
    """Transactions one at a time. Writes that wait together are committed together."""

    def __init__(self, path: Path, locks: Path) -> None:
        try:
            self.db = connect(path, locks)
        except (sqlite3.Error, OSError) as error:
            raise explain(error, path) from None
        self._path = path
        self._lock = threading.RLock()
        self._pid = os.getpid()
        self._is_closed = False
        self._syncing: bool | None = None
        self._next_look = 0
        self._waiting: dict[_Write, None] = {}

    @contextmanager
    def transaction(
        self, mode: str = "IMMEDIATE", sync: bool = False
    ) -> Iterator[sqlite3.Connection]:
        """A transaction of its own. With `sync`, it survives a power cut."""
        self._refuse_fork()
        with self._lock:
            try:
                self._prepare(sync)
                with self.db:
                    self.db.execute(f"BEGIN {mode}")
                    yield self.db
                if mode == "IMMEDIATE":
                    self._tend_log()
            except (sqlite3.Error, OSError) as error:
                raise explain(error, self._path) from None

    def _prepare(self, sync: bool) -> None:
        if self._is_closed:
            raise StoreError(f"The store {self._path} is closed. Use it inside its `with` block.")
        self.db.rollback()  # what a Ctrl-C left open
        if sync != self._syncing:
            self._syncing = None
            self.db.execute(f"PRAGMA synchronous = {'FULL' if sync else 'NORMAL'}")
            self._syncing = sync

    def _tend_log(self) -> None:
        if self.db.total_changes >= self._next_look:
            self._next_look = self.db.total_changes + _ROWS_BETWEEN_LOOKS
            checkpoint(self.db, self._path)

    def write(self, work: Callable[[sqlite3.Connection], T], sync: bool) -> T:
        """Do `work` in a transaction, and an fsync, that it shares with all other waiting writes.

        It may raise an `AgentGraphError`, but only before it changes anything.
        """
        self._refuse_fork()
        mine = _Write(work, sync)
        self._waiting[mine] = None
        try:
            with self._lock:
                if mine.outcome is None:
                    self._commit([write for write in list(self._waiting) if write.outcome is None])
        finally:
            del self._waiting[mine]
        assert mine.outcome is not None
        value, error = mine.outcome
        if error:
            raise error
        return value  # type: ignore[no-any-return]

    def _commit(self, batch: list[_Write]) -> None:
        # If this fails, the others are still waiting, and each tries for itself.
        outcomes: list[tuple[Any, AgentGraphError | None]] = []
        try:  # not through `transaction`, whose generator would cost a tenth of a step
            self._prepare(batch[0].sync or (len(batch) > 1 and any(write.sync for write in batch)))
            with self.db as db:
                db.execute("BEGIN IMMEDIATE")
                for write in batch:
                    try:
                        outcomes.append((write.work(db), None))
                    except AgentGraphError as error:
                        outcomes.append((None, error))
            self._tend_log()
        except (sqlite3.Error, OSError) as error:
            raise explain(error, self._path) from None
        for write, outcome in zip(batch, outcomes, strict=True):
            write.outcome = outcome

    def _refuse_fork(self) -> None:
        if os.getpid() != self._pid:
            raise StoreError(
                f"The store {self._path} was opened before a fork. Open it in each process."
            )

    def close(self) -> None:
        """Close it, once any transaction has ended."""
        with self._lock:
            self._is_closed = True
            self.db.close()
