"""The embedded worker, and the trials of waiting runs."""

import asyncio
import logging
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest

from agentgraph import END, Client, Graph, GraphError, Worker, open_store
from tests.durability.waits import key_trial, kill_trial
from tests.kit import Box, only
from tests.servers import eventually


@pytest.fixture(params=["runs.db", "postgres"])
def location(request, tmp_path):
    is_file = request.param != "postgres"
    return str(tmp_path / request.param) if is_file else request.getfixturevalue("database")


def assert_sound(counts, orders):
    faults = [counts[name] for name in ("repeated_effects", "lost_effects", "wrong_outcomes")]
    assert (faults, counts["thank"] + counts["refund"]) == ([0, 0, 0], orders)
    assert counts["kills"]


def test_killing_workers_repeats_nothing_and_each_race_has_one_outcome(location, tmp_path):
    assert_sound(kill_trial(location, tmp_path, 80), 80)


def test_the_same_holds_on_temporal(database, temporal, tmp_path):
    assert_sound(kill_trial(database, tmp_path, 60, temporal.address), 60)


def test_four_processes_that_start_one_key_make_one_run(location, tmp_path):
    assert key_trial(location, tmp_path, 15) == {"runs": 15, "charges": 15}


def test_once_does_what_is_due_and_a_bad_run_blocks_nothing(location, caplog):
    async def work(state, ctx):
        await ctx.sleep("nap", state.count)
        if state.value == "fail":
            raise KeyError
        state.value = ctx.deps

    made = []

    def make(tags):
        made.append(tags)
        return tags["tenant"]

    graph = only(work, deps=str).bind(make=make)
    with open_store(location) as store, caplog.at_level(logging.WARNING):
        client, tags = Client(store), {"tenant": "acme"}
        ids = [client.submit(graph, Box()) for _ in range(3)]
        ids += [
            client.submit(graph, box, tags=tags)
            for box in (Box(value="fail"), Box(count=60), Box())
        ]
        Worker(graph, store=store, concurrency=1).serve(once=True)
        assert [store.info(id).status for id in ids] == [
            *["running"] * 3,
            "failed",
            "waiting",
            "done",
        ]
        assert (client.wait(ids[-1]).state["value"], len(made)) == ("acme", 6)
    assert caplog.text.count("KeyError: 'tenant'") == 3


def test_a_worker_wakes_timers_events_and_missed_deadlines():
    async def work(state, ctx):
        await ctx.sleep("nap", 0.05)
        state.value = await ctx.receive("news", str)
        await ctx.ask("ok", "OK?", answer=bool, timeout=0.05)

    async def serve():
        serving = asyncio.create_task(Worker(graph, store=store).aserve())
        id = await client.asubmit(graph, Box(), key="k")
        await client.asend("k", "news", "here")
        while store.info(id).status != "done":
            await asyncio.sleep(0.01)
        serving.cancel()
        return await client.await_run("k")

    graph, store = Graph(Box, {work: {None: END, TimeoutError: END}}), open_store()
    client = Client(store)
    assert asyncio.run(asyncio.wait_for(serve(), 60)).steps[0].edge == "TimeoutError"


APP = """
import os, time
from pathlib import Path
from agentgraph import END, Graph, State

class Job(State):
    deadly: bool = False

def first(job):
    if job.deadly:
        os._exit(9)
    Path("begun").touch()
    while not Path("go").exists():
        time.sleep(0.01)

def second(job):
    pass

graph = Graph(Job, {first: second, second: END})
"""


def command(*words):
    return [sys.executable, "-m", "agentgraph", *words, "--store", "runs.db"]


def test_sigterm_lets_the_step_finish_and_leaves_the_run_queued():
    Path("app.py").write_text(APP)
    subprocess.run(command("run", "app.py", "--detach"), check=True)
    with subprocess.Popen(command("worker", "app.py"), stderr=subprocess.PIPE, text=True) as worker:
        while not Path("begun").exists():
            assert worker.poll() is None
            time.sleep(0.01)
        worker.send_signal(signal.SIGTERM)
        assert any("Draining" in line for line in worker.stderr)
        Path("go").touch()
    with open_store("runs.db") as store:
        assert (worker.returncode, store.find("last").standing, store.find("last").node) == (
            0,
            "queued",
            "second",
        )
        subprocess.run(command("worker", "app.py", "--once"), check=True)
        assert store.find("last").status == "done"


def test_a_run_that_keeps_killing_its_worker_is_failed():
    Path("app.py").write_text(APP)
    subprocess.run(command("run", "app.py", '{"deadly": true}', "--detach"), check=True)
    codes = [subprocess.run(command("worker", "app.py", "--once")).returncode for _ in range(7)]
    with open_store("runs.db") as store:
        assert (codes, store.find("last").status) == ([9] * 6 + [0], "failed")


def test_dying_as_its_deps_are_made_counts_too():
    Path("app.py").write_text(
        APP.replace("second: END})", "second: END}, deps=int).bind(make=lambda tags: os._exit(9))")
    )
    subprocess.run(command("run", "app.py", "--detach"), check=True)
    codes = [subprocess.run(command("worker", "app.py", "--once")).returncode for _ in range(7)]
    with open_store("runs.db") as store:
        assert (codes, store.find("last").status) == ([9] * 6 + [0], "failed")


def test_a_long_step_keeps_a_suspect_waiting_but_not_the_queue(monkeypatch):
    async def work(state):
        running.add(state.value)
        company[state.value] = running - {state.value}
        while state.value == "long" and "fresh" not in company:
            await asyncio.sleep(0.01)
        running.remove(state.value)

    async def serve():
        serving = asyncio.create_task(Worker(graph, store=store).aserve())
        await client.asubmit(graph, Box(value="long"))
        await asyncio.to_thread(eventually, lambda: running)
        for crash in range(2):  # on the worker's own loop, so that it cannot look in between
            with open_store("runs.db") as dying:  # closing it leaves its claim, as a death does
                id = Client(dying).submit(graph, Box(value="suspect"), key="suspect")
                dying.backend.claim(id)
            assert store.info(id).crashes == crash + 1
        await client.await_run(await client.asubmit(graph, Box(value="fresh")))
        await client.await_run(id)
        serving.cancel()

    monkeypatch.setattr("agentgraph.distributed.time_slice.GRACE_SECONDS", 0.2)
    monkeypatch.setattr("agentgraph.distributed.embedded._FIRST_DELAY", 0.1)
    graph, running, company = only(work), set(), {}
    with open_store("runs.db") as store:
        client = Client(store)
        asyncio.run(asyncio.wait_for(serve(), 60))
    assert company == {"long": set(), "fresh": {"long"}, "suspect": set()}


def test_a_cancel_that_comes_between_two_owners_holds(store, monkeypatch):
    backend, ask = store.backend, store.backend.request_cancel

    def between_owners(id):
        monkeypatch.setattr(backend, "request_cancel", ask)
        backend.release(id, tokens.pop())
        ask(id)
        tokens.append(backend.claim(id))

    id = Client(store).submit(graph := only(lambda box: None), Box())
    tokens = [backend.claim(id)]
    monkeypatch.setattr(backend, "request_cancel", between_owners)
    assert store.cancel(id).status == "running"
    backend.release(id, tokens.pop())
    assert graph.recover(id, store=store).status == "cancelled"


def test_serving_inside_an_event_loop_says_what_to_do():
    async def serve():
        Worker(only(lambda box: None), store=open_store()).serve(once=True)

    with pytest.raises(GraphError, match=r"await worker\.aserve\(\)"):
        asyncio.run(serve())
