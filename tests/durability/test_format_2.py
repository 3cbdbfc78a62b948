"""Runs that were stored in format 2 open whole, and go on.

The files in format-2/ were made by `record` under that release, and postgres.sql.gz by `record`,
`record_more` and `pg_dump --inserts --no-owner`. The two named doubt come from `record_doubt`.
Never make them again.
"""

import gzip
import json
import shutil
from collections import deque
from contextlib import suppress
from dataclasses import replace
from datetime import UTC, datetime
from pathlib import Path
from urllib.error import HTTPError
from zoneinfo import ZoneInfo

import pytest
from pydantic import BaseModel

from agentgraph import (
    END,
    Agent,
    Client,
    ConflictError,
    Context,
    Graph,
    State,
    Worker,
    load_run,
    open_store,
    tool,
)
from agentgraph.testing import ScriptedModel, call
from agentgraph.view.status import condition_of
from tests.kit import Box, Outside, answer, only
from tests.servers import sql

SAMPLES = Path(__file__).parent / "format-2"
OSLO, TOKYO = ZoneInfo("Europe/Oslo"), ZoneInfo("Asia/Tokyo")
NEVER = datetime(2200, 1, 1, tzinfo=UTC)
LABEL = "a long label " * 100


class Stop(BaseModel):
    at: datetime
    note: str = ""


class Trip(State):
    stops: list[Stop] = []
    seen: deque[str] = deque(maxlen=2)
    label: str = ""


def stop(day, zone, **more):
    return Stop(at=datetime(2026, 7, day, 12, tzinfo=zone), **more)


def trips(printer):
    async def plan(trip, ctx):
        trip.stops.pop(0)
        trip.stops.append(stop(4, OSLO))
        trip.label = await ctx.effect("label", printer, LABEL)
        await ctx.sleep("rest", 0)

    async def follow(trip, ctx):
        trip.seen.append(await ctx.receive("scan", str, timeout=NEVER))
        trip.stops.pop(0)
        return "more" if trip.stops else None

    async def close(trip, ctx):
        trip.seen.append(await ctx.receive("signed", str))

    table = {plan: follow, follow: {"more": follow, None: close}, close: END}
    return Graph(Trip, table, name="trips")


def payments(name, bank, keyed=False):
    async def pay(state, ctx):
        given = ctx.idempotency_key("pay") if keyed else 250
        state.value = await ctx.effect("pay", bank, given, idempotent=keyed)

    return (
        Graph(Box, {pay: {None: END, TimeoutError: pay}}, name=name)
        if keyed
        else only(pay, name=name)
    )


def clerk(script, store, bank):
    charge = tool(lambda cents: bank(cents), name="charge", example={"cents": 1})
    refund = tool(lambda: bank("refund"), name="refund", requires_approval="always")
    look = tool(lambda: bank("look"), name="look", read_only=True)
    options = {"store": store, "display": "off", "approver": None, "name": "clerk"}
    return Agent(ScriptedModel(script), "Help.", [charge, refund, look], **options)


def record(location=SAMPLES / "runs.db"):
    with open_store(location) as store:
        graph = trips(Outside())
        trip = Trip(stops=[stop(1, TOKYO), stop(2, OSLO, note=""), stop(3, TOKYO, note="é")])
        run = graph.run(trip, key="trip-1", tags={"tenant": "acme"}, store=store)
        graph.send("trip-1", "signed", "Ada", idempotency_key="s", store=store)
        graph.send("trip-1", "scan", "depot", idempotency_key="1", store=store)
        store.export(run.id, SAMPLES / "run.jsonl")

        unavailable = HTTPError("http://127.0.0.1/pay", 500, "", None, None)
        for name, error in {"bug": KeyError(), "500": unavailable, "late": TimeoutError()}.items():
            with suppress(Exception):
                payments(name, Outside(error)).run(Box(), key=name, store=store)
        with suppress(KeyboardInterrupt):
            bank = Outside(TimeoutError(), KeyboardInterrupt())
            payments("keyed", bank, keyed=True).run(Box(), key="keyed", store=store)

        script = [call("charge", cents=1), call("charge", cents=1), call("look"), "Charged."]
        script += ["Hello.", call("refund"), call("charge", cents=5), "Unsure."]
        agent = clerk(script, store, Outside(KeyError(), "ok", TimeoutError(), TimeoutError()))
        for query in ("Charge.", "Hi.", "Refund."):
            agent.run(query, thread="ada")
        agent.run("Charge.", thread="bob")


