import ast
import json
import shutil
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest

from tests.cli.driving import cli, cli_json, edit, refusal
from tests.loopback import Loopback, completion

# `pytester` puts back sys.path and sys.modules, which loading a target changes.
pytestmark = pytest.mark.usefixtures("flow")
AWKWARD = '"""\'\n\\é\u202e{x}; import os #'


def start(text="hi", code=0):
    return cli_json("run", "flow.py", json.dumps({"text": text}), code=code)["id"]


def export(*options):
    return Path(cli_json("export", "last", "--pytest", "tests", *options)["test"])


def test_replay_reports_agreement_or_the_first_divergence():
    id = start()
    assert cli("replay", "last").stdout == f"Run {id} replays as recorded: done after 2 steps.\n"
    assert cli_json("replay", id) == {"id": id, "divergence": None}
    edit("flow.py", "post, letter.text)", "post, letter.text.upper())")
    lines = cli("replay", "last", code=1).stdout.splitlines()
    assert lines[0] == f"Run {id} diverges at step 1: send gave the effect 'post' other arguments."
    assert '+  "text": "HI"' in lines
    found = cli_json("replay", "last", code=1)["divergence"]
    assert (found["step"], found["node"]) == (1, "send")
    assert Path("sent.txt").read_text() == "'hi'\n"
    assert len(cli_json("runs")) == 1


def test_an_imported_run_needs_a_target():
    start()
    cli("export", "last", "run.jsonl")
    cli("import", "run.jsonl", "--store", "other.db")
    assert "--target" in refusal("replay", "last", "--store", "other.db")
    cli("replay", "last", "--store", "other.db", "--target", "flow.py")
    assert export("--store", "other.db", "--target", "flow.py").exists()


def test_the_test_of_a_run_is_short():
    stem = f"mail_{start()[:8]}"
    assert export().read_text().partition("\n\n\n")[2] == (
        f"def test_{stem}():\n"
        '    graph = load_target("flow:graph", folder=HERE / "..").subject\n'
        f'    recorded = load_run(HERE / "{stem}.jsonl")\n'
        "\n"
        "    run = graph.replay(recorded)\n"
        "\n"
        '    assert run.status == "done"\n'
        '    assert run.path == ["sort", "send"]\n'
    )


def test_exported_tests_pass_anywhere_until_the_behaviour_changes(pytester, run_pytest):
    for text, code, step in [(AWKWARD, 0, 1), ("long " * 30, 0, 1), ("ask", 3, 1), ("bug", 1, 0)]:
        start(text, code)
        export()
        test = export("--step", str(step))
        if text == AWKWARD:
            nodes = ast.walk(ast.parse(test.read_text()))
            assert AWKWARD[::-1] in [n.value for n in nodes if isinstance(n, ast.Constant)]
    if find_spec("ruff"):
        for command in (["check", "--select=E,F,W,B,UP,SIM,RUF"], ["format", "--diff"]):
            subprocess.run([sys.executable, "-m", "ruff", *command, "tests"], check=True)
    Path("sent.txt").unlink()
    Path("moved").mkdir()
    for name in ("flow.py", "tests"):
        shutil.move(name, "moved")
    run_pytest().assert_outcomes(passed=8)
    edit("moved/flow.py", "letter.receipt = await", "letter.receipt = '#' + await")
    run_pytest().assert_outcomes(passed=4, failed=4)
    assert not list(pytester.path.rglob("sent.txt"))


def test_an_agents_run_replays_with_no_key_and_no_server(pytester, run_pytest, monkeypatch):
    with Loopback() as server:
        monkeypatch.setenv("OPENAI_BASE_URL", server.url)
        monkeypatch.setenv("OPENAI_API_KEY", "loopback-key-0123")
        server.then = completion("42")
        cli("run", "calculator", "6*7?")
    monkeypatch.delenv("OPENAI_API_KEY")
    assert "done after 2 steps" in cli("replay", "last").stdout
    export()
    export("--step", "0")
    run_pytest().assert_outcomes(passed=2)


def test_names_from_the_run_stay_text(pytester, run_pytest):
    edit("flow.py", 'name="mail"', f"name={'../' + AWKWARD!r}")
    edit("flow.py", "graph = ", f"sort.__name__ = {AWKWARD!r}\ngraph = ")
    Path("flow.py").rename("my-flow.py")
    cli("run", "my-flow.py", "{}")
    assert export().parent == export("--step", "0").parent == Path("tests")
    run_pytest().assert_outcomes(passed=2)


def test_mistakes_are_refused():
    start()
    assert "Add --pytest" in refusal("export", "last", "--step", "0")
    assert "Leave out FILE" in refusal("export", "last", "a.jsonl", "--pytest", "tests")
    assert "from 0 to 1" in refusal("export", "last", "--pytest", "tests", "--step", "2")
    assert not Path("tests").exists()
    export().write_text("# edited")
    assert "File exists" in refusal("export", "last", "--pytest", "tests")
    assert [test.read_text() for test in Path("tests").glob("*.py")] == ["# edited"]
