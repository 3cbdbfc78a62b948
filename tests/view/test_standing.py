"""The picture, the page, the list, the terminal and the traffic say the same of a run."""

import json
import re
import time
from pathlib import Path
from typing import Literal

import pytest

from agentgraph import END, Agent, Context, Graph, Middleware, RefusedError, open_store, tool
from agentgraph.stores.base import Query
from agentgraph.stores.live_status import runs_standing
from agentgraph.targets.actions import repeats_of
from agentgraph.testing import Counterexample, ScriptedModel, call, explore
from agentgraph.view import draw_traffic, step_table
from agentgraph.view.diagram import traffic_diagram
from agentgraph.view.status import condition_of
from tests.kit import answer, only
from tests.testing import planted
from tests.view import samples
from tests.view.samples import Count, Note
from tests.view.test_failures import command
from tests.view.test_page import expect, visit

DOUBT = "charge may or may not have taken place."


def charge() -> str:
    raise TimeoutError


async def pay(count: Count, ctx: Context[None]) -> None:
    await ctx.effect("charge", charge)


async def deliver(count: Count, ctx: Context[None]) -> None:
    await ctx.receive("delivered", bool)


shop = Graph(Count, {pay: {None: END, TimeoutError: deliver}, deliver: END}, name="shop")


def crashed_in_mid_payment(store):
    run = shop.run(Count())
    run.store.export(run.id, file := Path("run.jsonl"))
    file.write_text("".join(file.read_text().splitlines(keepends=True)[:2]))
    return store.import_run(file)


@pytest.mark.parametrize("status", ["waiting", "crashed"])
def test_a_doubt_shows_in_every_view(page, status):
    with open_store("runs.db") as store:
        is_waiting = status == "waiting"
        run = shop.run(Count(), store=store) if is_waiting else crashed_in_mid_payment(store)
        visit(page, run)
        assert " in doubt </b>" in run.draw().dot
    expect(page.locator(".heading .badge")).to_have_text([status, "in doubt"])
    expect(page.locator(".problems")).to_have_text(DOUBT)
    assert re.search(f"{status}, in doubt .*{DOUBT}", command("runs", "--status", "doubt"))
    assert re.search(f"{status} in \\w+, in doubt, after .*{DOUBT}", command("show", "last"))


def test_a_row_has_the_doubt_only_once_the_call_is_left_behind(store):
    seen = []

    def look() -> None:
        seen.append(condition_of(store.runs()[0]))

    async def check(count: Count, ctx: Context[None]) -> None:
        await ctx.effect("look", look)

    graph = (
        Graph(Count, {check: END}),
        Graph(Count, {pay: {None: END, TimeoutError: check}, check: END}),
    )
    graph[0].run(Count(), store=store)
    run = graph[1].run(Count(), store=store)
    assert list(map(str, seen)) == ["running", "running, in doubt"]
    assert condition_of(store.info(run.id)) == condition_of(run.record)


def test_a_doubt_outlasts_a_snapshot():
    async def hold(count: Count, ctx: Context[None]) -> Literal["on", "off"]:
        return "on" if await ctx.receive("go", bool) else "off"

    graph = Graph(Count, {pay: {None: END, TimeoutError: hold}, hold: {"on": hold, "off": END}})
    with open_store("runs.db") as store:
        run = graph.run(Count(), store=store)
        for _ in range(20):
            run = graph.send(run.id, "go", True, store=store)
        assert run.recent.skipped
        assert str(condition_of(store.info(run.id))) == "waiting, in doubt"


def test_a_long_name_does_not_hide_a_doubt_in_the_picture():
    def create_a_comment_on_the_review_of_a_pull_request() -> None:
        raise TimeoutError

    async def post(count: Count, ctx: Context[None]) -> None:
        await ctx.effect("post", create_a_comment_on_the_review_of_a_pull_request)

    run = Graph(Count, {post: {None: END, TimeoutError: END}}).run(Count())
    assert re.search(r"create_a_comment\w*… in doubt<", run.draw().dot)


def test_traffic_counts_doubts_apart():
    graph = Graph(Count, {pay: {None: END, TimeoutError: END}})
    dot = draw_traffic(graph.shape, [graph.run(Count()).record for _ in range(3)]).dot
    assert " 3 done, in doubt " in dot


