"""Submitting, following, answering and cancelling, with a worker in this process."""

import asyncio
import json
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from urllib.parse import urlsplit

import pytest

from agentgraph import (
    END,
    Agent,
    AnswerError,
    ConflictError,
    Graph,
    GraphError,
    StateError,
    StoreError,
    open_store,
)
from agentgraph.errors import SchedulerError
from agentgraph.graphs import refund
from agentgraph.testing import ScriptedModel
from tests.distributed import apps
from tests.distributed.apps import Job, lines
from tests.loopback import Loopback
from tests.servers import PATIENCE, eventually, free_ports


def wait(client, id):
    return client.wait(id, timeout=PATIENCE)


def workflows(temporal, store, id):
    """The statuses of a run's workflows, as Temporal lists them."""
    query = f"WorkflowId='agentgraph-{store.backend.id}-{id}'"
    listed = json.loads(temporal.ask("workflow", "list", "-q", query, "-o", "json").stdout or "[]")
    return [found["status"].removeprefix("WORKFLOW_EXECUTION_STATUS_") for found in listed]


def paused_refund(client):
    run = wait(client, client.submit(refund.graph, refund.Ticket(amount=250)))
    return run.id, {run.questions[0].id: True}


def test_a_graph_pauses_is_answered_and_uses_the_workers_deps(client, serving, store, temporal):
    unbound = Graph(refund.Ticket, refund.graph.table, deps=refund.Bank, name="refund")
    with serving(unbound.bind(refund.Bank(Path("bank.txt")))):
        run = wait(client, client.submit(unbound, refund.Ticket(amount=250)))
        assert (run.status, run.questions[0].prompt) == ("paused", "Refund 250.00?")
        client.answer(run.id, {run.questions[0].id: True}, by="ada")
        run = unbound.load(wait(client, run.id))
        eventually(lambda: workflows(temporal, store, run.id) == ["COMPLETED"])
    assert run.path == ["triage", "review", "pay"]
    assert run.steps[1].questions[0].answered_by == "ada"
    assert run.state.receipt.startswith("receipt-")
    assert [line.split()[1] for line in lines("bank.txt")] == ["250.00"]


def test_one_key_submitted_many_times_starts_one_run(client, serving, store):
    with serving(apps.payer), ThreadPoolExecutor(6) as pool:
        ids = set(pool.map(lambda _: client.submit(apps.payer, "a", key="order-1"), range(6)))
        (id,) = ids
        assert apps.payer.load(wait(client, id)).output == "All paid."
        assert client.submit(apps.payer, "a", key="order-1") == id
        with pytest.raises(ConflictError, match="other values for: query"):
            client.submit(apps.payer, "b", key="order-1")
        assert wait(client, client.submit(apps.payer, "c", key="order-2")).status == "done"
    assert (lines("ledger"), len(store.runs())) == (["a", "c"], 2)


def test_every_run_has_a_conversation_of_its_own_unless_it_follows_another(client, serving, capsys):
    def ask(**options):
        return apps.forgetful.load(wait(client, client.submit(apps.forgetful, "Hi", **options)))

    with serving(apps.forgetful):
        first, second = ask(), ask()
        third = ask(after=first.id)
    assert first.output == second.output == "3 messages, 1 calls"
    assert third.output == "7 messages, 2 calls"
    assert (apps.forgetful.messages, capsys.readouterr().out) == ([], "")


def test_a_paused_run_holds_no_worker_and_no_worker_prompts(client, serving, monkeypatch):
    monkeypatch.setattr("sys.stdin.isatty", lambda: True)
    with serving(apps.careful, concurrency=1):
        runs = [wait(client, client.submit(apps.careful, query)) for query in "abc"]
        assert [run.status for run in runs] == ["paused"] * 3
        client.answer(runs[1].id, {runs[1].questions[0].id: True})
        assert wait(client, runs[1].id).status == "done"
    assert lines("ledger") == ["b"]


