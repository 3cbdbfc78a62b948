"""Names of tools and parameters that a provider would refuse."""

import json

from hypothesis import given, settings
from hypothesis import strategies as st

from agentgraph.models import ToolSpec
from tests.loopback import completion, error_response, tool_call
from tests.models.asking import HELLO, ask, calling, calls_of, chat, result, streamed_or_not
from tests.models.strict.api import Say


def spec(name, *keys):
    schema = {"type": "object", "properties": {key: {} for key in keys}, "required": list(keys)}
    return ToolSpec(name, "", schema)


def declared(api):
    """The tools of the last request, as pairs of a name and its required parameters."""
    tools = api.server.requests[-1].json["tools"]
    tools = [tool.get("function", tool) for tool in tools[0].get("functionDeclarations", tools)]
    schemas = [next(value for value in tool.values() if isinstance(value, dict)) for tool in tools]
    assert all(schema["required"] == list(schema["properties"]) for schema in schemas)
    return [(tool["name"], schema["required"]) for tool, schema in zip(tools, schemas, strict=True)]


def calls_everything(api):
    """A reply that calls each tool as it was declared, with each parameter's place as its value."""
    return lambda heard: Say(
        calls=[(name, {key: n for n, key in enumerate(keys)}) for name, keys in declared(api)],
        thinking="Hm.",
    )


@streamed_or_not
def test_a_conversation_keeps_the_real_names_whatever_the_provider_takes(api, stream):
    keys = "$filter", "filter", "ids[]", "ids{}", "größe", "k" * 70, ""
    tools = [spec("1password__mail", *keys), spec("_1password__mail", "plain")]
    model, api.otherwise = api.model(), calls_everything(api)
    reply = ask(model, tools=tools, tool_choice="1password__mail", stream=stream).message
    assert [(call.name, json.loads(call.arguments)) for call in reply.tool_calls] == [
        ("1password__mail", {key: n for n, key in enumerate(keys)}),
        ("_1password__mail", {"plain": 0}),
    ]
    first = declared(api)
    assert api.heard[0].choice == first[0][0] and first[1] == ("_1password__mail", ["plain"])
    ask(model, HELLO, reply, *(result(call.id) for call in reply.tool_calls), tools=tools)
    assert (declared(api), api.refusals) == (first, [])
    body = api.server.requests[-1].json
    history = json.dumps(body.get("messages") or body.get("contents") or body["input"])
    assert all(name in history for name in (first[0][0], *first[0][1]) if name.isascii())


def test_thinking_goes_back_with_a_call_that_had_aliases(claude, google):
    for api in (claude, google):
        model, tools, api.otherwise = api.model(), [spec("1a", "$top")], calls_everything(api)
        reply = ask(model, tools=tools).message
        ask(model, HELLO, reply, result(reply.tool_calls[0].id), tools=tools)
        assert (api.heard[1].thoughts, api.refusals) == (1, [])


def test_an_alias_depends_on_no_other_name_and_equals_none(claude, google):
    @settings(max_examples=20)
    @given(st.lists(st.text('$a_."\\é', max_size=3), unique=True, min_size=1, max_size=5))
    def check(keys):
        for api in (claude, google):
            api.otherwise = calls_everything(api)
            ask(api.model(), tools=[spec("1a", keys[0])])
            [(name, [key])] = declared(api)
            tools = [spec("1a", *dict.fromkeys([*keys, key])), spec("b" if name == "1a" else name)]
            calls = ask(api.model(), tools=tools).message.tool_calls
            assert [(call.name, list(json.loads(call.arguments))) for call in calls] == [
                (tool.name, tool.parameters["required"]) for tool in tools
            ]
            assert (declared(api)[0][0], declared(api)[0][1][0], api.refusals) == (name, key, [])

    check()


def test_keys_that_no_schema_names_are_left_alone(claude):
    arguments = {"a b": 1, "nested": {"$top": 2}}
    called = calling("a", name="mail", arguments=json.dumps(arguments))
    ask(claude.model(), HELLO, called, result("a"), tools=[spec("mail", "$top")])
    assert claude.server.requests[0].json["messages"][1]["content"][0]["input"] == arguments


def test_behind_a_gateway_the_need_is_learnt(server):
    def call_it(request):
        [key] = request.json["tools"][0]["function"]["parameters"]["properties"]
        assert key != "$top"
        return completion("", tool_call("mail", **{key: 1}))

    server.play(error_response(400, "Property keys should match pattern"), call_it)
    assert calls_of(ask(chat(server), tools=[spec("mail", "$top")])) == [("mail", '{"$top": 1}')]
