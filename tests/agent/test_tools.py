from __future__ import annotations

import asyncio
import functools
import json
import threading
import uuid
from collections.abc import Iterable
from dataclasses import dataclass
from datetime import date
from decimal import Decimal
from enum import Enum
from pathlib import Path
from typing import Annotated, NotRequired, TypedDict

import pytest
from pydantic import BaseModel, Field

from agentgraph import (
    Agent,
    AgentGraphWarning,
    GraphError,
    StateError,
    Workspace,
    open_store,
    tool,
)
from agentgraph.models import Image
from agentgraph.testing import ScriptedModel, call, raw_call
from agentgraph.tools import IdempotencyKey
from tests.agent.agents import add, agent_for, results
from tests.kit import Outside, tries


class Unit(Enum):
    C = "c"
    F = "f"


class Place(BaseModel):
    city: str
    title: str = ""


class Span(TypedDict):
    days: int
    label: NotRequired[str]


@dataclass
class Reading:
    day: date
    value: complex


def outcome(fn, *calls, **options):
    agent = agent_for([list(calls), "done"], fn, **options)
    assert agent.run("Go.").output == "done"
    return results(agent)[0] if len(calls) == 1 else results(agent)


def test_the_schema_comes_from_hints_and_docstring():
    def weather(
        place: Place,
        days: Annotated[int, Field(ge=1)],
        unit: Unit = Unit.C,
        note: str | None = None,
    ):
        """Tell the weather.

        Args:
            days: How far ahead.
        """
        return repr((place, days, unit, note))

    spec = tool(weather).spec
    assert (spec.name, spec.description, spec.parameters["required"]) == (
        "weather",
        "Tell the weather.",
        ["place", "days"],
    )
    assert spec.parameters["properties"]["days"] == {
        "description": "How far ahead.",
        "minimum": 1,
        "type": "integer",
    }
    assert set(spec.parameters["$defs"]["Place"]["properties"]) == {"city", "title"}
    assert outcome(weather, call("weather", place={"city": "Oslo"}, days=2, unit="f")) == repr(
        (Place(city="Oslo"), 2, Unit.F, None)
    )


def test_any_parameter_name_works():
    def odd(
        first: int,
        /,
        title: str,
        model_config: int,
        _path: str,
        json: bool,
        *,
        self: int,
        retry: int = Field(7),
    ):
        return [first, title, model_config, _path, json, self, retry]

    given = {"first": 0, "title": "t", "model_config": 1, "_path": "p", "json": True, "self": 2}
    assert list(tool(odd).spec.parameters["properties"]) == [*given, "retry"]
    assert json.loads(outcome(odd, call("odd", **given))) == [*given.values(), 7]


def test_methods_partials_objects_and_async_functions_are_tools():
    class Till:
        total = 10

        def plain(self, amount: int) -> int:
            return self.total + amount

        @tool(name="renamed")
        async def decorated(self, amount: int) -> int:
            return self.total - amount

        def __call__(self, spans: list[Span]) -> int:
            return spans[0]["days"]

    till = Till()
    tools = [till.plain, till.decorated, till, functools.partial(add, 100)]
    calls = (
        call("plain", amount=1),
        call("renamed", amount=1),
        call("Till", spans=[{"days": 3}]),
        call("add", b=1),
    )
    assert outcome(tools, *calls) == ["11", "9", "3", "101"]
    assert tool(add)(1, 2) == 3


def test_the_model_cannot_override_what_a_partial_bound():
    def read(path: str, root: str, **options):
        return f"{root}/{path}"

    safe = functools.partial(read, root="/safe")
    assert list(tool(safe).spec.parameters["properties"]) == ["path"]
    assert outcome(safe, call("read", path="a", root="/etc")) == "/safe/a"


class Pair(BaseModel):
    a: int
    b: int = 2


INTEGER = {"type": "integer"}


@pytest.mark.parametrize(
    "options",
    [
        {"parameters": Pair},
        {
            "parameters": {
                "type": "object",
                "properties": {"a": INTEGER, "b": INTEGER},
                "required": ["a"],
            }
        },
        {"parameters": json.dumps({"properties": {"a": INTEGER, "b": INTEGER}})},
        {
            "parameters": [
                {"name": "a", "type": "integer", "description": "First"},
                {"name": "b", "type": int},
            ]
        },
        {"parameters": {"a": {"type": "integer", "description": "First"}, "b": INTEGER}},
    ],
)
def test_parameters_can_be_given_outright(options):
    made = tool(lambda a, b: a + b, name="sum", description="Add.", **options)
    assert [p["type"] for p in made.spec.parameters["properties"].values()] == ["integer"] * 2
    good, bad = outcome(made, call("sum", a=1, b=2), call("sum", a="one", b=2))
    assert (good, bad[:26]) == ("3", "Error: sum did not run, be")


