"""A secret from deps stays out of the journal, whatever text a node builds around it."""

import pickle
from dataclasses import dataclass, field
from pathlib import Path
from types import SimpleNamespace

import pytest
from pydantic import BaseModel, SecretStr

from agentgraph import END, Deps, Failure, Graph, State, open_store
from agentgraph.testing import call
from tests.agent.agents import agent_for, results
from tests.kit import only

KEY, NEW = "live-4f9a8b7c6d5e", "live-0000aaaa1111"


class Order(State):
    note: str = ""


@dataclass
class Shop:
    key: str = KEY
    user: str = "ada@example.com"
    sort_key: str = "created_at"
    sent: list = field(default_factory=list)


def journal(run):
    run.store.export(run.id, "run.jsonl")
    return Path("run.jsonl").read_text()


@pytest.mark.parametrize(
    "deps",
    [
        Shop(),
        {"stripe_key": KEY},
        {"api_keys": [KEY]},
        SimpleNamespace(stripe=SecretStr(KEY)),
        SimpleNamespace(db=f"redis://app:{KEY}@localhost/0"),
        SimpleNamespace(
            app=SimpleNamespace(http=SimpleNamespace(headers={"Authorization": f"Bearer {KEY}"}))
        ),
    ],
    ids=["key", "dict", "list", "SecretStr", "url", "deep header"],
)
def test_it_is_masked_in_arguments_questions_and_errors(deps):
    async def work(order, ctx):
        await ctx.effect("get", len, f"GET /?k={KEY}&page=2")
        await ctx.ask(
            "ok", f"Use {KEY}?", about={"line": f"k={KEY}"}, answer=bool, responder=lambda: True
        )
        raise PermissionError(f"401 for Bearer {KEY}")

    with pytest.raises(PermissionError) as raised:
        only(work, Order, deps=object).run(Order(), deps=deps)
    text = journal(raised.value.run)
    assert (KEY in text, "GET /?k=[redacted]&page=2" in text) == (False, True)
    assert KEY not in str(Failure.of(raised.value))


def test_a_tools_result_and_error_lose_the_secret_and_nothing_else():
    def show(shop: Deps[Shop], fail: bool) -> str:
        if fail:
            raise ValueError(f"bad key {shop.key}")
        return f"{shop.user} by {shop.sort_key} with Bearer {shop.key}"

    agent = agent_for([call("show", fail=False), call("show", fail=True), "Ok."], show, deps=Shop)
    run = agent.run("Go.", deps=Shop())
    assert results(agent)[0] == "ada@example.com by created_at with Bearer [redacted]"
    assert KEY not in journal(run) + str(agent.model.requests)


def test_a_childs_secret_is_masked_in_its_parents_error_and_in_no_other_run():
    async def fail(order, ctx):
        raise PermissionError(f"401 for {ctx.deps.key}")

    child = only(fail, Order, deps=Shop).bind(Shop())

    async def work(order, ctx):
        try:
            await ctx.call("child", child, Order())
        except PermissionError as error:
            raise LookupError(f"It said {error}") from None

    async def other(order, ctx):
        order.note = ctx.redact(KEY)

    with pytest.raises(LookupError) as raised:
        only(work, Order).run(Order())
    assert KEY not in journal(raised.value.run)
    assert only(other, Order).run(Order()).state.note == KEY
    kept = vars(raised.value.__context__)["__secrets__"]
    assert KEY.encode() not in pickle.dumps(kept)


def test_a_token_that_a_node_renews_is_masked_too():
    async def work(order, ctx):
        await ctx.effect("one", len, "Bearer " + ctx.deps.key)
        ctx.deps.key = NEW
        await ctx.effect("two", len, "Bearer " + ctx.deps.key)

    assert "live-" not in journal(only(work, Order, deps=Shop).run(Order(), deps=Shop()))


class Request(BaseModel):
    line: str


@pytest.mark.parametrize("wrap", [str, lambda text: {"h": [text]}, lambda text: Request(line=text)])
def test_a_key_that_is_rotated_during_a_pause_repeats_nothing(wrap):
    sent = []

    async def pay(order, ctx):
        await ctx.effect("pay", sent.append, wrap(f"Bearer {ctx.deps.key} 5"))
        await ctx.ask("ok", "Ok?", answer=bool)

    graph = Graph(Order, {pay: END}, deps=Shop)
    with open_store("runs.db") as store:
        run = graph.run(Order(), deps=Shop(), store=store)
        run = graph.resume(run.id, {run.questions[0].id: True}, deps=Shop(NEW), store=store)
        assert (run.status, sent) == ("done", [wrap(f"Bearer {KEY} 5")])
