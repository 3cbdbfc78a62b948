"""The tables of a PostgreSQL store, and making or upgrading them when many processes start at once."""

from contextlib import suppress
from itertools import groupby
from operator import itemgetter
from typing import Any

import psycopg

from agentgraph.errors import StoreError
from agentgraph.stores.rows import cost_in, labels_in, standings_in
from agentgraph.stores.search import searchable

Connection = psycopg.Connection[tuple[Any, ...]]
SCHEMA_VERSION = 3
# Without spaces, so that words which a search writes together are found too.
INDEXED_TEXT = "replace(words || outcome, ' ', '')"
_SETUP_LOCK = int.from_bytes(b"agph")

# A new store is made in format 1 and upgraded like any other, so the two cannot differ.
_TABLES = """
CREATE TABLE agentgraph.store (id text NOT NULL, version integer NOT NULL);
INSERT INTO agentgraph.store VALUES (left(gen_random_uuid()::text, 8), 1);
CREATE TABLE agentgraph.runs (
    number bigint GENERATED ALWAYS AS IDENTITY PRIMARY KEY,
    id text COLLATE "C" NOT NULL UNIQUE,
    graph text NOT NULL,
    status text NOT NULL,
    node text,
    steps bigint NOT NULL,
    tokens bigint NOT NULL,
    created timestamptz NOT NULL DEFAULT now(),
    updated timestamptz NOT NULL DEFAULT now(),
    parent text COLLATE "C" REFERENCES agentgraph.runs (id),
    target text,
    events bigint NOT NULL,
    cancel_requested boolean NOT NULL DEFAULT false,
    owner bigint,                             -- the advisory lock that the owner holds while it lives
    token bigint NOT NULL DEFAULT 1,          -- the fence: it counts the claims
    claim uuid NOT NULL,                      -- lets a caller whose reply was lost know its own claim
    epoch bigint NOT NULL DEFAULT 0,          -- the highest that a scheduler has claimed with
    leased boolean NOT NULL DEFAULT false,    -- whether the last claim was a scheduler's
    scheduled boolean NOT NULL DEFAULT false  -- whether a scheduler is to go on with the run
) WITH (fillfactor = 80);
CREATE INDEX ON agentgraph.runs (status, number);
CREATE INDEX ON agentgraph.runs (graph, number);
CREATE INDEX ON agentgraph.runs (parent) WHERE parent IS NOT NULL;
CREATE TABLE agentgraph.events (
    run bigint NOT NULL REFERENCES agentgraph.runs (number) ON DELETE CASCADE,
    seq bigint NOT NULL,
    line bytea NOT NULL,
    PRIMARY KEY (run, seq)
);
"""
_TO_FORMAT_2 = """
ALTER TABLE agentgraph.runs
    ADD wakes_at double precision,  -- by the clocks of the clients, which set the deadlines
    ADD waits_for text,
    ADD mail bigint NOT NULL DEFAULT 0,
    ADD key text COLLATE "C",
    ADD thread text COLLATE "C",
    ADD turn bigint,
    ADD problem text;
CREATE INDEX ON agentgraph.runs (graph, wakes_at) WHERE wakes_at IS NOT NULL;
CREATE INDEX ON agentgraph.runs (key) WHERE key IS NOT NULL;
CREATE UNIQUE INDEX ON agentgraph.runs (thread, turn) WHERE thread IS NOT NULL;
CREATE TABLE agentgraph.labels (
    run bigint PRIMARY KEY REFERENCES agentgraph.runs (number) ON DELETE CASCADE,
    tags jsonb NOT NULL DEFAULT '{}',
    subject text NOT NULL,
    forked_from text,
    words text NOT NULL,
    outcome text NOT NULL
);
CREATE INDEX ON agentgraph.labels USING gin (tags jsonb_path_ops);
CREATE TABLE agentgraph.mail (
    run bigint NOT NULL REFERENCES agentgraph.runs (number) ON DELETE CASCADE,
    number bigint NOT NULL,
    line bytea NOT NULL,
    PRIMARY KEY (run, number)
);
UPDATE agentgraph.store SET version = 2;
"""
_TO_FORMAT_3 = """
ALTER TABLE agentgraph.runs
    ADD crashes integer NOT NULL DEFAULT 0,
    ADD mail_bytes bigint NOT NULL DEFAULT 0,
    ADD untold bigint;  -- set by a request that a scheduler has yet to hear of; each sets it higher
ALTER TABLE agentgraph.mail ADD bytes_so_far bigint NOT NULL DEFAULT 0;
UPDATE agentgraph.mail SET bytes_so_far = total FROM (
    SELECT run, number, sum(length(line)) OVER (PARTITION BY run ORDER BY number) AS total
    FROM agentgraph.mail
) AS sums WHERE (mail.run, mail.number) = (sums.run, sums.number);
UPDATE agentgraph.runs
SET mail_bytes = (SELECT max(bytes_so_far) FROM agentgraph.mail WHERE run = runs.number)
WHERE number IN (SELECT run FROM agentgraph.mail);
UPDATE agentgraph.runs SET cancel_requested = false
WHERE cancel_requested AND status IN ('done', 'failed', 'cancelled');
CREATE INDEX ON agentgraph.runs (graph, created, number) WHERE status = 'running';
CREATE INDEX ON agentgraph.runs (graph, untold) WHERE untold IS NOT NULL;
CREATE TABLE agentgraph.schedules (name text PRIMARY KEY, tick double precision NOT NULL);
CREATE TABLE agentgraph.deleted_keys (hash bigint PRIMARY KEY);
CREATE TABLE agentgraph.snapshots (
    run bigint PRIMARY KEY REFERENCES agentgraph.runs (number) ON DELETE CASCADE,
    seq bigint NOT NULL CHECK (seq >= 0),
    body bytea NOT NULL
);
CREATE TABLE agentgraph.read_keys (
    run bigint NOT NULL REFERENCES agentgraph.runs (number) ON DELETE CASCADE,
    key bytea NOT NULL,
    seq bigint NOT NULL,
    PRIMARY KEY (run, key)
);
ALTER TABLE agentgraph.runs
    ADD cost numeric DEFAULT 0,
    ADD in_doubt text,
    ADD in_flight text,
    ADD failed_calls text,
    ADD earlier_doubts text,
    ADD caller text COLLATE "C",
    ADD lane text COLLATE "C"
        GENERATED ALWAYS AS (coalesce(caller, '') || chr(1) || coalesce(thread, '')) STORED;
UPDATE agentgraph.runs SET caller = tags ->> 'caller' FROM agentgraph.labels
WHERE run = number AND tags ->> 'caller' IS NOT NULL;
CREATE INDEX ON agentgraph.runs (graph, lane, number) WHERE status = 'running';
CREATE INDEX ON agentgraph.runs (caller, graph, number) WHERE caller IS NOT NULL AND thread IS NOT NULL;
UPDATE agentgraph.store SET version = 3;
"""
_MAY_BE_AMISS = """
SELECT id FROM agentgraph.runs WHERE status <> 'done' OR problem IS NOT NULL
    OR number IN (SELECT run FROM agentgraph.events WHERE position('"effect_failed"' IN line) > 0)
ORDER BY number
"""
_LINES = """
SELECT line FROM agentgraph.events JOIN agentgraph.runs ON run = number WHERE id = %s ORDER BY seq
"""
# A turn of format 2 may have a copy of its thread's state in the place of a parent.
_HEIRS = """
SELECT id FROM agentgraph.runs WHERE parent = %(id)s UNION SELECT id FROM agentgraph.runs
WHERE (thread, turn) = (SELECT thread, turn + 1 FROM agentgraph.runs WHERE id = %(id)s)
"""
_ADD_LABELS = """
WITH noted AS (UPDATE agentgraph.runs SET problem = %s WHERE number = %s)
INSERT INTO agentgraph.labels (run, words, outcome, subject, forked_from) VALUES (%s, %s, %s, %s, %s)
"""


