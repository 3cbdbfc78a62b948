"""What a chat completion request holds."""

import gc
import weakref
from dataclasses import replace

import pytest

from agentgraph.errors import ModelError
from agentgraph.models import Image, Message, OpenAIChat, ToolCall, ToolSpec
from tests.loopback import Loopback, chunk, completion, event_stream, tool_call
from tests.models.asking import ADD, HELLO, NOW, ask, calling, chat, error_of, result

PICTURE = Image.from_bytes(b"png")
PICTURE_PART = {"type": "image_url", "image_url": {"url": "data:image/png;base64,cG5n"}}


@pytest.fixture
def sent(server):
    server.then = completion("ok")

    def body_of(*messages, model=None, **fields):
        ask(model or chat(server), *messages, **fields)
        return server.requests[-1].json

    return body_of


def test_a_plain_request_has_nothing_else(server, sent):
    assert sent() == {"model": "m", "messages": [{"role": "user", "content": "Hello"}]}
    assert server.requests[0].path == "/v1/chat/completions"
    assert server.requests[0].headers["content-type"] == "application/json"


def test_options_and_streaming(server, sent):
    extra = {"top_k": 3, "stream_options": {"x": 1}}
    model = chat(
        server, temperature=0, max_tokens=9, seed=0, reasoning_effort="low", extra_body=extra
    )
    assert sent(model=model, stream=True) == {
        "model": "m",
        "messages": [{"role": "user", "content": "Hello"}],
        "temperature": 0,
        "max_tokens": 9,
        "seed": 0,
        "reasoning_effort": "low",
        "top_k": 3,
        "stream": True,
        "stream_options": {"include_usage": True, "x": 1},
    }


def test_extra_body_removes_fields_and_adds_tools(server, sent):
    model = chat(server, extra_body={"stream_options": None, "tools": [{"type": "search"}]})
    body = sent(model=model, stream=True, tools=[ADD])
    assert "stream_options" not in body
    assert [tool["type"] for tool in body["tools"]] == ["function", "search"]


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"name": ""}, "needs a name"),
        ({"base_url": "localhost:8000"}, "base_url is not an HTTP address"),
        ({"base_url": ""}, "base_url is not an HTTP address"),
        ({"client": object(), "api_key": "k"}, "its own base_url and api_key"),
        ({"timeout": 0}, "Give a positive number"),
        ({"max_tokens": "100"}, "Give a positive number"),
        ({"extra_body": {"x": {1}}}, "JSON values"),
        ({"retry": 3}, "tenacity.Retrying"),
    ],
)
def test_bad_options_are_named(options, words):
    with pytest.raises(ModelError, match=words):
        OpenAIChat(**options)


@pytest.mark.parametrize(
    ("choice", "wire"),
    [
        ("auto", "auto"),
        ("none", "none"),
        ("required", "required"),
        ("bare", {"type": "function", "function": {"name": "bare"}}),
    ],
)
def test_tools_and_choice(sent, choice, wire):
    body = sent(tools=[ToolSpec("bare", "No properties.", {"type": "object"})], tool_choice=choice)
    schema = {"type": "object", "properties": {}}
    function = {"name": "bare", "description": "No properties.", "parameters": schema}
    assert body["tools"] == [{"type": "function", "function": {**function, "strict": False}}]
    assert body["tool_choice"] == wire


@pytest.mark.parametrize(("tools", "choice"), [((), "required"), ([NOW], "add")])
def test_an_impossible_choice_sends_nothing(server, tools, choice):
    assert "matches none" in str(error_of(chat(server), tools=tools, tool_choice=choice))
    assert server.requests == []


def test_json_mode_gets_the_word_only_if_it_is_missing(sent):
    body = sent(response_format="json")
    assert body["response_format"] == {"type": "json_object"}
    assert body["messages"] == [{"role": "user", "content": "Hello\n\nReply with a JSON object."}]
    body = sent(Message(role="system", text="Use Json."), HELLO, response_format="json")
    assert [m["content"] for m in body["messages"]] == ["Use Json.", "Hello"]


CLOSED = {
    "type": "object",
    "properties": {"title": {"type": "array", "items": {"type": "string"}}},
    "required": ["title"],
    "additionalProperties": False,
}


