"""The config files of other programs, from Python and the command line."""

import asyncio
import json
import shlex
import sys
from contextlib import suppress
from pathlib import Path

import psutil
import pytest

from agentgraph import AgentGraphWarning, GraphError, MCPError, open_store
from agentgraph.cli.options import DEFAULT_STORE
from agentgraph.tools import MCPServers
from tests.cli.driving import cli, cli_json, process, refusal, write
from tests.servers import eventually
from tests.tools.servers import http_server, needs_mcp, plain_server, result_of

pytestmark = needs_mcp
PROGRAM, *ARGS = plain_server({"name": "look"}, {"name": "wipe"})
HANGS = {"command": sys.executable, "args": ["-c", "import time; time.sleep(99)"]}


def entry(*more, **fields):
    return {"command": PROGRAM, "args": [*ARGS, *more], **fields}


def save(data, path="mcp.json"):
    write(path, json.dumps(data))
    return path


def seen(servers, name="a__look"):
    return json.loads(result_of(servers, name).text)


def names(servers):
    return [tool.name for tool in servers.tools]


@pytest.fixture(autouse=True)
def leaves_no_process():
    before = set(psutil.Process().children(recursive=True))
    yield
    assert set(psutil.Process().children(recursive=True)) <= before


def test_commands_and_urls_with_tools_of_one_name(monkeypatch):
    monkeypatch.setenv("TOKEN", "open-sesame-1")
    with http_server("--token", "open-sesame-1") as url:
        remote = {"headers": {"Authorization": "Bearer ${TOKEN}"}, "includeTools": ["add"]}
        config = {
            "a": entry("first", autoApprove=["look"]),
            "b shop": entry("second", disabledTools=["wipe"]),
            "off": {"command": "${UNSET}", "disabled": True},
            "also-off": {"url": 7, "enabled": False},
            "web": {"type": "streamable-http", "url": url, **remote},
            "old": {"type": "sse", "serverUrl": url.replace("mcp", "sse"), **remote},
        }
        options = {"web": {"requires_approval": "never"}}
        with MCPServers(save({"mcpServers": config}), options=options) as servers:
            assert names(servers) == ["a__look", "a__wipe", "b_shop__look", "web__add", "old__add"]
            assert [seen(servers, n)["argv"] for n in ("a__look", "b_shop__look")] == [
                ["first"],
                ["second"],
            ]
            assert [result_of(servers, n, a=1, b=2).text for n in names(servers)[3:]] == ["3", "3"]
    assert [t.name for t in servers.tools if t.requires_approval != "always"] == ["web__add"]


@pytest.mark.parametrize(
    "shape",
    [
        lambda servers: {"mcpServers": servers, "theme": "dark"},
        lambda servers: {"servers": servers, "inputs": []},
        lambda servers: {"mcp": {"servers": servers}},
        lambda servers: {
            "projects": {str(Path.cwd()): {"mcpServers": servers}, "/b": {"mcpServers": {"b": {}}}}
        },
        lambda servers: servers,
    ],
)
def test_each_programs_shape(shape):
    assert list(MCPServers(save(shape({"a": entry()}))).servers) == ["a"]
    assert list(MCPServers(shape({"a": entry()})).servers) == ["a"]


def test_a_file_as_people_save_it():
    args = json.dumps([*ARGS, "http://a/*b*/", 'x",]', 8080])
    server = f'{{"command": {json.dumps(PROGRAM)},\n"args": {args}, // c\n}}'
    text = '\ufeff// Mine\n{"servers": { /* "b": {},\n */ "a": ' + server + ",},}"
    Path("mcp.json").write_bytes(text.replace("\n", "\r\n").encode())
    with MCPServers("mcp.json") as servers:
        assert seen(servers)["argv"] == ["http://a/*b*/", 'x",]', "8080"]


