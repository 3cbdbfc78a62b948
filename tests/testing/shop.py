"""The graph and the tools that the kit's tests run."""

from datetime import date
from typing import Literal

from pydantic import BaseModel
from tenacity import Retrying, stop_after_attempt, wait_fixed

from agentgraph import END, Context, Graph, State, node, tool


class Receipt(BaseModel):
    number: int
    day: date = date(2024, 1, 2)


class Bank:
    def __init__(self, *errors):
        self.paid = []
        self.errors = list(errors)

    def pay(self, amount: int) -> Receipt:
        if self.errors:
            raise self.errors.pop(0)
        self.paid.append(amount)
        return Receipt(number=len(self.paid))


class Order(State):
    amount: int = 5
    receipt: Receipt | None = None
    notes: list[str] = []


def triage(order: Order) -> Literal["valid", "spam"]:
    order.notes.append("seen")
    return "valid" if order.amount > 0 else "spam"


async def review(order: Order, ctx: Context[Bank]) -> Literal["yes", "no"]:
    return "yes" if await ctx.ask("ok", f"Pay {order.amount}?", answer=bool) else "no"


@node(retry=Retrying(stop=stop_after_attempt(3), wait=wait_fixed(3600)))
async def pay(order: Order, ctx: Context[Bank]) -> None:
    order.receipt = await ctx.effect("pay", ctx.deps.pay, order.amount)


async def apologise(order: Order, ctx: Context[Bank]) -> None:
    order.notes.append(f"sorry: {ctx.error}")


def build(triage=triage, review=review, pay=pay, **options):
    table = {
        triage: {"valid": review, "spam": END},
        review: {"yes": pay, "no": END},
        pay: {None: END, ConnectionError: apologise},
        apologise: END,
    }
    return Graph(Order, table, deps=Bank, name="shop", **options)


shop = build()


def add(a: int, b: int = 1) -> int:
    """Add two numbers."""
    return a + b


guarded_add = tool(add, requires_approval="always")
