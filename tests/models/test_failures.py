"""Every way in which a request fails, and what is retried."""

import asyncio
import threading
import time
from email.utils import formatdate

import pytest
from tenacity import Retrying, retry_if_exception_type, stop_after_attempt, wait_fixed

from agentgraph.errors import ModelError
from agentgraph.models import Message, Request
from tests.loopback import (
    PATIENCE,
    Loopback,
    Response,
    chunk,
    completion,
    error_response,
    event_stream,
    json_response,
)
from tests.models.asking import HELLO, ask, chat, error_of, responses, streamed_or_not

THRICE = Retrying(stop=stop_after_attempt(3))
ALWAYS = THRICE.copy(retry=retry_if_exception_type(BaseException))
PAGE = Response("<html>\n<h1>Sign in</h1>\n</html>", content_type="text/html")
FAILURES = {
    "400": (error_response(400, "Bad\nfield."), "answered 400: Bad field.", False),
    "404": (error_response(404), "Check the model's name", False),
    "408": (error_response(408), "answered 408", True),
    "409": (error_response(409), "answered 409", True),
    "429": (error_response(429), "answered 429", True),
    "no credit": (error_response(429, code="insufficient_quota"), "Add credit", False),
    "long wait": (error_response(429, headers={"Retry-After": "3600"}), "3600 seconds", False),
    "500": (Response("", 500), "answered 500.", True),
    "502 page": (Response("<p>Bad gateway</p>", 502, "text/html"), "Bad gateway", True),
    "too long": (error_response(400, code="context_length_exceeded"), "Shorten", False),
    "wrong API": (error_response(400, "Use /v1/responses."), "openai-responses:NAME", False),
    "error in a list": (json_response([{"error": {"message": "Listed"}}], 400), "Listed", False),
    "error as text": (json_response({"error": "Plain"}, 400), ": Plain.", False),
    "error as detail": (json_response({"detail": [{"msg": "Extra"}]}, 422), "Extra", False),
    "upstream error": (error_response(400, metadata={"raw": "Behind"}), "(Behind)", False),
    "control characters": (error_response(400, "\x1b[2J"), r"\x1b[2J", False),
    "error in a 200": (error_response(200, "Upstream", 502), "an error: Upstream", True),
    "lasting error in a 200": (error_response(200, "No", "invalid"), "an error: No", False),
    "page": (PAGE, "most end in /v1", False),
    "no choices": (json_response({"choices": None}), "not a model's reply", False),
    "not an object": (json_response([1]), "not a model's reply", False),
    "empty": (Response(""), "ended its reply early", True),
    "malformed body": (Response('{"choices": ['), "malformed JSON", True),
    "malformed event": (event_stream('{"choices'), "malformed JSON", True),
    "stream without an end": (event_stream(chunk(role="assistant")), "ended its reply", True),
    "stream without a reply": (event_stream("[DONE]"), "ended its reply early", True),
    "dropped stream": (event_stream(chunk(), cut=True), "dropped the connection", True),
    "dropped body": (Response("{}", cut=True), "dropped the connection", True),
    "error after the finish": (
        event_stream(chunk("stop"), {"error": {"message": "Late", "code": 500}}, "[DONE]"),
        "Late",
        True,
    ),
    "error in a choice": (event_stream({"choices": [{"error": {"message": "In"}}]}), "In", False),
    "error as the finish": (event_stream(chunk("error"), "[DONE]"), "broke off", True),
}


@streamed_or_not
@pytest.mark.parametrize("kind", FAILURES)
@pytest.mark.parametrize("is_first", [True, False], ids=["first", "later"])
def test_each_failure_is_named_and_retried_if_it_may_pass(server, kind, stream, is_first):
    server.then, words, retryable = FAILURES[kind]
    model = chat(server, retry=THRICE)
    if not is_first:
        server.play(completion("ok"))
        ask(model)
        server.requests.clear()
    error = error_of(model, stream=stream)
    assert str(error).startswith(server.url)
    assert words in str(error)
    assert (error.retryable, len(server.requests)) == (retryable, 3 if retryable else 1)


@pytest.mark.parametrize(("code", "expected"), [("bad", "bad"), (3280, "3280"), (None, None)])
@pytest.mark.parametrize("api", [chat, responses])
def test_status_and_code(server, api, code, expected):
    server.play(error_response(400, code=code))
    error = error_of(api(server))
    assert (type(error), error.status, error.code) == (ModelError, 400, expected)


TOO_LONG = {
    "bedrock": json_response({"message": "Input is too long for requested model."}, 400),
    "groq": error_response(400, "Please reduce the length of the messages or completion."),
    "gemini's file": error_response(400, "It exceeds the maximum number of tokens allowed (9)."),
    "older claude": error_response(400, "input length and `max_tokens` exceed context limit: 9"),
    "ollama's cloud": error_response(400, "prompt too long; exceeded max context length by 9"),
    "llama.cpp": error_response(500, "the request exceeds the available context size", 500),
    "in a stream": event_stream({"error": {"message": "Your input exceeds the context window."}}),
    "behind openrouter": error_response(400, metadata={"raw": "prompt is too long: 9 tokens"}),
    "over a minute's tokens": error_response(429, "Request too large for m on tokens per min"),
    "a proxy's page": Response("<h1>Too big</h1>", 413, "text/html"),
}
NO_CREDIT = {
    "claude's own limit": error_response(400, "You have reached your specified API usage limits."),
    "claude's cap": error_response(429, details={"error_code": "enforced_spend_limit_reached"}),
    "openai's project": error_response(429, code="project_spend_limit_exceeded"),
    "moonshot": error_response(429, type="exceeded_current_quota_error"),
    "gemini's day": error_response(429, details=[{"violations": [{"quotaId": "CallsPerDay"}]}]),
    "payment required": error_response(402),
}


