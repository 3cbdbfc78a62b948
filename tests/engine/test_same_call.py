"""Which call counts as the same after an error, and which idempotency key it gets."""

import asyncio
import time
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from uuid import uuid4

import pytest

from agentgraph import END, Agent, Graph, GraphError, RefusedError, node, open_store, tool
from agentgraph.testing import ScriptedModel, call, in_turn, run_graph
from agentgraph.tools import IdempotencyKey
from tests.kit import Box, Outside, answer, only, tries


@dataclass
class Bank:
    """It pays and then raises each of `errors` in turn, and drops a request whose key it has seen."""

    errors: list = field(default_factory=list)
    paid: list = field(default_factory=list)
    keys: list = field(default_factory=list)

    def pay(self, cents: int, token: str | None = None) -> str:
        error = self.errors.pop(0) if self.errors else None
        if not isinstance(error, RefusedError) and (token is None or token not in self.keys):
            self.paid.append(cents)
        self.keys.append(token)
        if error:
            raise error
        return "receipt"


def raised_from(error, cause):
    error.__cause__ = cause
    return error


def while_handling(error, handled):
    error.__context__ = handled
    return error


@pytest.mark.parametrize(
    ("error", "outcome"),
    [
        (RefusedError(), "refused"),
        (raised_from(RefusedError(), TimeoutError()), "refused"),
        (raised_from(ValueError(), ConnectionRefusedError()), "refused"),
        (ExceptionGroup("", [RefusedError(), ConnectionRefusedError()]), "refused"),
        (KeyError(), "failed"),
        (while_handling(KeyError(), ConnectionRefusedError()), "failed"),
        (ExceptionGroup("", [RefusedError(), KeyError()]), "failed"),
        (ConnectionError(), "in_doubt"),
        (while_handling(ConnectionRefusedError(), TimeoutError()), "in_doubt"),
    ],
    ids=repr,
)
def test_only_an_error_that_shows_a_refusal_is_one(error, outcome):
    async def pay(state, ctx):
        with suppress(Exception):
            await ctx.effect("pay", Outside(error))
        state.value = ctx.outcome_of("pay")

    run = (graph := only(pay)).run(Box())
    assert run.state.value == graph.replay(run).state.value == outcome
    assert bool(run.in_doubt) == (outcome == "in_doubt")


WAYS = {
    "method": lambda ctx, i: ctx.effect(f"pay:{i}", ctx.deps.pay, 5),
    "by keyword": lambda ctx, i: (
        ctx.effect(f"pay:{i}", partial(ctx.deps.pay, cents=5))
        if i
        else ctx.effect("first", ctx.deps.pay, 5)
    ),
    "lambda": lambda ctx, i: ctx.effect(f"pay:{i}", lambda: ctx.deps.pay(5)),
    "child": lambda ctx, i: ctx.call(f"child:{i}", only(paying_five, deps=Bank), Box()),
    "new keys": lambda ctx, i: ctx.effect(
        f"pay:{i}", ctx.deps.pay, 5, ctx.idempotency_key(f"pay:{i}"), idempotent=True
    ),
}


async def paying_five(state, ctx):
    await ctx.effect("pay", ctx.deps.pay, 5)


@pytest.mark.parametrize("pauses", [False, True])
@pytest.mark.parametrize("error", [TimeoutError, KeyError])
@pytest.mark.parametrize("way", WAYS)
def test_a_loop_of_ones_own_is_asked_about_under_any_key(way, error, pauses):
    async def pay(state, ctx):
        for i in range(3):
            with suppress(error):
                await WAYS[way](ctx, i)
                return
            if pauses:
                await ctx.ask(f"again:{i}", "Again?", answer=bool)

    graph = only(pay, deps=Bank)
    run = graph.run(Box(), deps=(bank := Bank([error()])))
    if pauses:
        run = answer(graph, run, True, deps=(bank := Bank(paid=bank.paid)))
    assert (bank.paid, "raises RefusedError" in run.questions[0].prompt) == ([5], True)
    run = answer(graph, run, "retry", deps=bank)
    assert (run.status, bank.paid, run.in_doubt) == ("done", [5, 5], [])
    assert graph.replay(run, deps=Bank()).status == "done"


