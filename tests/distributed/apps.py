"""What the workers of these tests run. Each keeps its traces in files in the working folder."""

import asyncio
import os
import sys
import time
from pathlib import Path
from typing import Annotated, Literal

from pydantic import AfterValidator

from agentgraph import END, Agent, Context, Graph, State, Workspace, tool
from agentgraph.testing import ScriptedModel, call

MODEL_SECONDS = 0.2


def note(name, line):
    with Path(name).open("a") as file:
        file.write(f"{line}\n")


def lines(name):
    return Path(name).read_text().splitlines() if Path(name).exists() else []


def pay(reference: str) -> str:
    """Not idempotent: each call adds a line to the ledger."""
    note("payers", os.getpid())
    time.sleep(0.02)
    note("ledger", reference)
    time.sleep(0.02)
    return f"paid {reference}"


async def _settle(request):
    """Pay once for each word of the query, and take 200 ms over every reply."""
    await asyncio.sleep(MODEL_SECONDS)
    query = next(message.text for message in request.messages if message.role == "user")
    owed = query.split()[sum(message.role == "tool" for message in request.messages) :]
    return call("pay", reference=owed[0]) if owed else "All paid."


payer = Agent(ScriptedModel(_settle), tools=pay, name="payer")
careful = Agent(ScriptedModel(_settle), tools=tool(pay, requires_approval="always"), name="careful")


def remember(workspace: Workspace) -> str:
    workspace["calls"] = workspace.get("calls", 0) + 1
    return str(workspace["calls"])


def _recall(request):
    last = request.messages[-1]
    if last.role == "tool":
        return f"{len(request.messages)} messages, {last.text} calls"
    return call("remember")


forgetful = Agent(ScriptedModel(_recall), tools=remember, name="forgetful")


class Job(State):
    name: str = "job"
    steps: int = 1
    done: int = 0
    load: str = ""


def count(job: Job) -> Literal["more", "enough"]:
    job.done += 1
    return "more" if job.done < job.steps else "enough"


counter = Graph(Job, {count: {"more": count, "enough": END}}, name="counter")


def pass_gate(name: str) -> str:
    """Note the call, then wait until the file `open` exists."""
    note("calls", f"{name} {os.getpid()}")
    while not Path("open").exists():
        time.sleep(0.02)
    return name


async def first(job: Job, ctx: Context) -> None:
    await ctx.effect("gate", pass_gate, "first")


async def second(job: Job, ctx: Context) -> None:
    await ctx.effect("gate", pass_gate, "second")


gated = Graph(Job, {first: second, second: END}, name="gated")


async def call_gated(job: Job, ctx: Context) -> None:
    await ctx.call("child", gated, job)


nested = Graph(Job, {call_gated: END}, name="nested")


def _even(number: int) -> int:
    if number % 2:
        raise ValueError("it is odd")
    return number


async def ask_steps(job: Job, ctx: Context) -> None:
    job.steps = await ctx.ask("steps", "How many?", answer=Annotated[int, AfterValidator(_even)])


picky = Graph(Job, {ask_steps: END}, name="picky")


async def misbehave(job: Job) -> None:
    if job.name == "exit":
        sys.exit(1)
    if job.name == "block":
        note("calls", "block")
        time.sleep(5)  # on the loop, for longer than the heartbeat's timeout
    elif not Path("mended").exists():
        raise ValueError("the disk is on fire")


unruly = Graph(Job, {misbehave: END}, name="unruly")


async def parse(job: Job, ctx: Context) -> None:
    """The job called `poison` kills its process, as running out of memory would."""
    if job.name == "poison":
        while len(set(lines("calls"))) < job.steps:
            await asyncio.sleep(0.02)
        note("deaths", os.getpid())
        os._exit(9)
    note("calls", job.name)
    # Beside the poison it would never finish.
    while len(lines("deaths")) < 2:
        await asyncio.sleep(0.02)
    await asyncio.sleep(0.3)


parser = Graph(Job, {parse: END}, name="parser")


async def think(job: Job) -> None:
    await asyncio.to_thread(pass_gate, "think")


async def charge(job: Job, ctx: Context) -> None:
    await ctx.effect("charge", pay, job.name)


checkout = Graph(Job, {think: charge, charge: END}, name="checkout")


async def await_parcel(job: Job, ctx: Context[str]) -> None:
    await ctx.receive("shipped", str)
    await ctx.ask("thank", "Thank them?", answer=bool)
    await ctx.effect("thank", pay, ctx.deps)


parcels = Graph(Job, {await_parcel: END}, deps=str, name="parcels").bind("the command's deps")


def parcels_on_workers():
    return parcels.bind("the worker's deps")
