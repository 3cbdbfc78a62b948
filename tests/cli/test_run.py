import json
import subprocess
import sys
from pathlib import Path

import pytest

from tests.cli.driving import PATIENCE, cli, cli_json, edit, offered, process, refusal, write
from tests.cli.samples import COUNTER
from tests.loopback import completion, error_response, tool_call


@pytest.fixture(autouse=True)
def counter():
    write("counter.py", COUNTER)


def test_a_graph_prints_its_state_and_leaves_a_picture():
    result = cli("run", "counter.py", '{"n": 21}')
    [run] = cli_json("runs")
    assert json.loads(result.stdout) == {"n": 42, "label": ""}
    assert result.stderr.splitlines() == [
        "double --> END",
        f"Run {run['id']} done: 1 step",
        f"Picture: .agentgraph/{run['id']}.svg",
    ]
    assert "double" in Path(f".agentgraph/{run['id']}.svg").read_text()


def test_an_agent_shows_its_work(server):
    server.play(completion("", tool_call("add", a=1, b=2)), completion("It is 3."))
    result = cli("run", "calculator", "1+2?")
    assert result.stdout == '[Call] add({"a": 1, "b": 2})\n[Result] 3.0\nIt is 3.\n'
    assert "done: 6 steps, 30 tokens" in result.stderr


def test_a_silent_agent_still_gives_its_answer(server):
    write("quiet.py", "from agentgraph import Agent\nagent = Agent('auto', display='off')")
    server.play(completion("Hello."))
    assert cli("run", "quiet.py", "Hi").stdout == "Hello.\n"


def test_json_holds_an_agents_parsed_output(server):
    write("city.py", "from agentgraph import Agent\na = Agent('auto', response_format={'n': 0})")
    server.play(completion('{"n": 7}'))
    run = cli_json("run", "city.py", "How many?")
    assert (run["output"], run["usage"]["total_tokens"]) == ({"n": 7}, 15)


def test_input_from_a_file_or_standard_input():
    Path("in.json").write_bytes('\ufeff{\r\n"n": 2, "label": "é"}\r\n'.encode())
    assert cli_json("run", "counter.py", "@in.json")["state"] == {"n": 4, "label": "é"}
    assert cli_json("run", "counter.py", "-", stdin='{"n": 5}')["state"]["n"] == 10


def test_a_query_may_start_with_an_at_sign(server):
    server.play(completion("Hi."))
    cli("run", "calculator", "@@ada hello")
    assert server.requests[0].json["messages"][-1]["content"] == "@ada hello"


@pytest.mark.parametrize("default", ["'{\"n\": 4}'", "{'n': 4}", "Count(n=4)"])
def test_the_default_input(default):
    write("counter.py", f"{COUNTER}\nDEFAULT_INPUT = {default}")
    assert cli_json("run", "counter.py")["state"]["n"] == 8


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["{n: 1}"], "The input is not JSON: Expecting property name"),
        (["[1]"], "Give a JSON object with the fields of Count (n, label)"),
        (['{"n": 1, "n": 2}'], "the key 'n' is given twice"),
        (['{"n": NaN}'], "JSON has no NaN"),
        (['{"n": "many"}'], "Count.n is invalid"),
        (['{"m": 1}'], "Count.m is invalid"),
        (["@nowhere.json"], "nowhere.json cannot be read: No such file"),
        (["--draw", "run.jpg"], "its suffix names no format"),
        (["--draw", "counter.py/run.svg"], "Choose a path that you may write"),
        (["--modle", "x"], "No such option"),
        (["--store", "counter.py"], "is not an agentgraph store"),
    ],
)
def test_a_mistake_is_one_line_and_makes_nothing(words, message):
    assert message in refusal("run", "counter.py", *words)
    assert [path.name for path in Path().iterdir()] == ["counter.py"]


def test_an_agent_needs_a_query(server):
    assert "An agent needs a query" in refusal("run", "calculator", " ")


def test_a_failing_node_is_named_by_file_and_line_and_can_be_recovered():
    edit("counter.py", "*= 2", "//= 0")
    result = cli("run", "counter.py", "--draw", "out/failed.dot", code=1)
    error = result.stderr.splitlines()[0]
    assert error.startswith("Error: ZeroDivisionError: ")
    assert error.endswith(f"({Path.cwd()}/counter.py, line 8, in double)")
    assert "Traceback" not in result.output
    assert "failed" in Path("out/failed.dot").read_text()

    edit("counter.py", "//= 0", "+= 1")
    assert cli_json(*offered(result, "recover")[0])["state"]["n"] == 1


@pytest.mark.parametrize("words", [("--traceback", "run"), ("run", "--traceback")])
def test_a_traceback_on_request(words):
    edit("counter.py", "*= 2", "//= 0")
    assert "count.n //= 0" in cli(*words, "counter.py", code=1).stderr


