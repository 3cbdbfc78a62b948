"""Agents with more to look at. Every one plays a script."""

import asyncio
import time

from agentgraph import END, Agent, Context, Graph, Usage, tool
from agentgraph.testing import ScriptedModel, call
from tests.view.samples import Batch, Count


@tool(read_only=True)
def look_up(order: int) -> str:
    """Say where an order is."""
    time.sleep(0.02 if order == 17 else 0.06)
    return f"Order {order} is a desk for 240.00, shipped."


@tool(requires_approval="always")
def refund(order: int, amount: float, note: str = "") -> str:
    """Pay money back."""
    if amount == 13:
        raise ConnectionRefusedError("the bank is closed")
    return f"Refunded {amount:.2f}."


def read_policy(topic: str) -> str:
    """Read a policy."""
    return "Damaged goods are refunded in full."


def _model(reply, tokens):
    async def slowly(request):
        await asyncio.sleep(0.02)
        return reply(request.messages[-1])

    return ScriptedModel(slowly, usage=Usage(tokens, 30))


def _triage(last):
    if last.role == "user" and "damaged" not in last.text:
        return f"Hello. You said: {last.text}"
    if last.role == "user":
        return [call("look_up", order=17), call("look_up", order=18), call("track", parcel="1Z")]
    if last.is_error:
        return call("policies", query="What do we do about damage?")
    return call("transfer_to_billing")


def _billing(last):
    if "has the conversation" in last.text:
        return call("refund", order=17, amount=240)
    return f"That is settled. {last.text}"


def support(store=None, **options):
    """Looks up two orders, calls a tool that is not there, asks a sub-agent, and hands off to refund."""
    reading = _model(
        lambda m: m.text if m.role == "tool" else call("read_policy", topic="damage"), 90
    )
    policies = Agent(reading, "You know the rules.", [read_policy], name="policies")
    billing = Agent(_model(_billing, 900), "You handle refunds.", [refund], name="billing")
    options = {"approver": None, "display": "off", "store": store, "name": "support"} | options
    tools = [look_up, policies]
    return Agent(_model(_triage, 400), "You help customers.", tools, handoffs=[billing], **options)


def complaint(agent, **options):
    """A thread's second turn, paused at the approval of a refund."""
    agent.run("I am Ada, from Zürich.", thread="acme/ada", tags={"tenant": "acme"})
    return agent.run("My desk came damaged. I want a refund.", thread="acme/ada", **options)


def parse_price(text: str) -> float:
    try:
        return float(text)
    except ValueError as error:
        raise LookupError("the price list is damaged") from error


async def price(count: Count, ctx: Context[None]) -> None:
    await ctx.effect("price", parse_price, "n/a" if count.n == 57 else "1", idempotent=True)


def _spreading(child, name):
    async def spread(batch, ctx: Context[None]) -> None:
        width = getattr(batch, "width", 2)
        given = (
            Count(n=getattr(batch, "n", 0) * i if name == "shelf" else i) for i in range(width)
        )
        await ctx.gather(*(ctx.call(f"{name} {i}", child, one) for i, one in enumerate(given)))

    return spread


shelf = Graph(
    Count, {_spreading(Graph(Count, {price: END}, name="item"), "shelf"): END}, name="shelf"
)
stocktake = Graph(Batch, {_spreading(shelf, "aisle"): END}, name="stocktake")


def deep_failure(store=None):
    """Fails two levels down, in the 58th of 60 children."""
    try:
        stocktake.run(Batch(width=60), store=store)
    except LookupError as error:
        return error.run
    raise AssertionError("the run did not fail")
