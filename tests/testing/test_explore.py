import asyncio
import enum
from contextlib import suppress
from itertools import count
from pathlib import Path
from typing import Literal

import pytest

from agentgraph import (
    END,
    Agent,
    AgentGraphWarning,
    Deps,
    Graph,
    GraphError,
    ReActAgent,
    node,
    tool,
)
from agentgraph.graph.shape import Edge
from agentgraph.testing import (
    Case,
    Counterexample,
    ScriptedModel,
    ScriptError,
    call,
    explore,
    run_cases,
)
from tests.kit import Box, only
from tests.testing import planted
from tests.testing.planted import Bank, paid_once


def counterexample(*arguments, **options):
    with pytest.raises(Counterexample) as raised:
        explore(*arguments, **options)
    return raised.value


def outcomes(subject, given, see=lambda run, deps: run.state.value, **options):
    seen = set()
    report = explore(
        subject,
        given,
        invariant=lambda run, deps: run.status != "done" or seen.add(see(run, deps)),
        **options,
    )
    assert report.complete
    return seen


@pytest.mark.parametrize("bug", planted.FAULTS_NEEDED)
def test_a_planted_bug_is_found_with_the_fewest_faults_and_its_twin_is_cleared(bug):
    found = counterexample(**bug(True))
    assert found.faults == planted.FAULTS_NEEDED[bug]
    again = counterexample(**bug(True), choices=found.choices)
    assert (again.story, again.run.path) == (found.story, found.run.path)
    assert "in 1 trial:" in str(again)
    assert explore(**bug(False)).complete
    assert explore(**bug(False), choices=found.choices).trials >= 1


def test_the_story_and_the_picture():
    found = counterexample(**planted.timeout_taken_for_a_failure(True))
    assert found.story == [
        "FAULT: charge took place, but timed out.",
        "The error edge went from charge to charge_backup.",
        "backup took place.",
        "The invariant failed: paid twice",
    ]
    assert f"Picture: {found.picture}" in str(found)
    assert "FAULT: charge took place" in found.picture.read_text()


def test_of_two_ways_to_fail_the_shorter_is_given():
    async def choose(state, ctx) -> Literal["long", "short"]:
        return await ctx.ask("way", "Which?", answer=Literal["long", "short"])

    def detour(state):
        pass

    def fail(state):
        raise KeyError("price")

    found = counterexample(
        Graph(Box, {choose: {"long": detour, "short": fail}, detour: fail, fail: END}), Box()
    )
    assert (found.run.path, found.faults, type(found.error)) == (["choose"], 0, KeyError)
    assert found.story[-1].startswith("fail failed with KeyError: 'price' (test_explore.py:")


class Size(enum.Enum):
    S = "s"
    L = "l"


@pytest.mark.parametrize(
    ("answer", "options", "expected"),
    [
        (bool | None, {}, {"True", "False", "None"}),
        (Size, {}, {"Size.S", "Size.L"}),
        (int, {"answers": {"inner/q": [1, 2]}}, {"1", "2"}),
    ],
)
def test_every_answer_and_the_deadline_are_tried_in_a_child(answer, options, expected):
    async def ask(state, ctx):
        try:
            state.value = str(await ctx.ask("q", "?", answer=answer, timeout=10**6))
        except TimeoutError:
            state.value = "late"

    async def outer(state, ctx):
        await ctx.sleep("nap", 10**6)
        state.value = (await ctx.call("inner", only(ask, name="inner"), Box())).value

    assert outcomes(only(outer), Box(), faults=1, **options) == {*expected, "late"}


@pytest.mark.parametrize("gather", ["ctx", "asyncio"])
def test_every_order_of_the_branches_effects_is_tried(gather):
    async def slowly(bank, what: str) -> None:
        await asyncio.sleep(3600)
        await asyncio.to_thread(bank.note, what)

    async def fan(state, ctx):
        await (ctx if gather == "ctx" else asyncio).gather(
            *(ctx.effect(k, slowly, ctx.deps, k) for k in "abc")
        )

    seen = outcomes(
        only(fan, deps=Bank), Box(), lambda run, bank: "".join(bank.log), make_deps=Bank, faults=0
    )
    assert len(seen) == 6


def test_a_tests_own_errors_are_faults_too():
    async def pay(state, ctx):
        try:
            await ctx.effect("pay", int)
        except PermissionError as error:
            state.value = str(error)

    assert outcomes(only(pay), Box(), errors={"pay": [PermissionError("frozen")]}) == {
        None,
        "frozen",
    }


