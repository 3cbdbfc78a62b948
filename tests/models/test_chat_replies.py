"""The shapes in which servers send a chat completion."""

import json
import threading

import pytest

from agentgraph.models import Usage
from tests.loopback import (
    PATIENCE,
    Response,
    chunk,
    completion,
    event,
    event_stream,
    json_response,
    tool_call,
)
from tests.models.asking import ask, calls_of, chat, streamed_or_not


def whole(message, **fields):
    return json_response({"choices": [{"message": message}], **fields})


def part(arguments=None, name=None, **fields):
    return chunk(tool_calls=[{"function": {"name": name, "arguments": arguments}, **fields}])


@streamed_or_not
def test_text_with_calls_and_usage(server, stream):
    server.play(completion("Adding é.", tool_call("add", None, "c1", a=1), tool_call("now")))
    reply = ask(chat(server), stream=stream)
    assert reply.message.text == "Adding é."
    assert calls_of(reply) == [("add", '{"a": 1}'), ("now", "{}")]
    assert reply.message.tool_calls[0].id == "c1"
    assert (reply.finish, reply.usage, reply.message.echo) == ("tool_calls", Usage(10, 5), None)


def test_text_is_delivered_before_the_stream_ends(server):
    seen = threading.Event()

    def body():
        yield event(chunk(content="first"))
        yield event(chunk("stop", content=" then" if seen.wait(PATIENCE) else " late"))

    server.play(Response(body()))
    assert ask(chat(server), on_text=lambda _: seen.set()).message.text == "first then"


@streamed_or_not
def test_empty_and_repeated_ids_are_replaced(server, stream):
    server.play(completion("", *(tool_call("now", None, i) for i in ("", "", "a", "a"))))
    ids = [call.id for call in ask(chat(server), stream=stream).message.tool_calls]
    assert len(set(ids)) == 4
    assert all(ids)
    assert ids[2] == "a"


@pytest.mark.parametrize(
    ("function", "arguments"),
    [
        ({}, "{}"),
        ({"arguments": ""}, "{}"),
        ({"arguments": None}, "{}"),
        ({"arguments": "null"}, "{}"),
        ({"arguments": {"a": 1}}, '{"a":1}'),
        ({"arguments": '{"a": '}, '{"a": '),
    ],
)
def test_arguments_of_a_call_without_type(server, function, arguments):
    server.play(whole({"tool_calls": [{"id": "c", "function": {"name": "add", **function}}]}))
    assert calls_of(ask(chat(server))) == [("add", arguments)]


A, B = '{"a":1}', '{"a":2}'
FRAGMENTS = {
    "shared index": [part(A, "f", index=0, id="x"), part("", "f", index=0, id="y"), part(B)],
    "shared index, no ids": [part(A, "f", index=0), part("", "f", index=0), part(B, index=0)],
    "shared index and id": [part(A, "f", index=0, id="x"), part(B, "f", index=0, id="x")],
    "no index": [part(A, "f", id="x"), part(B[:3], "f", id="y"), part(B[3:])],
    "interleaved by index": [
        part(A[:3], "f", index=0, id="x"),
        part(B, "f", index=1, id="y"),
        part(A[3:], index=0),
    ],
    "interleaved by id": [
        part(A[:3], "f", index=0, id="x"),
        part(B, "f", index=0, id="y"),
        part(A[3:], index=0, id="x"),
    ],
    "name and id repeated": [
        part(A[:5], "f", index=0, id="x"),
        part(A[5:], "f", index=0, id="x"),
        part(A, "f", index=0, id="x"),
        part(B, "f", index=1, id="y"),
    ],
    "fresh id on each fragment": [
        part(A[:3], "f", index=0, id="x"),
        part(A[3:], index=0, id="z"),
        part(B, "f", index=1, id="y"),
    ],
    "placeholder arguments": [
        part("{}", "f", index=0, id="x"),
        part(A, index=0),
        part(B, "f", index=1, id="y"),
        part("", "", index=2),
    ],
}


@pytest.mark.parametrize("kind", FRAGMENTS)
def test_streamed_fragments_find_their_call(server, kind):
    server.play(event_stream(*FRAGMENTS[kind], chunk("stop"), "[DONE]"))
    reply = ask(chat(server), stream=True)
    assert (calls_of(reply), reply.finish) == ([("f", A), ("f", B)], "tool_calls")


@streamed_or_not
@pytest.mark.parametrize(
    ("reason", "finish"),
    [
        ("length", "length"),
        ("model_length", "context_window"),
        ("content_filter", "content_filter"),
    ],
)
def test_a_reply_that_was_cut_short_says_so_even_with_calls(server, stream, reason, finish):
    server.play(completion("Hm", tool_call("add", '{"a'), finish=reason))
    assert ask(chat(server), stream=stream).finish == finish


