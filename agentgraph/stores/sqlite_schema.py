"""The tables of a SQLite store, and making or upgrading them."""

import sqlite3
from decimal import Decimal
from itertools import groupby
from operator import itemgetter
from pathlib import Path

from filelock import FileLock

from agentgraph.errors import StoreError
from agentgraph.stores.rows import cost_in, labels_in, standings_in
from agentgraph.stores.search import searchable

APPLICATION_ID = int.from_bytes(b"agph")
SCHEMA_VERSION = 3

# A new store is made in format 1 and upgraded like any other, so the two cannot differ.
_FORMAT_1 = f"""
BEGIN IMMEDIATE;
CREATE TABLE runs (
    number INTEGER PRIMARY KEY,
    id TEXT NOT NULL UNIQUE,
    graph TEXT NOT NULL,
    status TEXT NOT NULL,
    node TEXT,
    steps INTEGER NOT NULL,
    tokens INTEGER NOT NULL,
    created REAL NOT NULL,
    updated REAL NOT NULL,
    parent TEXT REFERENCES runs (id),
    target TEXT,
    owner TEXT,
    token INTEGER NOT NULL DEFAULT 1,
    cancel_requested INTEGER NOT NULL DEFAULT 0,
    events INTEGER NOT NULL
);
CREATE INDEX runs_by_status ON runs (status);
CREATE INDEX runs_by_graph ON runs (graph);
CREATE INDEX runs_by_parent ON runs (parent);
CREATE TABLE events (
    run INTEGER NOT NULL REFERENCES runs (number) ON DELETE CASCADE,
    seq INTEGER NOT NULL,
    crc32 INTEGER NOT NULL,
    line TEXT NOT NULL,
    UNIQUE (run, seq)
);
PRAGMA application_id = {APPLICATION_ID};
PRAGMA user_version = 1;
COMMIT;
"""
_TO_FORMAT_2 = """
BEGIN IMMEDIATE;
ALTER TABLE runs ADD COLUMN scheduled INTEGER NOT NULL DEFAULT 0;
ALTER TABLE runs ADD COLUMN wakes_at REAL;
ALTER TABLE runs ADD COLUMN waits_for TEXT;
ALTER TABLE runs ADD COLUMN mail INTEGER NOT NULL DEFAULT 0;
ALTER TABLE runs ADD COLUMN key TEXT;
ALTER TABLE runs ADD COLUMN thread TEXT;
ALTER TABLE runs ADD COLUMN turn INTEGER;
ALTER TABLE runs ADD COLUMN problem TEXT;
CREATE INDEX runs_by_waking ON runs (graph, wakes_at) WHERE wakes_at NOT NULL;
CREATE INDEX runs_by_key ON runs (key) WHERE key NOT NULL;
CREATE UNIQUE INDEX runs_by_turn ON runs (thread, turn) WHERE thread NOT NULL;
CREATE TABLE tags (
    run INTEGER NOT NULL REFERENCES runs (number) ON DELETE CASCADE,
    name TEXT NOT NULL,
    value TEXT NOT NULL,
    PRIMARY KEY (run, name)
) WITHOUT ROWID;
CREATE INDEX tags_by_value ON tags (name, value);
CREATE TABLE words (
    run INTEGER PRIMARY KEY REFERENCES runs (number) ON DELETE CASCADE,
    subject TEXT NOT NULL,
    forked_from TEXT,
    words TEXT NOT NULL,
    outcome TEXT NOT NULL
);
-- Which runs have each three characters. It holds no text, and no order from which to rebuild one.
CREATE VIRTUAL TABLE trigrams USING fts5 (
    text, content = '', detail = none, columnsize = 0, tokenize = 'trigram case_sensitive 1'
);
CREATE VIRTUAL TABLE known_trigrams USING fts5vocab (trigrams, row);
-- With the space after its last line break, each character of a text begins a trigram.
CREATE TRIGGER words_added AFTER INSERT ON words BEGIN
    INSERT INTO trigrams (rowid, text) VALUES (new.run, new.words || new.outcome || ' ');
END;
CREATE TRIGGER words_changed AFTER UPDATE ON words BEGIN
    INSERT INTO trigrams (trigrams, rowid, text)
    VALUES ('delete', old.run, old.words || old.outcome || ' ');
    INSERT INTO trigrams (rowid, text) VALUES (new.run, new.words || new.outcome || ' ');
END;
CREATE TRIGGER words_deleted AFTER DELETE ON words BEGIN
    INSERT INTO trigrams (trigrams, rowid, text)
    VALUES ('delete', old.run, old.words || old.outcome || ' ');
END;
CREATE TABLE mail (
    run INTEGER NOT NULL REFERENCES runs (number) ON DELETE CASCADE,
    number INTEGER NOT NULL,
    line BLOB NOT NULL,
    UNIQUE (run, number)
);
PRAGMA user_version = 2;
"""
# Without spaces, so that words which a search writes together are found too.
_INDEXED = "replace({0}.words || {0}.outcome, ' ', '') || ' '"
_INDEX = f"INSERT INTO trigrams (rowid, text) VALUES (new.run, {_INDEXED.format('new')})"
_UNINDEX = f"""INSERT INTO trigrams (trigrams, rowid, text)
VALUES ('delete', old.run, {_INDEXED.format("old")})"""
_INDEX_ALL = f"INSERT INTO trigrams (rowid, text) SELECT run, {_INDEXED.format('words')} FROM words"
UPTO = "(SELECT upto FROM trigrams_done)"
_TO_FORMAT_3 = f"""
BEGIN IMMEDIATE;
ALTER TABLE runs ADD COLUMN crashes INTEGER NOT NULL DEFAULT 0;
ALTER TABLE runs ADD COLUMN mail_bytes INTEGER NOT NULL DEFAULT 0;
ALTER TABLE mail ADD COLUMN bytes_so_far INTEGER NOT NULL DEFAULT 0;
UPDATE mail SET bytes_so_far = total FROM (
    SELECT rowid AS place, sum(length(line)) OVER (PARTITION BY run ORDER BY number) AS total FROM mail
) WHERE mail.rowid = place;
UPDATE runs SET mail_bytes = (SELECT max(bytes_so_far) FROM mail WHERE run = runs.number)
WHERE number IN (SELECT run FROM mail);
UPDATE runs SET cancel_requested = 0
WHERE cancel_requested AND status IN ('done', 'failed', 'cancelled');
CREATE INDEX runs_running ON runs (graph) WHERE status = 'running';
CREATE TABLE schedules (name TEXT PRIMARY KEY, tick REAL NOT NULL) WITHOUT ROWID;
CREATE TABLE deleted_keys (hash INTEGER PRIMARY KEY);
CREATE TABLE snapshots (
    run INTEGER PRIMARY KEY REFERENCES runs (number) ON DELETE CASCADE,
    seq INTEGER NOT NULL CHECK (seq >= 0),
    body BLOB NOT NULL
);
CREATE TABLE read_keys (
    run INTEGER NOT NULL REFERENCES runs (number) ON DELETE CASCADE,
    key BLOB NOT NULL,
    seq INTEGER NOT NULL,
    PRIMARY KEY (run, key)
) WITHOUT ROWID;
ALTER TABLE runs ADD COLUMN cost TEXT DEFAULT '0';
ALTER TABLE runs ADD COLUMN caller TEXT;
ALTER TABLE runs ADD COLUMN in_doubt TEXT;
ALTER TABLE runs ADD COLUMN in_flight TEXT;
ALTER TABLE runs ADD COLUMN failed_calls TEXT;
ALTER TABLE runs ADD COLUMN earlier_doubts TEXT;
UPDATE runs SET caller = value FROM tags WHERE run = number AND name = 'caller';
ALTER TABLE runs ADD COLUMN lane TEXT AS (coalesce(caller, '') || char(1) || coalesce(thread, ''));
CREATE INDEX runs_by_lane ON runs (graph, lane) WHERE status = 'running';
CREATE INDEX turns_by_caller ON runs (caller, graph) WHERE caller NOT NULL AND thread NOT NULL;
DROP TRIGGER words_added;
DROP TRIGGER words_changed;
DROP TRIGGER words_deleted;
UPDATE words SET words = searchable(words), outcome = searchable(outcome);
INSERT INTO trigrams (trigrams) VALUES ('delete-all');
{_INDEX_ALL};
-- Runs are indexed 32 at a time, and late, when most have their outcome.
-- A search reads the words of those past `upto` one by one.
CREATE TABLE trigrams_done (upto INTEGER NOT NULL);
INSERT INTO trigrams_done SELECT coalesce(max(run), 0) FROM words;
CREATE TRIGGER words_pile_up AFTER INSERT ON words WHEN new.run >= {UPTO} + 96 BEGIN
    {_INDEX_ALL} WHERE run > {UPTO} AND run <= new.run - 64;
    UPDATE trigrams_done SET upto = new.run - 64;
END;
-- A new run may get the number of one that was deleted.
CREATE TRIGGER words_added AFTER INSERT ON words WHEN new.run <= {UPTO} BEGIN {_INDEX}; END;
CREATE TRIGGER words_changed AFTER UPDATE ON words WHEN new.run <= {UPTO}
BEGIN {_UNINDEX}; {_INDEX}; END;
CREATE TRIGGER words_deleted AFTER DELETE ON words WHEN old.run <= {UPTO} BEGIN {_UNINDEX}; END;
PRAGMA user_version = 3;
"""

