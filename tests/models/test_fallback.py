from decimal import Decimal

import pytest
from tenacity import Retrying, stop_after_attempt

from agentgraph import Agent, ModelError, Usage
from agentgraph.models import Anthropic, Fallback, Price
from agentgraph.testing import ScriptedModel, ScriptError, explore
from tests.loopback import Response
from tests.models.asking import ask, error_of, streamed_or_not
from tests.models.strict.api import Say


def add(a: int, b: int) -> int:
    """Add."""
    return a + b


@streamed_or_not
@pytest.mark.parametrize("status", [402, 429, 500, 529])
def test_it_goes_on_after_the_retries(claude, google, status, stream, caplog):
    claude.server.then = claude.error(status, "Not now.")
    model = Fallback(claude.model(retry=Retrying(stop=stop_after_attempt(2))), google.model())
    assert ask(model, stream=stream).model == google.name
    assert len(claude.server.requests) == (1 if status == 402 else 2)
    assert "Not now" in caplog.text


@pytest.mark.parametrize("status", [400, 401, 403, 404, 413, 422])
def test_a_mistake_of_the_callers_is_not_hidden(api, status):
    api.server.then, spare = api.error(status, "Wrong."), ScriptedModel("ok")
    assert error_of(Fallback(api.model(), spare)).status == status
    assert spare.requests == []


def test_nor_is_a_missing_key_or_a_bug():
    assert "no API key" in str(error_of(Fallback(Anthropic("m"), ScriptedModel("ok"))))
    with pytest.raises(KeyError):
        ask(Fallback(ScriptedModel([KeyError]), ScriptedModel("ok")))


def test_two_models_never_share_a_stream(api):
    api.otherwise = Say("A text of some length.")
    api.server.then = lambda request: Response(api(request).body[:5])
    pieces, spare = [], ScriptedModel("Other words.")
    assert "early" in str(error_of(Fallback(api.model(), spare), on_text=pieces.append))
    assert pieces and spare.requests == []


def test_when_all_fail_the_error_has_each_reason():
    down = [
        ScriptedModel([ModelError(why, status=503, retryable=True)]) for why in ("One.", "Two.")
    ]
    error = error_of(Fallback(down[0], Fallback(down[1])))
    assert "One." in str(error) and "Two." in str(error) and error.retryable


def test_the_journal_says_who_answered_each_turn(claude, google):
    call = Say(calls=[("add", {"a": 1, "b": 2})], thinking="Hm.")
    claude.server.play(claude, claude.error(529, "Overloaded."))
    claude.play(call)
    google.play(call)
    run = Agent(Fallback(claude.model(), google.model()), tools=[add], display="off").run("Add.")
    stored = run.store.load(run.id)
    replies = [e.result for step in stored.steps for e in step.effects if e.name == "model"]
    assert [reply["model"] for reply in replies] == [claude.name, google.name, claude.name]
    tokens = {name: usage.total_tokens for name, usage in stored.usage_by_model.items()}
    assert tokens == {claude.name: 2100, google.name: 1050}
    assert stored.cost == sum(Decimal(reply["cost"]) for reply in replies)
    assert (claude.heard[-1].thoughts, claude.refusals, google.refusals) == (1, [], [])


def test_a_model_of_your_own_is_named_and_priced():
    own = ScriptedModel("ok", usage=Usage(1_000_000), price=Price(2, 0))
    reply = ask(Fallback(ScriptedModel([ModelError("Down.", retryable=True)]), own))
    assert (reply.model, reply.cost) == ("scripted", 2)


def test_strings_are_resolved_at_once():
    assert repr(Fallback("anthropic:a", "gemini:b")) == "Fallback(Anthropic('a'), Gemini('b'))"
    with pytest.raises(ModelError, match="Unknown model"):
        Fallback("anthropic:a", "nonsense")


def of_a_subclass(model):
    model.__class__ = type("Ours", (type(model),), {"__module__": __name__})
    return model


@pytest.mark.parametrize("wrap", [lambda model: model, Fallback, of_a_subclass])
def test_explore_calls_no_real_model(api, wrap):
    with pytest.raises(ScriptError, match="would call a real model"):
        explore(
            Agent(wrap(api.model())), "Hello", make_deps=lambda: None, invariant=lambda *_: None
        )
    assert api.server.requests == []


@pytest.mark.parametrize("status", [400, 503])
def test_blank_replies_are_paid_for_even_if_no_model_answers(status):
    blank = ScriptedModel(["", ""], usage=Usage(1_000_000), price=Price(2, 0))
    down = ScriptedModel([ModelError("Down.", status=status)])
    with pytest.raises(ModelError) as raised:
        Agent(Fallback(blank, down), display="off").run("Hello.")
    assert (raised.value.run.usage.total_tokens, raised.value.run.cost) == (2_000_000, 4)
