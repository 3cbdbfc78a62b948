"""Keys, tags, deps made from tags, pruning, and what a graph can promise."""

import asyncio
import uuid
from contextlib import asynccontextmanager, contextmanager, suppress
from datetime import timedelta

import pytest
from pydantic import Field

from agentgraph import (
    END,
    Agent,
    Client,
    ConflictError,
    Ensure,
    Graph,
    GraphError,
    Migration,
    StoreError,
    load_run,
)
from agentgraph.testing import ScriptedModel, backtest
from tests.kit import Box, Outside, answer, only


async def pause(state, ctx):
    await ctx.ask("ok", "Go on?", answer=bool)


class Stamped(Box):
    stamp: str = Field(default_factory=lambda: uuid.uuid4().hex)
    notes: list[str] = Field(default_factory=list)


def test_a_key_starts_one_run_and_refuses_another_input(store):
    bank = Outside()

    async def pay(state, ctx):
        await ctx.effect("pay", bank, state.count)

    graph, options = only(pay, Stamped), {"key": "order-17", "tags": {"t": "a"}, "store": store}
    first, second = (graph.run(Stamped(count=5, notes=["x"]), **options) for _ in range(2))
    assert (first.is_new, second.is_new, second.state, bank.calls) == (
        True,
        False,
        first.state,
        [5],
    )
    for state, more, field in [
        (Stamped(count=6, notes=["x"]), {}, "count"),
        (Stamped(count=5), {}, "notes"),
        (Stamped(count=5, notes=["x"]), {"tags": {"t": "b"}}, "tags"),
    ]:
        with pytest.raises(ConflictError, match=f"other values for: {field}"):
            graph.run(state, **options | more)
    with pytest.raises(ConflictError, match="other values for: count"):
        Client(store).submit(graph, Stamped(count=6, notes=["x"]), key="order-17")
    assert only(pay, Stamped, name="other").run(Stamped(), **options).id != first.id
    with pytest.raises(
        StoreError, match=r"the key of both run \w+ of other and run \w+ of Stamped"
    ):
        store.find("order-17")


def test_a_key_names_its_run_in_every_method_of_a_store(store):
    graph = only(pause)
    id = graph.run(Box(), key="order-17", store=store).id
    fork = graph.fork("order-17", at=0, store=store)
    assert "order-17" in store and "order-18" not in store
    assert store.load("order-17").id == store.info("order-17").id == id
    assert [info.id for info in store.runs(parent="order-17")] == [fork.id]
    assert list(store.follow("order-17")) == list(store.load(id).events)
    store.send("order-17", "note", 1)
    store.export("order-17", "run.jsonl")
    assert load_run("run.jsonl").record.mailbox.count == 1
    assert store.cancel("order-17").status == store.info(id).status == "cancelled"
    store.delete(fork.id)
    assert store.delete("order-17") == [id]
    with pytest.raises(StoreError, match="There is no run 'order-17'"):
        store.load("order-17")


def test_a_key_of_two_graphs_changes_neither_run(store):
    graphs = [only(pause, name=name) for name in "ab"]
    runs = [graph.run(Box(), key="17", store=store) for graph in graphs]
    for verb in (store.load, store.cancel, store.delete, Client(store).cancel):
        with pytest.raises(StoreError, match="is the key of both"):
            verb("17")
    for graph, run in zip(graphs, runs, strict=True):
        assert graph.load("17", store=store).events == run.events
        [result] = backtest(graph, ["17"], store=store, progress=False).results
        assert result.recorded.id == run.id


def test_a_key_that_is_another_runs_id_does_not_hide_that_run(store):
    graph, other = only(pause), only(pause, name="other")
    first = graph.run(Box(), store=store)
    graph.run(Box(), key=first.id, store=store)
    follower = other.run(Box(), key=first.id, store=store)
    assert store.find(first.id).id == graph.load(first.id, store=store).id == first.id
    assert other.load(first.id, store=store).id == follower.id


def test_an_agent_goes_on_after_a_key(store):
    Agent(ScriptedModel("One."), store=store).run("1", key="first")
    agent = Agent(ScriptedModel("Two."), store=store)
    agent.run("2", after="first")
    assert [message.text for message in agent.messages] == ["1", "One.", "2", "Two."]


def test_a_key_outlives_the_graphs_name_and_works_in_memory():
    run = only(pause, name="old").run(Box(), key="k")
    renamed = only(pause, name="new", migrations=[Migration(renamed_from="old")])
    assert renamed.run(Box(), key="k").id == run.id
    assert renamed.resume("k", {run.questions[0].id: True}).status == "done"


def test_without_a_store_a_key_belongs_to_its_graph_or_agent_even_if_no_run_is_kept():
    graph, twin = only(pause), only(pause)
    assert [g.run(Box(), key="k").is_new for g in (graph, graph, twin)] == [True, False, True]
    assert graph.resume("k", {graph.load("k").questions[0].id: True}).status == "done"
    assert twin.load("k").status == "paused"
    agents = [Agent(ScriptedModel([text]), display="off") for text in ("One.", "Two.")]
    assert [agent.run("Hi.", key="k").output for agent in agents] == ["One.", "Two."]


