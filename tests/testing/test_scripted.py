import asyncio

import pytest

from agentgraph import ModelError, Usage
from agentgraph.models import Message, Request, ToolCall
from agentgraph.testing import ScriptedModel, ScriptError, call, raw_call

HELLO = Message(role="user", text="Hello")


def ask(model, *messages, **options):
    return asyncio.run(model.generate(Request(messages or [HELLO], **options)))


def test_plays_each_kind_of_line_and_keeps_the_requests():
    script = ["Hi", ["Adding.", call("add", a=1), raw_call("add", "{a")], ModelError("busy")]
    model = ScriptedModel(script, usage=Usage(2, 1))
    assert (reply := ask(model)).message.text == "Hi"
    assert reply.usage.total_tokens == 3
    assert ask(model).message.tool_calls == (
        ToolCall("call_1", "add", '{"a": 1}'),
        ToolCall("call_2", "add", "{a"),
    )
    with pytest.raises(ModelError, match="busy"):
        ask(model)
    with pytest.raises(ScriptError, match=r"it has 3 replies, and this is request 4.*'Hello'"):
        ask(model)
    assert [request.messages for request in model.requests] == [[HELLO]] * 4


def test_a_function_answers_every_request():
    model = ScriptedModel(lambda request: request.messages[-1].text.upper())
    assert [ask(model).message.text for _ in range(2)] == ["HELLO", "HELLO"]


def test_rejects_what_a_provider_would():
    unanswered = Message(role="assistant", tool_calls=(ToolCall("c", "add"),))
    with pytest.raises(ScriptError, match="the call 'c' has no result"):
        ask(ScriptedModel(["Hi"]), unanswered, HELLO)
    with pytest.raises(ScriptError, match="tool_choice is 'add'"):
        ask(ScriptedModel(["Hi"]), tool_choice="add")


def test_a_line_of_another_type_is_refused():
    with pytest.raises(ScriptError, match="cannot play 42"):
        ask(ScriptedModel([42]))
    with pytest.raises(ScriptError, match="cannot play <class 'str'>"):
        ask(ScriptedModel([str]))


def test_a_script_of_one_line_needs_no_list():
    assert ask(ScriptedModel("Hi")).message.text == "Hi"
    assert ask(ScriptedModel(call("add"))).message.tool_calls[0].name == "add"
    for error in (ModelError("busy"), TimeoutError):
        with pytest.raises((ModelError, TimeoutError)):
            ask(ScriptedModel(error))
