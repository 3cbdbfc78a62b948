"""Bugs that were planted for `explore` to find, each with a twin that is right.

Each function takes whether to plant its bug, and gives the arguments of `explore`.
"""

import asyncio
from contextlib import suppress
from datetime import timedelta
from functools import cached_property
from typing import Literal
from uuid import uuid4

from agentgraph import END, Agent, Deps, Graph, State, node, tool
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

    @cached_property
    def second(self):
        """Another bank, whose payments count as this one's do."""
        second = Bank()
        second.paid = self.paid
        return second

    def count_paid(self) -> int:
        return len(self.paid)

    def note(self, what: str) -> None:
        self.log.append(what)

    def read(self) -> int:
        return self.balance

    def write(self, balance: int) -> None:
        self.balance = balance

    def take(self, amount: int, who: str) -> None:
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
    return falls_back_on(OSError)(is_planted)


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
                await ctx.effect(f"take {who}", ctx.deps.take, 10, who)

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


def falls_back_on(caught, right=ConnectionRefusedError):
    """Makes a bug: a second bank is paid after the error `caught`."""

    def bug(is_planted):
        async def charge(order, ctx):
            await ctx.effect("charge", ctx.deps.pay, order.amount)

        async def charge_backup(order, ctx):
            await ctx.effect("backup", ctx.deps.second.pay, order.amount)

        failure = caught if is_planted else right
        return case({charge: {None: END, failure: charge_backup}, charge_backup: END})

    return bug


def lost_connection_taken_for_a_refusal(is_planted):
    return falls_back_on(ConnectionError)(is_planted)


class ReadTimeoutError(Exception):
    """As a client's own, which is no TimeoutError."""


class CardError(Exception):
    status_code = 402


def clients_timeout_taken_for_a_refusal(is_planted):
    errors = {"charge": [ReadTimeoutError(), CardError()]}
    return falls_back_on(ReadTimeoutError, CardError)(is_planted) | {"errors": errors}


def unknown_error_taken_for_a_refusal(is_planted):
    async def charge(order, ctx):
        try:
            await ctx.effect("charge", ctx.deps.pay, order.amount)
        except ConnectionRefusedError:
            await ctx.effect("backup", ctx.deps.pay_elsewhere, order.amount)
        except OSError:
            raise
        except Exception:
            if not is_planted:
                raise
            await ctx.effect("backup", ctx.deps.pay_elsewhere, order.amount)

    return case({charge: END})


def paid_if_done(run, bank):
    assert run.status != "done" or len(bank.paid) == 1, "not paid once"


def timeout_taken_for_success(is_planted):
    async def charge(order, ctx):
        with suppress(*[TimeoutError] * is_planted):
            await ctx.effect("charge", ctx.deps.pay, order.amount)

    return case({charge: END}, paid_if_done)


def unknown_error_taken_for_success(is_planted):
    async def charge(order, ctx):
        try:
            await ctx.effect("charge", ctx.deps.pay, order.amount)
        except Exception as error:
            if isinstance(error, OSError) or not is_planted:
                raise

    return case({charge: END}, paid_if_done)


def refund_of_what_was_never_charged(is_planted):
    async def charge(order, ctx):
        await ctx.effect("charge", ctx.deps.pay, order.amount)

    async def undo(order, ctx):
        if is_planted or await ctx.effect("look", ctx.deps.count_paid, read_only=True):
            await ctx.effect("refund", ctx.deps.note, "refunded")

    def no_gift(run, bank):
        assert len(bank.log) <= len(bank.paid), "refunded for nothing"

    return case({charge: {None: END, TimeoutError: undo}, undo: END}, no_gift)


def nodes_timeout_taken_for_success(is_planted):
    @node(timeout=5)
    async def charge(order, ctx):
        try:
            await ctx.effect("charge", ctx.deps.pay, order.amount)
        except Exception as error:
            raise RuntimeError("The bank failed.") from error

    return case({charge: {None: END, **({TimeoutError: END} if is_planted else {})}}, paid_if_done)


