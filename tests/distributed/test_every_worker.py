"""The rules that hold for every kind of worker, with real processes that are killed."""

import asyncio
import signal
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest

from agentgraph import Client, Worker, open_store
from tests.cli.driving import cli, cli_json, offered, process, refusal
from tests.distributed import apps
from tests.distributed.apps import Job, lines
from tests.distributed.fleet import Fleet, serving
from tests.kit import Box, only
from tests.servers import PATIENCE, eventually


@pytest.fixture(params=["sqlite", "postgres", "temporal"])
def site(request, monkeypatch):
    kind = request.param
    url = "runs.db" if kind == "sqlite" else request.getfixturevalue("database")
    temporal = request.getfixturevalue("temporal") if kind == "temporal" else None
    monkeypatch.setenv("AGENTGRAPH_STORE", url)
    monkeypatch.setattr(sys, "path", list(sys.path))
    with open_store(url) as store, Fleet(url, temporal) as fleet:
        yield SimpleNamespace(
            url=url,
            temporal=temporal,
            store=store,
            fleet=fleet,
            client=Client(store, temporal and temporal.address),
            via=["--temporal", temporal.address] if temporal else [],
        )


def cancelled_and_lost(site, how):
    """A run whose worker went in mid-step, after a cancel was accepted."""
    (worker,) = site.fleet.start("checkout", "--grace", "0", "--heartbeat", "0.2")
    id = site.client.submit(apps.checkout, Job())
    eventually(lambda: lines("calls"))
    assert site.client.cancel(id).status == "running"
    worker.send_signal(how)
    eventually(lambda: not site.store.info(id).owned)
    worker.kill()
    Path("open").touch()
    return id


@pytest.mark.parametrize("how", [signal.SIGKILL, signal.SIGTERM])
def test_a_cancel_holds_for_the_next_worker(site, how):
    id = cancelled_and_lost(site, how)
    with serving(site.url, site.temporal, apps.checkout):
        assert (site.client.wait(id, timeout=PATIENCE).status, lines("ledger")) == ("cancelled", [])
        site.client.recover(id)  # once it has stopped, it may be recovered like any other
        assert (site.client.wait(id, timeout=PATIENCE).status, lines("ledger")) == ("done", ["job"])


@pytest.mark.parametrize("door", ["recover", "send", "wait", "client"])
@pytest.mark.parametrize("site", ["sqlite", "postgres"], indirect=True)
def test_a_cancel_holds_through_every_other_door(site, door):
    id, graph, store = cancelled_and_lost(site, signal.SIGKILL), apps.checkout, site.store
    if door == "client":
        site.client.recover(id)
        Worker(graph, store=store).serve(once=True)
    else:
        getattr(graph, door)(id, *["news", 1] * (door == "send"), store=store)
    assert (store.info(id).status, lines("ledger")) == ("cancelled", [])


@pytest.mark.parametrize("by_workers", [False, True])
def test_a_cancel_holds_if_the_step_ends_by_pausing(site, by_workers):
    async def ask(state, ctx):
        await asyncio.to_thread(site.store.cancel, ctx.run_id)
        await ctx.ask("ok", "OK?", answer=bool)

    graph = only(ask)
    if by_workers:
        with serving(site.url, site.temporal, graph):
            run = site.client.wait(site.client.submit(graph, Box()), timeout=PATIENCE)
    else:
        run = graph.run(Box(), store=site.store)
    assert run.status == "cancelled"


def test_a_run_that_kills_its_process_fails_alone(site):
    names = [f"healthy {n}" for n in range(4)]
    jobs = [Job(name="poison", steps=len(names)), *(Job(name=name) for name in names)]
    ids = [site.client.submit(apps.parser, job) for job in jobs]
    command = [sys.executable, "-m", "agentgraph", "worker", f"{apps.__file__}:parser", *site.via]
    while site.store.runs(status="running"):
        assert len(lines("deaths")) <= 6
        with subprocess.Popen(
            [*command, "--heartbeat", "0.2"], stderr=subprocess.DEVNULL
        ) as worker:
            try:
                eventually(lambda: worker.poll() or not site.store.runs(status="running"))
            finally:
                worker.kill()
    poison, *healthy = map(site.store.load, ids)
    assert (poison.status, [run.status for run in healthy]) == ("failed", ["done"] * 4)
    assert ("died 6 times" in poison.error.message, len(lines("deaths"))) == (True, 6)


def test_a_run_with_the_key_of_a_deleted_one_does_not_inherit_its_wait(site, monkeypatch):
    def make(tags):
        made.append(tags)
        return tags["tenant"]

    # Long enough that the new run would never begin in time.
    monkeypatch.setattr("agentgraph.distributed.embedded._FIRST_DELAY", 600)
    if site.temporal:
        monkeypatch.setattr("agentgraph.distributed.temporal.workflow._FIRST_WAIT", 600)
        monkeypatch.setattr("agentgraph.distributed.temporal.worker._UNTOLD_SECONDS", 600)
    graph, made, tags = apps.parcels.bind(make=make), [], {"tenant": "acme"}
    with serving(site.url, site.temporal, graph):
        # Temporal's workflow sleeps for a run that waits; an embedded worker puts off one that raised.
        id = site.client.submit(graph, Job(), key="k", tags=tags if site.temporal else {})
        eventually(lambda: made and not site.store.info(id).owned)
        site.store.delete(id)
        assert site.client.submit(graph, Job(), key="k", tags=tags) == id
        eventually(lambda: site.store.info(id).status == "waiting")


def test_a_detached_run_stays_with_its_workers(site):
    pytest.importorskip("uvicorn", reason='needs pip install ".[ui]"')
    from tests.ui.test_server import client_for, outcome

    cli("run", f"{apps.__file__}:parcels", "--key", "d2", "--detach", *site.via)
    (worker,) = site.fleet.start("parcels_on_workers")
    id = eventually(lambda: site.store.runs(status="waiting"))[0].id
    worker.terminate()
    worker.wait(PATIENCE)
    assert "belongs to workers" in refusal("send", "d2", "shipped", "1Z")
    assert cli_json("wait", "d2", "--timeout", "0", code=5)["status"] == "waiting"
    cli("cancel", "d2")
    assert "belongs to workers" in refusal("recover", "d2")
    cli("recover", "d2", "--detach")
    site.fleet.start("parcels_on_workers")
    eventually(lambda: site.store.runs(status="waiting"))
    with (
        process("ui", "--workers", *site.via) as ui,
        client_for(ui.stdout.readline().strip()) as web,
    ):
        sent = web.post(f"/api/runs/{id}/send", json={"name": "shipped", "value": '"1Z"'})
        assert outcome(web, sent) == id
    assert site.client.wait(id, timeout=PATIENCE).status == "paused"
    assert "belongs to workers" in refusal("approve", "d2")
    cli(*offered(cli("show", "d2"), "approve")[0])
    assert cli_json("wait", "d2")["status"] == "done"
    assert lines("ledger") == ["the worker's deps"]
