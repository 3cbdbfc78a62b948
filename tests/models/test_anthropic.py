"""What only Claude has: its cache, its bound thinking and its own subset of JSON schema."""

import sys
from dataclasses import replace
from decimal import Decimal
from itertools import pairwise

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from tenacity import Retrying, stop_after_attempt

from agentgraph import Agent, Limits, ModelError, ReActAgent, Usage
from agentgraph.models import Anthropic, Fallback, Message, Price
from agentgraph.testing import ScriptedModel
from tests.loopback import Response, event, json_response
from tests.models.asking import (
    ADD,
    HELLO,
    NOW,
    ONCE,
    ask,
    calling,
    error_of,
    result,
    streamed_or_not,
)
from tests.models.strict.api import KEY, Say, sse
from tests.models.strict.claude import THINKING, events_of

CALL = Say(calls=[("page", {})], thinking="Next.")


def page() -> str:
    """A page."""
    return "word " * 800


def sent(api):
    return api.server.requests[-1].json


@streamed_or_not
@pytest.mark.parametrize(
    ("cache", "costs"),
    [(True, ("0.004425", "0.002355")), ("1h", ("0.00645", "0.00303")), (False, ("0.00375",) * 2)],
)
def test_cache_reads_and_writes_are_counted_and_priced(claude, cache, costs, stream):
    model, prompt = claude.model(cache=cache), [Message("system", "Be brief."), HELLO]
    replies = [ask(model, *prompt, stream=stream) for _ in range(2)]
    assert [reply.cost for reply in replies] == list(map(Decimal, costs))
    usage = replies[1].usage
    assert (usage.cached_input_tokens, usage.cache_write_tokens) == (
        (600, 300) if cache else (0, 0)
    )
    assert sent(claude)["system"][0].get("cache_control") == sent(claude).get("cache_control")


def test_only_the_turn_that_trims_misses_the_cache(claude):
    claude.play(*[CALL] * 20)
    agent = Agent(
        claude.model(), "Read.", [page], limits=Limits(context_tokens=8000), display="off"
    )
    trims = sum(step.edge == "trimmed" for step in agent.run("Read it all.").steps)
    misses = [heard for heard in claude.heard[1:] if not heard.cached]
    assert (len(misses), claude.refusals) == (trims, [])
    assert 2 <= trims <= 5
    assert all(b.thoughts == (a.thoughts + 1 if b.cached else 0) for a, b in pairwise(claude.heard))


def test_a_thinking_budget_gets_a_forced_choice_in_words_which_stay_in_the_history(claude):
    claude.play(Say("Plan.", thinking="Hm."), CALL, Say("End.", thinking="So."))
    claude.play(Say(calls=[("finalAnswer", {})], thinking="Yes."))
    ReActAgent(claude.model(thinking=2000), tools=[page], display="off").run("Read.")
    assert [heard.thoughts for heard in claude.heard] == [0, 1, 2, 3, 4]
    assert claude.heard[-1].text.count("Reply with a call to one of the tools.") == 2
    assert all(heard.cached for heard in claude.heard[1:]) and claude.refusals == []


def test_a_model_that_refuses_any_forced_choice_is_learnt(claude):
    claude.server.play(
        claude.error(400, 'tool_choice: type "tool" is not supported for this model')
    )
    ask(claude.model(), tools=[ADD, NOW], tool_choice="now")
    assert claude.heard[0].tools == ["add", "now"]
    assert claude.heard[0].text.endswith("Reply with a call to now.")


def test_a_budget_waits_for_the_end_of_a_round_that_began_without_thinking(claude):
    model, history = claude.model(thinking=2000), [HELLO, calling("a"), result("a")]
    for more, thinks in (([], False), ([HELLO], False), ([Message("assistant", "3"), HELLO], True)):
        ask(model, *history, *more, tools=[ADD])
        assert ("thinking" in sent(claude)) == thinks