def test_a_payment_that_a_person_settled_was_tried_once(page):
    graph = Graph(Count, {pay: END})
    with pytest.raises(TimeoutError) as raised:
        graph.run(Count())
    assert str(condition_of(raised.value.run.record)) == "failed, in doubt"
    run = answer(graph, graph.recover(raised.value.run), {"result": "paid"})
    assert str(condition_of(run.store.info(run.id))) == "done"
    assert 'effect charge {} (settled by a person) -> "paid"' in step_table(run.record)
    assert "charge settled by a person" in run.draw().dot
    visit(page, run)
    expect(page.get_by_role("option").locator(".badge")).to_have_text("settled by a person")
    expect(page.locator("[data-kind=effect]")).to_contain_text("paid")
    expect(page.locator("main")).not_to_contain_text(re.compile("tries|retried"))


@pytest.mark.parametrize("of_its_run", [False, True])
def test_a_counterexamples_page_has_its_fault_and_verdict(page, of_its_run):
    with pytest.raises(Counterexample) as raised:
        explore(**planted.timeout_taken_for_a_failure(True))
    (raised.value.run if of_its_run else raised.value).draw(path := Path("found.html").resolve())
    page.goto(path.as_uri())
    expect(page.locator(".heading .badge").first).to_have_text("counterexample")
    expect(page.locator(".heading [data-tone=done]")).to_have_count(0)
    expect(page.locator(".problems .error")).to_have_text(raised.value.story[-1])
    expect(page.locator(".problems")).to_contain_text("FAULT in ")
    expect(page.locator(".picture")).to_contain_text("FAULT")


async def nap(note: Note, ctx: Context[None]) -> None:
    await ctx.sleep("nap", 60)


async def review(note: Note, ctx: Context[None]) -> None:
    await ctx.ask("ok", "Pay?", answer=bool, timeout=60)


@pytest.mark.parametrize(
    ("node", "status", "word", "line"),
    [(nap, "waiting", "overdue", "is overdue since"), (review, "paused", "expired", "expired at")],
)
def test_a_wait_past_its_deadline_does_not_look_open(page, monkeypatch, node, status, word, line):
    with open_store("runs.db") as store:
        run = only(node, Note).run(Note(), store=store)
    with monkeypatch.context() as later:
        later.setattr(time, "time", lambda: run.wakes_at + 1)
        shown, listed, dot = command("show", "last"), command("runs"), run.draw().dot
        run.draw(path := Path("run.html").resolve())
    assert (line in shown, "agentgraph approve" in shown) == (True, False)
    assert (f"{status}, overdue" in listed, "overdue since" in dot) == (True, True)
    page.goto(path.as_uri())
    expect(page.locator(".heading .badge")).to_have_text([status, "overdue"])
    expect(page.locator(".detail .card .badge")).to_have_text(word)


def test_a_cancelled_runs_wait_is_cancelled_and_was_no_work(page, monkeypatch):
    run = only(nap, Note).run(Note())
    with monkeypatch.context() as later:
        later.setattr(time, "time", lambda: run.wakes_at - 10)
        run = run.store.cancel(run.id)
    assert "timer nap was cancelled" in step_table(run.record)
    assert re.search(r"after 0 steps, \S+ ms", step_table(run.record))
    visit(page, run)
    expect(page.locator(".detail .card .badge")).to_have_text("cancelled")


def test_a_failed_step_has_its_time_and_times_have_a_zone(page):
    def work(count: Count) -> None:
        time.sleep(0.1)
        raise ValueError

    with open_store("runs.db") as store, pytest.raises(ValueError) as raised:
        Graph(Count, {work: END}).run(Count(), store=store)
    long = re.compile(r"\d{3} ms|\d s")
    assert long.search(command("show", "last").splitlines()[2])
    assert time.strftime(" %Z") in command("runs")
    visit(page, raised.value.run, "#view=time")
    expect(page.get_by_label("By node").locator("tbody")).to_contain_text(long)
    expect(page.locator(".heading")).to_contain_text(re.compile(r"\d:\d\d\s[AP]M [A-Z]{3}"))


def test_a_list_says_that_a_run_waits_for_the_first_of_a_race():
    with open_store("runs.db") as store:
        samples.jobs.run(Note(), store=store)
    first_of = "the first of: finished; an answer; a timer"
    assert first_of in command("runs")
    assert json.loads(command("runs", "--json"))[0]["waits_for"] == first_of


class Policy(Middleware):
    async def before_tool(self, use, ctx):
        if use.arguments["amount"] > 1000:
            raise RefusedError("Refunds stop at 1,000.")


@tool(as_node=True)
async def refund(ctx: Context[None], amount: int) -> str:
    """Pay money back."""
    await ctx.effect("check", lambda: True, read_only=True)
    return await ctx.effect("charge", charge)