def test_a_call_that_a_timeout_of_ones_own_cut_off_is_asked_about_under_another_key():
    async def pay(state, ctx):
        for i in range(2):
            with suppress(TimeoutError):
                await asyncio.wait_for(ctx.effect(f"pay:{i}", asyncio.sleep, 60), 0.05)

    assert [q.in_doubt for q in only(pay).run(Box()).questions] == ["pay:1"]


def test_a_failure_is_remembered_until_the_run_ends_and_only_for_its_arguments():
    async def pay(state, ctx):
        with suppress(KeyError):
            await ctx.effect("pay", ctx.deps.pay, state.items.pop(0))
        return "more" if state.items else None

    graph, bank = Graph(Box, {pay: {"more": pay, None: END}}, deps=Bank), Bank([KeyError("id")])
    run = graph.run(Box(items=[1, 2, 3, 1]), deps=bank)
    assert (bank.paid, run.questions[0].about["error"], run.in_doubt) == (
        [1, 2, 3],
        "KeyError: 'id'",
        [],
    )


def test_after_an_error_edge_the_same_key_is_asked_about_whatever_its_arguments():
    async def pay(state, ctx):
        await ctx.effect("pay", ctx.deps.pay, 5, uuid4().hex)

    bank = Bank([KeyError()])
    run = Graph(Box, {pay: {None: END, KeyError: pay}}, deps=Bank).run(Box(), deps=bank)
    assert (run.status, bank.paid) == ("paused", [5])


@dataclass
class Banks:
    first: Bank
    backup: Bank


@pytest.mark.parametrize("pauses", [False, True])
@pytest.mark.parametrize("how", ["methods", "lambdas", "one lambda"])
def test_two_objects_methods_or_two_lambdas_are_two_functions(how, pauses):
    async def pay(state, ctx):
        first, backup = ctx.deps.first, ctx.deps.backup
        ways = {
            "methods": [partial(first.pay, 5), partial(backup.pay, 5)],
            "lambdas": [lambda: ctx.deps.first.pay(5), lambda: ctx.deps.backup.pay(5)],
            "one lambda": [lambda bank=bank: bank.pay(5) for bank in (first, backup)],
        }[how]
        with suppress(TimeoutError):
            await ctx.effect(f"pay {state.count}", ways[state.count])
        state.count += 1
        return "backup" if state.count == 1 else None

    async def between(state, ctx):
        await ctx.ask("go", "Go?", answer=bool, responder=None if pauses else lambda: True)

    graph = Graph(Box, {pay: {"backup": between, None: END}, between: pay}, deps=Banks)
    run = graph.run(Box(), deps=(banks := Banks(Bank([TimeoutError()]), Bank())))
    run = answer(graph, run, True, deps=(banks := Banks(Bank(), Bank()))) if pauses else run
    assert (run.status, banks.backup.paid) == ("done", [5])


def test_a_poll_the_next_item_and_twin_calls_side_by_side_stay_quiet():
    door = Outside(None, None, None, KeyError())

    async def work(state, ctx):
        for i in range(3):
            await ctx.effect(f"poll:{i}", door, "job")
        for item in "ab":
            with suppress(KeyError):
                await ctx.effect(item, lambda: door(item))  # noqa: B023
        await ctx.gather(*(ctx.effect(f"nap:{i}", asyncio.sleep, 0.01) for i in range(3)))

    assert (only(work).run(Box()).status, door.calls) == ("done", ["job"] * 3 + ["a", "b"])


@pytest.mark.parametrize("errors", [(RefusedError, TimeoutError), (TimeoutError, RefusedError)])
def test_a_refused_call_is_no_repeat_of_its_twin_that_ran_beside_it(errors):
    bank = Bank([error() for error in errors])

    async def wire():
        await asyncio.sleep(0.01)
        return bank.pay(5)

    @node(retry=tries(2))
    async def pay(state, ctx):
        await ctx.gather(ctx.effect("0", wire), ctx.effect("1", wire))

    run = (graph := only(pay)).run(Box())
    assert [q.in_doubt for q in run.questions] == [str(errors.index(TimeoutError))]
    assert (answer(graph, run, {"result": "receipt"}).status, bank.paid) == ("done", [5, 5])


