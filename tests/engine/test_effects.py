import asyncio
import functools
from contextlib import suppress
from dataclasses import dataclass
from datetime import date
from pathlib import Path

import pytest
import tenacity
from pydantic import TypeAdapter

from agentgraph import (
    END,
    Graph,
    GraphError,
    StateError,
    Usage,
    node,
    tool,
)
from tests.kit import Box, Outside, answer, only, tries


@dataclass
class Receipt:
    day: date
    usage: Usage = Usage(2, 3)  # noqa: RUF009


class DeclinedError(Exception):
    def __init__(self, code, *, bank):
        super().__init__(f"{bank} says {code}")
        self.code = code


def test_a_finished_effect_comes_from_the_journal_by_its_annotation():
    calls, seen = [], []

    async def charge(amount, *, note) -> Receipt:
        calls.append((amount, note))
        return Receipt(date(2020, 1, 2))

    async def pay(state, ctx):
        seen.append(await ctx.effect("charge", charge, 5, note="hi"))
        await ctx.ask("ok", "OK?", answer=bool)

    graph = only(pay)
    run = answer(graph, graph.run(Box()), True)
    assert calls == [(5, "hi")]
    assert seen == [Receipt(date(2020, 1, 2))] * 2
    assert run.steps[0].effects[0].arguments == {"amount": 5, "note": "hi"}
    assert run.usage == run.steps[0].usage == Usage(2, 3, 5)


def test_effects_are_found_by_key_and_visit_not_by_position():
    outside, order = Outside(), ["a", "b"]

    async def work(state, ctx):
        state.value = {key: await ctx.effect(key, outside, key) for key in order}
        await ctx.ask("again", "Again?", answer=bool)
        state.count += 1
        return "again" if state.count < 2 else "done"

    graph = Graph(Box, {work: {"again": work, "done": END}})
    run = graph.run(Box())
    order.reverse()
    run = answer(graph, answer(graph, run, True), True)
    assert outside.calls == ["a", "b", "b", "a"]
    assert run.state.value == {"a": "a", "b": "b"}


def test_a_retried_node_repeats_only_the_effect_that_raised():
    first, second = Outside(), Outside(ConnectionRefusedError())

    @node(retry=tries(2))
    async def work(state, ctx):
        state.items = [await ctx.effect("first", first, 1), await ctx.effect("second", second, 2)]

    assert only(work).run(Box()).state.items == [1, 2]
    assert (first.calls, second.calls) == ([1], [2, 2])


@pytest.mark.parametrize("again", ["retry", "recover"])
def test_a_handled_failure_stays_failed_when_the_node_runs_again(again):
    main_bank, other_bank, mail = (
        Outside(ConnectionRefusedError()),
        Outside(),
        Outside(ConnectionRefusedError()),
    )

    async def pay(state, ctx):
        try:
            await ctx.effect("main", main_bank, 5)
        except OSError:
            await ctx.effect("other", other_bank, 5)
        await ctx.effect("mail", mail)

    if again == "retry":
        only(node(pay, retry=tries(2))).run(Box())
    else:
        with pytest.raises(OSError) as caught:
            only(pay).run(Box())
        only(pay).recover(caught.value.run)
    assert (main_bank.calls, other_bank.calls, len(mail.calls)) == ([5], [5], 2)


def test_a_raised_effect_raises_alike_on_resume_without_running():
    bank, seen = Outside(DeclinedError(51, bank="Acme")), []

    async def pay(state, ctx):
        try:
            await ctx.effect("charge", bank)
        except DeclinedError as error:
            seen.append((type(error), str(error), error.code))
        await ctx.ask("ok", "OK?", answer=bool)

    graph = only(pay)
    answer(graph, graph.run(Box()), True)
    assert seen == [(DeclinedError, "Acme says 51", 51)] * 2
    assert len(bank.calls) == 1


def test_an_effect_has_its_own_retry_policy_for_errors_and_results():
    outside = Outside(OSError("down"), "bad", "good")
    retry = tenacity.retry_if_exception_type() | tenacity.retry_if_result(lambda r: r == "bad")

    async def work(state, ctx):
        state.value = await ctx.effect("get", outside, idempotent=True, retry=tries(3, retry=retry))

    run = only(work).run(Box())
    assert (run.state.value, len(run.steps[0].effects[0].errors)) == ("good", 2)


def test_an_idempotent_effect_with_other_arguments_gets_its_own_result():
    outside, amounts = Outside(), iter([1, 2])

    @node(retry=tries(2))
    async def work(state, ctx):
        state.count = await ctx.effect(
            "get", functools.partial(outside, next(amounts)), idempotent=True
        )
        assert state.count == 2

    assert (only(work).run(Box()).state.count, outside.calls) == (2, [1, 2])


def test_a_result_that_cannot_be_stored_is_never_taken_for_a_failure():
    outside = Outside(object())

    @node(retry=tries(3))
    async def work(state, ctx):
        with suppress(Exception):
            await ctx.effect("get", outside)

    graph = only(work)
    with pytest.raises(StateError, match="'get' ran, but") as caught:
        graph.run(Box())
    assert (graph.recover(caught.value.run).questions[0].in_doubt, len(outside.calls)) == ("get", 1)


