import os
from copy import copy
from pathlib import Path

import pytest

from agentgraph import open_store
from agentgraph.graphs import files
from agentgraph.testing import ScriptedModel, call


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    (tmp_path / "outside.txt").write_text("outside")
    (tmp_path / "work/docs").mkdir(parents=True)
    monkeypatch.chdir(tmp_path / "work")
    Path("docs/plan.txt").write_text("Plant pears.")
    for name in (".env", "docs/.env.local", "prod.env", "docs/site.PEM", "id_rsa"):
        Path(name).write_text("KEY=private")
    Path("up").symlink_to(tmp_path)
    Path("link.txt").symlink_to("../outside.txt")
    Path("dangling.txt").symlink_to("../new.txt")
    Path("settings.txt").symlink_to(".env")
    Path("loop").symlink_to("loop")
    Path("../other.txt").touch()
    Path("hard.txt").hardlink_to("../other.txt")
    os.mkfifo("pipe")
    with open_store(".agentgraph/runs.db"), open_store("docs/runs.db"):
        yield


def scripted(*script):
    agent = copy(files.agent)
    agent.model, agent.approver = ScriptedModel(script), None
    return agent


def test_it_reads_freely():
    agent = scripted([call("list_files"), call("read_file", path="docs/../docs/plan.txt")], "Ok.")
    assert agent.run("Look.").status == "done"
    assert [m.text for m in agent.messages if m.role == "tool"] == ['["docs/"]', "Plant pears."]
    assert files.list_files("docs") == ["plan.txt"]


@pytest.mark.parametrize("approved", [True, False])
def test_it_writes_only_with_approval(approved):
    agent = scripted(call("write_file", path="new/é.txt", text="Hé"), "Ok.")
    run = agent.run("Write.")
    assert not Path("new").exists()
    agent.resume(run, {run.questions[0].id: approved})
    written = [path.read_text("utf-8") for path in Path().glob("new/*")]
    assert written == (["Hé"] if approved else [])


@pytest.mark.parametrize(
    "path",
    ["..", "../outside.txt", "docs/../../outside.txt", "../work-2/a.txt", "{above}/outside.txt",
     "up/outside.txt", "link.txt", "dangling.txt", "hard.txt", "pipe", "loop",
     "loop/../link.txt", ".env", "docs/../.env", "docs/.env.local", "prod.env", "settings.txt",
     ".git/hooks/pre-commit", ".agentgraph", ".agentgraph/runs.db", "docs/runs.db",
     "docs/runs.db-wal", "docs/runs.db-locks/a", "docs/site.PEM", "id_rsa", "prod.env.old"],
)  # fmt: skip
def test_it_never_leaves_the_folder_or_touches_private_files(path, tmp_path):
    path = path.format(above=tmp_path)
    for use in (files.list_files, files.read_file, lambda path: files.write_file(path, "x")):
        with pytest.raises(PermissionError, match="outside the working folder, or private"):
            use(path)


def test_long_files_and_lists_are_cut():
    for number in range(205):
        files.write_file(f"many/{number:03}.txt", "x" * 20_001)
    assert files.read_file("many/000.txt") == "x" * 20_000 + "\n[The rest is left out.]"
    assert files.list_files("many")[-2:] == ["199.txt", "[and 5 more]"]
