"""Real PostgreSQL and Temporal servers on loopback, each in a temporary folder of its own."""

import os
import shutil
import signal
import socket
import ssl
import subprocess
import tempfile
import uuid
from contextlib import ExitStack
from importlib.util import find_spec
from pathlib import Path

import pytest
from tenacity import Retrying, retry_if_result, stop_after_delay, wait_exponential

PATIENCE = 120  # Seconds after which a test that waits for something has failed.
PASSWORD = "swordfish-0451"
# For HTTP clients of loopback servers. Loading certificates would take longer than their requests.
PLAIN_HTTP = {"trust_env": False, "verify": ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)}


def eventually(look, patience=PATIENCE):
    """The first true value that `look` gives."""
    waiting = Retrying(
        retry=retry_if_result(lambda value: not value),
        wait=wait_exponential(0.004, max=0.05),
        stop=stop_after_delay(patience),
    )
    return waiting(look)


def free_ports(count):
    with ExitStack() as stack:
        probes = [stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)]
        return [probe.getsockname()[1] for probe in probes]


class _Server:
    """A child process that can be stopped, and started again on the same data and port."""

    process = None
    account = {}

    def __enter__(self):
        # Not under pytest's folder, which the postgres user may not enter.
        self.folder = Path(tempfile.mkdtemp(prefix="agentgraph-server-"))
        try:
            self.prepare()
            self.start()
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_):
        self.stop()
        shutil.rmtree(self.folder)

    def prepare(self):
        pass

    def start(self):
        log = self.folder / "log"
        with log.open("a") as output:
            self.process = subprocess.Popen(
                self.command(), stdout=output, stderr=output, cwd=self.folder, **self.account
            )
        eventually(lambda: self.process.poll() is not None or self.is_ready())
        assert self.process.poll() is None, log.read_text()

    def stop(self):
        """Stop at once, as a crash would."""
        if self.process:
            self.process.send_signal(self.crash_signal)
            self.process.wait(PATIENCE)

    def restart(self):
        self.stop()
        self.start()


class Postgres(_Server):
    """`settings` are those that differ from PostgreSQL's defaults."""

    def __init__(self, *settings):
        self.settings = settings

    @staticmethod
    def programs():
        """The folder of `initdb`: on PATH, or else the newest where Debian keeps it."""
        if found := shutil.which("initdb"):
            return Path(found).resolve().parent
        debian = Path("/usr/lib/postgresql").glob("*/bin/initdb")
        return max(
            (path.parent for path in debian), key=lambda p: float(p.parent.name), default=None
        )

    def prepare(self):
        (self.port,) = free_ports(1)
        self.crash_signal = signal.SIGQUIT
        (self.folder / "password").write_text(PASSWORD)
        if os.geteuid() == 0:  # PostgreSQL refuses to run as root
            import pwd

            users = {user.pw_name: user for user in pwd.getpwall()}
            user = users.get("postgres") or users["nobody"]
            self.account = {"user": user.pw_uid, "group": user.pw_gid, "extra_groups": []}
            for path in (self.folder, self.folder / "password"):
                os.chown(path, user.pw_uid, user.pw_gid)
        options = "-D data -U tester -A scram-sha-256 --pwfile password -E UTF8 --locale C -N"
        made = subprocess.run(
            [self.programs() / "initdb", *options.split()],
            cwd=self.folder,
            capture_output=True,
            text=True,
            **self.account,
        )
        assert made.returncode == 0, made.stderr

    def command(self):
        options = f"-D data -h 127.0.0.1 -p {self.port} -c unix_socket_directories="
        settings = [f"--{setting}" for setting in self.settings]
        return [self.programs() / "postgres", *options.split(), *settings]

    def is_ready(self):
        options = f"-q -h 127.0.0.1 -p {self.port} -U tester -d postgres"
        return subprocess.call([self.programs() / "pg_isready", *options.split()]) == 0

    def url(self, database="postgres"):
        return f"postgresql://tester:{PASSWORD}@127.0.0.1:{self.port}/{database}"

    def new_database(self):
        """The URL of an empty database."""
        name = f"test_{uuid.uuid4().hex}"
        sql(self.url(), f"CREATE DATABASE {name}")
        return self.url(name)


def sql(url, statement):
    """Run a statement, and give its rows if it has any."""
    import psycopg

    with psycopg.connect(url, autocommit=True) as connection:
        cursor = connection.execute(statement)
        return cursor.fetchall() if cursor.description else None


class Temporal(_Server):
    """The development server, on a file. `settings` are its dynamic configuration."""

    def __init__(self, *settings):
        self.settings = settings
        self.ports = free_ports(3)
        self.address = f"127.0.0.1:{self.ports[0]}"
        self.crash_signal = signal.SIGKILL

    def command(self):
        options = (
            "server start-dev --ip 127.0.0.1 --headless --db-filename temporal.db --log-level error "
            "--sqlite-pragma journal_mode=WAL --port {} --http-port {} --metrics-port {}"
        ).format(*self.ports)
        settings = [f"--dynamic-config-value={setting}" for setting in self.settings]
        return ["temporal", *options.split(), *settings]

    def is_ready(self):
        return self.ask("operator", "namespace", "describe", "-n", "default").returncode == 0

    def ask(self, *words):
        """Run a command of Temporal's own against this server."""
        own = ["--address", self.address, "--disable-config-env", "--disable-config-file"]
        return subprocess.run(["temporal", *words, *own], capture_output=True, text=True)


@pytest.fixture(scope="session")
def postgres():
    """One server for all tests. A test that stops it starts it again."""
    if not (find_spec("psycopg") and find_spec("psycopg_pool")):
        pytest.skip('needs the postgres extra: pip install ".[postgres]"')
    if os.name != "posix" or not Postgres.programs():
        pytest.skip("needs PostgreSQL's initdb, on PATH or in /usr/lib/postgresql")
    with Postgres("fsync=off") as server:  # which only a power cut would show
        yield server


@pytest.fixture
def database(postgres):
    """The URL of an empty database."""
    url = postgres.new_database()
    yield url
    sql(postgres.url(), f"DROP DATABASE {url.rpartition('/')[2]} WITH (FORCE)")


_EMPTY_THE_STORE = """
SET session_replication_role = replica;  -- so that the order of the tables does not matter
DO $$ DECLARE name text; BEGIN
    FOR name IN SELECT tablename FROM pg_tables WHERE schemaname = 'agentgraph' LOOP
        EXECUTE CASE name WHEN 'store' THEN 'UPDATE agentgraph.store SET id = left(md5(id), 8)'
            ELSE format('DELETE FROM agentgraph.%I', name) END;
    END LOOP;
END $$
"""


@pytest.fixture(scope="session")
def shared_database(postgres):
    return postgres.new_database()


@pytest.fixture
def store_url(request, shared_database):
    """The URL of a store with no runs. Its tables are reused, unless the test takes `database` too."""
    if "database" in request.fixturenames:
        return request.getfixturevalue("database")
    sql(shared_database, _EMPTY_THE_STORE)
    return shared_database


@pytest.fixture(scope="session")
def temporal():
    """One server for all tests. It asks for a new history early, so that short runs meet that too."""
    if not find_spec("temporalio"):
        pytest.skip('needs the temporal extra: pip install ".[temporal]"')
    if not shutil.which("temporal"):
        pytest.skip("needs Temporal's command, `temporal`, on PATH")
    with Temporal("limit.historyCount.suggestContinueAsNew=40") as server:
        yield server
