"""What a caller, or a model, may set in a graph's state."""

import json
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Annotated, Any, Literal, NamedTuple, NotRequired
from uuid import uuid4

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pydantic import (
    AliasChoices,
    AliasPath,
    BaseModel,
    BeforeValidator,
    Field,
    Json,
    PlainValidator,
    RootModel,
    create_model,
)
from typing_extensions import TypeAliasType, TypedDict

from agentgraph import END, Decision, Graph, GraphError, State, tool
from agentgraph.testing import call
from tests.agent.agents import agent_for
from tests.serve.serving import serving


class Line(BaseModel):
    sku: str
    note: str = ""
    paid: bool = False


@dataclass
class DataLine:
    sku: str
    note: str = ""
    paid: bool = False


class DictLine(TypedDict):
    sku: str
    note: NotRequired[str]
    paid: NotRequired[bool]


class TupleLine(NamedTuple):
    sku: str
    note: str = ""
    paid: bool = False


class OpenLine(BaseModel, extra="allow"):
    sku: str
    note: str = ""


class TaggedLine(Line):
    kind: Literal["line", "row"] = "line"


class Gift(BaseModel):
    kind: Literal["gift"] = "gift"
    paid: bool


class Tree(Line):
    below: list["Tree"]


def same(line):
    return line


def parsed(value):
    return json.loads(value) if isinstance(value, str) else value


SHAPES = {
    "model": (Line, same),
    "dataclass": (DataLine, same),
    "typed dict": (DictLine, same),
    "named tuple": (
        TupleLine,
        lambda line: list(({"sku": "", "note": ""} | line).values())[
            : 3 if "paid" in line else len(line)
        ],
    ),
    "extras": (OpenLine, same),
    "list": (list[Line], lambda line: [{"sku": "a"}, line]),
    "tuple": (tuple[int, Line], lambda line: [1, line]),
    "dict": (dict[str, list[DataLine]], lambda line: {"paid": [line]}),
    "type alias": (TypeAliasType("Lines", list[Line]), lambda line: [line]),
    "sequence": (Sequence[Line], lambda line: [line]),
    "plain validator": (
        Annotated[Line, PlainValidator(Line.model_validate, json_schema_input_type=Line)],
        same,
    ),
    "optional": (Line | None, same),
    "beside a dict": (Line | dict[str, Any], same),
    "tagged": (
        Annotated[TaggedLine | Gift, Field(discriminator="kind")],
        lambda line: line | {"kind": "row"},
    ),
    "root": (RootModel[list[Line]], lambda line: [line]),
    "parsed": (Annotated[Line, BeforeValidator(parsed)], json.dumps),
    "json": (Json[Line], json.dumps),
}


def graph_with(hint):
    class Order(State):
        cart: hint
        receipt: str = ""

    def ship(order) -> None: ...

    return Graph(Order, {ship: END}, name="order")


def status(site, **input):
    return site["ada"].post("/order/runs", {"input": input}).status_code


@pytest.mark.parametrize("shape", SHAPES)
def test_a_field_with_a_default_is_closed_at_any_depth_until_it_is_named(shape):
    from starlette.testclient import TestClient

    from agentgraph import open_store
    from agentgraph.serve import Caller, Served, make_app

    hint, put = SHAPES[shape]
    graph = graph_with(hint)
    carts = [put({"sku": "tv"} | more) for more in ({}, {"note": "hi"}, {"paid": True})]
    for paths, taken in [(None, 1), (["cart"], 1), (["cart.note"], 2), (["cart.*"], 3)]:
        app = make_app(
            Served(graph, input=paths), store=open_store(), authenticate=lambda _: Caller("a")
        )
        with TestClient(app) as http:
            codes = [
                http.post("/order/runs", json={"input": {"cart": c}}).status_code for c in carts
            ]
            forged = http.post("/order/runs", json={"input": {"cart": carts[0], "receipt": "r"}})
            schemas = http.get("/openapi.json").json()["components"]["schemas"]
        assert (codes, forged.status_code) == ([202] * taken + [422] * (3 - taken), 422)
        if shape == "json":  # which a tool's approval could not show and read back
            continue
        made = tool(graph, input=paths)
        agent = agent_for([[call("order", cart=cart) for cart in carts], "Done."], made)
        results = [m for m in agent.run("Go.").state.messages if m.role == "tool"]
        assert [m.is_error for m in results] == [False] * taken + [True] * (3 - taken)
        for schema in map(json.dumps, (schemas, made.spec.parameters)):
            assert "receipt" not in schema
            assert shape == "named tuple" or ("note" in schema) == (taken > 1)


WRAPPERS = [
    (same, same),
    (lambda hint: list[hint], lambda value: [value]),
    (lambda hint: dict[str, hint], lambda value: {"k": value}),
    (lambda hint: hint | None, same),
]


