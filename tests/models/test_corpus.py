"""Replies recorded from real providers, played over loopback."""

import json
import re
from pathlib import Path

import pytest

from agentgraph.models import Anthropic, Gemini
from tests.loopback import Received, Response
from tests.models.asking import HELLO, ONCE, ask, chat, error_of, responses, result
from tests.models.strict.claude import Claude
from tests.models.strict.gemini import Google

CORPUS = Path(__file__).resolve().parents[2] / "../shared/corpus"


def anthropic(server, name="m"):
    pytest.importorskip("anthropic", reason="anthropic is not installed")
    return Anthropic(name, base_url=server.url, retry=ONCE)


def gemini(server, name="m"):
    pytest.importorskip("google.genai", reason="google-genai is not installed")
    return Gemini(name, base_url=server.url, retry=ONCE)


def recordings(*apis):
    if not CORPUS.is_dir():
        reason = "the recorded replies are not at ../shared/corpus"
        return [pytest.param(None, None, marks=pytest.mark.skip(reason=reason))]
    return [
        pytest.param(api, case, id=f"{api.__name__}/{case['name']}")
        for api in apis
        for case in map(json.loads, (CORPUS / f"{api.__name__}.jsonl").read_bytes().splitlines())
    ]


@pytest.mark.parametrize(("api", "case"), recordings(chat, responses, anthropic, gemini))
def test_recorded_reply(server, api, case):
    body, expect = case["body"].encode(), case["expect"]
    pieces = [body[start : start + 997] for start in range(0, len(body), 997)]
    server.then = Response(pieces, case["status"], case["content_type"])
    model = api(server, case.get("model", "m"))

    if "error" in expect:
        error = error_of(model, stream=case["stream"])
        assert error.code == expect["error"]["code"]
        if expect["error"]["kind"] != "invalid":
            assert expect["error"]["message"].rstrip(".") in str(error)
        return

    reply = ask(model, stream=case["stream"])
    message, usage = reply.message, reply.usage
    assert message.text == re.sub(r"(?s)\A\s*<think>.*?</think>\s*", "", expect["text"])
    calls = [{"name": c.name, "arguments": json.loads(c.arguments)} for c in message.tool_calls]
    assert calls == expect["tool_calls"]
    assert len({call.id for call in message.tool_calls if call.id}) == len(calls)
    assert reply.finish == expect["finish"]
    assert usage.input_tokens == (expect["input_tokens"] or 0)
    if api is chat and case["provider"] == "gemini":  # whose count leaves out the thinking
        assert usage.output_tokens == usage.total_tokens - usage.input_tokens
    else:
        assert usage.output_tokens == (expect["output_tokens"] or 0)
    assert usage.cached_input_tokens == expect["cached_input_tokens"]

    # The reply can go back as history.
    ask(model, HELLO, message, *(result(call.id) for call in message.tool_calls), HELLO)
    sent = server.requests[1].body.decode()
    assert all(sent.count(f'"{call.id}"') >= 2 for call in message.tool_calls)
    if api in (anthropic, gemini):
        assert reply.cost > 0
        signed = re.findall(r'"(?:signature|data|thoughtSignature)": ?("[^"]+")', case["body"])
        assert all(signature in sent for signature in signed)


@pytest.mark.parametrize(("api", "case"), recordings(anthropic, gemini))
def test_the_strict_stand_ins_accept_what_the_providers_accepted(serve, api, case):
    strict = serve(Claude if api is anthropic else Google)
    strict.checks_signatures = False  # only the provider can
    path = "/v1/messages" if api is anthropic else f"/v1/models/{case['model']}:generateContent"
    body = json.dumps(case["request"]).encode()
    assert strict.read(Received(path, {"anthropic-version": "2023-06-01"}, body)).texts
