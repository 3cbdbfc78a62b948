"""Format 1 runs that stand at a doubt, or hold data from deps, go on in SQLite and PostgreSQL.

format-1/doubts.db was made by `record` under the first release. Never make it again.
"""

import shutil
import sqlite3
from contextlib import closing, suppress
from dataclasses import dataclass
from pathlib import Path

import pytest

from agentgraph import Agent, InDoubtError, open_store, tool
from agentgraph.testing import ScriptedModel, call
from tests.kit import Box, Outside, answer, only

SAMPLE = Path(__file__).parent / "format-1" / "doubts.db"


@dataclass
class Shop:
    bank: Outside
    account: str = "account-17"


def payments(name, key="pay"):
    async def pay(state, ctx):
        state.value = await ctx.effect(key, ctx.deps.bank, ctx.deps.account)
        await ctx.ask("close", "Close?", answer=bool)

    return only(pay, deps=Shop, name=name)


def clerk(script, store, bank):
    pay = tool(lambda: bank("paid"), name="pay", requires_approval="always")
    return Agent(ScriptedModel(script), "Pay.", pay, store=store, display="off", approver=None)


def record():
    with open_store(SAMPLE) as store:
        payments("doubt").run(Box(), deps=Shop(Outside(InDoubtError())), store=store)
        payments("deps").run(Box(value="Ärger"), deps=Shop(Outside()), store=store)
        run = payments("renamed").run(Box(), deps=Shop(Outside()), store=store)
        answer(payments("renamed", "transfer"), run, True, deps=Shop(Outside()))
        with suppress(TimeoutError):
            payments("timeout").run(Box(), deps=Shop(Outside(TimeoutError())), store=store)
        clerk([call("pay")], store, Outside()).run("Pay.")


def copy_to_postgres(url):
    """The sample's rows, in the tables of format 1."""
    import psycopg

    from agentgraph.stores.postgres_schema import _TABLES

    with closing(sqlite3.connect("runs.db")) as source, psycopg.connect(url) as target:
        target.execute(f"CREATE SCHEMA agentgraph; {_TABLES}")
        columns = "id, graph, status, node, steps, tokens, events"
        for row in source.execute(f"SELECT {columns} FROM runs ORDER BY number"):
            values = f"{'%s, ' * 7}gen_random_uuid()"
            target.execute(f"INSERT INTO agentgraph.runs ({columns}, claim) VALUES ({values})", row)
        for row in source.execute("SELECT run, seq, CAST(line AS BLOB) FROM events"):
            target.execute("INSERT INTO agentgraph.events VALUES (%s, %s, %s)", row)
    return url


@pytest.fixture(params=["sqlite", "postgres"])
def store(request):
    shutil.copy(SAMPLE, "runs.db")
    is_file = request.param == "sqlite"
    with open_store(
        "runs.db" if is_file else copy_to_postgres(request.getfixturevalue("database"))
    ) as opened:
        yield opened


def stored(store, name):
    return store.load(store.runs(graph=name)[0].id)


def test_they_go_on_and_repeat_nothing_unasked(store):
    bank = Outside()
    deps = Shop(bank)
    assert payments("doubt").replay(stored(store, "doubt"), deps=deps).status == "paused"
    run = answer(payments("doubt"), stored(store, "doubt"), {"result": "found"}, deps=deps)
    assert answer(payments("doubt"), run, True, deps=deps).state.value == "found"
    assert answer(payments("deps"), stored(store, "deps"), True, deps=deps).status == "done"
    renamed = payments("renamed", "transfer")
    assert answer(renamed, stored(store, "renamed"), {"result": 1}, deps=deps).status == "done"
    assert payments("timeout").recover(stored(store, "timeout"), deps=deps).questions[0].in_doubt
    assert bank.calls == []
    assert answer(clerk(["Done."], store, bank), stored(store, "Agent"), True).output == "Done."
    assert (bank.calls, [info.graph for info in store.runs(search="ärger")]) == (["paid"], ["deps"])
