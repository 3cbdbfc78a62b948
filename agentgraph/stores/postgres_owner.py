"""Counting as alive in a PostgreSQL store, from any machine."""

import secrets
import threading
from uuid import UUID

import psycopg
from tenacity import Retrying, retry_if_exception_type, stop_when_event_set, wait_fixed

from agentgraph.errors import StoreError
from agentgraph.stores.base import UnreachableError
from agentgraph.stores.postgres_server import PATIENCE_SECONDS, Server

# For a row of `runs`. The lock can be had only when the session that held it is gone.
IS_FREE = "(owner IS NULL OR owner <> %(me)s AND pg_try_advisory_xact_lock_shared(owner))"
_RELEASE = "UPDATE agentgraph.runs SET owner = NULL WHERE id = %(id)s AND claim = %(claim)s"
_TICK_SECONDS = 0.25


class Owner:
    """Each open store that advances runs holds a session advisory lock, whose key its claims carry.

    The server frees that lock when the process dies. A restart frees it too, so a thread takes it
    again. A run that is claimed in that gap is still safe, because its token has changed.
    """

    def __init__(self, server: Server) -> None:
        self.key = secrets.randbits(63)
        self._server = server
        self._unreleased: list[dict[str, object]] = []
        self._held = threading.Event()
        self._closing = threading.Event()
        self._starting = threading.Lock()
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
                self._held.clear()

    def close(self) -> None:
        """Stop counting as alive."""
        self._closing.set()
        if self._keeper.is_alive() and self._keeper is not threading.current_thread():
            self._keeper.join(timeout=5)
