"""Pruning and deleting take all that belongs together, or nothing."""

import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from datetime import UTC, datetime

import pytest

from agentgraph import END, Agent, ConflictError, Graph, Limits, StoreError, tool
from agentgraph.stores.last_turns import forget_turns
from agentgraph.testing import ScriptedModel, call
from tests.kit import Box, Outside, only


def chatter(store, script=lambda request: "ok", **options):
    return Agent(ScriptedModel(script), name="chatter", store=store, display="off", **options)


def said(agent, thread="t"):
    return [message.text for message in agent.history(thread) if message.role == "user"]


def just_before(monkeypatch, store, method, action):
    """Have `action` come between a caller's reading and its first call of the backend's `method`."""
    real = getattr(store.backend, method)

    def late(*args, **options):
        monkeypatch.setattr(store.backend, method, real)
        with ThreadPoolExecutor(1) as elsewhere:
            elsewhere.submit(action).result()
        return real(*args, **options)

    monkeypatch.setattr(store.backend, method, late)


def wires(*outcomes, edge=END):
    async def wire(state, ctx):
        await ctx.effect("wire", bank)

    bank = Outside(*outcomes)
    return Graph(Box, {wire: {None: END, TimeoutError: edge} if edge else END})


def test_prune_keeps_a_doubt_and_what_it_builds_on_until_it_is_settled(store):
    sure = wires().run(Box(), store=store)
    unsure = wires(TimeoutError()).run(Box(), store=store)
    parent = wires().run(Box(), store=store)
    fork = wires(TimeoutError()).fork(parent, at=0)
    for key in ("given up", "settled"):
        with pytest.raises(TimeoutError):
            wires(TimeoutError(), edge=None).run(Box(), key=key, store=store)
    given_up = store.cancel(store.find("given up").id)
    graph = wires(edge=None)
    settled = graph.recover("settled", store=store)
    graph.resume(settled, {settled.questions[0].id: {"result": None}})
    assert set(store.prune(older_than=0)) == {sure.id, settled.id}
    assert {info.id for info in store.runs()} == {unsure.id, parent.id, fork.id, given_up.id}
    assert store.delete(unsure.id) == [unsure.id]


def test_a_doubt_in_any_turn_keeps_its_thread(store):
    bank = Outside(TimeoutError())
    script = ["Hi.", call("pay"), "Unsure.", "Bye.", "Hi."]
    agent = chatter(store, script, tools=tool(lambda: bank(), name="pay"))
    runs = [agent.run(query, thread="t") for query in ("Hi.", "Pay.", "Bye.")]
    other = agent.run("Hi.", thread="other")
    assert [(run.status, bool(run.in_doubt)) for run in runs] == [
        ("done", doubt) for doubt in (False, True, False)
    ]
    assert (store.prune(older_than=0), said(agent)) == ([other.id], ["Hi.", "Pay.", "Bye."])


def test_a_message_during_prune_keeps_its_thread_whole(store, monkeypatch):
    agent = chatter(store)
    for text in "abc":
        agent.run(text, thread="t")
    just_before(monkeypatch, store, "delete", lambda: agent.run("back", thread="t"))
    assert (store.prune(older_than=0), said(agent)) == ([], ["a", "b", "c", "back"])


def test_a_run_that_is_recovered_during_prune_stays(store, monkeypatch):
    async def ask(state, ctx):
        await ctx.ask("ok", "OK?", answer=bool)

    run = store.cancel((graph := only(ask)).run(Box(), store=store).id)
    just_before(monkeypatch, store, "delete", lambda: graph.recover(run))
    assert (store.prune(older_than=0), store.info(run.id).status) == ([], "paused")


def test_a_message_during_delete_thread_goes_with_it(store, monkeypatch):
    agent = chatter(store)
    agent.run("a", thread="t")
    just_before(monkeypatch, store, "delete", lambda: agent.run("back", thread="t"))
    assert (len(store.delete_thread("t")), store.runs()) == (2, [])


@pytest.mark.parametrize("moment", ["read_recent", "create"])
def test_a_message_whose_thread_has_just_gone_begins_it_anew(store, monkeypatch, moment):
    agent = chatter(store)
    for text in "abc":
        agent.run(text, thread="t")
    forget_turns(store.backend)  # as if another process had taken the earlier turns
    just_before(monkeypatch, store, moment, lambda: store.delete_thread("t"))
    agent.run("back", thread="t")
    assert (said(agent), [turn.turn for turn in store.runs()]) == (["back"], [1])


def test_a_cascade_deletes_nothing_if_one_run_is_taken_up_meanwhile(store, monkeypatch):
    parent = (graph := wires()).run(Box(), store=store)
    graph.fork(parent, at=0)
    just_before(monkeypatch, store, "delete", lambda: store.backend.claim(parent.id))
    with pytest.raises(ConflictError, match="another caller"):
        store.delete(parent.id, cascade=True)
    assert len(store.runs()) == 2


def test_a_thread_is_whole_after_any_race_with_its_deletion(store):
    def delete():
        while not stop.wait(0.02):
            store.prune(older_than=0)
            with suppress(ConflictError, StoreError):
                store.delete_thread("t")

    agent, stop = chatter(store, limits=Limits(context_tokens=400)), threading.Event()
    with ThreadPoolExecutor(1) as pool:
        deleting = pool.submit(delete)
        try:
            for number in range(60):
                agent.run(f"{number} " + "word " * 60, thread="t")
                turns = [turn.turn for turn in store.runs(thread="t")]
                assert turns == list(range(len(turns), 0, -1))
        finally:
            stop.set()
    deleting.result()


def test_prune_goes_up_a_chain_and_reads_no_journal_of_what_must_stay(store, monkeypatch):
    agent, graph = chatter(store), wires()
    chain = [graph.run(Box(), store=store)]
    for _ in range(3):
        chain.append(graph.run(Box(), after=chain[-1]))
        turn = agent.run("a", thread="t")
    with pytest.raises(KeyError):
        wires(KeyError(), edge=None).run(Box(), store=store)
    cut = datetime.now(UTC)
    chain += [graph.run(Box(), after=chain[-1]), agent.fork(turn, at=0), agent.run("b", thread="t")]
    with monkeypatch.context() as spying:
        read, starts = store.backend.read, []
        spying.setattr(
            store.backend, "read", lambda id, *at: starts.append(at[:1]) or read(id, *at)
        )
        assert (store.prune(older_than=cut), starts) == ([], [(-1,)])
    assert len(store.prune(older_than=0)) == len(chain) + 3
    assert [info.status for info in store.runs()] == ["failed"]
