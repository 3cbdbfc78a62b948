"""What the PostgreSQL store does beyond the contract, against a real server."""

import subprocess
import sys
import threading
import traceback
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from agentgraph import Client, ConflictError, StoreError, Worker, open_store
from agentgraph.stores.base import Position, Query
from agentgraph.support.secrets import without_password
from tests.distributed import apps
from tests.distributed.apps import Job, lines
from tests.distributed.fleet import Fleet
from tests.servers import PASSWORD, PATIENCE, eventually, free_ports, sql

RUNNING = Position("running", "a", 0, 0)
DONE = Position("done", None, 1, 0)


def test_many_that_start_at_once_make_one_schema(database):
    barrier = threading.Barrier(8)

    def start(_):
        barrier.wait()
        with open_store(database) as store:
            return store.backend.id, apps.counter.run(Job(), store=store).status

    with ThreadPoolExecutor(8) as pool:
        ((_, status),) = set(pool.map(start, range(8)))
    assert (status, sql(database, "SELECT count(*) FROM agentgraph.runs")) == ("done", [(8,)])


def test_a_dead_owner_is_noticed_and_its_effect_is_in_doubt(database):
    program = (
        "import runpy, sys; from agentgraph import open_store; app = runpy.run_path(sys.argv[1]);"
        "app['gated'].run(app['Job'](), store=open_store(sys.argv[2]))"
    )
    with (
        open_store(database) as store,
        subprocess.Popen([sys.executable, "-c", program, apps.__file__, database]) as owner,
    ):
        try:
            eventually(lambda: lines("calls"))
            id = store.find("last").id
            with pytest.raises(ConflictError, match="another caller"):
                apps.gated.recover(id, store=store)
        finally:
            owner.kill()
        eventually(lambda: not store.find(id).owned)
        assert apps.gated.recover(id, store=store).questions[0].in_doubt == "gate"
    assert len(lines("calls")) == 1


def test_closing_a_store_frees_its_runs(database):
    with open_store(database) as other:
        with open_store(database) as store:
            store.backend.create("r", "g", None, [b"0"], RUNNING)
            assert other.find("r").owned
        assert other.backend.claim("r") == 2
    with pytest.raises(StoreError, match="is closed"):
        store.runs()


def test_a_run_goes_through_a_crash_of_the_server_and_keeps_its_owner(database, postgres):
    with open_store(database) as store, open_store(database) as other, ThreadPoolExecutor() as pool:
        try:
            waiting = pool.submit(apps.gated.run, Job(), store=store)
            busy = pool.submit(apps.counter.run, Job(steps=1000), store=store)
            eventually(lambda: lines("calls") and any(info.steps for info in other.runs()))
            postgres.restart()
            eventually(lambda: other.runs(graph="gated")[0].owned)
        finally:
            Path("open").touch()
        for run in (waiting.result(), busy.result()):
            assert (run.status, other.load(run.id).events) == ("done", run.events)
    assert (len(busy.result().steps), len(lines("calls"))) == (1000, 2)


@pytest.mark.parametrize("outage", ["restart", "sessions", "one owner's sessions"])
def test_live_workers_keep_their_runs_when_their_locks_are_lost(database, postgres, outage):
    named = f"{database}?application_name=first"
    with open_store(database) as store, Fleet(named, None) as first, Fleet(database, None) as rest:
        workers = first.start("gated", "--concurrency", "3")
        ids = [Client(store).submit(apps.gated, Job()) for _ in range(6)]
        eventually(lambda: len(lines("calls")) == 3)
        workers += rest.start("gated", count=2)
        eventually(lambda: len(lines("calls")) == 6)
        whose = "first" if outage == "one owner's sessions" else "%"
        for _ in range(2 if outage == "restart" else 8):  # it is a race, so give it chances
            if outage == "restart":
                postgres.restart()
            else:
                sql(
                    database,
                    "SELECT pg_terminate_backend(pid) FROM pg_stat_activity WHERE pid <> pg_backend_pid()"
                    f" AND datname = current_database() AND application_name LIKE '{whose}'",
                )
            with pytest.raises(ConflictError, match="another caller"):
                apps.gated.recover(ids[0], store=store)
            eventually(lambda: all(info.owned for info in store.runs()))
        Path("open").touch()
        assert [Client(store).wait(id, timeout=PATIENCE).status for id in ids] == ["done"] * 6
        assert (len(lines("calls")), [worker.poll() for worker in workers]) == (12, [None] * 3)


