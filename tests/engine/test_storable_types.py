"""A type that could never be stored is refused before anything runs, and no other type is."""

from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import InitVar, dataclass, field
from datetime import date
from enum import Enum, IntEnum, StrEnum
from typing import Annotated, Literal, NamedTuple, NotRequired

import pytest
from pydantic import BaseModel, BeforeValidator, Field, PlainSerializer, SecretStr, create_model
from typing_extensions import TypedDict

from agentgraph import GraphError, State
from tests.kit import Box, answer, only

Routes = dict[tuple[str, str], float]
Size = Enum("Size", {"SMALL": 1})
Corner = Enum("Corner", {"TOP": (0, 1)})
Mixed = Enum("Mixed", {"PAIR": (0, 1), "NAME": "name"})
Level = IntEnum("Level", ["LOW"])
Colour = StrEnum("Colour", ["RED"])


class Point(BaseModel, frozen=True):
    x: int = 0


class Tree(BaseModel):
    branches: "list[Tree]" = []
    routes: Routes = {}


class Leg(NamedTuple):
    routes: Routes


class Trip(TypedDict):
    routes: NotRequired[Routes]


class Reply(TypedDict):
    text: str
    calls: NotRequired[Iterable[str]]


class Hidden(BaseModel):
    code: int = Field(exclude=True)


class Login(BaseModel):
    password: SecretStr = SecretStr("")
    token: SecretStr | None = None
    routes: Routes = Field({}, exclude=True)


@dataclass
class Derived:
    total: int = field(default=0, init=False)


@dataclass
class Seeded:
    seed: InitVar[int]


def holding(hint):
    return create_model("Held", __base__=State, value=(hint, ...))


@pytest.mark.parametrize(
    ("hint", "words"),
    [
        (Routes, "value has keys that .* Use keys such as str"),
        (list[dict[str, Routes | None]], "value has keys"),
        (tuple[int, Routes], "value has keys"),
        (Tree, "value.routes has keys"),
        (Leg, "value.routes has keys"),
        (Trip, "value.routes has keys"),
        (Tree | Leg, "value.routes has keys"),
        (Counter[frozenset[int]], "value has keys"),
        (defaultdict[Point, int], "value has keys"),
        (dict[Size, int], "value has keys"),
        (dict[Literal[1, 2], int], "value has keys"),
        (Corner, "value has no member that comes back"),
        (Literal[Size.SMALL], "value has no member that comes back"),
        (set[list[int]], "value is a set of items that cannot be hashed"),
        (set[Login], "value is a set of items that cannot be hashed"),
        (SecretStr, "value is a secret"),
        (list[SecretStr] | None, "value is a secret"),
        (Iterable[int], "value is an iterator"),
        (type[int], "value is not JSON data"),
        (BaseModel, "value is a bare BaseModel"),
        (Hidden, "value.code is required, but left out"),
        (Seeded, "value.seed is required, but left out"),
        (Derived, "value has the field total with init=False"),
    ],
)
def test_it_is_refused_when_the_graph_is_built(hint, words):
    with pytest.raises(GraphError, match=f"Held.{words}"):
        only(lambda state: None, holding(hint))


Pair = Annotated[
    tuple[int, int], BeforeValidator(lambda key: key.split(",") if type(key) is str else key)
]
Shown = Annotated[SecretStr, PlainSerializer(lambda secret: secret.get_secret_value())]


@pytest.mark.parametrize(
    ("hint", "value"),
    [
        (dict[Pair, int], {(1, 2): 3}),
        (dict[str | tuple[int, int], int], {"a": 1}),
        (dict[int | None, int], {1: 1}),
        (dict[date, int], {date(2027, 1, 1): 1}),
        (dict[Level, Size], {Level.LOW: Size.SMALL}),
        (dict[Literal[Colour.RED], int], {Colour.RED: 1}),
        (Mixed, Mixed.NAME),
        (set[Point], {Point()}),
        (Shown, SecretStr("shown")),
        (Login, Login()),
        (Reply, {"text": "hello"}),
    ],
)
def test_a_type_with_values_that_come_back_is_kept(hint, value):
    held = holding(hint)
    assert only(lambda state: None, held).run(held(value=value)).state.value == value


def test_an_effect_is_refused_before_it_runs():
    calls = []

    def measure() -> Routes:
        calls.append(1)
        return {("Oslo", "Bergen"): 6.5}

    async def work(state, ctx):
        await ctx.effect("measure", measure)

    with pytest.raises(GraphError, match="the effect's result has keys"):
        only(work).run(Box())
    assert not calls


@pytest.mark.parametrize(
    "wait",
    [lambda ctx: ctx.ask("a", "Which?", answer=Tree), lambda ctx: ctx.receive("a", Tree)],
)
def test_a_wait_is_refused_before_it_begins(wait):
    async def work(state, ctx):
        await wait(ctx)

    with pytest.raises(GraphError, match=r"\.routes has keys") as caught:
        only(work).run(Box())
    assert not caught.value.run.questions


def test_an_answer_need_only_be_readable():
    async def work(state, ctx):
        state.count = (await ctx.ask("a", "Which?", answer=Hidden)).code

    graph = only(work)
    assert answer(graph, graph.run(Box()), {"code": 7}).state.count == 7
