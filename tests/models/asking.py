"""Short ways to ask a model, and Responses API replies for the loopback server."""

import asyncio

import pytest
from tenacity import Retrying, stop_after_attempt

from agentgraph.errors import ModelError
from agentgraph.models import Message, OpenAIChat, OpenAIResponses, Request, ToolCall, ToolSpec
from tests.loopback import event_stream, json_response

ONCE = Retrying(stop=stop_after_attempt(1))
HELLO = Message(role="user", text="Hello")
ADD = ToolSpec("add", "Add.", {"type": "object", "properties": {"a": {"type": "number"}}})
NOW = ToolSpec("now")
streamed_or_not = pytest.mark.parametrize("stream", [False, True], ids=["whole", "streamed"])


def chat(server, name="m", **options):
    return OpenAIChat(name, base_url=server.url, **{"retry": ONCE, **options})


def responses(server, name="m", **options):
    return OpenAIResponses(name, base_url=server.url, **{"retry": ONCE, **options})


def ask(model, *messages, stream=False, on_text=None, **fields):
    """The model's reply. With `stream`, also check that the pieces add up to its text."""
    pieces = []
    request = Request(messages or [HELLO], **fields)
    reply = asyncio.run(model.generate(request, pieces.append if stream else on_text))
    if stream:
        assert "".join(pieces) == reply.message.text
    return reply


def error_of(model, *messages, **options):
    with pytest.raises(ModelError) as caught:
        ask(model, *messages, **options)
    assert "\n" not in str(caught.value)
    return caught.value


def calls_of(reply):
    return [(call.name, call.arguments) for call in reply.message.tool_calls]


def calling(*ids, name="add", arguments="{}"):
    return Message(role="assistant", tool_calls=tuple(ToolCall(i, name, arguments) for i in ids))


def result(call_id, text="3", **fields):
    return Message(role="tool", tool_call_id=call_id, text=text, **fields)


def said(text, **fields):
    content = [{"type": "output_text", "text": text}]
    return {"type": "message", "role": "assistant", "content": content, **fields}


def function_call(name, call_id, arguments="{}", **fields):
    item = {"type": "function_call", "name": name, "call_id": call_id, "arguments": arguments}
    return item | fields


def output(*items, status="completed", **fields):
    """A Responses API reply, streamed if the request asks."""
    usage = {"input_tokens": 10, "output_tokens": 5, "input_tokens_details": {"cached_tokens": 4}}
    body = {"status": status, "error": None, "output": items, "usage": usage, **fields}
    texts = [p for item in items if item["type"] == "message" for p in item["content"]]
    deltas = [
        {"type": f"response.{part['type']}.delta", "delta": letter}
        for part in texts
        for letter in part.get("text") or part["refusal"]
    ]
    stream = event_stream(*deltas, {"type": f"response.{status}", "response": body})
    return lambda request: stream if request.json.get("stream") else json_response(body)
