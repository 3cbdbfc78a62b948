"""Journals in a SQLite file, which any number of processes on one machine may share."""

import os
import sqlite3
import threading
import time
import weakref
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from zlib import crc32

from agentgraph.errors import StoreError
from agentgraph.stores import base
from agentgraph.stores.base import Position, Query, RunInfo
from agentgraph.stores.owners import Owners
from agentgraph.stores.sqlite_file import connect, explain

_INFO = "id, graph, status, node, steps, tokens, created, updated, parent, target, owner"


class SqliteBackend:
    """See `Backend`."""

    durable = True

    def __init__(self, path: Path) -> None:
        self._path = path.expanduser().resolve()
        self.name = str(self._path)
        locks = self._path.with_name(self._path.name + "-locks")
        try:
            self._db = connect(self._path, locks)
        except (sqlite3.Error, OSError) as error:
            raise explain(error, self._path) from None
        self._owners = Owners(locks)
        self._claims: dict[str, int] = {}
        self._lock = threading.RLock()
        self._pid = os.getpid()
        self._syncing: bool | None = None
        self._close = weakref.finalize(self, _close, self._db, self._owners, self._pid)

    @contextmanager
    def _transaction(
        self, mode: str = "IMMEDIATE", sync: bool = False
    ) -> Iterator[sqlite3.Connection]:
        if os.getpid() != self._pid:
            raise StoreError(
                f"The store {self.name} was opened before a fork. Open it in each process."
            )
        with self._lock:
            if not self._close.alive:
                raise StoreError(
                    f"The store {self.name} is closed. Use it inside its `with` block."
                )
            try:
                self._db.rollback()  # what a Ctrl-C left open
                if sync != self._syncing:
                    self._syncing = None
                    self._db.execute(f"PRAGMA synchronous = {'FULL' if sync else 'NORMAL'}")
                    self._syncing = sync
                with self._db:
                    self._db.execute(f"BEGIN {mode}")
                    yield self._db
            except (sqlite3.Error, OSError) as error:
                raise explain(error, self._path) from None

    def _row(self, run_id: str, columns: str) -> Any:
        row = self._db.execute(f"SELECT {columns} FROM runs WHERE id = ?", (run_id,)).fetchone()
        if row is None:
            raise base.missing(run_id, self.name)
        return row

    def _is_owned(self, run_id: str, owner: str | None) -> bool:
        if self._owners.is_me(owner):
            return run_id in self._claims
        return owner is not None and self._owners.is_alive(owner)

    def _insert(self, number: int | None, seq: int, lines: Sequence[bytes]) -> None:
        self._db.executemany(
            "INSERT OR IGNORE INTO events VALUES (?, ?, ?, CAST(? AS TEXT))",
            [(number, i, crc32(line), line) for i, line in enumerate(lines, seq)],
        )

    def create(
        self,
        run_id: str,
        graph: str,
        parent: str | None,
        lines: Sequence[bytes],
        position: Position,
    ) -> int:
        with self._transaction() as db:
            if db.execute("SELECT 1 FROM runs WHERE id = ?", (run_id,)).fetchone():
                raise base.exists(run_id, self.name)
            if parent is not None:
                self._row(parent, "1")
            now = time.time()
            added = db.execute(
                f"INSERT INTO runs ({_INFO}, events) VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?, NULL, ?, ?)",
                (run_id, graph, *position, now, now, parent, self._owners.enrol(), len(lines)),
            )
            self._insert(added.lastrowid, 0, lines)
            db.commit()
            self._claims[run_id] = 1
            return 1

    def claim(self, run_id: str) -> int:
        with self._transaction() as db:
            owner, last_token = self._row(run_id, "owner, token")
            if self._is_owned(run_id, owner):
                raise base.taken(run_id)
            token: int = last_token + 1
            db.execute(
                "UPDATE runs SET owner = ?, token = ?, cancel_requested = 0 WHERE id = ?",
                (self._owners.enrol(), token, run_id),
            )
            db.commit()
            self._claims[run_id] = token
            return token

    def append(
        self,
        run_id: str,
        token: int,
        seq: int,
        lines: Sequence[bytes],
        position: Position,
        sync: bool,
    ) -> bool:
        with self._transaction(sync=sync) as db:
            number, owner, held, stored, cancel = self._row(
                run_id, "number, owner, token, events, cancel_requested"
            )
            if owner is None or held != token or seq > stored:
                raise base.fenced(run_id)
            self._insert(number, seq, lines)
            db.execute(
                "UPDATE runs SET node = ?, steps = ?, tokens = ?, updated = ?, events = ?"
                " WHERE number = ?",
                (*position[1:], time.time(), max(stored, seq + len(lines)), number),
            )
            # Apart, since naming the column at all rewrites its index.
            db.execute(
                "UPDATE runs SET status = ?1, owner = iif(?1 = 'running', owner, NULL)"
                " WHERE number = ?2 AND NOT (status = 'running' AND ?1 = 'running')",
                (position.status, number),
            )
            return bool(cancel)

    def release(self, run_id: str, token: int) -> None:
        with self._lock:
            if self._claims.get(run_id) == token:
                del self._claims[run_id]
            with self._transaction() as db:
                db.execute(
                    "UPDATE runs SET owner = NULL WHERE id = ? AND token = ? AND owner NOT NULL",
                    (run_id, token),
                )

    def read(self, run_id: str, start: int = 0, stop: int | None = None) -> list[bytes]:
        with self._transaction("DEFERRED") as db:
            number, stored = self._row(run_id, "number, events")
            wanted = range(stored)[start:stop]
            rows = db.execute(
                "SELECT crc32, CAST(line AS BLOB) FROM events"
                " WHERE run = ? AND seq >= ? AND seq < ? ORDER BY seq",
                (number, wanted.start, wanted.stop),
            ).fetchall()
        if len(rows) != len(wanted) or any(crc32(line) != check for check, line in rows):
            raise StoreError(
                f"Run {run_id} in {self.name} is damaged: an event was changed or lost. "
                "Restore it from a copy; other runs are not affected."
            )
        return [line for _, line in rows]

    def runs(self, query: Query) -> list[RunInfo]:
        conditions: dict[str, Sequence[object]] = {}
        if query.statuses:
            conditions[f"status IN ({', '.join('?' * len(query.statuses))})"] = query.statuses
        if query.graph is not None:
            conditions["graph = ?"] = [query.graph]
        if query.parent is not None:
            conditions["parent = ?"] = [query.parent]
        if query.prefix:
            conditions["id BETWEEN ? AND ?"] = [query.prefix, query.prefix + "\U0010ffff"]
        values = [value for group in conditions.values() for value in group]
        with self._transaction("DEFERRED") as db:
            rows = db.execute(
                f"SELECT {_INFO} FROM runs WHERE {' AND '.join(conditions) or 'TRUE'}"
                " ORDER BY number DESC LIMIT ? OFFSET ?",
                (*values, -1 if query.limit is None else query.limit, query.offset),
            ).fetchall()
            return [RunInfo(*row[:-1], owned=self._is_owned(row[0], row[-1])) for row in rows]  # type: ignore[misc]

    def request_cancel(self, run_id: str) -> None:
        self._set(run_id, "cancel_requested", 1)

    def set_target(self, run_id: str, target: str) -> None:
        self._set(run_id, "target", target)

    def _set(self, run_id: str, column: str, value: object) -> None:
        with self._transaction() as db:
            (number,) = self._row(run_id, "number")
            db.execute(f"UPDATE runs SET {column} = ? WHERE number = ?", (value, number))

    def delete(self, run_id: str) -> None:
        with self._transaction(sync=True) as db:
            if self._is_owned(run_id, *self._row(run_id, "owner")):
                raise base.taken(run_id)
            if child := db.execute("SELECT id FROM runs WHERE parent = ?", (run_id,)).fetchone():
                raise base.has_child(run_id, child[0])
            db.execute("DELETE FROM runs WHERE id = ?", (run_id,))

    def close(self) -> None:
        with self._lock:
            self._close()


def _close(db: sqlite3.Connection, owners: Owners, pid: int) -> None:
    if os.getpid() == pid:
        db.close()
        owners.close()
