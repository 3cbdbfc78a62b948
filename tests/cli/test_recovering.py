import re
import signal
from contextlib import contextmanager
from pathlib import Path

import pytest

from agentgraph import open_store
from tests.cli.driving import PATIENCE, cli, cli_json, offered, process, refusal, write
from tests.cli.samples import SHIPPER
from tests.loopback import completion


@contextmanager
def in_its_effect():
    write("shipper.py", SHIPPER)
    with process("run", "shipper.py") as running:
        assert running.stdout.readline() == "posted\n"
        yield running


def statuses(*options):
    return [run["status"] for run in cli_json("runs", *options)]


@pytest.mark.parametrize(
    ("typed", "code", "tracking", "parcels"),
    [('{"result": "T-9"}', 0, "T-9", 1), ("retry", 0, "T-1", 2), ("fail", 1, "", 1)],
)
def test_a_killed_run_is_recovered_and_asks_about_its_effect(typed, code, tracking, parcels):
    with in_its_effect() as running:
        assert statuses("--status", "running") == ["running"]
        assert statuses("--status", "crashed") == []
        assert "is running, so there is nothing to recover" in refusal("recover", "last")
        running.kill()
    assert statuses("--status", "crashed") == ["crashed"]
    assert statuses("--status", "running") == []

    [recover] = offered(cli("show", "last"), "recover")
    assert len(offered(cli(*recover, code=3), "answer")) == 3
    assert "retry, fail or" in refusal("approve", "last")
    assert cli_json("answer", "last", typed, code=code)["state"] == {"tracking": tracking}
    assert Path("parcels.txt").read_text() == "parcel\n" * parcels


def test_ctrl_c_leaves_a_picture_and_a_way_on():
    with in_its_effect() as running:
        running.send_signal(signal.SIGINT)
        assert running.wait(PATIENCE) == 130
        lines = running.stderr.read().splitlines()
    [run] = cli_json("runs")
    assert lines[1:] == [
        "Interrupted.",
        f"Run {run['id']} cancelled at ship: 0 steps. post may or may not have taken place.",
        f"To go on with it: agentgraph recover {run['id']}",
        f"Picture: .agentgraph/{run['id']}.svg",
    ]


def test_a_run_is_cancelled_from_another_process():
    with in_its_effect() as running:
        assert "to stop" in cli("cancel", "last").stdout
        running.communicate("go on\n", PATIENCE)
        assert running.returncode == 4
    assert cli_json("recover", "last")["state"] == {"tracking": "T-1"}
    assert Path("parcels.txt").read_text() == "parcel\n"


def test_a_cancelled_run_takes_no_answer_until_it_is_recovered():
    cli("run", "refund", code=3)
    assert "nothing to recover" in refusal("recover", "last")
    assert cli_json("cancel", "last")["status"] == "cancelled"
    assert "agentgraph recover" in refusal("approve", "last")
    cli("recover", "last", code=3)
    cli("approve", "last")
    assert "nothing to cancel" in refusal("cancel", "last")


def test_only_a_recover_that_would_work_is_offered():
    stopped = cli("run", "refund", "--max-steps", "1", code=1)
    assert re.search(r"agentgraph recover \w+ --max-steps 2\n", stopped.stderr)
    id = cli_json("run", "refund", code=3)["id"]
    with open_store(".agentgraph/runs.db") as store:
        store.cancel(id, for_good=True)
    shown = cli("show", id).stderr
    assert ("agentgraph recover" in shown, "Fork it instead" in shown) == (False, True)


def test_a_fork_changes_the_state_and_inherits_no_approval():
    cli("run", "refund", code=3)
    parent = cli_json("approve", "last")["id"]
    result = cli("fork", "last", "--at", "2", "--set", "amount=9000", code=3)
    assert f"Forked from step 1 (review) of run {parent}" in result.stderr
    assert "Refund 9000.00?" in result.stdout
    assert cli_json("approve", "last")["parent"] == parent


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--at", "7"], "has no step 7. Give a number from 0 to 1."),
        (["--at", "0", "--set", "amount"], "--set takes FIELD=JSON"),
        (["--at", "0", "--set", "amuont=1"], "amuont is invalid"),
        ([], "Missing option '--at'"),
    ],
)
def test_a_bad_fork_makes_no_run(options, message):
    cli("run", "refund", code=3)
    assert message in refusal("fork", "last", *options)
    assert statuses() == ["paused"]


def test_a_fork_on_another_model(server):
    server.play(completion("One."), completion("Two."))
    cli("run", "calculator", "--model", "openai:first")
    assert cli_json("fork", "last", "--at", "0", "--model", "openai:second")["output"] == "Two."
    assert [request.json["model"] for request in server.requests] == ["first", "second"]
