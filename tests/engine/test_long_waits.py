"""A run that waits again and again is woken from its snapshot, and does as it would without one."""

import sqlite3
import time
from collections import Counter
from contextlib import closing, suppress
from datetime import datetime
from decimal import Decimal
from itertools import cycle
from typing import Literal
from zoneinfo import ZoneInfo

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from agentgraph import (
    END,
    AgentGraphError,
    Client,
    ConflictError,
    DriftError,
    Graph,
    Guard,
    InDoubtError,
    Migration,
    State,
    StoreError,
    Usage,
    Worker,
    load_run,
    open_store,
)
from agentgraph.api import verbs
from agentgraph.engine.hooks import NO_HOOKS
from agentgraph.journal import events
from agentgraph.journal.summary import doubts_of
from agentgraph.stores import loading
from agentgraph.stores.base import Query, UnreachableError
from tests.engine.random_graphs import LEAVES, Ledger, as_node, names_of
from tests.kit import Box, answer, only, tries

TURNS = 20
MOST_DECODED = 200  # in a wake. Sixty turns have 480 events.


async def add(box, ctx) -> Literal["again", "done"]:
    price = await ctx.effect("price", list, [box.count])
    number = await ctx.receive("number", int)
    box.count = price[0] + number
    return "again" if number else "done"


graph = Graph(Box, {add: {"again": add, "done": END}})


def send(store, number=1, key=None):
    return graph.send("sum", "number", number, idempotency_key=key, store=store)


def begin(store, count=0, turns=TURNS):
    graph.run(Box(count=count), key="sum", store=store)
    for turn in range(turns):
        run = send(store, key=f"event {turn}")
    assert run.recent.skipped
    return run


def by_worker(store):
    Client(store).send("sum", "number", 1)
    Worker(graph, store=store).serve(once=True)
    return graph.load("sum", store=store)


def by_key(store):
    return graph.send(graph.run(Box(), key="sum", store=store), "number", 1)


@pytest.mark.parametrize("wake", [send, by_worker, by_key])
def test_an_event_costs_no_more_as_the_run_grows(store, decoded, wake):
    id = begin(store, turns=6).id
    for _ in range(50):
        store.send(id, "number", 1)
    send(store)
    for turn in range(58, 66):
        decoded.clear()
        assert wake(store).state.count == turn
        assert 0 < len(decoded) < MOST_DECODED


def test_nor_to_a_run_that_follows_another(decoded):
    first = graph.send(graph.run(Box(count=7)), "number", 0)
    run = graph.run(first.state, after=first)
    for _ in range(40):
        decoded.clear()
        run = graph.send(run, "number", 1)
        assert len(decoded) < MOST_DECODED
    assert run.state.count == run.store.load(run.id).state["count"] == 47


def test_nor_does_an_answer(store, decoded):
    async def ask(box, ctx) -> Literal["again", "done"]:
        box.count += await ctx.ask("more", "How many?", answer=int)
        return "again"

    asking = Graph(Box, {ask: {"again": ask, "done": END}})
    first = run = asking.run(Box(), store=store)
    for _ in range(50):
        decoded.clear()
        run = answer(asking, run, 2)
        assert len(decoded) < MOST_DECODED / 2
    assert run.state.count == 100
    with pytest.raises(ConflictError, match="has been answered already"):
        answer(asking, first, 2)


def test_nor_does_a_visit_that_points_at_earlier_texts_and_children(decoded):
    text, child = "long " * 400, only(add_one)

    async def poll(box, ctx) -> Literal["again", "done"]:
        box.value = await ctx.effect("page", lambda: text, read_only=True)
        box.count = (await ctx.call("child", child, Box(count=box.count))).count
        await ctx.receive("go", int)
        return "again"

    polling = Graph(Box, {poll: {"again": poll, "done": END}})
    run = polling.run(Box())
    for _ in range(40):
        run.store.send(run.id, "go", 1)
        decoded.clear()
        run = polling.send(run, "go", 1)
        assert len(decoded) < MOST_DECODED
    assert (run.state.count, run.state.value) == (80, text)
    decoded.clear()
    last_visits = list(run.store.follow(run.id, after=len(run.recent.events) - 30))
    assert text in str(last_visits) and len(decoded) < 35


def add_one(box):
    box.count += 1


def test_a_large_state_is_written_only_once_the_events_outweigh_it():
    run = graph.run(Box(value="x" * 300_000))
    places = {(run := graph.send(run, "number", 1)).recent.skipped for _ in range(40)}
    assert len(places - {0}) == 2