def wires(bank):
    async def wire(state, ctx):
        await ctx.effect("wire", bank, 5)

    return Graph(Box, {wire: {None: END, TimeoutError: END}}, name="wires")


def record_more(url):
    with open_store(url) as store:
        wires(Outside()).run(Box(), key="sure", store=store)
        wires(Outside(TimeoutError())).run(Box(), key="unsure", store=store)
        client = Client(store)
        client.submit(trips(Outside()), Trip(stops=[stop(1, OSLO)]), key="queued")
        client.send("queued", "scan", "early")


def record_doubt(location):
    with open_store(location) as store:
        script = [call("charge", cents=1), *["Fine."] * 20]
        agent = clerk(script, store, Outside(TimeoutError()))
        for number in range(20):
            query = LABEL * 4 if number == 10 else "Hi."  # from then on, turns have parents
            agent.run(query, thread="t", key=str(number), tags={"caller": "ada"})


def restored(url, dump="postgres.sql.gz"):
    sql(url, gzip.decompress((SAMPLES / dump).read_bytes()))
    assert sql(url, "SELECT version FROM agentgraph.store") == [(2,)]
    return url


@pytest.fixture(params=["sqlite", "postgres"])
def store(request):
    shutil.copy(SAMPLES / "runs.db", "runs.db")
    is_file = request.param == "sqlite"
    with open_store(
        "runs.db" if is_file else restored(request.getfixturevalue("database"))
    ) as opened:
        yield opened


def test_on_postgresql_workers_go_on_and_prune_keeps_a_doubt(database):
    with open_store(restored(database)) as store:
        assert sql(database, "SELECT version FROM agentgraph.store") == [(3,)]
        client = Client(store)
        client.send("queued", "signed", "Ada")
        Worker(trips(Outside()), store=store).serve(once=True)
        assert client.wait("queued").state["seen"] == ["early", "Ada"]
        finished = {store.find(key).id for key in ("sure", "queued")}
        assert set(store.prune(older_than=0)) == finished
        assert [effect.key for effect in client.load("unsure").in_doubt] == ["wire"]
        assert [turn.status for turn in store.runs(thread="bob")] == ["done"]


@pytest.mark.parametrize("source", ["store", "export"])
def test_a_waiting_run_keeps_its_key_events_and_details_and_goes_on(source, store):
    printer = Outside()
    graph = trips(printer)
    store = store if source == "store" else load_run(SAMPLES / "run.jsonl").store
    run = graph.load("trip-1", store=store)
    assert (run.status, run.tags, run.wakes_at) == (
        "waiting",
        {"tenant": "acme"},
        NEVER.timestamp(),
    )
    assert [(s.at.tzinfo, s.model_fields_set) for s in run.state.stops] == [
        (TOKYO, {"at", "note"}),
        (OSLO, {"at"}),
    ]
    assert [s.at.tzinfo for s in run.state_before(0).stops] == [TOKYO, OSLO, TOKYO]
    assert graph.replay(run).status == "waiting"
    with pytest.raises(ConflictError, match="other values"):
        graph.run(Trip(stops=[]), key="trip-1", store=store)

    graph.send("trip-1", "scan", "a repeat", idempotency_key="1", store=store)
    run = graph.send("trip-1", "scan", "port", store=store)
    assert [(s.at.tzinfo, s.model_fields_set) for s in run.state.stops] == [(OSLO, {"at"})]
    run = graph.send("trip-1", "scan", "door", store=store)
    assert (run.status, list(run.state.seen), run.state.seen.maxlen) == ("done", ["door", "Ada"], 2)
    assert (run.state.label, printer.calls) == (LABEL, [])


@pytest.mark.parametrize(("name", "status"), [("bug", "done"), ("500", "done"), ("late", "paused")])
def test_an_error_keeps_the_outcome_that_it_had(name, status, store):
    bank = Outside()
    graph = payments(name, bank)
    assert bool(graph.load(name, store=store).in_doubt) == (status == "paused")
    run = graph.recover(name, store=store)
    assert (run.status, len(bank.calls)) == (status, status == "done")


