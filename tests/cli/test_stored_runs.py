import sqlite3
import zlib
from contextlib import closing
from pathlib import Path

import pytest

from tests.cli.driving import cli, cli_json, edit, offered, refusal, write
from tests.cli.samples import COUNTER, MAILER, asking
from tests.loopback import completion, tool_call


def ids(*options):
    return [run["id"] for run in cli_json("runs", *options)]


def refund(amount=250):
    return cli_json("run", "refund", f'{{"amount": {amount}}}', code=3 if amount else 0)["id"]


def test_runs_are_filtered_and_paged():
    write("counter.py", COUNTER)
    paused, spam, count = refund(), refund(0), cli_json("run", "counter.py")["id"]
    assert ids() == ids("--status", "done", "--status", "paused") == [count, spam, paused]
    assert ids("--status", "done", "--graph", "refund") == [spam]
    assert ids("--limit", "2", "--page", "2") == [paused]
    result = cli("runs", "--limit", "2")
    assert [line.split()[:3] for line in result.stdout.splitlines()] == [
        ["RUN", "GRAPH", "STATUS"],
        [count, "Count", "done"],
        [spam, "refund", "done"],
    ]
    assert result.stderr == "There are more: add --page 2\n"
    assert "'crashed'" in refusal("runs", "--status", "stuck")


def test_a_run_is_found_by_the_start_of_its_id():
    first, _ = refund(), refund()
    shown = cli("show", first[:10].upper()).stdout
    assert f"Run {first} of refund" in shown
    assert "valid -> review" in shown
    assert "There is no run 'zz'" in refusal("show", "zz")


@pytest.mark.parametrize(
    "command",
    ["show last", "export last", "approve last", "recover last", "cancel last", "delete last",
     "fork last --at 0", "chat calculator --after last", "runs --store typo.db",
     "check refund --store typo.db"],
)  # fmt: skip
def test_no_store_is_made_by_looking(command):
    assert "There is no store at" in refusal(*command.split())
    assert list(Path().iterdir()) == []


def test_a_new_project_has_no_runs_and_strands_none():
    assert ids() == []
    assert cli_json("check", "refund")["checked"] == 0
    assert "cannot be read" in refusal("import", "gone.jsonl")
    assert list(Path().iterdir()) == []


def test_an_imported_run_loads_no_code_until_it_is_named():
    write("form.py", asking(go="bool"))
    run = cli_json("run", "form.py", code=3)["id"]
    assert cli_json("export", "last")["file"] == f"{run}.jsonl"
    assert "form.py" not in Path(f"{run}.jsonl").read_text()
    assert "is already in" in refusal("import", f"{run}.jsonl")
    cli("delete", run)

    assert cli_json("import", f"{run}.jsonl")["status"] == "paused"
    assert "Name the code with --target" in refusal("approve", run)
    [approve] = offered(cli("show", run), "approve")
    assert approve[-2:] == ["--target", "TARGET"]
    assert cli_json(*approve[:-1], "form.py")["state"] == {"answers": ["True"]}


def test_an_export_never_overwrites_the_store():
    run = refund()
    assert "is the store itself" in refusal("export", "last", ".agentgraph/runs.db")
    assert ids() == [run]


def test_delete_never_orphans_a_child():
    parent, other = refund(), refund()
    child = cli_json("fork", parent, "--at", "0", code=3)["id"]
    assert f"Run {child} builds on run {parent}" in refusal("delete", parent)
    assert cli_json("delete", parent, "--cascade") == {"deleted": [parent, child]}
    assert ids() == [other]
    assert [path.stem for path in Path(".agentgraph").glob("*.svg")] == [other]


def test_delete_removes_the_picture_that_a_run_left_here(monkeypatch):
    run = refund()
    Path("there").mkdir()
    monkeypatch.chdir("there")
    store = ["--store", "../.agentgraph/runs.db"]
    cli("deny", run, "--target", "refund", *store)
    monkeypatch.chdir("..")
    cli("delete", run)
    assert list(Path().rglob("*.svg")) == []


def test_delete_removes_the_pictures_of_all_later_turns(server):
    server.play(*(completion("Yes.") for _ in range(12)))
    first, *_ = [cli_json("run", "calculator", "a", "--thread", "t")["id"] for _ in range(12)]
    assert [run["parent"] for run in cli_json("runs")].count(None) > 1
    assert len(cli_json("delete", first, "--cascade")["deleted"]) == 12
    assert list(Path().rglob("*.svg")) == []


@pytest.fixture
def paused_form():
    write("form.py", asking(go="bool"))
    return cli_json("run", "form.py", code=3)["id"]


def test_check_passes_a_harmless_change(paused_form):
    refund()
    edit("form.py", "    answers: list", "    added: int = 0\n    answers: list")
    assert cli("check", "form.py").stdout == (
        "Form builds. It would strand 0 of its 1 unfinished run. "
        "Passed over 1 unfinished run of other graphs.\n"
    )


def test_check_finds_a_run_by_its_target_though_the_graph_was_renamed(paused_form):
    edit("form.py", "answers", "replies")
    edit("form.py", "Form", "Survey")
    [stranded] = cli_json("check", "form.py", code=1)["stranded"]
    assert stranded["id"] == paused_form
    assert "it belongs to Form, and this is Survey" in stranded["reason"]
    assert "cannot go on under this code" in refusal("approve", "last")


def test_check_finds_a_run_by_its_graph_name_until_it_is_given_up(paused_form):
    write("next/survey.py", asking(go="bool").replace("answers", "replies"))
    assert paused_form in cli("check", "next/survey.py", code=1).stdout
    cli("cancel", paused_form)
    cli("check", "next/survey.py")


def test_check_tells_unnamed_agents_apart(server):
    write("mailer.py", MAILER)
    server.play(completion("", tool_call("send", to="ada")))
    cli("run", "mailer.py", "Go", code=3)
    for path in ("other.py", "next/mailer.py"):
        write(path, MAILER.replace("[send]", "[]"))
    assert cli_json("check", "other.py")["passed_over"] == 1
    assert "the tool send is gone" in cli("check", "next/mailer.py", code=1).stdout


def test_an_edited_id_names_no_file_outside_its_folder(monkeypatch):
    Path("work").mkdir()
    monkeypatch.chdir("work")
    id = cli_json("run", "refund", '{"amount": 0}', "--store", "runs.db")["id"]
    write("mine.svg", "mine")
    with closing(sqlite3.connect("runs.db")) as db, db:
        db.execute("UPDATE runs SET id = '../mine'")
        db.execute("UPDATE events SET line = replace(line, ?, '../mine')", [id])
        db.create_function("checksum", 1, zlib.crc32)
        db.execute("UPDATE events SET crc32 = checksum(CAST(line AS BLOB))")
    cli("export", "last", "--store", "runs.db")
    assert [path.parent.name for path in Path.cwd().parent.rglob("*.jsonl")] == ["work"]
    cli("delete", "last", "--store", "runs.db")
    assert Path("mine.svg").read_text() == "mine"


def test_a_key_whose_run_is_queued_says_that_it_needs_a_worker():
    words = "run", "refund", '{"amount": 0}', "--key", "k"
    cli(*words, "--detach")
    result = cli(*words, code=1)
    assert "It waits for a worker" in result.stderr
    [take_over] = offered(result, "recover")
    cli(*take_over[:-1], "refund")
    assert cli_json("show", "k")["status"] == "done"
