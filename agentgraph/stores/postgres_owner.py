"""Counting as alive in a PostgreSQL store, from any machine."""

import secrets
import threading
import time
from collections.abc import Sequence
from math import inf
from uuid import UUID

import psycopg
from tenacity import Retrying, retry_if_exception_type, stop_when_event_set, wait_fixed

from agentgraph.errors import StoreError
from agentgraph.stores.base import UnreachableError
from agentgraph.stores.postgres_server import PATIENCE_SECONDS, Connection, Rows, Server, fetch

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
    """Each open store that advances runs holds a session advisory lock, whose key its claims carry.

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
        if not self._held.wait(PATIENCE_SECONDS):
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
