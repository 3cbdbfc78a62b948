"""What every backend must do."""

import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from agentgraph import ConflictError, GraphError, StoreError, open_store
from agentgraph.stores.base import Heads, Labels, Position, Query, Snapshot

RUNNING = Position("running", "a", 0, 0)
PAUSED = Position("paused", "b", 1, 7)


@pytest.fixture(params=[":memory:", "runs.db", "postgres"])
def backend(request):
    location = (
        request.getfixturevalue("store_url") if request.param == "postgres" else request.param
    )
    with open_store(location) as store:
        yield store.backend


def add(backend, run_id, graph="g", parent=None, position=PAUSED):
    token = backend.create(run_id, graph, parent, [b"0"], RUNNING)
    backend.append(run_id, token, 1, [b"1"], position, False)
    return token


def ids(backend, **query):
    return [run.id for run in backend.runs(Query(**query))]


def test_lines_come_back_exactly_and_in_slices(backend):
    lines = [b'{"a":1}', '"é\\u0000 \'; DROP TABLE runs; --"'.encode(), b'"' + b"x" * 2**20 + b'"']
    token = backend.create("r", "g", None, lines[:1], RUNNING)
    backend.append("r", token, 1, lines[1:], RUNNING, True)
    assert (backend.read("r"), backend.read("r", 1, 2), backend.read("r", 3)) == (
        lines,
        lines[1:2],
        [],
    )


def test_an_owner_may_repeat_lines_but_not_skip_any(backend):
    token = add(backend, "r", position=RUNNING)
    backend.append("r", token, 1, [b"1", b"2"], RUNNING, False)
    backend.append("r", token, 3, [], RUNNING, True)
    with pytest.raises(ConflictError):
        backend.append("r", token, 4, [b"4"], RUNNING, False)
    assert backend.read("r") == [b"0", b"1", b"2"]


def test_a_run_has_one_owner_until_it_stops_or_is_released(backend):
    token = add(backend, "r", position=RUNNING)
    with pytest.raises(ConflictError):
        backend.claim("r")
    backend.release("r", token)
    token = backend.claim("r")
    assert backend.runs(Query())[0].owned
    backend.append("r", token, 2, [b"2"], PAUSED, True)
    assert not backend.runs(Query())[0].owned
    assert backend.claim("r") > token


def test_a_former_owner_can_neither_append_nor_release(backend):
    old = add(backend, "r")
    with pytest.raises(ConflictError):
        backend.append("r", old, 2, [b"late"], RUNNING, False)
    new = backend.claim("r")
    backend.release("r", old)
    with pytest.raises(ConflictError):
        backend.append("r", old, 2, [b"late"], RUNNING, False)
    backend.append("r", new, 2, [b"2"], RUNNING, False)
    assert backend.read("r") == [b"0", b"1", b"2"]


def test_only_the_owner_saves_a_snapshot_and_its_keys_go_with_the_run(backend):
    old = add(backend, "r")
    token = backend.claim("r")
    backend.save_snapshot("r", old, Snapshot(1, b"late"), [b"x"])
    assert backend.read_recent("r") == (None, [b"0", b"1"])
    backend.save_snapshot("r", token, Snapshot(1, b"first"), [b"a"])
    backend.append("r", token, 2, [b"2", b"3"], RUNNING, False)
    backend.save_snapshot("r", token, Snapshot(2, b"\0second"), [b"a", b"b"])
    assert backend.read_recent("r") == (Snapshot(2, b"\0second"), [b"2", b"3"])
    keys = [b"a", b"b", b"x"]
    assert [backend.find_keys("r", seq, keys) for seq in (1, 2)] == [{b"a"}, {b"a", b"b"}]
    backend.release("r", token)
    backend.delete("r")
    add(backend, "r")
    assert (backend.read_recent("r")[0], backend.find_keys("r", 2, keys)) == (None, set())


def test_one_of_many_simultaneous_claims_wins(backend):
    add(backend, "r")
    barrier = threading.Barrier(8)

    def claim(_):
        barrier.wait()
        try:
            return backend.claim("r")
        except ConflictError:
            return None

    with ThreadPoolExecutor(8) as pool:
        assert len(list(filter(None, pool.map(claim, range(8))))) == 1