def test_an_agent_answers_a_key_once():
    agent = Agent(ScriptedModel(["Hello."]), display="off")
    runs = [agent.run("Hi.", key="message-1") for _ in range(2)]
    assert ([run.output for run in runs], len(agent.messages)) == (["Hello."] * 2, 2)
    with pytest.raises(ConflictError, match="query"):
        agent.run("Bye.", key="message-1")


@pytest.mark.parametrize(
    "options", [{"key": ""}, {"key": 17}, {"key": "a\0"}, {"tags": {"a": 1}}, {"tags": ["a"]}]
)
def test_a_bad_key_or_tag_is_refused(options):
    with pytest.raises(GraphError, match="string"):
        only(pause).run(Box(), **options)


def test_runs_are_found_by_tag_and_by_text(store):
    graph = only(pause)
    ada = graph.run(Box(value="Ärger 100%"), tags={"tenant": "acme", "tier": "gold"}, store=store)
    bob = graph.run(Box(), key="Order-9", tags={"tenant": "acme"}, store=store)

    def found(**query):
        return [info.id for info in store.runs(**query)]

    assert found(tags={"tenant": "acme"}) == [bob.id, ada.id]
    assert found(tags={"tenant": "acme", "tier": "gold"}) == found(search="ärger 100%") == [ada.id]
    assert (found(search="order-9"), found(search="1_0"), found(tags={"tier": "acme"})) == (
        [bob.id],
        [],
        [],
    )
    assert store.info(ada.id).tags == graph.fork(ada, at=0).tags == ada.tags


@pytest.mark.parametrize("style", ["plain", "async", "context", "async context"])
def test_deps_are_made_from_the_tags_wherever_the_run_is_taken_up(style):
    log = []

    @contextmanager
    def context(tags):
        yield tags["tenant"]
        log.append("closed")

    @asynccontextmanager
    async def async_context(tags):
        with context(tags) as deps:
            yield deps

    async def async_make(tags):
        return tags["tenant"]

    async def work(state, ctx):
        log.append(ctx.deps)
        await pause(state, ctx)

    makes = {"plain": lambda tags: tags["tenant"], "async": async_make, "context": context}
    graph = only(work, deps=str).bind(make=makes.get(style, async_context))
    runs = [graph.run(Box(), tags={"tenant": name}) for name in ("a", "b")]
    asyncio.run(graph.aresume(runs[0], {runs[0].questions[0].id: True}))
    assert [line for line in log if line != "closed"] == ["a", "b", "a"]
    assert log.count("closed") == (3 if "context" in style else 0)


def test_a_child_makes_its_own_deps_and_a_failing_make_changes_nothing(store):
    async def inner(state, ctx):
        state.value = ctx.deps

    child = only(inner, deps=str).bind(make=lambda tags: tags["tenant"])

    async def outer(state, ctx):
        state.value = (await ctx.call("child", child, Box())).value

    assert only(outer).run(Box(), tags={"tenant": "a"}).state.value == "a"
    with pytest.raises(KeyError):
        child.run(Box(), store=store)
    assert store.runs() == []


def test_prune_keeps_unfinished_runs_and_those_that_they_build_on(store):
    def fail(state):
        raise KeyError

    finish, graph = only(lambda state: None), only(pause)
    base = finish.run(Box(), store=store)
    kept = [base.id, graph.run(Box(), after=base).id]
    with suppress(KeyError):
        only(fail).run(Box(), store=store)
    kept.append(store.find("last").id)
    first = finish.run(Box(), store=store)
    gone = [
        first.id,
        finish.run(Box(), after=first).id,
        store.cancel(graph.run(Box(), store=store).id).id,
    ]
    assert store.prune(older_than=timedelta(hours=1)) == []
    assert sorted(store.prune(older_than=-1)) == sorted(gone)
    assert sorted(info.id for info in store.runs()) == sorted(kept)
    assert answer(graph, store.load(kept[1]), True).status == "done"


def charge(state): ...
def ship(state): ...
def thank(state): ...
def refund(state): ...


@pytest.mark.parametrize(
    ("rows", "path"),
    [
        ({}, None),
        ({charge: {None: ship, OSError: END}}, None),
        (
            {ship: {None: thank, KeyError: refund, OSError: END}},
            r"charge -> ship -\[OSError\]-> END",
        ),
        ({thank: {None: END, OSError: END}}, r"charge -> ship -> thank -\[OSError\]-> END"),
        ({thank: {None: END, OSError: refund}}, None),
    ],
)
def test_ensure_shows_the_path_that_breaks_it(rows, path):
    table = {charge: ship, ship: {None: thank, KeyError: refund}, thank: END, refund: END} | rows
    guards = [Ensure(after=charge, reaches=[thank, refund])]
    if path is None:
        network = Graph(Box, table, guards=guards).to_networkx()
        assert network["ship"]["refund"][0] == {"label": "KeyError", "on_error": True}
    else:
        with pytest.raises(
            GraphError, match=rf"reaches=\[thank, refund\]\) is broken by the path {path}\."
        ):
            Graph(Box, table, guards=guards)
