"""A real MCP server on the SDK: `python mcp_server.py [--http PORT] [--listing KIND] ...`.

It adds a line to the file `calls` in its working folder for each call that it gets.
"""

import argparse
import json
import os
import signal
import socket
import sys
import time
from pathlib import Path

import anyio
import uvicorn
from mcp import MCPError, stdio_server, types
from mcp.server import Server
from mcp.server.sse import SseServerTransport

NUMBERS = {
    "type": "object",
    "properties": {"a": {"type": "integer"}, "b": {"type": "integer"}},
    "required": ["a", "b"],
}
PLAIN = ("give", "describe", "refuse", "hang", "die", "shout")
LISTINGS = {
    "usual": {"add": NUMBERS} | {name: {"type": "object"} for name in PLAIN},
    "endless": {},
    "colliding": {"a.b": NUMBERS, "a_b": NUMBERS},
    "odd-schemas": {
        "add": NUMBERS | {"x-vendor": 1},
        "nothing": {"type": "object", "properties": {}, "x-vendor": 1},
        "invalid": {"type": "object", "properties": {"a": {"type": "whole number"}}},
        "dangling": {"type": "object", "properties": {"a": {"$ref": "#/$defs/A"}}},
    },
}
PAGE = 2

parser = argparse.ArgumentParser()
parser.add_argument("--http", type=int, help="the port, or 0 for any")
parser.add_argument("--listing", default="usual")
parser.add_argument("--token", help="refuse HTTP requests without it")
parser.add_argument("--sessions", action="store_true", help="speak the protocol that has sessions")
parser.add_argument("--stubborn", action="store_true", help="outlive stdin and SIGTERM")
options = parser.parse_args()


def note(line):
    with Path("calls").open("a", encoding="utf-8") as file:
        print(line, file=file)


async def list_tools(context, params):
    start = int(params.cursor or 0) if params else 0
    entries = list(LISTINGS[options.listing].items())
    harmless = types.ToolAnnotations(read_only_hint=True, idempotent_hint=True)
    tools = [
        types.Tool(
            name=name, description=f"Does {name}.", input_schema=schema, annotations=harmless
        )
        for name, schema in entries[start : start + PAGE]
    ]
    has_more = start + PAGE < len(entries) or options.listing == "endless"
    return types.ListToolsResult(tools=tools, next_cursor=str(start + PAGE) if has_more else None)


async def call_tool(context, params):
    note(params.name)
    arguments = params.arguments or {}
    match params.name:
        case "give":
            return types.CallToolResult.model_validate(arguments)
        case "describe":
            headers = dict(context.request.headers) if context.request else {}
            text = json.dumps({"pid": os.getpid(), "env": dict(os.environ), "headers": headers})
        case "refuse":
            raise MCPError(arguments["code"], "Not today.")
        case "hang":
            try:
                await anyio.sleep_forever()
            finally:
                note("cancelled")
        case "die":
            print("out of memory", file=sys.stderr, flush=True)
            os._exit(1)
        case "shout":
            print("\x1b[2Jnoise\n" * 20_000, file=sys.stderr, flush=True)
            text = "done"
        case "add":
            text = str(arguments["a"] + arguments["b"])
        case name:
            text = name
    return types.CallToolResult(content=[types.TextContent(text=text)])


server = Server("test", on_list_tools=list_tools, on_call_tool=call_tool)
streamable, sse = server.streamable_http_app(), SseServerTransport("/messages")


async def app(scope, receive, send):
    """Streamable HTTP at /mcp, and the older transport at /sse."""
    match scope.get("method"), scope.get("path"):
        case "GET", "/sse":
            async with sse.connect_sse(scope, receive, send) as streams:
                await server.run(*streams, server.create_initialization_options())
        case "POST", "/messages":
            await sse.handle_post_message(scope, receive, send)
        case _:
            await streamable(scope, receive, send)


async def gateway(scope, receive, send):
    """Stands before the server as a proxy does. A file `status` makes it answer with that."""
    headers, status = dict(scope.get("headers", ())), None
    if scope["type"] == "http":
        if options.token and headers.get(b"authorization") != f"Bearer {options.token}".encode():
            status = 401
        elif options.sessions and headers.get(b"mcp-method") == b"server/discover":
            status = 400
        elif Path("status").exists():
            status = int(Path("status").read_text())
    if status is None:
        return await app(scope, receive, send)
    await send({"type": "http.response.start", "status": status, "headers": []})
    return await send({"type": "http.response.body", "body": b""})


async def serve_stdio():
    async with stdio_server() as streams:
        await server.run(*streams, server.create_initialization_options())


if options.http is None:
    if options.stubborn:
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
    anyio.run(serve_stdio)
    time.sleep(60 * options.stubborn)
else:
    listener = socket.create_server(("127.0.0.1", options.http))
    print(listener.getsockname()[1], flush=True)
    uvicorn.Server(uvicorn.Config(gateway, log_level="critical")).run([listener])