def test_a_request_to_cancel_holds_through_owners_until_the_run_has_ended(backend):
    token = add(backend, "r", position=RUNNING)
    assert not backend.append("r", token, 2, [b"2"], RUNNING, False)
    backend.request_cancel("r")
    assert backend.append("r", token, 3, [b"3"], PAUSED, False)
    assert ids(backend, due_by=time.time()) == ["r"]
    token = backend.claim("r")
    assert backend.append("r", token, 4, [b"4"], RUNNING, False)
    backend.append("r", token, 5, [b"5"], PAUSED._replace(status="cancelled"), False)
    backend.request_cancel("r")  # it has no owner to ask
    assert not backend.append("r", backend.claim("r"), 6, [b"6"], RUNNING, False)


def test_lists_are_filtered_paged_and_newest_first(backend):
    add(backend, "aa")
    add(backend, "ab", graph="h'; --", parent="aa", position=Position("done", None, 2, 9))
    add(backend, "b%")
    backend.set_target("ab", "app.py:graph")
    assert ids(backend) == ["b%", "ab", "aa"]
    assert ids(backend, statuses=["paused", "failed"]) == ["b%", "aa"]
    assert (
        ids(backend, graph="h'; --")
        == ids(backend, parent="aa")
        == ids(backend, limit=1, offset=1)
        == ["ab"]
    )
    assert (ids(backend, prefix="a"), ids(backend, prefix="%"), ids(backend, prefix="_")) == (
        ["ab", "aa"],
        [],
        [],
    )
    (info,) = backend.runs(Query(prefix="ab"))
    assert (info.status, info.node, info.steps, info.tokens, info.target) == (
        "done",
        None,
        2,
        9,
        "app.py:graph",
    )
    assert info.created <= info.updated


def test_ids_are_unique_and_parents_exist(backend):
    add(backend, "r")
    with pytest.raises(ConflictError):
        add(backend, "r")
    with pytest.raises(StoreError):
        add(backend, "orphan", parent="nobody")
    assert ids(backend) == ["r"]


@pytest.mark.parametrize("verb", ["read", "claim", "request_cancel", "delete"])
def test_an_unknown_run_is_named(backend, verb):
    with pytest.raises(StoreError, match="no run 'nobody'"):
        getattr(backend, verb)("nobody")


def test_delete_spares_parents_and_owned_runs(backend):
    add(backend, "parent")
    token = add(backend, "child", parent="parent", position=RUNNING)
    for run_id in ("parent", "child"):
        with pytest.raises(ConflictError):
            backend.delete(run_id)
    backend.release("child", token)
    backend.delete("child")
    add(backend, "next")
    assert (ids(backend), backend.read("next")) == (["next", "parent"], [b"0", b"1"])


def test_a_commit_tells_of_mail_that_the_journal_lacks_and_of_a_cancel_first(backend):
    token = backend.create("r", "g", None, [b"0"], RUNNING)
    backend.post("r", b"event", 0, 100)
    assert backend.append("r", token, 1, [b"1"], RUNNING, False) == "mail"
    assert backend.append("r", token, 2, [b"2"], RUNNING._replace(mail=1), False) is None
    backend.request_cancel("r")
    assert backend.append("r", token, 3, [b"3"], RUNNING, False) == "cancel"


def test_a_run_that_is_made_for_workers_is_free_at_once(backend):
    token = backend.create("r", "g", None, [b"0"], RUNNING._replace(scheduled=True))
    assert [info.standing for info in backend.runs(Query(graph="g", is_free=True))] == ["queued"]
    with pytest.raises(ConflictError):
        backend.append("r", token, 1, [b"1"], RUNNING, False)


def test_heads_are_the_oldest_free_run_of_each_lane_or_caller(backend):
    queued = RUNNING._replace(scheduled=True)
    for id in ("ax1", "ax2", "ay1", "bz1", "bz2", "cw1"):
        backend.create(
            id, "g", None, [b"0"], queued, Labels(None, {"caller": id[0]}, id[1], int(id[2]))
        )
    backend.claim("bz1")

    def heads(after, per_caller, limit=9):
        return ids(backend, graph="g", is_free=True, heads=Heads(after, per_caller), limit=limit)

    assert heads("", False) == ["ax1", "ay1", "bz2", "cw1"]
    assert (heads("", True, 2), heads("a\2", True)) == (["ax1", "bz2"], ["bz2", "cw1"])
    assert sorted(ids(backend, ids=["ax1", "ax2", "ay1", "bz2"], is_next=True)) == ["ax1", "ay1"]


@pytest.mark.parametrize("bad", [{"status": "finished"}, {"limit": -1}, {"offset": "2"}])
def test_a_list_that_makes_no_sense_is_refused(bad):
    with open_store("runs.db") as store, pytest.raises(GraphError, match=next(iter(bad))):
        store.runs(**bad)
