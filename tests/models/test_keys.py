"""Where keys come from, where they go, and where they never show."""

import logging
import os
from pathlib import Path

import openai
import pytest

from agentgraph import ModelError
from agentgraph.models import OpenAIChat, resolve_model
from agentgraph.models.openai import OPENAI
from agentgraph.models.settings import configured_url
from tests.loopback import Response, completion, error_response, event_stream
from tests.models.asking import ask, chat, error_of


@pytest.fixture
def account(server, monkeypatch):
    """An environment with all of an account's credentials."""
    server.then = completion("ok")
    monkeypatch.setenv("OPENAI_API_KEY", "private-key")
    monkeypatch.setenv("OPENAI_ADMIN_KEY", "private-admin")
    monkeypatch.setenv("OPENAI_ORG_ID", "private-org")
    monkeypatch.setenv("OPENAI_PROJECT_ID", "private-project")
    monkeypatch.setenv("OPENAI_CUSTOM_HEADERS", "X-Gateway: private-pass")


def key_sent(server, model):
    """The Authorization header, after checking that nothing of the account went with it."""
    ask(model)
    assert "private" not in repr(server.requests[-1])
    return server.requests[-1].headers.get("authorization")


def test_the_environment_wins_over_dotenv(server, account, monkeypatch):
    monkeypatch.setenv("OPENAI_BASE_URL", server.url)
    Path(".env").write_text("OPENAI_API_KEY=saved-key")
    ask(OpenAIChat())
    [request] = server.requests
    assert request.json["model"] == "gpt-4.1-mini"
    assert request.headers["authorization"] == "Bearer private-key"
    assert request.headers["openai-organization"] == "private-org"


@pytest.mark.parametrize(
    "text",
    [
        "\ufeffOPENAI_API_KEY=saved-key\r\nOTHER=1\r\n",
        'export OPENAI_API_KEY="saved-key"\n',
        "# Keys\nOPENAI_API_KEY = ' saved-key ' # mine",
    ],
)
def test_dotenv_above_the_working_directory(server, monkeypatch, text):
    monkeypatch.setenv("OPENAI_BASE_URL", server.url)
    monkeypatch.setenv("OPENAI_API_KEY", "")
    Path(".env").write_bytes(text.encode())
    Path("below").mkdir()
    monkeypatch.chdir("below")
    server.play(completion("ok"))
    before = dict(os.environ)
    assert key_sent(server, OpenAIChat()) == "Bearer saved-key"
    assert os.environ == before


def test_an_unreadable_dotenv(server, monkeypatch):
    monkeypatch.setenv("OPENAI_BASE_URL", server.url)
    Path(".env").write_text("OPENAI_API_KEY=saved-key", encoding="utf-16")
    error = error_of(OpenAIChat())
    assert "not UTF-8" in str(error)
    assert error.__context__ is None


def test_a_missing_key_fails_at_the_request_and_can_be_mended(server, monkeypatch):
    monkeypatch.setenv("OPENAI_BASE_URL", server.url)
    model = OpenAIChat()
    assert "Set OPENAI_API_KEY" in str(error_of(model))
    Path(".env").write_text("OPENAI_API_KEY=saved-key")
    server.play(completion("ok"))
    assert key_sent(server, model) == "Bearer saved-key"


@pytest.mark.parametrize("custom", ["X-Gateway: private-pass", "authorization: private-pass"])
def test_the_account_stays_away_from_other_servers(server, account, monkeypatch, custom):
    monkeypatch.setenv("OPENAI_CUSTOM_HEADERS", custom)
    monkeypatch.setenv("OLLAMA_HOST", server.url)
    Path(".env").write_text("OPENAI_API_KEY=private-saved")
    assert key_sent(server, chat(server)) is None
    assert key_sent(server, chat(server, api_key="its-own\n")) == "Bearer its-own"
    assert key_sent(server, resolve_model("ollama:qwen3")) is None


def test_a_server_that_only_dotenv_names_gets_only_its_key(server, account):
    Path(".env").write_text(f"OPENAI_BASE_URL={server.url}\n")
    assert "which only .env names" in str(error_of(OpenAIChat()))
    assert server.requests == []
    for key in ("saved-key", "${OPENAI_API_KEY}"):
        Path(".env").write_text(f"OPENAI_BASE_URL={server.url}\nOPENAI_API_KEY={key}")
        assert key_sent(server, OpenAIChat()) == f"Bearer {key}"


