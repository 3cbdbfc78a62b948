"""Journals in a SQLite file, which any number of processes on one machine may share."""

from __future__ import annotations

import json
import os
import sqlite3
import time
import weakref
from collections.abc import Collection, Sequence
from contextlib import AbstractContextManager
from decimal import Decimal
from functools import cache, partial
from pathlib import Path
from typing import Any
from zlib import crc32

from pydantic_core import from_json

from agentgraph.errors import StoreError
from agentgraph.stores import base
from agentgraph.stores.base import (
    AT_REST,
    CALLER,
    COLUMNS,
    COPIED,
    ENDED,
    NO_LABELS,
    Filter,
    Labels,
    News,
    Position,
    Query,
    RunInfo,
    Snapshot,
)
from agentgraph.stores.listing import Listing, every
from agentgraph.stores.sqlite_connection import Owners, SharedConnection, Wiper
from agentgraph.stores.sqlite_schema import ADD_WORDS, UPTO, as_text

_COUNTS = """
crashes = crashes * NOT :has_moved, scheduled = coalesce(:scheduled, scheduled), updated = :now,
events = max(events, :end)
"""
# It names only what changes while a run goes on, since naming a column at all rewrites its indexes.
_GO_ON = f"""
UPDATE runs SET node = :node, steps = :steps, tokens = :tokens, cost = :cost,
    in_doubt = :in_doubt, in_flight = :in_flight, {_COUNTS}
WHERE id = :id AND token = :token AND events = :seq
    AND +status = 'running' AND owner NOT NULL AND NOT cancel_requested AND mail <= :mail
"""
_UPDATE_RUN = f"""
UPDATE runs SET {", ".join(f"{column} = :{column}" for column in COPIED)}, {_COUNTS},
    owner = iif(:status = 'running', owner, NULL), wakes_at = :wakes_at, cancel_requested = :cancel
WHERE id = :id
"""
_SET_OUTCOME = "UPDATE words SET outcome = ?1 WHERE run = ?2 AND outcome <> ?1"
_WAKE = f"wakes_at = iif(status IN {AT_REST}, min(coalesce(wakes_at, :now), :now), NULL)"
_ADD_LINES = """
INSERT OR IGNORE INTO events SELECT number, column1, column2, CAST(column3 AS TEXT)
FROM runs CROSS JOIN (VALUES {}) WHERE id = ?
"""
_LINES_AT_ONCE = 16
_ADD_RUN = f"""
INSERT INTO runs (
    id, graph, parent, events, owner, created, updated, key, thread, turn, caller,
    wakes_at, mail, scheduled, {", ".join(COPIED)}
) VALUES (
    :id, :graph, :parent, :end, :owner, :now, :now, :key, :thread, :turn, :caller,
    :wakes_at, :mail, coalesce(:scheduled, 0), {", ".join(f":{column}" for column in COPIED)}
)
"""
_OBSTACLES = """
SELECT EXISTS (SELECT 1 FROM runs WHERE id = ?1 OR thread = ?2 AND turn = ?3),
    EXISTS (SELECT 1 FROM runs WHERE thread = ?2 AND turn = ?3 - 1),
    EXISTS (SELECT 1 FROM runs WHERE id = ?4)
"""
_HAS_NO_OWNER = "(owner IS NULL OR NOT is_owned(id, owner))"
_COUNT_FREE = f"""
SELECT count(*) FROM runs INDEXED BY runs_running
WHERE graph = ? AND status = 'running' AND {_HAS_NO_OWNER}
"""


