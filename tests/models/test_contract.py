"""What every hosted model does, each against a strict stand-in for its API."""

import json
import logging
import time
from dataclasses import replace
from decimal import Decimal
from enum import Enum
from typing import Literal

import pytest
from pydantic import BaseModel, Field
from tenacity import Retrying, stop_after_attempt

from agentgraph import Agent, Limits, ReActAgent, open_store, tool
from agentgraph.models import Document, Image, Message, Price, ToolCall, resolve_model
from tests.loopback import Loopback, Response
from tests.models.asking import ADD, HELLO, NOW, ask, calling, error_of, result, streamed_or_not
from tests.models.strict.api import KEY, Say

THRICE = Retrying(stop=stop_after_attempt(3))
PDF = Document.from_bytes(b"%PDF-1.4 a page", "a.pdf")
PNG = Image.from_bytes(b"pixels")
FILES = [("application/pdf", PDF.url.partition(",")[2]), ("image/png", PNG.url.partition(",")[2])]


def add(a: int, b: int) -> int:
    """Add."""
    return a + b


class Total(BaseModel):
    kind: Literal["sum"] = "sum"
    value: int = Field(ge=0)
    note: str = Field("", max_length=20, pattern="^[a-z]*$")


def agent_on(model, tools=(add,), kind=Agent, **options):
    return kind(model, "Be brief.", tools, display="off", **options)


@streamed_or_not
def test_text_thinking_and_usage(api, stream):
    api.play(Say("Grüße 🙂 to you", thinking="A greeting."))
    reply = ask(api.model(price=Price(2, 10)), Message("system", "Be brief."), HELLO, stream=stream)
    assert (reply.message.text, reply.message.reasoning) == ("Grüße 🙂 to you", "A greeting.")
    assert (reply.usage.input_tokens, reply.usage.output_tokens) == (1000, 50)
    assert (reply.finish, reply.model, reply.cost) == ("stop", api.name, Decimal("0.0025"))
    assert api.heard[0].texts == ["Be brief.", "Hello"]


@streamed_or_not
def test_parallel_calls_and_their_thinking_go_back(api, stream):
    both = (("add", {"a": 1}), ("now", {}))
    api.play(Say("Both.", both, "First this."), Say("Done.", thinking="Then that."))
    model = api.model()
    reply = ask(model, tools=[ADD, NOW], stream=stream)
    calls = reply.message.tool_calls
    assert tuple((call.name, json.loads(call.arguments)) for call in calls) == both
    assert reply.finish == "tool_calls"
    history = [
        HELLO,
        reply.message,
        result(calls[1].id, "late", is_error=True),
        result(calls[0].id),
    ]
    answer = ask(model, *history, tools=[ADD, NOW], stream=stream)
    ask(model, *history, answer.message, HELLO, tools=[ADD, NOW])
    assert sorted(api.heard[1].results) == ["3", "late"]
    assert ([heard.thoughts for heard in api.heard], api.refusals) == ([0, 1, 2], [])


@pytest.mark.parametrize("choice", ["auto", "none", "required", "now"])
def test_tool_choice(api, choice):
    ask(api.model(), tools=[ADD, NOW], tool_choice=choice)
    assert (api.heard[0].choice, api.heard[0].tools) == (choice, ["add", "now"])


def test_a_choice_that_names_no_tool_is_not_sent(api):
    assert "matches none" in str(error_of(api.model(), tools=[ADD], tool_choice="now"))
    assert api.server.requests == []


def test_structured_output(api):
    api.play(Say('{"value": 3}'))
    assert agent_on(api.model(), (), response_format=Total).run("1+2?").output == Total(value=3)
    assert (api.heard[0].format["required"], api.refusals) == (["value"], [])


@pytest.mark.parametrize("first_try", ['{"value": 3}', "It is 3.", '{"sum": 3}'])
def test_tools_with_structured_output(api, first_try):
    api.play(Say(calls=[("add", {"a": 1, "b": 2})]), Say(first_try), Say('{"value": 3}'))
    run = agent_on(api.model(), response_format=Total).run("1+2?")
    assert (run.output, api.heard[1].results, api.refusals) == (Total(value=3), ["3"], [])
    assert (
        run.usage.input_tokens == 1000 * len(api.heard) == (2000 if "value" in first_try else 3000)
    )