def ruled_run():
    model = ScriptedModel([call("refund", amount=5000), call("refund", amount=5), "I am not sure."])
    return Agent(model, tools=[refund], middleware=[Policy()], display="off").run("Refund me.")


def test_a_ruling_and_a_tool_that_runs_as_a_node_show_as_what_they_are(page):
    run = ruled_run()
    table, dot = step_table(run.record), run.draw().dot
    assert "rule Policy refused refund: Refunds stop at 1,000." in table
    assert 'tool refund {"amount": 5}, as a node' in table
    assert ("Policy refused refund" in dot, "rejected" in table + dot) == (True, False)
    visit(page, run, "#view=conversation")
    refused, ran = (page.locator(".conversation [data-kind=tool]").nth(i) for i in range(2))
    expect(refused.locator("header .badge")).to_have_text("refused")
    expect(refused.locator(".ruling")).to_contain_text("Policy refused refund")
    expect(ran.locator("header .badge")).to_have_text("in doubt")
    expect(ran).to_contain_text("charge in doubt")


def assert_warned(page, run, warning, words):
    visit(page, run)
    expect(page.locator(".heading .badge")).to_have_text(["done", warning])
    expect(page.locator(".heading [data-tone=done]")).to_have_count(0)
    expect(page.locator(".problems")).to_have_text(words)
    assert f" {warning} </b>" in run.draw().dot
    assert re.search(f"done, {warning}, after .*{words}", command("show", run.id))
    assert re.search(f"{run.id} .* done, {warning} .*{words[:40]}", command("runs"))


def test_a_later_turn_tells_of_its_threads_doubt(page):
    with open_store("runs.db") as store:
        model = ScriptedModel([call("transfer", amount=5), "Sorry.", "Hello."])
        agent = Agent(model, tools=[samples.transfer], display="off", store=store)
        assert str(condition_of(agent.run("Pay", thread="t").record)) == "done, in doubt"
        words = "In an earlier turn, transfer may or may not have taken place."
        assert_warned(page, agent.run("Hi", thread="t"), "earlier call in doubt", words)


def test_a_fork_of_a_fork_tells_of_the_first_runs_doubt(page):
    def rest(count: Count) -> None: ...

    graph = Graph(Count, {pay: {None: END, TimeoutError: rest}, rest: END})
    with open_store("runs.db") as store:
        fork = graph.fork(graph.fork(graph.run(Count(), store=store), at=1), at=0)
        words = f"In a run that it was forked from, {DOUBT}"
        assert_warned(page, fork, "earlier call in doubt", words)


@pytest.mark.parametrize("error", [KeyError, RefusedError])
def test_a_call_that_failed_is_a_warning_and_one_that_was_refused_is_none(page, error):
    def wire() -> None:
        raise error("receipt")

    async def send(count: Count, ctx: Context[None]) -> None:
        await ctx.effect("wire", wire)

    with open_store("runs.db") as store:
        run = Graph(Count, {send: {None: END, error: END}}).run(Count(), store=store)
        if error is RefusedError:
            assert str(condition_of(run.record)) == "done"
        else:
            assert_warned(page, run, "call failed", "wire failed, but may have taken place.")
            assert "failed, but may have taken place" in repeats_of(run.record, 0).calls[0]


def test_a_list_can_be_kept_to_runs_that_may_have_acted_unseen(store):
    def listed(*wanted):
        return [info.id for info in runs_standing(store.backend, wanted, Query())]

    def wire() -> None:
        assert listed("doubt") == [waiting.id]  # and not this call, which is under way
        raise KeyError("receipt")

    async def send(count: Count, ctx: Context[None]) -> None:
        await ctx.effect("wire", wire)

    waiting = shop.run(Count(), store=store)
    done = Graph(Count, {send: {None: END, KeyError: END}}).run(Count(), store=store)
    samples.counter.run(Count(), store=store)
    crashed = crashed_in_mid_payment(store)
    assert listed("doubt") == [crashed.id, done.id, waiting.id]
    assert listed("doubt", "done") == [done.id]
    assert condition_of(store.info(done.id)) == condition_of(done.record)


def test_traffic_does_not_colour_a_wait_with_a_doubt_as_healthy():
    diagram = traffic_diagram(shop.shape, [shop.run(Count()).record], {})
    assert [(b.text, b.tone) for b in diagram.badges] == [("1 waiting, in doubt", "paused")]
