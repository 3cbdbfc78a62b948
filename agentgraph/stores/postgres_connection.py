"""Talking to a PostgreSQL server that may go away: the pool, retries, errors, and who is alive."""

from __future__ import annotations

import os
import re
import secrets
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from math import inf
from typing import Any, TypeVar
from uuid import UUID

import psycopg
from psycopg.conninfo import conninfo_to_dict
from psycopg_pool import ConnectionPool
from tenacity import (
    Retrying,
    retry_if_exception,
    retry_if_exception_type,
    stop_when_event_set,
    wait_fixed,
    wait_random_exponential,
)

from agentgraph.errors import StoreError
from agentgraph.stores import base
from agentgraph.stores.base import (
    UnreachableError,
)
from agentgraph.stores.postgres_schema import Connection
from agentgraph.support.secrets import without_password

Rows = list[tuple[Any, ...]]
Values = Mapping[str, Any]
T = TypeVar("T")
POOL_SIZE = 8
PATIENCE_SECONDS, _IMPATIENT_SECONDS, _TRY_SECONDS = 60.0, 2.0, 0.1

# A machine that loses power closes no socket, so both ends probe. They give up after about 10 s.
_CLIENT_DEFAULTS = {
    "fallback_application_name": "agentgraph",
    "connect_timeout": "10",
    "keepalives_idle": "4",
    "keepalives_interval": "2",
    "keepalives_count": "3",
    "tcp_user_timeout": "10000",
}
_SESSION = """
SET tcp_keepalives_idle = 4;
SET tcp_keepalives_interval = 2;
SET tcp_keepalives_count = 3;
SET tcp_user_timeout = 10000;
SET idle_in_transaction_session_timeout = 10000;
SET default_transaction_isolation = 'read committed';
SELECT set_config('synchronous_commit', 'on', false) WHERE current_setting('synchronous_commit') = 'off'
"""
# The SQLSTATEs of a lost connection, a deadlock, too many clients, and a server going down or up.
_PASSING = ("08", "40", "53300", "57P")
_ADVICE = {
    "53100": "Free some space on the server, then recover the run",
    "42501": "Grant this user the schema agentgraph, or the right to create it",
    "42P07": "Another program uses the schema agentgraph, so choose another database",
    "23503": "A run that this one builds on was deleted meanwhile",
    "25006": "Name the primary server, not a replica",
}