def test_read_only_is_journaled_is_never_in_doubt_and_runs_again():
    async def look(state, ctx):
        await ctx.effect("look", Outside(TimeoutError()), read_only=True, retry=tries(2))

    (effect,) = only(look).run(Box()).steps[0].effects
    assert (effect.read_only, effect.idempotent, effect.outcomes) == (True, True, ["failed"])


def test_read_only_is_refused_for_a_function_that_takes_it():
    def mount(read_only: bool = False) -> bool:
        return read_only

    async def unclear(state, ctx):
        await ctx.effect("mount", mount, read_only=True)

    async def clear(state, ctx):
        state.value = await ctx.effect("mount", partial(mount, read_only=True))

    with pytest.raises(GraphError, match=r"read_only=.*functools\.partial"):
        only(unclear).run(Box())
    assert only(clear).run(Box()).state.value is True


async def pay_with_key(state, ctx):
    key = f"order-{ctx.idempotency_key('wire')}"
    await ctx.effect("pay", ctx.deps.pay, state.items[0], key, idempotent=True)
    state.items.pop(0)
    return "more" if state.items else None


def skip(state):
    state.items.pop(0)


def keyed(on_error, node=pay_with_key):
    table = {node: {"more": node, None: END, Exception: on_error or node}}
    return Graph(Box, table | ({on_error: node} if on_error else {}), deps=Bank)


@pytest.mark.parametrize(
    ("errors", "keys"),
    [
        ([TimeoutError(), KeyError()], [0, 0, 0, 1]),
        ([TimeoutError(), RefusedError()], [0, 0, 0, 1]),
        ([RefusedError(), TimeoutError()], [0, 1, 1, 2]),
    ],
)
def test_a_key_lasts_until_its_call_is_done_or_every_try_was_refused(errors, keys):
    run = keyed(None).run(Box(items=[5, 5]), deps=(bank := Bank(list(errors))))
    assert (run.status, run.in_doubt, bank.paid) == ("done", [], [5, 5])
    assert [list(dict.fromkeys(bank.keys)).index(key) for key in bank.keys] == keys
    assert keyed(None).replay(run, deps=Bank()).status == "done"


@pytest.mark.parametrize("error", [TimeoutError, KeyError])
def test_a_loop_that_moves_on_while_a_key_is_open_asks_and_then_takes_a_new_key(error):
    graph, bank = keyed(skip), Bank([error()])
    run = graph.run(Box(items=[1, 2, 3]), deps=bank)
    assert (bank.paid, "new idempotency key" in run.questions[0].prompt) == ([1], True)
    run = answer(graph, run, "retry", deps=bank)
    assert (run.status, bank.paid) == ("done", [1, 2, 3])
    assert graph.replay(run, deps=Bank()).status == "done"
    run_graph(
        graph, Box(items=[1, 2]), deps=(bank := Bank([error()])), answers={"pay": in_turn("retry")}
    )
    assert bank.paid == [1, 2]


def test_a_key_outlasts_an_error_edge_after_its_call_and_a_look_that_uses_it():
    mail = Outside(RefusedError())

    async def pay(state, ctx):
        key = ctx.idempotency_key("wire")
        await ctx.effect("look", str, key, idempotent=True)
        await ctx.effect("pay", ctx.deps.pay, 5, key, idempotent=True)
        await ctx.effect("mail", mail)

    run = keyed(None, pay).run(Box(), deps=(bank := Bank([TimeoutError()])))
    assert (run.status, bank.paid, len(bank.keys)) == ("done", [5], 3)


def test_a_run_that_takes_the_key_of_another_has_other_idempotency_keys():
    bank, graph = Bank(), keyed(None)
    runs = [graph.run(Box(items=[n]), deps=bank, key="cart", store=open_store()) for n in (1, 2)]
    assert (bank.paid, graph.replay(runs[1], deps=Bank()).status) == ([1, 2], "done")


def test_a_retry_may_send_other_arguments_under_the_same_key():
    @node(retry=tries(2))
    async def pay(state, ctx):
        key = ctx.idempotency_key("pay")
        await ctx.effect("pay", ctx.deps.pay, time.perf_counter_ns(), key, idempotent=True)

    run = only(pay, deps=Bank).run(Box(), deps=(bank := Bank([TimeoutError()])))
    assert (run.status, run.in_doubt, len(bank.paid)) == ("done", [], 1)