@pytest.mark.parametrize("backlog", [0, 200, 20_000])
def test_a_poll_reads_few_rows_whatever_the_statistics_say(database, backlog):
    def rows_read():
        others = "SELECT 1 FROM pg_stat_activity WHERE application_name = 'agentgraph'"
        eventually(lambda: not sql(database, f"{others} AND datname = current_database()"))
        counts = "SELECT sum(seq_tup_read + coalesce(idx_tup_fetch, 0)) FROM pg_stat_user_tables"
        return sql(database, counts)[0][0]

    open_store(database).close()
    sql(
        database,
        f"""ALTER TABLE agentgraph.runs SET (autovacuum_enabled = false);
        INSERT INTO agentgraph.runs (id, graph, status, wakes_at, steps, tokens, events, claim)
        SELECT i, 'counter', CASE WHEN i <= {backlog} THEN 'running' ELSE 'done' END,
            CASE WHEN i <= {backlog} THEN 1 END, 0, 0, 0, gen_random_uuid()
        FROM generate_series(1, 20000) AS i;
        ANALYZE;
        UPDATE agentgraph.runs SET status = 'done', wakes_at = NULL;
        INSERT INTO agentgraph.labels SELECT number, '{{}}', '', NULL, '', '' FROM agentgraph.runs;
        SELECT pg_stat_force_next_flush()""",
    )
    before = rows_read()
    with open_store(database) as store:
        for _ in range(12):  # by then PostgreSQL may have settled on one plan
            Worker(apps.counter, store=store).serve(once=True)
            assert store.runs(status="running", graph="counter", limit=1) == []
            assert store.backend.untold("counter", 5) == set()
    assert rows_read() - before < 100
    sql(
        database, "UPDATE agentgraph.runs SET status = 'running'; SELECT pg_stat_force_next_flush()"
    )
    before = rows_read()
    with open_store(database) as store:
        assert len(store.backend.runs(Query(graph="counter", limit=5, is_free=True))) == 5
        assert store.backend.runs(Query(graph="other", limit=5, is_free=True)) == []
    assert rows_read() - before < 100


def test_a_reply_lost_after_any_commit_repeats_nothing(database, monkeypatch):
    import psycopg

    execute, seen = psycopg.Connection.execute, set()

    def lose_every_first_reply(connection, statement, values=None, **options):
        cursor = execute(connection, statement, values, **options)
        if options and (call := (statement, repr(values))) not in seen:
            seen.add(call)
            raise psycopg.OperationalError("the server closed the connection unexpectedly")
        return cursor

    with open_store(database) as store:
        monkeypatch.setattr(psycopg.Connection, "execute", lose_every_first_reply)
        agent = apps.Agent(apps.careful.model, tools=apps.careful.tools, store=store, approver=None)
        run = agent.run("a")
        run = agent.resume(run.id, {run.questions[0].id: True})
        assert (run.status, store.load(run.id).events) == ("done", run.events)
        assert (store.delete(run.id), store.runs(), lines("ledger")) == ([run.id], [], ["a"])


def test_a_claim_given_up_during_an_outage_ends_when_the_server_is_back(database, postgres):
    with open_store(database) as store, open_store(database) as other:
        token = store.backend.create("r", "g", None, [b"0"], RUNNING)
        postgres.stop()
        try:
            store.backend.release("r", token)
        finally:
            postgres.start()
        eventually(lambda: sql(database, "SELECT owner FROM agentgraph.runs") == [(None,)])
        assert other.backend.claim("r") == 2