def test_variables(monkeypatch):
    for name, value in {"SET": "${NOT_AGAIN}", "EMPTY": "", "MY_ZONE": "north"}.items():
        monkeypatch.setenv(name, value)
    write(".env", "DOTTED=dot")
    write("project/shop.env", "SHOP=quay")
    expected = {
        "${SET}|${env:SET}|${EMPTY}|${DOTTED}": "${NOT_AGAIN}|${NOT_AGAIN}||dot",
        "${UNSET:-a b}|${EMPTY:-c}|${UNSET:-}|${UNSET:-${DOTTED}}|${DOTTED:-${UNSET}}": "a b|c||dot|dot",
        "${input:given}|${input:my-zone}|${input:usual}": "one|north|two",
        "${workspaceFolder}${/}${workspaceFolderBasename}": str(Path("project/project").absolute()),
        "~/x|${userHome}": f"{Path.home()}/x|{Path.home()}",
        "${OWN}|${SHOP}|$SET|${1}|${PWD##*/}": "true|quay|$SET|${1}|${PWD##*/}",
    }
    server = entry(
        *expected, env={"OWN": True, "NONE": None}, envFile="${workspaceFolder}/shop.env"
    )
    config = {"servers": {"a": server}, "inputs": [{"id": "usual", "default": "two"}]}
    with MCPServers(save(config, "project/.vscode/mcp.json"), inputs={"given": "one"}) as servers:
        found = seen(servers)
    assert found["argv"] == list(expected.values())
    assert (found["cwd"], found["shop"]) == (str(Path("project").resolve()), "quay")


@pytest.fixture
def home(monkeypatch):
    monkeypatch.setenv("HOME", str(folder := Path("home").resolve()))
    monkeypatch.delenv("CLAUDE_CONFIG_DIR", raising=False)
    return folder


def test_servers_that_claude_code_has_turned_off_stay_off(home, monkeypatch):
    servers = {"mcpServers": {name: entry() for name in "abcd"}}
    off = {"disabledMcpServers": ["a"], "disabledMcpjsonServers": ["b"]}
    projects = {str(Path.cwd()): off, "/another": {"disabledMcpServers": ["d"]}}
    own = save(servers | {"projects": projects}, home / ".claude.json")
    save({"disabledMcpjsonServers": ["c"]}, ".claude/settings.local.json")
    assert list(MCPServers(save(servers, ".mcp.json")).servers) == ["d"]
    assert list(MCPServers(save(servers, ".cursor/mcp.json")).servers) == list("abcd")
    Path(".git").mkdir()
    for folder in (".", "home"):  # the repository's root, and a folder in it
        monkeypatch.chdir(folder)
        assert list(MCPServers(own).servers) == list("bcd")


@pytest.mark.parametrize("file", ["User/mcp.json", "User/profiles/-4a1/mcp.json"])
def test_in_a_vs_code_profile_the_workspace_is_the_working_folder(home, file):
    config = save({"servers": {"a": entry("${workspaceFolder}")}}, home / ".config/Code" / file)
    with MCPServers(config) as servers:
        assert seen(servers)["argv"] == [str(Path.cwd())]


def test_a_server_that_wants_a_sandbox_is_never_started_without_one():
    config = {"servers": {"a": entry(sandboxEnabled=True), "b": entry(sandboxEnabled=False)}}
    with pytest.raises(GraphError, match=r"'a'.*sandbox"):
        MCPServers(config)
    with pytest.warns(AgentGraphWarning, match="sandbox"):
        assert list(MCPServers(config, skip_broken=True).servers) == ["b"]


def test_a_secret_that_a_variable_brought_is_masked():
    config = {
        "servers": {"a": entry("${input:login}")},
        "inputs": [{"id": "login", "password": True}],
    }
    with MCPServers(config, inputs={"login": "hunter2-hunter2"}) as servers:
        assert seen(servers)["argv"] == ["[redacted]"]