def test_a_turn_that_replaces_one_with_calls_thinks_on_its_budget(claude):
    claude.play(CALL, Say("Read.", thinking="So."))
    agent = Agent(claude.model(thinking=2000), tools=[page], display="off")
    agent.run("Again.", thread="t", replace=agent.run("Read.", thread="t").id)
    assert "page(" in claude.heard[-1].results[0]
    assert ("thinking" in sent(claude), claude.refusals) == (True, [])


def test_any_edit_of_a_conversation_leaves_a_valid_request(claude):
    model = claude.model(thinking=1024)

    @settings(max_examples=25)
    @given(
        st.lists(st.sampled_from(["call", "say", "trim", "edit", "prompt", "tools"]), max_size=8)
    )
    def check(steps):
        turns, prompt, tools = [[HELLO]], "Be brief.", [ADD]
        for step in [*steps, "say"]:
            if step == "trim":
                del turns[1:2]
            elif step == "edit":
                turns[-1][0] = replace(turns[-1][0], text="Edited.")
            prompt += "!" * (step == "prompt")
            tools = [ADD, NOW][: 3 - len(tools)] if step == "tools" else tools
            claude.play(Say("Well.", [("add", {})] * (step == "call"), "Hm."))
            history = [message for turn in turns for message in turn]
            message = ask(model, Message("system", prompt), *history, tools=tools).message
            turns.append([message, *([result(call.id) for call in message.tool_calls] or [HELLO])])
        assert claude.refusals == []

    check()


@streamed_or_not
def test_blocks_go_back_in_their_order(claude, stream):
    blocks = [
        {"type": "thinking", "thinking": "", "signature": "one"},
        {"type": "text", "text": "<think>First. "},
        {"type": "redacted_thinking", "data": "two"},
        {"type": "tool_use", "id": "t1", "name": "add", "input": {"a": 1}},
        {"type": "text", "text": "Last."},
    ]
    claude.checks_signatures = False
    claude.server.play(json_response({"content": blocks, "stop_reason": "tool_use"}))
    model = claude.model()
    ask(model, HELLO, ask(model, tools=[ADD], stream=stream).message, result("t1"), tools=[ADD])
    assert sent(claude)["messages"][1]["content"] == blocks


def test_thinking_that_the_server_refuses_is_left_out_of_that_request_only(claude):
    claude.otherwise, model = Say("Hi.", thinking="Hm."), claude.model()
    history = [HELLO, ask(model).message, HELLO]
    claude.server.play(claude.error(400, "messages.1: Invalid `signature` in `thinking` block."))
    ask(model, *history)
    ask(model, *history)
    assert [heard.thoughts for heard in claude.heard] == [0, 0, 1]


@pytest.mark.parametrize("wanted", ["json", dict[str, int], dict, tuple[int, ...] | dict[str, int]])
def test_a_format_that_the_api_cannot_express_goes_in_words(claude, wanted):
    claude.play(Say('{"a": 1}'))
    assert Agent(claude.model(), response_format=wanted, display="off").run("Go.").output == {
        "a": 1
    }
    assert claude.heard[0].format is None and "only a JSON object" in claude.heard[0].text


@streamed_or_not
def test_other_stop_reasons(claude, stream):
    reasons = "model_context_window_exceeded", "refusal", "schema_enforcement_failed"
    claude.play(*(Say(calls=[("add", {})], finish=reason) for reason in reasons))
    replies = [ask(claude.model(), stream=stream) for _ in range(2)]
    assert [reply.finish for reply in replies] == ["context_window", "refusal"]
    assert replies[1].message.tool_calls == ()
    assert error_of(claude.model(), stream=stream).retryable


@pytest.mark.parametrize("thinking", [True, False, 2000])
@pytest.mark.parametrize("is_named", [True, False], ids=["known", "learnt"])
def test_thinking_works_on_every_model(claude, thinking, is_named):
    for claude.plays in THINKING:
        model = claude.model(f"claude-{claude.plays}" if is_named else "ours", thinking=thinking)
        ask(model, tools=[ADD], tool_choice="required")
        refusals = len(claude.refusals)
        ask(model, tools=[ADD], tool_choice="required")
        assert len(claude.refusals) == (0 if is_named else refusals)
        kind = sent(claude).get("thinking", {}).get("type")
        assert (kind in ("enabled", "adaptive")) == bool(thinking)
        assert kind or sent(claude)["output_config"] == {"effort": "low"}


