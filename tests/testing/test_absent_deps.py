import sqlite3
from collections.abc import Callable
from dataclasses import dataclass
from decimal import Decimal
from functools import cached_property

import pytest

from agentgraph import Context, GraphError, ReplayError
from agentgraph.testing import run_graph, run_node
from tests.kit import Box, only
from tests.testing.shop import Bank, Order, Receipt, shop


@dataclass
class Services:
    bank: Bank
    send: Callable[[int], Receipt]
    db: sqlite3.Connection | None = None
    limit: Decimal = Decimal(9)
    name: str = "shop"

    @property
    def second(self) -> Bank:
        return self.bank

    @cached_property
    def third(self) -> Bank:
        return self.bank

    @staticmethod
    def quote(amount: int) -> Receipt:
        return Receipt(number=1)

    @classmethod
    async def fetch(cls, amount: int) -> Receipt:
        return Receipt(number=1)


def services():
    return Services(Bank(), Services.quote)


@pytest.mark.parametrize(
    "pick",
    [
        lambda deps: deps.bank.pay,
        lambda deps: deps.second.pay,
        lambda deps: deps.third.pay,
        lambda deps: deps.send,
        lambda deps: deps.quote,
        lambda deps: deps.fetch,
    ],
)
def test_a_declared_function_can_be_named_and_keeps_its_type(pick):
    async def pay(box, ctx):
        box.count = (await ctx.effect("pay", pick(ctx.deps), 5)).day.year

    graph = only(pay, deps=Services)
    assert graph.replay(graph.run(Box(), deps=services())).state.count == 2024


def test_a_constructors_parameter_declares_an_attribute():
    class Plain:
        def __init__(self, bank: Bank | None = None):
            self.bank = bank or Bank()

    async def pay(box, ctx: Context[Plain]):
        box.count = (await ctx.effect("pay", ctx.deps.bank.pay, 5)).number

    assert run_node(pay, Box(), effects={"pay": {"number": 3}}).state.count == 3


def test_deps_can_be_arguments():
    async def pay(box, ctx):
        box.count = await ctx.effect("pay", lambda deps, bank: 1, ctx.deps, ctx.deps.bank)

    graph = only(pay, deps=Services)
    assert graph.replay(graph.run(Box(), deps=services())).state.count == 1


@pytest.mark.parametrize(
    ("use", "path"),
    [
        (lambda deps: deps.name, "name"),
        (lambda deps: deps.db is None, "db"),
        (lambda deps: deps.limit > 5, "limit"),
        (lambda deps: deps.limit == 9, "limit"),
        (lambda deps: f"{deps.limit}", "limit"),
        (lambda deps: deps.bank.pay(1).number, "bank.pay"),
        (lambda deps: len(deps.bank.paid), "bank.paid"),
    ],
)
def test_any_other_use_asks_for_deps_and_is_no_divergence(use, path):
    async def read(box, ctx):
        box.value = use(ctx.deps)

    graph = only(read, deps=Services)
    run = graph.run(Box(), deps=services())
    with pytest.raises(GraphError, match=f"uses ctx.deps.{path},.*Pass deps=") as raised:
        graph.replay(run)
    assert not isinstance(raised.value, ReplayError)
    assert graph.replay(run, deps=services()).state == run.state


def test_a_method_written_in_c_can_be_named():
    async def commit(box, ctx: Context[sqlite3.Connection]):
        await ctx.effect("commit", ctx.deps.commit)

    assert run_node(commit, Box(), effects={"commit": None}).effects[0].name == "commit"


@pytest.mark.parametrize("run", [run_node, lambda node, *a, **k: run_graph(only(node), *a, **k)])
def test_no_effect_reaches_the_deps_that_a_child_is_bound_to(run):
    real, fake, answers = Bank(), Bank(), {"shop/ok": True}

    async def order(box, ctx):
        box.count = (await ctx.call("shop", shop.bind(real), Order())).receipt.number

    with pytest.raises(GraphError, match="Pass deps="):
        run(order, Box(), answers=answers, effects={"shop/mistyped": {"number": 7}})
    given = {"shop/pay": Receipt(number=7)}
    assert run(order, Box(), answers=answers, effects=given).state.count == 7
    run(order, Box(), answers=answers, deps=fake)
    assert (real.paid, fake.paid) == ([], [5])
