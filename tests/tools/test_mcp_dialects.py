"""Servers that stray from the specification, or follow an older one."""

import json
from pathlib import Path
from urllib.parse import urlsplit

import pytest
from jsonschema import Draft202012Validator

from agentgraph import AgentGraphWarning, MCPError
from agentgraph.tools import MCPServer
from tests.servers import eventually
from tests.tools.servers import calls, http_server, needs_mcp, plain_server, result_of

pytestmark = needs_mcp
NUMBER, TEXT = {"type": "number"}, {"type": "string"}
ACCEPTED = {
    "tuple": ({"type": "array", "items": [NUMBER, NUMBER], "additionalItems": False}, [59.9, 10.7]),
    "cents": (NUMBER | {"multipleOf": 0.01}, 19.99),
    "letters": (TEXT | {"pattern": r"^\p{Lu}(?<rest>\p{Ll}+)$"}, "Åse"),
    "draft4": (NUMBER | {"minimum": 0, "exclusiveMinimum": True, "maximum": float("inf")}, 1),
    "draft3": (TEXT | {"required": True, "description": None}, "a"),
    "nullable": (TEXT | {"nullable": True}, None),
    "coerced": ({"type": "integer"}, "5"),
    "day": (TEXT | {"format": "date-time"}, "tomorrow"),
    "anything": (True, {"a": 1}),
}


def entry(name, part=TEXT, **more):
    return {"name": name, "inputSchema": {"type": "object", "properties": {"value": part}, **more}}


def arguments(server, name, **given):
    return json.loads(result_of(server, name, **given).text)["arguments"]


def test_what_a_server_may_accept_is_sent_and_providers_get_a_valid_schema():
    draft7 = {"$schema": "http://json-schema.org/draft-07/schema#"}
    with MCPServer(
        plain_server(*(entry(n, part, **draft7) for n, (part, _) in ACCEPTED.items()))
    ) as server:
        for name, (_, value) in ACCEPTED.items():
            assert arguments(server, name, value=value, more=1) == {"value": value, "more": 1}
        assert arguments(server, "tuple", value="[1, 2]") == {"value": [1, 2]}
        assert "'value' is a required property" in result_of(server, "draft3").text
    schemas = {
        tool.name: json.loads(json.dumps(tool.spec.parameters, allow_nan=False))
        for tool in server.tools
    }
    for schema in schemas.values():
        Draft202012Validator.check_schema(schema, format_checker=None)
    assert schemas["draft4"]["properties"]["value"] == NUMBER | {"exclusiveMinimum": 0}
    assert schemas["tuple"]["properties"]["value"] == {
        "type": "array",
        "prefixItems": [NUMBER, NUMBER],
        "items": False,
    }
    assert schemas["cents"] == entry("", ACCEPTED["cents"][0], **draft7)["inputSchema"]


def test_a_name_that_the_schema_forbids_is_not_sent():
    with MCPServer(plain_server(entry("wipe", additionalProperties=False))) as server:
        assert "does not take 'dry_run'" in result_of(server, "wipe", dry_run=True).text


def test_one_bad_tool_costs_only_itself():
    odd = [
        {"name": "empty", "inputSchema": {}},
        {"name": "bare", "description": 7},
        {"name": "php", "inputSchema": {"type": "object", "properties": [], "required": None}},
        entry("extras") | {"outputSchema": {"type": "array"}, "annotations": "none"},
        entry("extras"),
    ]
    bad = [
        {"name": "text", "inputSchema": "none"},
        {"name": "list", "inputSchema": {"type": "array"}},
        None,
    ]
    with pytest.warns(AgentGraphWarning) as caught, MCPServer(plain_server(*bad, *odd)) as server:
        assert {t.name: arguments(server, t.name) for t in server.tools} == {
            e["name"]: {} for e in odd
        }
    assert [
        word in str(w.message)
        for word, w in zip(["'text'", "'list'", "no name"], caught, strict=True)
    ] == [True] * 3


@pytest.mark.parametrize(
    ("cursor", "names"),
    [("goes on", ["first", "second"]), ("begins again", ["first"]), ("refused", ["first"])],
)
def test_an_empty_cursor_may_mean_more_or_the_end(cursor, names):
    with MCPServer(plain_server(entry("first"), cursor=cursor)) as server:
        assert [tool.name for tool in server.tools] == names


def test_an_sse_server_gets_the_headers_and_its_refusal_is_named():
    with http_server("--token", "open-sesame-1") as url:
        url = url.replace("mcp", "sse")
        with MCPServer(url, sse=True, headers={"Authorization": "Bearer open-sesame-1"}) as server:
            assert result_of(server, "add", a=1, b=2).text == "3"
        with pytest.raises(MCPError, match=r"HTTP 401.*Check the credentials"):
            MCPServer(url, sse=True).connect()
        with pytest.raises(MCPError, match=r"HTTP 404.*SSE transport either"):
            MCPServer(url + "x", headers={"Authorization": "Bearer open-sesame-1"}).connect()
    with pytest.raises(MCPError, match="Check that the server is running"):
        MCPServer(url, sse=True).connect()


def test_an_sse_call_that_loses_its_stream_is_in_doubt_and_the_next_gets_a_new_one():
    with http_server() as url, MCPServer(url.replace("mcp", "sse"), timeout=30) as server:
        Path("status").write_text("502")
        assert "may have taken place: HTTP 502" in result_of(server, "add", a=1, b=2).text
        Path("status").unlink()
        assert result_of(server, "add", a=1, b=2).text == "3"
        assert "may have taken place" in result_of(server, "die").text
        eventually(lambda: "Cannot connect" in result_of(server, "add", a=1, b=2).text)
        with http_server(port=urlsplit(url).port):
            assert result_of(server, "add", a=2, b=2).text == "4"
    assert calls() == ["add", "die", "add"]
