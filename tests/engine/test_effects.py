import asyncio
import functools
import uuid
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import date
from pathlib import Path

import pytest
import tenacity
from pydantic import BaseModel, Field, TypeAdapter

from agentgraph import (
    END,
    AnswerError,
    EffectError,
    Graph,
    GraphError,
    InDoubtError,
    StateError,
    Usage,
    node,
    open_store,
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
    first, second = Outside(), Outside(OSError())

    @node(retry=tries(2))
    async def work(state, ctx):
        state.items = [await ctx.effect("first", first, 1), await ctx.effect("second", second, 2)]

    assert only(work).run(Box()).state.items == [1, 2]
    assert (first.calls, second.calls) == ([1], [2, 2])


@pytest.mark.parametrize("again", ["retry", "recover"])
def test_a_handled_failure_stays_failed_when_the_node_runs_again(again):
    main_bank, other_bank, mail = Outside(OSError()), Outside(), Outside(OSError())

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
        state.value = await ctx.effect("get", outside, retry=tries(3, retry=retry))

    run = only(work).run(Box())
    assert (run.state.value, len(run.steps[0].effects[0].errors)) == ("good", 2)


def test_a_retry_with_other_arguments_gets_its_own_result():
    outside, amounts = Outside(), iter([1, 2])

    @node(retry=tries(2))
    async def work(state, ctx):
        state.count = await ctx.effect("get", functools.partial(outside, next(amounts)))
        assert state.count == 2

    assert (only(work).run(Box()).state.count, outside.calls) == (2, [1, 2])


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
    outside = Outside(OSError())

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


def test_no_key_reaches_the_journal(monkeypatch, tmp_path):
    monkeypatch.setenv("ACME_API_KEY", "from-the-environment")

    @dataclass
    class Client:
        key: str

    @dataclass
    class Deps:
        client: Client

    def send(client, url, api_key, headers):
        raise OSError(f"401 for {url}")

    async def work(state, ctx):
        url = "https://example.com/?k=from-the-environment"
        await ctx.effect(
            "send", send, ctx.deps.client, url, "by-its-name", {"Authorization": "in-a-header"}
        )

    with pytest.raises(OSError) as caught:
        only(work, deps=Deps).run(Box(), deps=Deps(Client("inside-deps")))
    run = caught.value.run
    run.store.export(run.id, tmp_path / "run.jsonl")
    text = (tmp_path / "run.jsonl").read_text()
    assert "401 for https://example.com/?k=[redacted]" in text
    for secret in ("from-the-environment", "by-its-name", "in-a-header", "inside-deps"):
        assert secret not in text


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
    main_bank, other_bank, mail = Outside(OSError()), Outside(), Outside(KeyError())

    @node(retry=tries(2))
    async def pay(state, ctx):
        try:
            await ctx.effect("main", main_bank, 5)
        except OSError:
            await ctx.effect("other", other_bank, 5)
            await ctx.effect("mail", mail)

    only(pay).run(Box())
    assert (main_bank.calls, other_bank.calls, len(mail.calls)) == ([5], [5], 2)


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


def test_recover_after_a_cancel_still_runs_the_failed_effect_again():
    outside = Outside(OSError())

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


def test_text_anywhere_under_a_secret_name_is_masked_and_other_text_is_kept():
    plain = (
        '{"db":"postgres://db:5432/shop","admin":"ops@example.com"} sk-1234-fix-the-login-redirect'
    )
    url = "postgres://app:;./drop_all.sh;@db/shop"

    async def work(state, ctx):
        await ctx.effect(
            "send",
            lambda **_: None,
            password=["a"],
            secret={"value": "b"},
            note=plain,
            url="postgres://me:pw@db",
        )
        await ctx.ask("ok", url, answer=bool, about=url)

    run = only(work).run(Box())
    assert run.current.effects[0].arguments == {
        "password": ["[redacted]"],
        "secret": {"value": "[redacted]"},
        "note": plain,
        "url": "postgres://me:[redacted]@db",
    }
    assert run.questions[0].about == run.questions[0].prompt == url


def journaled(**arguments):
    async def work(state, ctx):
        await ctx.effect("send", lambda **_: None, **arguments)

    return only(work).run(Box()).steps[0].effects[0].arguments


@pytest.mark.parametrize(
    "arguments",
    [
        {"credentials": {"type": "service_account", "pem": "hidden"}},
        {"authorization": {"type": "bearer", "value": "hidden"}},
        {"private_key": "hidden"},
        {"passphrase": "hidden"},
        {"headers": {"Cookie": "session=hidden"}},
    ],
)
def test_credentials_in_their_usual_forms_are_masked(arguments):
    assert "hidden" not in str(journaled(**arguments))


@pytest.mark.parametrize("kind", ["string", ["string", "null"]])
def test_the_schema_of_a_parameter_with_a_secret_name_is_kept(kind):
    properties = {"password": {"type": kind, "description": "The new one."}}
    assert journaled(properties=properties) == {"properties": properties}


def test_a_secret_that_changes_among_large_arguments_is_masked():
    async def work(state, ctx):
        for key in ("first", "second"):
            await ctx.effect(key, lambda **_: None, body="x" * 1000, password=key)

    effects = only(work).run(Box()).steps[0].effects
    assert [effect.arguments["password"] for effect in effects] == ["[redacted]"] * 2


def test_an_errors_attribute_with_a_secret_name_is_not_journaled():
    error = DeclinedError(51, bank="Acme")
    error.token = "hidden"
    with pytest.raises(DeclinedError) as caught:
        only(lambda state: Outside(error)()).run(Box())
    assert caught.value.run.error.attributes == {"code": 51}


def test_the_same_value_under_another_keyword_is_another_call():
    arguments = {"credit": 5}

    async def book(state, ctx):
        await ctx.effect("book", lambda **_: None, **arguments)
        await ctx.ask("ok", "OK?", answer=bool)

    graph = only(book)
    run = graph.run(Box())
    arguments = {"debit": 5}
    assert [question.in_doubt for question in answer(graph, run, True).questions] == ["book"]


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


def test_a_field_that_is_kept_out_of_the_repr_is_kept_out_of_the_journal():
    class Login(BaseModel):
        user: str
        pin: str = Field(repr=False)

    @dataclass
    class Card:
        number: str = field(repr=False)

    async def work(state, ctx):
        await ctx.effect("send", lambda login, card: None, Login(user="ada", pin="1"), Card("2"))

    assert only(work).run(Box()).steps[0].effects[0].arguments == {
        "login": {"user": "ada", "pin": "[redacted]"},
        "card": {"number": "[redacted]"},
    }
