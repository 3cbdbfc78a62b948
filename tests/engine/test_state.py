import copy
import json
from dataclasses import dataclass
from datetime import UTC, datetime
from decimal import Decimal
from enum import Enum
from functools import cached_property
from typing import Annotated, Any, Literal

import pytest
from pydantic import (
    AfterValidator,
    BaseModel,
    Field,
    PrivateAttr,
    SecretStr,
    field_validator,
    model_validator,
)

from agentgraph import END, Graph, State, StateError, node
from tests.kit import Box, only, tries


class Colour(Enum):
    RED = "red"
    BLUE = "blue"


class Address(BaseModel):
    city: Annotated[str, AfterValidator(str.strip)] = ""
    lines: list[str] = []


class Flat(Address):
    floor: int = 0


@dataclass
class Point:
    x: int


class Cat(BaseModel):
    kind: Literal["cat"] = "cat"


class Dog(BaseModel):
    kind: Literal["dog"] = "dog"


class Rich(State):
    anything: Any = None
    number: float = 0
    raw: bytes = b""
    pair: tuple[int, str] = (0, "")
    tags: set[str] = set()
    by_number: dict[int, list[int]] = {}
    when: datetime | None = None
    price: Decimal = Decimal(0)
    colour: Colour = Colour.RED
    address: Address = Address()
    points: list[Point] = []
    short: list[int] = Field([], max_length=2)
    secret: SecretStr | None = None
    aliased: int = Field(0, alias="Aliased")
    pet: Cat | Dog = Field(Cat(), discriminator="kind")


class Checked(Rich):
    """The same fields, with a validator across two more."""

    low: int = 0
    high: int = 0

    @model_validator(mode="after")
    def ordered(self):
        if self.low > self.high:
            raise ValueError("low is above high")
        return self


class Whole(Checked):
    """The same again, in a class that can only be validated whole."""

    @model_validator(mode="before")
    @classmethod
    def unchanged(cls, data):
        return data


every_kind = pytest.mark.parametrize("cls", [Rich, Checked, Whole])


def assign(cls, **values):
    def edit(state):
        for name, value in values.items():
            setattr(state, name, value)

    return only(edit, cls).run(cls())


@every_kind
def test_rich_values_are_the_same_in_memory_and_from_the_journal(cls):
    values = {
        "raw": b"\xff\x00",
        "pair": (1, "a"),
        "tags": {"x", "y"},
        "by_number": {1: [2]},
        "when": datetime(2020, 1, 2, tzinfo=UTC),
        "price": Decimal("1.10"),
        "colour": Colour.BLUE,
        "address": Address(city="Oslo"),
        "points": [Point(1)],
        "aliased": 3,
        "pet": Dog(),
    }
    seen = []

    def edit(state):
        for name, value in values.items():
            setattr(state, name, value)

    def look(state):
        seen.append({name: getattr(state, name) for name in values})

    graph = Graph(cls, {edit: look, look: END})
    graph.fork(graph.run(cls()), at=1)
    assert seen == [values, values]


@every_kind
@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("number", float("nan")),
        ("number", float("inf")),
        ("number", "many"),
        ("anything", float("nan")),
        ("anything", b"bytes"),
        ("anything", (1, 2)),
        ("anything", {1: "one"}),
        ("anything", {"deep": [{1, 2}]}),
        ("anything", datetime(2020, 1, 2)),
        ("anything", object()),
        ("anything", "\ud800"),
        ("anything", Address()),
        ("address", Flat(floor=3)),
        ("secret", SecretStr("hunter2-hunter2")),
        ("short", [1, 2, 3]),
    ],
)
def test_a_value_that_would_not_come_back_is_refused(cls, name, value):
    with pytest.raises(StateError, match=cls.__name__) as caught:
        assign(cls, **{name: value})
    assert "hunter2" not in str(caught.value)
    assert caught.value.run.state == cls()


@every_kind
def test_edits_in_place_are_validated_and_tidied(cls):
    def tidy(state):
        state.address.city = " Oslo "

    def spoil(state):
        state.address.lines.append(5)

    assert only(tidy, cls).run(cls()).state.address.city == "Oslo"
    with pytest.raises(StateError, match=r"address.lines.0 is invalid"):
        only(spoil, cls).run(cls())


