from pathlib import Path

import pytest

from agentgraph import (
    END,
    ConflictError,
    Graph,
    GraphError,
    StateError,
    StoreError,
    load_run,
    open_store,
)
from agentgraph.graphs import refund
from tests.kit import Box, answer, only


def grow(state):
    state.items.append(f"{len(state.items):1000}")
    state.count += 1
    return "again" if state.count < 3 else "done"


growing = Graph(Box, {grow: {"again": grow, "done": END}})


def test_a_fork_begins_at_a_step_with_changes_and_leaves_its_parent_alone():
    run = growing.run(Box())
    fork = growing.fork(run.id, at=2, changes={"value": "edited"})
    assert (fork.path, fork.state) == (["grow"], run.state.model_copy(update={"value": "edited"}))
    assert (fork.parent.id, fork.parent.relation, fork.parent.step) == (run.id, "fork", 2)
    assert fork.events[0].patch == [{"op": "set", "path": ["value"], "value": "edited"}]
    assert fork.store.load(fork.id).state == fork.state.model_dump()
    assert run.store.load(run.id).events == run.events


def test_a_bad_fork_stores_nothing():
    run = growing.run(Box())
    with pytest.raises(GraphError, match="from 0 to 2"):
        growing.fork(run, at=3)
    with pytest.raises(StateError, match="cuont"):
        growing.fork(run, at=1, changes={"cuont": 1})
    assert len(run.store.runs()) == 1


def test_a_fork_from_behind_a_guard_asks_again():
    paid = answer(refund.graph, refund.graph.run(refund.Ticket(amount=5)), True)
    fork = refund.graph.fork(paid, at=2, changes={"amount": 5000})
    assert [question.prompt for question in fork.questions] == ["Refund 5000.00?"]
    assert refund.graph.fork(paid, at=2).status == "paused"
    assert len(Path("refunds.txt").read_text().splitlines()) == 1


def test_a_fork_into_an_error_handler_has_the_error():
    def fail(state):
        raise KeyError("lost")

    async def handle(state, ctx):
        state.value = repr(ctx.error)

    graph = Graph(Box, {fail: {None: END, KeyError: handle}, handle: END})
    assert graph.fork(graph.run(Box()), at=1).state.value == "KeyError('lost')"


def chain(store, length):
    graph, runs = only(lambda state: state.items.append("x" * 1000)), []
    for _ in range(length):
        state, after = (runs[-1].state, runs[-1].id) if runs else (Box(), None)
        runs.append(graph.run(state, store=store, after=after))
    return runs


def test_runs_that_follow_each_other_store_no_copy_of_their_history():
    with open_store("runs.db") as store:
        last = chain(store, 60)[-1]
        assert len(store.load(last.id).state["items"]) == 60
    assert Path("runs.db").stat().st_size < 400_000  # with copies, 2 MB


def test_an_export_stands_alone_and_imports_once():
    with open_store() as store, open_store("other.db") as other:
        last = chain(store, 3)[-1]
        store.backend.set_target(last.id, "secret/place.py:graph")
        store.export(last.id, "run.jsonl")
        assert "secret/place" not in Path("run.jsonl").read_text()
        other.import_run("run.jsonl")
        assert (other.load(last.id).state, other.load(last.id).parent.id) == (
            last.state.model_dump(),
            last.parent.id,
        )
        with pytest.raises(ConflictError, match="already in"):
            other.import_run("run.jsonl")


def test_a_file_as_windows_saves_it_loads_alike_and_a_damaged_one_says_where():
    run = growing.run(Box(value="a\u2028b"))
    run.store.export(run.id, "run.jsonl")
    lines = Path("run.jsonl").read_bytes().splitlines()
    Path("saved.jsonl").write_bytes(b"\xef\xbb\xbf" + b"\r\n\r\n".join(lines))
    assert load_run("saved.jsonl").state == run.state.model_dump()
    for content, message in [
        (lines[:2] + lines[3:], "event 2 is damaged: an event is missing"),
        ([lines[0], lines[1].replace(run.id.encode(), b"0" * 16)], "from another run"),
        ([*lines[:-1], lines[-1][:20]], "event 4 is damaged"),
        ([lines[0].replace(b'"format":3', b'"format":4')], "format 4.*Upgrade"),
        ([b"[" * 100_000], "event 0 is damaged"),
        ([], "is not a journal"),
    ]:
        Path("bad.jsonl").write_bytes(b"\n".join(content))
        with pytest.raises(StoreError, match=message):
            load_run("bad.jsonl")


def test_delete_never_orphans_a_child():
    with open_store() as store:
        first, second, third = (run.id for run in chain(store, 3))
        with pytest.raises(ConflictError, match=f"Run {second} builds on"):
            store.delete(first)
        assert store.delete(second, cascade=True) == [second, third]
        assert [run.id for run in store.runs()] == [first]