def test_a_threads_next_message_may_come_at_any_stop():
    @tool(requires_approval="always")
    def refund(bank: Deps[Bank]) -> str:
        return bank.pay(5)

    def model(request):
        is_new = not any(message.text == "receipt" for message in request.messages)
        return call("refund") if request.messages[-1].role == "user" and is_new else "Ok."

    agent = Agent(ScriptedModel(model), tools=refund, deps=Bank)
    options = {"make_deps": Bank, "invariant": paid_once}
    assert explore(
        agent,
        ["Refund.", "Well?"],
        faults=0,
        sometimes=lambda run, _: run.state.read_only,
        **options,
    ).complete
    # Only a person who approves a call that may have taken place can make it pay twice.
    found = counterexample(agent, ["Refund.", "Well?"], **options)
    assert "may or may not" in found.run.steps[1].questions[0].prompt


def test_the_react_agent_with_replies_by_key():
    agent = ReActAgent("auto", tools=tool(lambda: 0, name="zero"), max_iterations=1)
    replies = {
        "thought": ["Hm."],
        "action": [call("zero"), call("finalAnswer")],
        "answer": ["A.", "B."],
    }
    assert outcomes(agent, "Go.", lambda run, _: run.output, replies=replies, faults=1) == {
        "A.",
        "B.",
    }


async def forever(state, ctx) -> Literal["again", "stop"]:
    return "again" if await ctx.ask("more", "More?", answer=bool) else "stop"


@pytest.mark.parametrize(
    "limit",
    [{"max_trials": 3, "max_writes": 40}, {"max_writes": 20, "faults": 0}, {"max_seconds": 0}],
)
def test_a_limit_is_said_loudly(limit):
    with pytest.warns(AgentGraphWarning, match=f"NOT complete.*{next(iter(limit))}"):
        assert not explore(
            Graph(Box, {forever: {"again": forever, "stop": END}}), Box(), **limit
        ).complete


def test_what_no_trial_reached_is_reported():
    options = planted.event_that_meets_its_deadline(False)
    assert Edge("refund", "look again", "last_look") in explore(**options).never_taken
    with pytest.raises(ScriptError, match=r"met sometimes\[1\]"):
        explore(
            **options,
            sometimes=[lambda run, bank: "refunded" in bank.log, lambda run, bank: bank.paid],
        )


@pytest.mark.parametrize("period", [2, 5])
def test_code_that_is_not_deterministic_is_reported(period):
    calls = count(1)

    async def flaky(state, ctx):
        await ctx.effect("rare" if next(calls) % period == 0 else "usual", int)

    with pytest.raises(ScriptError, match="not deterministic"):
        explore(only(flaky), Box())


async def asks(state, ctx):
    await ctx.ask("name", "Who?", answer=str)


@pytest.mark.parametrize(
    ("subject", "options", "message"),
    [
        (only(asks), {}, r"answers=\{'name': \[...\]\}"),
        (only(asks), {"answers": {"name": "ada"}}, "as a list for each key"),
        (
            only(asks),
            {"answers": {"name": ["ada"]}, "errors": {"pya": [OSError]}},
            "no trial came to it",
        ),
        (only(asks, deps=Bank).bind(Bank()), {}, "make_deps="),
        (Agent("auto"), {}, "would call a real model"),
        (Agent("auto"), {"replies": "Hi."}, "replies is a list"),
    ],
)
def test_mistakes_are_named(subject, options, message):
    with pytest.raises((ScriptError, GraphError), match=message):
        explore(subject, "Hi." if isinstance(subject, Agent) else Box(), **options)


def test_it_works_inside_an_event_loop_with_timeouts_and_code_that_starts_its_own():
    @node(timeout=5)
    async def work(state, ctx):
        state.value = await ctx.effect("inner", lambda: "slept", idempotent=True)

    async def main():
        return outcomes(only(work), Box())

    assert asyncio.run(main()) == {"slept"}
    assert outcomes(only(lambda state: asyncio.run(asyncio.sleep(0))), Box()) == {None}


SHOP = """
from agentgraph import END, Graph, State

class Order(State):
    amount: int

class Bank(list):
    def pay(self, amount: int) -> None:
        self.append(amount)

async def charge(order, ctx):
    await ctx.effect("charge", ctx.deps.pay, order.amount, idempotent=True)

def paid_once(run, bank):
    assert len(bank) <= 1

orders = Graph(Order, {charge: END}, deps=Bank)
"""
FINDER = """
from agentgraph.testing import Counterexample, explore
from shop import *

def test_orders():
    try:
        explore(orders, Order(amount=5), make_deps=Bank, invariant=paid_once,
                errors={"charge": [OSError("down")]})
    except Counterexample as found:
        found.save("test_saved.py")
        raise
"""