@pytest.mark.parametrize(
    ("name", "kind"),
    [
        ("us.anthropic.claude-sonnet-4-5-20250929-v1:0", "enabled"),
        ("claude-opus-4@20250514", "enabled"),
        ("claude-3-7-sonnet-latest", "enabled"),
        ("global.anthropic.claude-opus-4-6-v1", "adaptive"),
        ("claude-opus-9", "adaptive"),
    ],
)
def test_a_model_is_known_by_its_name_in_a_cloud(claude, name, kind):
    ask(claude.model(name, thinking=True))
    assert sent(claude)["thinking"]["type"] == kind


def test_a_limit_with_no_room_for_a_budget_is_named(claude):
    assert "Raise max_tokens" in str(error_of(claude.model(thinking=True, max_tokens=1024)))


SEARCH = {"type": "server_tool_use", "id": "srvtoolu_1", "name": "web_search", "input": {"q": "a"}}
FOUND = {"type": "web_search_tool_result", "tool_use_id": "srvtoolu_1", "content": []}
THOUGHT = {"type": "thinking", "thinking": "Hm.", "signature": "one"}


def part(reason, *blocks, **more):
    usage = {"input_tokens": 1000, "output_tokens": 100}
    whole = {"content": blocks, "stop_reason": reason, "usage": usage, **more}
    return lambda request: (
        sse(events_of(whole)) if request.json.get("stream") else json_response(whole)
    )


@streamed_or_not
def test_a_paused_turn_goes_on_and_each_part_is_retried_and_paid_for(claude, stream):
    first = [THOUGHT, {"type": "text", "text": "Looking. "}, SEARCH]
    last = [FOUND, {"type": "text", "text": "Noon."}]
    claude.server.play(part("pause_turn", *first), claude.error(529, "Busy."))
    claude.server.play(part("end_turn", *last), part("end_turn", *last))
    model = claude.model(retry=Retrying(stop=stop_after_attempt(2)))
    reply = ask(model, stream=stream)
    assert sent(claude)["messages"][1:] == [{"role": "assistant", "content": first}]
    assert (reply.message.text, reply.finish) == ("Looking. Noon.", "stop")
    assert (reply.usage.output_tokens, reply.cost) == (200, Decimal("0.009"))
    ask(model, HELLO, reply.message, HELLO)
    assert sent(claude)["messages"][1]["content"] == first + last


def test_a_turn_that_pauses_for_ever_fails_with_its_bill(claude):
    claude.server.then = part("pause_turn", SEARCH, container={"id": "box"})
    with pytest.raises(ModelError, match="paused its reply 20 times") as caught:
        Agent(claude.model(), display="off").run("Go.")
    assert (caught.value.run.usage.output_tokens, sent(claude)["container"]) == (2000, "box")


@pytest.mark.parametrize("spare", ["Noon.", ModelError("Down.", status=503), None])
def test_a_paused_part_is_paid_for_though_its_model_is_passed_over(claude, spare):
    claude.server.play(part("pause_turn", SEARCH))
    claude.server.then = claude.error(529, "Busy.")
    spares = [ScriptedModel([spare], usage=Usage(7), price=Price(0, 0))] if spare else []
    model = Fallback(claude.model(retry=Retrying(stop=stop_after_attempt(1))), *spares)
    try:
        run = Agent(model, display="off").run("Go.")
    except ModelError as error:
        run = error.run
    assert (run.usage.total_tokens, run.cost) == (1100 + 7 * (spare == "Noon."), Decimal("0.0045"))