def test_a_repeat_of_an_old_event_is_dropped(store):
    id = begin(store).id
    assert send(store, 100, key="event 0").state.count == TURNS
    # As when the first copy is read between the sender's look and its post.
    repeat = events.EventReceived(name="number", value=100, key="event 1", sent_at=0)
    store.backend.post(id, events.encode(repeat), 0, 2**20)
    assert [send(store).state.count for _ in range(8)] == list(range(TURNS + 1, TURNS + 9))
    assert send(store, 0).status == send(store, 100, key="event 2").status == "done"
    with pytest.raises(ConflictError, match="has finished"):
        send(store, 100, key="a new one")


def test_the_older_steps_are_there_for_all_that_needs_them(store):
    run = begin(store)
    assert (run.path, run.state_before(3).count) == (["add"] * TURNS, 3)
    assert [event.seq for event in run.events] == list(range(len(run.events)))
    assert f"{TURNS} steps" in run.draw().dot
    assert graph.fork(run, at=2).state.count == 2
    assert graph.replay(store.load(run.id)).state.count == TURNS
    store.export(run.id, "run.jsonl")
    exported = load_run("run.jsonl")
    assert exported.events == run.events
    assert graph.send(exported, "number", 9, idempotency_key="event 0").state.count == TURNS


def test_they_are_there_after_the_store_is_closed_too(store):
    run = begin(store)
    store.close()
    assert len(run.steps) == TURNS


def test_but_not_once_the_run_is_deleted_whatever_has_its_key_since(store):
    run = begin(store)
    store.delete(run.id)
    assert store.backend.runs(Query()) == []
    assert begin(store, count=500).state.count == 500 + TURNS
    with pytest.raises(StoreError, match="was deleted"):
        _ = run.steps


def test_a_run_can_follow_one_that_follows_another_and_has_a_snapshot(store):
    first = graph.send(graph.run(Box(), store=store), "number", 0)
    second = graph.run(first.state, after=first)
    for _ in range(TURNS):
        second = graph.send(second, "number", 1)
    second = graph.send(second, "number", 0)
    assert second.recent.skipped

    third = graph.run(second.state, after=second)

    assert graph.send(third, "number", 2).state.count == TURNS + 2
    assert store.load(third.id).events[0].shape == graph.shape


def test_a_run_cannot_follow_a_deleted_one_whose_key_another_has(store):
    old = graph.send(graph.run(Box(count=1), key="sum", store=store), "number", 0)
    store.delete("sum")
    graph.send(graph.run(Box(count=2), key="sum", store=store), "number", 0)

    with pytest.raises(StoreError, match="was deleted"):
        graph.run(old.state, after=old)


def test_an_answer_is_not_missed_by_a_wake_in_the_same_call(store):
    async def ask(box, ctx):
        await ctx.ask("go", "Go?", answer=bool)

    def count(box) -> Literal["again", "done"]:
        box.count += 1
        return "again" if box.count < loading.FEWEST_EVENTS else "done"

    async def wait(box, ctx):
        box.value = await ctx.receive("late", str)

    def send_too_late(event):
        if event.kind == "run_stopped" and event.status == "waiting":
            store.send(event.run_id, "late", "here")

    asking = Graph(Box, {ask: count, count: {"again": count, "done": wait}, wait: END})
    run = asking.run(Box(), store=store)
    run = asking.resume(run, {run.questions[0].id: True}, on_event=send_too_late)

    assert (run.status, run.state.value) == ("done", "here")
    assert run.recent.skipped


def test_a_run_that_is_being_streamed_has_all_its_steps_so_far():
    seen, store = [], open_store()
    run = begin(store)
    store.send(run.id, "number", 1)
    job = verbs.send(graph.plan, run, "number", 1, None, None, store)
    job.with_listener(lambda event: seen.append(len(job.run.steps))).wait()
    assert (seen[0], seen[-1]) == (TURNS, TURNS + 2)


@pytest.mark.parametrize(
    "damage",
    [
        "DELETE FROM snapshots",
        "DELETE FROM snapshots; DELETE FROM read_keys",
        "UPDATE snapshots SET body = 'nonsense'",
        """UPDATE snapshots SET body = replace(body, '"count":', '"count":9')""",
        "UPDATE snapshots SET seq = seq - 8",
        "UPDATE snapshots SET seq = 1e6",
    ],
)
def test_a_bad_snapshot_is_made_anew(damage, decoded):
    with open_store("runs.db") as store:
        begin(store, turns=30)
    with closing(sqlite3.connect("runs.db")) as db:
        db.executescript(damage)
    with open_store("runs.db") as store:
        assert send(store).state.count == 31
        decoded.clear()
        assert send(store, 100, key="event 0").state.count == 31
        assert len(decoded) < 30


