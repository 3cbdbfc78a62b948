"""`agentgraph check-model`, against the strict stand-ins with rules in the place of a model."""

import json

import pytest
from typer.testing import CliRunner

from agentgraph.cli.app import app
from tests.models.strict.api import KEY, Say


def obedient(heard):
    if heard.tools and not heard.results:
        return Say(calls=[("door_code", {"door": "north"})], thinking="Look it up.")
    if heard.format or "JSON" in heard.text:
        return Say('{"code": 4817}')
    kinds = {kind for kind, _ in heard.files}
    knows = "4817" in heard.text + "".join(heard.results) or "application/pdf" in kinds
    return Say("4817" if knows else "Red." if "image/png" in kinds else "1, 2, 3")


@pytest.fixture
def check(monkeypatch):
    def run(api, *options, key=KEY):
        for name, value in zip(api.settings, (key, api.base_url), strict=True):
            monkeypatch.setenv(name, value)
        return CliRunner().invoke(app, ["check-model", api.string, *options])

    return run


def test_a_model_that_does_it_all_passes(api, check):
    api.otherwise = obedient
    done = check(api)
    assert (done.exit_code, api.refusals) == (0, []), done.output
    assert "0 of 12 checks failed." in done.output and "tokens, $0.0" in done.output


def test_thinking_and_the_cache_are_reported(claude, check):
    claude.otherwise = obedient
    report = json.loads(check(claude, "--thinking", "1024", "--json").output)
    assert {each["outcome"] for each in report["checks"]} == {"ok"}
    assert claude.server.requests[0].json["thinking"]["budget_tokens"] == 1024


def test_a_model_that_makes_its_answers_up_fails(claude, check):
    claude.otherwise = Say("4817")
    done = check(claude)
    assert done.exit_code == 1
    assert "failed a round of tools: expected a tool call, and got '4817'" in done.output


def test_a_wrong_key_is_said_once(api, check):
    done = check(api, key="a-wrong-key-123")
    assert (done.exit_code, len(api.server.requests)) == (1, 1)
    assert "refused the API key" in done.output and "a-wrong-key" not in done.output
