"""The command line and the web interface, on PostgreSQL with and without Temporal."""

import json
import re
import shlex
import signal
import sys
from pathlib import Path

import httpx2
import pytest

from agentgraph.graphs import refund
from tests.cli.driving import cli, cli_json, offered, process, refusal
from tests.distributed import apps
from tests.servers import PASSWORD, PATIENCE, eventually, free_ports


@pytest.fixture(autouse=True)
def own_path(monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))


@pytest.fixture
def default_store(database, monkeypatch):
    monkeypatch.setenv("AGENTGRAPH_STORE", database)


@pytest.fixture
def via(default_store, temporal):
    return ["--temporal", temporal.address]


def test_the_commands_work_without_temporal_and_show_no_password(database, monkeypatch):
    at = ["--store", database]
    paused = cli("run", "refund", *at, code=3)
    [approve] = offered(paused, "approve")
    monkeypatch.setenv("PGPASSWORD", PASSWORD)
    id = cli_json(*approve)["id"]
    monkeypatch.delenv("PGPASSWORD")
    results = [
        paused,
        cli("draw", "refund", "all.svg", "--runs", *at),
        cli("draw", "counted.svg", *at, database, code=2),
        cli("draw", "calculator", "--runs", "--store", f"{database}?password={PASSWORD}", code=2),
        cli("show", id, *at),
        cli("replay", id, *at),
        cli("export", id, "run.jsonl", *at),
        cli("fork", id, "--at", "1", *at, code=3),
        cli("diff", id, "last", *at),
        cli("check", "refund", *at),
        cli("cancel", "last", *at),
        cli("recover", "last", *at, code=3),
        cli("deny", "last", *at),
        cli("delete", id, "--cascade", *at),
        cli("show", id, *at, code=2),
        cli("import", "run.jsonl", *at),
    ]
    assert [(run["id"], run["status"]) for run in cli_json("runs", *at)] == [(id, "done")]
    assert not [result.output for result in results if PASSWORD in result.output]


def test_the_web_interface_answers_a_run(default_store, store):
    pytest.importorskip("uvicorn", reason='needs pip install ".[ui]"')
    run = cli_json("run", "refund", code=3)
    with process("ui") as ui:
        url = httpx2.URL(ui.stdout.readline().strip())
        base = url.copy_with(query=None)
        with httpx2.Client(base_url=base, params=url.params, trust_env=False, timeout=60) as web:
            assert PASSWORD not in web.get("/").text
            body = {"question": run["questions"][0]["id"], "answer": "true"}
            assert web.post(f"/api/runs/{run['id']}/answer", json=body).status_code == 200
        eventually(lambda: store.find("last").status == "done")


def test_run_pauses_and_the_printed_command_goes_on_through_workers(via, serving):
    with serving(refund.graph):
        paused = cli("run", "refund", *via, code=3)
        [approve] = offered(paused, "approve")
        assert approve[-2:] == via
        assert offered(cli("show", "last"), "deny")[0][-1] == "--detach"
        assert "belongs to workers" in refusal("approve", "last")
        done = cli(*approve)
    assert "triage --valid--> review" in paused.stderr
    assert json.loads(done.stdout)["receipt"].startswith("receipt-")
    assert ("triage" in done.stderr, len(apps.lines("refunds.txt"))) == (False, 1)


def test_an_agents_answer_is_the_result(via, serving):
    with serving(apps.payer, apps.careful):
        assert cli_json("run", f"{apps.__file__}:payer", "a", *via)["output"] == "All paid."
        cli("run", f"{apps.__file__}:careful", "b", *via, code=3)
        assert cli("approve", "last", *via).stdout == "All paid.\n"
    assert apps.lines("ledger") == ["a", "b"]


def test_an_answer_that_the_workers_validator_rejects_leaves_the_question_open(via, serving):
    with serving(apps.picky):
        cli("run", f"{apps.__file__}:picky", *via, code=3)
        assert "it is odd" in cli("answer", "last", "3", *via, code=2).stderr
        assert cli_json("answer", "last", "4", *via)["state"]["steps"] == 4


def test_a_detached_run_is_queued_once_and_can_be_cancelled_or_taken_here(via):
    submit = ["run", "refund", "--detach", "--key", "order-1", *via]
    id = cli(*submit).stdout.strip()
    assert cli_json(*submit) == {"id": id}
    assert [run["id"] for run in cli_json("runs", "--status", "queued")] == [id]
    assert cli_json("runs", "--status", "crashed") == []
    cli("recover", id, "--target", "refund", code=3)
    assert cli_json("cancel", id, *via)["status"] == "cancelled"


def test_a_failed_run_exits_with_1_and_is_recovered_through_workers(via, serving):
    with serving(apps.unruly):
        failed = cli("run", f"{apps.__file__}:unruly", *via, code=1)
        assert "Error: ValueError: the disk is on fire" in failed.stderr
        Path("mended").touch()
        assert cli_json(*offered(failed, "recover")[0])["status"] == "done"


def test_run_says_why_it_waits_and_ctrl_c_leaves_the_run(via):
    with process("run", "refund", *via) as waiting:
        assert "is with the workers" in waiting.stderr.readline()
        assert "No worker serves refund" in waiting.stderr.readline()
        waiting.send_signal(signal.SIGINT)
        assert waiting.wait(PATIENCE) == 130
        assert "To stop it: agentgraph cancel" in waiting.stderr.read()
    assert cli_json("show", "last")["status"] == "queued"


def test_mistakes_get_one_line(via, monkeypatch):
    assert "workers choose" in refusal("run", "refund", "--model", "openai:x", *via)
    assert "--store postgresql://" in refusal("run", "refund", "--store", "runs.db", *via)
    assert "--store postgresql://" in refusal("worker", "refund", "--store", "runs.db", *via)
    assert not Path("runs.db").exists()
    with process("worker", "refund", "--temporal", f"127.0.0.1:{free_ports(1)[0]}") as worker:
        [line] = worker.stderr.read().splitlines()
        assert (worker.wait(), "nothing listens there" in line) == (2, True)
    monkeypatch.setitem(sys.modules, "temporalio", None)
    for name in [
        name for name in sys.modules if name.startswith("agentgraph.distributed.temporal")
    ]:
        monkeypatch.delitem(sys.modules, name)
    assert "temporalio>=" in refusal("worker", "refund", *via).partition("pip install")[2]


def test_the_examples_of_the_deployment_page(via, database, temporal, monkeypatch):
    page = (Path(__file__).parents[2] / "docs" / "deployment.md").read_text(encoding="utf-8")
    app, *examples = re.findall(r"```python\n(.*?)```", page, re.DOTALL)
    Path("shop.py").write_text(app)
    monkeypatch.syspath_prepend(Path.cwd())
    monkeypatch.setenv("TEMPORAL_ADDRESS", temporal.address)
    commands = re.findall(r"^agentgraph (.*--temporal) \$TEMPORAL_ADDRESS", page, re.MULTILINE)
    serve, run, approve = ([*shlex.split(command), temporal.address] for command in commands)
    with process(*serve) as worker:
        assert worker.stderr.readline().endswith(" INFO Serving refunds.\n")
        cli(*run, code=3)
        cli(*approve)
        for example in examples:
            exec(example, {})
    del sys.modules["shop"]
    assert len(apps.lines("paid.txt")) == 2