def test_react_with_structured_output(api):
    calls = [("add", {"a": 1, "b": 2})], [("finalAnswer", {})]
    for call in calls:
        api.play(Say("A plan.", thinking="Hm."), Say(calls=call, thinking="So."))
    api.play(Say('{"value": 3}'))
    run = agent_on(api.model(), kind=ReActAgent, response_format=Total).run("1+2?")
    assert (run.output, api.heard[3].thoughts, api.refusals) == (Total(value=3), 3, [])


def test_awkward_tool_schemas(api):
    class Tree(BaseModel):
        below: list["Tree"]

    def draw(at: tuple[float, str], unit: Enum("Unit", "mm cm"), tree: Tree, any: list) -> str:
        """Draw."""

    either = {"type": "object", "oneOf": [{"properties": {"id": {}}}, {"properties": {"name": {}}}]}
    agent_on(api.model(), [draw, tool(lambda **_: "", name="find", parameters=either)]).run("Go.")
    assert (api.heard[0].tools, api.refusals) == (["draw", "find"], [])


def test_images_and_documents_in_a_query_and_in_a_result(api):
    files = {"images": (PNG,), "documents": (PDF, Document(name="a.txt", text="Plain words."))}
    ask(api.model(), replace(HELLO, **files))
    ask(api.model(), HELLO, calling("a", "b"), result("a", "", **files), result("b"), tools=[ADD])
    for heard in api.heard:
        assert sorted(heard.files) == FILES
        assert "Plain words." in heard.text + "".join(heard.results)


@pytest.mark.parametrize(
    "history",
    [
        [Message("system", "Only this.")],
        [Message("user"), Message("assistant", " "), HELLO],
        [Message("assistant", "Welcome."), HELLO, Message("system", "Later."), HELLO],
        [HELLO, Message("assistant", "It is")],
        [calling("a"), result("a", ""), calling("a"), result("a", "", is_error=True)],
        [HELLO, calling("a b"), HELLO, result("a b")],
        [HELLO, Message("assistant", "", (ToolCall("a", "no such", "{broken"),)), result("a")],
    ],
)
@pytest.mark.parametrize("tools", [(), (ADD,)], ids=["no tools", "tools"])
def test_odd_histories_are_accepted(api, history, tools):
    assert (ask(api.model(), *history, tools=tools).message.text, api.refusals) == ("ok", [])


def test_a_conversation_can_change_provider_at_any_turn(api, other_api):
    class Alternating:
        async def generate(self, request, on_text=None):
            turn = len(api.heard) + len(other_api.heard)
            return await models[turn % 2].generate(request, on_text)

    models = api.model(), other_api.model()
    two = [("add", {"a": 1, "b": 2}), ("add", {"a": 3, "b": 4})]
    for each in (api, other_api):
        each.play(
            Say("Adding.", two, "Hm."),
            Say(calls=two, thinking="More."),
            Say("Done.", thinking="So."),
        )
    agent = agent_on(Alternating())
    agent.run("Add.", images=[PNG], documents=[PDF])
    assert agent.run("Thanks.").output == "Done."
    assert (api.refusals, other_api.refusals) == ([], [])
    assert other_api.heard[-1].results == ["3", "7"] * 4
    assert (api.heard[-1].thoughts, other_api.heard[-1].thoughts) == (2, 2)  # only their own


def test_a_fork_goes_on_with_another_provider(api, other_api):
    api.play(Say(calls=[("add", {"a": 1, "b": 2})], thinking="Hm."))
    agent = agent_on(api.model())
    run = agent.run("Add.")
    agent.model = other_api.model()
    fork = agent.fork(run, at=run.path.index("observe"))
    assert (fork.output, list(fork.usage_by_model)) == ("ok", [other_api.name])
    assert (other_api.heard[0].results, other_api.heard[0].thoughts) == (["3"], 0)