ADD_WORDS = "INSERT INTO words (run, words, outcome, subject, forked_from) VALUES (?, ?, ?, ?, ?)"

_MAY_BE_AMISS = """
SELECT id FROM runs WHERE status <> 'done' OR problem NOT NULL
    OR number IN (SELECT run FROM events WHERE instr(line, '"effect_failed"'))
ORDER BY number
"""
_LINES = "SELECT CAST(line AS BLOB) FROM events JOIN runs ON run = number WHERE id = ? ORDER BY seq"
# A turn of format 2 may have a copy of its thread's state in the place of a parent.
_HEIRS = """
SELECT id FROM runs WHERE parent = ?1 UNION SELECT id FROM runs
WHERE (thread, turn) = (SELECT thread, turn + 1 FROM runs WHERE id = ?1)
"""


def prepare(db: sqlite3.Connection, path: Path, locks: Path) -> None:
    """Make or upgrade the tables, if need be."""
    version = _version(db, path)
    locks.mkdir(mode=0o700, exist_ok=True)
    # A copy that was restored from a backup has lost its WAL mode.
    if version < SCHEMA_VERSION or db.execute("PRAGMA journal_mode").fetchone()[0] != "wal":
        # Two processes that switch to WAL at once fail without waiting for each other.
        with FileLock(locks / "setup.lock", mode=0o600):
            if not (version := _version(db, path)):
                path.chmod(0o600)
            db.executescript("PRAGMA journal_mode = WAL; PRAGMA wal_autocheckpoint = 0;")
            if version < 1:
                db.executescript(_FORMAT_1)
            if version < 2:
                _upgrade_to_2(db)
            if version < 3:
                _upgrade_to_3(db)


