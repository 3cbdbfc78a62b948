"""An MCP server as people write one by hand. `cursor` says how its list of tools ends."""

import json
import os
import sys

tools, cursor = json.loads(sys.argv[1])
for line in sys.stdin:
    message = json.loads(line)
    params, result = message.get("params") or {}, None
    match message.get("method"), params.get("cursor"), cursor:
        case "initialize", _, _:
            about = {"name": "plain", "version": "1"}
            result = {
                "protocolVersion": "2025-06-18",
                "capabilities": {"tools": {}},
                "serverInfo": about,
            }
        case "tools/list", "", "goes on":
            result = {"tools": [{"name": "second"}]}
        case "tools/list", "", "refused":
            pass
        case "tools/list", _, _:
            result = {"tools": tools, "nextCursor": cursor and ""}
        case "tools/call", _, _:
            seen = {"arguments": params["arguments"], "argv": sys.argv[2:], "pid": os.getpid()}
            seen["name"] = params["name"]
            seen |= {"cwd": os.getcwd(), "shop": os.environ.get("SHOP")}  # noqa: PTH109
            result = {"content": [{"type": "text", "text": json.dumps(seen)}]}
    reply = {"result": result} if result else {"error": {"code": -32601, "message": "unknown"}}
    if "id" in message:
        print(json.dumps({"jsonrpc": "2.0", "id": message["id"], **reply}), flush=True)
