"""Bugs that were planted for `explore` to find, each with a twin that is right.

Each function takes whether to plant its bug, and gives the arguments of `explore`.
"""

from datetime import timedelta
from typing import Literal
from uuid import uuid4

from agentgraph import END, Agent, Deps, Graph, State, tool
from agentgraph.testing import ScriptedModel, call


class Bank:
    def __init__(self):
        self.paid, self.keys, self.log, self.balance = [], set(), [], 100

    def pay(self, amount: int, key: str = "") -> str:
        if key not in self.keys:
            self.paid.append(amount)
        self.keys |= {key} - {""}
        return "receipt"

    def pay_elsewhere(self, amount: int) -> str:
        return self.pay(amount)

    def note(self, what: str) -> None:
        self.log.append(what)

    def read(self) -> int:
        return self.balance

    def write(self, balance: int) -> None:
        self.balance = balance

    def take(self, amount: int) -> None:
        self.balance -= amount


class Order(State):
    amount: int = 5


def paid_once(run, bank):
    assert len(bank.paid) <= 1, "paid twice"


def case(table, invariant=paid_once, **options):
    graph = Graph(Order, table, deps=Bank, name="orders")
    return {
        "subject": graph,
        "given": Order(),
        "make_deps": Bank,
        "invariant": invariant,
        **options,
    }


def work_outside_an_effect(is_planted):
    async def charge(order, ctx):
        if is_planted:
            ctx.deps.pay(order.amount)
        else:
            await ctx.effect("charge", ctx.deps.pay, order.amount)

    return case({charge: END})


def falsely_idempotent(is_planted):
    async def charge(order, ctx):
        await ctx.effect("charge", ctx.deps.pay, order.amount, idempotent=is_planted)

    return case({charge: END})


def key_made_anew(is_planted):
    async def charge(order, ctx):
        key = str(uuid4()) if is_planted else ctx.idempotency_key("charge")
        await ctx.effect("charge", ctx.deps.pay, order.amount, key, idempotent=True)

    return case({charge: END})


def timeout_taken_for_a_failure(is_planted):
    async def charge(order, ctx):
        await ctx.effect("charge", ctx.deps.pay, order.amount)

    async def charge_backup(order, ctx):
        await ctx.effect("backup", ctx.deps.pay_elsewhere, order.amount)

    failure = OSError if is_planted else ConnectionRefusedError
    return case({charge: {None: END, failure: charge_backup}, charge_backup: END})


def compensation_that_fails(is_planted):
    async def charge(order, ctx):
        await ctx.effect("charge", ctx.deps.note, "charged")

    async def ship(order, ctx):
        await ctx.effect("ship", ctx.deps.note, "shipped")

    async def refund(order, ctx):
        await ctx.effect("refund", ctx.deps.note, "refunded")

    def settled(run, bank):
        assert run.status != "done" or len(bank.log) == 2, "charged for nothing"

    gives_up = {ConnectionRefusedError: END} if is_planted else {}
    table = {
        charge: ship,
        ship: {None: END, ConnectionRefusedError: refund},
        refund: {None: END, **gives_up},
    }
    return case(table, settled)


def race_between_branches(is_planted):
    async def spend(order, ctx):
        async def branch(who):
            if is_planted:
                balance = await ctx.effect(f"read {who}", ctx.deps.read, idempotent=True)
                await ctx.effect(f"write {who}", ctx.deps.write, balance - 10)
            else:
                await ctx.effect(f"take {who}", ctx.deps.take, 10)

        await ctx.gather(branch("a"), branch("b"))

    def adds_up(run, bank):
        assert run.status != "done" or bank.balance == 80, "an update was lost"

    return case({spend: END}, adds_up)


def event_that_meets_its_deadline(is_planted):
    async def await_parcel(order, ctx):
        await ctx.receive("shipped", bool, timeout=timedelta(days=3))

    async def refund(order, ctx) -> Literal["look again", "over"]:
        await ctx.effect("refund", ctx.deps.note, "refunded")
        return "look again" if is_planted else "over"

    async def last_look(order, ctx):
        await ctx.receive("shipped", bool, timeout=0)

    async def thank(order, ctx):
        await ctx.effect("thank", ctx.deps.note, "thanked")

    def one_ending(run, bank):
        assert len(bank.log) <= 1, "both refunded and thanked"

    table = {
        await_parcel: {None: thank, TimeoutError: refund},
        refund: {"look again": last_look, "over": END},
        last_look: {None: thank, TimeoutError: END},
        thank: END,
    }
    return case(table, one_ending, events={"shipped": [True]})


def model_calls_a_tool_twice(is_planted):
    @tool(requires_approval="always")
    def refund(bank: Deps[Bank], order: str) -> str:
        return bank.pay(5, "" if is_planted else order)

    agent = Agent(ScriptedModel(), tools=refund, deps=Bank, max_iterations=2)
    replies = ["Done.", call("refund", order="17")]
    return {
        "subject": agent,
        "given": "Refund 17.",
        "make_deps": Bank,
        "invariant": paid_once,
        "replies": replies,
    }


FAULTS_NEEDED = {
    work_outside_an_effect: 1,
    falsely_idempotent: 1,
    key_made_anew: 1,
    timeout_taken_for_a_failure: 1,
    compensation_that_fails: 2,
    race_between_branches: 0,
    event_that_meets_its_deadline: 0,
    model_calls_a_tool_twice: 0,
}
