"""A support service: one agent for all customers, which hands questions of money to another."""

from datetime import timedelta
from pathlib import Path

from agentgraph import Agent, Deps, Limits, tool

DEFAULT_INPUT = "Where is order 17?"
ORDERS = {
    "ada": {17: "a desk for 240.00, shipped", 18: "a lamp for 34.50, delivered"},
    "bob": {19: "a chair for 89.00, not yet shipped"},
}


class Shop:
    """Stands for the shop's services, as one customer may use them. A refund is a line in a file."""

    def __init__(self, user: str) -> None:
        self.user = user

    def order(self, number: int) -> str:
        if number not in ORDERS.get(self.user, {}):
            raise LookupError(f"{self.user} has no order {number}.")
        return ORDERS[self.user][number]

    def refund(self, number: int, amount: float) -> None:
        self.order(number)
        with Path("refunds.txt").open("a") as ledger:
            ledger.write(f"{self.user} {number} {amount:.2f}\n")


@tool(read_only=True)
def look_up(shop: Deps[Shop], order: int) -> str:
    """Say what an order holds, and where it is."""
    return shop.order(order)


@tool(requires_approval=lambda amount: amount > 100, approval_timeout=timedelta(days=1))
def refund(shop: Deps[Shop], order: int, amount: float) -> str:
    """Pay money back for an order."""
    shop.refund(order, amount)
    return f"Refunded {amount:.2f}."


billing = Agent("auto", "You handle refunds.", [look_up, refund], name="billing", deps=Shop)
agent = Agent(
    "auto",
    lambda shop: f"You help {shop.user} with their orders. Hand refunds to billing.",
    [look_up],
    name="support",
    deps=Shop,
    handoffs=[billing],
    limits=Limits(context_tokens=8000),
).bind(make=lambda tags: Shop(tags.get("user", "ada")))
