"""Real worker processes that are drained, killed and frozen."""

import signal
from pathlib import Path

import pytest

from tests.distributed import apps
from tests.distributed.apps import Job, lines
from tests.servers import PASSWORD, PATIENCE, eventually


def at_the_gate(client, fleet, name, *options):
    """A worker that is in the middle of a run's first effect."""
    (worker,) = fleet.start(name, *options)
    id = client.submit(getattr(apps, name), Job())
    eventually(lambda: lines("calls"))
    return worker, id


@pytest.mark.parametrize("name", ["gated", "nested"])
def test_sigterm_finishes_the_step_and_hands_the_run_on(client, fleet, store, name):
    worker, id = at_the_gate(client, fleet, name)
    worker.terminate()
    fleet.expect(worker, "Draining.")
    Path("open").touch()
    assert worker.wait(PATIENCE) == 0
    assert (store.find(id).status, store.find(id).owned) == ("running", False)
    (heir,) = fleet.start(name)
    assert client.wait(id, timeout=PATIENCE).status == "done"
    assert lines("calls") == [f"first {worker.pid}", f"second {heir.pid}"]
    assert PASSWORD not in fleet.log(worker) + fleet.log(heir)


@pytest.mark.parametrize("how", [signal.SIGKILL, signal.SIGTERM])
def test_an_effect_cut_off_by_a_kill_or_the_end_of_grace_is_in_doubt(client, fleet, serving, how):
    worker, id = at_the_gate(client, fleet, "gated", "--grace", "0")
    worker.send_signal(how)
    worker.wait(PATIENCE)
    Path("open").touch()
    with serving(apps.gated):
        (doubt,) = client.wait(id, timeout=PATIENCE).questions
        assert (doubt.in_doubt, len(lines("calls"))) == ("gate", 1)
        client.answer(id, {doubt.id: {"result": "first"}})
        assert client.wait(id, timeout=PATIENCE).status == "done"
    assert [line.split()[0] for line in lines("calls")] == ["first", "second"]


def test_a_worker_that_thaws_can_add_nothing(client, fleet, serving, store):
    worker, id = at_the_gate(client, fleet, "gated")
    worker.send_signal(signal.SIGSTOP)
    with serving(apps.gated):
        run = client.wait(id, timeout=PATIENCE)
        Path("open").touch()
        worker.send_signal(signal.SIGCONT)
        fleet.expect(worker, "was taken over by another caller")
    assert run.questions[0].in_doubt == "gate"
    assert (store.load(id).events, lines("calls")) == (run.events, [f"first {worker.pid}"])


def test_an_outage_longer_than_the_stores_patience_fails_no_run(
    client, serving, postgres, monkeypatch, caplog
):
    with serving(apps.gated):
        id = client.submit(apps.gated, Job())
        eventually(lambda: lines("calls"))
        with monkeypatch.context() as impatient:
            impatient.setattr("agentgraph.stores.postgres_connection.PATIENCE_SECONDS", 0)
            postgres.stop()
            try:
                Path("open").touch()
                eventually(lambda: f"Run {id} stopped" in caplog.text)
            finally:
                postgres.start()
        run = client.wait(id, timeout=PATIENCE)
    assert (run.status, run.questions[0].in_doubt, len(lines("calls"))) == ("paused", "gate", 1)
    assert PASSWORD not in caplog.text


def test_chaos_repeats_no_effect_and_loses_no_run(postgres, temporal, database):
    from tests.distributed.trials import FAULTS, chaos_trial

    counts, _ = chaos_trial(postgres, temporal, database, runs=80, faults=FAULTS, at_once=8)
    assert counts["done"] + counts["in_doubt"] == 80
    assert counts["done"] and counts["taken_over"]
    for name in ("repeated_effects", "lost_effects", "lost_runs", "extra_runs"):
        assert counts[name] == 0, name
