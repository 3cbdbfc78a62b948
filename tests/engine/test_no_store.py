"""A run that is given no store has one all the same, whenever it is asked for."""

import time
from concurrent.futures import ThreadPoolExecutor
from typing import Literal

import pytest

from agentgraph import END, Graph, StateError
from tests.kit import Box, only


def count(box) -> Literal["again", "done"]:
    box.count += 1
    return "again" if box.count < box.value else "done"


graph = Graph(Box, {count: {"again": count, "done": END}})


def test_its_store_has_the_whole_run_and_its_true_times():
    run = graph.run(Box(value=3, items=["Needle"]))
    ended = time.time()
    (info,) = run.store.runs(search="needle")
    assert (info.id, info.status, info.steps, info.owned) == (run.id, "done", 3, False)
    assert info.created < info.updated <= ended
    assert run.store.load(run.id).events == run.events


def test_one_that_failed_can_be_recovered():
    def once(box):
        box.count = errors.pop()

    errors = [1, "no number"]
    with pytest.raises(StateError) as raised:
        only(once).run(Box())
    assert only(once).recover(raised.value.run).state.count == 1


@pytest.mark.parametrize("steps", [1, 50, 500])
def test_another_thread_can_read_and_cancel_it_as_it_runs(steps):
    stream, cancelling = graph.stream(Box(value=10**9), max_steps=10**9), None
    with ThreadPoolExecutor(1) as pool:
        for event in stream:
            if event.seq == steps:
                cancelling = pool.submit(stream.run.store.cancel, stream.run.id)
    assert len(cancelling.result().steps) >= steps
    assert stream.run.status == "cancelled"
    assert stream.run.store.load(stream.run.id).events == stream.run.events
