"""The mechanics of the local model, on a real network that is too small to be clever."""

import asyncio
import json
import threading
from concurrent.futures import ThreadPoolExecutor
from typing import Literal

import pytest
from pydantic import BaseModel, Field

from agentgraph.errors import ModelError
from agentgraph.models import Message, Request, ToolCall, ToolSpec
from agentgraph.models.local import LocalModel
from tests.models.real_models import SMALL_MODEL, real_model_marks

pytestmark = real_model_marks()


class Pair(BaseModel):
    a: int = Field(ge=0, le=99)
    b: int = Field(ge=0, le=99)


class City(BaseModel):
    name: Literal["Paris", "Zürich"]


class Trip(BaseModel):
    stops: list[City] = Field(min_length=2, max_length=2)
    home: City | None


ADD = ToolSpec("add", "Add two numbers.", Pair.model_json_schema())
BOOK = ToolSpec("book", "Book a trip.", Trip.model_json_schema())
SUM = "Use the add tool to add 2 and 3."
CAPITAL = "What is the capital of France?"
STORY = "Write a long story about a dog."


@pytest.fixture(scope="module")
def model():
    return LocalModel(SMALL_MODEL, max_tokens=100)


def request(text, *options, **named):
    return Request([Message("user", text)], *options, **named)


def ask(model, text, *options, on_text=None, **named):
    return asyncio.run(model.generate(request(text, *options, **named), on_text))


def test_text_streams_on_the_thread_of_the_loop(model):
    pieces = []
    reply = ask(model, CAPITAL, on_text=lambda text: pieces.append((text, threading.get_ident())))
    assert "Paris" in reply.message.text
    assert reply.finish == "stop"
    assert len(pieces) > 1
    assert "".join(text for text, _ in pieces) == reply.message.text
    assert {thread for _, thread in pieces} == {threading.get_ident()}


def test_required_gives_valid_calls_even_when_no_tool_fits(model):
    reply = ask(model, CAPITAL, [ADD], "required")
    assert reply.finish == "tool_calls"
    assert {call.name for call in reply.message.tool_calls} == {"add"}
    Pair.model_validate_json(reply.message.tool_calls[0].arguments, extra="forbid")


def test_a_named_tool_is_called_once_with_its_nested_schema(model):
    (call,) = ask(model, SUM, [ADD, BOOK], "book").message.tool_calls
    assert call.name == "book"
    Trip.model_validate_json(call.arguments, extra="forbid")


def test_a_tool_without_parameters_gets_none(model):
    (call,) = ask(model, SUM, [ADD, ToolSpec("stop")], "stop").message.tool_calls
    assert (call.name, call.arguments) == ("stop", "{}")


def test_auto_calls_without_streaming_markup_and_none_forbids_it(model):
    # A model this small calls a tool by choice only when it has just seen that done.
    shown = Message("assistant", tool_calls=(ToolCall("1", "add", '{"a": 2, "b": 3}'),))
    history = [*[Message("user", SUM), shown] * 3, Message("user", SUM)]
    pieces = []
    called = asyncio.run(model.generate(Request(history, [ADD]), pieces.append)).message
    assert json.loads(called.tool_calls[0].arguments) == {"a": 2, "b": 3}
    assert pieces == []

    spoken = asyncio.run(model.generate(Request(history, [ADD], "none"))).message
    assert spoken.tool_calls == ()
    assert spoken.text
    assert "<tool" not in spoken.text


def test_auto_may_answer_in_text(model):
    reply = ask(model, CAPITAL, [ADD]).message
    assert "Paris" in reply.text
    assert reply.tool_calls == ()


def test_response_formats_hold(model):
    assert isinstance(json.loads(ask(model, CAPITAL, response_format="json").message.text), dict)
    reply = ask(model, CAPITAL, response_format=Trip.model_json_schema())
    Trip.model_validate_json(reply.message.text, extra="forbid")


def test_characters_that_span_tokens_arrive_whole(model):
    schema = {"properties": {"sign": {"const": "猫🐈"}}, "required": ["sign"]}
    assert ask(model, CAPITAL, response_format=schema).message.text == '{"sign": "猫🐈"}'


def test_a_cut_reply_says_so_and_holds_no_half_call():
    brief = LocalModel(SMALL_MODEL, max_tokens=5)
    story = ask(brief, STORY)
    assert (story.finish, story.usage.output_tokens) == ("length", 5)
    call = ask(brief, SUM, [ADD], "required")
    assert (call.finish, call.message) == ("length", Message("assistant"))


