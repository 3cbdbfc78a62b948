"""A long text is stored once, and one past the limit is reported."""

import json
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from agentgraph import Context, StateError, StoreError, Workspace, load_run, open_store, tool
from agentgraph.testing import call
from tests.agent.agents import agent_for, results
from tests.kit import Box, only

MIB = 2**20


def dump(size: int, letter: str = "x") -> str:
    return letter * size


def stored(store):
    return sum(len(line) for run in store.runs() for line in store.backend.read(run.id))


@pytest.mark.parametrize("size", [50_000, 3 * MIB])
def test_a_result_is_stored_once_and_every_reader_gets_all_of_it(size):
    with open_store("runs.db") as store, open_store() as other:
        agent = agent_for([call("dump", size=size), "ok"], dump, store=store)
        run = agent.run("Go.")
        assert size < stored(store) < size * 1.05 + 20_000
        assert store.load(run.id).state["messages"][2]["text"] == "x" * size
        assert list(store.follow(run.id, after=6)) == list(run.events[7:])
        store.export(run.id, "run.jsonl")
        assert Path("run.jsonl").stat().st_size < size * 1.05 + 20_000
        assert list(other.import_run("run.jsonl").events) == list(run.events)
        assert stored(other) == Path("run.jsonl").stat().st_size - len(run.events)
        assert agent.replay(load_run("run.jsonl")).output == "ok"


def test_a_run_that_is_taken_up_again_still_stores_it_once():
    with open_store("runs.db") as store:
        script = [call("dump", size=MIB), "ok"]
        run = agent_for(script, dump, store=store).run("Go.", pause_before=["observe"])
        agent = agent_for(["ok"], dump, store=store)
        agent.resume(run.id, {run.questions[0].id: {}})
        assert results(agent) == ["x" * MIB]
        assert stored(store) < 1.2 * MIB


def test_results_that_together_pass_the_limit_of_an_event_leave_a_thread_usable():
    both = [call("dump", size=33 * MIB, letter=letter) for letter in "ab"]
    agent = agent_for([both, "one", "two"], dump)
    assert [agent.run("Go.", thread="t").output for _ in range(2)] == ["one", "two"]
    assert stored(agent.thread_store) < 67 * MIB


def test_past_the_limit_the_model_is_told_and_the_call_is_on_record():
    def keep(workspace: Workspace):
        workspace["all"] = "x" * 49 * MIB
        return "Kept."

    # Short enough in characters, but JSON takes six bytes for each.
    calls = [call("dump", size=70 * MIB), call("dump", size=9 * MIB, letter="\x01"), call("keep")]
    agent = agent_for([calls, "ok"], [dump, tool(keep)])
    run = agent.run("Go.")
    assert all(
        text.startswith("The call ran") and "limit of 48 MiB" in text for text in results(agent)
    )
    effects = [effect for step in run.steps if step.node == "act" for effect in step.effects]
    assert [effect.status for effect in effects] == ["done"] * 3
    assert (agent.workspace, list(run.in_doubt)) == ({}, [])


def test_an_effect_past_the_limit_says_so_and_is_not_repeated():
    async def fetch(box: Box, ctx: Context[None]) -> None:
        await ctx.effect("dump", dump, 70 * MIB)

    with pytest.raises(StateError, match=r"'dump' ran.*over the limit of 64 MiB") as caught:
        only(fetch).run(Box())
    assert "annotation" not in str(caught.value)
    assert [effect.key for effect in caught.value.run.in_doubt] == ["dump"]


@given(
    st.recursive(
        st.sampled_from([None, "short", "a" * 1000, "é" * 2000]),
        lambda parts: st.lists(parts, max_size=3) | st.dictionaries(st.sampled_from("0k"), parts),
        max_leaves=6,
    )
)
def test_any_value_with_long_texts_reads_back_as_it_was(value):
    async def echo(box: Box, ctx: Context[None]) -> None:
        first = await ctx.effect("first", lambda: value)
        box.value = [first, await ctx.effect("second", lambda given: given, first)]

    run = only(echo).run(Box())
    assert list(run.store.load(run.id).events) == list(run.events)
    assert run.state.value == [value, value]


@pytest.mark.parametrize("seq", [-1, 0, 999, "5"])
def test_a_pointer_to_nothing_is_damage(seq):
    run = agent_for([call("dump", size=1000), "ok"], dump).run("Go.")
    run.store.export(run.id, "run.jsonl")
    events = list(map(json.loads, Path("run.jsonl").read_text().splitlines()))
    next(event for event in events if "texts" in event)["texts"][0][1] = seq
    Path("run.jsonl").write_text("\n".join(map(json.dumps, events)))
    with pytest.raises(StoreError, match="is damaged"):
        load_run("run.jsonl")
