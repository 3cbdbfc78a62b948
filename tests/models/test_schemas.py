"""Schemas in the shapes that servers take, and tools together with a format."""

import pytest
from hypothesis import given
from hypothesis import strategies as st
from jsonschema import Draft202012Validator
from pydantic import TypeAdapter

from agentgraph.models import ToolSpec
from agentgraph.models.schemas import portable
from tests.loopback import chunk, completion, error_response, event_stream
from tests.models.asking import ADD, HELLO, NOW, ask, chat, error_of, streamed_or_not

TYPES = st.recursive(
    st.sampled_from([int, str, bool, list]),
    lambda inner: st.one_of(
        st.builds(lambda a: list[a], inner),
        st.builds(lambda a, b: tuple[a, b], inner, inner),
        st.builds(lambda a, b: a | b, inner, inner),
    ),
    max_leaves=4,
)
VALUES = st.recursive(st.sampled_from([1, "a", True]), lambda inner: st.lists(inner, max_size=2))


def parameters(server, schema):
    server.then = completion("ok")
    ask(chat(server), tools=[ToolSpec("f", "", schema)])
    return server.requests[0].json["tools"][0]["function"]["parameters"]


@given(TYPES, VALUES)
def test_a_portable_schema_allows_the_same_values(kind, value):
    schema = {
        "properties": {"x": {"$ref": "#/$defs/X"}},
        "$defs": {"X": TypeAdapter(kind).json_schema()},
    }
    before, after = (
        Draft202012Validator(s).is_valid({"x": value}) for s in (schema, portable(schema))
    )
    assert before == after


def test_references_are_written_out_for_ollama(server):
    properties = {"unit": {"$ref": "#/$defs/U", "description": "A unit."}, "const": {"const": 1}}
    sent = parameters(server, {"properties": properties, "$defs": {"U": {"enum": ["mm"]}}})
    assert sent["properties"] == {
        "unit": {"enum": ["mm"], "description": "A unit."},
        "const": {"enum": [1]},
    }


def test_references_that_would_multiply_are_kept(server):
    pair = {f"D{n}": {"anyOf": [{"$ref": f"#/$defs/D{n + 1}"}] * 2} for n in range(60)}
    schema = {"properties": {"x": {"$ref": "#/$defs/D0"}}, "$defs": pair | {"D60": {}}}
    assert parameters(server, schema) == {"type": "object", **schema}


def test_a_choice_at_the_top_becomes_properties_and_words(server):
    cat = {
        "properties": {"kind": {"const": "cat"}, "lives": {"type": "integer"}},
        "required": ["lives"],
    }
    sent = parameters(server, {"oneOf": [cat, {"properties": {"kind": {"const": "dog"}}}]})
    assert sent["properties"]["kind"] == {"anyOf": [{"enum": ["cat"]}, {"enum": ["dog"]}]}
    assert "lives" in sent["properties"] and '"required":["lives"]' in sent["description"]


def test_one_refused_schema_does_not_stop_the_next(server):
    server.play(error_response(400, "Invalid schema for response_format"))
    server.then, model = completion("{}"), chat(server)
    for tool in (ADD, NOW, ADD):
        ask(model, response_format=tool.parameters)
    kinds = [request.json["response_format"]["type"] for request in server.requests]
    assert kinds == ["json_schema", "json_object", "json_schema", "json_object"]


@streamed_or_not
def test_a_draft_in_prose_is_never_streamed_and_is_asked_for_again_as_json(server, stream):
    server.play(completion("It is 3."), completion('{"a": 3}'))
    reply = ask(chat(server), tools=[NOW], response_format=ADD.parameters, stream=stream)
    first, second = (request.json for request in server.requests)
    assert (reply.message.text, reply.usage.input_tokens) == ('{"a": 3}', 20)
    assert "response_format" not in first and "tools" not in second
    assert second["messages"][-2]["content"] == "It is 3."


def test_json_still_streams_beside_tools(server):
    server.play(completion(' {"a": 12345678}'))
    ask(chat(server), tools=[NOW], response_format=ADD.parameters, on_text=(pieces := []).append)
    assert len(pieces) > 2


@pytest.mark.parametrize("delta", [{"role": "assistant", "content": ""}, {"reasoning": "Hm."}])
def test_done_after_no_content_is_no_empty_answer(server, delta):
    server.play(event_stream(chunk(**delta), "[DONE]"), event_stream(chunk("stop"), "[DONE]"))
    assert error_of(chat(server), stream=True).retryable
    assert ask(chat(server), stream=True).message.text == ""


def test_a_server_that_will_not_take_its_reasoning_back(server):
    server.play(
        completion("Hi.", reasoning="Hm."), error_response(400, "'reasoning' is unsupported")
    )
    server.then, model = completion("ok"), chat(server)
    ask(model, HELLO, ask(model).message, HELLO)
    assert "reasoning" not in server.requests[2].json["messages"][1]