def prepare(connection: Connection, name: str) -> str:
    """Make the tables if need be, and give the id that tells this store from every other."""
    if not _has_tables(connection):
        with connection.transaction():
            # Even with IF NOT EXISTS, two that create at once collide.
            connection.execute("SELECT pg_advisory_xact_lock(%s)", [_SETUP_LOCK])
            if not _has_tables(connection):
                # An administrator may have made the schema for a user who could not.
                if not _finds(connection, "pg_namespace WHERE nspname = 'agentgraph'"):
                    connection.execute("CREATE SCHEMA agentgraph")
                connection.execute(_TABLES)
    rows = connection.execute("SELECT id, version FROM agentgraph.store").fetchall()
    if len(rows) != 1:
        raise StoreError(f"The store {name} is damaged. Restore it from a copy.")
    store_id, version = rows[0]
    if version > SCHEMA_VERSION:
        raise StoreError(
            f"The store {name} is in format {version}, newer than this agentgraph's "
            f"{SCHEMA_VERSION}. Upgrade agentgraph."
        )
    if version < SCHEMA_VERSION:
        _upgrade(connection)
    return str(store_id)


def _upgrade(connection: Connection) -> None:
    with connection.transaction():
        connection.execute("SET LOCAL idle_in_transaction_session_timeout = 0")
        connection.execute("SELECT pg_advisory_xact_lock(%s)", [_SETUP_LOCK])
        if _finds(connection, "agentgraph.store WHERE version = 1"):
            connection.execute(_TO_FORMAT_2)
            _add_labels(connection)
        if _finds(connection, "agentgraph.store WHERE version = 2"):
            connection.execute(_TO_FORMAT_3)
            _add_costs(connection)
            _add_standings(connection)
            _index_words(connection)


