"""What only Gemini has."""

import sys

import pytest
from pydantic import BaseModel, Field

from agentgraph import Agent, ModelError
from agentgraph.models import Document, Gemini, Image, Message
from tests.loopback import json_response
from tests.models.asking import ADD, HELLO, ONCE, ask, calling, error_of, result, streamed_or_not
from tests.models.strict.api import KEY, Say, sse


class Tree(BaseModel):
    name: str = Field(pattern="^[a-z]+$")
    left: "Tree" = Field(None, description="A branch.")


def sent(api):
    return api.server.requests[-1].json


def through_client(google, **options):
    from google import genai

    client = genai.Client(api_key=KEY, http_options={"base_url": google.root}, **options)
    return Gemini(google.name, client=client, retry=ONCE)


@pytest.mark.parametrize(("name", "requests"), [("gemini-2.5-flash", 2), ("gemini-3-flash", 1)])
def test_only_newer_models_get_tools_and_a_format_at_once(google, name, requests):
    google.play(Say("It is a tree."), Say("{}"))
    ask(google.model(name), tools=[ADD], response_format=ADD.parameters)
    assert (len(google.heard), google.heard[-1].format) == (requests, ADD.parameters)


def test_keywords_that_a_format_lacks_become_words(google):
    google.play(Say('{"name": "oak"}'))
    assert (
        Agent(google.model(), response_format=Tree, display="off").run("Go.").output.name == "oak"
    )
    assert "^[a-z]+$" in str(google.heard[0].format) and google.refusals == []


def test_results_are_named_and_in_the_order_of_their_calls(google):
    ask(google.model(), HELLO, calling("a", "b"), result("b", "No.", is_error=True), result("a"))
    assert [part["functionResponse"] for part in sent(google)["contents"][2]["parts"]] == [
        {"name": "add", "id": "a", "response": {"output": "3"}},
        {"name": "add", "id": "b", "response": {"error": "No."}},
    ]


def test_files_by_url(google):
    urls = f"{google.root}/a.pdf", f"{google.root}/a.webp?size=2"
    ask(google.model(), Message("user", documents=(Document(urls[0]),), images=(Image(urls[1]),)))
    assert [part["fileData"]["fileUri"] for part in sent(google)["contents"][0]["parts"]] == list(
        urls
    )


@streamed_or_not
def test_a_blocked_prompt_and_a_malformed_call(google, stream):
    google.server.play(json_response({"promptFeedback": {"blockReason": "PROHIBITED_CONTENT"}}))
    assert ask(google.model(), stream=stream).finish == "content_filter"
    google.play(Say(finish="MALFORMED_FUNCTION_CALL"))
    error = error_of(google.model(), stream=stream)
    assert error.retryable and "MALFORMED_FUNCTION_CALL" in str(error)


@pytest.mark.parametrize("choice", ["required", "add"])
def test_a_forced_call_goes_without_the_format(google, choice):
    ask(google.model(), tools=[ADD], tool_choice=choice, response_format=ADD.parameters)
    assert (google.heard[0].choice, google.heard[0].format) == (choice, None)


@streamed_or_not
@pytest.mark.parametrize("make", [lambda api: api.model(), through_client], ids=["key", "client"])
def test_a_reply_goes_on_from_its_continuation_token(google, make, stream):
    ending = {"finishReason": "CONTINUATION", "continuationToken": "dG9r"}
    first = {
        "candidates": [{"content": {"parts": [{"text": "One, "}]}, **ending}],
        "usageMetadata": {"promptTokenCount": 1000, "candidatesTokenCount": 900},
    }
    google.server.play(sse([first]) if stream else json_response(first))
    google.play(Say("two."))
    reply = ask(make(google), stream=stream)
    assert (reply.message.text, reply.finish, reply.usage.output_tokens) == (
        "One, two.",
        "stop",
        950,
    )
    assert sent(google) == google.server.requests[0].json | {"continuationToken": "dG9r"}
    google.play(Say("With no token", finish="CONTINUATION"))
    assert ask(make(google), stream=stream).finish == "length"


