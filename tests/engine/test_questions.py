import asyncio
import time
from contextlib import suppress
from datetime import date, datetime
from typing import Literal

import pytest
import tenacity
from pydantic import BaseModel, field_validator

from agentgraph import END, AnswerError, ConflictError, DriftError, Graph, node, open_store
from tests.kit import Box, Outside, answer, only, tries


class Booking(BaseModel):
    day: date

    @field_validator("day")
    @classmethod
    def on_a_weekday(cls, day):
        assert day.weekday() < 5, "we are closed"
        return day


def asking(kind):
    seen = []

    async def ask(state, ctx):
        seen.append(await ctx.ask("q", "Well?", answer=kind, about={"order": 7}))

    return only(ask), seen


@pytest.mark.parametrize(
    ("kind", "given", "received"),
    [
        (bool, False, False),
        (float, 2, 2.0),
        (str | None, None, None),
        (Literal["a", "b"], "b", "b"),
        (Booking, {"day": "2024-01-01"}, Booking(day=date(2024, 1, 1))),
        (Booking, Booking(day=date(2024, 1, 1)), Booking(day=date(2024, 1, 1))),
    ],
)
def test_an_answer_arrives_as_its_type(kind, given, received):
    graph, seen = asking(kind)
    run = graph.run(Box())
    assert [(q.key, q.prompt, q.about) for q in run.questions] == [("q", "Well?", {"order": 7})]
    assert (answer(graph, run, given).questions, seen) == ([], [received])


@pytest.mark.parametrize(
    ("kind", "given"),
    [
        (bool, "no"),
        (bool, 1),
        (bool, None),
        (int, "3"),
        (int, True),
        (str, 3),
        (float, float("nan")),
        (str, object()),
        (Literal["a"], "b"),
        (Booking, {}),
        (date, "tomorrow"),
    ],
)
def test_a_wrong_answer_leaves_the_journal_as_it_was(kind, given):
    graph, _ = asking(kind)
    run = graph.run(Box())
    with pytest.raises(AnswerError, match="The question 'q'"):
        answer(graph, run, given)
    assert run.store.load(run.id).events == run.events


def test_an_answer_that_a_validator_refuses_leaves_the_question_open():
    graph, seen = asking(Booking)
    run = graph.run(Box())
    with pytest.raises(AnswerError, match="we are closed"):
        answer(graph, run, {"day": "2024-01-06"})
    assert [q.id for q in run.store.load(run.id).questions] == [run.questions[0].id]
    answer(graph, run, {"day": "2024-01-05"})
    assert seen == [Booking(day=date(2024, 1, 5))]


def test_an_id_belongs_to_one_question_of_one_run():
    graph, _ = asking(bool)
    one, other = graph.run(Box()), graph.run(Box())
    for wrong in ("q", other.questions[0].id):
        with pytest.raises(AnswerError, match=f"Use one of these ids: {one.questions[0].id}"):
            graph.resume(one, {wrong: True})


@pytest.mark.parametrize("kind", [date, datetime])
def test_a_bare_number_is_no_date(kind):
    async def ask(state, ctx):
        state.value = str(await ctx.ask("when", "When?", answer=kind))

    graph = Graph(Box, {ask: END})
    run = graph.run(Box())
    with pytest.raises(AnswerError, match="'0' is not a 'date"):
        answer(graph, run, "0")
    assert answer(graph, run, kind(2030, 1, 2).isoformat()).state.value == str(kind(2030, 1, 2))


def test_an_answer_is_used_once():
    async def ask(state, ctx):
        return "again" if await ctx.ask("more", "More?", answer=bool) else "done"

    graph = Graph(Box, {ask: {"again": ask, "done": END}})
    first = graph.run(Box())
    second = answer(graph, first, True)
    with pytest.raises(ConflictError, match="answered already"):
        answer(graph, first, True)
    assert answer(graph, second, False).path == ["ask", "ask"]
    with pytest.raises(ConflictError, match="is done, not paused"):
        answer(graph, second, False)


def test_a_changed_or_added_question_never_takes_an_old_answer():
    questions = [("refund", "Refund 5?")]

    async def ask(state, ctx):
        state.items = [await ctx.ask(key, prompt, answer=bool) for key, prompt in questions]

    graph = only(ask)
    run = graph.run(Box())
    questions.insert(0, ("delete", "Delete the account?"))
    run = answer(graph, run, True)
    assert [q.key for q in run.questions] == ["delete"]
    questions[1] = ("refund", "Refund 500?")
    with pytest.raises(DriftError, match=r"'Refund 500\?', but the answer .* 'Refund 5\?'"):
        answer(graph, run, False)
    questions[1] = ("refund", "Refund 5?")
    assert graph.recover(run).state.items == [False, True]