@streamed_or_not
def test_refusal(server, stream):
    server.play(completion(refusal="I cannot."), completion("Fine.", refusal=""))
    refused, fine = ask(chat(server), stream=stream), ask(chat(server), stream=stream)
    assert (refused.finish, refused.message.text) == ("refusal", "I cannot.")
    assert (fine.finish, fine.message.text) == ("stop", "Fine.")


@pytest.mark.parametrize("ending", [["[DONE]"], [chunk(""), "[DONE]"], [chunk("stop")]])
def test_a_stream_needs_only_one_sign_of_its_end(server, ending):
    server.play(event_stream(chunk(content="4"), *ending))
    assert ask(chat(server), stream=True).message.text == "4"


@streamed_or_not
@pytest.mark.parametrize(
    "fields",
    [
        {"reasoning": "Hmm."},
        {"reasoning_content": "Hmm.", "reasoning": "Hmm."},
        {"reasoning_details": [{"type": "reasoning.text", "text": "Hmm."}]},
    ],
)
def test_reasoning_is_kept_apart(server, stream, fields):
    server.play(completion("4", **fields))
    message = ask(chat(server), stream=stream).message
    assert (message.text, message.reasoning) == ("4", "Hmm.")


def test_content_as_parts(server):
    thinking = {"type": "thinking", "thinking": [{"type": "text", "text": "Hmm."}]}
    server.play(whole({"content": [thinking, {"type": "text", "text": "4"}]}))
    message = ask(chat(server)).message
    assert (message.text, message.reasoning) == ("4", "Hmm.")


@streamed_or_not
@pytest.mark.parametrize(
    ("content", "text", "reasoning"),
    [
        ("\n<think>\nTwo and two.\n</think>\n\n4 ", "4 ", "Two and two."),
        ("<think>Never closed", "", "Never closed"),
        ("Write <think>x</think>", "Write <think>x</think>", ""),
        (" <thin", " <thin", ""),
        ("<thinker>", "<thinker>", ""),
    ],
)
def test_only_a_leading_think_block_is_reasoning(server, stream, content, text, reasoning):
    server.play(completion(content))
    message = ask(chat(server), stream=stream).message
    assert (message.text, message.reasoning) == (text, reasoning)


@pytest.mark.parametrize(
    ("fields", "cached"),
    [
        ({"prompt_tokens_details": {"cached_tokens": 3}}, 3),
        ({"prompt_tokens_details": None}, 0),
        ({"prompt_cache_hit_tokens": 3}, 3),
        ({"prompt_tokens_details": {"cached_tokens": None}, "num_cached_tokens": 3}, 3),
        ({"cached_tokens": 3}, 3),
    ],
)
def test_cached_tokens_and_a_larger_total(server, fields, cached):
    usage = {"prompt_tokens": 7, "completion_tokens": 2, "total_tokens": 20, **fields}
    server.play(whole({"content": "4"}, usage=usage))
    assert ask(chat(server)).usage == Usage(7, 13, 20, cached)


def test_usage_only_under_x_groq(server):
    last = chunk("stop") | {"x_groq": {"usage": {"prompt_tokens": 7, "completion_tokens": 2}}}
    server.play(event_stream(chunk(content="4"), last, "[DONE]"))
    assert ask(chat(server), stream=True).usage == Usage(7, 2)


@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_a_stream_cut_at_every_byte(server, newline):
    data = json.dumps(chunk(content="a\u2028é🙂"), ensure_ascii=False, indent=1)
    lines = ["\ufeff: ping", "", *(f"data:{line}" for line in data.split("\n")), "", "data: [DONE]"]
    server.play(Response([bytes([byte]) for byte in newline.join(lines).encode()]))
    assert ask(chat(server), stream=True).message.text == "a\u2028é🙂"


def test_halves_of_a_character_are_joined_or_replaced(server):
    halves = [chunk(content=text) for text in ("\ud83d", "\ude42 \ude42", "\ud83d")]
    server.play(event_stream(*halves, "[DONE]"))
    assert ask(chat(server), stream=True).message.text == "🙂 \ufffd\ufffd"


def test_a_server_that_ignores_the_stream_field(server):
    server.play(whole({"content": "whole"}), event_stream(chunk("stop", content="streamed")))
    assert ask(chat(server), stream=True).message.text == "whole"
    assert ask(chat(server)).message.text == "streamed"


def test_a_stream_left_open_after_its_end(server):
    answered = threading.Event()
    waited = []

    def body():
        yield event(chunk(content="4")) + event("[DONE]")
        waited.append(answered.wait(PATIENCE))

    server.play(Response(body()))
    assert ask(chat(server), stream=True).message.text == "4"
    assert False not in waited
    answered.set()
