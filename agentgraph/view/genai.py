"""The attributes that OpenTelemetry's GenAI conventions give to model calls and tool calls."""

import json
from typing import Any

from agentgraph.journal.usage import Usage

Attributes = dict[str, Any]
# The prefixes of model strings for which the conventions have another name.
_PROVIDERS = {"openai-chat": "openai", "openai-responses": "openai", "gemini": "gcp.gemini"}
_FINISHES = {"tool_calls": "tool_call"}


def provider_and_name(model: str) -> tuple[str, str]:
    """The parts of `PROVIDER:NAME`, or of a bare name."""
    provider, colon, name = model.partition(":")
    return (_PROVIDERS.get(provider, provider), name) if colon else ("", model)


def of_request(request: dict[str, Any], content: bool) -> Attributes:
    """What is known as a model call begins."""
    attributes: Attributes = {
        "gen_ai.operation.name": "chat",
        "gen_ai.output.type": "text" if request.get("response_format") == "text" else "json",
    }
    if content:
        attributes["gen_ai.input.messages"] = _json(list(map(_message, request["messages"])))
        tools = [{"type": "function", **tool} for tool in request.get("tools", ())]
        attributes["gen_ai.tool.definitions"] = _json(tools) if tools else None
    return attributes


def of_usage(usage: Usage) -> Attributes:
    """A model call's tokens. The input includes those from the cache."""
    return {
        "gen_ai.usage.input_tokens": usage.input_tokens,
        "gen_ai.usage.output_tokens": usage.output_tokens,
        "gen_ai.usage.cache_read.input_tokens": usage.cached_input_tokens,
        "gen_ai.usage.cache_creation.input_tokens": usage.cache_write_tokens,
    }


def of_reply(message: dict[str, Any], finish: str, content: bool) -> Attributes:
    """What is known once a model has replied."""
    finish = _FINISHES.get(finish, finish)
    attributes: Attributes = {"gen_ai.response.finish_reasons": [finish]}
    if content:
        attributes["gen_ai.output.messages"] = _json(
            [_message(message) | {"finish_reason": finish}]
        )
    return attributes


def of_tool(name: str, call_id: str | None, arguments: Any, content: bool) -> Attributes:
    """What is known as a tool call begins."""
    return {
        "gen_ai.operation.name": "execute_tool",
        "gen_ai.tool.name": name,
        "gen_ai.tool.type": "function",
        "gen_ai.tool.call.id": call_id,
        "gen_ai.tool.call.arguments": _json(arguments) if content else None,
    }


def _message(message: dict[str, Any]) -> dict[str, Any]:
    texts = (("reasoning", message.get("reasoning")), ("text", message["text"]))
    parts = [{"type": kind, "content": text} for kind, text in texts if text]
    if message["role"] == "tool":
        id = message.get("tool_call_id")
        parts = [{"type": "tool_call_response", "id": id, "response": message["text"]}]
    for call in message["tool_calls"]:
        parts.append({"type": "tool_call", **call, "arguments": _parsed(call["arguments"])})
    return {"role": message["role"], "parts": parts}


def _parsed(arguments: str) -> Any:
    try:
        return json.loads(arguments)
    except (ValueError, RecursionError):  # a model wrote it
        return arguments


def _json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)
