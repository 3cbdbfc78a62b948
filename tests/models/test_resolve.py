"""Model strings, and the choice that "auto" makes."""

from pathlib import Path

import pytest

from agentgraph.errors import ModelError
from agentgraph.models import (
    AutoModel,
    Fallback,
    LocalModel,
    OpenAIChat,
    OpenAIResponses,
    configured_model,
    default_model,
    resolve_model,
)


@pytest.mark.parametrize(
    ("string", "kind", "name"),
    [
        ("openai:ft:gpt-4.1:acme", OpenAIChat, "ft:gpt-4.1:acme"),
        ("openai-responses:gpt-5", OpenAIResponses, "gpt-5"),
        ("ollama:qwen3:4b", OpenAIChat, "qwen3:4b"),
        ("local:acme/tiny", LocalModel, "acme/tiny"),
    ],
)
def test_strings(string, kind, name):
    model = resolve_model(string)
    assert type(model) is kind
    assert name in model.name
    assert resolve_model(model) is model


@pytest.mark.parametrize(
    "bad", ["", "gpt-5", "openai:", "local:", "auto:x", "a:b", None, OpenAIChat]
)
def test_anything_else_lists_the_forms(bad):
    with pytest.raises(ModelError, match="openai:NAME, openai-responses:NAME, ollama:NAME, local"):
        resolve_model(bad)


@pytest.mark.parametrize(
    ("host", "url"),
    [
        ("", "http://127.0.0.1:11434/v1"),
        ("0.0.0.0", "http://127.0.0.1:11434/v1"),
        (":99", "http://127.0.0.1:99/v1"),
        ("[::1]", "http://[::1]:11434/v1"),
        ("localhost:99/", "http://localhost:99/v1"),
        ("https://localhost/ollama/v1/", "https://localhost/ollama/v1"),
    ],
)
def test_ollama_host(monkeypatch, host, url):
    monkeypatch.setenv("OLLAMA_HOST", host)
    assert repr(resolve_model("ollama:m")) == f"OpenAIChat('m', base_url='{url}')"


def test_a_bad_ollama_host(monkeypatch):
    monkeypatch.setenv("OLLAMA_HOST", "localhost:port")
    with pytest.raises(ModelError, match="OLLAMA_HOST is not an HTTP address"):
        resolve_model("ollama:m")


def test_auto_prefers_the_configured_model_then_a_key(monkeypatch):
    assert configured_model() is None
    assert default_model() == ("local", "no OPENAI_API_KEY was found")
    assert isinstance(resolve_model("auto"), LocalModel)

    Path(".env").write_text("OPENAI_API_KEY=saved-key\nAGENTGRAPH_MODEL=auto")
    assert default_model() == ("openai:gpt-4.1-mini", "OPENAI_API_KEY is set")

    Path(".env").write_text("OPENAI_API_KEY=saved-key\nAGENTGRAPH_MODEL=openai:saved")
    assert default_model() == ("openai:saved", "AGENTGRAPH_MODEL is set")

    monkeypatch.setenv("AGENTGRAPH_MODEL", "openai:exported")
    assert configured_model() == "openai:exported"
    assert resolve_model("auto").name == "exported"


def test_auto_passes_on_that_the_embedded_model_wants_an_example(monkeypatch):
    model = Fallback(AutoModel())
    for name, wanted in (("local", True), ("openai:gpt-4.1-mini", False)):
        monkeypatch.setenv("AGENTGRAPH_MODEL", name)
        assert model.wants_example is wanted
