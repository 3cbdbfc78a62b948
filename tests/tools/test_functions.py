"""Ordinary callables as tools: their schemas, descriptions and calls."""

import functools
import json
import logging
import types
from typing import Annotated, NotRequired, TypedDict, Unpack

import pytest
from hypothesis import given
from hypothesis import strategies as st
from pydantic import BaseModel, Field
from typing_extensions import Doc

from agentgraph import GraphError, tool
from agentgraph.testing import call
from tests.agent.agents import agent_for
from tests.tools.servers import message_for

GOOGLE = """Cancel an order.

Args:
    order (str): Its number,
        as printed.

Keyword Args:
    reason: Why: in a word.

Never once it has shipped.

Returns:
    The refund.
"""
NUMPY = """Cancel an order.

Parameters
----------
order : str
    Its number,
    as printed.

Other Parameters
----------------
reason : str, optional
    Why: in a word.

Never once it has shipped.

Returns
-------
The refund.
"""
SPHINX = """Cancel an order.

:param order: Its number,
    as printed.
:type order: str
:keyword str reason: Why: in a word.

Never once it has shipped.

:returns: The refund.
"""


def documented(docstring, **options):
    def cancel(order: str, *, reason: str = ""): ...

    cancel.__doc__ = docstring
    return tool(cancel, **options).spec


def described(spec):
    return {name: part.get("description") for name, part in spec.parameters["properties"].items()}


def said(fn, **arguments):
    return message_for(fn, **arguments).text


@pytest.mark.parametrize(
    ("docstring", "end"),
    [
        (GOOGLE, "Returns:\n    The refund."),
        (NUMPY, "Returns\n-------\nThe refund."),
        (SPHINX, ":returns: The refund."),
    ],
)
def test_each_style_gives_the_parameters_and_keeps_the_rest(docstring, end):
    spec = documented(docstring)
    assert described(spec) == {"order": "Its number,\nas printed.", "reason": "Why: in a word."}
    assert spec.description == f"Cancel an order.\n\nNever once it has shipped.\n\n{end}"


def test_a_docstring_may_begin_with_its_parameters():
    assert described(documented("\n    Args:\n        order: Its id.\n"))["order"] == "Its id."
    assert described(documented(":param order: Its id."))["order"] == "Its id."


LINES = [
    *("", "Args:", "Parameters", "----------", "Returns:", "Note:", "order : str", "{}", "    {}"),
    *("    order: {}", "    reason (str): {}", "        {}", ":param order: {}", "    other: {}"),
]


@given(st.lists(st.sampled_from(LINES), max_size=12))
def test_no_word_of_any_docstring_is_lost(lines):
    lines = [line.format(f"word{number}x") for number, line in enumerate(lines)]
    shown = str(documented("\n".join(["Summary.", *lines])))
    assert [line for line in lines if "word" in line and line.split()[-1] not in shown] == []


def test_entries_stay_in_the_description_when_the_schema_is_given_outright():
    spec = documented(GOOGLE, parameters={"order": {"type": "string"}})
    assert "as printed" in spec.description


def test_annotations_and_docstring_types_describe_too():
    def find(
        city: Annotated[str, "In English."],
        size,
        sort: str = Field("new", description="The order."),
        street: Annotated[str, Doc("No number.")] = None,  # noqa: RUF013
    ):
        """Find flats.

        Parameters
        ----------
        size : int
            Rooms.
        sort : {'new', 'cheap'}
            How.
        """

    assert described(tool(find).spec) == {
        "city": "In English.",
        "size": "Rooms.\nType: int",
        "sort": "How.\nThe order.\nType: {'new', 'cheap'}",
        "street": "No number.",
    }


def test_a_name_hides_no_parameter_and_such_a_default_is_never_stored():
    def price(token: str = "ETH-in-the-code") -> bool:
        return token.startswith("ETH")

    assert (said(price), said(price, token="BTC")) == ("true", "false")
    careful = tool(price, requires_approval=lambda token: token.startswith("ETH"))
    agent = agent_for([call("price"), "ok"], careful, approver=None)
    run = agent.run("Go.")
    assert "KeyError" not in str(run.questions[0].about)
    run = agent.resume(run.id, {run.questions[0].id: True})
    assert agent.messages[-2].text == "true"
    assert "in-the-code" not in str(run.events)


def test_a_default_that_is_a_known_key_hides_its_parameter(monkeypatch):
    monkeypatch.setenv("ACME_API_KEY", "acme-0123456789")

    def send(login: str = "acme-0123456789"):
        return len(login)

    assert (described(tool(send).spec), said(send)) == ({}, "15")


