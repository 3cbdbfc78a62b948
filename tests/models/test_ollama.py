"""Ollama keeps the system prompt and the latest messages that fit, and says nothing of the rest."""

import pytest

from agentgraph.models import Message, resolve_model
from tests.loopback import completion, json_response
from tests.models.asking import HELLO, ask, calling, chat, error_of, result, streamed_or_not


def serve_ollama(server, context, tells=True):
    def answer(request):
        if request.path == "/api/ps":
            return json_response(
                {"models": [{"name": "m:latest", "context_length": context}] * tells}
            )
        sizes = [len((m["content"] or "").split()) + 4 for m in request.json["messages"]]
        while sum(sizes) > context and sizes[2:]:
            del sizes[1]
        return completion("ok", usage=(min(sum(sizes), context), 1))

    server.then = answer


def history(*words):
    turns = [Message(("user", "assistant")[i % 2], "word " * n) for i, n in enumerate(words)]
    return [Message("system", "Be brief."), *turns]


@pytest.fixture
def ollama(server, monkeypatch):
    monkeypatch.setenv("OLLAMA_HOST", server.url)
    return resolve_model("ollama:m")


@streamed_or_not
@pytest.mark.parametrize("tells", [True, False])
@pytest.mark.parametrize("words", [(9000, 5, 5), (3, 2040, 2040), (5000,)])
def test_a_dropped_message_is_an_error_however_small(server, ollama, words, tells, stream):
    serve_ollama(server, 4096, tells)
    error = error_of(ollama, *history(*words), stream=stream)
    assert error.code == "context_length_exceeded" and "OLLAMA_CONTEXT_LENGTH" in str(error)


@pytest.mark.parametrize(
    ("context", "words", "requests"),
    [(4096, (100,), 1), (32768, (9000, 5, 5), 2), (4096, (3, 2000, 2000), 3), (4096, (4080,), 3)],
)
def test_what_fits_is_counted_twice_only_near_the_limit(server, ollama, context, words, requests):
    serve_ollama(server, context)
    assert ask(ollama, *history(*words)).message.text == "ok"
    assert len(server.requests) == requests


def test_it_is_known_by_its_replies_on_any_address(server):
    reply = {"choices": [{"message": {"content": "ok"}}], "usage": {"prompt_tokens": 4096}}
    server.play(json_response(reply))
    server.then = json_response(reply | {"system_fingerprint": "fp_ollama"})
    assert ask(chat(server), *history(9000)).message.text == "ok"
    assert "dropped" in str(error_of(chat(server), *history(9000)))


@streamed_or_not
def test_its_reasoning_goes_back_under_its_own_name(server, ollama, stream):
    server.then = completion("Hi.", reasoning="A plan.")
    ask(ollama, HELLO, ask(ollama, stream=stream).message, calling("a"), result("a"))
    assert server.requests[1].json["messages"][1]["reasoning"] == "A plan."
