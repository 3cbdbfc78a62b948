"""Servers with rules of their own."""

import re

import pytest

from agentgraph.models import Image, Message
from tests.loopback import chunk, completion, error_response, event_stream
from tests.models.asking import ADD, HELLO, NOW, ask, calling, calls_of, chat, error_of, result

OK = completion("ok")


def mistral(request):
    messages = request.json["messages"]
    if "tool user" in " ".join(message["role"] for message in messages):
        return error_response(400, "Unexpected role 'user' after role 'tool'")
    called = [call["id"] for message in messages for call in message.get("tool_calls", ())]
    assert called == [message["tool_call_id"] for message in messages if message["role"] == "tool"]
    if not all(re.fullmatch("[a-zA-Z0-9]{9}", call_id) for call_id in called):
        return error_response(400, "Tool call id must be a-z, A-Z, 0-9, with a length of 9.")
    return OK


@pytest.mark.parametrize(("name", "refusals"), [("devstral-small", 0), ("private-name", 2)])
def test_mistrals_rules_are_known_or_learnt_once(server, name, refusals):
    server.then = mistral
    model = chat(server, name)
    pictured = result("call_2", images=(Image.from_bytes(b"png"),))
    history = [HELLO, calling("call_1"), result("call_1"), HELLO, calling("call_2"), pictured]
    assert [ask(model, *history).message.text for _ in range(2)] == ["ok", "ok"]
    assert len(server.requests) == 2 + refusals


@pytest.mark.parametrize(
    ("choice", "tools", "hint"),
    [("required", ["add", "now"], "one of the tools"), ("now", ["now"], "now")],
)
def test_a_forced_choice_that_is_refused_is_put_in_words(server, choice, tools, hint):
    server.play(error_response(400, "Thinking mode does not support this tool_choice"), OK, OK, OK)
    model = chat(server)
    for tool_choice in (choice, choice, "none"):
        ask(model, tools=[ADD, NOW], tool_choice=tool_choice)
    _, second, third, fourth = (request.json for request in server.requests)
    assert second == third
    assert "tool_choice" not in second
    assert [tool["function"]["name"] for tool in second["tools"]] == tools
    assert second["messages"][-1]["content"] == f"Hello\n\nReply with a call to {hint}."
    assert fourth["tool_choice"] == "none"


def after_complaint(server, complaint, *messages, **fields):
    server.play(error_response(400, complaint), OK)
    assert ask(chat(server, max_tokens=9), *messages, **fields).message.text == "ok"
    return server.requests[1].json


def test_choice_none_that_is_refused_hides_the_tools(server):
    body = after_complaint(server, "tool_choice must be auto", tools=[ADD], tool_choice="none")
    assert body.keys() == {"model", "messages", "max_tokens"}


def test_past_calls_get_their_tools_where_those_are_demanded(server):
    body = after_complaint(
        server, "The toolConfig field must be defined", calling("a"), result("a")
    )
    assert (body["tools"][0]["function"]["name"], body["tool_choice"]) == ("add", "none")


def test_the_newer_name_of_the_token_limit(server):
    body = after_complaint(server, "Use 'max_completion_tokens' instead.")
    assert (body.get("max_tokens"), body["max_completion_tokens"]) == (None, 9)


def test_stream_options_that_are_refused(server):
    assert "stream_options" not in after_complaint(server, "Unknown: stream_options", stream=True)


def test_a_schema_that_is_refused_is_put_in_words(server):
    body = after_complaint(server, "response_format is unavailable", response_format=NOW.parameters)
    assert body["response_format"] == {"type": "json_object"}
    assert body["messages"][-1]["content"].endswith('{"type":"object","properties":{}}')


def test_calls_from_another_model_get_the_reasoning_that_deepseek_demands(server):
    complaint = "The `reasoning_content` in the thinking mode must be passed back to the API."
    body = after_complaint(server, complaint, calling("a"), result("a"))
    assert body["messages"][0]["reasoning_content"] == ""


def test_calls_from_another_model_get_the_signature_that_gemini_demands(server):
    complaint = "Function call is missing a thought_signature"
    body = after_complaint(server, complaint, calling("a", "b"), result("a"), result("b"))
    first, second = body["messages"][0]["tool_calls"]
    assert first["extra_content"]["google"]["thought_signature"].startswith("skip")
    assert "extra_content" not in second


def test_a_chat_template_that_takes_one_system_message(server):
    a, b = Message("system", "A."), Message("system", "B.")
    body = after_complaint(server, "System message must be at the beginning.", a, b, HELLO, b)
    said = [(message["role"], message["content"]) for message in body["messages"]]
    assert said == [("system", "A.\n\nB."), ("user", "Hello"), ("user", "B.")]


def test_a_guess_that_does_not_help_ends_and_is_forgotten(server):
    refusal = error_response(400, "Something about tool_choice")
    server.play(refusal, refusal, OK)
    model = chat(server)
    assert error_of(model, tools=[ADD], tool_choice="required").status == 400
    ask(model, tools=[ADD], tool_choice="required")
    assert [r.json.get("tool_choice") for r in server.requests] == ["required", None, "required"]


@pytest.mark.parametrize(
    ("generation", "arguments"),
    [
        ('{"name": "add", "arguments": {"b": 1}}', '{"b":1}'),
        ('{"name": "add", "arguments": {"a": one}}', '{"a": one}'),
        ('<function=add{"a": "x"}</function>', '{"a": "x"}'),
    ],
)
@pytest.mark.parametrize("in_stream", [False, True])
def test_a_call_that_groq_refuses_comes_back_as_a_call(server, generation, arguments, in_stream):
    fields = {"code": "tool_use_failed", "failed_generation": generation}
    server.play(event_stream({"error": fields}) if in_stream else error_response(400, **fields))
    reply = ask(chat(server), tools=[ADD], stream=in_stream)
    assert (calls_of(reply), reply.finish) == ([("add", arguments)], "tool_calls")


def test_text_that_groq_refuses_comes_back_as_text(server):
    words = "Tool choice is required, but model did not call a tool"
    fields = {"message": words, "code": "tool_use_failed", "failed_generation": "maybe"}
    server.play(event_stream(chunk(content="maybe"), {"error": fields}))
    server.play(error_response(400, **fields))
    for stream in (True, False):
        reply = ask(chat(server), tools=[ADD], tool_choice="required", stream=stream)
        assert (reply.message.text, reply.finish) == ("maybe", "stop")


def test_an_unreadable_call_that_groq_refuses_can_be_retried(server):
    server.play(error_response(400, code="tool_use_failed", failed_generation="???"))
    assert error_of(chat(server), tools=[ADD]).retryable