def _upgrade_to_2(db: sqlite3.Connection) -> None:
    with db:
        db.executescript(_TO_FORMAT_2)
        for (run,) in db.execute("SELECT number FROM runs").fetchall():
            rows = db.execute(
                "SELECT CAST(line AS BLOB) FROM events WHERE run = ? ORDER BY seq", [run]
            )
            *labels, problem = labels_in([line for (line,) in rows])
            db.execute(ADD_WORDS, (run, *labels))
            db.execute("UPDATE runs SET problem = ? WHERE number = ?", (problem, run))


def _upgrade_to_3(db: sqlite3.Connection) -> None:
    db.create_function("searchable", 1, searchable)
    with db:
        db.executescript(_TO_FORMAT_3)
        charged = db.execute(
            "SELECT run, CAST(line AS BLOB) FROM events WHERE instr(line, '\"usage\"') ORDER BY run"
        )
        for run, rows in groupby(charged, itemgetter(0)):
            cost = as_text(cost_in(line for _, line in rows))
            db.execute("UPDATE runs SET cost = ? WHERE number = ?", (cost, run))
        standings = standings_in(
            [id for (id,) in db.execute(_MAY_BE_AMISS)],
            lambda id: [line for (line,) in db.execute(_LINES, [id])],
            lambda id: [heir for (heir,) in db.execute(_HEIRS, [id])],
        )
        db.executemany(
            "UPDATE runs SET in_doubt = ?, in_flight = ?, failed_calls = ?, earlier_doubts = ?,"
            " waits_for = ? WHERE id = ?",
            standings,
        )


def as_text(cost: Decimal | None) -> str | None:
    """A cost as it is stored, since SQLite's numbers would lose digits."""
    return None if cost is None else str(cost)


def _version(db: sqlite3.Connection, path: Path) -> int:
    """The store's format, or 0 for a blank file."""
    application, version, tables = db.execute(
        "SELECT application_id, user_version, (SELECT count(*) FROM sqlite_schema)"
        " FROM pragma_application_id, pragma_user_version"
    ).fetchone()
    if not (application or version or tables):
        return 0
    if application != APPLICATION_ID:
        raise StoreError(f"{path} is another program's database, not a store. Choose another file.")
    if version > SCHEMA_VERSION:
        raise StoreError(
            f"The store {path} is in format {version}, newer than this agentgraph's "
            f"{SCHEMA_VERSION}. Upgrade agentgraph."
        )
    return int(version)
