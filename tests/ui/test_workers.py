"""Every action, on PostgreSQL and on runs that belong to workers."""

import os
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path
from types import SimpleNamespace

import pytest

from agentgraph import open_store
from agentgraph.distributed import Client
from agentgraph.graphs import order
from agentgraph.journal.events import EffectStarted
from tests.distributed import fleet
from tests.servers import eventually
from tests.ui.test_server import answer, client_for, outcome
from tests.view import agents, samples

TARGETS = {
    "support": "tests.view.agents:support",
    "counter": "tests.view.samples:counter",
    "order": "order",
}


@pytest.fixture(params=["postgres", "embedded on sqlite", "embedded on postgres", "temporal"])
def site(request, url, monkeypatch):
    """A server, and `start`, which gives a run once it has stopped. `url` sets the module path."""
    from tests.ui.serving import serving

    kind = request.param
    monkeypatch.setenv("TEMPORAL_CONFIG_FILE", os.fspath(Path("temporal.toml").resolve()))
    location = "runs.db" if "sqlite" in kind else request.getfixturevalue("database")
    temporal = (
        request.getfixturevalue("temporal") if kind == "temporal" else SimpleNamespace(address=None)
    )
    subjects = {"support": agents.support(), "counter": samples.counter, "order": order.graph}
    with ExitStack() as stack:
        store = stack.enter_context(open_store(location))
        workers = None if kind == "postgres" else Client(store, temporal.address)
        if workers:
            stack.enter_context(fleet.serving(location, temporal, *subjects.values()))
        at = stack.enter_context(serving(store, TARGETS, workers, location))

        def reaching(id, status):
            eventually(lambda: store.info(id).status == status, 60)
            return store.load(id)

        def start(name, given, status, **options):
            if workers:
                return reaching(workers.submit(subjects[name], given, **options), status)
            try:
                if name == "support":
                    return agents.support(store).run(given)
                return subjects[name].run(given, store=store, **options)
            except Exception as error:
                return error.run

        client = stack.enter_context(client_for(at))
        yield SimpleNamespace(
            client=client, store=store, start=start, reaching=reaching, workers=workers
        )


def test_every_action(site):
    client, start, reaching = site.client, site.start, site.reaching

    def act(run, verb, **body):
        return outcome(client, client.post(f"/api/runs/{run.id}/{verb}", json=body))

    paused = start("support", "It is damaged.", "paused")
    [card] = client.get("/api/inbox", params={"search": "DAMAGED"}).json()["questions"]
    assert (card["obstacle"], list(card["arguments_schema"]["required"])) == (
        None,
        ["order", "amount"],
    )
    decision = {"approved": True, "arguments": {"order": 17, "amount": 90}}
    assert outcome(client, answer(client, paused, decision)) == paused.id
    done = reaching(paused.id, "done")
    assert done.state[
        "answer"
    ] == "That is settled. I changed the arguments of your call of refund to: " + (
        '{"order": 17, "amount": 90}'
    )

    inner = next(e for e in done.events if isinstance(e, EffectStarted) and e.scope)
    rerun = reaching(act(done, "rerun", call=inner.seq, texts={"1": "And theft?"}), "done")
    [effect] = rerun.steps[0].effects
    assert [m["text"] for m in effect.arguments["request"]["messages"]] == [
        "You know the rules.",
        "And theft?",
    ]
    assert effect.result["message"]["tool_calls"][0]["name"] == "read_policy"

    failed = start("counter", samples.Count(until=4), "failed", max_steps=2)
    assert act(failed, "recover", max_steps=9) == failed.id
    assert reaching(failed.id, "done").state["n"] == 4
    assert reaching(act(failed, "fork", at=3, changes='{"until": 7}'), "done").state["n"] == 7

    shipped, dropped = (start("order", order.Order(cents=5), "waiting") for _ in "12")
    assert act(shipped, "send", name="news", value='{"tracking": "1Z"}') == shipped.id
    assert reaching(shipped.id, "done").path[-1] == "thank"
    client.post(f"/api/runs/{dropped.id}/cancel", json={}).raise_for_status()
    reaching(dropped.id, "cancelled")

    # Code that the server ran itself would have been put on record.
    ran_here = [site.store.info(run.id).target is not None for run in (paused, failed, shipped)]
    assert ran_here == [site.workers is None] * 3


def test_a_repeated_request_does_nothing_and_a_second_answer_is_told_so(site):
    client, store, start, reaching = site.client, site.store, site.start, site.reaching

    def at_once(run, verb, *bodies):
        def post(body):
            response = client.post(f"/api/runs/{run.id}/{verb}", json=body)
            return response.json().get("error") or outcome(client, response)

        with ThreadPoolExecutor() as pool:
            return list(pool.map(post, bodies))

    def twice(run, verb, **body):
        first, second = at_once(run, verb, *[body | {"key": "one click"}] * 2)
        assert first == second
        return first

    paused = start("support", "It is damaged.", "paused")
    answers = [{"question": paused.questions[0].id, "answer": said} for said in ("true", "false")]
    told = at_once(paused, "answer", *answers)
    stored = reaching(paused.id, "done").record.questions[paused.questions[0].id].answer
    assert told[not stored] == paused.id and "was dropped" in told[stored]
    assert "was dropped" in at_once(paused, "answer", answers[0])[0]

    waiting = start("order", order.Order(cents=5), "waiting")
    assert twice(waiting, "send", name="note", value="1") == waiting.id
    eventually(lambda: not store.info(waiting.id).owned)
    assert twice(waiting, "cancel") == waiting.id
    reaching(waiting.id, "cancelled")
    eventually(lambda: not store.info(waiting.id).owned)
    assert twice(waiting, "recover") == waiting.id
    reaching(waiting.id, "waiting")
    twice(waiting, "cancel")
    assert [event.key for event in reaching(waiting.id, "waiting").record.mailbox.unread()] == [
        "one click"
    ]

    repeats = client.get(f"/api/runs/{waiting.id}/repeats", params={"at": 0}).json()
    assert len(repeats["calls"]) == len(waiting.record.top.binding_effects()) > 0
    fork = twice(waiting, "fork", at=0, changes="{}")
    assert [info.id for info in store.runs(parent=waiting.id)] == [reaching(fork, "waiting").id]
