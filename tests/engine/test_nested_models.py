"""A model inside the state means what it does to pydantic, however little of it a step touches."""

from datetime import datetime, timedelta
from functools import cached_property
from typing import Annotated
from zoneinfo import ZoneInfo

from pydantic import BaseModel, BeforeValidator, OnErrorOmit, PlainSerializer, computed_field

from agentgraph import END, Graph, State
from tests.kit import answer, only

Cents = Annotated[
    int, BeforeValidator(lambda dollars: round(dollars * 100)), PlainSerializer(lambda n: n / 100)
]


class Price(BaseModel):
    cents: Cents


class Cart(BaseModel):
    prices: list[int]

    @computed_field
    @cached_property
    def total(self) -> int:
        return sum(self.prices)


class Shop(State):
    price: Price = Price(cents=1)
    cart: Cart = Cart(prices=[1])
    numbers: list[OnErrorOmit[int]] = [1]
    counts: dict[str, int] = {}


def test_a_value_that_was_converted_is_not_converted_again():
    def reprice(shop):
        shop.price = Price(cents=2.5)

    assert only(reprice, Shop).run(Shop()).state.price.cents == 250


def test_a_cached_property_does_not_outlive_an_edit():
    def show(shop):
        shop.model_dump()

    def add(shop):
        shop.cart.prices.append(100)

    def count(shop):
        shop.counts["total"] = shop.cart.total

    assert Graph(Shop, {show: add, add: count, count: END}).run(Shop()).state.counts["total"] == 101


def test_a_validator_may_leave_an_item_out():
    def add(shop):
        shop.numbers.extend(["none", 2])

    assert only(add, Shop).run(Shop()).state.numbers == [1, 2]


def test_an_update_sees_its_own_earlier_pairs():
    def count(shop):
        shop.counts.update((word, shop.counts.get(word, 0) + 1) for word in "abaa")

    assert only(count, Shop).run(Shop()).state.counts == {"a": 3, "b": 1}


def test_new_fields_with_defaults_leave_time_zones_as_they_were():
    def version(is_new):
        class Meeting(BaseModel):
            if is_new:
                room: str = "A"
            when: datetime

        class Diary(State):
            if is_new:
                owner: str = ""
            meetings: list[Meeting]

        async def postpone(diary, ctx):
            await ctx.ask("ok", "Postpone?", answer=bool)
            diary.meetings[0].when += timedelta(days=200)

        return only(postpone, Diary)

    winter = datetime(2025, 1, 1, 9, tzinfo=ZoneInfo("Europe/Paris"))
    run = version(False).run({"meetings": [{"when": winter}] * 2})
    meetings = answer(version(True), run, True).state.meetings
    assert [meeting.when.tzname() for meeting in meetings] == ["CEST", "CET"]
