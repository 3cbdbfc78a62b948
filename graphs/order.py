"""An order is charged, waits three days for its parcel, and is refunded if none comes."""

from datetime import timedelta
from pathlib import Path
from typing import Literal

from pydantic import BaseModel

from agentgraph import END, Context, Ensure, Graph, State


class Shop:
    """Stands for one tenant's payment and mail services: each call is a line in a file."""

    def __init__(self, tenant: str) -> None:
        self.tenant = tenant

    def record(self, what: str) -> None:
        with Path("orders.txt").open("a") as ledger:
            ledger.write(f"{self.tenant}: {what}\n")


class Order(State):
    cents: int
    tracking: str | None = None


class Shipped(BaseModel):
    tracking: str


class Cancelled(BaseModel):
    reason: str


async def charge(order: Order, ctx: Context[Shop]) -> None:
    await ctx.effect("charge", ctx.deps.record, f"charged {order.cents}")


async def await_parcel(order: Order, ctx: Context[Shop]) -> Literal["shipped", "cancelled"]:
    news = await ctx.receive("news", Shipped | Cancelled, timeout=timedelta(days=3))
    if isinstance(news, Cancelled):
        return "cancelled"
    order.tracking = news.tracking
    return "shipped"


async def thank(order: Order, ctx: Context[Shop]) -> None:
    await ctx.effect("thank", ctx.deps.record, f"thanked for {order.tracking}")


async def refund(order: Order, ctx: Context[Shop]) -> None:
    await ctx.effect("refund", ctx.deps.record, f"refunded {order.cents}")


graph = Graph(
    Order,
    {
        charge: await_parcel,
        await_parcel: {"shipped": thank, "cancelled": refund, TimeoutError: refund},
        thank: END,
        refund: END,
    },
    deps=Shop,
    guards=[Ensure(after=charge, reaches=[thank, refund])],
    name="order",
).bind(make=lambda tags: Shop(tags.get("tenant", "demo")))

DEFAULT_INPUT = '{"cents": 1999}'