def test_a_higher_epoch_displaces_a_lower_one_for_good_but_no_direct_owner(database):
    with open_store(database) as one, open_store(database) as two:
        first, second = one.backend, two.backend
        direct = first.create("r", "g", None, [b"0"], RUNNING)
        assert second.lease("r", 5) is None
        first.release("r", direct)
        old, new = first.lease("r", 5), second.lease("r", 6)
        assert (first.lease("r", 5), first.lease("r", 6)) == (None, None)
        with pytest.raises(ConflictError, match="taken over"):
            first.append("r", old, 1, [b"stale"], DONE, True)
        first.release("r", old)
        with pytest.raises(ConflictError, match="another caller"):
            first.claim("r")
        second.append("r", new, 1, [b"1"], DONE, True)
        assert (first.lease("r", 7), first.read("r")) == (None, [b"0", b"1"])


def test_a_user_needs_no_more_than_a_schema(database):
    name = database.rpartition("/")[2]
    sql(database, f"CREATE ROLE {name} LOGIN PASSWORD '{PASSWORD}'")
    url = database.replace("tester", name)
    with pytest.raises(StoreError, match="Grant this user the schema"):
        open_store(url)
    sql(database, f"CREATE SCHEMA agentgraph AUTHORIZATION {name}")
    with open_store(url) as store:
        assert apps.counter.run(Job(), store=store).status == "done"


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ("UPDATE agentgraph.store SET version = 99", "Upgrade agentgraph"),
        ("DROP TABLE agentgraph.store", "Another program uses the schema"),
        ("DELETE FROM agentgraph.events WHERE seq = 2", "is damaged: an event was lost"),
    ],
)
def test_a_newer_foreign_or_damaged_store_is_named(database, change, message):
    with open_store(database) as store:
        id = apps.counter.run(Job(), store=store).id
    sql(database, change)
    with pytest.raises(StoreError, match=message), open_store(database) as store:
        store.load(id)


def test_no_name_or_error_shows_the_password(database, postgres):
    host = f"127.0.0.1:{postgres.port}"
    in_query = f"postgres://{host}/{database.rpartition('/')[2]}?password={PASSWORD}&user=tester"
    for url in (database, in_query):
        with open_store(url) as store, pytest.raises(StoreError) as missing:
            store.load("nobody")
        assert host in repr(store)
        assert PASSWORD not in repr(store) + str(missing.value)
    for url, message in {
        database.replace(PASSWORD, f"{PASSWORD}-wrong"): "password authentication failed",
        database.replace(host, f"127.0.0.1:{free_ports(1)[0]}"): "cannot be reached",
        database + "_absent": "does not exist",
        database.replace(PASSWORD, f"a@{PASSWORD}"): "percent-encode",
        database.replace(PASSWORD, f"{PASSWORD}/a"): "percent-encode",
        database.replace(PASSWORD, f"{PASSWORD}%zz"): "percent-encode",
        database.replace(PASSWORD, f"a {PASSWORD}"): "percent-encode",
        database.replace("postgresql", "postgresql+psycopg"): "a postgresql:// URL",
    }.items():
        with pytest.raises(StoreError, match=message) as refused:
            open_store(url)
        assert PASSWORD not in "".join(traceback.format_exception(refused.value))


@pytest.mark.parametrize(
    ("url", "shown"),
    [
        ("postgresql://ada:p?w:d@db:5432/runs", "postgresql://ada@db:5432/runs"),
        ("postgresql://db:5432/runs?sslpassword=x&user=ada", "postgresql://db:5432/runs?user=ada"),
        ("see postgres://ada:pw@db/runs for it", "see postgres://ada@db/runs for it"),
        ("postgresql://ada@db:5432/runs", "postgresql://ada@db:5432/runs"),
    ],
)
def test_a_url_is_shown_whole_but_for_its_password(url, shown):
    assert without_password(url) == shown


def test_a_missing_extra_names_the_command(monkeypatch):
    monkeypatch.setitem(sys.modules, "psycopg", None)
    monkeypatch.delitem(sys.modules, "agentgraph.stores.postgres", raising=False)
    with pytest.raises(StoreError, match=r"postgres extra.*pip install.*psycopg"):
        open_store(f"postgresql://127.0.0.1:{free_ports(1)[0]}/runs")