def test_a_saved_counterexample_fails_until_the_bug_is_mended(pytester, run_pytest):
    pytester.makepyfile(shop=SHOP, test_finder=FINDER)
    result = run_pytest("test_finder.py", "--graph-cov")
    result.stdout.fnmatch_lines(
        ["*The invariant failed: assert len(bank) <= 1", "*Picture: *.svg", "*1 of*1 edges*"]
    )
    assert len(result.outlines) < 50
    run_pytest("test_saved.py").assert_outcomes(failed=1)
    Path("shop.py").write_text(SHOP.replace(", idempotent=True", ""))
    run_pytest("test_saved.py").assert_outcomes(passed=1)


def test_saving_names_what_it_cannot_import():
    with pytest.raises(GraphError, match="given as subject"):
        counterexample(**planted.falsely_idempotent(True)).save("test_saved.py")


def test_a_case_that_pauses_in_a_child_names_the_whole_key():
    class Ticket(Box):
        amount: int

    agent = Agent(
        ScriptedModel([call("refund", amount=5)]), tools=only(asks, Ticket, name="refund")
    )
    assert "'refund/name'" in run_cases(agent, [Case("Go.", "Done.")]).results[0].problem


async def pays(state, ctx):
    await ctx.effect("pay", ctx.deps.pay, 5)


@pytest.mark.parametrize("way", ["graph", "made", "agent", "made agent"])
def test_a_child_never_runs_on_the_deps_that_it_is_bound_to(way):
    def pay(bank: Deps[Bank]) -> str:
        return bank.pay(5)

    child = (
        Agent(ScriptedModel([call("pay"), "Paid."]), tools=pay, deps=Bank, name="child")
        if "agent" in way
        else only(pays, deps=Bank, name="child")
    )
    real = Bank()
    child = child.bind(make=lambda tags: real) if "made" in way else child.bind(real)
    lead = Agent(
        ScriptedModel([call("child", **({"query": "Go."} if "agent" in way else {})), "Done."]),
        tools=child,
    )
    assert explore(
        lead, "Go.", make_deps=Bank, faults=0, sometimes=lambda run, bank: bank.paid
    ).complete
    with pytest.raises(ScriptError, match="bound to deps"):
        explore(lead, "Go.")
    assert real.paid == []


def test_an_effect_may_hang_until_its_nodes_timeout():
    @node(timeout=5)
    async def careful(state, ctx):
        with suppress(OSError):
            await pays(state, ctx)

    async def backup(state, ctx):
        await ctx.effect("backup", ctx.deps.pay_elsewhere, 5)

    graph = Graph(Box, {careful: {None: END, TimeoutError: backup}, backup: END}, deps=Bank)
    assert counterexample(graph, Box(), make_deps=Bank, invariant=paid_once).choices == {
        "pay": "took place, but hung"
    }
    assert explore(only(careful, deps=Bank), Box(), make_deps=Bank, invariant=paid_once).complete


def test_an_error_with_its_own_constructor_is_raised_as_it_is():
    class DeclinedError(Exception):
        def __init__(self, code, why):
            super().__init__(f"declined: {why}")
            self.code = code

    async def pay(state, ctx):
        try:
            await ctx.effect("pay", int)
        except DeclinedError as error:
            state.value = f"{error.code} {error}"

    assert outcomes(only(pay), Box(), errors={"pay": [DeclinedError(402, "no")]}) == {
        None,
        "402 declined: no",
    }
    with pytest.raises(ScriptError, match="an instance"):
        explore(only(pay), Box(), errors={"pay": [DeclinedError]})


def test_a_deadlock_is_a_counterexample(monkeypatch):
    async def stuck(state, ctx):
        await asyncio.Event().wait()

    monkeypatch.setattr("agentgraph.testing.exploring.loop._STUCK_SECONDS", 0.01)
    assert "wait for each other" in counterexample(only(stuck), Box()).story[-1]


def test_it_does_not_pass_for_want_of_a_check():
    async def waits(state, ctx):
        await ctx.receive("news", int)

    with pytest.raises(ScriptError, match="wait for ever"):
        explore(only(waits), Box())
    assert "returned []" in str(
        counterexample(only(lambda state: None), Box(), invariant=lambda run, _: [])
    )
