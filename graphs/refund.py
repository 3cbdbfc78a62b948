"""A refund that waits for a person, and is paid once however the run is interrupted."""

from pathlib import Path
from typing import Literal

from agentgraph import END, Context, Graph, Guard, State


class Bank:
    """Stands for a payment service: each refund is a line in a file."""

    def __init__(self, ledger: Path = Path("refunds.txt")) -> None:
        self.ledger = ledger

    def refund(self, amount: float, reference: str) -> str:
        with self.ledger.open("a") as ledger:
            ledger.write(f"{reference} {amount:.2f}\n")
        return f"receipt-{reference[:8]}"


class Ticket(State):
    amount: float
    receipt: str | None = None


def triage(ticket: Ticket) -> Literal["valid", "spam"]:
    return "valid" if ticket.amount > 0 else "spam"


async def review(ticket: Ticket, ctx: Context[Bank]) -> Literal["yes", "no"]:
    approved = await ctx.ask("refund", f"Refund {ticket.amount:.2f}?", answer=bool)
    return "yes" if approved else "no"


async def pay(ticket: Ticket, ctx: Context[Bank]) -> None:
    reference = ctx.idempotency_key("refund")
    ticket.receipt = await ctx.effect("refund", ctx.deps.refund, ticket.amount, reference)


graph = Graph(
    Ticket,
    {
        triage: {"valid": review, "spam": END},
        review: {"yes": pay, "no": END},
        pay: END,
    },
    deps=Bank,
    guards=[Guard(review, "yes", protects=pay)],
    name="refund",
).bind(Bank())

DEFAULT_INPUT = '{"amount": 250}'