class SqliteBackend(base.Backend):
    """A `Backend` on one SQLite file, with a connection for writes and one for reads."""

    durable = True

    def __init__(self, path: Path) -> None:
        self._path = path.expanduser().resolve()
        self.name = str(self._path)
        locks = self._path.with_name(self._path.name + "-locks")
        self._writer = SharedConnection(self._path, locks)
        # A second connection, so that a read never waits for an fsync.
        self._reader = SharedConnection(self._path, locks)
        self._owners = Owners(locks)
        self._wiper = Wiper(self._path, locks, self._writer)
        # Set once, since a new function makes SQLite compile all its statements again.
        self._reader.db.create_function("is_owned", 2, self._owners.is_owned)
        self._close = weakref.finalize(
            self, _close, os.getpid(), self._wiper, self._reader, self._writer, self._owners
        )

    def _row(self, db: sqlite3.Connection, run_id: str, columns: str) -> Any:
        row = db.execute(f"SELECT {columns} FROM runs WHERE id = ?", (run_id,)).fetchone()
        if row is None:
            raise base.missing(run_id, self.name)
        return row

    def create(
        self,
        run_id: str,
        graph: str,
        parent: str | None,
        lines: Sequence[bytes],
        position: Position,
        labels: Labels = NO_LABELS,
        after_turn: bool = False,
    ) -> int:
        def create(db: sqlite3.Connection) -> None:
            is_taken, has_turn_before, has_parent = db.execute(
                _OBSTACLES, (run_id, labels.thread, labels.turn, parent)
            ).fetchone()
            if is_taken:
                raise base.exists(run_id, self.name)
            if after_turn and not has_turn_before:
                raise base.thread_gone(labels.thread)
            if parent is not None and not has_parent:
                raise base.missing(parent, self.name)
            if (tick := base.tick_of(labels, position)) and not db.execute(
                "UPDATE schedules SET tick = ? WHERE name = ? AND tick < ?", (tick[1], *tick)
            ).rowcount:
                raise base.exists(run_id, self.name)
            values = _values(run_id, 0, lines, position) | labels._asdict()
            values |= {"graph": graph, "parent": parent, "caller": labels.tags.get(CALLER)}
            values["owner"] = None if position.scheduled else self._owners.enrol()
            number = db.execute(_ADD_RUN, values).lastrowid
            _insert(db, run_id, 0, lines)
            db.execute(
                ADD_WORDS,
                (number, labels.words, position.outcome, labels.subject, labels.forked_from),
            )
            for tag in labels.tags.items():
                db.execute("INSERT INTO tags VALUES (?, ?, ?)", (number, *tag))

        if position.scheduled:
            self._writer.write(create, sync=True)
            return 1
        with self._owners.claiming(run_id) as note, self._writer.transaction() as db:
            create(db)
            return note(1)

    def last_tick(self, schedule: str, now: float) -> float:
        with self._writer.transaction() as db:
            db.execute("INSERT OR IGNORE INTO schedules VALUES (?, ?)", (schedule, now))
            (tick,) = db.execute("SELECT tick FROM schedules WHERE name = ?", [schedule]).fetchone()
            return float(tick)

    def claim(self, run_id: str, for_workers: bool = False) -> int:
        with self._owners.claiming(run_id) as note, self._writer.transaction() as db:
            owner, last_token = self._row(db, run_id, "owner, token")
            self._owners.look_anew()
            if self._owners.is_owned(run_id, owner):
                raise base.taken(run_id)
            token: int = last_token + 1
            db.execute(
                "UPDATE runs SET crashes = crashes + (owner NOT NULL), owner = ?, token = ?,"
                " scheduled = scheduled OR ? WHERE id = ?",
                (self._owners.enrol(), token, for_workers, run_id),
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
    ) -> News:
        def append(db: sqlite3.Connection) -> News:
            values = _values(run_id, seq, lines, position)
            values["token"] = token
            # The usual write, by the owner of a run that goes on, needs no look at its row first.
            if not stops and db.execute(_GO_ON, values).rowcount:
                _insert(db, run_id, seq, lines)
                return None
            number, owner, held, stored, cancel, mail = self._row(
                db, run_id, "number, owner, token, events, cancel_requested, mail"
            )
            if owner is None or held != token or seq > stored:
                raise base.fenced(run_id)
            values["cancel"] = cancel = cancel and position.status not in ENDED
            values["has_moved"] |= stops
            if (cancel or mail > position.mail) and position.status in AT_REST:
                values["wakes_at"] = values["now"]
            _insert(db, run_id, seq, lines)
            db.execute(_UPDATE_RUN, values)
            db.execute(_SET_OUTCOME, (position.outcome, number))
            return "cancel" if cancel else "mail" if mail > position.mail else None

        stops = position.status != "running"
        news = self._writer.write(append, sync)
        if stops:
            self._owners.forget(run_id, token)
        return news

    def release(self, run_id: str, token: int) -> None:
        self._owners.forget(run_id, token)
        with self._writer.transaction() as db:
            db.execute(
                "UPDATE runs SET owner = NULL, crashes = 0"
                " WHERE id = ? AND token = ? AND owner NOT NULL",
                (run_id, token),
            )

    def read(self, run_id: str, start: int = 0, stop: int | None = None) -> list[bytes]:
        with self._reader.transaction("DEFERRED") as db:
            number, stored = self._row(db, run_id, "number, events")
            return self._lines(db, run_id, number, range(stored)[start:stop])

    def read_recent(self, run_id: str) -> tuple[Snapshot | None, list[bytes]]:
        with self._reader.transaction("DEFERRED") as db:
            number, stored = self._row(db, run_id, "number, events")
            row = db.execute(
                "SELECT seq, CAST(body AS BLOB) FROM snapshots WHERE run = ?", [number]
            ).fetchone()
            lines = self._lines(db, run_id, number, range(row[0] if row else 0, stored))
            return row and Snapshot(*row), lines

    def _lines(
        self, db: sqlite3.Connection, run_id: str, number: int, wanted: range
    ) -> list[bytes]:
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

    def save_snapshot(
        self, run_id: str, token: int, snapshot: Snapshot, keys: Collection[bytes]
    ) -> None:
        def save(db: sqlite3.Connection) -> None:
            number, owner, held = self._row(db, run_id, "number, owner, token")
            if owner is not None and held == token:
                db.execute("REPLACE INTO snapshots VALUES (?, ?, ?)", (number, *snapshot))
                db.executemany(
                    "INSERT OR IGNORE INTO read_keys VALUES (?, ?, ?)",
                    [(number, key, snapshot.seq) for key in keys],
                )

        self._writer.write(save, sync=False)

    def find_keys(self, run_id: str, seq: int, keys: Collection[bytes]) -> set[bytes]:
        with self._reader.transaction("DEFERRED") as db:
            (number,) = self._row(db, run_id, "number")
            look = "SELECT 1 FROM read_keys WHERE run = ? AND key = ? AND seq <= ?"
            return {key for key in keys if db.execute(look, (number, key, seq)).fetchone()}

    def post(self, run_id: str, line: bytes, after: int, room: int) -> None:
        def post(db: sqlite3.Connection) -> None:
            number, status, mail, total = self._row(db, run_id, "number, status, mail, mail_bytes")
            if status == "done":
                raise base.finished(run_id)
            total += len(line)
            (known,) = db.execute(
                "SELECT bytes_so_far FROM mail WHERE run = ? AND number = ?", (number, after)
            ).fetchone() or [0]
            if total - known > room:
                raise base.full(run_id)
            db.execute("INSERT INTO mail VALUES (?, ?, ?, ?)", (number, mail + 1, line, total))
            db.execute(
                f"UPDATE runs SET mail = mail + 1, mail_bytes = :total, {_WAKE} WHERE number = :run",
                {"total": total, "run": number, "now": time.time()},
            )

        self._writer.write(post, sync=True)

    def mail(self, run_id: str, after: int) -> list[bytes]:
        with self._reader.transaction("DEFERRED") as db:
            rows = db.execute(
                "SELECT line FROM mail WHERE run = ? AND number > ? ORDER BY number",
                (*self._row(db, run_id, "number"), after),
            )
            return [line for (line,) in rows]

    def runs(self, query: Query) -> list[RunInfo]:
        with self._reader.statement() as db:
            return self._list(db, query)

    def _list(self, db: sqlite3.Connection, query: Query) -> list[RunInfo]:
        self._owners.look_anew()
        listing = _Listing(query)
        rows = db.execute(listing.statement(), listing.values).fetchall()
        return [self._info_of(row) for row in rows]

    def _info_of(self, row: Sequence[Any]) -> RunInfo:
        values = dict(zip(COLUMNS, row, strict=False))
        owner = values["owned"]
        values["owned"] = self._owners.is_owned(values["id"], owner)
        values["crashes"] += owner is not None and not values["owned"]
        values["scheduled"], values["tags"] = bool(values["scheduled"]), from_json(values["tags"])
        values["cost"] = values["cost"] and Decimal(values["cost"])
        return RunInfo(**values)

    def count_free(self, graph: str) -> int:
        with self._reader.statement() as db:
            self._owners.look_anew()
            return int(db.execute(_COUNT_FREE, [graph]).fetchone()[0])

    def graphs(self) -> list[str]:
        with self._reader.statement() as db:
            return [name for (name,) in db.execute("SELECT DISTINCT graph FROM runs")]

    def request_cancel(self, run_id: str) -> None:
        with self._writer.transaction(sync=True) as db:
            number, owner = self._row(db, run_id, "number, owner")
            if owner is not None:
                db.execute(
                    f"UPDATE runs SET cancel_requested = 1, {_WAKE} WHERE number = :run",
                    {"run": number, "now": time.time()},
                )

    def is_asked_to_cancel(self, run_id: str) -> bool:
        with self._reader.statement() as db:
            return bool(self._row(db, run_id, "cancel_requested")[0])

    def set_target(self, run_id: str, target: str) -> None:
        with self._writer.transaction() as db:
            (number,) = self._row(db, run_id, "number")
            db.execute("UPDATE runs SET target = ? WHERE number = ?", (target, number))

    def delete(self, *run_ids: str, updated_before: float | None = None) -> None:
        with self._writer.transaction(sync=True) as db:
            self._row(db, run_ids[0], "1")
            hashes = base.check_deletion(partial(self._list, db), run_ids, updated_before)
            db.executemany("INSERT OR IGNORE INTO deleted_keys VALUES (?)", zip(hashes))
            db.execute(
                "DELETE FROM runs WHERE id IN (SELECT value FROM json_each(?))",
                [json.dumps(run_ids)],
            )

    def was_deleted(self, key: str) -> bool:
        with self._reader.statement() as db:
            found = db.execute("SELECT 1 FROM deleted_keys WHERE hash = ?", [base.key_hash(key)])
            return bool(found.fetchall())

    def erasing(self, wait: bool) -> AbstractContextManager[None]:
        return self._wiper.erasing(wait)

    def close(self) -> None:
        self._close()


