import asyncio
import uuid

import pytest

from agentgraph import (
    END,
    AnswerError,
    EffectError,
    Graph,
    InDoubtError,
    node,
    open_store,
)
from tests.kit import Box, Outside, answer, only, tries


def test_arguments_that_change_on_resume_neither_get_the_old_result_nor_pay_twice():
    outside = Outside()

    async def pay(state, ctx):
        state.value = await ctx.effect("charge", outside, str(uuid.uuid4()))
        await ctx.ask("ok", "OK?", answer=bool)

    graph = only(pay)
    run = answer(graph, graph.run(Box()), True)
    assert "already ran with other arguments" in run.questions[0].prompt
    assert answer(graph, run, {"result": "kept"}).state.value == "kept"
    assert len(outside.calls) == 1


def interrupted(idempotent=False, times=1):
    outside = Outside(*[KeyboardInterrupt()] * times)

    def charge(amount: int) -> int:
        return outside(amount)

    async def pay(state, ctx):
        state.count = await ctx.effect("charge", charge, 5, idempotent=idempotent)

    graph = only(node(pay, retry=tries(3)))
    with pytest.raises(KeyboardInterrupt) as caught:
        graph.run(Box())
    return graph, graph.recover(caught.value.run), outside.calls


def test_an_interrupted_idempotent_effect_runs_again():
    _, run, calls = interrupted(idempotent=True)
    assert (run.status, calls) == ("done", [5, 5])


@pytest.mark.parametrize(
    ("choice", "count", "calls"), [("retry", 5, [5, 5]), ({"result": 7}, 7, [5])]
)
def test_any_other_is_in_doubt_until_a_person_decides(choice, count, calls):
    graph, run, made = interrupted()
    (question,) = run.questions
    assert (question.in_doubt, question.about["arguments"], made) == ("charge", {"amount": 5}, [5])
    for wrong in (True, "yes", {"result": "seven"}):
        with pytest.raises(AnswerError):
            answer(graph, run, wrong)
    assert (answer(graph, run, choice).state.count, made) == (count, calls)


def test_failing_a_doubt_is_not_retried_and_recover_asks_again():
    graph, run, calls = interrupted()
    with pytest.raises(EffectError):
        answer(graph, run, "fail")
    assert (graph.recover(run).questions[0].in_doubt, calls) == ("charge", [5])


def test_one_answer_covers_one_doubt():
    graph, run, calls = interrupted(times=2)
    with pytest.raises(KeyboardInterrupt):
        answer(graph, run, "retry")
    assert (graph.recover(run).status, calls) == ("paused", [5, 5])


def test_an_effect_cut_off_by_a_timeout_is_in_doubt_for_the_retry():
    calls = []

    async def charge():
        calls.append(1)
        await asyncio.sleep(60)

    @node(timeout=0.2, retry=tries(3))
    async def pay(state, ctx):
        await ctx.effect("charge", charge)

    assert (only(pay).run(Box()).questions[0].in_doubt, calls) == ("charge", [1])


def test_an_effect_can_declare_itself_in_doubt():
    outside = Outside(InDoubtError("no reply"))

    async def pay(state, ctx):
        await ctx.effect("charge", outside, retry=tries(3))

    assert (only(pay).run(Box()).questions[0].in_doubt, len(outside.calls)) == ("charge", 1)


@pytest.mark.parametrize("choice", ["retry", {"result": None}, "fail"])
def test_a_doubt_that_an_error_edge_left_behind_is_asked_on_the_next_visit(choice):
    calls = []

    async def wire():
        calls.append(1)
        await asyncio.sleep(60 * (len(calls) == 1))

    @node(timeout=0.5)
    async def pay(state, ctx):
        await ctx.effect("wire", wire)

    graph = Graph(Box, {pay: {None: END, TimeoutError: pay, EffectError: END}})
    run = graph.run(Box())
    assert (run.steps[0].edge, run.questions[0].in_doubt, calls) == ("TimeoutError", "wire", [1])
    assert graph.replay(run).status == "paused"
    assert (answer(graph, run, choice).status, len(calls)) == ("done", 1 + (choice == "retry"))


def test_a_cancel_from_outside_stops_the_next_effect_and_leaves_no_doubt():
    outside, store = Outside(), open_store()

    async def pay(state, ctx):
        if not outside.calls:
            outside("cancel")
            store.cancel(ctx.run_id)
        await ctx.effect("pay", outside, "pay")

    run = only(pay).run(Box(), store=store)
    assert (run.status, outside.calls) == ("cancelled", ["cancel"])
    assert (only(pay).recover(run).status, outside.calls) == ("done", ["cancel", "pay"])


def test_giving_a_call_up_does_not_let_a_later_visit_repeat_it():
    bank = Outside(TimeoutError())

    async def pay(state, ctx):
        await ctx.effect("pay", bank, 5)

    graph = Graph(Box, {pay: {None: END, Exception: pay}})
    run = answer(graph, graph.run(Box()), "fail")
    assert (run.status, len(run.in_doubt), bank.calls) == ("paused", 1, [5])


@pytest.mark.parametrize("return_exceptions", [False, True])
def test_nothing_begins_after_a_task_has_paused(return_exceptions):
    door = Outside()

    async def work(state, ctx):
        try:
            await asyncio.gather(
                ctx.ask("ok", "Ok?", answer=bool), return_exceptions=return_exceptions
            )
            await ctx.effect("work", door, "work")
        finally:
            await ctx.effect("unlock", door, "unlock")

    run = (graph := only(work)).run(Box())
    assert door.calls == []
    assert (answer(graph, run, True).status, door.calls) == ("done", ["work", "unlock"])
