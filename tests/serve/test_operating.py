"""What an operator sees of an app, and how it behaves when its database is down."""

import threading
from concurrent.futures import ThreadPoolExecutor
from decimal import Decimal

import pytest

from agentgraph import Agent, Client, GraphError, Schedule, Usage, Worker, open_store
from agentgraph.models import Price
from agentgraph.testing import ScriptedModel
from agentgraph.view import Metrics
from tests.cli.driving import cli, cli_json
from tests.kit import Box, only
from tests.serve.serving import authenticate, serving
from tests.serve.test_chat import body
from tests.servers import eventually

plain = only(lambda box: None, name="plain")


def priced(script, price=Price(input=2, output=10)):  # noqa: B008
    return Agent(
        ScriptedModel(script, usage=Usage(1000, 100), price=price), name="a", display="off"
    )


def test_health_needs_no_sign_in_and_knows_of_the_store_and_the_worker(monkeypatch):
    with serving(plain) as site:
        response = site[""].http.get("/health")
        assert (response.status_code, response.text) == (200, "")
        with monkeypatch.context() as bug:
            bug.setattr("agentgraph.distributed.fair_queue.FairQueue.take", None)
            eventually(lambda: site[""].http.get("/health").status_code == 503)
    with serving(plain) as site:
        site.store.close()
        assert site[""].http.get("/health").status_code == 503


def test_with_the_database_down_requests_are_refused_and_hold_no_thread(
    database, postgres, monkeypatch
):
    monkeypatch.setattr("agentgraph.stores.postgres_connection.PATIENCE_SECONDS", 3600)
    with serving(plain, priced([]), location=database) as site, ThreadPoolExecutor(10) as pool:
        id = (ada := site["ada"]).start("plain", {})
        ada.stop(id)
        postgres.stop()
        try:
            for request in (
                lambda _: ada.post("/plain/runs", {"input": {}}),
                lambda _: ada.http.get(f"/runs/{id}"),
                lambda _: ada.http.get(f"/runs/{id}/events"),
                lambda _: ada.post("/a/ag-ui", body("ag-ui", "1: Hi.")),
                lambda _: ada.post("/a/ai-sdk", body("ai-sdk", "1: Hi.")),
                lambda _: ada.http.get("/health"),
            ):
                assert {reply.status_code for reply in pool.map(request, range(10))} == {503}
        finally:
            postgres.start()
        eventually(lambda: ada.http.get("/health").status_code == 200)
        assert ada.stop(ada.start("plain", {}))["status"] == "done"


def test_the_apps_worker_takes_a_concurrency_a_listener_and_schedules():
    def work(box):
        assert alone.acquire(blocking=False)
        threading.Event().wait(0.05)
        alone.release()

    alone, heard, often = threading.Lock(), [], Schedule(plain, "* * * * * *", Box())
    options = {"concurrency": 1, "on_event": heard.append, "schedules": [often]}
    with serving(only(work, name="work"), **options) as site:
        ids = [site["ada"].start("work", {}) for _ in range(4)]
        assert [site["ada"].stop(id)["status"] for id in ids] == ["done"] * 4
        ids.append(eventually(lambda: site.store.runs(graph="plain", status="done"))[0].id)
        assert site["ada"].post("/plain/runs", {"input": {}}).status_code == 404
    assert set(ids) <= {event.run_id for event in heard if event.kind == "run_stopped"}


@pytest.mark.parametrize(
    "options", [{"concurrency": 0}, {"concurrency": 5, "temporal": "127.0.0.1:1"}]
)
def test_options_that_no_worker_could_follow_are_refused(database, options):
    from agentgraph.serve import make_app

    with open_store(database) as store, pytest.raises(GraphError, match="concurrency"):
        make_app(plain, store=store, authenticate=authenticate, **options)


def test_a_list_has_each_runs_cost(store):
    runs = [
        priced(["ok"]).run("Hi.", store=store),
        priced(["ok"], price=None).run("Hi.", store=store),
        plain.run(Box(), store=store),
    ]
    assert [store.info(run.id).cost for run in runs] == [Decimal("0.003"), None, 0]
    if store.backend.name.endswith("runs.db"):
        table = cli("runs", "--store", "runs.db").stdout
        assert all(text in table for text in ("COST", "$0.0030", " ? "))
        costs = [row["cost"] for row in cli_json("runs", "--store", "runs.db")]
        assert costs == ["0", None, str(runs[0].cost)]


def test_metrics_tell_of_the_queue_failures_tokens_and_cost(store):
    sdk = pytest.importorskip("opentelemetry.sdk.metrics", reason="needs the otel extra")
    from opentelemetry.sdk.metrics.export import InMemoryMetricReader

    def read():
        (scope,) = reader.get_metrics_data().resource_metrics[0].scope_metrics
        return {
            (metric.name.removeprefix("agentgraph."), *point.attributes.values()): (
                point.count if hasattr(point, "count") else point.value
            )
            for metric in scope.metrics
            for point in metric.data.data_points
        }

    reader, agent = InMemoryMetricReader(), priced(["ok", "ok", KeyError])
    metrics = Metrics(store, sdk.MeterProvider([reader], shutdown_on_exit=False))
    for _ in range(3):
        Client(store).submit(agent, "Hi.")
    before = read()
    assert before.pop(("queue.age", "a")) > 0
    assert before == {("runs.queued", "a"): 3}
    Worker(agent, store=store, on_event=metrics).serve(once=True)
    assert read() == {
        ("runs.queued", "a"): 0,
        ("queue.age", "a"): 0,
        ("queue.wait", "a"): 3,
        ("runs.stopped", "a", "done"): 2,
        ("runs.stopped", "a", "failed", "KeyError"): 1,
        ("tokens", "a", "scripted", "input"): 2000,
        ("tokens", "a", "scripted", "output"): 200,
        ("cost", "a", "scripted"): pytest.approx(0.006),
    }
