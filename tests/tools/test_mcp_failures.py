"""Servers that do not start, hang or die; shutdown; and what must not leak."""

import asyncio
import json
import signal
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from urllib.parse import urlsplit
from uuid import uuid4

import pytest
from psutil import Process, pid_exists

from agentgraph import InDoubtError, MCPError, RefusedError, open_store
from agentgraph.testing import call
from agentgraph.tools import MCPServer
from tests.agent.agents import agent_for, results
from tests.kit import answer
from tests.servers import eventually
from tests.tools.servers import COMMAND, calls, http_server, needs_mcp, result_of

pytestmark = needs_mcp
SILENT = [
    sys.executable,
    "-c",
    "import os, sys; os.mkdir(f'pid-{os.getpid()}'); sys.stdin.read()",
]


@pytest.fixture(params=["stdio", "http"])
def target(request):
    if request.param == "stdio":
        yield COMMAND
    else:
        with http_server() as url:
            yield url


def direct(server, name, **arguments):
    return next(tool for tool in server.tools if tool.name == name)(**arguments)


def described(server):
    return json.loads(asyncio.run(direct(server, "describe")))


def silent_pids():
    return [int(path.name.removeprefix("pid-")) for path in Path().glob("pid-*")]


def test_a_command_that_does_not_exist():
    with pytest.raises(MCPError, match=r"'no-such-server': .*No such file.* Check the command"):
        MCPServer(["./no-such-server"]).connect()


def test_a_server_that_fails_to_start_is_quoted_safely(capfd):
    program = "import os, sys; print('hi'); sys.exit('\\x1b[2Jbad key ' + os.environ['APP_KEY'])"
    with pytest.raises(MCPError) as caught:
        MCPServer([sys.executable, "-c", program], env={"APP_KEY": "open-sesame"}).connect()
    assert str(caught.value).endswith(
        "the connection closed. Its stderr ends:\n  \\x1b[2Jbad key [redacted]"
    )
    assert capfd.readouterr() == ("", "")


@pytest.mark.parametrize(
    "words",
    [
        ["--token", "SECRET"],
        ["--api-key=SECRET"],
        ["--header", "Authorization: Bearer SECRET"],
        ['{"Authorization": "Bearer SECRET"}'],
        ["mysql://ada:SECRET@127.0.0.1/shop"],
        ["http://127.0.0.1/mcp?page=1&access_token=SECRET"],
    ],
)
def test_a_secret_in_a_command_is_not_quoted_from_its_usage_message(words):
    secret = uuid4().hex[:12]
    words = [word.replace("SECRET", secret) for word in words]
    program = "import sys; sys.exit('unknown: ' + ' '.join(sys.argv[1:]))"
    with pytest.raises(MCPError, match=r"unknown: --no-auth /srv/notes .*\[redacted\]") as caught:
        MCPServer([sys.executable, "-c", program, "--no-auth", "/srv/notes", *words]).connect()
    assert secret not in str(caught.value)


def test_a_secret_inside_a_variables_value_stays_out_of_results():
    env = {"DATABASE_URL": "mysql://ada:tr0ub4dor@127.0.0.1/shop"}
    with MCPServer(COMMAND, env=env) as server:
        assert described(server)["env"]["DATABASE_URL"] == "mysql://[redacted]@127.0.0.1/shop"


def test_the_secrets_of_a_url_reach_no_log(caplog):
    caplog.set_level("DEBUG")
    with http_server() as url:
        url = url.replace("//", "//ada:pass%2Bphrase@") + "?key=open%2Bbarley"
        with MCPServer(url) as server:
            assert result_of(server, "add", a=1, b=2).text == "3"
    assert "/mcp?key=[redacted]" in caplog.text
    assert [word in caplog.text for word in ("barley", "phrase")] == [False, False]


def test_a_server_that_never_answers_is_ended():
    with pytest.raises(MCPError, match=r"did not answer in 0\.3 s.* raise connect_timeout"):
        MCPServer(SILENT, connect_timeout=0.3).connect()
    assert not any(map(pid_exists, silent_pids()))


def test_cancelling_the_start_ends_the_server():
    async def main():
        starting = asyncio.create_task(MCPServer(SILENT).__aenter__())
        await asyncio.to_thread(eventually, silent_pids)
        starting.cancel()
        with pytest.raises(asyncio.CancelledError):
            await starting

    asyncio.run(main())
    assert [pid_exists(pid) for pid in silent_pids()] == [False]


