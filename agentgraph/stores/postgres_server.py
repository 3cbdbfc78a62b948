"""Talking to a PostgreSQL server: connecting, outlasting a restart, and saying what is wrong."""

import os
import re
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

import psycopg
from psycopg.conninfo import conninfo_to_dict
from psycopg_pool import ConnectionPool
from tenacity import Retrying, retry_if_exception, stop_after_delay, wait_random_exponential

from agentgraph.errors import StoreError
from agentgraph.stores.base import UnreachableError
from agentgraph.support.secrets import without_password

Connection = psycopg.Connection[tuple[Any, ...]]
Rows = list[tuple[Any, ...]]
Values = Mapping[str, Any]
T = TypeVar("T")
POOL_SIZE = 8
PATIENCE_SECONDS = 60.0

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
                return work(connection)

        self.check_usable()
        retrying = Retrying(
            retry=retry_if_exception(lambda error: _may_pass(error) and not self._pool.closed),
            wait=wait_random_exponential(0.01, max=0.5),
            stop=stop_after_delay(PATIENCE_SECONDS if patient else 0),
            reraise=True,
        )
        try:
            return retrying(once)
        except psycopg.Error as error:
            raise self.explain(error) from None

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
        """The error for a user."""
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