def test_a_run_at_its_step_limit_goes_on_with_a_higher_one():
    cli("run", "refund", "--max-steps", "1", code=1)
    assert cli_json("recover", "last", "--max-steps", "5", code=3)["node"] == "review"


def test_another_store_is_named_in_the_commands_and_the_picture_stays_out_of_git(monkeypatch):
    monkeypatch.setenv("AGENTGRAPH_STORE", "my runs.db")
    [approve] = offered(cli("run", "refund", code=3), "approve")
    monkeypatch.delenv("AGENTGRAPH_STORE")
    assert cli_json(*approve)["path"] == ["triage", "review", "pay"]
    assert Path(".agentgraph/.gitignore").read_text() == "*\n"
    assert not Path(".agentgraph/runs.db").exists()


def test_a_run_in_memory_offers_no_commands():
    result = cli("run", "refund", "--store", ":memory:", code=3)
    assert "Refund 250.00?" in result.stdout
    assert offered(result, "approve") == []


def test_a_warning_is_one_line(server):
    server.play(completion("", tool_call("add", a=1, b=2, c=3)), completion("3"))
    lines = cli("run", "calculator").stderr.splitlines()
    assert lines[1] == "Warning: Dropped arguments that add does not take: 'c'."
    assert lines[2].startswith("[Cost] $") and lines[3].startswith("Run ")


def test_a_refused_key_is_one_line_without_the_key(server):
    server.play(error_response(401, "Incorrect API key provided: loopback-key-0123"))
    result = cli("run", "calculator", code=1)
    assert "OPENAI_API_KEY" in result.stderr.splitlines()[1]
    assert "loopback-key-0123" not in result.output


def test_a_key_from_dotenv_is_never_printed():
    Path(".env").write_text("SHOP_TOKEN=shop-0123456789\n")
    state = '{"label": "shop-0123456789"}'
    assert json.loads(cli("run", "counter.py", state).stdout)["label"] == "[redacted]"
    assert cli_json("show", "last")["state"]["label"] == "[redacted]"


def test_outside_text_is_shown_and_never_obeyed():
    text = "[red]\x1b[2J\x9b[/nope]"
    edit("counter.py", "count.n *= 2", "raise ValueError(count.label)")
    edit("counter.py", "END})", f"END}}, name={text!r})")
    failed = cli("run", "counter.py", json.dumps({"label": text}), code=1)
    for result in (failed, cli("runs"), cli("show", "last", "--state")):
        assert r"[red]\x1b[2J\x9b[/nope]" in result.output
        assert not {"\x1b", "\x9b"} & set(result.output)


def test_json_is_alone_on_stdout_whatever_the_code_prints():
    noise = "print('node'); os.system('echo program')"
    write("counter.py", "import os\nprint('loading')\n" + COUNTER.replace("count.n *= 2", noise))
    with process("run", "counter.py", "--json") as running:
        out, err = running.communicate(timeout=PATIENCE)
    assert json.loads(out)["status"] == "done"
    assert err.splitlines()[:3] == ["loading", "node", "program"]


def test_the_state_is_json_in_an_ascii_locale_too(monkeypatch):
    monkeypatch.setenv("PYTHONIOENCODING", "ascii")
    with process("run", "counter.py", '{"label": "Zoë"}') as running:
        assert json.loads(running.communicate(timeout=PATIENCE)[0])["label"] == "Zoë"


def test_help_loads_nothing_heavy():
    command = [sys.executable, "-X", "importtime", "-m", "agentgraph", "--help"]
    result = subprocess.run(command, capture_output=True, text=True, check=True)
    loaded = {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}
    assert "approve" in result.stdout
    assert not loaded & {"openai", "torch", "graphviz", "networkx", "rich", "agentgraph.agent"}


def test_json_is_alone_on_stdout_though_a_validator_prints():
    validator = """
    @model_validator(mode="after")
    def check(self):
        print("checking")
        return self

def double"""
    write("counter.py", "from pydantic import model_validator" + COUNTER)
    edit("counter.py", "\ndef double", validator)
    assert cli_json("run", "counter.py", '{"n": 1}')["state"]["n"] == 2


def test_a_picture_may_go_in_the_home_folder(monkeypatch):
    monkeypatch.setenv("HOME", str(Path("home").resolve()))
    cli("run", "counter.py", "--draw=~/run.dot")
    assert Path("home/run.dot").exists()


def test_the_commands_name_the_default_store_if_the_variable_names_another(monkeypatch):
    monkeypatch.setenv("AGENTGRAPH_STORE", "other.db")
    [approve] = offered(cli("run", "refund", "--store", ".agentgraph/runs.db", code=3), "approve")
    assert cli_json(*approve)["status"] == "done"