def test_ctrl_c_during_the_start_ends_the_server():
    program = f"from agentgraph.tools import MCPServer; MCPServer({SILENT!r}).connect()"
    restore = "import signal; signal.signal(signal.SIGINT, signal.default_int_handler); "
    with subprocess.Popen(
        [sys.executable, "-c", restore + program], stderr=subprocess.PIPE
    ) as user:
        eventually(silent_pids)
        user.send_signal(signal.SIGINT)
        assert user.communicate()[1].endswith(b"\nKeyboardInterrupt\n")
    assert [pid_exists(pid) for pid in silent_pids()] == [False]


def test_a_url_where_nothing_listens_is_shown_without_its_secrets():
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        host = f"127.0.0.1:{unused.getsockname()[1]}"
        with pytest.raises(MCPError, match="Check that the server is running") as caught:
            MCPServer(f"http://me:pw@{host}/a1b2c3d4e5f6g7h8i9j0k/mcp?key=k").connect()
    assert f" http://{host}/[redacted]/mcp: " in str(caught.value)


def test_headers_are_sent_and_their_secrets_stay_out_of_the_journal():
    token, other = "correct-horse", "Zx81Qw73Er65Ty57Ui49Op"
    headers = {"Authorization": f"Bearer {token}", "X-Custom": other, "X-Team": "engineering"}
    with http_server("--token", token) as url:
        with pytest.raises(MCPError, match=r"HTTP 401.* Check the credentials"):
            MCPServer(url).connect()
        with pytest.raises(MCPError, match=r"HTTP 404.* ends in /mcp"):
            MCPServer(url + "x", headers=headers).connect()
        with (
            MCPServer(url, headers=headers, requires_approval="never") as server,
            open_store("runs.db") as store,
        ):
            agent = agent_for([call("describe"), "ok"], server.tools, store=store)
            agent.run("Go.")
    seen = json.loads(results(agent)[0])["headers"]
    assert [seen[name.lower()] for name in headers] == ["[redacted]", "[redacted]", "engineering"]
    stored = b"".join(path.read_bytes() for path in Path().glob("runs.db*") if path.is_file())
    assert [word.encode() in stored for word in (token, other, "engineering")] == [0, 0, 1]


def test_the_child_has_no_keys_and_no_terminal(monkeypatch, capfd):
    monkeypatch.setenv("OPENAI_API_KEY", "not-for-the-child")
    with MCPServer(COMMAND, env={"COLOUR": "red"}) as server:
        env = described(server)["env"]
        assert result_of(server, "shout").text == "done"
    assert (env["COLOUR"], "PATH" in env, "OPENAI_API_KEY" in env) == ("red", True, False)
    assert capfd.readouterr() == ("", "")


def test_a_timeout_cancels_the_call_and_leaves_it_in_doubt(target):
    with MCPServer(target, requires_approval="never", timeout=1) as server:
        run = agent_for([call("hang"), call("hang")], server.tools).run("Go.")
        assert "may or may not have taken place" in run.questions[0].prompt
        eventually(lambda: calls() == ["hang", "cancelled"])
        assert result_of(server, "add", a=1, b=2).text == "3"


def test_a_call_cut_off_by_a_death_is_in_doubt_and_the_next_never_left(target):
    with MCPServer(target, requires_approval="never") as server:
        agent = agent_for([call("die"), call("die"), call("add", a=1, b=2), "ok"], server.tools)
        run = agent.run("Go.")
        assert "may or may not have taken place" in run.questions[0].prompt
        if target is not COMMAND:
            eventually(lambda: not listens(target))
        assert answer(agent, run, {"result": "gone"}).output == "ok"
    expected = "was not sent" if target is COMMAND else "did not reach"
    assert (expected in results(agent)[2], calls()) == (True, ["die"])


def listens(url):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", urlsplit(url).port)) == 0


def test_an_idempotent_call_that_is_cut_off_is_an_error_and_a_new_connection_mends_it():
    with MCPServer(COMMAND, requires_approval="never", idempotent=True) as server:
        agent = agent_for([call("die"), "sorry", call("add", a=1, b=2), "ok"], server.tools)
        assert agent.run("Go.").output == "sorry"
        server.close()
        server.connect()
        agent.run("Again.")
    assert "Its stderr ends:\n  out of memory" in results(agent)[0]
    assert results(agent)[1] == "3"


def test_a_gateways_failure_is_in_doubt_and_its_refusal_is_not():
    with http_server() as url, MCPServer(url) as server:
        for status, error in {429: MCPError, 502: InDoubtError, 200: InDoubtError}.items():
            Path("status").write_text(str(status))
            with pytest.raises(error, match=f"HTTP {status}" if status > 200 else "content type"):
                asyncio.run(direct(server, "add", a=1, b=2))
        Path("status").unlink()
        assert result_of(server, "add", a=1, b=2).text == "3"


