"""The examples that call a model from their own nodes, from the command line."""

import shutil
from importlib import import_module

import pytest

from agentgraph.targets.target import load_target
from tests.cli.driving import cli_json
from tests.loopback import Loopback, completion, tool_call

TASK = '{"tasks": [{"number": 1, "instruction": "Go.", "needs": []}]}'
SCRIPTS = {
    "reflection": ["Done.", '{"critique": "None.", "good_enough": true}'],
    "plan_execute": [TASK, "Went.", "Done."],
    "map_reduce": ["One.", "Two.", "Done."],
    "supervisor": [
        '{"worker": "clerk", "task": "Go."}',
        "Went.",
        '{"worker": "nobody", "task": ""}',
        "Done.",
    ],
    "curve_fit": [("", tool_call("fit_curves")), "Done."],
}


@pytest.mark.parametrize("name", SCRIPTS)
def test_the_default_input_runs_on_the_model_that_each_command_names(name, monkeypatch):
    script = [line if isinstance(line, tuple) else (line,) for line in SCRIPTS[name]]
    with Loopback(*(completion(*line) for line in script * 2)) as server:
        monkeypatch.setenv("OPENAI_BASE_URL", server.url)
        monkeypatch.setenv("OPENAI_API_KEY", "loopback-key-0123")
        for model in ("first", "second"):
            run = cli_json("run", name, "--model", f"openai:{model}")
            assert (run["graph"], run["status"]) == (name, "done")
            assert run["state"]["text" if name == "reflection" else "answer"] == "Done."
    asked = [request.json["model"] for request in server.requests]
    assert asked == ["first"] * len(script) + ["second"] * len(script)


@pytest.mark.parametrize("name", SCRIPTS)
def test_a_copy_of_the_file_is_a_target_although_it_holds_children(name, monkeypatch):
    monkeypatch.syspath_prepend(".")  # so that what loading adds to the path is undone
    shutil.copy(import_module(f"agentgraph.graphs.{name}").__file__, f"my_{name}.py")
    assert load_target(f"my_{name}.py").name == name
