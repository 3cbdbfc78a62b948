import json
import signal
import socket
import subprocess
import sys
from collections import deque
from concurrent.futures import ThreadPoolExecutor
from contextlib import chdir
from itertools import islice
from pathlib import Path

import httpx2
import pytest
from typer.testing import CliRunner

from agentgraph import open_store
from agentgraph.cli.app import app
from agentgraph.graphs import refund
from agentgraph.targets.target import load_target
from tests.servers import PASSWORD, PLAIN_HTTP, eventually
from tests.view import samples


def client_for(url):
    address = httpx2.URL(url)
    return httpx2.Client(
        base_url=address.copy_with(query=None), params=address.params, timeout=60, **PLAIN_HTTP
    )


@pytest.fixture
def client(url):
    with client_for(url) as opened:
        yield opened


def answer(client, run, value, **options):
    body = {"question": run.questions[0].id, "answer": json.dumps(value)}
    return client.post(f"/api/runs/{run.id}/answer", json=body, **options)


def outcome(client, response):
    """What came of an action that the server took."""

    def look():
        progress = client.get(f"/api/actions/{response.json()['action']}").json()
        return progress["run"] or progress["refusal"]

    return eventually(look)


def stopped(store, id):
    eventually(lambda: store.find(id).status != "running")
    return store.load(id)


def paused_refund(store):
    return load_target("refund").run(refund.Ticket(amount=5), store=store)


@pytest.mark.parametrize(
    "options",
    [
        {"params": {"token": ""}},
        {"params": {"token": "wröng"}},
        {"headers": {"Host": "rebound.test"}},
        {"headers": {"Host": "localhost.rebound.test"}},
        {"headers": {"Origin": "http://127.0.0.1:1"}},
        {"headers": {"Origin": "null"}},
    ],
)
def test_a_request_needs_the_token_and_our_own_host_and_origin(client, store, options):
    run = paused_refund(store)
    for path in ("/", "/api/runs", "/api/inbox", f"/api/runs/{run.id}", f"/runs/{run.id}.html"):
        assert client.get(path, **options).status_code == 403
    assert answer(client, run, True, **options).status_code == 403
    assert store.load(run.id).events == run.events


def test_get_changes_nothing(client, store):
    run = paused_refund(store)
    before, query = store.runs(), {"question": run.questions[0].id, "answer": "true", "at": 0}
    for verb in ("answer", "recover", "fork", "cancel", "send", "rerun", "wake"):
        assert client.get(f"/api/runs/{run.id}/{verb}", params=query).status_code == 405
    for path in ("/", "/api/runs", "/api/inbox", f"/api/runs/{run.id}", f"/runs/{run.id}.html"):
        assert client.get(path).status_code == 200
    assert store.runs() == before


def test_the_page_cannot_be_framed_or_cached(client, url):
    response = client.get("/")
    assert url.startswith("http://127.0.0.1:")
    assert response.headers["Content-Security-Policy"] == "frame-ancestors 'none'"
    assert response.headers["Cache-Control"] == "no-store"
    assert "default-src 'none'" in response.text
    assert "unsafe-" not in response.text


def place_in(document):
    return {"seen": document["events"], "layout": document["layout"], "status": document["status"]}


def test_a_live_page_fetches_only_what_is_new(client, store):
    with samples.counter.stream(samples.Count(until=3000), store=store) as stream:
        events = iter(stream)
        path = f"/api/runs/{next(events).run_id}"
        deque(islice(events, 2000), 0)
        whole = client.get(path)
        deque(islice(events, 3), 0)
        news = client.get(path, params=place_in(whole.json()["document"]))
    track = news.json()["document"]["tracks"]["0"]
    assert (track["from"], len(track["steps"]), track["prologues"]) == (2000, 4, {})
    assert len(news.content) < len(whole.content) / 30