def test_a_whole_command_line_and_a_path_with_a_space():
    Path("my tools").mkdir()
    write("my tools/run", f'#!/bin/sh\nexec {shlex.quote(PROGRAM)} "$@"')
    Path("my tools/run").chmod(0o755)
    config = {
        "a": {"command": shlex.join([PROGRAM, *ARGS, "x y"])},
        "b": entry("z", command="./my tools/run"),
    }
    with MCPServers({"mcpServers": config}) as servers:
        assert (seen(servers)["argv"], seen(servers, "b__look")["argv"]) == (["x y"], ["z"])


@pytest.mark.parametrize(
    ("server", "message"),
    [
        (entry("${NO_A}", env={"B": "${env:NO_B}"}), "the variable NO_B, the variable NO_A"),
        (entry("${input:api-key}"), r"API_KEY \(for \$\{input:api-key\}\)"),
        (entry("${config:python.path}"), "only an editor knows"),
        (entry(envFile="none.env"), "Cannot read its envFile"),
        (entry(args="-y a"), '"args" must be a list'),
        (entry(env=["A=b"]), '"env" must be an object'),
        (entry({}), '"args" must hold text'),
        ({"type": "websocket", "url": "ws://127.0.0.1:1"}, "the type 'websocket'"),
        ({}, 'needs a "command" or a "url"'),
        (None, "must be an object"),
    ],
)
def test_a_bad_entry_is_named(server, message):
    path = save({"mcpServers": {"a": entry(), "bad": server}})
    with pytest.raises(GraphError, match=f"'bad' in .*mcp.json.*{message}"):
        MCPServers(path)
    assert list(MCPServers(path, only=["a"]).servers) == ["a"]


@pytest.mark.parametrize(
    ("fields", "options", "message"),
    [
        ({}, {"without": ["wpie"]}, "without .*'wpie'.* tools are: look, wipe"),
        ({"excludeTools": ["wpie"]}, {}, "excludeTools .*'wpie'.* tools are: look, wipe"),
        ({"disabledTools": "wipe"}, {}, '"disabledTools" must be a list'),
        ({"includeTools": "look"}, {}, '"includeTools" must be a list'),
    ],
)
def test_a_mistake_in_hiding_a_tool_is_refused(fields, options, message):
    with pytest.raises((GraphError, MCPError), match=message):
        MCPServers({"mcpServers": {"a": entry(**fields)}}, options={"a": options}).connect()


def test_every_list_of_tools_to_hide_counts():
    config = {
        "a": entry(disabledTools=["look"], excludeTools=["wipe"]),
        "b": entry(excludeTools=["wipe"]),
    }
    with MCPServers({"mcpServers": config}, options={"b": {"without": ["look"]}}) as servers:
        assert names(servers) == []


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b'/* a\nb */ {"key": "sesame" "a"}', "line 2, column 23"),
        (b'{"key": "sesame"}', "lists no MCP servers"),
        (b'["sesame"]', "must hold an object"),
        ('{"key": "sesame"}'.encode("utf-16"), "Save it as UTF-8"),
        (b"[" * 100_000, "nests too deeply"),
        (b'"' + b'\\"' * 500_000, "line 1"),
        (b" " * (2**24 + 1), "limit of 16 MiB"),
    ],
    ids=range(7),
)
def test_a_bad_file_is_named_and_not_quoted(content, message):
    Path("mcp.json").write_bytes(content)
    with pytest.raises(GraphError, match=message) as caught:
        MCPServers("mcp.json")
    assert "sesame" not in f"{caught.value}{caught.value.__context__!r}"


def test_servers_that_are_missing_hang_or_die_are_all_named():
    dies = {"command": sys.executable, "args": ["-c", "raise SystemExit('no licence')"]}
    config = {
        "servers": {
            "a": entry(),
            "missing": {"command": "no-such-program"},
            "hangs": HANGS,
            "dies": dies,
        }
    }
    options = {"hangs": {"connect_timeout": 0.3}}
    with pytest.raises(
        MCPError,
        match=r"(?s)'missing'.*no-such-program.*'hangs'.*did not answer.*'dies'.*no licence",
    ):
        MCPServers(config, options=options).connect()
    lenient = MCPServers(config, options=options, skip_broken=True)
    with pytest.warns(AgentGraphWarning, match="cannot be used") as caught, lenient:
        assert (names(lenient), len(caught)) == (["a__look", "a__wipe"], 3)