def test_a_snapshot_has_no_secret_and_goes_with_its_run(monkeypatch):
    monkeypatch.setenv("SHOP_API_KEY", secret := "sk-0123456789abcdefghijklmnop")

    def pay(token):
        raise InDoubtError(f"no reply for {token}", pause=False)

    async def buy(box, ctx) -> Literal["again", "done"]:
        if not box.count:
            with suppress(InDoubtError):
                await ctx.effect("pay", pay, secret)
        box.count += await ctx.receive("number", int)
        return "again"

    buying = Graph(Box, {buy: {"again": buy, "done": END}})
    with open_store("runs.db") as store, closing(sqlite3.connect("runs.db")) as db:
        run = buying.run(Box(), store=store)
        for _ in range(8):
            run = buying.send(run, "number", 1)
        [(body,)] = db.execute("SELECT body FROM snapshots").fetchall()
        assert b"no reply for" in body and secret.encode() not in body
        assert db.execute("SELECT * FROM read_keys").fetchall()
        store.delete(run.id)
        assert not db.execute("SELECT 1 FROM snapshots UNION SELECT 1 FROM read_keys").fetchall()


class Reply(State):
    usage: Usage = Usage(3, 4)
    model: str = "m"
    cost: Decimal = Decimal("0.01")


class Diary(State):
    when: datetime | None = None
    spent: Decimal = Decimal(0)


def test_usage_cost_and_details_are_carried():
    paris = datetime(2030, 1, 1, tzinfo=ZoneInfo("Europe/Paris"))

    async def write(diary, ctx) -> Literal["again", "done"]:
        await ctx.receive("go", int)
        await ctx.effect("model", Reply, read_only=True)
        return "again"

    writing = Graph(Diary, {write: {"again": write, "done": END}})
    run = writing.run(Diary(when=paris))
    for _ in range(10):
        run = writing.send(run, "go", 1)
    assert run.recent.skipped and run.state.when.tzinfo == paris.tzinfo
    assert (run.usage, run.usage_by_model) == (Usage(30, 40), {"m": Usage(30, 40)})
    assert run.cost == Decimal("0.10")


@pytest.mark.parametrize("is_vetted", [True, False])
def test_a_guard_that_comes_later_knows_the_edges_that_were_taken(is_vetted):
    def check(box) -> Literal["yes", "no"]:
        return "yes" if is_vetted else "no"

    def vet(box) -> Literal["yes", "no"]:
        return "yes"

    def pay(box):
        pass

    loop = {add: {"again": add, "done": pay}, pay: END}
    first = Graph(Box, {check: {"yes": add, "no": add}, **loop})
    renamed = [Migration(nodes={"check": "vet"})]
    second = Graph(Box, {vet: {"yes": add, "no": add}, **loop}, migrations=renamed)
    guarded = Graph(
        Box,
        {vet: {"yes": add, "no": END}, **loop},
        migrations=renamed,
        guards=[Guard(vet, "yes", protects=pay)],
    )
    run = first.run(Box())
    for version in [first] * 10 + [second] * 10:
        run = version.send(run, "number", 1)
    if is_vetted:
        assert guarded.send(run, "number", 0).path[-1] == "pay"
    else:
        with pytest.raises(DriftError, match="never took that edge"):
            guarded.send(run, "number", 0)


class Flaky(Ledger):
    """Its calls end as `outcomes` say, over and over. After a crash, nothing more is stored."""

    def __init__(self, outcomes):
        self.calls, self.done, self.outcomes, self.is_dead = [], Counter(), cycle(outcomes), False

    async def act(self, name: str, note: str = "") -> str:
        self.calls.append((name, note))
        self.done[name] += 1
        if (outcome := next(self.outcomes)) == "crash":
            self.is_dead = True
        elif outcome:
            raise outcome("no")
        return name

    async def act_elsewhere(self, name: str) -> str:
        return await self.act(name)

    async def act_once(self, name: str, key: str) -> str:
        return await self.act(name, key)

    async def look(self) -> None:
        pass


