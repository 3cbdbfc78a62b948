"""Erasing takes a customer's runs, and leaves nothing of them in a SQLite store's files."""

import random
import sqlite3
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from pathlib import Path

import pytest
from filelock import FileLock

from agentgraph import END, ConflictError, Graph, GraphError, StoreError, open_store
from agentgraph.stores.base import Labels, Position
from tests.agent.agents import agent_for
from tests.cli.driving import cli, cli_json, refusal
from tests.kit import Box, only
from tests.servers import eventually
from tests.stores.test_deleting import chatter, just_before, said

ADA = {"customer": "ada"}
plain = only(lambda box: None, name="plain")


async def ask(box, ctx):
    await ctx.ask("ok", "OK?", answer=bool)


def on_disk(*texts):
    """Which of `texts` are in a file. Closing one in this process would drop SQLite's locks."""
    script = (
        "import pathlib, sys\n"
        "data = b''.join(p.read_bytes() for p in pathlib.Path().rglob('*') if p.is_file())\n"
        "print(*[n for n, text in enumerate(sys.stdin.buffer.read().split()) if text in data])"
    )
    found = subprocess.check_output([sys.executable, "-c", script], input=" ".join(texts).encode())
    return [texts[int(number)] for number in found.split()]


def test_it_takes_the_runs_with_all_the_tags_and_what_builds_on_them(store):
    agent = chatter(store)
    first = plain.run(Box(), store=store, tags=ADA | {"shop": "1"})
    gone = [
        first,
        plain.fork(first, at=0),
        plain.run(Box(), after=first, tags={}),
        agent.run("mine", thread="t", tags=ADA | {"shop": "1"}),
        agent.run("later", thread="t", tags={"customer": "bob"}),
    ]
    kept = [plain.run(Box(), store=store, tags=ADA), agent.run("other", thread="u")]
    assert sorted(store.erase(tags=ADA | {"shop": "1"})) == sorted(run.id for run in gone)
    assert {info.id for info in store.runs()} == {run.id for run in kept}
    assert (said(agent, "u"), store.erase(tags={"customer": "eve"})) == (["other"], [])


@pytest.mark.parametrize("tags", [{}, None, {"customer": ""}, {"customer": None}, "ada"])
def test_no_tags_erase_nothing(store, tags):
    plain.run(Box(), store=store, tags=ADA)
    with pytest.raises(GraphError):
        store.erase(tags=tags)
    assert len(store.runs()) == 1


def test_it_is_refused_while_one_is_unfinished(store, monkeypatch):
    done, asking = plain.run(Box(), store=store, tags=ADA), only(ask)
    paused = asking.run(Box(), after=done, tags={})
    with pytest.raises(ConflictError, match=f"{paused.id} is paused"):
        store.erase(tags=ADA)
    store.cancel(paused.id)
    just_before(monkeypatch, store, "delete", lambda: asking.recover(paused))
    with pytest.raises(ConflictError):
        store.erase(tags=ADA)
    assert len(store.runs()) == 2
    store.cancel(paused.id)
    assert len(store.erase(tags=ADA)) == 2


def test_a_run_with_an_effect_in_doubt_goes_only_by_its_name(store):
    def wire():
        raise TimeoutError

    async def pay(box, ctx):
        with suppress(TimeoutError):
            await ctx.effect("wire", wire)

    plain.run(Box(), store=store, tags=ADA)
    run = only(pay).run(Box(), store=store, tags=ADA)
    with pytest.raises(ConflictError, match=f"wire may or may not.*delete {run.id} --cascade"):
        store.erase(tags=ADA)
    assert (run.status, len(store.runs())) == ("done", 2)
    store.delete(run.id, cascade=True)
    assert len(store.erase(tags=ADA)) == 1


@pytest.mark.parametrize("how", ["erase", "delete_thread"])
def test_no_byte_is_left_while_stores_are_open(how):
    with open_store("runs.db") as store, open_store("runs.db") as other:
        agent = chatter(store, lambda request: request.messages[-1].text + "\U0001f984" * 3)
        for text in ("QZXJ77WVK", "QZXJ77WVK " * 2000):
            agent.run(text, thread="thread-of-ada", tags={"customer": "ada@example.com"})
        chatter(other).run("kept-text", thread="bob")
        for _ in range(100):  # the newest runs are not yet in the search index
            plain.run(Box(), store=store)
        assert len(other.runs(search="qzxj77")) == 2
        texts = ["QZXJ77WVK", "qzxj77wvk", "thread-of-ada", "ada@example.com", "\U0001f984"]
        assert on_disk(*texts) == texts
        if how == "erase":
            store.erase(tags={"customer": "ada@example.com"})
        else:
            store.delete_thread("thread-of-ada")
        assert on_disk(*texts, "kept-text") == ["kept-text"]
        assert said(chatter(other), "bob") == ["kept-text"] and other.runs(search="kept-te")