@pytest.mark.parametrize("kind", [*TOO_LONG, *NO_CREDIT])
def test_one_code_for_a_long_prompt_and_one_for_no_credit_however_they_are_worded(server, kind):
    server.then = (TOO_LONG | NO_CREDIT)[kind]
    error = error_of(chat(server, retry=THRICE))
    assert error.code == ("context_length_exceeded" if kind in TOO_LONG else "insufficient_quota")
    assert len(server.requests) == 1


@pytest.mark.parametrize(
    "response",
    [
        json_response({"message": "Too many tokens, please wait before trying again."}, 429),
        error_response(429, "Reduce the prompt length or the maximum tokens requested."),
        error_response(429, details=[{"violations": [{"quotaId": "InputTokensPerMinute"}]}]),
    ],
)
def test_a_rate_limit_on_tokens_is_neither(server, response):
    server.play(response, completion("ok"))
    assert ask(chat(server, retry=THRICE)).message.text == "ok"


def test_a_server_that_has_stopped():
    with Loopback(completion("ok")) as stopped:
        fresh, used = chat(stopped), chat(stopped)
        ask(used)
    for error in map(error_of, (fresh, used)):
        assert "could not be reached" in str(error)
        assert error.retryable


@pytest.fixture
def stall():
    """A step that answers only when the test is over."""
    over = threading.Event()
    yield lambda request: over.wait(PATIENCE) and completion("late")
    over.set()


def test_timeout(server, stall):
    server.play(stall, completion("ok"), stall)
    model = chat(server, timeout=0.5)
    first, _, later = error_of(model), ask(model), error_of(model)
    for error in (first, later):
        assert "raise timeout" in str(error)
        assert error.retryable


def test_the_default_policy_retries(server):
    server.play(error_response(503), completion("ok"))
    assert ask(chat(server, retry=None)).message.text == "ok"


@pytest.mark.parametrize(("status", "attempts"), [(400, 1), (503, 4)])
def test_the_default_policy_gives_up(server, status, attempts, monkeypatch):
    monkeypatch.setattr("agentgraph.models.retry._DEFAULT_POLICY.wait", wait_fixed(0))
    server.then = error_response(status)
    assert (error_of(chat(server, retry=None)).status, len(server.requests)) == (status, attempts)


def waits_after(server, *headers):
    waits = []
    server.play(*(error_response(429, headers=h) for h in headers), completion("ok"))
    policy = Retrying(stop=stop_after_attempt(9), wait=wait_fixed(1), sleep=waits.append)
    assert ask(chat(server, retry=policy)).message.text == "ok"
    return waits


def test_retry_after_lengthens_the_wait(server):
    odd = [{"Retry-After": value} for value in ("soon", "nan", "-5")]
    waits = waits_after(server, {"Retry-After": "7"}, {"retry-after-ms": "2500"}, {}, *odd)
    assert waits == [7, 2.5, 1, 1, 1, 1]


def test_retry_after_as_a_date(server, monkeypatch):
    monkeypatch.setattr(time, "time", lambda: 1_800_000_000)
    assert waits_after(server, {"Retry-After": formatdate(1_800_000_030, usegmt=True)}) == [30]


def test_a_policy_with_its_own_condition_decides(server):
    server.play(error_response(400), completion("ok"))
    assert ask(chat(server, retry=ALWAYS)).message.text == "ok"


def test_a_policy_must_stop(server):
    with pytest.raises(ModelError, match="never stops"):
        chat(server, retry=Retrying())


def test_text_is_never_delivered_twice(server):
    silent = event_stream(chunk(content="<think>Hmm"), cut=True)
    server.play(silent, event_stream(chunk(content="Half"), cut=True), completion("Half again"))
    pieces = []
    error_of(chat(server, retry=ALWAYS), on_text=pieces.append)
    assert (pieces, len(server.requests)) == (["Half"], 2)


def test_an_error_in_on_text_passes_unchanged(server):
    def on_text(piece):
        raise BrokenPipeError(piece)

    server.then = completion("Hi")
    with pytest.raises(BrokenPipeError, match="Hi"):
        ask(chat(server, retry=ALWAYS), on_text=on_text)
    assert len(server.requests) == 1


def test_cancellation_is_not_retried_and_frees_the_connection(server, stall):
    async def main():
        task = asyncio.create_task(chat(server, retry=ALWAYS).generate(Request([HELLO])))
        loop = asyncio.get_running_loop()
        server.play(lambda request: loop.call_soon_threadsafe(task.cancel) and stall)
        with pytest.raises(asyncio.CancelledError):
            await task

    asyncio.run(main())
    assert len(server.requests) == 1


def test_concurrent_calls_count_their_own_attempts(server):
    def third_time_lucky(request):
        tries = sum(earlier.body == request.body for earlier in server.requests)
        text = request.json["messages"][0]["content"]
        return completion(text) if tries == 3 else error_response(503)

    async def main():
        model = chat(server, retry=THRICE)
        requests = (Request([Message(role="user", text=letter)]) for letter in "abcdef")
        return await asyncio.gather(*map(model.generate, requests))

    server.then = third_time_lucky
    assert [reply.message.text for reply in asyncio.run(main())] == list("abcdef")
