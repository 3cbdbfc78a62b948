"""The tables of a PostgreSQL store, and making them when many processes start at once."""

from agentgraph.errors import StoreError
from agentgraph.stores.postgres_server import Connection

SCHEMA_VERSION = 1
_SETUP_LOCK = int.from_bytes(b"agph")

_TABLES = f"""
CREATE TABLE agentgraph.store (id text NOT NULL, version integer NOT NULL);
INSERT INTO agentgraph.store VALUES (left(gen_random_uuid()::text, 8), {SCHEMA_VERSION});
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
    return str(store_id)


def _has_tables(connection: Connection) -> bool:
    return _finds(connection, "pg_tables WHERE schemaname = 'agentgraph' AND tablename = 'store'")


def _finds(connection: Connection, rows: str) -> bool:
    return bool(connection.execute(f"SELECT 1 FROM {rows}").fetchall())
