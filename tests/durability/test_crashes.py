import asyncio
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import tenacity
from hypothesis import given, settings
from hypothesis import strategies as st

from agentgraph import END, ConflictError, Graph, load_run, node, open_store
from tests.durability.trials import kill_trial, race_trial
from tests.kit import Box, Outside, answer, only, tries


@pytest.fixture(autouse=True)
def importable_in_other_processes(monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).parents[2]))


def test_killed_processes_repeat_and_lose_nothing(tmp_path):
    counts = kill_trial(tmp_path, kills=15)
    assert (
        counts["kills"],
        counts["repeated_effects"],
        counts["lost_steps"],
        counts["unreadable_runs"],
    ) == (15, 0, 0, 0)


def test_simultaneous_approvals_from_processes_have_one_effect(tmp_path):
    assert race_trial(tmp_path, rounds=8) == {
        "done": 8,
        "conflict": 24,
        "rounds_with_one_effect": 8,
    }


@pytest.mark.parametrize("location", [":memory:", "runs.db"])
def test_one_of_many_simultaneous_recoveries_wins(location):
    outside, barrier = Outside(ConnectionRefusedError()), threading.Barrier(6)

    async def pay(state, ctx):
        await ctx.effect("pay", outside)

    def recover(run):
        barrier.wait()
        try:
            return only(pay).recover(run).status
        except ConflictError:
            return "conflict"

    with open_store(location) as store, ThreadPoolExecutor(6) as pool:
        with pytest.raises(OSError) as caught:
            only(pay).run(Box(), store=store)
        assert sorted(pool.map(recover, [caught.value.run] * 6)) == [*["conflict"] * 5, "done"]
    assert len(outside.calls) == 2


def test_a_live_owner_keeps_its_run_and_obeys_a_cancel_before_the_next_effect():
    second = Outside()

    def first():
        with open_store("runs.db") as other:
            run_id = other.find("last").id
            with pytest.raises(ConflictError, match="being advanced"):
                graph.recover(run_id, store=other)
            other.cancel(run_id)

    async def work(state, ctx):
        await ctx.effect("first", first)
        await ctx.effect("second", second)

    graph = only(work)
    with open_store("runs.db") as store:
        run = graph.run(Box(), store=store)
        assert (run.status, second.calls) == ("cancelled", [])
        assert (graph.recover(run).status, len(second.calls)) == ("done", 1)


def test_a_cancelled_pause_takes_no_answer_until_it_is_recovered():
    async def ask(state, ctx):
        await ctx.ask("ok", "OK?", answer=bool)

    graph = only(ask)
    run = graph.run(Box())
    with pytest.raises(ConflictError, match="Answer its questions with resume"):
        graph.recover(run)
    assert run.store.cancel(run.id).questions == []
    with pytest.raises(ConflictError, match="is cancelled, not paused"):
        answer(graph, run, True)
    assert answer(graph, graph.recover(run), True).status == "done"
    with pytest.raises(ConflictError, match="is done"):
        run.store.cancel(run.id)


@pytest.mark.parametrize("turns", range(12))
def test_task_cancellation_at_any_turn_of_the_loop_leaves_a_run_that_recovers(turns):
    outside = Outside()

    async def work(state, ctx):
        state.items = await ctx.gather(*(ctx.effect(key, outside, key) for key in "ab"))

    async def cancel_early(store):
        task = asyncio.create_task(graph.arun(Box(), store=store))
        await asyncio.sleep(0)
        for _ in range(turns):
            await asyncio.sleep(0.0002)
        task.cancel()
        await asyncio.wait([task])

    graph = only(work)
    with open_store("runs.db") as store:
        asyncio.run(cancel_early(store))
        (info,) = store.runs()
        run = store.load(info.id) if info.status == "done" else graph.recover(info.id, store=store)
        if run.questions:
            run = answer(graph, run, *({"result": question.key} for question in run.questions))
        assert (info.owned, run.status) == (False, "done")
    assert len(outside.calls) == len(set(outside.calls))


ACTIONS = ["effect", "idempotent", "caught", "flaky", "ask", "gather", "child", "raise"]
rows = st.tuples(
    st.lists(st.sampled_from(ACTIONS), max_size=3), st.integers(0, 3), st.integers(0, 3)
)


def random_graph(spec, ledger):
    """Nodes that do random things through ctx, in a random table with loops and error edges."""

    def act(name, fails=0):
        ledger.append(name)
        if ledger.count(name) <= fails:
            raise OSError(name)
        return name

    async def inner(state, ctx):
        state.value = await ctx.effect("inner", act, state.value) + str(
            await ctx.ask("q", "?", answer=int)
        )

    child = only(inner)

    async def do(action, key, name, state, ctx):
        match action:
            case "effect" | "idempotent":
                return await ctx.effect(key, act, name, idempotent=action == "idempotent")
            case "flaky":
                return await ctx.effect(key, act, name, 1)
            case "caught":
                try:
                    return await ctx.effect(key, act, name, 9)
                except OSError as error:
                    return str(error)
            case "ask":
                return await ctx.ask(key, name, answer=int)
            case "child":
                return (await ctx.call(key, child, Box(value=name))).value
            case "gather":
                return await ctx.gather(
                    *(do(a, key + a, name + a, state, ctx) for a in ("ask", "effect", "child"))
                )

    def make(index, actions):
        async def fn(state, ctx):
            for i, action in enumerate(actions):
                if action == "raise" and len(state.items) % 2 and index == 0:
                    raise KeyError(index)
                state.items.append(
                    await do(action, str(i), f"{index}.{state.count}.{i}", state, ctx)
                )
            state.items.append(repr(ctx.error))
            state.count += 1
            return "done" if state.count > 3 else "ab"[state.count % 2]

        return node(
            fn, name=f"n{index}", retry=tries(5, retry=tenacity.retry_if_exception_type(OSError))
        )

    nodes = [make(index, row[0]) for index, row in enumerate(spec)]
    table = {
        fn: {
            "a": nodes[(i + 1) % len(nodes)],
            "b": nodes[row[1] % len(nodes)],
            "done": END,
            KeyError: nodes[1 + row[2] % (len(nodes) - 1)],
        }
        for i, (fn, row) in enumerate(zip(nodes, spec, strict=True))
    }
    return Graph(Box, table)


def finish(graph, run):
    while run.status != "done":
        if run.status != "paused":
            run = graph.recover(run)
            continue
        # A person who looks into a doubt finds that the call had not begun.
        run = answer(graph, run, *("retry" if q.in_doubt else len(q.prompt) for q in run.questions))
    return run


@settings(max_examples=25)
@given(st.lists(rows, min_size=2, max_size=4))
def test_stopping_after_any_event_changes_neither_the_state_nor_the_effects(spec):
    ledger = []
    graph = random_graph(spec, ledger)
    whole = finish(graph, graph.run(Box()))
    effects = sorted(ledger)
    whole.store.export(whole.id, "whole.jsonl")
    lines = Path("whole.jsonl").read_bytes().splitlines(keepends=True)
    for length in range(1, len(lines)):
        Path("cut.jsonl").write_bytes(b"".join(lines[:length]))
        cut = load_run("cut.jsonl")
        ledger[:] = [
            effect.arguments["name"]
            for scope in cut.record.scopes
            for step in scope.visits
            for effect in step.effects
            for _ in range(len(effect.errors) + (effect.status == "done"))
        ]
        run = finish(graph, cut)
        assert (run.state, run.path, sorted(ledger)) == (whole.state, whole.path, effects), length