def test_a_stream_is_the_journal_and_can_be_taken_up_again(client, serving, store):
    with serving(refund.graph):
        id = client.submit(refund.graph, refund.Ticket(amount=1))
        before = list(client.stream(id))
        for start in (len(before), len(before) + 5):
            assert list(client.stream(id, start=start)) == []
        client.answer(id, {before[-1].waiting[0]: True})
        after = list(client.stream(id, start=len(before)))
    assert (before[-1].status, after[-1].status) == ("paused", "done")
    assert before + after == store.load(id).events


def test_the_async_twins(client, serving):
    async def main():
        id = await client.asubmit(refund.graph, refund.Ticket(amount=1))
        *_, paused = [event async for event in client.astream(id)]
        assert (await client.acancel(id)).status == "cancelled"
        await client.arecover(id)
        assert (await client.await_run(id)).status == "paused"
        await client.aanswer(id, {paused.waiting[0]: False})
        return await client.await_run(id)

    with serving(refund.graph):
        assert asyncio.run(main()).path == ["triage", "review"]


def test_a_bad_answer_changes_nothing_and_of_many_good_ones_one_counts(client, serving, store):
    def approve(way):
        try:
            if way % 2:
                client.answer(id, answers)
            else:
                refund.graph.resume(id, answers, store=store)
        except ConflictError:
            return 0
        return 1

    with serving(refund.graph):
        id, answers = paused_refund(client)
        events = store.load(id).events
        for bad in ({"nope": True}, dict.fromkeys(answers, "yes")):
            with pytest.raises(AnswerError):
                client.answer(id, bad)
        assert store.load(id).events == events
        with ThreadPoolExecutor(6) as pool:
            assert sum(pool.map(approve, range(6))) == 1
        assert wait(client, id).status == "done"
    assert len(lines("refunds.txt")) == 1


def test_requests_are_accepted_with_temporal_down_and_carried_out_when_it_is_back(
    client, serving, store, temporal, monkeypatch, caplog
):
    monkeypatch.setattr("agentgraph.distributed.temporal.workflow._FIRST_WAIT", 600)
    monkeypatch.setattr("agentgraph.distributed.temporal.worker._SWEEP_SECONDS", 600)
    with serving(refund.graph, apps.parcels, apps.counter):
        paused, answers = paused_refund(client)
        waiting = client.submit(apps.parcels, Job())
        eventually(lambda: store.info(waiting).status == "waiting")
        temporal.stop()
        try:
            queued = client.submit(apps.counter, Job())
            client.answer(paused, answers)
            client.send(waiting, "shipped", "1Z")
        finally:
            temporal.start()
        statuses = [wait(client, id).status for id in (queued, paused, waiting)]
    assert (statuses, len(lines("refunds.txt"))) == (["done", "done", "paused"], 1)
    assert f"Run {queued} is stored, and goes on once a worker finds it" in caplog.text


def test_only_the_latest_request_that_temporal_missed_is_left_to_tell(client, store):
    from agentgraph.distributed import Client

    backend = store.backend
    client.submit(apps.parcels, Job())
    id = apps.parcels.run(Job(), store=store).id
    assert backend.untold("parcels", 9) == set()
    Client(store).send(id, "other", 1)
    (first,) = backend.untold("parcels", 9)
    Client(store).send(id, "other", 2)
    backend.mark_told(*first)
    assert [run for run, _ in backend.untold("parcels", 9)] == [id]
    client.send(id, "other", 3)
    assert backend.untold("parcels", 9) == set()


def test_a_run_that_temporal_never_heard_of_is_found_by_the_next_worker(
    client, serving, store, monkeypatch
):
    with monkeypatch.context() as broken:
        broken.setattr("temporalio.client.Client.start_workflow", None)
        with pytest.raises(TypeError):
            client.submit(apps.counter, Job())
    with serving(apps.counter):
        assert wait(client, store.find("last").id).status == "done"


def test_a_worker_that_already_serves_finds_such_a_run_too(client, serving, store, monkeypatch):
    monkeypatch.setattr("agentgraph.distributed.temporal.worker._SWEEP_SECONDS", 0.1)
    with serving(apps.counter):
        wait(client, client.submit(apps.counter, Job()))
        with monkeypatch.context() as broken:
            broken.setattr(client._scheduler, "schedule", None)
            with pytest.raises(TypeError):
                client.submit(apps.counter, Job())
        assert wait(client, store.find("last").id).status == "done"


