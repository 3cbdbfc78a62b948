import os
import sqlite3
import stat
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path

import pytest

from agentgraph import ConflictError, StoreError, open_store
from agentgraph.stores import sqlite_connection
from agentgraph.stores.base import Position
from tests.kit import Box, Outside, only

post = Outside()


async def send(state, ctx):
    state.value = await ctx.effect("send", post, state.value)


graph = only(send)


def sql(statement, path="runs.db"):
    with closing(sqlite3.connect(path)) as db, db:
        return db.execute(statement).fetchall()


@pytest.mark.skipif(os.name != "posix", reason="needs POSIX permissions")
def test_files_are_private_in_wal_mode_and_ignored_by_git():
    subprocess.run(["git", "init", "-q"], check=True)
    with open_store(".agentgraph/runs.db") as store:
        graph.run(Box(), store=store)
        files = [path for path in Path(".agentgraph").rglob("*") if path.name != ".gitignore"]
        assert {"runs.db", "runs.db-wal"} <= {path.name for path in files}
        assert not any(stat.S_IMODE(path.stat().st_mode) & 0o077 for path in files)
        assert subprocess.check_output(["git", "status", "--porcelain"]) == b""


def test_the_intent_is_committed_with_a_full_sync_before_the_effect_starts():
    with open_store("runs.db") as store:

        def look():
            ((line,),) = sql("SELECT line FROM events ORDER BY seq DESC LIMIT 1")
            return [
                "effect_started" in line,
                *store.backend._writer.db.execute("PRAGMA synchronous").fetchone(),
            ]

        async def work(state, ctx):
            state.value = await ctx.effect("look", look)

        assert only(work).run(Box(), store=store).state.value == [True, 2]


def last_commit_was_synced(store):
    return store.backend._writer.db.execute("PRAGMA synchronous").fetchone() == (2,)


def test_a_run_that_stops_is_committed_with_a_full_sync():
    with open_store("runs.db") as store:
        only(lambda state: None).run(Box(), store=store)
        assert last_commit_was_synced(store)


def test_a_shared_commit_syncs_if_any_write_asks_and_refuses_only_the_fenced_one():
    running = Position("running", "a", 0, 0)
    with open_store("runs.db") as store, ThreadPoolExecutor(2) as pool:
        backend, names = store.backend, ("leader", "synced", "fenced")
        for name in names:
            backend.create(name, "g", None, [b"0"], running)
        with backend._writer._lock:  # so that the next write of this thread commits all three
            synced = pool.submit(backend.append, "synced", 1, 1, [b"1"], running, True)
            fenced = pool.submit(backend.append, "fenced", 99, 1, [b"1"], running, False)
            while len(backend._writer._waiting) < 2 and not (synced.done() or fenced.done()):
                time.sleep(0.001)
            backend.append("leader", 1, 1, [b"1"], running, False)
            assert last_commit_was_synced(store)
            assert [len(backend.read(name)) for name in names] == [2, 2, 1]
        assert synced.exception() is None
        assert isinstance(fenced.exception(), ConflictError)


def test_a_deleted_run_leaves_no_text_in_the_file():
    with open_store("runs.db") as store:
        run = graph.run(Box(value="forget me " * 2000), store=store)
    assert b"forget me" in Path("runs.db").read_bytes()
    with open_store("runs.db") as store:
        store.delete(run.id)
    assert b"forget me" not in Path("runs.db").read_bytes()


def test_many_can_create_the_store_at_once():
    def use(_):
        with open_store("new/runs.db") as store:
            return graph.run(Box(), store=store).id

    with ThreadPoolExecutor(8) as pool:
        made = set(pool.map(use, range(8)))
    with open_store("new/runs.db") as store:
        assert {run.id for run in store.runs()} == made


def test_an_owner_lives_as_long_as_its_store_is_open():
    with open_store("runs.db") as other:
        with open_store("runs.db") as owner:
            owner.backend.create("r", "g", None, [b"0"], Position("running", "a", 0, 0))
            with pytest.raises(ConflictError):
                other.backend.claim("r")
        assert other.backend.claim("r") == 2


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: Path("runs.db").write_text("name,amount\n" * 50), "is not an agentgraph store"),
        (lambda: sql("CREATE TABLE customers (name)"), "another program's database"),
        (
            lambda: (open_store("runs.db").close(), sql("PRAGMA user_version = 99")),
            "format 99.*Upgrade",
        ),
    ],
)
def test_a_foreign_or_newer_file_is_refused_and_left_alone(make, message):
    make()
    before = Path("runs.db").read_bytes()
    with pytest.raises(StoreError, match=message):
        open_store("runs.db")
    assert Path("runs.db").read_bytes() == before


