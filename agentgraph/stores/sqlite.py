"""Journals in a SQLite file, which any number of processes on one machine may share."""

from __future__ import annotations

import json
import os
import sqlite3
import threading
import time
import weakref
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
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
from agentgraph.stores.sqlite_connection import Owners, Ownership, SharedConnection, Wiper
from agentgraph.stores.sqlite_schema import ADD_WORDS, UPTO, as_text

_UPDATE_COUNTS = (
    "UPDATE runs SET node = ?, steps = ?, tokens = ?, cost = ?, in_doubt = ?, in_flight = ?,"
    " crashes = crashes * NOT ?,"
    " scheduled = coalesce(?, scheduled), updated = ?, events = max(events, ?)"
)
_FAST_APPEND = (
    f"{_UPDATE_COUNTS} WHERE id = ? AND token = ? AND events = ?"
    " AND +status = 'running' AND owner NOT NULL AND NOT cancel_requested AND mail <= ?"
)
_WAKE = f"wakes_at = iif(status IN {AT_REST}, min(coalesce(wakes_at, :now), :now), NULL)"
_ADD_LINES = """
INSERT OR IGNORE INTO events SELECT number, column1, column2, CAST(column3 AS TEXT)
FROM runs CROSS JOIN (VALUES {}) WHERE id = ?
"""
_LINES_AT_ONCE = 16
_ADD_RUN = """
INSERT INTO runs (
    id, graph, parent, events, owner, created, updated, key, thread, turn, caller,
    status, node, steps, tokens, cost, wakes_at, waits_for, mail, problem, scheduled,
    in_doubt, in_flight, failed_calls, earlier_doubts
) VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?)
"""
_OBSTACLES = """
SELECT EXISTS (SELECT 1 FROM runs WHERE id = ?1 OR thread = ?2 AND turn = ?3),
    EXISTS (SELECT 1 FROM runs WHERE thread = ?2 AND turn = ?3 - 1),
    EXISTS (SELECT 1 FROM runs WHERE id = ?4)
"""


class SqliteBackend:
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
        self._claims: dict[str, int] = {}
        self._claims_lock = threading.RLock()
        self._ownership = partial(Ownership, self._owners, self._claims)
        # Set once, since a new function makes SQLite compile all its statements again.
        self._reader.db.create_function("is_owned", 2, is_owned := self._ownership())
        self._is_owned = is_owned
        self._close = weakref.finalize(
            self, _close, os.getpid(), self._wiper, self._reader, self._writer, self._owners
        )

    def _row(self, db: sqlite3.Connection, run_id: str, columns: str) -> Any:
        row = db.execute(f"SELECT {columns} FROM runs WHERE id = ?", (run_id,)).fetchone()
        if row is None:
            raise base.missing(run_id, self.name)
        return row

    @contextmanager
    def _claiming(self, run_id: str) -> Iterator[Callable[[int], int]]:
        """Remember a claim as this store's before it is committed, and forget it if that fails."""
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
            now, owner = time.time(), None if position.scheduled else self._owners.enrol()
            names = labels.key, labels.thread, labels.turn, labels.tags.get(CALLER)
            counts = position.node, position.steps, position.tokens, as_text(position.cost)
            waits = position.wakes_at, position.waits_for, position.mail
            standing = position.status, *counts, *waits, position.problem, bool(position.scheduled)
            risks = position.failed_calls, position.earlier_doubts
            doubts = position.in_doubt, position.in_flight, *risks
            number = db.execute(
                _ADD_RUN,
                (run_id, graph, parent, len(lines), owner, now, now, *names, *standing, *doubts),
            ).lastrowid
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
        with self._claiming(run_id) as note, self._writer.transaction() as db:
            create(db)
            return note(1)

    def last_tick(self, schedule: str, now: float) -> float:
        with self._writer.transaction() as db:
            db.execute("INSERT OR IGNORE INTO schedules VALUES (?, ?)", (schedule, now))
            (tick,) = db.execute("SELECT tick FROM schedules WHERE name = ?", [schedule]).fetchone()
            return float(tick)

    def claim(self, run_id: str, for_workers: bool = False) -> int:
        with self._claiming(run_id) as note, self._writer.transaction() as db:
            owner, last_token = self._row(db, run_id, "owner, token")
            if self._ownership()(run_id, owner):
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
            now, has_moved = time.time(), stops or position.has_moved
            counts = position.node, position.steps, position.tokens, as_text(position.cost)
            doubts = position.in_doubt, position.in_flight
            move = (*counts, *doubts, has_moved, position.scheduled, now, seq + len(lines))
            # The usual write, by the owner of a run that goes on, needs no look at its row first.
            expected = run_id, token, seq, position.mail
            if not stops and db.execute(_FAST_APPEND, move + expected).rowcount:
                _insert(db, run_id, seq, lines)
                return None
            number, status, owner, held, stored, cancel, mail = self._row(
                db, run_id, "number, status, owner, token, events, cancel_requested, mail"
            )
            if owner is None or held != token or seq > stored:
                raise base.fenced(run_id)
            _insert(db, run_id, seq, lines)
            db.execute(f"{_UPDATE_COUNTS} WHERE number = ?", (*move, number))
            cancel = cancel and position.status not in ENDED
            # Apart, since naming these columns at all rewrites their indexes.
            if status != "running" or stops:
                is_due = (cancel or mail > position.mail) and position.status in AT_REST
                wakes_at = now if is_due else position.wakes_at
                db.execute(
                    "UPDATE runs SET status = ?, owner = ?, wakes_at = ?, waits_for = ?,"
                    " problem = ?, failed_calls = ?, earlier_doubts = ?, cancel_requested = ?"
                    " WHERE number = ?",
                    (
                        position.status,
                        None if stops else owner,
                        wakes_at,
                        position.waits_for,
                        position.problem,
                        position.failed_calls,
                        position.earlier_doubts,
                        cancel,
                        number,
                    ),
                )
                db.execute(
                    "UPDATE words SET outcome = :outcome WHERE run = :run AND outcome <> :outcome",
                    {"outcome": position.outcome, "run": number},
                )
            return "cancel" if cancel else "mail" if mail > position.mail else None

        stops = position.status != "running"
        news = self._writer.write(append, sync)
        if stops:
            self._forget(run_id, token)
        return news

    def release(self, run_id: str, token: int) -> None:
        self._forget(run_id, token)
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

    def read_chain(self, run_id: str) -> dict[str, list[bytes]]:
        return {}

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
        is_owned = self._is_owned.anew() if db is self._reader.db else self._ownership()
        return [info_of(row, is_owned) for row in db.execute(*listing(query)).fetchall()]

    def count_free(self, graph: str) -> int:
        with self._reader.statement() as db:
            self._is_owned.anew()
            counting = (
                f"SELECT count(*) FROM runs INDEXED BY runs_running WHERE graph = ? AND {_IS_FREE}"
            )
            return int(db.execute(counting, [graph]).fetchone()[0])

    def graphs(self) -> list[str]:
        with self._reader.transaction("DEFERRED") as db:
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
_HAS_WORD = """(instr(words, ?) OR instr(outcome, ?)
    OR instr(replace(words || outcome, ' ', ''), ?) AND is_joined(words || outcome, ?))"""