def test_a_function_that_takes_the_parameters_model_gets_an_instance():
    def total(pair: Pair) -> int:
        return pair.a + pair.b

    assert outcome(tool(total, parameters=Pair), call("total", a=1)) == "3"


def takes_a_lock(lock: threading.Thread): ...


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: tool(lambda: 1), "needs a name"),
        (lambda: tool(add, name="two words"), "needs a name"),
        (lambda: tool(add, name="add\n"), "needs a name"),
        (lambda: tool(add, requires_approval=True), 'Use "never", "once" or "always"'),
        (lambda: tool(add, timeout=-1), "positive number"),
        (lambda: tool(add, example={"a": 0}), "needs 'b'"),
        (lambda: tool(add, example={"a": 0, "b": 0, "c": 0}), "describes 'c'"),
        (lambda: tool(add, parameters={"a": "number"}), "must be a pydantic model"),
        (
            lambda: tool(add, parameters={"properties": {"a": {"type": "int"}}}),
            "no valid JSON schema",
        ),
        (lambda: tool(add, parameters={"$ref": "http://127.0.0.1:1/s.json"}), "another document"),
        (lambda: tool(takes_a_lock), "JSON cannot supply"),
        (lambda: agent_for([], [add, tool(add)]), "Two tools have the name 'add'"),
    ],
)
def test_a_bad_definition_raises_at_once(make, message):
    with pytest.raises(GraphError, match=message):
        make()


@pytest.mark.parametrize(
    ("bad", "advice"),
    [
        (call("parallel"), "no tool 'parallel'. Call one of these: add."),
        (raw_call("add", '{"a": 1, "b"'), "not valid JSON"),
        (raw_call("add", '{"a": NaN, "b": 1}'), "not valid JSON"),
        (raw_call("add", "[" * 10_000), "not valid JSON"),
        (raw_call("add", "[1, 2]"), "must be one JSON object"),
        (call("add", a=1), "b: Field required"),
        (call("add", a="one", b=2), "a: Input should be a valid integer"),
        (call("add", a=True, b=2), "a: Input should be a number"),
    ],
)
def test_a_bad_call_goes_back_to_the_model_and_the_loop_goes_on(bad, advice):
    agent = agent_for([[bad, call("add", a=1, b=2)], "3"])
    assert agent.run("Go.").output == "3"
    error, fine = (m for m in agent.model.requests[1].messages if m.role == "tool")
    assert advice in error.text
    assert (error.is_error, fine.is_error, fine.text) == (True, False, "3")


def test_a_tools_exception_goes_back_without_any_key(monkeypatch):
    monkeypatch.setenv("ACME_TOKEN", "very-secret-token")

    def fetch():
        raise PermissionError("very-secret-token was refused")

    assert outcome(fetch, call("fetch")).startswith(
        "Error: fetch raised PermissionError: [redacted] was refused"
    )


def test_extra_arguments_are_dropped_only_for_a_tool_that_changes_nothing():
    assert "it does not take 'c'" in outcome(add, call("add", a=1, b=2, c=3))
    with pytest.warns(AgentGraphWarning, match="add does not take: 'c'"):
        said = outcome(tool(add, read_only=True), call("add", a=1, b=2, c=3))
    assert said == "[It ran without 'c', which it does not take.]\n3"


@pytest.mark.parametrize("misspelt", ["amout", "Amount"])
def test_a_misspelt_option_goes_back_to_the_model_instead_of_being_dropped(misspelt):
    def refund(order: str, amount: int | None = None) -> str:
        return "refunded in full"

    said = outcome(refund, call("refund", order="A", **{misspelt: 5}))
    assert "did not run" in said and "did you mean 'amount'?" in said


def test_the_model_is_told_that_a_call_which_timed_out_may_have_taken_effect():
    def pay() -> str:
        raise TimeoutError("read timed out")

    assert "may have taken effect" in outcome(pay, call("pay"))


def test_arguments_as_providers_really_send_them():
    def visit(place: Place, note: str) -> str:
        return place.city + note

    def ping() -> str:
        return "pong"

    calls = [
        call("visit", place='{"city": "Oslo"}', note="[1]"),
        raw_call("visit", json.dumps('{"place": {"city": "Rome"}, "note": ""}')),
        raw_call("ping", ""),
        raw_call("ping", "null"),
    ]
    assert outcome([visit, ping], *calls) == ["Oslo[1]", "Rome", "pong", "pong"]