class Server:
    """A pool of connections, on which every write but a deletion is one statement.

    So a client that freezes holds no row lock that would keep another from taking its runs over.
    """

    def __init__(self, url: str) -> None:
        self.name = without_password(url)
        self._settings = _CLIENT_DEFAULTS | _parse(url) | {"client_encoding": "utf8"}
        self._pid = os.getpid()
        self._outage: str | None = None  # what the last caller that gave up was told
        self._trying = threading.Lock()
        self._pool = ConnectionPool(
            kwargs={**self._settings, "autocommit": True},
            configure=_configure,
            min_size=1,
            max_size=POOL_SIZE,
            open=False,
            # Short, so that the pool's own back-off never outgrows the retries in `query`.
            timeout=2,
            reconnect_timeout=1,
            name="agentgraph",
        )

    def connect(self) -> Connection:
        """A connection outside the pool."""
        settings: dict[str, Any] = self._settings
        connection = psycopg.connect(autocommit=True, **settings)
        try:
            _configure(connection)
        except BaseException:
            connection.close()
            raise
        return connection

    def open(self) -> None:
        """Start the pool."""
        self._pool.open()

    def query(self, statement: str, values: Values, *, patient: bool = True) -> Rows:
        """The rows of a statement, which must be safe to repeat: a reply can be lost after a commit."""
        return self.use(lambda connection: fetch(connection, statement, values), patient=patient)

    def use(self, work: Callable[[Connection], T], *, patient: bool = True) -> T:
        """Do `work` on a connection of the pool, and again if that is lost."""

        def once() -> T:
            with self._pool.connection() as connection:
                result = work(connection)
            self._outage = None
            return result

        def may_retry(error: BaseException) -> bool:
            return _may_pass(error) and not self._pool.closed and time.monotonic() < deadline

        self.check_usable()
        deadline = time.monotonic() + (_patience() if patient else 0)
        # In an outage, one impatient caller at a time tries, and the others are refused at once.
        outage = self._outage if base.is_impatient.get() else None
        if outage and not self._trying.acquire(timeout=_TRY_SECONDS):
            raise UnreachableError(outage)
        try:
            try:  # the first try is bare, since a policy costs a fifth of a statement
                return once()
            except psycopg.Error as error:
                if not may_retry(error):
                    raise
            wait = wait_random_exponential(0.01, max=0.5)
            return Retrying(retry=retry_if_exception(may_retry), wait=wait)(once)
        except psycopg.Error as error:
            explained = self.explain(error)
            self._outage = str(explained) if _may_pass(error) else None
            raise explained from None
        finally:
            if outage:
                self._trying.release()

    def check_usable(self) -> None:
        """Refuse a store that is closed, or belongs to another process."""
        if not self.is_ours:
            raise StoreError(
                f"The store {self.name} was opened before a fork. Open it in each process."
            )
        if self._pool.closed:
            raise StoreError(f"The store {self.name} is closed. Use it inside its `with` block.")

    @property
    def is_ours(self) -> bool:
        """Whether this process made the connections."""
        return os.getpid() == self._pid

    def explain(self, error: psycopg.Error) -> StoreError:
        """Turn an error of psycopg's into one that names the cause and the fix."""
        reason = " ".join(str(error).partition("\n")[0].split()).rstrip(".")
        if _may_pass(error):
            return UnreachableError(
                f"The store {self.name} cannot be reached ({reason}). Check that the server is up "
                "and that the URL and password are right, then try again or recover the run."
            )
        advice = _ADVICE.get(error.sqlstate or "", "See the server's log")
        return StoreError(f"The store {self.name} cannot be used ({reason}). {advice}.")

    def close(self) -> None:
        """Close the pool."""
        self._pool.close(timeout=1)


def fetch(connection: Connection, statement: str, values: Values, plans_anew: bool = False) -> Rows:
    """The rows of a statement. With `plans_anew`, its plan is made for these very values."""
    cursor = connection.execute(
        statement, values, prepare=False if plans_anew else None, binary=True
    )
    return [] if cursor.rownumber is None else cursor.fetchall()


def _patience() -> float:
    return _IMPATIENT_SECONDS if base.is_impatient.get() else PATIENCE_SECONDS


def _configure(connection: Connection) -> None:
    connection.execute(_SESSION)


def _may_pass(error: BaseException) -> bool:
    return isinstance(error, psycopg.OperationalError) and (
        error.sqlstate is None or error.sqlstate.startswith(_PASSING)
    )


def _parse(url: str) -> dict[str, Any]:
    # The messages quote nothing: in a URL that is misread, any part may be a piece of the password.
    problem = StoreError(
        "The store's URL is not valid. Write postgresql://USER:PASSWORD@HOST:PORT/DATABASE, "
        "and percent-encode any @ / % & or space within a part."
    )
    if not re.fullmatch(r"\w+://([^@/\s]*@)?[^@\s]*", url):
        raise problem
    try:
        return conninfo_to_dict(url)
    except (psycopg.Error, UnicodeError):
        pass
    raise problem


# For a row of `runs`. The lock can be had only when the session that held it is gone.
IS_FREE = "(owner IS NULL OR owner <> %(me)s AND pg_try_advisory_xact_lock_shared(owner))"
_RELEASE = """
UPDATE agentgraph.runs SET owner = NULL, crashes = 0
WHERE id = %(id)s AND claim = %(claim)s AND owner IS NOT NULL
"""
_ABSENT = f"""
SELECT DISTINCT owner FROM agentgraph.runs WHERE id = ANY(%(ids)s) AND owner IS NOT NULL AND {IS_FREE}
"""
# It looks 20 times a second. As one statement, it begins anew if the server restarts meanwhile.
_COMES_BACK = """
SELECT 1 FROM generate_series(1, ceil(20 * greatest(
    %(seconds)s, %(after_outage)s - date_part('epoch', now() - pg_postmaster_start_time())
))::integer)
WHERE CASE WHEN pg_try_advisory_lock_shared(%(owner)s)
    THEN pg_advisory_unlock_shared(%(owner)s) AND pg_sleep(0.05) IS NULL ELSE true END
LIMIT 1
"""
_FREE_ITS_RUNS = f"""
UPDATE agentgraph.runs SET owner = NULL, crashes = crashes + 1
WHERE owner = %(owner)s AND (id = ANY(%(ids)s) OR status = 'running') AND {IS_FREE}
"""
_TICK_SECONDS = 0.25
# How long an owner gets to take its lock again. After an outage it may first wait out a timeout.
_RETURN_SECONDS, _RETURN_AFTER_OUTAGE_SECONDS = 2.0, 15.0


