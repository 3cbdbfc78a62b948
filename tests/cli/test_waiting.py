import re
from pathlib import Path

import pytest
from rich.cells import cell_len

from tests.cli.driving import cli, cli_json, refusal


def test_an_order_is_found_by_key_and_tag_sent_its_event_and_pruned():
    started = cli("run", "order", "--key", "order-17", "--tag", "tenant=acme", code=5)
    assert "Waiting for the event news until " in started.stdout
    assert cli_json("run", "order", "--key", "order-17", code=5)["waits"][0]["event"] == "news"
    assert re.search(r"news +\d{4}-", cli("runs", "--tag", "tenant=acme").stdout)
    assert cli_json("runs", "--tag", "tenant=other") == []
    assert "event news is awaited until" in cli("show", "order-17").stdout
    assert cli_json("wait", "order-17", "--timeout", "0", code=5)["status"] == "waiting"
    assert "cannot take this 'news' event" in refusal("send", "order-17", "news", '{"tracking": 1}')
    assert cli_json("send", "order-17", "news", '{"tracking": "1Z"}')["status"] == "done"
    assert Path("orders.txt").read_text().splitlines() == [
        "acme: charged 1999",
        "acme: thanked for 1Z",
    ]
    assert cli_json("prune", "--older-than", "1h") == {"deleted": []}
    assert len(cli_json("prune", "--older-than", "0s")["deleted"]) == 1


def test_a_worker_needs_no_server():
    cli("run", "order", "--key", "k", "--detach")
    cli("send", "k", "news", '{"reason": "sold out"}', "--detach")
    assert cli_json("runs")[0]["status"] == "queued"
    cli("worker", "order", "--once")
    assert cli_json("show", "k")["path"] == ["charge", "await_parcel", "refund"]


def test_a_breakpoint_changes_the_state():
    cli("run", "order", "--pause-before", "charge", code=3)
    assert cli_json("answer", "last", '{"cents": 5}', code=5)["state"]["cents"] == 5


def test_bad_tags_and_ages_are_named():
    assert "NAME=VALUE" in refusal("run", "order", "--tag", "acme")
    assert "as in 30d" in refusal("prune", "--older-than", "a month")


def test_a_mistyped_key_sends_nothing_to_a_run_whose_id_begins_with_it():
    id = cli("run", "order", "--detach").stdout.strip()
    assert "No run has the key" in refusal("send", id[:2], "news", '{"tracking": "1Z"}')


@pytest.mark.parametrize("command", ["approve", "deny", "cancel", "delete"])
def test_nor_does_it_change_a_run_with_another_key(command):
    id = cli_json("run", "refund", "--key", "ticket-1", code=3)["id"]
    assert "No run has the key" in refusal(command, id[:2])
    assert cli_json("show", id[:2])["status"] == "paused"
    cli(command, id.upper())


def test_a_run_is_drawn_by_its_key():
    cli("run", "refund", "--key", "ticket:17", code=3)
    assert cli("draw", "ticket:17").stdout == "Picture: run.svg\n"


def test_prune_removes_the_picture_from_the_runs_own_folder(monkeypatch):
    store = str(Path("runs.db").absolute())
    picture = Path(cli_json("run", "refund", '{"amount": 0}', "--store", store)["picture"])
    assert picture.exists()
    Path("elsewhere").mkdir()
    monkeypatch.chdir("elsewhere")
    assert cli_json("prune", "--older-than", "999999w", "--store", store) == {"deleted": []}
    cli("prune", "--older-than", "0s", "--store", store)
    assert not picture.exists()


def test_columns_line_up_around_wide_letters():
    for key in ("注文", "order"):
        cli("run", "refund", "--key", key, code=3)
    head, *rows = cli("runs").stdout.splitlines()
    assert [cell_len(row.partition("amount")[0]) for row in rows] == [head.index("ABOUT")] * 2
