"""Graphs and runs to look at. Every agent here plays a script."""

import asyncio
from contextlib import suppress
from typing import Literal

from tenacity import Retrying, stop_after_attempt

from agentgraph import (
    END,
    Agent,
    Context,
    Graph,
    ReActAgent,
    RefusedError,
    State,
    Usage,
    node,
    tool,
)
from agentgraph.graphs import quadratic
from agentgraph.testing import ScriptedModel, call

HOSTILE = (
    '</script><img src=x onerror="window.hacked=1"> "q" \\N \\ <b>&amp; \u202eabc \x1b[2J שלום 你好'
)
HOSTILE_SHOWN = HOSTILE.replace("\u202e", "\\u202e").replace("\x1b", "\\x1b")


def react_run(store=None):
    script = [
        "I need the roots of x^2+2x-3=0, so I will solve it with a = 1, b = 2 and c = -3.",
        call("solveQuadraticEquation", a=1, b=2, c=-3),
        "The roots are -3 and 1. Next I pick the smaller one.",
        call("smallestRealNumber", x1="-3", x2="1"),
        "The smallest root is -3, so I am done.",
        call("finalAnswer"),
        "The smallest root of x^2+2x-3=0 is -3.",
    ]
    model = ScriptedModel(script, usage=Usage(300, 20))
    agent = ReActAgent(
        model, quadratic.SYSTEM_PROMPT, quadratic.agent.tools, display="off", store=store
    )
    return agent.run(quadratic.DEFAULT_INPUT)


@tool(requires_approval="once")
def send_payment(to: str, amount: float) -> str:
    """Pay someone."""
    return f"Paid {amount} to {to}."


def _pay_twice(request):
    results = [message.text for message in request.messages if message.role == "tool"]
    if len(results) >= 2 or (results and "denied" in results[-1]):
        return f"Finished. {results[-1]}"
    return call("send_payment", to=["Acme Ltd", "Globex"][len(results)], amount=1250)


def payer(store=None, **options):
    model = ScriptedModel(_pay_twice, usage=Usage(180, 25))
    options = {"approver": None, "display": "off", "name": "payments"} | options
    return Agent(model, "You pay invoices.", [send_payment], store=store, **options)


class Order(State):
    item: str = "kettle"
    trouble: Literal["none", "timeout", "broken", "empty"] = "none"
    log: list[str] = []


def reserve(order: Order) -> Literal["in stock", "sold out"]:
    order.log.append("reserved")
    return "sold out" if order.trouble == "empty" else "in stock"


def charge_card(item: str, trouble: str) -> str:
    if trouble == "timeout":
        raise TimeoutError("the bank did not answer")
    if trouble == "broken":
        raise ConnectionError("the bank refused the connection")
    return f"receipt for {item}"


@node(retry=Retrying(stop=stop_after_attempt(2)))
async def charge(order: Order, ctx: Context[None]) -> Literal["paid"]:
    order.log.append(
        await ctx.effect("charge", charge_card, order.item, order.trouble, idempotent=True)
    )
    return "paid"


def ship(order: Order) -> None:
    order.log.append("shipped")


def release(order: Order) -> None:
    order.log.append("released")


orders = Graph(
    Order,
    {
        reserve: {"in stock": charge, "sold out": END},
        charge: {"paid": ship, TimeoutError: release},
        ship: END,
        release: END,
    },
    name="orders",
)


def failed_run(store=None):
    try:
        orders.run(Order(trouble="broken"), store=store)
    except ConnectionError as error:
        return error.run
    raise AssertionError("the run did not fail")


class Count(State):
    n: int = 0
    until: int = 3


def tick(count: Count) -> Literal["again", "enough"]:
    count.n += 1
    return "again" if count.n < count.until else "enough"


counter = Graph(Count, {tick: {"again": tick, "enough": END}}, name="counter")


class Batch(State):
    width: int = 3
    total: int = 0


@node(calls=[counter])
async def spread(batch: Batch, ctx: Context[None]) -> None:
    calls = (ctx.call(f"part {i}", counter, Count(until=2)) for i in range(batch.width))
    batch.total = sum(count.n for count in await ctx.gather(*calls))


def report(batch: Batch) -> None:
    pass


fan_out = Graph(Batch, {spread: report, report: END}, name="fan_out")


def pipeline():
    """30 nodes: ten stages that each prepare and check, and repair if need be."""

    def work(count: Count) -> None:
        count.n += 1

    def check(count: Count) -> Literal["ok", "bad"]:
        return "bad" if count.n in (3, 9) else "ok"

    names = "fetch parse clean join enrich score rank render sign publish"
    stages = [
        (node(work, name=name), node(check, name=f"check_{name}"), node(work, name=f"fix_{name}"))
        for name in names.split()
    ]
    table = {}
    for (first, test, fix), following in zip(stages, [*stages[1:], [END]], strict=True):
        table |= {first: test, test: {"ok": following[0], "bad": fix}, fix: first}
    return Graph(Count, table, name="pipeline")