async def key_inside(state, ctx):
    await ctx.effect("pay", lambda: ctx.deps.pay(5, ctx.idempotency_key("x")), idempotent=True)


async def key_captured(state, ctx):
    key = ctx.idempotency_key("x")
    await ctx.effect("pay", lambda: ctx.deps.pay(5, key), idempotent=True)


async def key_shortened(state, ctx):
    await ctx.effect("pay", ctx.deps.pay, 5, ctx.idempotency_key("pay")[:8], idempotent=True)


async def key_of_parent(state, ctx):
    async def pay(state, ctx):
        await ctx.effect("pay", ctx.deps.pay, 5, state.value, idempotent=True)

    await ctx.call("child", only(pay, deps=Bank), Box(value=ctx.idempotency_key("x")))


@pytest.mark.parametrize("fn", [key_inside, key_captured, key_shortened, key_of_parent])
def test_a_key_that_the_arguments_do_not_show_holds_in_its_visit_and_is_asked_about_later(fn):
    run = keyed(None, fn).run(Box(), deps=(bank := Bank([TimeoutError()])))
    assert (run.status, bank.paid) == ("paused", [5])
    run = only(node(fn, retry=tries(2)), deps=Bank).run(
        Box(), deps=(bank := Bank([TimeoutError()]))
    )
    assert (run.status, bank.paid) == ("done", [5])


def agent(script, *tools):
    return Agent(ScriptedModel(script), tools=tools, display="off", approver=None)


def charging(bank):
    def charge(cents: int, key: IdempotencyKey) -> str:
        return bank.pay(cents, key)

    return tool(charge, idempotent=True)


@pytest.mark.parametrize("error", [TimeoutError, KeyError])
def test_a_models_repeat_has_the_same_key_until_it_is_done(error):
    five, bank = call("charge", cents=5), Bank([None, error()])
    clerk = agent([[call("charge", cents=1), five], five, five, "Done."], charging(bank))
    run = clerk.run("Charge.")
    assert (run.output, run.in_doubt, bank.paid) == ("Done.", [], [1, 5, 5])
    assert bank.keys[1] == bank.keys[2] != bank.keys[3]
    assert clerk.replay(run).output == "Done."


def test_a_keyed_tool_in_doubt_is_asked_about_with_other_arguments_and_in_the_next_turn():
    bank = Bank([TimeoutError()])
    run = agent([call("charge", cents=5), call("charge", cents=6)], charging(bank)).run("Charge.")
    assert (run.status, bank.paid) == ("paused", [5])
    bank = Bank([TimeoutError()])
    clerk = agent([call("charge", cents=5), "Unsure.", call("charge", cents=5)], charging(bank))
    statuses = [clerk.run("Charge.", thread="t").status for _ in range(2)]
    assert (statuses, bank.paid) == (["done", "paused"], [5])


def test_a_calculator_that_raises_is_corrected_unasked_and_not_repeated_unasked():
    def divide(a: int, b: int) -> float:
        return a / b

    wrong, right = call("divide", a=1, b=0), call("divide", a=1, b=2)
    assert agent([wrong, right, right, "Half."], divide).run("Go.").output == "Half."
    assert agent([wrong, right, wrong], divide).run("Go.").status == "paused"
    read_only = tool(divide, read_only=True)
    assert agent([wrong, wrong, "No."], read_only).run("Go.").output == "No."


@pytest.mark.parametrize("name", ["wire", "charge"])
@pytest.mark.parametrize("turns", [1, 2])
def test_a_leads_doubt_reaches_an_effect_in_a_graph_tool_once(turns, name):
    bank = Bank([TimeoutError()])

    def wire(cents: int) -> str:
        return bank.pay(cents)

    async def bill(state, ctx):
        await ctx.effect("pay", wire, 6)

    script = [call(name, cents=5), *["Unsure."] * (turns - 1), call("billing"), "Done."]
    lead = agent(
        [*script, call("billing"), "Done."], tool(wire, name=name), only(bill, name="billing")
    )
    for _ in range(turns):
        run = lead.run("Charge.", thread="t")
    assert ([q.in_doubt for q in run.questions], bank.paid) == (["pay"], [5])
    assert answer(lead, run, "retry").output == "Done."
    assert (lead.run("Again.", thread="t").status, bank.paid) == ("done", [5, 6, 6])