def test_a_crashed_call_is_tried_again_under_the_idempotency_key_that_it_had(store):
    bank = Outside()
    graph = payments("keyed", bank, keyed=True)
    sent = graph.load("keyed", store=store).current.effects[0].arguments["value"]
    assert (graph.recover("keyed", store=store).status, bank.calls) == ("done", [sent])


def test_threads_replay_and_go_on(store):
    bank = Outside()
    agent = clerk(["Refunded.", "Bye.", call("charge", cents=6)], store, bank)
    paused, _, first = (store.load(turn.id) for turn in store.runs(thread="ada"))
    assert agent.replay(first).output == "Charged."
    assert (answer(agent, paused, True).output, bank.calls) == ("Refunded.", ["refund"])
    agent.run("Thanks.", thread="ada")
    queries = [m.text for m in agent.history("ada") if m.role == "user"]
    assert queries == ["Charge.", "Hi.", "Refund.", "Thanks."]
    assert "may or may not" in agent.run("Again.", thread="bob").questions[0].prompt


def test_a_stored_agent_has_todays_summary_and_its_code_is_unchanged(store):
    paused = store.load(store.runs(thread="ada")[0].id)
    agent = clerk(["Refunded."], store, Outside())
    assert paused.record.top.shape.summary == agent.graph.shape.summary is not None
    assert replace(agent.graph.shape, summary=None) == agent.graph.shape
    assert store.runs(search="refunded.") == []
    assert [info.id for info in store.runs(search=answer(agent, paused, True).output)] == [
        paused.id
    ]


def test_the_upgrade_gives_each_run_its_cost(store):
    costs = {info.id: info.cost for info in store.runs()}
    assert costs == {id: store.load(id).cost for id in costs}
    assert len(set(costs.values())) > 1


def test_the_upgrade_lets_a_list_say_what_a_journal_says(store):
    listed = {info.id: str(condition_of(info)) for info in store.runs()}
    standings = {info.id: info.standing for info in store.runs()}
    assert listed == {id: str(condition_of(store.load(id).record, standings)) for id in listed}
    assert "failed, in doubt" in listed.values()


@pytest.mark.parametrize("kind", ["sqlite", "postgres"])
def test_the_upgrade_shows_a_doubt_on_every_later_turn(kind, request):
    if kind == "sqlite":
        location = "runs.db"
        Path(location).write_bytes(gzip.decompress((SAMPLES / "doubt.db.gz").read_bytes()))
    else:
        location = restored(request.getfixturevalue("database"), "doubt.sql.gz")
    with open_store(location) as store:
        turns = store.runs()
        assert [info.earlier_doubts for info in turns] == ["charge"] * 19 + [None]
        assert {info.parent is None for info in turns[:-1]} == {True, False}
        store.delete(turns[0].id)
        assert store.backend.was_deleted("19")


def test_a_call_whose_open_key_was_not_stored_is_not_sent_again_under_a_new_one():
    keys = []

    def bank(key: str) -> None:
        keys.append(key)
        raise TimeoutError

    async def pay(box: Box, ctx: Context[None]) -> None:
        await ctx.effect("pay", bank, ctx.idempotency_key("pay"), idempotent=True)

    async def back_off(box: Box, ctx: Context[None]) -> None:
        await ctx.receive("again", bool)

    graph = Graph(Box, {pay: {None: END, TimeoutError: back_off}, back_off: pay})
    graph.run(Box(), store=(store := open_store()))
    store.export(id := store.runs()[0].id, "run.jsonl")
    events = [json.loads(line) for line in Path("run.jsonl").read_text().splitlines()]
    events[0]["format"] = 2
    new = ("keys", "request", "function", "holder", "outcome")
    lines = (json.dumps({k: v for k, v in event.items() if k not in new}) for event in events)
    Path("run.jsonl").write_text("\n".join(lines))
    (store := open_store()).import_run("run.jsonl")
    run = graph.send(id, "again", True, store=store)
    assert (run.status, len(keys)) == ("paused", 1)