def test_null_is_accepted_where_it_is_the_default():
    def search(author: str = None, year: int = Field(None, gt=0)):  # noqa: RUF013
        return [author, year]

    assert said(search, author=None, year=None) == "[null, null]"
    assert "greater than 0" in said(search, year=0)


def test_defaults_that_json_lacks_stay_out_of_the_schema_and_reach_the_function(recwarn):
    missing, log = object(), logging.getLogger("flats")

    class Range(BaseModel):
        ends: tuple[float, float] = (0, float("inf"))

    def flats(
        size: Range, rent: float = float("inf"), floor: int = missing, to: logging.Logger = log
    ):
        return [size.ends[1], rent, floor is missing, to is log]

    schema = json.dumps(tool(flats).spec.parameters, allow_nan=False)
    assert "default" not in schema
    assert list(described(tool(flats).spec)) == ["size", "rent", "floor"]
    assert said(flats, size={}) == "[Infinity, Infinity, true, true]"
    assert not recwarn


def test_star_parameters_get_their_values():
    def total(start: int, *amounts: int, scale: int = 1, **extras: float):
        return (start + sum(amounts)) * scale + sum(extras.values())

    assert (said(total, start=1), said(total, start=1, amounts=[4, 5], scale=2, tip="0.5")) == (
        "1",
        "20.5",
    )
    assert "tip: Input should be a valid number" in said(total, start=1, tip="lots")


def test_unpacked_keywords_are_parameters():
    class Options(TypedDict):
        city: str
        rooms: NotRequired[int]

    def find(**options: Unpack[Options]):
        return options

    assert tool(find).spec.parameters["required"] == ["city"]
    assert said(find, city="Oslo") == '{"city": "Oslo"}'


def test_a_whole_number_in_an_example_means_any_number():
    twice = tool(lambda a, more: [a * 2, more], name="twice", example={"a": 0, "more": [{"b": 1}]})
    assert twice.spec.parameters["properties"]["a"] == {"type": "number"}
    assert said(twice, a=0.25, more=[{"b": 1.5}]) == '[0.5, [{"b": 1.5}]]'
    assert said(twice, a=2, more=[]) == "[4, []]"

    def repeat(times: int):
        return "a" * times

    assert "valid integer" in said(tool(repeat, example={"times": 0}), times=0.5)


def test_a_whole_number_in_a_response_formats_example_does_too():
    assert agent_for(['{"price": 9.99}'], response_format={"price": 0}).run("?").output == {
        "price": 9.99
    }


class Base:
    def inherited(self, net: int):
        """Add the tax."""


class Rates(Base):
    vat = 25

    @classmethod
    @tool
    def outer(cls, net: int):
        return net + cls.vat

    @tool
    @classmethod
    def inner(cls, net: int):
        return net + cls.vat

    @tool
    @staticmethod
    def static(net: int):
        return net + 25

    @tool
    def inherited(self, net: int):
        return net + self.vat

    @functools.cache  # noqa: B019
    def cached(self, net: int):
        return net + self.vat


def test_every_kind_of_method():
    as_python_3_13_binds = types.MethodType(vars(Rates)["outer"].__func__, Rates)
    rates = Rates()
    for fn in (
        Rates.outer,
        Rates.inner,
        rates.inner,
        rates.static,
        rates.inherited,
        rates.cached,
        as_python_3_13_binds,
    ):
        assert (list(described(tool(fn).spec)), said(fn, net=100)) == (["net"], "125")
    assert rates.inherited.description == "Add the tax."


def test_a_class_is_described_by_its_own_docstring_and_its_constructors():
    class Ticket:
        """Open a ticket."""

        def __init__(self, title: str):
            """:param title: One line."""
            self.title = title

    assert (tool(Ticket).description, described(tool(Ticket).spec)) == (
        "Open a ticket.",
        {"title": "One line."},
    )
    assert said(Ticket, title="Leak") == '{"title": "Leak"}'


def wrapper(*args, **kwargs): ...
def unreadable(a: "int[3]"): ...


@pytest.mark.parametrize(
    ("fn", "message"),
    [
        (wrapper, "functools.wraps"),
        (max, "no signature"),
        (unreadable, "annotation that cannot be read"),
    ],
)
def test_what_can_give_no_schema_is_refused_when_it_is_made(fn, message):
    with pytest.raises(GraphError, match=message):
        tool(fn)


def test_a_misspelt_or_mistyped_option_is_refused():
    with pytest.raises(TypeError, match=r"no option 'require_approval'.*requires_approval"):
        tool(lambda: None, name="pay", require_approval="always")
    with pytest.raises(GraphError, match="positive number of seconds"):
        tool(lambda: None, name="pay", timeout="5")