def test_several_questions_are_answered_in_any_order_from_other_stores():
    async def ask(state, ctx):
        state.items = await ctx.gather(*(ctx.ask(key, key, answer=str) for key in "abc"))

    graph = only(ask)
    with open_store("runs.db") as store:
        run = graph.run(Box(), store=store)
    a, b, c = (question.id for question in run.questions)
    before = time.time()
    with open_store("runs.db") as store:
        with pytest.raises(AnswerError):
            graph.resume(run.id, {a: "kept only with the next", b: 2}, store=store)
        run = graph.resume(run.id, {c: "C"}, store=store, by="ada")
        assert [question.id for question in run.questions] == [a, b]
        run = graph.resume(run.id, {b: "B", a: "A"}, store=store)
    assert run.state.items == ["A", "B", "C"]
    assert [q.answered_by for q in run.steps[0].questions] == [None, None, "ada"]
    assert all(q.answered_at >= before for q in run.steps[0].questions)


@pytest.mark.parametrize("handler", [Exception, BaseException])
def test_a_pause_passes_through_handlers_and_tenacity(handler):
    pay, attempts = Outside(), []

    @node(retry=tries(3, retry=tenacity.retry_always))
    async def ask(state, ctx):
        attempts.append(1)
        with suppress(handler):
            await ctx.ask("ok", "OK?", answer=bool)
        with suppress(handler):
            await ctx.effect("pay", pay)

    run = Graph(Box, {ask: {None: END, Exception: END}}).run(Box())
    assert (run.status, attempts, pay.calls) == ("paused", [1], [])


def test_an_effect_in_finally_waits_for_the_answer():
    unlock = Outside()

    async def ask(state, ctx):
        try:
            await ctx.ask("ok", "OK?", answer=bool)
        finally:
            await ctx.effect("unlock", unlock, 1)

    graph = only(ask)
    run = graph.run(Box())
    assert unlock.calls == []
    assert (answer(graph, run, True).status, unlock.calls) == ("done", [1])


def test_a_question_in_a_task_group_pauses_the_run():
    async def ask(state, ctx):
        async with asyncio.TaskGroup() as group:
            task = group.create_task(ctx.ask("ok", "OK?", answer=bool))
        state.value = task.result()

    graph = only(ask)
    assert answer(graph, graph.run(Box()), True).state.value is True


def test_a_responder_answers_without_a_pause_or_declines():
    async def ask(state, ctx):
        state.value = await ctx.ask("ok", "OK?", answer=int, responder=lambda: state.value)

    assert only(ask).run(Box(value=0)).status == "done"
    assert only(ask).run(Box(value=None)).status == "paused"
    with pytest.raises(AnswerError):
        only(ask).run(Box(value="three"))


def test_the_attempts_of_a_policy_are_counted_across_a_pause():
    attempts = []

    @node(retry=tries(3))
    async def work(state, ctx):
        attempts.append(1)
        if len(attempts) == 3:
            await ctx.ask("ok", "OK?", answer=bool)
        raise OSError

    graph = only(work)
    with pytest.raises(OSError):
        answer(graph, graph.run(Box()), True)
    assert len(attempts) == 4


def test_a_question_that_the_run_has_stopped_asking_takes_no_answer():
    prompt = "Refund 5?"

    async def ask(state, ctx):
        await ctx.ask("refund", prompt, answer=bool)

    graph = only(ask)
    first = graph.run(Box())
    prompt = "Refund 500?"
    graph.resume(first, {})
    with pytest.raises(AnswerError, match="has no open question"):
        answer(graph, first, True)


def test_a_question_loses_the_known_keys(monkeypatch):
    monkeypatch.setenv("ACME_API_KEY", "acme-12345")

    async def ask(state, ctx):
        await ctx.ask("ok", "Use acme-12345?", answer=bool, about={"acme-12345": ["acme-12345"]})

    (question,) = only(ask).run(Box()).questions
    assert (question.prompt, question.about) == ("Use [redacted]?", {"[redacted]": ["[redacted]"]})


def test_resume_refuses_a_failed_run_and_repeats_nothing():
    outside = Outside(OSError())

    async def pay(state, ctx):
        await ctx.effect("pay", outside, 5)

    with pytest.raises(OSError) as caught:
        only(pay).run(Box())
    with pytest.raises(ConflictError, match=r"is failed, not paused\. Use recover"):
        only(pay).resume(caught.value.run, {})
    assert outside.calls == [5]
