"""A supervisor that hands a request to two agents in turn, until it can answer."""

from pathlib import Path
from typing import Literal

from pydantic import BaseModel, Field

from agentgraph import END, Agent, Context, Graph, State, node, tool
from agentgraph.agent import ask_model
from agentgraph.models import AutoModel, Model

DEFAULT_INPUT = '{"request": "What do 12 lamps cost?"}'
PRICES = {"chair": 89.0, "desk": 240.0, "lamp": 34.5}
SUPERVISOR = (
    "You lead a shop's team. The clerk looks up the price of one item. The accountant multiplies "
    "a known price by a quantity, and writes invoices. Say who works next, and what they must do. "
    "Choose nobody once the reports settle the request. For 3 rugs, you would say in turn:\n"
    'With no report: {"worker": "clerk", "task": "What does one rug cost?"}\n'
    'After the clerk reports: {"worker": "accountant", "task": "Multiply the price 20 by 3."}\n'
    'After the accountant reports: {"worker": "nobody", "task": ""}'
)


@tool(read_only=True)
def unit_price(item: str) -> float:
    """Look up the price of one item."""
    if (name := item.strip().lower().removesuffix("s")) not in PRICES:
        raise LookupError(f"The shop sells only: {', '.join(PRICES)}.")
    return PRICES[name]


@tool(read_only=True)
def multiply(price: float, quantity: int) -> float:
    """Multiply a price by a quantity."""
    return round(price * quantity, 2)


@tool(requires_approval="always")
def write_invoice(customer: str, total: float) -> str:
    """Bill a customer. Use it only when an invoice is asked for."""
    with Path("invoices.txt").open("a", encoding="utf-8") as invoices:
        invoices.write(f"{customer!r} {total:.2f}\n")
    return "The invoice is written."


clerk = Agent(
    "auto",
    "Look up prices with your tool, then state them.",
    [unit_price],
    max_iterations=4,
    name="clerk",
)
accountant = Agent(
    "auto",
    "Use your tools for all arithmetic, then state the result.",
    [multiply, write_invoice],
    max_iterations=4,
    name="accountant",
)


class Assignment(BaseModel):
    worker: Literal["clerk", "accountant", "nobody"]
    task: str


class Job(State):
    request: str = Field(min_length=1)
    max_turns: int = Field(default=4, ge=1, le=20)
    task: str = ""
    reports: list[str] = []
    answer: str | None = None

    def briefing(self, last_line: str) -> str:
        return "\n".join([f"Request: {self.request}", *self.reports, last_line])


async def supervise(
    job: Job, ctx: Context[Model]
) -> Literal["clerk", "accountant", "nobody", "limit"]:
    if len(job.reports) >= job.max_turns:
        return "limit"
    prompt = job.briefing("Who works next?")
    assignment = await ask_model(
        ctx, "assign", ctx.deps, prompt, system=SUPERVISOR, response_format=Assignment
    )
    job.task = assignment.task
    return assignment.worker


@node(calls=[clerk])
async def ask_clerk(job: Job, ctx: Context[Model]) -> None:
    report = await clerk.call(ctx, "clerk", job.task)
    job.reports.append(f"The clerk reports: {report}")


@node(calls=[accountant])
async def ask_accountant(job: Job, ctx: Context[Model]) -> None:
    report = await accountant.call(ctx, "accountant", job.briefing(f"Your task: {job.task}"))
    job.reports.append(f"The accountant reports: {report}")


async def conclude(job: Job, ctx: Context[Model]) -> None:
    prompt = job.briefing("Answer the request in a sentence, from the reports alone.")
    job.answer = await ask_model(ctx, "answer", ctx.deps, prompt)


graph = Graph(
    Job,
    {
        supervise: {
            "clerk": ask_clerk,
            "accountant": ask_accountant,
            "nobody": conclude,
            "limit": conclude,
        },
        ask_clerk: supervise,
        ask_accountant: supervise,
        conclude: END,
    },
    deps=Model,
    name="supervisor",
).bind(AutoModel())