@settings(max_examples=40, derandomize=True, deadline=None, database=None)
@given(
    st.lists(st.tuples(st.sampled_from(WRAPPERS), st.booleans()), min_size=1, max_size=4), st.data()
)
def test_a_deep_field_is_open_exactly_if_a_path_reaches_it(levels, data):
    hint, value = bool, True
    for (wrap, put), is_required in reversed(levels):
        hint, value = (
            create_model("Level", a=(wrap(hint), ... if is_required else None)),
            {"a": put(value)},
        )
    depth, star = data.draw(st.integers(0, len(levels))), data.draw(st.booleans())
    path = ".".join(["cart", *["a"] * depth, *["*"] * star])
    agent = agent_for([call("order", cart=value), "Done."], tool(graph_with(hint), input=[path]))
    is_open = star or all(is_required for _, is_required in levels[depth:])
    assert agent.run("Go.").state.messages[-2].is_error != is_open


def test_an_alias_is_no_way_round():
    class Aliased(BaseModel, validate_by_name=True):
        sku: str = Field(validation_alias=AliasPath("meta", "sku"))
        paid: bool = Field(
            False, validation_alias=AliasChoices("isPaid", AliasPath("meta", "paid"))
        )

    with serving(graph_with(Aliased)) as site:
        assert status(site, cart={"meta": {"sku": "tv"}}) == 202
        for more in ({"isPaid": True}, {"paid": True}, {"meta": {"sku": "tv", "paid": True}}):
            assert status(site, cart={"meta": {"sku": "tv"}} | more) == 422


def test_a_member_of_a_union_keeps_its_own_required_fields():
    with serving(graph_with(Line | Gift)) as site:
        assert status(site, cart={"kind": "gift", "paid": True}) == 202
        refused = site["ada"].post("/order/runs", {"input": {"cart": {"sku": "tv", "paid": True}}})
    assert refused.json()["detail"][0]["loc"] == ["body", "input", "cart", "paid"]


def test_a_path_opens_one_place_of_a_class_that_is_used_in_many():
    from agentgraph.serve import Served

    def tree(*levels):
        return {"sku": "a", "below": [tree(*levels[1:])] if levels[1:] else [], **levels[0]}

    note = {"note": "hi"}
    with serving(Served(graph_with(Tree), input=["cart.below.note"])) as site:
        carts = [tree({}, note, {}), tree(note), tree({}, {}, note), tree({}, {}, {}, {"paid": 1})]
        assert [status(site, cart=cart) for cart in carts] == [202, 422, 422, 422]
        assert site[""].http.get("/openapi.json").text.count('"note"') == 1
    with serving(Served(graph_with(Tree), input=["*"])) as site:
        assert status(site, cart=tree({}, {}, {"paid": True}), receipt="r") == 202


def test_a_state_with_only_defaults_is_closed_too():
    from agentgraph.serve import Served

    class Claim(State):
        line: Line = Line(sku="none", note="internal")
        approved: bool = False

    graph = Graph(Claim, {same_node: END}, name="order")
    with serving(graph) as site:
        assert [status(site), status(site, approved=True)] == [202, 422]
    with serving(Served(graph, input=["line"])) as site:
        assert [status(site, line={"sku": "a"}), status(site, line={"sku": "a", "paid": True})] == [
            202,
            422,
        ]
        assert "internal" not in site[""].http.get("/openapi.json").text


def same_node(state) -> None: ...


def test_a_graph_tool_is_approved_and_resumed_with_its_random_defaults():
    @dataclass
    class Stamped:
        sku: str
        paid: bool = False
        id: str = field(default_factory=lambda: uuid4().hex)

    class Order(State):
        cart: Stamped
        ticket: str = Field(default_factory=lambda: uuid4().hex)

    seen = []

    async def confirm(order, ctx):
        seen.append((order.cart.sku, order.cart.id, order.ticket))
        await ctx.ask("sure", "Sure?", answer=bool)

    made = tool(
        Graph(Order, {confirm: END}, name="order"), input=["ticket"], requires_approval="always"
    )
    agent = agent_for([call("order", cart={"sku": "tv"}), "Done."], made, approver=None)
    run = agent.run("Go.")
    edit = Decision(True, arguments={"cart": {"sku": "radio", "paid": False}})
    for answer in (edit, True):
        run = agent.resume(run.id, {run.questions[0].id: answer})
    assert (run.output, len(set(seen)), seen[0][0]) == ("Done.", 1, "radio")


@pytest.mark.parametrize(
    ("paths", "said"),
    [
        (["cart.nose"], "cart has no field 'nose'. Its fields are: sku, note, paid"),
        (["receipt.length"], "receipt has no field 'length'"),
        (["*.paid"], "Order has no field '\\*'"),
        ("cart", "takes a list"),
    ],
)
def test_a_path_that_names_nothing_is_refused(paths, said):
    from agentgraph.serve import Served

    for make in (Served, tool):
        with pytest.raises(GraphError, match=said):
            make(graph_with(list[Line]), input=paths)


def test_input_is_refused_where_it_would_do_nothing():
    for subject, options in [(same, {}), (None, {}), (graph_with(Line), {"example": {"a": 1}})]:
        with pytest.raises(GraphError, match="input= names fields"):
            tool(subject, input=["cart"], **options)