class Note(State):
    text: str = ""


def echo(text: str) -> str:
    return text


async def await_job(note: Note, ctx: Context[None]) -> str:
    winner, _ = await ctx.race(
        finished=ctx.receive("finished", str),
        stopped=ctx.ask("stop", "Stop the job?", answer=bool),
        late=ctx.sleep("late", 600),
    )
    return winner


jobs = Graph(Note, {await_job: {"finished": END, "stopped": END, "late": END}}, name="jobs")


async def nap(note: Note, ctx: Context[None]) -> None:
    await ctx.sleep("nap", 2)


napping = Graph(Note, {nap: END}, name="napping")


def outrun(store=None):
    """Paused after a race that a read, a payment and a waiting child have lost."""

    async def quote() -> None:
        await asyncio.sleep(600)

    async def listen(note: Note, ctx: Context[None]) -> None:
        await ctx.gather(ctx.receive("news", str), ctx.effect("poll", quote, read_only=True))

    async def buy(note: Note, ctx: Context[None]) -> None:
        is_paying = asyncio.Event()

        async def wire() -> str:
            is_paying.set()
            await asyncio.sleep(0.05)
            return "receipt"

        async def pay_last():
            await asyncio.sleep(0.2)
            await ctx.effect("wire", wire)

        await ctx.race(
            read=ctx.effect("quote", quote, read_only=True),
            child=ctx.call("listener", Graph(Note, {listen: END}, name="listener"), Note()),
            paid=pay_last(),
            quick=is_paying.wait(),
        )
        await ctx.ask("close", "Close it?", answer=bool)

    return Graph(Note, {buy: END}, name="buying").run(Note(), store=store)


def three_errors(store=None):
    """Done, after a call that was refused, one that failed and one that is in doubt."""

    def raising(name, error):
        def function() -> None:
            raise error

        function.__name__ = name
        return function

    async def pay(note: Note, ctx: Context[None]) -> None:
        errors = {"card": RefusedError("no"), "cheque": ValueError("odd"), "wire": TimeoutError()}
        for name, error in errors.items():
            with suppress(type(error)):
                await ctx.effect(name, raising(name, error))

    return Graph(Note, {pay: END}, name="paying").run(Note(), store=store)


def bill(item: int, key: str = "") -> str:
    raise ValueError("odd reply")


async def bill_again(count: Count, ctx: Context[None]) -> None:
    with suppress(ValueError):
        await ctx.effect("first", bill, 1)
    await ctx.effect("second", bill, 1)


async def bill_next(count: Count, ctx: Context[None]) -> Literal["next", "end"]:
    count.n += 1
    with suppress(ValueError):
        await ctx.effect("bill", bill, count.n, ctx.idempotency_key("bill"), idempotent=True)
    return "next"


def transfer(amount: int) -> str:
    """Send money."""
    raise TimeoutError


retrying = Graph(Count, {bill_again: END}, name="retrying")
looping = Graph(Count, {bill_next: {"next": bill_next, "end": END}}, name="looping")


def teller(store=None):
    async def pay(count: Count, ctx: Context[None]) -> None:
        await ctx.effect("transfer", transfer, 6)

    clerk = Graph(Count, {pay: END}, name="clerk")
    model = ScriptedModel([call("transfer", amount=5), "Sorry.", call("clerk")])
    return Agent(model, tools=[transfer, clerk], name="teller", display="off", store=store)


def doubts(store):
    """Runs that ask about a call that failed, one with a stale key, and one of an earlier run."""
    for graph in (retrying, looping):
        graph.run(Count(), store=store)
    agent = teller(store)
    for _ in range(2):
        agent.run("Pay", thread="ada")


def lookalikes():
    """A run whose effects resemble a tool call and a model call, and are neither."""

    def search(arguments: dict) -> dict:
        return {"hits": 3}

    def complete(request: dict) -> dict:
        return {"finish": "stop", "message": {"role": "assistant", "tool_calls": [{"id": "1"}]}}

    async def work(note: Note, ctx: Context[None]) -> None:
        await ctx.effect("search", search, {"for": "cats"})
        request = {"messages": [{"role": "tool", "content": "Hi"}], "tool_choice": {"type": "any"}}
        await ctx.effect("complete", complete, request)

    return Graph(Note, {work: END}).run(Note())


def hostile_graph(name=HOSTILE):
    """`name` is the name of the graph, a node and an edge, and HOSTILE is in all that it stores."""

    async def speak(note: Note, ctx: Context[None]) -> str:
        note.text = await ctx.effect(HOSTILE, echo, HOSTILE)
        return name

    async def confirm(note: Note, ctx: Context[None]) -> None:
        note.text = await ctx.ask("confirm", HOSTILE, answer=str, about={HOSTILE: HOSTILE})

    return Graph(Note, {node(speak, name=name): {name: confirm}, confirm: END}, name=name)