@pytest.mark.parametrize("end", ["exit 1", 'exec "$0" "$@"'])
def test_what_a_server_started_ends_with_it(end):
    script = f"(trap '' TERM; exec sleep 99) >/dev/null 2>&1 & echo $! > pid; {end}"
    with (
        suppress(MCPError),
        MCPServers({"a": {"command": "sh", "args": ["-c", script, PROGRAM, *ARGS]}}),
    ):
        pass
    with suppress(psutil.NoSuchProcess):
        child = psutil.Process(int(Path("pid").read_text()))
        eventually(lambda: child.status() == psutil.STATUS_ZOMBIE)


def test_async_with_and_its_cancellation():
    async def main():
        async with MCPServers({"a": entry()}) as servers:
            assert names(servers) == ["a__look", "a__wipe"]
        with pytest.raises(TimeoutError):
            async with asyncio.timeout(0.3), MCPServers({"a": entry(), "b": HANGS}):
                pass

    asyncio.run(main())


AGENT = """
from agentgraph import Agent
from agentgraph.testing import ScriptedModel, call

def reply(request):
    last = request.messages[-1]
    return last.text if last.role == "tool" else call("a__look")

agent = Agent(ScriptedModel(reply), approver=APPROVER)
"""


@pytest.fixture
def own_path(monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))


def test_a_run_from_the_command_line_resumes_with_its_config(own_path):
    write("bot.py", AGENT.replace("APPROVER", "None"))
    run = cli_json("run", "bot.py", "Look.", "--mcp", save({"a": entry("here")}), code=3)
    Path("mcp.json").rename("moved.json")
    assert "mcp.json: No such file" in refusal("approve", run["id"])
    done = cli_json("approve", run["id"], "--mcp", "moved.json")
    assert json.loads(done["output"])["argv"] == ["here"]
    cli("replay", run["id"])
    assert "took tools from --mcp" in refusal("export", run["id"], "--pytest", "made")
    tools = "None, tools=MCPServers('moved.json').connect().tools"
    write("own.py", "from agentgraph.tools import MCPServers" + AGENT.replace("APPROVER", tools))
    with process("export", run["id"], "--pytest", "made", "--target", "own.py") as exporting:
        assert exporting.wait(120) == 0
    assert "agentgraph worker" in refusal("run", "bot.py", "Go.", "--mcp", "moved.json", "--detach")
    assert "is a graph" in refusal("run", "refund", "--mcp", "moved.json")


def test_a_worker_gives_its_agents_the_tools(own_path):
    write("bot.py", AGENT.replace("APPROVER", "None, name='bot'"))
    id = cli_json("run", "bot.py", "Look.", "--detach")["id"]

    def work():
        config = save({"a": entry("there")})
        with process("worker", "refund", "bot.py", "--mcp", config, "--once") as worker:
            assert worker.wait(120) == 0

    work()
    cli("approve", id, "--detach")
    work()
    with open_store(DEFAULT_STORE) as store:
        assert '"argv": ["there"]' in store.load(id).state["messages"][-1]["text"]
    assert "is a graph" in refusal("worker", "refund", "--mcp", "mcp.json", "--once")


def test_a_chat_keeps_one_connection(own_path):
    write("bot.py", AGENT.replace("APPROVER", "lambda *_: True"))
    said = cli("chat", "bot.py", "--mcp", save({"a": entry()}), stdin="One.\nTwo.\n").output
    answers = [json.loads(line) for line in said.splitlines() if line.startswith('{"arguments"')]
    assert len(answers) == 2 and answers[0]["pid"] == answers[1]["pid"]
    assert "--mcp mcp.json" in said