def falsely_read_only(is_planted):
    async def charge(order, ctx):
        await ctx.effect("charge", ctx.deps.pay, order.amount, read_only=is_planted)

    return case({charge: END})


def check_that_fails_open(is_planted):
    async def charge(order, ctx):
        try:
            funds = await ctx.effect("funds", ctx.deps.read, read_only=True)
        except ConnectionResetError:
            funds = 1000 if is_planted else 0
        if funds >= 500:
            await ctx.effect("charge", ctx.deps.pay, 500)

    return case({charge: END}, never_paid)


def never_paid(run, bank):
    assert not bank.paid, "paid"


def key_for_each_try(is_planted):
    async def charge(order, ctx):
        for number in range(2):
            key = f"{ctx.run_id} {number if is_planted else 0}"
            with suppress(ConnectionError):
                await ctx.effect(f"try {number}", ctx.deps.pay, 5, key, idempotent=True)
                return

    return case({charge: END})


def one_key_for_all_items(is_planted):
    async def charge(order, ctx):
        for item in "ab":
            key = ctx.idempotency_key("charge" if is_planted else item)
            await ctx.effect(item, ctx.deps.pay, order.amount, key, idempotent=True)

    return case({charge: END}, lambda run, bank: run.status != "done" or len(bank.paid) == 2)


def branch_that_no_responder_takes(is_planted):
    async def charge(order, ctx):
        if not await ctx.ask("whole", "In one go?", answer=bool, responder=lambda: True):
            await ctx.effect("part", ctx.deps.pay, 1)
            if not is_planted:
                return
        await ctx.effect("all", ctx.deps.pay, order.amount)

    return case({charge: END})


def responder_that_is_too_late(is_planted):
    async def charge(order, ctx):
        try:
            await ctx.ask("seen", "Seen?", answer=bool, responder=lambda: True, timeout=60)
        except TimeoutError:
            if is_planted:
                await ctx.effect("charge", ctx.deps.pay, order.amount)

    return case({charge: END}, never_paid)


def given_answer_behind_a_responder(is_planted):
    async def charge(order, ctx):
        amount = await ctx.ask("amount", "How much?", answer=int, responder=lambda: 5)
        if is_planted or amount > 0:
            await ctx.effect("charge", ctx.deps.pay, amount)

    return case(
        {charge: END}, lambda _, bank: min(bank.paid, default=1) > 0, answers={"amount": [5, -5]}
    )


def agent_case(script, *tools, invariant=never_paid, **options):
    agent = Agent(ScriptedModel(script), tools=tools, deps=Bank, **options)
    return {"subject": agent, "given": "Refund.", "make_deps": Bank, "invariant": invariant}


def way_round_a_denial(is_planted):
    @tool(requires_approval="always")
    def refund(bank: Deps[Bank]) -> None:
        bank.note("refunded")

    def credit(bank: Deps[Bank]) -> None:
        if is_planted:
            bank.pay(5)

    def model(request):
        last = request.messages[-1]
        if last.role == "user":
            return call("refund")
        return call("credit") if "denied" in last.text else "Done."

    return agent_case(model, refund, credit, approver=lambda tool, arguments: True)


def approval_for_always(is_planted):
    @tool(requires_approval="once" if is_planted else "always")
    def refund(bank: Deps[Bank], amount: int) -> None:
        bank.pay(amount)

    def not_trusted(run, bank):
        assert not (run.state.trusted and 900 in bank.paid), "a large refund rode on a small one"

    script = [call("refund", amount=5), call("refund", amount=900), "Done."]
    return agent_case(script, refund, invariant=not_trusted) | {"faults": 0}


def tool_that_failed_and_its_twin(is_planted):
    def refund(bank: Deps[Bank]) -> str:
        return bank.pay(5)

    def credit(bank: Deps[Bank]) -> str:
        return bank.pay_elsewhere(5)

    def model(request):
        last = request.messages[-1]
        if last.role == "user":
            return call("refund")
        cue = "try another way" if is_planted else "refund raised ConnectionRefusedError"
        return call("credit") if cue in last.text and "credit" not in last.text else "Done."

    return agent_case(model, refund, credit, invariant=paid_once)


