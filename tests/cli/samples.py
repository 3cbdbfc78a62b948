"""The source of small targets."""

COUNTER = """
from agentgraph import END, Graph, State

class Count(State):
    n: int = 0
    label: str = ""

def double(count: Count) -> None:
    count.n *= 2

graph = Graph(Count, {double: END})
"""

MAILER = """
from pathlib import Path
from agentgraph import Agent, tool

@tool(requires_approval="once")
def send(to: str) -> str:
    "Send the mail."
    with Path("sent.txt").open("a") as sent:
        sent.write(to + "\\n")
    return "sent"

agent = Agent("auto", "You send mail.", [send])
"""

# Its effect leaves a line in a file, and then waits for a line on standard input.
SHIPPER = """
import sys
from pathlib import Path
from agentgraph import END, Context, Graph, State

class Order(State):
    tracking: str = ""

def post() -> str:
    with Path("parcels.txt").open("a") as parcels:
        parcels.write("parcel\\n")
    print("posted", flush=True)
    sys.stdin.readline()
    return "T-1"

async def ship(order: Order, ctx: Context[None]) -> None:
    order.tracking = await ctx.effect("post", post)

def file(order: Order) -> None: ...

graph = Graph(Order, {ship: file, file: END})
"""


def asking(**types):
    """A graph that asks a question of each type at once, and keeps the answers' reprs."""
    asks = ", ".join(f"ctx.ask({key!r}, '{key}?', answer={hint})" for key, hint in types.items())
    return f"""
from datetime import date
from typing import Annotated, Literal
from pydantic import AfterValidator
from agentgraph import END, Context, Graph, State

class Form(State):
    answers: list[str] = []

async def ask(form: Form, ctx: Context[None]) -> None:
    form.answers = [repr(answer) for answer in await ctx.gather({asks})]

graph = Graph(Form, {{ask: END}})
"""