@pytest.mark.parametrize("has_tools", [False, True])
def test_the_note_on_a_replaced_turn_is_accepted(api, has_tools):
    adding = Say(calls=[("add", {"a": 1, "b": 2})], thinking="Hm.")
    api.play(adding, Say("3."), *[Say(calls=[("now", {})], thinking="So.")] * has_tools)
    now = tool(lambda: "noon", name="now", read_only=True)
    with open_store() as store:
        first = agent_on(api.model(), name="sums").run("Add.", thread="t", store=store)
        agent = agent_on(api.model(), [now] * has_tools, name="sums")
        assert agent.run("No.", thread="t", store=store, replace=first.id).output == "ok"
        assert agent.run("Bye.", thread="t", store=store).output == "ok"
    assert ("add(" in api.heard[2].results[0], api.refusals) == (True, [])


def test_a_trimmed_history_is_accepted_and_keeps_later_thinking(api):
    def page() -> str:
        """A page."""
        return "word " * 800

    api.play(*[Say(calls=[("page", {})], thinking="Next.")] * 14)
    run = agent_on(api.model(), [page], limits=Limits(context_tokens=8000)).run("Read. " * 600)
    assert any(step.edge == "trimmed" for step in run.steps)
    assert (run.output, api.refusals) == ("ok", [])
    assert any(heard.thoughts for heard in api.heard if "left out" in heard.text)


@streamed_or_not
def test_replies_that_are_cut_short(api, stream):
    api.play(Say("It", finish="length"), Say(finish="blocked"))
    assert ask(api.model(), stream=stream).finish == "length"
    assert ask(api.model(), stream=stream).finish in ("content_filter", "refusal")


@streamed_or_not
@pytest.mark.parametrize(("status", "tries"), [(400, 1), (404, 1), (429, 3), (500, 3), (529, 3)])
def test_errors_are_named_and_retried_if_they_may_pass(api, status, tries, stream):
    api.server.then = api.error(status, "The reason.")
    error = error_of(api.model(retry=THRICE), stream=stream)
    assert f"answered {status}: The reason." in str(error)
    assert (error.status, error.retryable, len(api.server.requests)) == (status, tries > 1, tries)


def test_the_server_has_the_last_word_on_retries(api):
    api.server.play(api.error(400, "Again.", {"x-should-retry": "true"}))
    api.server.play(api.error(500, "Never.", {"x-should-retry": "false"}))
    api.server.play(api.error(429, "Later.", {"retry-after": "999"}))
    assert "Never" in str(error_of(api.model(retry=THRICE)))
    assert "wait 999 seconds" in str(error_of(api.model(retry=THRICE)))


def test_a_prompt_that_is_too_long_has_one_code(api):
    api.server.play(api.error(400, api.too_long))
    assert error_of(api.model()).code == "context_length_exceeded"


def test_a_refused_key_is_named_and_not_shown(api):
    error = error_of(api.model(api_key="a-wrong-key-123"))
    assert "refused the API key" in str(error) and "a-wrong-key" not in str(error)
    assert (error.status, error.__cause__, error.__context__) == (401, None, None)


def test_a_string_finds_its_key_and_server_in_the_environment_or_dotenv(api, monkeypatch, tmp_path):
    key, url = api.settings
    monkeypatch.setenv(url, api.base_url)
    assert f"Set {key}" in str(error_of(resolve_model(api.string)))
    (tmp_path / ".env").write_text(f'\ufeff{key}="{KEY}"\r\n', encoding="utf-8")
    assert ask(resolve_model(api.string)).message.text == "ok"


def test_the_environments_key_goes_to_no_other_server(api, monkeypatch, tmp_path):
    key, url = api.settings
    for name in (key, "ANTHROPIC_AUTH_TOKEN", "GOOGLE_API_KEY"):
        monkeypatch.setenv(name, KEY)
    for name in ("ANTHROPIC", "OPENAI"):
        monkeypatch.setenv(f"{name}_CUSTOM_HEADERS", f"X-Gateway: {KEY}")
    assert f"Pass api_key: {key} is not sent" in str(error_of(api.model(api_key=None)))
    assert "key" not in " ".join(api.server.requests[0].headers.values())
    (tmp_path / ".env").write_text(f"{url}={api.base_url}")
    assert "which only .env names" in str(error_of(resolve_model(api.string)))