def test_a_document_is_sent_only_when_the_run_has_moved_on(client, store):
    run = paused_refund(store)
    seen = place_in(client.get(f"/api/runs/{run.id}").json()["document"])
    assert client.get(f"/api/runs/{run.id}", params=seen).json()["document"] is None
    store.cancel(run.id)
    newer = client.get(f"/api/runs/{run.id}", params=seen).json()
    assert newer["document"]["status"] == "cancelled"


def test_two_approvals_at_once_pay_once_and_in_the_runs_own_folder(client, store):
    Path("shop").mkdir()
    with chdir("shop"):
        run = paused_refund(store)
    with ThreadPoolExecutor(2) as pool:
        responses = list(pool.map(lambda _: answer(client, run, True), range(2)))
    taken, refused = sorted(responses, key=lambda response: response.status_code)
    assert (outcome(client, taken), refused.status_code) == (run.id, 409)
    assert stopped(store, run.id).steps[1].questions[0].answered_by == "agentgraph ui"
    assert len(Path("shop/refunds.txt").read_text().splitlines()) == 1


def test_code_that_was_neither_named_nor_recorded_is_not_loaded(client, store):
    store.export((run := paused_refund(store)).id, "run.jsonl")
    store.delete(run.id)
    response = answer(client, store.import_run("run.jsonl"), True)
    assert response.status_code == 409
    assert "agentgraph ui file.py:name" in response.json()["error"]
    assert store.find(run.id).status == "paused"


def test_a_run_that_belongs_to_workers_is_not_run_here(url, database):
    from tests.ui.serving import serving

    targets = {"refund": "refund", "orders": "tests.view.samples:orders"}
    with open_store(database) as store, serving(store, targets) as at, client_for(at) as client:
        paused, failed = paused_refund(store), samples.failed_run(store)
        for run in (paused, failed):
            store.backend.release(run.id, store.backend.claim(run.id, for_workers=True))
            store.backend.set_target(run.id, "")
        before = store.runs()
        for response in (
            answer(client, paused, True),
            client.post(f"/api/runs/{failed.id}/recover", json={}),
        ):
            assert response.status_code == 409
            assert "belongs to workers" in response.json()["error"]
        assert store.runs() == before
        assert "--temporal" in client.get("/api/inbox").json()["questions"][0]["obstacle"]
        assert PASSWORD not in client.get("/").text


def test_a_cancelled_run_is_recovered_and_a_paused_one_is_not(client, store):
    run = paused_refund(store)
    refused = client.post(f"/api/runs/{run.id}/recover", json={})
    assert (refused.status_code, store.load(run.id).events) == (409, run.events)
    store.cancel(run.id)
    assert outcome(client, client.post(f"/api/runs/{run.id}/recover", json={})) == run.id
    eventually(lambda: store.find(run.id).status == "paused")


def test_an_agent_that_would_prompt_pauses_instead(client, store):
    Path("pay.py").write_text(
        "from agentgraph.agent.approvals import ask_user\n"
        "from tests.view.samples import payer\n"
        "print('noise from the code')\n"
        "agent = payer(approver=ask_user)\n"
    )
    run = load_target("pay.py:agent").run("Pay", store=store)
    assert outcome(client, answer(client, run, True)) == run.id
    assert stopped(store, run.id).questions[0].about["arguments"]["to"] == "Globex"


ASKING = """
from agentgraph import END, Context, Graph, State
from agentgraph.models import Message, Request
from agentgraph.testing import ScriptedModel

class Poem(State):
    text: str = ""

model = ScriptedModel(lambda request: request.messages[0].text.upper())

async def write(poem: Poem, ctx: Context[None]) -> None:
    request = Request([Message(role="user", text="roses")])
    poem.text = (await ctx.effect("write", model.generate, request, idempotent=True)).message.text

graph = Graph(Poem, {write: END})
"""


