"""Journals in a SQLite file, which any number of processes on one machine may share."""

import os
import sqlite3
import threading
import time
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from zlib import crc32

from agentgraph.errors import StoreError
from agentgraph.stores import base
from agentgraph.stores.base import Position, Query, RunInfo
from agentgraph.stores.owners import Owners
from agentgraph.stores.sqlite_connection import SharedConnection

_INFO = "id, graph, status, node, steps, tokens, created, updated, parent, target, owner"


class SqliteBackend:
    """See `Backend`."""

    durable = True

    def __init__(self, path: Path) -> None:
        self._path = path.expanduser().resolve()
        self.name = str(self._path)
        locks = self._path.with_name(self._path.name + "-locks")
        self._writer = SharedConnection(self._path, locks)
        self._reader = SharedConnection(
            self._path, locks
        )  # so that a read never waits for an fsync
        self._owners = Owners(locks)
        self._claims: dict[str, int] = {}
        self._claims_lock = threading.RLock()
        self._close = weakref.finalize(
            self, _close, os.getpid(), self._reader, self._writer, self._owners
        )

    def _row(self, db: sqlite3.Connection, run_id: str, columns: str) -> Any:
        row = db.execute(f"SELECT {columns} FROM runs WHERE id = ?", (run_id,)).fetchone()
        if row is None:
            raise base.missing(run_id, self.name)
        return row

    def _is_owned(self, run_id: str, owner: str | None) -> bool:
        if self._owners.is_me(owner):
            return run_id in self._claims
        return owner is not None and self._owners.is_alive(owner)

    @contextmanager
    def _claiming(self, run_id: str) -> Iterator[Callable[[int], int]]:
        """Note a claim before its commit shows it, and forget it if that fails."""
        noted = []

        def note(token: int) -> int:
            noted.append(token)
            with self._claims_lock:
                self._claims[run_id] = token
            return token

        try:
            yield note
        except BaseException:
            if noted:
                self._forget(run_id, noted[0])
            raise

    def _forget(self, run_id: str, token: int) -> None:
        with self._claims_lock:
            if self._claims.get(run_id) == token:
                del self._claims[run_id]

    def create(
        self,
        run_id: str,
        graph: str,
        parent: str | None,
        lines: Sequence[bytes],
        position: Position,
    ) -> int:
        with self._claiming(run_id) as note, self._writer.transaction() as db:
            if db.execute("SELECT 1 FROM runs WHERE id = ?", (run_id,)).fetchone():
                raise base.exists(run_id, self.name)
            if parent is not None:
                self._row(db, parent, "1")
            now = time.time()
            added = db.execute(
                f"INSERT INTO runs ({_INFO}, events) VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?, NULL, ?, ?)",
                (run_id, graph, *position, now, now, parent, self._owners.enrol(), len(lines)),
            )
            _insert(db, added.lastrowid, 0, lines)
            return note(1)

    def claim(self, run_id: str) -> int:
        with self._claiming(run_id) as note, self._writer.transaction() as db:
            owner, last_token = self._row(db, run_id, "owner, token")
            if self._is_owned(run_id, owner):
                raise base.taken(run_id)
            token: int = last_token + 1
            db.execute(
                "UPDATE runs SET owner = ?, token = ?, cancel_requested = 0 WHERE id = ?",
                (self._owners.enrol(), token, run_id),
            )
            return note(token)

    def append(
        self,
        run_id: str,
        token: int,
        seq: int,
        lines: Sequence[bytes],
        position: Position,
        sync: bool,
    ) -> bool:
        def append(db: sqlite3.Connection) -> bool:
            number, status, owner, held, stored, cancel = self._row(
                db, run_id, "number, status, owner, token, events, cancel_requested"
            )
            if owner is None or held != token or seq > stored:
                raise base.fenced(run_id)
            _insert(db, number, seq, lines)
            db.execute(
                "UPDATE runs SET node = ?, steps = ?, tokens = ?, updated = ?, events = ?"
                " WHERE number = ?",
                (*position[1:], time.time(), max(stored, seq + len(lines)), number),
            )
            # Apart, since naming the column at all rewrites its index.
            if status != "running" or stops:
                db.execute(
                    "UPDATE runs SET status = ?, owner = ? WHERE number = ?",
                    (position.status, None if stops else owner, number),
                )
            return bool(cancel)

        stops = position.status != "running"
        cancel_requested = self._writer.write(append, sync)
        if stops:
            self._forget(run_id, token)
        return cancel_requested

    def release(self, run_id: str, token: int) -> None:
        self._forget(run_id, token)
        with self._writer.transaction() as db:
            db.execute(
                "UPDATE runs SET owner = NULL WHERE id = ? AND token = ? AND owner NOT NULL",
                (run_id, token),
            )

    def read(self, run_id: str, start: int = 0, stop: int | None = None) -> list[bytes]:
        with self._reader.transaction("DEFERRED") as db:
            number, stored = self._row(db, run_id, "number, events")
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
        with self._reader.transaction("DEFERRED") as db:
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
        with self._writer.transaction() as db:
            (number,) = self._row(db, run_id, "number")
            db.execute(f"UPDATE runs SET {column} = ? WHERE number = ?", (value, number))

    def delete(self, run_id: str) -> None:
        with self._writer.transaction(sync=True) as db:
            if self._is_owned(run_id, *self._row(db, run_id, "owner")):
                raise base.taken(run_id)
            if child := db.execute("SELECT id FROM runs WHERE parent = ?", (run_id,)).fetchone():
                raise base.has_child(run_id, child[0])
            db.execute("DELETE FROM runs WHERE id = ?", (run_id,))

    def close(self) -> None:
        self._close()


def _insert(db: sqlite3.Connection, number: int | None, seq: int, lines: Sequence[bytes]) -> None:
    db.executemany(
        "INSERT OR IGNORE INTO events VALUES (?, ?, ?, CAST(? AS TEXT))",
        [(number, i, crc32(line), line) for i, line in enumerate(lines, seq)],
    )


def _close(pid: int, *parts: SharedConnection | Owners) -> None:
    for part in parts if os.getpid() == pid else ():
        part.close()
