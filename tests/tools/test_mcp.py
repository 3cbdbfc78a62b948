"""Tools and results, over both transports."""

import asyncio
import json
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from agentgraph import AgentGraphWarning, Context, GraphError, MCPError, open_store
from agentgraph.models import Image
from agentgraph.testing import call
from agentgraph.tools import MCPServer
from tests.agent.agents import agent_for, results
from tests.kit import Box, only
from tests.tools.servers import COMMAND, calls, http_server, needs_mcp, plain_server, result_of

pytestmark = needs_mcp


@pytest.fixture(scope="module")
def url(tmp_path_factory):
    with http_server(cwd=tmp_path_factory.mktemp("http")) as url:
        yield url


@pytest.fixture(scope="module", params=["stdio", "http", "sse"])
def server(request, url, tmp_path_factory):
    if request.param != "stdio":
        server = MCPServer(
            url.replace("mcp", "sse") if request.param == "sse" else url, requires_approval="never"
        )
    else:
        server = MCPServer(COMMAND, cwd=tmp_path_factory.mktemp("stdio"), requires_approval="never")
    with server:
        yield server


def text(value):
    return {"type": "text", "text": value}


def test_every_page_of_tools_reaches_the_model_beside_plain_functions(server):
    def double(a: int) -> int:
        return 2 * a

    agent = agent_for([[call("add", a=1, b=2), call("double", a=4)], "ok"], [*server.tools, double])
    agent.run("Go.")
    specs = agent.model.requests[0].tools
    assert " ".join(spec.name for spec in specs) == "add give describe refuse hang die shout double"
    assert (specs[0].description, specs[0].parameters["required"]) == ("Does add.", ["a", "b"])
    assert specs[1].parameters == {"type": "object", "properties": {}, "additionalProperties": True}
    assert results(agent) == ["3", "8"]


def test_tools_work_from_any_thread_and_loop(server):
    async def add_async(a):
        agent = agent_for([call("add", a=a, b=1), "ok"], server.tools)
        await agent.arun("Go.")
        return results(agent)[0]

    async def many():
        return await asyncio.gather(*map(add_async, range(8)))

    with ThreadPoolExecutor(4) as pool:
        threaded = list(pool.map(lambda a: result_of(server, "add", a=a, b=1).text, range(8)))
    assert threaded == asyncio.run(many()) == asyncio.run(many()) == list("12345678")


def test_a_node_calls_the_function_of_a_tool_as_an_effect_under_the_tools_name(server):
    async def total(box: Box, ctx: Context[None]) -> None:
        box.value = await ctx.effect("sum", server.tools[0].fn, a=20, b=22)

    run = only(total).run(Box())
    assert run.state.value == "42"
    assert [effect.name for effect in run.steps[0].effects] == ["add"]


def test_wrong_arguments_go_back_to_the_model(server):
    assert "a: 'one' is not of type 'integer'" in result_of(server, "add", a="one", b=2).text


@pytest.mark.parametrize(
    ("content", "structured", "expected"),
    [
        ([], None, ""),
        ([text("a"), text("é")], None, "a\né"),
        ([], {"city": "Zürich"}, '{"city": "Zürich"}'),
        ([text('{\n"a": 1}')], {"a": 1}, '{\n"a": 1}'),
        ([text("3")], {"result": 3}, "3"),
        ([text("3")], {"result": "3"}, "3"),
        ([text("1"), text("2")], {"result": [1, 2]}, "1\n2"),
        ([text("Found one.")], {"ids": [7]}, 'Found one.\n{"ids": [7]}'),
        (
            [{"type": "audio", "data": "AAAAAA==", "mimeType": "audio/wav"}],
            None,
            "[audio: audio/wav, 4 bytes, not shown]",
        ),
        (
            [{"type": "image", "data": "AAAA", "mimeType": "image/svg+xml"}],
            None,
            "[image: image/svg+xml, 3 bytes, not shown]",
        ),
        (
            [{"type": "resource_link", "name": "a", "uri": "notes://a", "description": "First"}],
            None,
            "[link to a at notes://a: First]",
        ),
        (
            [{"type": "resource", "resource": {"uri": "notes://a", "text": "Hello"}}],
            None,
            "[resource notes://a]\nHello",
        ),
        (
            [{"type": "resource", "resource": {"uri": "notes://a", "blob": "AAAA"}}],
            None,
            "[resource notes://a: binary, 3 bytes, not shown]",
        ),
    ],
)
def test_each_kind_of_content_is_readable_text(server, content, structured, expected):
    data = {} if structured is None else {"structuredContent": structured}
    message = result_of(server, "give", content=content, **data)
    assert (message.text, message.is_error) == (expected, False)


def test_a_large_image_reaches_the_model(server):
    data = "AAAA" * 400_000
    image = {"type": "image", "data": data, "mimeType": "image/png"}
    message = result_of(server, "give", content=[text("Look."), image])
    assert (message.text, message.images) == ("Look.", (Image(f"data:image/png;base64,{data}"),))


def test_an_error_result_is_an_error_for_the_model(server):
    message = result_of(server, "give", content=[text("No such city.")], isError=True)
    assert message.is_error
    assert "give raised MCPError: No such city." in message.text