_ANY_THAT_BEGINS_SO = """(
    SELECT '(' || coalesce(group_concat('"' || replace(term, '"', '""') || '"', ' OR '), '""') || ')'
    FROM known_trigrams WHERE term BETWEEN ? AND ?
)"""
_MOST_TRIGRAMS = 64
_MOST_SHORT_WORDS = 2
_IS_FREE = "status = 'running' AND (owner IS NULL OR NOT is_owned(id, owner))"
_FIRST = """(
    SELECT number FROM runs AS r INDEXED BY runs_by_lane WHERE {} ORDER BY lane, number LIMIT 1
)"""
_FIRST_PAST = _FIRST.format(f"graph = ? AND {_IS_FREE} AND lane > {{}}")
_HEADS = f"""number IN (
    WITH RECURSIVE heads (head) AS (
        SELECT {_FIRST_PAST.format("?")}
        UNION ALL SELECT {_FIRST_PAST} FROM heads CROSS JOIN runs AS last ON last.number = head LIMIT ?
    ) SELECT head FROM heads
)"""
_IS_NEXT = "(thread IS NULL OR number = {})".format(
    _FIRST.format("graph = runs.graph AND status = 'running' AND lane = runs.lane")
)


def listing(query: Query) -> tuple[str, list[object]]:
    """Make the SELECT statement for a query, and its values."""
    source, order, conditions = "runs", query.order, _conditions(query)
    # A single letter is likely to be in the first rows.
    telling = [word for word in query.search if not (len(word) == 1 and "a" <= word <= "z")]
    if telling and order == "number DESC" and not query.is_narrow:
        return _search(query, conditions, telling)
    if query.heads:
        source, (after, per_caller) = "runs NOT INDEXED", query.heads
        heads = _HEADS.format("coalesce(last.caller, '') || char(2)" if per_caller else "last.lane")
        conditions = [(heads, [query.graph, after, query.graph, query.limit])]
    elif query.is_free and not query.is_narrow:
        source = "runs INDEXED BY runs_running"
    elif query.is_last_turn and query.graph and CALLER in query.tags:
        source = "runs INDEXED BY turns_by_caller"
        conditions.append(("caller = ? AND thread NOT NULL", [query.tags[CALLER]]))
    elif query.is_last_turn and query.tags:
        # The first tag's index gives its runs newest first, so nobody else's are read.
        source, order = "tags AS first CROSS JOIN runs ON number = first.run", "first.run DESC"
        conditions.append(("first.name = ? AND first.value = ?", next(iter(query.tags.items()))))
    where, values = _where(conditions)
    return (
        f"SELECT {_COLUMNS} FROM {source} WHERE {where} ORDER BY {order} LIMIT ? OFFSET ?",
        [*values, *_page(query)],
    )