class Owner:
    """Shows that this store is alive, and finds out whether other owners are.

    Each open store that advances runs holds a session advisory lock, whose key its claims carry.
    The server frees that lock when the process dies. A restart or a lost connection frees it too,
    so a thread takes it again, and an owner counts as dead only once its lock has stayed free.
    """

    def __init__(self, server: Server) -> None:
        self.key = secrets.randbits(63)
        self._server = server
        self._unreleased: list[dict[str, object]] = []
        self._held = threading.Event()
        self._closing = threading.Event()
        self._starting = threading.Lock()
        self._judging = threading.Lock()
        self._lost_at = self._back_at = -inf
        self._keeper = threading.Thread(target=self._keep, name="agentgraph-owner", daemon=True)

    def enrol(self) -> None:
        """Count as alive from now until `close`."""
        self._server.check_usable()
        with self._starting:
            if self._keeper.ident is None:
                self._keeper.start()
        if not self._held.wait(_patience()):
            raise UnreachableError(
                f"The store {self._server.name} cannot be reached. Check that the server is up "
                "and has a connection to spare, then try again."
            )

    def release(self, run_id: str, claim: UUID) -> None:
        """End a claim, now or as soon as the server is back."""
        values: dict[str, object] = {"id": run_id, "claim": claim}
        try:
            self._server.query(_RELEASE, values, patient=False)
        except StoreError:
            self._unreleased.append(values)

    def free_from_the_dead(self, run_ids: Sequence[str]) -> None:
        """End the claims on these runs whose owners are dead. Making sure of that takes a while."""
        values = {"ids": list(run_ids), "me": self.key}
        if not self._server.query(_ABSENT, values):
            return
        with self._judging:  # one wait serves all the runs of an owner, and holds one connection
            for (owner,) in self._server.query(_ABSENT, values):
                if not self._comes_back(owner):
                    self._server.query(_FREE_ITS_RUNS, values | {"owner": owner})

    def _comes_back(self, owner: int) -> bool:
        def watch(connection: Connection) -> Rows:
            since_outage = 0 if self._lost_at > self._back_at else time.monotonic() - self._back_at
            seconds = max(_RETURN_SECONDS, _RETURN_AFTER_OUTAGE_SECONDS - since_outage)
            values = {
                "owner": owner,
                "seconds": seconds,
                "after_outage": _RETURN_AFTER_OUTAGE_SECONDS,
            }
            return fetch(connection, _COMES_BACK, values)

        return bool(self._server.use(watch))

    def _keep(self) -> None:
        Retrying(
            retry=retry_if_exception_type(psycopg.Error),
            wait=wait_fixed(_TICK_SECONDS),
            stop=stop_when_event_set(self._closing),
            retry_error_callback=lambda _: None,
        )(self._hold)

    def _hold(self) -> None:
        with self._server.connect() as session:
            session.execute("SELECT pg_advisory_lock(%s)", [self.key])
            if self._lost_at > self._back_at:
                self._back_at = time.monotonic()
            self._held.set()
            try:
                while not self._closing.wait(_TICK_SECONDS):
                    session.execute("")  # raises once the session is lost
                    while self._unreleased:
                        session.execute(_RELEASE, self._unreleased[0])
                        del self._unreleased[0]
                # Closing frees it too, but only a moment after `close` has returned.
                session.execute("SELECT pg_advisory_unlock_all()")
            finally:
                self._lost_at = time.monotonic()
                self._held.clear()

    def close(self) -> None:
        """Stop counting as alive."""
        self._closing.set()
        if self._keeper.is_alive() and self._keeper is not threading.current_thread():
            self._keeper.join(timeout=5)