def test_cancel_reaches_a_run_that_is_queued_running_or_paused(client, serving, store, temporal):
    queued = client.submit(apps.gated, Job())
    assert client.cancel(queued).status == "cancelled"
    with serving(apps.gated, refund.graph):
        running = client.submit(apps.gated, Job())
        eventually(lambda: lines("calls"))
        assert client.cancel(running).status == "running"
        Path("open").touch()
        assert wait(client, running).status == "cancelled"
        paused, _ = paused_refund(client)
        assert client.cancel(paused).status == "cancelled"
        for id in (queued, running, paused):
            eventually(lambda id=id: set(workflows(temporal, store, id)) == {"COMPLETED"})
    assert [line.split()[0] for line in lines("calls")] == ["first"]


def test_a_failed_run_is_not_retried_until_it_is_recovered(client, serving):
    with serving(apps.unruly):
        assert wait(client, client.submit(apps.unruly, Job(name="exit"))).status == "cancelled"
        run = wait(client, client.submit(apps.unruly, Job()))
        assert (run.status, run.error.message) == ("failed", "the disk is on fire")
        Path("mended").touch()
        client.recover(run.id)  # a new workflow, whose turns count from 1 again
        run = wait(client, run.id)
        assert (run.status, [e.kind for e in run.events].count("attempt_failed")) == ("done", 1)
        with pytest.raises(ConflictError, match="nothing to recover"):
            client.recover(run.id)


def test_a_worker_and_a_direct_caller_leave_each_other_alone(client, serving, store):
    id = client.submit(apps.gated, Job())
    with ThreadPoolExecutor(1) as pool:
        direct = pool.submit(apps.gated.recover, id, store=store)
        eventually(lambda: lines("calls"))
        with serving(apps.gated, concurrency=1):
            other = client.submit(apps.gated, Job())
            eventually(lambda: len(lines("calls")) == 2)
            with pytest.raises(ConflictError, match="another caller"):
                apps.gated.recover(other, store=store)
            Path("open").touch()
            assert (direct.result().status, wait(client, other).status) == ("done", "done")
    assert sorted(line.split()[0] for line in lines("calls")) == ["first"] * 2 + ["second"] * 2


def test_a_worker_with_other_code_leaves_the_run_to_one_that_fits(client, serving, store):
    def renamed(job: Job) -> None:
        pass

    id = client.submit(apps.counter, Job())
    assert "No worker serves counter" in client.obstacle(id)
    with pytest.raises(TimeoutError, match=r"still queued .* See that a worker serves counter"):
        client.wait(id, timeout=0)
    with serving(Graph(Job, {renamed: END}, name="counter")):
        eventually(lambda: "DriftError" in (client.obstacle(id) or ""))
    assert len(store.load(id).events) == 1
    with serving(apps.counter):
        assert (wait(client, id).path, client.obstacle(id)) == (["count"], None)


def test_a_run_of_many_turns_continues_as_new(client, serving, store, temporal):
    with serving(apps.counter, turn_seconds=0):
        run = wait(client, client.submit(apps.counter, Job(steps=20)))
        eventually(lambda: "CONTINUED_AS_NEW" in workflows(temporal, store, run.id))
    assert run.state["done"] == sum(event.kind == "run_resumed" for event in run.events) == 20