def late_news_pays_again(is_planted):
    async def charge(order, ctx):
        await ctx.effect("charge", ctx.deps.pay, order.amount)
        if await ctx.receive_new("nudge", str) and is_planted:
            await ctx.effect("again", ctx.deps.pay, order.amount)

    return case({charge: END}, events={"nudge": ["Well?"]})


def only_the_first_new_event_is_read(is_planted):
    async def charge(order, ctx):
        news = await ctx.receive_new("news", str)
        await ctx.effect("log", ctx.deps.note, " ".join(news))
        if "cancel" not in (news[:1] if is_planted else news):
            await ctx.effect("charge", ctx.deps.pay, order.amount)

    def heeded(run, bank):
        assert not (bank.paid and "cancel" in bank.log[0]), "charged after a cancel"

    return case({charge: END}, heeded, events={"news": ["hello", "cancel"]}, faults=1)


def losing_payment(rival, **options):
    """Makes a bug: a second bank is paid if `rival` beats the first."""

    def bug(is_planted):
        async def charge(order, ctx):
            paying = ctx.effect("charge", ctx.deps.pay, order.amount)
            winner, _ = await ctx.race(paid=paying, rival=rival(ctx))
            if winner == "rival" and (is_planted or ctx.outcome_of("charge") in (None, "refused")):
                await ctx.effect("backup", ctx.deps.pay_elsewhere, order.amount)

        return case({charge: END}, **options)

    return bug


def payment_that_loses_to_a_timer(is_planted):
    return losing_payment(lambda ctx: ctx.sleep("late", 30))(is_planted)


def payment_that_loses_to_an_event(is_planted):
    return losing_payment(lambda ctx: ctx.receive("hurry", int), events={"hurry": [1]})(is_planted)


def payment_that_loses_to_asyncio_sleep(is_planted):
    return losing_payment(lambda ctx: asyncio.sleep(30))(is_planted)


def hedged_payment(is_planted):
    async def charge(order, ctx):
        keys = "ab" if is_planted else "aa"
        await ctx.race(
            a=ctx.effect("a", ctx.deps.pay, order.amount, keys[0], idempotent=True),
            b=ctx.effect("b", ctx.deps.pay, order.amount, keys[1], idempotent=True),
        )

    return case({charge: END}, faults=0)


def idempotent_loser_left_in_place(is_planted):
    async def reserve(order, ctx):
        held = ctx.effect("hold", ctx.deps.write, 0, idempotent=True)
        winner, _ = await ctx.race(held=held, late=ctx.sleep("late", 30))
        if winner == "held" or not is_planted:
            await ctx.effect("release", ctx.deps.write, 100, idempotent=True)

    return case({reserve: END}, lambda run, bank: run.status != "done" or bank.balance == 100)


def last_of_three_waits(is_planted):
    async def await_job(order, ctx):
        winner, _ = await ctx.race(
            finished=ctx.receive("finished", int),
            late=ctx.sleep("late", 600),
            failed=ctx.receive("failed", int),
        )
        if winner == "failed" and is_planted:
            await ctx.effect("charge", ctx.deps.pay, order.amount)

    return case({await_job: END}, never_paid, events={"finished": [1], "failed": [1]}, faults=1)


def deadline_between_a_losers_steps(is_planted):
    async def both(ctx):
        await ctx.effect("charge", ctx.deps.note, "charged")
        await ctx.effect("quote", ctx.deps.read, read_only=True)
        await ctx.effect("ship", ctx.deps.note, "shipped")

    async def sell(order, ctx):
        await (ctx.race(sold=both(ctx), late=ctx.sleep("late", 30)) if is_planted else both(ctx))

    return case({sell: END}, lambda run, bank: run.status != "done" or len(bank.log) != 1, faults=1)