@pytest.mark.parametrize(
    ("schema", "strict"),
    [
        (CLOSED, True),
        (CLOSED | {"required": []}, False),
        (CLOSED | {"additionalProperties": True}, False),
        (CLOSED | {"properties": {"title": {"type": "object"}}}, False),
        (CLOSED | {"properties": {"title": {"type": "string", "default": ""}}}, False),
    ],
)
def test_a_schema_is_strict_only_if_it_can_be(sent, schema, strict):
    assert sent(response_format=schema)["response_format"] == {
        "type": "json_schema",
        "json_schema": {"name": "response", "schema": schema, "strict": strict},
    }


def test_images_in_a_query_and_in_results(sent):
    query = Message(role="user", text="See", images=(PICTURE,))
    messages = sent(query, calling("a", "b"), result("a", images=(PICTURE,)), result("b"))[
        "messages"
    ]
    assert [m["role"] for m in messages] == ["user", "assistant", "tool", "tool", "user"]
    assert messages[0]["content"] == [{"type": "text", "text": "See"}, PICTURE_PART]
    assert messages[2] == {"role": "tool", "tool_call_id": "a", "content": "3"}
    caption = {"type": "text", "text": "From the result of call a:"}
    assert messages[4]["content"] == [caption, PICTURE_PART]


@pytest.mark.parametrize("arguments", ['{"a": ', "", "[1]", '{"a": NaN}', "[" * 5000], ids=len)
def test_broken_arguments_and_illegal_names_do_not_go_back(sent, arguments):
    message = calling("c", name="multi_tool_use.parallel", arguments=arguments)
    function = {"name": "multi_tool_use_parallel", "arguments": "{}"}
    assert sent(HELLO, message, result("c"))["messages"][1] == {
        "role": "assistant",
        "content": None,
        "tool_calls": [{"id": "c", "type": "function", "function": function}],
    }


def test_empty_assistant_messages_are_left_out(sent):
    empty = [Message(role="assistant"), Message(role="assistant", text="\n", reasoning="Hmm.")]
    assert [m["role"] for m in sent(HELLO, *empty, HELLO)["messages"]] == ["user", "user"]


def test_results_follow_their_calls_though_ids_repeat(sent):
    history = [calling("a"), HELLO, result("a", "1"), calling("a"), result("a", "2")]
    assert [m["content"] for m in sent(*history)["messages"]] == [None, "1", "Hello", None, "2"]


def test_reasoning_goes_back_only_to_its_producer(server, sent):
    fields = {"reasoning_content": "Hmm.", "extra_content": {"google": {"thought_signature": "s"}}}
    server.play(completion("4", reasoning="Hmm.", **fields))
    message = ask(chat(server)).message
    plain = {"role": "assistant", "content": "4"}
    assert sent(HELLO, message)["messages"][1] == plain | fields
    assert sent(HELLO, message, model=chat(server, "other"))["messages"][1] == plain
    with Loopback(completion("ok")) as other:
        ask(chat(other), HELLO, message)
    assert other.requests[0].json["messages"][1] == plain


def test_a_streamed_signature_stays_with_its_call_under_a_new_id(server, sent):
    extra = {"google": {"thought_signature": "s"}}
    calls = [tool_call("now"), tool_call("add") | {"extra_content": extra}]
    server.play(event_stream(chunk("stop", tool_calls=calls), "[DONE]"))
    message = replace(ask(chat(server), stream=True).message, tool_calls=(ToolCall("new", "add"),))
    [call] = sent(HELLO, message, result("new"))["messages"][1]["tool_calls"]
    assert (call["id"], call["extra_content"]) == ("new", extra)


def test_streamed_reasoning_details_go_back_merged(server, sent):
    text = {"type": "reasoning.text", "index": 0}
    secret = {"type": "reasoning.encrypted", "index": 0}
    fragments = [
        text | {"text": "", "signature": ""},
        text | {"text": "Two "},
        text | {"text": "parts."},
        text | {"signature": "s"},
        secret | {"data": "one"},
        secret | {"data": "two"},
    ]
    chunks = [chunk(reasoning_details=[fragment]) for fragment in fragments]
    server.play(event_stream(*chunks, chunk("stop", content="4")))
    message = ask(chat(server), stream=True).message
    assert sent(HELLO, message)["messages"][1]["reasoning_details"] == [
        text | {"text": "Two parts.", "signature": "s"},
        *fragments[-2:],
    ]


def test_a_model_neither_keeps_nor_confuses_old_messages(server, sent):
    model = chat(server)
    for number in range(5):
        message = Message(role="user", text=str(number))
        assert sent(message, model=model)["messages"][0]["content"] == str(number)
    watcher = weakref.ref(message)
    del message
    gc.collect()
    assert watcher() is None
