"""Type checkers catch users' mistakes, with no plugin."""

import json
import re
import subprocess
import sys
from pathlib import Path

import pytest

PROGRAM = """
from typing import Literal
from agentgraph import END, Agent, Client, Context, Graph, Guard, Log, ReActAgent, State, Table, node

class Bank:
    def refund(self, amount: float) -> str: return "ok"

class Ticket(State):
    amount: float
    paid: bool = False
    notes: Log[str] = Log()

class Other(State):
    pass

def triage(ticket: Ticket) -> Literal["valid", "spam"]:
    ticket.notes += ["seen"]
    ticket.notes = ticket.notes[-9:] + [ticket.notes.pop(0).upper()]
    return "valid"

async def review(ticket: Ticket, ctx: Context[Bank]) -> Literal["yes", "no"]:
    ticket.paid = await ctx.ask("refund", "Refund?", answer=bool)
    return "yes"

@node(timeout=5)
async def pay(ticket: Ticket, ctx: Context[Bank]) -> None:
    receipt: str = await ctx.effect("refund", ctx.deps.refund, ticket.amount)

refunds = Graph(
    Ticket,
    {triage: {"valid": review, "spam": END}, review: {"yes": pay, "no": END, OSError: END}, pay: END},
    deps=Bank,
    guards=[Guard(review, "yes", protects=pay)],
)
amount: float = refunds.run(Ticket(amount=1), deps=Bank()).state.amount
table: Table[Ticket, Bank] = refunds.table
table[triage] = {"valid": pay, "spam": END}
Graph(Ticket, {triage: {"valid": END, "spam": END}}).run(Ticket(amount=1))

def stranger(other: Other) -> None: ...

async def mistakes(ticket: Ticket, ctx: Context[Bank]) -> Literal["yes"]:
    ticket.payed = True  # mistake: a misspelt field
    ticket.notes.append(1)  # mistake: a wrong item
    ticket.amount = "much"  # mistake: a wrong value type
    await ctx.effect("refund", ctx.deps.refnud, 1)  # mistake: a misspelt dependency
    ticket.paid = await ctx.effect("refund", ctx.deps.refund, 1)  # mistake: an effect's type
    return "maybe"  # mistake: an undeclared label

Graph(Ticket, {stranger: END})  # mistake: a node of another state type
Graph(Ticket, {triage: {"valid": stranger, "spam": END}})  # mistake: the same, as a target
refunds.run(Other(), deps=Bank())  # mistake: another state
refunds.run(Ticket(amount=1), deps="bank")  # mistake: other deps

typed, plain = Agent("auto", response_format=Ticket), ReActAgent("auto", name="plain")
text: str = plain.run("Hi.", thread="t").output.upper()
amount = typed.run("Hi.").output.amount + plain.run("Hi.", response_format=Ticket).output.amount
Agent("auto", response_format={"a": 0}).run("Hi.").output["a"]
typed.resume("id", {}).output.amuont  # mistake: a misspelt field of the output
ReActAgent("auto", response_format=Ticket).run("Hi.").output.amuont  # mistake: the same
plain.run("Hi.", response_format=Ticket).output.amuont  # mistake: the same, for one run
plain.run("Hi.").output.amount  # mistake: text has no fields

async def forms(client: Client) -> float:
    await refunds.aresume("id", {}, deps="bank")  # mistake: other deps, in an async form
    refunds.stream(Other(), deps=Bank())  # mistake: another state, in a stream
    refunds.astream_recover("id").run.state.amuont  # mistake: a misspelt field of a stream's run
    refunds.fork("id", deps=Bank())  # mistake: a missing argument
    typed.stream("Hi.", thread=1)  # mistake: an option of the wrong type
    (await typed.arecover("id")).output.amuont  # mistake: a misspelt field, in an async form
    client.answer("id", {}, by=1)  # mistake: the same for a client
    id: str = await client.asubmit(typed, "Hi.")
    async for event in typed.astream_resume(id, {}, by="ada"):
        id = event.run_id
    return (await refunds.await_run(id, deps=Bank())).state.amount + typed.stream("Hi.").run.output.amount
"""
MISTAKES = {n for n, line in enumerate(PROGRAM.splitlines(), 1) if "# mistake" in line}
ROOT = Path(__file__).parents[2]


def check(*command):
    Path("program.py").write_text(PROGRAM)
    return subprocess.run(
        [sys.executable, "-m", *command, "program.py"], capture_output=True, text=True
    ).stdout


def test_mypy_finds_each_mistake_and_nothing_else(monkeypatch):
    monkeypatch.setenv("MYPYPATH", str(ROOT))
    # The SDKs have no bearing on this, and take most of a minute to read.
    Path("mypy.ini").write_text(
        "[mypy]\n[mypy-openai.*,torch.*,transformers.*,mcp.*]\nfollow_imports = skip\n"
    )
    report = check("mypy", "--strict", "--follow-imports=silent")
    assert set(map(int, re.findall(r"^program.py:(\d+): error", report, re.M))) == MISTAKES, report


def test_pyright_finds_each_mistake_and_nothing_else():
    pytest.importorskip("pyright", reason="pyright is not installed")
    Path("pyrightconfig.json").write_text(json.dumps({"extraPaths": [str(ROOT)]}))
    found = json.loads(check("pyright", "--outputjson", "--pythonpath", sys.executable))[
        "generalDiagnostics"
    ]
    assert {
        d["range"]["start"]["line"] + 1 for d in found if d["severity"] == "error"
    } == MISTAKES, found