def test_no_byte_is_left_of_a_run_that_waited_long_or_was_pruned():
    async def listen(box, ctx):
        box.items.append(await ctx.receive("news", str))
        return "more" if box.items[-1] else "enough"

    graph = Graph(Box, {listen: {"more": listen, "enough": END}})
    with open_store("runs.db") as store:
        run = graph.run(Box(), store=store, tags=ADA)
        for n in range(150):
            graph.send(run.id, "news", "secret-news", idempotency_key=f"secret-key{n}", store=store)
        graph.send(run.id, "news", "", store=store)
        assert store.prune(older_than=0) == [run.id]
        assert store.erase(tags=ADA) == on_disk("secret-news", "secret-key", "listen", run.id) == []


def test_a_store_in_memory_keeps_no_name_of_what_was_erased():
    with open_store() as store:
        for _ in range(2):
            chatter(store).run("Hi.", thread="thread-of-ada", tags=ADA)
        store.erase(tags=ADA)
        assert not any(index for index in vars(store.backend).values() if isinstance(index, dict))


def test_no_copy_is_left_of_a_row_that_moved_between_pages():
    dice, live, gone = random.Random(1), [], []
    with open_store("runs.db") as store:
        for _ in range(4):
            for _ in range(200):
                live.append(id := f"{dice.getrandbits(64):016x}")
                lines = [(id + "x" * dice.randrange(900)).encode() for _ in range(5)]
                labels = Labels(id, {"customer": id}, id, 1)
                token = store.backend.create(
                    id, "g", None, lines, Position("done", None, 0, 0), labels
                )
                store.backend.release(id, token)
            dice.shuffle(live)
            gone, live = gone + live[:120], live[120:]
            for id in gone[-120:]:
                store.delete(id)
        store.erase(tags={"customer": live[0]})
        assert on_disk(*gone, *live[:2]) == [live[1]]


def test_a_reader_that_holds_the_wipe_up_is_named_and_it_is_done_later(monkeypatch):
    monkeypatch.setattr("agentgraph.stores.sqlite_connection.BUSY_SECONDS", 0.05)
    with open_store("runs.db") as store, closing(sqlite3.connect("runs.db")) as backup:
        plain.run(Box(value="QZXJ77WVK"), store=store, tags=ADA)
        backup.executescript("BEGIN; SELECT * FROM runs;")
        with pytest.raises(StoreError, match="deleted, but their text may still be in the files"):
            store.erase(tags=ADA)
        backup.rollback()
        eventually(lambda: not on_disk("QZXJ77WVK"))


def test_a_wipe_that_was_put_off_outlives_its_store(monkeypatch):
    monkeypatch.setattr("agentgraph.stores.sqlite_connection._QUICK_MEGABYTES", 0)
    with open_store("runs.db") as bystander:
        with open_store("runs.db") as store:
            chatter(store).run("QZXJ77WVK", thread="t")
            assert store.delete_thread("t", wait=False) and bystander.runs() == []
        with open_store("runs.db"):
            eventually(lambda: not on_disk("QZXJ77WVK"))


def test_a_writer_waits_for_a_rewrite_of_any_length(monkeypatch):
    monkeypatch.setattr("agentgraph.stores.sqlite_connection.BUSY_SECONDS", 0.01)
    with open_store("runs.db") as store, ThreadPoolExecutor(1) as pool:
        with FileLock("runs.db-locks/rewrite.lock"), closing(sqlite3.connect("runs.db")) as other:
            other.execute("BEGIN IMMEDIATE")
            running = pool.submit(plain.run, Box(), store=store)
            threading.Event().wait(0.3)
            assert not running.done()
        assert running.result().status == "done"


def test_the_command_erases_runs_and_their_pictures(monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    Path("plain.py").write_text("from tests.kit import only\ngraph = only(lambda box: None)")
    ids = [
        cli_json("run", "plain.py", "--tag", f"customer={name}")["id"] for name in ("ada", "bob")
    ]
    assert "one value" in refusal("erase", "--tag", "customer=ada", "--tag", "customer=bob")
    cli("erase", code=2)
    assert cli_json("erase", "--tag", "customer=ada") == {"deleted": ids[:1]}
    assert on_disk(*ids) == ids[1:]
    assert not list(Path().rglob(f"*{ids[0]}*"))


def test_the_store_knows_the_key_of_a_callers_deleted_turn_and_of_no_other_run(store):
    agent, ada = agent_for(lambda request: "Fine.", name="a", store=store), {"caller": "ada"}
    agent.run("Hi.", thread="gone", key="theirs", tags=ada)
    agent.run("Hi.", thread="kept", key="kept", tags={"caller": "bob"})
    agent.run("Hi.", thread="own", key="ours")
    store.erase(tags=ada)
    store.delete_thread("own")
    assert list(filter(store.backend.was_deleted, ["theirs", "kept", "ours"])) == ["theirs"]
    assert on_disk("theirs") == []
