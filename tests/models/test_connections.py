"""One model across loops and threads, and ready-made SDK clients."""

import asyncio
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import openai
import pytest

from agentgraph.models import Message, OpenAIChat, Request
from tests.loopback import Loopback, Response, completion, error_response
from tests.models.asking import HELLO, ONCE, ask, chat, error_of, streamed_or_not

REQUEST = Request([HELLO])


@pytest.fixture(autouse=True)
def always_ok(server):
    server.then = completion("ok")


def python(code, *arguments):
    command = [sys.executable, "-X", "dev", "-c", code, *arguments]
    done = subprocess.run(command, capture_output=True, text=True, timeout=120)
    assert (done.returncode, done.stderr) == (0, "")
    return done.stdout.split()


def test_a_loop_keeps_one_connection_between_its_runs_and_closes_it(server):
    server.play(error_response(503))
    model = chat(server, retry=ONCE.copy(stop=lambda state: state.attempt_number > 1))
    with asyncio.Runner() as runner:
        for on_text in (None, len, len, None):
            assert runner.run(model.generate(REQUEST, on_text)).message.text == "ok"
        runner.run(chat(server).generate(REQUEST))
    assert (len(server.requests), server.connections) == (6, 1)
    assert server.all_closed()


def test_later_requests_go_where_the_first_did_with_its_credentials(server):
    model = chat(server, api_key="its-own")
    with Loopback(then=completion("ok")) as other:
        server.then = Response(status=307, headers={"Location": f"{other.url}/moved"})
        for text in ("short", "somewhat longer"):
            assert ask(model, Message("user", text)).message.text == "ok"
            assert other.requests[-1].json["messages"][0]["content"] == text
    assert [r.headers["authorization"] for r in server.requests] == ["Bearer its-own"] * 2
    assert [r.headers.get("authorization") for r in other.requests] == [None, None]


def test_many_threads_with_many_loops_each(server):
    model = chat(server)
    with ThreadPoolExecutor(4) as threads:
        replies = list(threads.map(lambda n: ask(model, stream=n % 2), range(12)))
    assert [reply.message.text for reply in replies] == ["ok"] * 12
    assert server.all_closed()


def test_nothing_is_printed_at_exit(server):
    code = """if True:
        import asyncio, atexit, sys
        from agentgraph.models import Message, OpenAIChat, Request

        model, request = OpenAIChat(base_url=sys.argv[1]), Request([Message(role="user")])
        idle = asyncio.new_event_loop()
        atexit.register(idle.close)
        for run in (asyncio.run, idle.run_until_complete) * 2:
            print(run(model.generate(request, len)).message.text)
    """
    # Debug mode reports a slow step, such as importing the SDK, through this logger.
    quiet = "import logging; logging.getLogger('asyncio').setLevel('ERROR')\n"
    assert python(quiet + code, server.url) == ["ok"] * 4
    assert server.connections == 3


def test_building_models_loads_no_sdk(server):
    code = """if True:
        import sys
        from agentgraph.models import OpenAIResponses, resolve_model

        OpenAIResponses(base_url=sys.argv[1], api_key="key")
        for name in ("openai:m", "anthropic:m", "gemini:m", "ollama:m", "local"):
            resolve_model(name)
        sdks = {"openai", "anthropic", "google.genai", "genai_prices"}
        print(*{*sdks, "httpx2", "dotenv", "torch"} & sys.modules.keys())
    """
    assert python(code, server.url) == []


@streamed_or_not
@pytest.mark.parametrize("kind", [openai.AsyncAzureOpenAI, openai.AzureOpenAI])
def test_an_azure_client(server, kind, stream):
    client = kind(azure_endpoint=server.url.removesuffix("/v1"), api_key="key", api_version="7")
    model = OpenAIChat("mine", client=client)
    assert [ask(model, stream=stream).message.text for _ in range(2)] == ["ok", "ok"]
    assert server.requests[1].path == "/openai/deployments/mine/chat/completions?api-version=7"
    assert server.requests[1].headers["api-key"] == "key"
    if kind is openai.AzureOpenAI:
        assert server.connections == 1
        client.close()
    assert server.all_closed()


def test_a_client_keeps_its_own_transport_across_loops(server):
    http = openai.DefaultAsyncHttpxClient(headers={"X-Mine": "yes"})
    client = openai.AsyncOpenAI(base_url=server.url, api_key="key", http_client=http)
    model = OpenAIChat(client=client)
    assert [ask(model).message.text for _ in range(2)] == ["ok", "ok"]
    assert server.requests[1].headers["x-mine"] == "yes"
    assert server.all_closed()


def test_a_client_neither_retries_nor_shows_its_token(server):
    async def token():
        return "fetched-token"

    server.then = error_response(500, "Cannot check fetched-token")
    client = openai.AsyncOpenAI(base_url=server.url, api_key=token, max_retries=5)
    assert "Cannot check [redacted]" in str(error_of(OpenAIChat(client=client, retry=ONCE)))
    assert len(server.requests) == 1


def test_an_azure_access_token_is_not_shown(server):
    token = "eyJhbGciOi.eyJzdWIi.c2lnbmVk"
    server.then = error_response(401, f"{token} has expired")
    client = openai.AsyncAzureOpenAI(
        base_url=server.url, azure_ad_token_provider=lambda: token, api_version="7"
    )
    assert "[redacted] has expired" in str(error_of(OpenAIChat(client=client)))
    assert server.requests[0].headers["authorization"] == f"Bearer {token}"


def test_something_else_as_a_client():
    assert "Pass a client of the openai SDK" in str(error_of(OpenAIChat(client="azure")))


@pytest.mark.parametrize("own", [None, "mine=1"])
def test_each_request_has_the_servers_latest_cookie_or_the_users_own(server, monkeypatch, own):
    def answer(request):
        response = completion("ok")(request)
        cookie = {"Set-Cookie": f"turn={len(server.requests)}"}
        return replace(response, headers={**response.headers, **cookie})

    async def main():
        for model in (OpenAIChat(api_key="k"), OpenAIChat(api_key="k")):
            await model.generate(REQUEST)
            await model.generate(REQUEST)

    monkeypatch.setenv("OPENAI_BASE_URL", server.url)
    monkeypatch.setenv("OPENAI_CUSTOM_HEADERS", f"Cookie: {own}" if own else "")
    server.then = answer
    asyncio.run(main())
    expected = [own] * 4 if own else [None, "turn=1", "turn=2", "turn=3"]
    assert [request.headers.get("cookie") for request in server.requests] == expected


def test_endless_redirects_point_to_the_base_url(server):
    server.then = Response(status=307, headers={"Location": f"{server.url}/again"})
    assert "Check the base URL" in str(error_of(chat(server)))


@pytest.mark.parametrize("earlier_requests", [0, 1])
def test_a_redirect_to_an_impossible_port_points_to_the_base_url(server, earlier_requests):
    model = chat(server)
    for _ in range(earlier_requests):
        ask(model)
    server.then = Response(status=307, headers={"Location": "http://127.0.0.1:99999/v1"})
    message = str(error_of(model))
    assert "port" in message and "Check the base URL" in message