@pytest.mark.parametrize("cls", [Checked, Whole])
def test_cross_field_validators_hold_after_each_step_and_not_within_it(cls):
    assert assign(cls, low=5, high=9).state.low == 5
    with pytest.raises(StateError, match="low is above high"):
        assign(cls, low=5)


def test_validators_may_derive_and_tidy_values_if_they_settle():
    class Cart(State):
        prices: list[int] = []
        total: int = 0
        visits: int = 0

        @field_validator("prices")
        @classmethod
        def in_order(cls, prices):
            return sorted(prices)

        @model_validator(mode="after")
        def add_up(self):
            self.total = sum(self.prices)
            self.visits += self.total > 100
            return self

    run = only(lambda cart: cart.prices.append(1), Cart).run(Cart(prices=[5]))
    assert run.store.load(run.id).state == {"prices": [1, 5], "total": 6, "visits": 0}
    with pytest.raises(StateError, match="changes it each time"):
        assign(Cart, prices=[101])


def test_a_field_validator_that_reads_another_field_runs_when_that_one_changes():
    def below_limit(value, info):
        assert value <= info.data["limit"], "over the limit"
        return value

    class Budget(State):
        limit: int = 10
        spent: Annotated[int, AfterValidator(below_limit)] = 5

    with pytest.raises(StateError, match="over the limit"):
        assign(Budget, limit=1)


def test_a_validator_that_changes_a_value_every_time_is_refused():
    class Cents(State):
        amount: int = 0

        @field_validator("amount")
        @classmethod
        def to_cents(cls, value):
            return value * 100

    with pytest.raises(StateError, match="would come back as"):
        assign(Cents, amount=1)


def test_private_and_excluded_attributes_are_refused_once_they_matter():
    class Private(State):
        hidden: int = Field(0, exclude=True)
        _cache: int = PrivateAttr(0)

    assert assign(Private).status == "done"
    for cls, name in [(Private, "_cache"), (Private, "hidden"), (Rich, "_stray")]:
        with pytest.raises(StateError, match=name):
            assign(cls, **{name: 1})


def test_a_cached_property_is_fresh_in_each_step():
    class Cached(State):
        count: int = 1

        @cached_property
        def double(self):
            return self.count * 2

    def grow(state):
        state.count = state.double

    again = node(grow, name="again")
    assert Graph(Cached, {grow: again, again: END}).run(Cached()).state.count == 4


@every_kind
@pytest.mark.parametrize(
    "reach",
    [
        lambda s: s.by_number,
        lambda s: s.model_copy().by_number,
        lambda s: copy.copy(s).by_number,
        lambda s: dict(s)["by_number"],
    ],
)
def test_a_failed_attempt_changes_nothing(cls, reach):
    seen = []

    @node(retry=tries(2))
    def edit(state):
        seen.append(state.model_dump()["by_number"])
        if len(seen) == 1:
            reach(state)[1].append(99)
            raise OSError

    given = cls(by_number={1: [2]})
    assert only(edit, cls).run(given).state == given
    assert seen == [{1: [2]}, {1: [2]}]


def test_nothing_outside_a_step_can_change_the_state():
    leaked, given = [], Box(items=[[1]])

    def first(state):
        state.items[0].append(2)
        state.value = {"mine": []}
        leaked.append(state)

    def second(state):
        leaked[0].items[0].append("late")
        leaked[0].value["mine"].append("late")
        state.count = len(state.items[0]) + len(state.value["mine"])

    run = Graph(Box, {first: second, second: END}).run(given)
    assert given == Box(items=[[1]])
    assert run.state == Box(items=[[1, 2]], value={"mine": []}, count=2)
    assert run.state_before(0) == given


def test_nesting_has_a_limit():
    def nested(levels):
        return json.loads("[" * levels + "]" * levels)

    assert assign(Box, value=nested(90)).state.value == nested(90)
    with pytest.raises(StateError, match="deeper than the limit of 100"):
        assign(Box, value=nested(120))
    loop = []
    loop.append(loop)
    for value in (nested(500), loop):
        with pytest.raises(StateError, match="cannot be stored"):
            assign(Box, value=value)


def test_an_event_has_a_size_limit():
    with pytest.raises(StateError, match="over the limit of 64 MiB") as caught:
        assign(Box, value="x" * 65 * 2**20)
    assert caught.value.run.status == "failed"


def test_another_state_class_is_refused():
    with pytest.raises(StateError, match="runs on Rich, not on Checked"):
        only(lambda state: None, Rich).run(Checked())