def test_a_refused_key_says_where_it_came_from(server):
    server.then = error_response(401, "Incorrect API key.")
    Path(".env").write_text(f"OPENAI_BASE_URL={server.url}\nOPENAI_API_KEY=saved-key")
    assert str(error_of(OpenAIChat())) == (
        f"{server.url} refused the API key: Incorrect API key. Check OPENAI_API_KEY in .env."
    )
    assert "Pass api_key" in str(error_of(chat(server)))


KEY = "gsk/0123456789abcdef"


@pytest.mark.parametrize(
    "response",
    [
        error_response(401, f"Bad key {KEY}", code=KEY),
        error_response(400, "x" * 385 + KEY),
        Response(f'{{"error": "{KEY}"}}'.replace("/", "\\/"), 403),
        Response(f"<p>Bearer {KEY}</p>"),
        event_stream({"error": {"message": KEY}}),
        event_stream('{"' + KEY),
    ],
)
def test_an_echoed_key_shows_nowhere(server, caplog, response):
    caplog.set_level(logging.DEBUG)
    server.play(response)
    model = chat(server, api_key=KEY)
    error = error_of(model)
    assert "[redacted]" in str(error)
    assert (error.__cause__, error.__context__) == (None, None)
    assert "01234" not in f"{error!r} {vars(error)} {model!r}".replace(server.url, "")
    assert KEY not in caplog.text


@pytest.mark.parametrize("status", [200, 401])
@pytest.mark.parametrize("way", ["url", "environment", "client", "sync client"])
def test_any_credentials_that_a_server_echoes_are_hidden(server, monkeypatch, caplog, way, status):
    caplog.set_level(logging.INFO)
    secret = f"pass-{status}-{len(way)}"
    headers = {"Authorization": f"Token {secret}"}
    if way == "url":
        model = OpenAIChat(base_url=server.url.replace("://", f"://me:{secret}@"))
    elif way == "environment":
        monkeypatch.setenv("OPENAI_BASE_URL", server.url)
        monkeypatch.setenv("OPENAI_CUSTOM_HEADERS", f"Authorization: Token {secret}")
        model = OpenAIChat(api_key="unused")
    else:
        kind = openai.AsyncOpenAI if way == "client" else openai.OpenAI
        model = OpenAIChat(client=kind(base_url=server.url, api_key="k", default_headers=headers))
    server.then = lambda sent: error_response(status, sent.headers["authorization"].split()[1])
    assert ": [redacted]." in str(error_of(model))
    assert secret not in caplog.text


@pytest.mark.parametrize("key", ["first-half\nsecond-half", "“quoted-half”"])
def test_a_key_that_no_header_can_hold(server, key):
    error = error_of(chat(server, api_key=key))
    assert "Copy the key again" in str(error)
    assert "half" not in str(error)


def test_a_password_in_the_url_is_not_shown(server):
    model = OpenAIChat("m", base_url=server.url.replace("://", "://me:hunter2@"))
    assert repr(model) == f"OpenAIChat('m', base_url='{server.url}')"
    assert str(error_of(model)).startswith(f"{server.url} answered 400")


@pytest.mark.parametrize(
    "line", ['OPENAI_BASE_URL="{}', "OPENAI_BASE_URL: {}", "set OPENAI_BASE_URL={}"]
)
def test_a_mistyped_server_in_dotenv_is_not_taken_for_openai(server, line):
    Path(".env").write_text(f"{line.format(server.url)}\nOPENAI_API_KEY=saved-key\n")
    with pytest.raises(ModelError, match="Write it as OPENAI_BASE_URL=value"):
        configured_url(OPENAI)


def test_another_programs_malformed_line_in_dotenv_is_skipped(server):
    Path(".env").write_text(f"source other.sh\nOPENAI_BASE_URL={server.url}\n")
    assert configured_url(OPENAI) == server.url


def test_the_name_of_an_authentication_scheme_is_no_secret(server):
    headers = {"Authorization": "Negotiate ticket-12345"}
    client = openai.AsyncOpenAI(base_url=server.url, api_key="k", default_headers=headers)
    server.then = error_response(400, "Negotiate with ticket-12345")
    assert "Negotiate with [redacted]" in str(error_of(OpenAIChat(client=client)))