def test_bedrock_gets_its_own_version_and_a_mark_on_the_last_block(claude):
    client = sys.modules["anthropic"].AnthropicBedrock(
        base_url=claude.root, aws_region="r", api_key=KEY
    )
    claude.server.then = part("end_turn", THOUGHT, {"type": "text", "text": "Hi."})
    model = Anthropic("us.anthropic.claude-sonnet-4-5-20250929-v1:0", client=client)
    ask(model, HELLO, ask(model).message, HELLO)
    body = sent(claude)
    assert (body["anthropic_version"], "cache_control" in body) == ("bedrock-2023-05-31", False)
    assert ["cache_control" in m["content"][-1] for m in body["messages"]] == [False, False, True]
    assert body["messages"][1]["content"][0] == THOUGHT  # the mark's move is no edit


def test_a_server_that_takes_no_mark_at_all_gets_none(claude):
    refusal = claude.error(400, "cache_control: Extra inputs are not permitted")
    claude.server.then = lambda request: refusal if b"cache_control" in request.body else claude
    assert ask(claude.model(), Message("system", "Be brief."), HELLO).message.text == "ok"


def test_errors_have_their_types_as_codes(claude):
    overloaded = {"type": "error", "error": {"type": "overloaded_error", "message": "Overloaded"}}
    claude.server.play(Response([event(overloaded)]))
    claude.server.play(claude.error(400, "Your credit balance is too low to access the API."))
    errors = [error_of(claude.model(), stream=True) for _ in range(2)]
    assert [(e.code, e.retryable) for e in errors] == [
        ("overloaded_error", True),
        ("insufficient_quota", False),
    ]


def test_options(claude):
    options = {"thinking": True, "reasoning_effort": "low", "max_tokens": 64_000}
    ask(claude.model("claude-sonnet-4-6", base_url=claude.server.url, **options))
    body = sent(claude)
    assert (body["thinking"]["type"], body["output_config"]) == ("adaptive", {"effort": "low"})
    assert (body["max_tokens"], body["stream"]) == (64_000, True)


@pytest.mark.parametrize(
    "options",
    [
        {"seed": 1},
        {"temperature": 0},
        {"cache": "1d"},
        {"thinking": 10},
        {"thinking": "on"},
        {"thinking": 2000, "max_tokens": 2000},
    ],
)
def test_bad_options_are_refused_at_once(options):
    with pytest.raises(ModelError, match=next(iter(options))):
        Anthropic("m", **options)


@streamed_or_not
@pytest.mark.parametrize("kind", ["Anthropic", "AsyncAnthropic"])
def test_a_ready_made_client(claude, kind, stream):
    client = getattr(sys.modules["anthropic"], kind)(base_url=claude.root, api_key=KEY)
    model = Anthropic(claude.name, client=client, retry=ONCE)
    assert [ask(model, stream=stream).message.text for _ in range(2)] == ["ok", "ok"]
    claude.server.play(claude.error(529, f"Busy, {KEY}"))
    assert "Busy, [redacted]" in str(error_of(model, stream=stream))
    assert len(claude.server.requests) == 3


@pytest.mark.parametrize(
    ("kind", "options", "path"),
    [
        (
            "AsyncAnthropicVertex",
            {"project_id": "p", "region": "r", "access_token": KEY},
            ":streamRawPredict",
        ),
        ("AsyncAnthropicBedrock", {"aws_region": "r", "api_key": KEY}, "/model/m/invoke"),
    ],
)
def test_a_clouds_client_routes_the_request(claude, kind, options, path):
    claude.server.play(json_response({"content": [{"type": "text", "text": "ok"}]}))
    client = getattr(sys.modules["anthropic"], kind)(base_url=claude.root, **options)
    assert ask(Anthropic("m", client=client, retry=ONCE), stream=True).message.text == "ok"
    assert claude.server.requests[0].path.endswith(path)


def test_without_the_extra_the_error_says_how_to_get_it(server, monkeypatch):
    monkeypatch.setitem(sys.modules, "anthropic", None)
    assert "needs the anthropic extra. Run: " in str(error_of(Anthropic("m", base_url=server.url)))
