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
    RefusedError,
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
    twin = {"faults": max(found.faults, 1)} | bug(False)
    mended = explore(**twin, choices=found.choices)  # which tries all, if they no longer fit
    assert (explore(**twin) if mended.trials == 1 else mended).complete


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

    assert outcomes(only(pay), Box(), errors={"pay": [PermissionError("frozen")]}, faults=1) == {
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
    options = planted.event_that_meets_its_deadline(False) | {"faults": 0}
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
        return outcomes(only(work), Box(), faults=1)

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

    assert outcomes(only(pay), Box(), errors={"pay": [DeclinedError(402, "no")]}, faults=1) == {
        None,
        "402 declined: no",
    }
    with pytest.raises(ScriptError, match="an instance"):
        explore(only(pay), Box(), errors={"pay": [DeclinedError]})


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, {(), (5,)}),
        ({"read_only": True}, {()}),
    ],
)
@pytest.mark.parametrize("error", [TimeoutError, ConnectionResetError, PermissionError])
def test_an_error_comes_before_or_after_all_but_a_read(error, options, expected):
    async def pay(state, ctx):
        with suppress(error):
            state.value = await ctx.effect("pay", ctx.deps.pay, 5, **options)

    seen = outcomes(
        only(pay, deps=Bank),
        Box(),
        lambda run, bank: run.state.value or tuple(bank.paid),
        make_deps=Bank,
        errors={"pay": [PermissionError]},
        faults=1,
    )
    assert seen == {"receipt", *expected}


def test_a_refusal_never_takes_place():
    async def pay(state, ctx):
        with suppress(RefusedError):
            state.value = await ctx.effect("pay", ctx.deps.pay, 5)

    assert outcomes(
        only(pay, deps=Bank),
        Box(),
        lambda run, bank: (run.state.value, len(bank.paid)),
        make_deps=Bank,
        errors={"pay": [RefusedError]},
        faults=1,
    ) == {("receipt", 1), (None, 0)}


async def asks_a_responder(state, ctx):
    state.value = await ctx.ask("name", "Who?", answer=str, responder=lambda: "ada")


async def looks_for_news(state, ctx):
    state.value = "".join(await ctx.receive_new("news", str))


async def waits_a_while(state, ctx):
    with suppress(TimeoutError):
        state.value = await ctx.receive("news", str, timeout=0.01)


@pytest.mark.parametrize(
    ("fn", "option", "key", "alone", "others"),
    [
        (asks_a_responder, "answers", "name", "ada", {"a", "b"}),
        (looks_for_news, "events", "news", "", {"a", "b", "aa", "ab", "ba", "bb"}),
        (waits_a_while, "events", "news", None, {"a", "b"}),
    ],
)
def test_it_is_not_complete_until_it_is_told_what_may_come(fn, option, key, alone, others):
    with pytest.warns(AgentGraphWarning, match=f"NOT complete.*give {option}="):
        assert not explore(only(fn), Box()).complete
    assert outcomes(only(fn), Box(), **{option: {key: []}}) == {alone}
    assert outcomes(only(fn), Box(), **{option: {key: ["a", "b"]}}, faults=1) == {alone, *others}


@pytest.mark.parametrize("responder", [None, lambda: "a"])
def test_an_answer_that_the_questions_check_refuses_is_left_out(responder):
    def check(answer):
        if answer == "b":
            raise ValueError("it is sold out")

    async def choose(state, ctx):
        hint = Literal["a", "b", "c"]
        state.value = await ctx.ask("which", "?", answer=hint, check=check, responder=responder)

    assert outcomes(only(choose), Box(), faults=1) == {"a", "c"}


def test_each_branch_of_a_race_wins():
    async def first(state, ctx):
        state.value, _ = await ctx.race(
            read=ctx.effect("read", int, read_only=True),
            asked=ctx.ask("ok", "OK?", answer=bool, responder=lambda: True),
            event=ctx.receive("news", int),
            late=ctx.sleep("late", 60),
            later=ctx.sleep("later", 600),
        )

    seen = outcomes(only(first), Box(), events={"news": [1]}, faults=0)
    assert seen == {"read", "asked", "event", "late"}


def test_a_branch_that_polls_for_ever_ends_the_trial():
    async def poll():
        while True:
            await asyncio.sleep(1)

    async def first(state, ctx):
        await ctx.race(poll=poll(), late=ctx.sleep("late", 60))

    with pytest.warns(AgentGraphWarning, match="max_writes"):
        explore(only(first), Box(), faults=0, max_writes=20)


def test_the_next_item_of_a_loop_is_run_under_a_new_key():
    async def pay(state, ctx) -> Literal["more", "over"]:
        key = ctx.idempotency_key("pay")
        with suppress(TimeoutError):
            await ctx.effect("pay", ctx.deps.pay, state.count, key, idempotent=True)
        state.count += 1
        return "more" if state.count < 2 else "over"

    def is_asked(run, bank):
        return any("new_keys" in question.about for question in run.questions)

    def second_is_paid(run, bank):
        assert run.status != "done" or not run.steps[1].questions or bank.paid[-1:] == [1]

    graph = Graph(Box, {pay: {"more": pay, "over": END}}, deps=Bank)
    assert explore(
        graph, Box(), make_deps=Bank, invariant=second_is_paid, sometimes=is_asked, faults=1
    ).complete


def test_a_doubt_from_an_earlier_turn_is_answered_truthfully():
    def pay(bank: Deps[Bank], amount: int) -> str:
        return bank.pay(amount)

    def model(request):
        last = request.messages[-1]
        return {"One.": call("pay", amount=5), "Two.": call("child")}.get(last.text, "Ok.")

    agent = Agent(
        ScriptedModel(model),
        tools=[pay, only(pays, deps=Bank, name="child").bind(Bank())],
        deps=Bank,
    )
    seen = set()

    def note(run, bank):
        for question in run.record.questions.values():
            if question.answered and question.about.get("earlier_run"):
                seen.add((question.answer == "retry", len(bank.paid)))

    assert explore(agent, ["One.", "Two."], make_deps=Bank, invariant=note, faults=1).complete
    assert seen == {(True, 1), (False, 1)}


def test_a_deadlock_is_a_counterexample(monkeypatch):
    async def stuck(state, ctx):
        await asyncio.Event().wait()

    monkeypatch.setattr("agentgraph.testing.exploring.event_loop._STUCK_SECONDS", 0.01)
    assert "wait for each other" in counterexample(only(stuck), Box()).story[-1]


def test_it_does_not_pass_for_want_of_a_check():
    async def waits(state, ctx):
        await ctx.receive("news", int)

    with pytest.raises(ScriptError, match="wait for ever"):
        explore(only(waits), Box())
    assert "returned []" in str(
        counterexample(only(lambda state: None), Box(), invariant=lambda run, _: [])
    )