@pytest.mark.parametrize("name", ["authorization", "Authorization", "AUTHORIZATION"])
def test_the_environments_headers_never_replace_a_servers_own_key(api, monkeypatch, name):
    for sdk in ("ANTHROPIC", "OPENAI"):
        monkeypatch.setenv(f"{sdk}_CUSTOM_HEADERS", f"{name}: private\nUser-Agent: private")
    ask(api.model())
    error_of(api.model(api_key=None))
    assert "private" not in str([request.headers for request in api.server.requests])


def test_a_request_tells_nothing_of_this_machine_and_logs_no_key(api, caplog):
    caplog.set_level(logging.DEBUG)
    ask(api.model())
    ask(api.model(), stream=True)
    names = {name for request in api.server.requests for name in request.headers}
    assert not [name for name in names if name.startswith(("x-stainless", "trace"))]
    api.server.play(api.error(400, "No."))
    error_of(api.model(base_url=api.base_url.replace("://", "://me:the-password@")))
    assert KEY not in caplog.text and "the-password" not in caplog.text


def test_a_redirect_takes_no_key_along(api):
    with Loopback() as elsewhere:
        api.server.then = Response(status=307, headers={"Location": elsewhere.url})
        error_of(api.model())
        assert KEY not in str([request.headers for request in elsewhere.requests])


@pytest.mark.parametrize("filler", ["own", ": comment\n\n", "\n"])
def test_keep_alives_do_not_hold_off_the_timeout(api, filler):
    def endless():
        while True:
            time.sleep(0.01)
            yield api.keep_alive if filler == "own" else filler

    api.server.play(Response(endless(), content_type="text/event-stream"))
    assert "did not answer in time" in str(error_of(api.model(timeout=0.2), stream=True))


def test_a_slow_stream_that_makes_progress_does_not_time_out(api):
    def slowly(pieces):
        for piece in pieces:
            time.sleep(0.02)
            yield from (api.keep_alive, piece)

    api.play(Say("word " * 32))
    api.server.play(lambda request: Response(slowly(api(request).body)))
    assert ask(api.model(timeout=0.5), stream=True).message.text == "word " * 32


def test_a_stream_that_ends_early_is_retried_only_before_its_text(api):
    api.otherwise = Say("A text of some length.")
    api.server.play(Response([api.keep_alive, "data: [DONE]\n\n"]))
    assert ask(api.model(retry=THRICE), stream=True).message.text == api.otherwise.text
    api.server.play(lambda request: Response(api(request).body[:5]))
    assert "ended its reply early" in str(error_of(api.model(retry=THRICE), stream=True))
    assert len(api.server.requests) == 3


@pytest.mark.parametrize("body", ["<html>Log in</html>", '{"hello": 1}', '{"cut": ', ""])
def test_something_else_with_status_200_is_no_reply(api, body):
    api.server.play(Response(body))
    assert str(error_of(api.model())).startswith(api.root)


def test_extra_body_is_merged(api):
    api.server.play(api.error(400, "No."))
    error_of(api.model(extra_body={"top_k": 3, "tools": [{"own": 1}]}), tools=[ADD])
    body = api.server.requests[0].json
    assert (body["top_k"], len(body["tools"]), body["tools"][1]) == (3, 2, {"own": 1})


def test_a_tool_can_return_documents(api):
    def fetch() -> list:
        """Fetch."""
        return [
            "Two files.",
            PDF,
            Document(name="a.txt", text=f"The key is {KEY}." + " word" * 999),
        ]

    api.play(Say(calls=[("fetch", {})]))
    run = agent_on(api.model(), [fetch], limits=Limits(result_characters=200)).run("Fetch.")
    assert (api.heard[1].files, api.refusals) == (FILES[:1], [])
    assert "The key is [redacted]" in api.heard[1].results[0] and len(api.heard[1].results[0]) < 300
    assert KEY not in repr(run.events)
