"""Runs that were stored in format 1 open whole, and go on.

The files in format-1/ were made by `record`, and stand for what users have. Never make them again.
"""

import shutil
from dataclasses import dataclass
from datetime import date
from pathlib import Path

import pytest

from agentgraph import (
    END,
    Agent,
    Graph,
    Migration,
    State,
    Usage,
    Workspace,
    load_run,
    node,
    open_store,
    tool,
)
from agentgraph.testing import ScriptedModel, call
from tests.kit import Outside, answer, only, tries

SAMPLES = Path(__file__).parent / "format-1"


class Order(State):
    queue: list[str] = []
    notes: dict[str, str] = {}
    day: date | None = None


@dataclass(frozen=True)
class Parcel:
    item: str
    tags: frozenset[str]


def shop(post, migrated=True):
    def check(order):
        raise KeyError("stock")

    def tidy(order):
        order.queue.pop(0)
        order.queue.append("late")
        order.notes = {"kept": order.notes["kept"]}
        order.day = date(2026, 1, 2)

    def send(parcel, *, weight) -> str:
        return post(f"{parcel.item} {weight}")

    async def confirm(order, ctx):
        receipt = await ctx.effect(
            "send", send, Parcel(order.queue[0], frozenset("ab")), weight=1.5, retry=tries(2)
        )
        if await ctx.ask("arrived", "Did it arrive?", answer=bool, about={"receipt": receipt}):
            order.notes["receipt"] = receipt

    child = only(confirm, Order)

    async def ship(order, ctx):
        done = await ctx.gather(
            *(ctx.call(item, child, Order(queue=[item])) for item in order.queue), limit=1
        )
        order.notes |= {one.queue[0]: one.notes.get("receipt", "lost") for one in done}

    table = {node(check, retry=tries(2)): {None: END, KeyError: tidy}, tidy: ship, ship: END}
    return Graph(Order, table, migrations=[Migration()] * migrated, name="shop")


def clerk(script, store, paid):
    @tool(requires_approval="always")
    def pay(workspace: Workspace, amount: int) -> str:
        workspace["total"] = workspace.get("total", 0) + paid(amount)
        return "paid"

    return Agent(
        ScriptedModel(script, usage=Usage(10, 2)),
        "Pay.",
        pay,
        store=store,
        display="off",
        approver=None,
        name="clerk",
    )


def record():
    with open_store(SAMPLES / "runs.db") as store:
        order = Order(queue=["old", "lamp"], notes={"kept": "é", "gone": ""})
        run = shop(Outside(OSError("down")), migrated=False).run(order, store=store)
        run = answer(shop(Outside()), run, True, by="ada")
        store.export(run.id, SAMPLES / "run.jsonl")
        agent = clerk([call("pay", amount=5), "Paid.", call("pay", amount=7)], store, Outside())
        answer(agent, agent.run("Pay five. " * 60), True)
        agent.run("Pay seven.")


@pytest.fixture
def store():
    shutil.copy(SAMPLES / "runs.db", "runs.db")
    with open_store("runs.db") as opened:
        yield opened


@pytest.mark.parametrize("source", ["store", "export"])
def test_a_graphs_run_opens_replays_and_goes_on_with_nothing_repeated(source, store):
    run = (
        store.load(store.runs(graph="shop")[0].id)
        if source == "store"
        else load_run(SAMPLES / "run.jsonl")
    )
    assert (run.status, run.path, run.steps[0].edge) == ("paused", ["check", "tidy"], "KeyError")
    assert run.state == {"queue": ["lamp", "late"], "notes": {"kept": "é"}, "day": "2026-01-02"}
    lamp = run.current.children[0].steps[0]
    assert (lamp.questions[0].answered_by, str(lamp.effects[0].errors[0])) == (
        "ada",
        "OSError: down",
    )
    assert run.draw("run.html").svg.count("ship") > 0

    post = Outside()
    assert shop(post).replay(run).status == "paused"
    finished = answer(shop(post), run, True)
    assert (finished.state.notes, post.calls) == (
        {"kept": "é", "lamp": "lamp 1.5", "late": "late 1.5"},
        [],
    )


def test_an_agents_conversation_goes_on(store):
    run = store.load(store.find("last").id)
    assert len(run.steps[0].effects[0].arguments["request"]["messages"]) == 6
    paid = Outside()
    agent = clerk(["Paid again."], store, paid)
    assert answer(agent, run, True).output == "Paid again."
    assert (paid.calls, agent.workspace, len(agent.messages), agent.usage) == (
        [7],
        {"total": 12},
        8,
        Usage(40, 8),
    )