def is_refused(tool_call):
    with pytest.raises(MCPError) as caught:
        asyncio.run(tool_call)
    return isinstance(caught.value, RefusedError)


def test_only_a_call_that_never_reached_its_tool_is_refused(target):
    with MCPServer(target) as server:
        assert is_refused(direct(server, "refuse", code=-32602))
        assert not is_refused(direct(server, "refuse", code=42))
        assert not is_refused(direct(server, "give", content=[], isError=True))
        assert is_refused(direct(server, "add", a=object(), b=2))
        with pytest.raises(InDoubtError):
            asyncio.run(direct(server, "die"))
        if target is not COMMAND:
            eventually(lambda: not listens(target))
        assert is_refused(direct(server, "add", a=1, b=2))
    assert is_refused(direct(server, "add", a=1, b=2))
    assert calls() == ["refuse", "refuse", "give", "die"]
    with pytest.raises(RefusedError):
        MCPServer(["./no-such-server"]).connect()


def test_a_status_refuses_a_call_unless_it_may_have_begun():
    with http_server() as url, MCPServer(url) as server:
        for status, refused in {403: True, 429: True, 408: False, 409: False}.items():
            Path("status").write_text(str(status))
            assert is_refused(direct(server, "add", a=1, b=2)) is refused


def test_a_call_of_a_tool_that_is_gone_is_refused_and_not_sent():
    with http_server("--sessions") as url:
        server = MCPServer(url).connect()
    with http_server("--sessions", "--listing", "colliding", port=urlsplit(url).port):
        try:
            assert is_refused(direct(server, "add", a=1, b=2))
        finally:
            server.close()
    assert calls() == []


def test_a_session_that_the_server_forgot_is_renewed():
    async def both():
        return await asyncio.gather(*(direct(server, "add", a=a, b=1) for a in (1, 2)))

    with http_server("--sessions") as url:
        server = MCPServer(url).connect()
        first = described(server)["headers"]["mcp-session-id"]
    with http_server("--sessions", port=urlsplit(url).port):
        try:
            assert asyncio.run(both()) == ["2", "3"]
            assert described(server)["headers"]["mcp-session-id"] != first
        finally:
            server.close()
    assert calls() == ["describe", "add", "add", "describe"]


def test_closing_leaves_a_call_under_way_in_doubt(target):
    with ThreadPoolExecutor() as pool:
        with MCPServer(target) as server:
            hanging = pool.submit(asyncio.run, direct(server, "hang"))
            eventually(calls)
        assert isinstance(hanging.exception(), InDoubtError)
    with pytest.raises(MCPError, match="is not connected"):
        asyncio.run(direct(server, "add", a=1, b=2))


def test_the_users_exception_comes_out_bare_and_the_server_is_gone():
    pids = []

    async def main():
        async with MCPServer(COMMAND) as server:
            pids.append(json.loads(await direct(server, "describe"))["pid"])
            raise KeyError("mine")

    with pytest.raises(KeyError, match="mine"):
        asyncio.run(main())
    with pytest.raises(KeyError, match="mine"), MCPServer(COMMAND) as server:
        pids.append(described(server)["pid"])
        with pytest.raises(MCPError, match="Close it first"):
            server.connect()
        raise KeyError("mine")
    assert [pid_exists(pid) for pid in pids] == [False, False]


def test_a_stubborn_server_ends_with_a_program_that_never_closed_it():
    program = f"""
import asyncio
from agentgraph.tools import MCPServer
server = MCPServer({[*map(str, COMMAND), "--stubborn"]!r}, only=["describe"]).connect()
print(asyncio.run(server.tools[0]()))
"""
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, check=True)
    pid = json.loads(done.stdout)["pid"]
    if survived := pid_exists(pid):
        Process(pid).kill()
    assert (survived, done.stderr) == (False, b"")


@pytest.mark.parametrize(
    ("command", "label"),
    [
        (["npx", "-y", "@example/server-git", "hunter2"], "npx server-git"),
        (["/bin/server", "--token", "hunter2"], "server"),
        (["server", "hunter2"], "server"),
    ],
)
def test_tools_need_a_connection_and_errors_leave_out_the_arguments(command, label):
    with pytest.raises(MCPError, match=f"server '{label}' is not connected"):
        _ = MCPServer(command).tools