def _add_labels(connection: Connection) -> None:
    with connection.cursor("lines") as lines:
        lines.execute("SELECT run, line FROM agentgraph.events ORDER BY run, seq")
        for run, rows in groupby(lines, itemgetter(0)):
            *labels, problem = labels_in([line for _, line in rows])
            connection.execute(_ADD_LABELS, [problem, run, run, *labels])


def _add_costs(connection: Connection) -> None:
    with connection.cursor("charged") as lines:
        lines.execute(
            "SELECT run, line FROM agentgraph.events WHERE position('\"usage\"' IN line) > 0 ORDER BY run"
        )
        for run, rows in groupby(lines, itemgetter(0)):
            cost = cost_in(line for _, line in rows)
            connection.execute(
                "UPDATE agentgraph.runs SET cost = %s WHERE number = %s", [cost, run]
            )


def _add_standings(connection: Connection) -> None:
    standings = standings_in(
        [id for (id,) in connection.execute(_MAY_BE_AMISS)],
        lambda id: [line for (line,) in connection.execute(_LINES, [id])],
        lambda id: [heir for (heir,) in connection.execute(_HEIRS, {"id": id})],
    )
    connection.cursor().executemany(
        "UPDATE agentgraph.runs SET in_doubt = %s, in_flight = %s, failed_calls = %s,"
        " earlier_doubts = %s, waits_for = %s WHERE id = %s",
        standings,
    )


def _index_words(connection: Connection) -> None:
    """Index the text for search, if this user may add pg_trgm. Without it, search reads every row."""
    connection.execute("DROP INDEX IF EXISTS agentgraph.labels_expr_idx")  # that of format 2
    with connection.cursor("texts") as texts, connection.cursor() as updates:
        texts.execute("SELECT words, outcome, run FROM agentgraph.labels")
        while rows := texts.fetchmany(1000):
            plain = {(searchable(words), searchable(outcome), run) for words, outcome, run in rows}
            updates.executemany(
                "UPDATE agentgraph.labels SET words = %s, outcome = %s WHERE run = %s",
                plain - set(rows),
            )
    with suppress(psycopg.DatabaseError), connection.transaction():
        connection.execute("CREATE EXTENSION IF NOT EXISTS pg_trgm")
        connection.execute(
            f"CREATE INDEX ON agentgraph.labels USING gin ({INDEXED_TEXT} gin_trgm_ops)"
        )


def _has_tables(connection: Connection) -> bool:
    return _finds(connection, "pg_tables WHERE schemaname = 'agentgraph' AND tablename = 'store'")


def _finds(connection: Connection, rows: str) -> bool:
    return bool(connection.execute(f"SELECT 1 FROM {rows}").fetchall())