def test_a_20_mb_state_finishes_and_temporal_sees_none_of_it(client, serving, store, temporal):
    load = "confidential" * (20 * 2**20 // 12)
    with serving(apps.counter, turn_seconds=0):
        run = wait(client, client.submit(apps.counter, Job(steps=2, load=load)))
    assert (run.status, run.state["done"], run.state["load"] == load) == ("done", 2, True)
    name = f"agentgraph-{store.backend.id}-{run.id}"
    history = temporal.ask("workflow", "show", "-w", name, "-o", "json").stdout
    assert 1000 < len(history) < 50_000


def test_steps_add_nothing_to_temporals_history(client, serving, store, temporal):
    with serving(apps.counter, turn_seconds=PATIENCE):
        run = wait(client, client.submit(apps.counter, Job(steps=500)))
    name = f"agentgraph-{store.backend.id}-{run.id}"
    history = temporal.ask("workflow", "show", "-w", name, "-o", "json").stdout
    assert (run.status, len(run.steps)) == ("done", 500)
    assert history.count('"eventId"') in range(5, 30)


def test_a_node_that_blocks_its_loop_is_not_taken_for_dead(client, serving, store):
    with serving(apps.unruly):
        run = wait(client, client.submit(apps.unruly, Job(name="block")))
    assert (run.status, lines("calls")) == ("done", ["block"])


def test_mistakes_are_refused_before_anything_is_stored(client, store, temporal):
    from agentgraph.distributed import Client, Worker

    with pytest.raises(StateError):
        client.submit(apps.counter, {"steps": "many"})
    with pytest.raises(TypeError, match="cannot be submitted with 'tools'"):
        client.submit(apps.payer, "a", tools=[])
    with pytest.raises(GraphError, match="key is a string"):
        client.submit(apps.payer, "a", key=17)
    with pytest.raises(GraphError, match="Give it name="):
        client.submit(Agent(ScriptedModel([])), "a")
    with pytest.raises(StoreError, match="no run 'nobody'"):
        client.wait("nobody")
    with pytest.raises(SchedulerError, match="postgresql://"):
        Client(open_store(), temporal.address)
    for address in ("", "127.0.0.1:port", "http://127.0.0.1:1"):
        with pytest.raises(SchedulerError, match="HOST:PORT"):
            Client(store, address).submit(apps.counter, Job())
    place = {"store": store, "temporal": temporal.address}
    with pytest.raises(GraphError, match=r"needs deps. Give it as its .bind\(Bank"):
        Worker(Graph(refund.Ticket, refund.graph.table, deps=refund.Bank), **place)
    with pytest.raises(GraphError, match="Two targets are called counter"):
        Worker(apps.counter, Graph(Job, apps.counter.table, name="counter"), **place)
    assert store.runs() == []


def test_an_address_without_temporal_is_explained_in_plain_words(store):
    from agentgraph.distributed import Client, Worker

    closed = f"127.0.0.1:{free_ports(1)[0]}"
    expected = (
        f"Temporal at {closed} cannot be used: nothing listens there. "
        "Check the address, or start a server for a trial with `temporal server start-dev`."
    )
    with pytest.raises(SchedulerError) as submitting:
        Client(store, closed).submit(apps.counter, Job())
    with pytest.raises(SchedulerError) as serving:
        asyncio.run(Worker(apps.counter, store=store, temporal=closed).aserve())
    assert str(submitting.value) == str(serving.value) == expected
    with Loopback() as web, pytest.raises(SchedulerError, match=r"not its web UI[^{]*$"):
        Client(store, urlsplit(web.url).netloc).submit(apps.counter, Job())
    assert store.runs() == []


def test_the_sdks_own_settings_apply(store, temporal, monkeypatch):
    from agentgraph.distributed import Client, Worker

    monkeypatch.setenv("TEMPORAL_NAMESPACE", "elsewhere")
    unknown = r"has no namespace 'elsewhere'\. Create it, or correct TEMPORAL_NAMESPACE"
    with pytest.raises(SchedulerError, match=unknown):
        Client(store, temporal.address).submit(apps.counter, Job())
    assert store.runs() == []
    with pytest.raises(SchedulerError, match=unknown):
        asyncio.run(Worker(apps.counter, store=store, temporal=temporal.address).aserve())
    monkeypatch.delenv("TEMPORAL_NAMESPACE")
    monkeypatch.setenv("TEMPORAL_API_KEY", "a-key-for-loopback")  # which turns TLS on
    with pytest.raises(SchedulerError, match=r"TEMPORAL_TLS=false\.$") as refused:
        Client(store, temporal.address).submit(apps.counter, Job())
    assert "a-key-for-loopback" not in str(refused.value)
    monkeypatch.setenv("TEMPORAL_TLS", "false")
    assert Client(store, temporal.address).submit(apps.counter, Job()) in store