@pytest.mark.parametrize(
    ("value", "text"),
    [
        (1 + 2j, "1+2j"),
        (date(2020, 1, 2), "2020-01-02"),
        (Reading(date(2020, 1, 2), 1j), '{"day": "2020-01-02", "value": "1j"}'),
        ({"é": {1}}, '{"é": [1]}'),
        (float("nan"), "NaN"),
        (b"\xff", r"b'\xff'"),
        (None, "null"),
        (range(2), "[0, 1]"),
        ("lone \ud800", "lone \ufffd"),
    ],
)
def test_any_result_reaches_the_model_as_text(value, text):
    assert outcome(tool(lambda: value, name="get"), call("get")) == text


def test_images_travel_in_queries_and_results():
    Path("shot.PNG").write_bytes(b"png")
    image = Image.from_file("shot.PNG")
    assert image == Image("data:image/png;base64,cG5n")
    agent = agent_for([call("shot"), "ok"], tool(lambda: ["The screen", image], name="shot"))
    agent.run("Look.", images=[image])
    query, _, result = agent.model.requests[1].messages
    assert (query.images, result.images, result.text) == ((image,), (image,), "The screen")


@pytest.mark.parametrize("approval", ["never", "always"])
def test_a_decimal_argument_keeps_digits_that_a_float_would_lose(approval):
    got = []

    @tool(requires_approval=approval)
    def pay(amount: Decimal, rate: float):
        got.append((amount, rate))

    text = '{"amount": 1.123456789012345678, "rate": 0.123456789012345678}'
    model = ScriptedModel([raw_call("pay", text), "Done."])
    Agent(model, tools=pay, approver=lambda *_: True, display="off").run("Pay.")
    assert got == [(Decimal("1.123456789012345678"), 0.123456789012345678)]


def test_a_retried_tool_gets_the_same_idempotency_key_and_fresh_arguments():
    outside = Outside(OSError())

    @tool(retry=tries(2), idempotent=True)
    def pay(key: IdempotencyKey, items: list[int]):
        items.append(0)
        outside((key, len(items)))

    outcome(pay, call("pay", items=[]), call("pay", items=[]))
    assert list(pay.spec.parameters["properties"]) == ["items"]
    assert outside.calls[0] == outside.calls[1] != outside.calls[2]


def test_a_timeout_is_an_error_if_the_tool_is_idempotent_and_else_a_doubt():
    async def slow():
        await asyncio.sleep(60)

    assert "timed out after 0.01 s" in outcome(
        tool(slow, timeout=0.01, read_only=True), call("slow")
    )
    agent = agent_for([call("slow"), "done"], tool(slow, timeout=0.01, retry=tries(3)))
    run = agent.run("Go.")
    assert "It may have taken effect" in results(agent)[0]
    agent.resume(run.id, {run.questions[0].id: {"result": "it went through"}})
    assert results(agent) == ["it went through"]


def test_read_only_neighbours_run_together_and_others_in_order():
    barrier, order = threading.Barrier(3, timeout=30), []

    @tool(read_only=True)
    def read(workspace: Workspace, name: str):
        barrier.wait()
        order.append("read")
        return f"{name}{workspace['n']}"

    def write(workspace: Workspace):
        order.append("write")
        workspace["n"] = workspace.get("n", 0) + 1

    calls = [call("write"), *(call("read", name=name) for name in "abc"), call("write")]
    assert outcome([read, write], *calls)[1:4] == ["a1", "b1", "c1"]
    assert order == ["write", "read", "read", "read", "write"]


def test_a_tool_runs_with_the_very_defaults_that_were_approved():
    @tool(requires_approval="always")
    def book(reference: str = Field(default_factory=lambda: uuid.uuid4().hex)):
        return reference

    agent = agent_for([call("book"), "done"], book)
    (question,) = (run := agent.run("Go.")).questions
    agent.resume(run.id, {question.id: True})
    assert results(agent) == [question.about["arguments"]["reference"]]


def test_an_approved_iterable_arrives_whole():
    @tool(requires_approval="always")
    def total(numbers: Iterable[int]) -> int:
        return sum(numbers)

    assert outcome(total, call("total", numbers=[1, 2]), approver=lambda *_: True) == "3"


def test_a_key_given_as_a_default_stays_with_the_function():
    def send(to: str, api_key: str = "a-key-in-the-code"):
        return api_key == "a-key-in-the-code"

    assert "in-the-code" not in str(tool(send).spec)
    assert outcome(send, call("send", to="ada")) == "true"


def test_a_tool_that_finished_is_never_taken_for_one_that_raised():
    outside = Outside()

    @tool(retry=tries(3))
    def charge(workspace: Workspace):
        workspace["when"] = date(2020, 1, 2)
        outside()
        return 10**5000

    with open_store("runs.db") as store:
        agent = agent_for([call("charge"), "ok"], charge, store=store)
        with pytest.raises(StateError, match="'when'") as caught:
            agent.run("Go.")
        agent.recover(caught.value.run.id)
    assert (len(outside.calls), results(agent)[0][:18]) == (1, "The call succeeded")