@pytest.mark.parametrize(
    ("name", "config"),
    [("gemini-2.5-pro", {"thinkingBudget": 128}), ("gemini-3.1-pro", {"thinkingLevel": "LOW"})],
)
def test_a_model_that_must_think_does_so_as_little_as_it_can(google, name, config):
    ask(google.model(name, thinking=False))
    assert sent(google)["generationConfig"]["thinkingConfig"] == config


def test_the_delay_in_the_body_of_a_429_counts(google):
    google.server.play(google.error(429, "Quota.", details=[{"retryDelay": "500.2s"}]))
    assert "wait 500 seconds" in str(error_of(google.model()))


@pytest.mark.parametrize(
    ("options", "config"),
    [
        ({"thinking": False}, {"thinkingBudget": 0}),
        ({"thinking": 512}, {"thinkingBudget": 512, "includeThoughts": True}),
        (
            {"thinking": True, "reasoning_effort": "low"},
            {"thinkingLevel": "LOW", "includeThoughts": True},
        ),
    ],
)
def test_options(google, options, config):
    ask(google.model(max_tokens=9, seed=1, base_url=f"{google.root}/v1beta/", **options))
    assert sent(google)["generationConfig"] == {
        "maxOutputTokens": 9,
        "seed": 1,
        "thinkingConfig": config,
    }
    assert google.server.requests[0].path == f"/v1beta/models/{google.name}:generateContent"


@pytest.mark.parametrize(
    "options",
    [
        {"name": "../a"},
        {"name": "a?b"},
        {"thinking": -1},
        {"thinking": 5, "reasoning_effort": "low"},
    ],
)
def test_bad_options_are_refused_at_once(options):
    with pytest.raises(ModelError):
        Gemini(**{"name": "m"} | options)


@streamed_or_not
@pytest.mark.parametrize("vertexai", [False, True])
def test_a_ready_made_client(google, vertexai, stream):
    model = through_client(google, vertexai=vertexai)
    google.play(Say("Adding.", [("add", {"a_b": None})], "Hm."))
    reply = ask(model, tools=[ADD], stream=stream)
    (call,) = reply.message.tool_calls
    assert (call.arguments, reply.usage.output_tokens) == ('{"a_b":null}', 50)
    assert ask(model, HELLO, reply.message, result(call.id), stream=stream).cost > 0
    assert (google.heard[1].thoughts, google.heard[1].texts) == (1, ["Hello", "Adding."])
    google.server.play(google.error(503, "Busy."))
    assert error_of(model, stream=stream).status == 503
    assert len(google.server.requests) == 3


@streamed_or_not
@pytest.mark.parametrize("name", ["gemini-3-flash", "models/gemini-3-flash", "tunedModels/mine"])
@pytest.mark.parametrize("version", ["", "beta", "v1alpha"])
def test_a_key_reaches_the_address_that_the_sdk_would(google, monkeypatch, name, version, stream):
    from google import genai

    monkeypatch.setenv("GOOGLE_GENAI_API_VERSION", version)
    google.server.then = google.error(404, "No.")
    client = genai.Client(api_key=KEY, http_options={"base_url": f"{google.root}/proxy/"})
    error_of(Gemini(name, client=client), stream=stream)
    error_of(Gemini(name, base_url=f"{google.root}/proxy/", api_key=KEY), stream=stream)
    sdks, ours = ((r.path, r.headers["x-goog-api-key"]) for r in google.server.requests)
    assert ours == sdks


def test_a_ready_made_clients_key_is_not_shown(google):
    from google import genai

    client = genai.Client(api_key="only-the-client-knows", http_options={"base_url": google.root})
    assert "only-the-client" not in str(error_of(Gemini(google.name, client=client)))


def test_without_the_extra_the_error_says_how_to_get_it(server, monkeypatch):
    monkeypatch.setitem(sys.modules, "google.genai", None)
    assert "needs the gemini extra. Run: " in str(error_of(Gemini("m", base_url=server.url)))