def _values(run_id: str, seq: int, lines: Sequence[bytes], position: Position) -> dict[str, Any]:
    """The values for a statement that stores `lines` from `seq` on."""
    values = position._asdict()
    values.update(
        id=run_id, seq=seq, end=seq + len(lines), now=time.time(), cost=as_text(position.cost)
    )
    return values


def _insert(db: sqlite3.Connection, run_id: str, seq: int, lines: Sequence[bytes]) -> None:
    """Add lines, several to a statement, since each statement hands the GIL to other threads."""
    for start in range(0, len(lines), _LINES_AT_ONCE):
        values: list[object] = []
        for i, line in enumerate(lines[start : start + _LINES_AT_ONCE], seq + start):
            values += i, crc32(line), line
        db.execute(_adding(len(values) // 3), (*values, run_id))


@cache
def _adding(lines: int) -> str:
    return _ADD_LINES.format(", ".join(["(?, ?, ?)"] * lines))


def _close(pid: int, *parts: SharedConnection | Owners | Wiper) -> None:
    for part in parts if os.getpid() == pid else ():
        part.close()


_COMPUTED = {
    "owned": "owner",
    "tags": "(SELECT json_group_object(name, value) FROM tags WHERE run = number)",
    "subject": "coalesce((SELECT subject FROM words WHERE run = number), '')",
    "forked_from": "(SELECT forked_from FROM words WHERE run = number)",
}
_COLUMNS = ", ".join(_COMPUTED.get(column, column) for column in COLUMNS)
_HAS_WORD = """(instr(words, {0}) OR instr(outcome, {0})
    OR instr(replace(words || outcome, ' ', ''), {0}) AND is_joined(words || outcome, {0}))"""
_ANY_TRIGRAM_BETWEEN = """(
    SELECT '(' || coalesce(group_concat('"' || replace(term, '"', '""') || '"', ' OR '), '""') || ')'
    FROM known_trigrams WHERE term BETWEEN {} AND {}
)"""
_MOST_TRIGRAMS = 64
_MOST_SHORT_WORDS = 2


class _Listing(Listing):
    """A `Listing` that steers SQLite's planner. A "+" before a column keeps it from that index."""

    RUNS = "runs"
    BY_LANE = "INDEXED BY runs_by_lane"
    PLACEHOLDER = ":{}"
    AMONG = "IN ({})"
    HAS_NO_OWNER = _HAS_NO_OWNER

    def statement(self) -> str:
        query, source, where, order = self.query, "runs", self.where(), self.order()
        limit = -1 if query.limit is None else query.limit
        page = f"LIMIT {self.value(limit)} OFFSET {self.value(query.offset)}"
        # A single letter is likely to be in the first rows.
        telling = [word for word in query.search if not (len(word) == 1 and "a" <= word <= "z")]
        if telling and order == "number DESC" and not query.is_narrow:
            # The newest runs and then the index give candidates in order, so a page ends the search.
            return f"""
                SELECT {_COLUMNS}, number AS place FROM runs NOT INDEXED
                WHERE number > {UPTO} AND {where}
                UNION ALL SELECT {_COLUMNS}, trigrams.rowid
                FROM trigrams CROSS JOIN runs ON number = trigrams.rowid
                WHERE {where} AND {self._may_have(telling)}
                ORDER BY place DESC {page}
            """
        if query.heads:
            source = "runs NOT INDEXED"
        elif query.is_free and not query.is_narrow:
            source = "runs INDEXED BY runs_running"
        elif self.is_for_a_callers_threads:
            source = "runs INDEXED BY turns_by_caller"
        elif query.is_last_turn and query.tags:
            # The first tag's index gives its runs newest first, so nobody else's are read.
            source, order = "tags AS first CROSS JOIN runs ON number = first.run", "first.run DESC"
            name, value = map(self.value, next(iter(query.tags.items())))
            where += f" AND first.name = {name} AND first.value = {value}"
        return f"SELECT {_COLUMNS} FROM {source} WHERE {where} ORDER BY {order} {page}"

    def comparison(self, filter: Filter) -> str:
        query, condition = self.query, super().comparison(filter)
        if filter.column == "graph" and query.due_by is None and not query.is_free:
            has_better = (
                query.statuses or query.is_narrow or (query.tags and not query.is_last_turn)
            )
            return f"+{condition}" if has_better else condition
        return f"+{condition}" if filter.column == "status" and query.threads else condition

    def is_one_of(self, column: str, values: Collection[str]) -> str:
        if column in ("status", "graph"):
            return f"{column} IN ({', '.join(map(self.value, values))})"
        # There may be more than a statement can have values.
        return f"{column} IN (SELECT value FROM json_each({self.value(json.dumps(list(values)))}))"

    def is_free(self) -> str:
        return f"+{super().is_free()}" if self.query.is_narrow else super().is_free()

    def has_tags(self) -> str:
        query, has_tag = (
            self.query,
            "number IN (SELECT run FROM tags WHERE name = {} AND value = {})",
        )
        # These runs are few, and those with a tag may be many.
        if query.is_last_turn or query.is_narrow or list(query.statuses) == ["running"]:
            has_tag = "(SELECT value FROM tags WHERE run = number AND name = {}) = {}"
        return every(has_tag.format(*map(self.value, tag)) for tag in query.tags.items())

    def has_words(self) -> str:
        # As cases, since so many ANDs would nest too deep.
        cases = (f"WHEN NOT {_HAS_WORD.format(self.value(w))} THEN 0" for w in self.query.search)
        return f"(SELECT CASE {' '.join(cases)} ELSE 1 END FROM words WHERE run = number)"

    def _may_have(self, words: Sequence[str]) -> str:
        """A condition on the index of trigrams, which every run that has these words meets."""
        trigrams = list(dict.fromkeys(w[i : i + 3] for w in words for i in range(len(w) - 2)))
        spread = trigrams[:: len(trigrams) // _MOST_TRIGRAMS + 1]
        parts = [self.value('"' + trigram.replace('"', '""') + '"') for trigram in spread]
        for short in [word for word in words if len(word) < 3][:_MOST_SHORT_WORDS]:
            ends = self.value(short), self.value(short + "\U0010ffff")
            parts.append(_ANY_TRIGRAM_BETWEEN.format(*ends))
        return "trigrams MATCH ({})".format(" || ' AND ' || ".join(parts))