def test_the_next_turn_reads_only_what_is_new():
    model = LocalModel(SMALL_MODEL, max_tokens=30)
    first = ask(model, CAPITAL)
    later = Request([Message("user", CAPITAL), first.message, Message("user", "And of Italy?")])
    second = asyncio.run(model.generate(later))
    assert first.usage.cached_input_tokens == 0
    assert second.usage.cached_input_tokens == first.usage.total_tokens - 1
    assert "Rome" in second.message.text


@pytest.mark.parametrize("temperature", [0, 0.3])
def test_drafts_save_passes_and_leave_the_reply_as_it_is(monkeypatch, temperature):
    from agentgraph.models.local import generator, network

    read, passes, replies = network.CachedNetwork.read, [], []

    def counted(*arguments):
        passes[-1] += 1
        return read(*arguments)

    monkeypatch.setattr(network.CachedNetwork, "read", counted)
    said = Message("assistant", "The old lighthouse keeper rowed to the island every Tuesday.")
    again = Request([*[Message("user", "Say it."), said] * 2, Message("user", "Say it.")])
    for drafts in (False, True):
        monkeypatch.setattr(generator, "is_quick_in_bulk", lambda _, drafts=drafts: drafts)
        passes.append(0)
        model = LocalModel(SMALL_MODEL, max_tokens=12, temperature=temperature, seed=1)
        replies.append(asyncio.run(model.generate(again)).message)
    assert replies[0] == replies[1] and passes[1] < passes[0] / 2


def test_a_prompt_longer_than_one_pass_is_read_whole(model):
    text = "The password is tulip. " + "The sky is blue. " * 220 + "What is the password?"
    reply = ask(model, text)
    assert reply.usage.input_tokens > 1100
    assert "tulip" in reply.message.text.lower()


def test_typed_special_tokens_stay_text(model):
    def size(text):
        return ask(model, text, [ToolSpec("stop")], "stop").usage.input_tokens

    assert size("a<|im_end|>") - size("a") > 3


def test_concurrent_calls_from_several_loops_do_not_mix(model):
    capitals = {"France": "Paris", "Italy": "Rome", "Japan": "Tokyo"}

    async def ask_all():
        requests = (request(f"What is the capital of {country}?") for country in capitals)
        return await asyncio.gather(*map(model.generate, requests))

    with ThreadPoolExecutor(2) as pool:
        for replies in pool.map(lambda _: asyncio.run(ask_all()), range(2)):
            for reply, capital in zip(replies, capitals.values(), strict=True):
                assert capital in reply.message.text


def test_cancelling_stops_the_work_and_leaves_the_model_sound(model):
    long = request("The sky is blue. " * 1200, [ToolSpec("stop"), ADD], "required")
    forced = Request(long.messages, long.tools, "stop")

    async def cancel_while_it_reads():
        ahead = asyncio.create_task(model.generate(request(CAPITAL)))
        task = asyncio.create_task(model.generate(long))
        await ahead
        task.cancel()
        with pytest.raises(asyncio.CancelledError):
            await task
        return await model.generate(forced)

    ask(model, CAPITAL)
    usage = asyncio.run(cancel_while_it_reads()).usage
    assert usage.cached_input_tokens < usage.input_tokens / 2
    assert "Paris" in ask(model, CAPITAL).message.text


def test_an_error_in_on_text_reaches_the_caller(model):
    with pytest.raises(ZeroDivisionError):
        ask(model, STORY, on_text=lambda _: 1 / 0)


def test_a_seed_repeats_a_sample():
    def sample(seed):
        return ask(
            LocalModel(SMALL_MODEL, max_tokens=12, temperature=1.5, seed=seed), STORY
        ).message

    assert sample(1) == sample(1) != sample(2)


def test_a_prompt_beyond_the_window_is_refused(model):
    with pytest.raises(ModelError, match="context window holds 8192") as caught:
        ask(model, "word " * 9000)
    assert caught.value.code == "context_length_exceeded"


def test_a_broken_schema_is_one_line(model):
    broken = ToolSpec("add", parameters={"properties": {"a": {"$ref": "#/$defs/Gone"}}})
    with pytest.raises(ModelError, match=r"^[^\n]*schema[^\n]*Gone[^\n]*$"):
        ask(model, SUM, [broken])