def test_the_idempotency_key_is_stable_within_a_visit_and_new_elsewhere():
    outside = Outside(ConnectionRefusedError())

    @node(retry=tries(2))
    async def pay(state, ctx):
        await ctx.effect("charge", outside, ctx.idempotency_key("charge"))
        state.count += 1
        return "again" if state.count < 2 else "done"

    graph = Graph(Box, {pay: {"again": pay, "done": END}})
    graph.fork(graph.run(Box()), at=1)
    assert outside.calls[0] == outside.calls[1]
    assert len(set(outside.calls)) == 3


async def twice(state, ctx):
    for _ in range(2):
        await ctx.effect("send", print)


async def forgets_await(state, ctx):
    if ctx.ask("ok", "OK?", answer=bool):
        state.value = "approved"


async def calls_it_itself(state, ctx):
    await ctx.effect("send", len("x"))


async def retries_forever(state, ctx):
    await ctx.effect("send", print, retry=tenacity.Retrying())


async def passes_an_object(state, ctx):
    await ctx.effect("send", print, object())


@pytest.mark.parametrize(
    ("fn", "message"),
    [
        (twice, "uses the key 'send' twice"),
        (forgets_await, r"never awaited ctx.ask\('ok'\)"),
        (calls_it_itself, "no function"),
        (retries_forever, "never stops"),
        (passes_an_object, "is not JSON data"),
    ],
)
def test_mistakes_with_ctx_fail_the_run_past_any_error_edge(fn, message):
    with pytest.raises((GraphError, StateError), match=message):
        Graph(Box, {fn: {None: END, Exception: END}}).run(Box())


@pytest.mark.parametrize(
    "given",
    [
        lambda pay: pay,
        functools.partial,
        lambda pay: functools.wraps(pay)(lambda: pay()),
        lambda pay: functools.wraps(functools.partial(pay))(lambda: pay()),
    ],
    ids=["itself", "partial", "wrapper", "wrapper of a partial"],
)
def test_a_tool_is_no_effect_since_its_approval_would_be_lost(given):
    paid = []

    @tool(requires_approval="always")
    def pay() -> date:
        paid.append(1)
        return date.min

    def paying_with(fn):
        async def settle(state, ctx):
            assert await ctx.effect("pay", fn) == date.min

        return only(settle)

    with pytest.raises(GraphError, match=r"'pay' would lose its approval.*pay\.fn"):
        paying_with(given(pay)).run(Box())
    assert paid == []
    paying_with(pay.fn).run(Box())
    assert paid == [1]


def test_an_effect_that_a_plain_asyncio_gather_left_running_finishes_before_the_pause():
    calls = []

    async def slow():
        await asyncio.sleep(0.02)
        calls.append(1)

    async def work(state, ctx):
        await asyncio.gather(ctx.effect("slow", slow), ctx.ask("ok", "OK?", answer=bool))

    graph = only(work)
    assert (answer(graph, graph.run(Box()), True).status, calls) == ("done", [1])


def test_an_error_inside_a_handler_does_not_revive_the_effect_that_it_handled():
    main_bank, other_bank, mail = Outside(OSError()), Outside(), Outside(ConnectionRefusedError())

    @node(retry=tries(2))
    async def pay(state, ctx):
        try:
            await ctx.effect("main", main_bank, 5)
        except OSError:
            await ctx.effect("other", other_bank, 5)
            await ctx.effect("mail", mail)

    only(pay).run(Box())
    assert (main_bank.calls, other_bank.calls, len(mail.calls)) == ([5], [5], 2)


def test_recover_after_a_cancel_still_runs_the_failed_effect_again():
    outside = Outside(ConnectionRefusedError())

    async def pay(state, ctx):
        await ctx.effect("pay", outside)

    with pytest.raises(OSError) as caught:
        only(pay).run(Box())
    run = caught.value.run
    assert only(pay).recover(run.store.cancel(run.id)).status == "done"


@pytest.mark.parametrize(
    ("fail", "look"),
    [
        (
            lambda: TypeAdapter(list[int]).validate_python(["x"]),
            lambda e: [(p["type"], p["loc"], p["msg"]) for p in e.errors()],
        ),
        (
            lambda: Outside(ExceptionGroup("two", [KeyError(1), OSError("b")]))(),
            lambda e: (str(e), repr(e.exceptions)),
        ),
        (lambda: Path("missing").read_text(), lambda e: (str(e), e.filename, e.strerror, e.errno)),
        (lambda: b"\xff".decode(), lambda e: (str(e), e.reason, e.start)),
    ],
)
def test_errors_written_in_c_come_back_from_the_journal_too(fail, look):
    seen = []

    async def work(state, ctx):
        try:
            await ctx.effect("fail", fail)
        except Exception as error:
            seen.append((type(error).__name__, look(error)))
        await ctx.ask("ok", "OK?", answer=bool)

    graph = only(work)
    answer(graph, graph.run(Box()), True)
    assert seen[0] == seen[1]


def test_the_same_value_under_another_keyword_is_another_call():
    arguments = {"credit": 5}

    async def book(state, ctx):
        await ctx.effect("book", lambda **_: None, **arguments)
        await ctx.ask("ok", "OK?", answer=bool)

    graph = only(book)
    run = graph.run(Box())
    arguments = {"debit": 5}
    assert [question.in_doubt for question in answer(graph, run, True).questions] == ["book"]