def life_of(steps, outcomes, moves, fewest_events):
    """All that comes of a graph that loops for ever, and how often it was woken from a snapshot."""
    gate = as_node("receive", "gate")
    nodes = [
        as_node(part, str(i), retry=tries(2) if way == "retry" else None)
        for i, (part, way) in enumerate(steps)
    ]
    table = {gate: {None: nodes[0], KeyError: END}} | {
        fn: {None: to} | ({Exception: gate} if way == "skip" else {})
        for fn, to, (_, way) in zip(nodes, [*nodes[1:], gate], steps, strict=True)
    }
    endless, store, ledger = Graph(Box, table, deps=Ledger), open_store(), Flaky(outcomes)
    names = [n for i, (p, _) in enumerate(steps) for n in names_of(p, str(i), *LEAVES)]
    clock, append, story, woken = [1e9], store.backend.append, [], 0

    def append_unless_dead(*args):
        if ledger.is_dead:
            raise UnreachableError("crashed")
        return append(*args)

    def move(run, choice, number):
        clock[0] += 100 if choice == "later" else 1
        if choice in ("early", "bad", "repeat"):
            name = ["gate", *names][number % (len(names) + 1)]
            key = "once" if choice == "repeat" else f"{clock}"
            return store.send(run.id, name, "bad" if choice == "bad" else 1, idempotency_key=key)
        if run.status not in ("paused", "waiting"):
            return endless.recover(run.id, deps=ledger, store=store)
        question = run.waits[number % len(run.waits)]
        if choice == "later" or question.waits_for == "clock":
            clock[0] += 100
            return verbs.wake(endless.plan, run.id, ledger, store).wait()
        if question.event:
            key = f"{clock}"
            return endless.send(run, question.event, 1, idempotency_key=key, deps=ledger)
        doubt = ["retry", "fail", {"result": "said"}][number % 3]
        return endless.resume(run, {question.id: doubt if question.in_doubt else True}, deps=ledger)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(loading, "FEWEST_EVENTS", fewest_events)
        patch.setattr(loading, "EVENT_WEIGHT", 10**9)
        patch.setattr(store.backend, "append", append_unless_dead)
        patch.setattr(time, "time", lambda: clock[0])
        patch.setattr(NO_HOOKS, "now", lambda: clock[0])
        patch.setattr(NO_HOOKS, "new_id", lambda: "0" * 16)
        id = endless.run(Box(), deps=ledger, store=store).id
        for choice, number in moves:
            run, ledger.is_dead = store.load(id), False
            woken += bool(run.recent.skipped)
            story.append((run.status, run.passed_over, store.info(id).problem))
            assert set(run.record.suspects.in_doubt) == set(run.in_doubt)
            assert doubts_of(run.record) == (store.info(id).in_doubt, store.info(id).in_flight)
            try:
                move(run, choice, number)
            except (AgentGraphError, OSError, ValueError, ExceptionGroup) as error:
                story.append(repr(error))
    return (store.load(id).events, ledger.calls, story), woken


programs = st.recursive(
    st.sampled_from([*(leaf for leaf in LEAVES if leaf != "fresh arguments"), "changing key"]),
    lambda parts: st.tuples(
        st.sampled_from(["in turn", "gather", "limited", "child", "race"]),
        st.lists(parts, min_size=1, max_size=3),
    ),
    max_leaves=4,
)
ways = st.sampled_from(["skip", "skip", "retry", "fail"])
outcomes = st.sampled_from([None, ValueError, ConnectionRefusedError, TimeoutError, "crash"])
moves = st.tuples(
    st.sampled_from([*["go on"] * 8, "later", "early", "bad", "repeat"]), st.integers(0, 5)
)


def test_a_run_does_the_same_whether_it_wakes_from_snapshots_or_from_its_whole_journal():
    wakes = []

    @settings(max_examples=15)
    @given(
        st.lists(st.tuples(programs, ways), min_size=1, max_size=3),
        st.lists(outcomes, min_size=2, max_size=6),
        st.lists(moves, min_size=15, max_size=25),
    )
    def holds(steps, outcomes, moves):
        from_snapshots, woken = life_of(steps, outcomes, moves, fewest_events=0)
        assert (from_snapshots, 0) == life_of(steps, outcomes, moves, fewest_events=10**9)
        wakes.append(woken)

    holds()
    assert sum(wakes) > 10 * len(wakes)


def test_a_run_object_stays_as_it_was(store):
    kept = begin(store)
    assert [send(store, n).status for n in (1, 1, 0)] == ["waiting", "waiting", "done"]
    assert (kept.status, kept.state.count, len(kept.path)) == ("waiting", TURNS, TURNS)


def test_edits_to_a_run_object_change_nothing(store):
    begin(store).current.effects[0].result[0] = 1000
    assert [send(store).state.count for _ in range(3)] == [TURNS + 1, TURNS + 2, TURNS + 3]


def test_nor_do_edits_to_the_events_that_a_listener_got(store):
    begin(store)
    for turn in range(1, 5):
        heard = []
        assert (
            graph.send("sum", "number", 1, store=store, on_event=heard.append).state.count
            == TURNS + turn
        )
        next(event for event in heard if event.kind == "effect_finished").result[0] = 1000


def test_what_another_process_did_meanwhile_counts():
    with open_store("runs.db") as here, open_store("runs.db") as there:
        begin(here)
        send(there, 100)
        assert send(here).state.count == TURNS + 101