@pytest.mark.parametrize(
    ("code", "words"), [(-32602, "refused the call"), (-32603, "may have taken place")]
)
def test_a_protocol_error_is_a_refusal_unless_it_is_internal(server, code, words):
    message = result_of(server, "refuse", code=code)
    assert message.is_error
    assert words in message.text
    assert "Not today." in message.text


def test_the_servers_hints_are_not_trusted(url):
    with MCPServer(url) as server:
        terms = {(t.requires_approval, t.read_only, t.idempotent) for t in server.tools}
    assert terms == {("always", False, False)}


def test_options_go_by_the_servers_names(url):
    with MCPServer(
        url,
        only=["add", "give", "die"],
        prefix="calc_",
        requires_approval={"add": "never", "give": "once"},
        read_only=["add"],
        idempotent={"give"},
    ) as server:
        assert [(t.name, t.requires_approval, t.read_only, t.idempotent) for t in server.tools] == [
            ("calc_add", "never", True, True),
            ("calc_give", "once", False, True),
            ("calc_die", "always", False, False),
        ]
        assert result_of(server, "calc_add", a=1, b=1).text == "2"


@pytest.mark.parametrize("option", ["only", "requires_approval", "read_only", "idempotent"])
def test_a_misspelt_name_raises(url, option):
    names = {"ad": "never"} if option == "requires_approval" else ["ad"]
    with pytest.raises(GraphError, match=f"^{option} .*names 'ad'.* Its tools are: add, give"):
        MCPServer(url, **{option: names}).connect()


def test_a_misspelt_approval_raises(url):
    with pytest.raises(GraphError, match='Use "never", "once" or "always"'):
        MCPServer(url, requires_approval=False).connect()


@pytest.mark.parametrize(
    ("target", "options", "message"),
    [
        ("python server.py", {}, "a command as a list"),
        ([], {}, "list of strings"),
        (["server", 8000], {}, "list of strings"),
        (["server"], {"headers": {"A": "b"}}, "headers are for a URL"),
        (["server"], {"env": {"KEY": None}}, "'KEY' must be a string, not NoneType"),
        (["server"], {"read_only": "add"}, "takes a list of names"),
        (["server"], {"idempotent": {"add": False}}, "takes a list of names"),
        (["server"], {"only": iter(["add"])}, "takes a list of names"),
        (["server"], {"only": True}, "takes a list of names"),
        (["server"], {"read_only": None}, "takes a list of names"),
        (["server"], {"connect_timeout": 0}, "positive"),
        (["server"], {"connect_timeout": None}, "positive"),
        ("http://127.0.0.1:1/mcp", {"cwd": "."}, "for a command"),
        ("http://127.0.0.1:1/mcp", {"headers": {"A": "b\n"}}, "'A' holds a line break"),
    ],
)
def test_wrong_options_raise_before_anything_starts(target, options, message):
    with pytest.raises(GraphError, match=message):
        MCPServer(target, **options)


def names_for(*own):
    """What a model calls a server's tools, each of which is seen to reach the right one."""
    entries = [{"name": name, "inputSchema": {"type": "object"}} for name in own]
    with MCPServer(plain_server(*entries)) as server:
        names = [tool.name for tool in server.tools]
        assert tuple(json.loads(result_of(server, name).text)["name"] for name in names) == own
    return names


def test_names_that_providers_reject_are_mapped_and_stay_apart():
    names = names_for("files.read/all", "天气", "时间", "x" * 70 + "1", "x" * 70 + "2")
    assert (names[0], len(names[3])) == ("files_read_all", 64)


def test_names_that_would_collide_stay_apart():
    assert names_for("a.b", "a_b")[1] == "a_b"


def test_a_tool_with_a_broken_schema_is_left_out_unless_it_was_asked_for():
    with http_server("--listing", "odd-schemas") as url:
        with pytest.warns(AgentGraphWarning) as caught, MCPServer(url) as server:
            assert [tool.name for tool in server.tools] == ["add", "nothing"]
            assert result_of(server, "nothing").text == "nothing"
        assert "'invalid' is no valid JSON schema" in str(caught[0].message)
        with pytest.raises(GraphError, match=r"'dangling' refers to '#/\$defs/A'"):
            MCPServer(url, only=["dangling"]).connect()


def test_a_list_that_never_ends_raises():
    with pytest.raises(MCPError, match="has not ended after 200 pages"):
        MCPServer([*COMMAND, "--listing", "endless"]).connect()


def test_a_paused_approval_resumes_in_a_new_process():
    program = f"""
import sys
from agentgraph import Agent, open_store
from agentgraph.testing import ScriptedModel
from agentgraph.tools import MCPServer

with MCPServer({list(map(str, COMMAND))!r}) as server, open_store("runs.db") as store:
    agent = Agent(ScriptedModel(["It is 3."]), tools=server.tools, store=store, display="off")
    print(agent.resume(sys.argv[1], {{sys.argv[2]: True}}).output, agent.messages[-2].text)
"""
    with MCPServer(COMMAND) as server, open_store("runs.db") as store:
        agent = agent_for([call("add", a=1, b=2)], server.tools, store=store, approver=None)
        run = agent.run("Add.")
    assert calls() == []
    command = [sys.executable, "-c", program, run.id, run.questions[0].id]
    assert (subprocess.check_output(command, text=True), calls()) == ("It is 3. 3\n", ["add"])