def test_a_folder_an_unknown_url_and_a_closed_store_are_named():
    with pytest.raises(StoreError, match="cannot be opened"):
        open_store(".")
    with pytest.raises(StoreError, match="no store for mysql://") as caught:
        open_store("mysql://me:hunter2@127.0.0.1/runs")
    assert "hunter2" not in str(caught.value)
    with open_store("runs.db") as store:
        run = graph.run(Box(value=1), store=store)
    with pytest.raises(StoreError, match="is closed"):
        store.load(run.id)
    assert run.state.value == 1


@pytest.mark.parametrize(
    "damage",
    [
        "UPDATE events SET line = replace(line, '250', '950') WHERE run = 1",
        "DELETE FROM events WHERE run = 1 AND seq = 2",
        "DELETE FROM events WHERE run = 1 AND seq = 4",
    ],
)
def test_a_damaged_run_is_named_and_harms_no_other(damage):
    with open_store("runs.db") as store:
        hurt, whole = (graph.run(Box(value=250), store=store) for _ in range(2))
        sql(damage)
        with pytest.raises(StoreError, match=f"Run {hurt.id} .* is damaged"):
            store.load(hurt.id)
        assert store.load(whole.id).state["value"] == 250
        assert store.delete(hurt.id) == [hurt.id]


def test_a_file_that_was_cut_short_is_named_as_damaged():
    with open_store("runs.db") as store:
        run = graph.run(Box(value="x" * 100_000), store=store)
    os.truncate("runs.db", 50_000)
    with pytest.raises(StoreError, match="is damaged"), open_store("runs.db") as store:
        store.load(run.id)


def test_a_locked_file_stops_the_run_before_its_effect(monkeypatch):
    monkeypatch.setattr(sqlite_connection, "BUSY_SECONDS", 0.01)
    outside = Outside()

    async def work(state, ctx):
        if not locker.total_changes:
            locker.execute("UPDATE runs SET node = node")
        await ctx.effect("send", outside, 1)

    with open_store("runs.db") as store, closing(sqlite3.connect("runs.db")) as locker:
        with pytest.raises(StoreError, match="locked by another program") as caught:
            only(work).run(Box(), store=store)
        assert outside.calls == []
        locker.rollback()
        assert (only(work).recover(caught.value.run.id, store=store).status, outside.calls) == (
            "done",
            [1],
        )


def test_a_full_disk_harms_no_run_and_the_run_recovers_later():
    def grow(state):
        state.value = "x" * 500_000

    with open_store("runs.db") as store:
        earlier = graph.run(Box(value=1), store=store)
        store.backend._writer.db.execute("PRAGMA max_page_count = 40")
        with pytest.raises(StoreError, match="the disk is full") as caught:
            only(grow).run(Box(), store=store)
    with open_store("runs.db") as store:
        assert store.load(earlier.id).status == "done"
        assert len(only(grow).recover(caught.value.run.id, store=store).state.value) == 500_000


def test_a_write_that_the_system_refuses_is_a_clear_error():
    pytest.importorskip("resource")
    script = """
import resource
from agentgraph import *
class Text(State):
    text: str = ""
def grow(state): state.text = "x" * 2_000_000
resource.setrlimit(resource.RLIMIT_FSIZE, (500_000, 500_000))
try:
    Graph(Text, {grow: END}).run(Text(), store=open_store("runs.db"))
except StoreError as error:
    print(error)
"""
    assert "disk may be full" in subprocess.check_output([sys.executable, "-c", script], text=True)
    with open_store("runs.db") as store:
        assert store.load(store.find("last").id).state == {"text": ""}


@pytest.mark.filterwarnings("error::DeprecationWarning")
def test_opening_uses_nothing_deprecated(tmp_path):
    with open_store(tmp_path / "runs.db") as store:
        assert not store.runs()


def test_a_copy_restored_from_a_backup_is_in_wal_mode_again():
    open_store("runs.db").close()
    with closing(sqlite3.connect("runs.db")) as db:
        db.execute("VACUUM INTO 'copy.db'")
    open_store("copy.db").close()
    with closing(sqlite3.connect("copy.db")) as db:
        assert db.execute("PRAGMA journal_mode").fetchone() == ("wal",)


def test_the_log_stays_small_though_sqlite_never_checkpoints_by_itself():
    graph = only(lambda state: None)
    with open_store("runs.db") as first, open_store("runs.db") as second:
        for store in [first, second] * 15:
            graph.run(Box(value="x" * 2**20), store=store)
        assert Path("runs.db-wal").stat().st_size < 8 * 2**20 < Path("runs.db").stat().st_size
        assert len(first.load(second.find("last").id).state["value"]) == 2**20


def test_an_old_sqlite_is_named_as_the_cause_before_a_file_is_made(monkeypatch):
    monkeypatch.setattr(sqlite3, "sqlite_version_info", (3, 31, 1))
    monkeypatch.setattr(sqlite3, "sqlite_version", "3.31.1")
    with pytest.raises(StoreError, match=r"SQLite, 3\.31\.1, is too old.* 3\.34"):
        open_store("runs.db")
    assert not Path("runs.db").exists()