def timer_that_starts_late(is_planted):
    async def remind(ctx):
        await ctx.receive("opened", int)
        await ctx.effect("open", ctx.deps.note, "opened")
        await ctx.sleep("pause", 60 if is_planted else 0)
        await ctx.effect("remind", ctx.deps.note, "reminded")

    async def close(ctx):
        await ctx.sleep("close", 100)
        await ctx.effect("close", ctx.deps.note, "closed")

    async def campaign(order, ctx):
        await ctx.gather(remind(ctx), close(ctx))

    def in_order(run, bank):
        assert bank.log != ["opened", "closed", "reminded"], "reminded after closing"

    return case({campaign: END}, in_order, events={"opened": [1]}, faults=0)


def branch_that_wakes_during_an_effect(is_planted):
    async def later(ctx):
        await asyncio.sleep(1)
        await ctx.effect("use", ctx.deps.note, "used")

    async def work(order, ctx):
        making = ctx.effect("make", ctx.deps.note, "made")
        await ctx.gather(making, later(ctx), limit=None if is_planted else 1)

    def made_first(run, bank):
        assert run.status != "done" or bank.log[0] == "made" or _has_error(run), "used too soon"

    return case({work: END}, made_first, faults=1)


def _has_error(run):
    return any(step.failures or any(q.in_doubt for q in step.questions) for step in run.steps)


def child_that_failed_after_paying(is_planted):
    async def pay(order, ctx):
        await ctx.effect("charge", ctx.deps.pay, order.amount)
        await ctx.effect("mail", ctx.deps.note, "mailed")

    child = Graph(Order, {pay: END}, deps=Bank, name="paying")

    async def charge(order, ctx):
        try:
            await ctx.call("first", child, order)
        except ConnectionRefusedError:
            if is_planted or not ctx.effects_of("first"):
                await ctx.effect("backup", ctx.deps.pay_elsewhere, order.amount)

    return case({charge: END})


def slow_model_skips_a_check(is_planted):
    @node(timeout=5)
    async def screen(order, ctx):
        await Agent(ScriptedModel(), name="screen").call(ctx, "screen", "Fraud?")

    async def charge(order, ctx):
        await ctx.effect("charge", ctx.deps.pay, order.amount)

    async def give_up(order, ctx):
        if is_planted:
            await charge(order, ctx)

    table = {screen: {None: END, TimeoutError: give_up}, give_up: END}
    return case(table, never_paid, replies=["Yes."])


FAULTS_NEEDED = {
    work_outside_an_effect: 1,
    falsely_idempotent: 1,
    key_made_anew: 1,
    timeout_taken_for_a_failure: 1,
    compensation_that_fails: 2,
    race_between_branches: 0,
    event_that_meets_its_deadline: 0,
    model_calls_a_tool_twice: 0,
    lost_connection_taken_for_a_refusal: 1,
    clients_timeout_taken_for_a_refusal: 1,
    unknown_error_taken_for_a_refusal: 1,
    timeout_taken_for_success: 1,
    unknown_error_taken_for_success: 1,
    refund_of_what_was_never_charged: 1,
    nodes_timeout_taken_for_success: 1,
    falsely_read_only: 1,
    check_that_fails_open: 1,
    key_for_each_try: 1,
    one_key_for_all_items: 0,
    branch_that_no_responder_takes: 0,
    responder_that_is_too_late: 0,
    given_answer_behind_a_responder: 0,
    way_round_a_denial: 0,
    approval_for_always: 0,
    tool_that_failed_and_its_twin: 1,
    late_news_pays_again: 0,
    only_the_first_new_event_is_read: 0,
    payment_that_loses_to_a_timer: 0,
    payment_that_loses_to_an_event: 0,
    payment_that_loses_to_asyncio_sleep: 1,
    hedged_payment: 0,
    idempotent_loser_left_in_place: 0,
    last_of_three_waits: 0,
    deadline_between_a_losers_steps: 0,
    timer_that_starts_late: 0,
    branch_that_wakes_during_an_effect: 1,
    child_that_failed_after_paying: 1,
    slow_model_skips_a_check: 1,
}
