"""The Responses API, in both directions."""

from dataclasses import replace

import pytest

from agentgraph.models import Image, Message, Usage
from tests.loopback import error_response, event_stream, json_response
from tests.models.asking import (
    ADD,
    HELLO,
    ask,
    calling,
    calls_of,
    error_of,
    function_call,
    output,
    responses,
    result,
    said,
    streamed_or_not,
)

SUMMARY = [{"type": "summary_text", "text": "Hmm."}]
THOUGHT = {"type": "reasoning", "id": "rs_1", "summary": SUMMARY, "encrypted_content": "e"}


def sent_back(server, *history, name="m"):
    server.play(output(said("ok")))
    ask(responses(server, name), *history)
    return server.requests[-1].json["input"]


def test_request(server):
    server.then = output(said("ok"))
    model = responses(
        server, max_tokens=9, reasoning_effort="low", extra_body={"reasoning": {"x": 1}}
    )
    system = Message(role="system", text="Be brief.")
    ask(model, system, HELLO, tools=[ADD], tool_choice="add")
    ask(model, HELLO, response_format=ADD.parameters)
    schema = {"name": "response", "schema": ADD.parameters, "strict": False}
    tool = {"name": "add", "description": "Add.", "parameters": ADD.parameters, "strict": False}
    assert server.requests[0].path == "/v1/responses"
    assert server.requests[1].json["text"] == {"format": {"type": "json_schema", **schema}}
    assert server.requests[0].json == {
        "model": "m",
        "input": [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Hello"}],
        "tools": [{"type": "function", **tool}],
        "tool_choice": {"type": "function", "name": "add"},
        "max_output_tokens": 9,
        "reasoning": {"effort": "low", "x": 1},
        "store": False,
        "include": ["reasoning.encrypted_content"],
    }


def test_images(server):
    images = (Image.from_bytes(b"png"),)
    part = {"type": "input_image", "image_url": images[0].url, "detail": "auto"}
    query = Message(role="user", images=images)
    first, _, last = sent_back(server, query, calling("c"), result("c", images=images))
    assert first["content"] == [part]
    assert last["output"] == [{"type": "input_text", "text": "3"}, part]


@streamed_or_not
def test_reply(server, stream):
    calls = function_call("add", "c", '{"a": 1}'), function_call("now", "c", "")
    server.play(output(THOUGHT, said("Adding."), *calls))
    reply = ask(responses(server), stream=stream)
    assert (reply.message.text, reply.message.reasoning) == ("Adding.", "Hmm.")
    assert calls_of(reply) == [("add", '{"a": 1}'), ("now", "{}")]
    assert len({call.id for call in reply.message.tool_calls}) == 2
    assert (reply.finish, reply.usage) == ("tool_calls", Usage(10, 5, 15, 4))


@streamed_or_not
@pytest.mark.parametrize(
    ("reason", "finish"), [("max_output_tokens", "length"), ("content_filter", "content_filter")]
)
def test_incomplete(server, stream, reason, finish):
    server.play(output(said("Once"), status="incomplete", incomplete_details={"reason": reason}))
    reply = ask(responses(server), stream=stream)
    assert (reply.message.text, reply.finish) == ("Once", finish)


@streamed_or_not
def test_refusal(server, stream):
    server.play(output({"type": "message", "content": [{"type": "refusal", "refusal": "No."}]}))
    reply = ask(responses(server), stream=stream)
    assert (reply.message.text, reply.finish) == ("No.", "refusal")


@streamed_or_not
def test_failed(server, stream):
    server.play(output(status="failed", error={"code": "server_error", "message": "It broke."}))
    error = error_of(responses(server), stream=stream)
    assert (error.code, error.retryable) == ("server_error", True)
    assert "It broke." in str(error)


@pytest.mark.parametrize(
    ("response", "words"),
    [
        (event_stream({"type": "error", "code": "bad", "message": "Flat."}), "Flat."),
        (event_stream({"type": "response.failed", "response": {}}), "status is failed"),
        (event_stream({"type": "response.created"}, "[DONE]"), "ended its reply early"),
        (json_response({"status": "queued", "output": []}), "status is queued"),
        (json_response({"choices": []}), "not a model's reply"),
    ],
)
def test_no_complete_reply(server, response, words):
    server.play(response)
    assert words in str(error_of(responses(server), stream=True))


def test_items_that_only_the_stream_holds(server):
    items = said("Hi."), function_call("now", "c")
    done = [{"type": "response.output_item.done", "item": item} for item in items]
    server.play(event_stream(*done, {"type": "response.completed", "response": {"output": []}}))
    reply = ask(responses(server), stream=True)
    assert (reply.message.text, calls_of(reply)) == ("Hi.", [("now", "{}")])


def test_reasoning_goes_back_with_its_item_and_only_to_its_producer(server):
    call = function_call("add", "c", id="fc_1")
    server.play(output(THOUGHT | {"status": None}, call, THOUGHT | {"id": "rs_trailing"}))
    message = ask(responses(server)).message
    answer = {"type": "function_call_output", "call_id": "c", "output": "3"}
    assert sent_back(server, message, result("c")) == [THOUGHT, call, answer]
    plain = [function_call("add", "c"), answer]
    assert sent_back(server, message, result("c"), name="other") == plain


def test_reasoning_is_dropped_with_the_call_that_followed_it(server):
    server.play(output(said("Hi."), THOUGHT, function_call("add", "c", id="fc_1")))
    message = replace(ask(responses(server)).message, tool_calls=())
    assert sent_back(server, message) == [{"role": "assistant", "content": "Hi."}]


def test_each_message_keeps_its_phase(server):
    last = said("Four.", phase="final_answer", id="msg_2")
    server.play(output(said("<think>x</think>Let me see. ", phase="commentary"), THOUGHT, last))
    part = {"type": "output_text", "text": "Four.", "annotations": []}
    assert sent_back(server, ask(responses(server)).message) == [
        {"role": "assistant", "content": "Let me see. ", "phase": "commentary"},
        THOUGHT,
        last | {"content": [part], "status": "completed"},
    ]


def test_no_message_stands_between_calls_and_their_results(server):
    items = function_call("add", "a"), said("And", phase="commentary"), function_call("add", "b")
    server.play(output(*items))
    history = ask(responses(server)).message, result("a"), HELLO, result("b")
    kinds = [item.get("role") or item["type"] for item in sent_back(server, *history)]
    assert kinds == ["assistant", *["function_call"] * 2, *["function_call_output"] * 2, "user"]


def test_a_model_without_encrypted_reasoning(server):
    server.play(error_response(400, "Encrypted content is not supported."), output(said("ok")))
    assert ask(responses(server)).message.text == "ok"
    assert "include" not in server.requests[1].json