def test_a_graphs_own_model_call_runs_again_while_its_code_comes_to_it(client, store):
    Path("poem.py").write_text(ASKING)
    run = load_target("poem.py").run({}, store=store)

    def rerun(**texts):
        body = {"call": run.steps[0].effects[0].seq, "texts": texts}
        return outcome(client, client.post(f"/api/runs/{run.id}/rerun", json=body))

    [effect] = stopped(store, rerun(**{"0": "violets"})).steps[0].effects
    assert effect.result["message"]["text"] == "VIOLETS"
    assert rerun(**{"5": "x"}) == "This prompt has no message 5."
    Path("poem.py").write_text(ASKING.replace('"write"', '"compose"'))
    assert rerun().startswith("Today's code does not come to this call")


def test_code_that_no_longer_loads_is_reported(client, store):
    Path("flow.py").write_text("from agentgraph.graphs.refund import graph")
    run = load_target("flow.py").run(refund.Ticket(amount=5), store=store)
    Path("flow.py").write_text("1 / 0")
    assert outcome(client, answer(client, run, True)) == "ZeroDivisionError: division by zero"


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("[", "Send a JSON object"),
        ("[]", "Send a JSON object"),
        ('{"at": "1", "changes": "{}"}', "at: Input should be a valid integer"),
        ('{"at": 0, "changes": "{"}', "changes: Invalid JSON"),
        ('{"at": 0, "changes": "[]"}', "changes: Input should be"),
        ('{"at": 9, "changes": "{}"}', "has no step 9"),
    ],
)
def test_a_bad_fork_is_explained(client, store, body, message):
    run = samples.orders.run(samples.Order(), store=store)
    response = client.post(f"/api/runs/{run.id}/fork", content=body)
    assert message in (response.json().get("error") or outcome(client, response))
    assert len(store.runs()) == 1


def test_a_bad_query_is_explained(client):
    assert client.get("/api/runs", params={"page": -1}).status_code == 400
    assert client.get("/api/runs", params={"status": "odd"}).status_code == 400
    assert "There is no run 'abc'" in client.get("/api/runs/abc").json()["error"]


@pytest.mark.skipif(sys.platform == "win32", reason="sends SIGINT")
def test_the_command_prints_its_url_and_stops_on_ctrl_c(url, store):
    run = refund.graph.run(refund.Ticket(amount=5), store=store)
    words = [sys.executable, "-m", "agentgraph", "ui", "refund", "--store", "runs.db"]
    with subprocess.Popen(words, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as ui:
        try:
            with client_for(ui.stdout.readline().strip()) as client:
                assert outcome(client, answer(client, run, False)) == run.id
        finally:
            ui.send_signal(signal.SIGINT)
        assert ui.communicate()[1].count("\n") == 1
    assert ui.returncode == 0
    assert stopped(store, run.id).path == ["triage", "review"]


@pytest.mark.skipif(sys.platform == "win32", reason="sends SIGINT")
def test_the_command_can_leave_runs_to_workers(url, store):
    run = refund.graph.run(refund.Ticket(amount=5), store=store)
    words = [sys.executable, "-m", "agentgraph", "ui", "--workers", "--store", "runs.db"]
    with subprocess.Popen(words, stdout=subprocess.PIPE, text=True) as ui:
        try:
            with client_for(ui.stdout.readline().strip()) as client:
                assert outcome(client, answer(client, run, False)) == run.id
        finally:
            ui.send_signal(signal.SIGINT)
    assert store.info(run.id).standing == "queued"


def test_a_port_in_use_gets_one_line(url):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        result = CliRunner().invoke(app, ["ui", "--port", str(taken.getsockname()[1])])
    assert (result.exit_code, result.output.count("\n")) == (2, 1)
    assert "Choose another with --port" in result.stderr


def test_a_missing_extra_gets_one_line(monkeypatch):
    monkeypatch.setitem(sys.modules, "uvicorn", None)
    result = CliRunner().invoke(app, ["ui"])
    assert (result.exit_code, result.output.count("\n")) == (2, 1)
    assert "needs the ui extra" in result.stderr
    assert "pip install" in result.stderr