def _search(
    query: Query, conditions: list[tuple[str, Sequence[object]]], words: Sequence[str]
) -> tuple[str, list[object]]:
    """The newest runs and then the index give candidates newest first, so a page ends the search."""
    where, values = _where(conditions)
    match, terms = _candidates(words)
    return (
        f"""
        SELECT {_COLUMNS}, number AS place FROM runs NOT INDEXED
        WHERE number > {UPTO} AND {where}
        UNION ALL SELECT {_COLUMNS}, trigrams.rowid
        FROM trigrams CROSS JOIN runs ON number = trigrams.rowid WHERE {where} AND {match}
        ORDER BY place DESC LIMIT ? OFFSET ?
        """,
        [*values, *values, *terms, *_page(query)],
    )


def _where(conditions: list[tuple[str, Sequence[object]]]) -> tuple[str, list[object]]:
    where = " AND ".join([sql for sql, _ in conditions]) or "TRUE"
    return where, [value for _, group in conditions for value in group]


def _page(query: Query) -> tuple[int, int]:
    return -1 if query.limit is None else query.limit, query.offset


def _conditions(query: Query) -> list[tuple[str, Sequence[object]]]:
    conditions = [_comparison(filter, query) for filter in query.filters]
    tagged = "number IN (SELECT run FROM tags WHERE name = ? AND value = ?)"
    # These runs are few, and those with a tag may be many.
    if query.is_last_turn or query.is_narrow or list(query.statuses) == ["running"]:
        tagged = "(SELECT value FROM tags WHERE run = number AND name = ?) = ?"
    conditions += ((tagged, tag) for tag in query.tags.items())
    if query.is_last_turn:
        last = "turn = (SELECT max(turn) FROM runs AS r WHERE r.thread = runs.thread)"
        conditions.append((last, []))
    if query.is_free:
        conditions.append((f"+{_IS_FREE}" if query.is_narrow else _IS_FREE, []))
    if query.is_next:
        conditions.append((_IS_NEXT, []))
    if query.is_risky:
        conditions.append((base.IS_RISKY, []))
    if query.is_leaf:
        conditions.append((base.IS_LEAF.format(runs="runs"), []))
    if query.search:
        each = f"WHEN NOT {_HAS_WORD} THEN 0 " * len(query.search)  # so many ANDs nest too deep
        words = [word for word in query.search for _ in range(_HAS_WORD.count("?"))]
        conditions.append((f"(SELECT CASE {each} ELSE 1 END FROM words WHERE run = number)", words))
    return conditions


def _comparison(filter: Filter, query: Query) -> tuple[str, Sequence[object]]:
    column, operator, value = filter
    has_better_index = query.statuses or query.is_narrow or (query.tags and not query.is_last_turn)
    if column == "graph" and has_better_index and query.due_by is None and not query.is_free:
        column = "+graph"  # which keeps SQLite from walking all of the graph's runs
    if column == "status" and query.threads:
        column = "+status"
    if operator != "in":
        return f"{column} {operator} ?", [value]
    if column in ("id", "parent", "thread"):  # there may be more than a statement can have values
        return f"{column} IN (SELECT value FROM json_each(?))", [json.dumps(list(value))]
    return f"{column} IN ({', '.join('?' * len(value))})", value


def _candidates(words: Sequence[str]) -> tuple[str, Sequence[object]]:
    """A condition on the index, which every run that has these words meets."""
    trigrams = list(dict.fromkeys(w[i : i + 3] for w in words for i in range(len(w) - 2)))
    spread = trigrams[:: len(trigrams) // _MOST_TRIGRAMS + 1]
    parts, values = ["?"] * len(spread), ['"' + t.replace('"', '""') + '"' for t in spread]
    for short in [word for word in words if len(word) < 3][:_MOST_SHORT_WORDS]:
        parts.append(_ANY_THAT_BEGINS_SO)
        values += short, short + "\U0010ffff"
    return "trigrams MATCH ({})".format(" || ' AND ' || ".join(parts)), values


def info_of(row: Sequence[Any], is_owned: Callable[[str, str | None], bool]) -> RunInfo:
    """Make a `RunInfo` from a row of `listing`."""
    values = dict(zip(COLUMNS, row, strict=False))
    owner = values["owned"]
    values["owned"] = is_owned(values["id"], owner)
    values["crashes"] += owner is not None and not values["owned"]
    values["scheduled"], values["tags"] = bool(values["scheduled"]), from_json(values["tags"])
    values["cost"] = values["cost"] and Decimal(values["cost"])
    return RunInfo(**values)
