"""Working in the inbox, and acting on a run from its page."""

import re
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from agentgraph import Agent, Context, Limits, StepLimitError, Worker
from agentgraph.distributed import Client
from agentgraph.engine.progress import KEEP_PROGRESS
from agentgraph.graphs import order, refund
from agentgraph.targets.target import load_target
from agentgraph.testing import ScriptedModel, call
from tests.kit import only
from tests.servers import eventually
from tests.ui.test_pages import click, expect, run_flaky, status
from tests.view import agents, samples
from tests.view.samples import Count

FORMS = """
import time
from datetime import date
from typing import Literal
from pydantic import BaseModel, Field, field_validator
from agentgraph import END, Context, Graph, State

class Line(BaseModel):
    item: str
    count: int = Field(1, ge=1)

class Card(BaseModel):
    kind: Literal["card"]
    last: str

class Cash(BaseModel):
    kind: Literal["cash"]

class Basket(BaseModel):
    lines: list[Line]
    payment: Cash | Card
    gift: bool
    note: str | None = None

class Trip(BaseModel):
    day: date
    seats: int = Field(le=9)
    guests: list[str] = Field(min_length=1)
    stops: list[str] = Field(default_factory=lambda: ["Oslo"])
    line: Line = Field(default_factory=lambda: Line(item="tea"))
    note: str | None = "Window"

    @field_validator("guests")
    @classmethod
    def known(cls, guests):
        if "Eve" in guests:
            raise ValueError("Eve may not come")
        return guests

class Got(State):
    answers: list = []

async def basket(got: Got, ctx: Context[None]) -> None:
    got.answers = [(await ctx.ask("basket", "What?", answer=Basket)).model_dump()]

async def trip(got: Got, ctx: Context[None]) -> None:
    got.answers = [(await ctx.ask("trip", "Where?", answer=Trip)).model_dump(mode="json")]

async def name(got: Got, ctx: Context[None]) -> None:
    got.answers = [await ctx.ask("name", "Who?", answer=str)]

async def three(got: Got, ctx: Context[None]) -> None:
    async def one(key):
        answer = await ctx.ask(key, f"Take {key}?", answer=bool)
        await ctx.effect(key, time.sleep, 0.3, idempotent=True)
        return answer

    got.answers = await ctx.gather(*map(one, "abc"))

async def doomed(got: Got, ctx: Context[None]) -> None:
    await ctx.ask("go", "Go?", answer=bool)
    raise OSError("the printer is on fire")

trips = Graph(Got, {trip: END})
baskets, names, threes, dooms = (Graph(Got, {fn: END}) for fn in (basket, name, three, doomed))
"""


def asking(name, store):
    Path("forms.py").write_text(FORMS)
    return load_target(f"forms.py:{name}").run({}, store=store)


def test_a_repeated_click_never_approves_the_next_call(page, url, store):
    run = samples.payer(store).run("Pay")
    page.goto(f"{url}#/runs/{run.id}")
    expect(approve := page.get_by_role("button", name="Approve", exact=True)).to_be_enabled()
    box = approve.bounding_box()
    second = page.locator(".asking .card", has_text="Globex").get_by_role("button", name="Deny")
    while not (second.count() and second.is_enabled()):
        page.mouse.click(box["x"] + 9, box["y"] + 9)
        page.keyboard.press("Enter")
    page.mouse.click(box["x"] + 9, box["y"] + 9)
    click(page.locator(".asking .card", has_text="Globex"), "Deny")
    expect(status(page)).to_have_text("done")
    assert "denied" in store.load(run.id).state["answer"]


def test_quick_answers_to_one_run_all_count(page, url, store):
    run = asking("threes", store)
    page.goto(f"{url}#/inbox")
    for key, word in zip("abc", ["Yes", "No", "Yes"], strict=True):
        click(page.locator(".card", has_text=f"Take {key}?"), word)
    expect(page.locator(".outcome")).to_have_text([re.compile("Answered .* The run is done.")] * 3)
    assert store.load(run.id).state["answers"] == [True, False, True]


def test_a_runs_page_shows_a_misspelt_event_and_only_the_users_tags(page, url, store):
    tags = {"caller": "ada", KEEP_PROGRESS: "kept"}
    run = order.graph.run(order.Order(cents=5), tags=tags, store=store)
    order.graph.send(run.id, "nwes", {"tracking": "1Z"}, store=store)
    page.goto(f"{url}#/runs/{run.id}")
    expect(page.locator(".unused")).to_have_text('unread event nwes {"tracking": "1Z"}')
    expect(page.locator(".chip")).to_have_text(["caller ada"])


def test_an_answer_is_acknowledged_before_the_code_has_loaded(page, url, store):
    asking("dooms", store)
    waiting = "import os, time\nwhile not os.path.exists('go'):\n    time.sleep(0.01)\n"
    Path("forms.py").write_text(waiting + FORMS)
    page.goto(f"{url}#/inbox")
    try:
        click(page, "Yes")
        expect(page.locator(".outcome")).to_have_text("Answered yes. Passing it to the run…")
    finally:
        Path("go").touch()
    failure = "Answered yes, but the run failed: OSError: the printer is on fire"
    expect(page.locator(".outcome")).to_have_text(failure)


def test_a_card_that_loses_the_server_does_not_call_its_answer_refused(page, url, store):
    run = asking("dooms", store)
    page.route("**/api/actions/*", lambda route: route.abort())
    page.goto(f"{url}#/inbox")
    expect(page.locator(".card")).to_have_count(1)
    page.route("**/api/inbox*", lambda route: route.abort())
    click(page, "Yes")
    expect(page.locator(".outcome")).to_have_text("The answer may still reach the run.")
    eventually(lambda: store.info(run.id).status == "failed")


def test_a_card_says_for_whom_takes_edits_and_tells_of_a_tool_that_raised(page, url, store):
    agents.complaint(agents.support(store))
    samples.payer(store).run("Pay")
    page.goto(f"{url}#/inbox")
    page.get_by_label("Search", exact=True).fill("ACME/")
    expect(page.locator(".chip")).to_have_text(["thread acme/ada", "tenant acme"])
    expect(page.locator(".subject")).to_have_text("My desk came damaged. I want a refund.")
    click(page, "Change the arguments")
    page.get_by_label("order").fill("")
    click(page, "Approve as changed")
    expect(page.locator(".control", has_text="order").locator(".problem")).to_have_text(
        "This is needed."
    )
    page.get_by_label("order").fill("17")
    page.get_by_label("amount").fill("13")
    click(page, "Approve as changed")
    expect(page.locator(".outcome")).to_have_text(
        "Approved as changed, but then refund raised ConnectionRefusedError: the bank is closed. "
        "The run is done."
    )


def test_a_form_is_made_from_the_schema_and_shows_errors_beside_its_fields(page, url, store):
    run = asking("baskets", store)
    page.goto(f"{url}#/inbox")
    click(page, "Add to lines")
    page.get_by_label("Kind of payment").select_option("Card")
    click(page, "Answer")
    expect(page.locator(".problem:visible")).to_have_count(3)
    expect(page.get_by_label("item", exact=True)).to_be_focused()
    page.keyboard.type("tea")
    page.get_by_label("last").fill("4242")
    page.get_by_label("gift").select_option("No")
    page.get_by_label("count").fill("0")
    click(page, "Answer")
    expect(page.locator(".control", has_text="count").locator(".problem")).to_contain_text(
        "Give at least 1."
    )
    page.get_by_label("count").fill("2")
    click(page, "Answer")
    expect(page.locator(".outcome")).to_have_text("Answered. The run is done.")
    lines, payment = [{"item": "tea", "count": 2}], {"kind": "card", "last": "4242"}
    basket = {"lines": lines, "payment": payment, "gift": False, "note": None}
    assert store.load(run.id).state["answers"] == [basket]


def test_errors_come_together_each_at_its_place_and_defaults_hold(page, url, store):
    run = asking("trips", store)
    page.goto(f"{url}#/inbox")
    page.get_by_label("day").fill("0")
    page.get_by_label("seats").fill("10")
    click(page, "Answer")
    expect(page.locator(".problem:visible")).to_have_text(
        ["Give a date, such as 2030-12-31.", "Give at most 9.", "Give at least 1 item."]
    )
    page.get_by_label("day").fill(" 2030-02-28 ")
    page.get_by_label("seats").fill("02")
    click(page, "Add to guests")
    page.keyboard.type("Eve")
    page.get_by_label("note").fill("")
    click(page, "Answer")
    guests = page.get_by_role("group", name="guests")
    expect(guests.locator("> .problem")).to_contain_text("Eve may not come")
    page.get_by_label("guests item").fill("Ada")
    click(page, "Answer")
    expect(page.locator(".outcome")).to_have_text("Answered. The run is done.")
    defaults = {"stops": ["Oslo"], "line": {"item": "tea", "count": 1}}
    given = {"day": "2030-02-28", "seats": 2, "guests": ["Ada"], "note": None}
    assert store.load(run.id).state["answers"] == [given | defaults]


def test_a_half_filled_answer_outlives_a_search_back_and_a_reload(page, url, store):
    run = asking("baskets", store)
    page.goto(f"{url}#/inbox")
    for item in ("jam", "tea"):
        click(page, "Add to lines")
        page.keyboard.type(item)
    click(page.locator(".item").first, "Remove")
    page.get_by_label("Kind of payment").select_option("Card")
    page.get_by_label("last").fill("4242")
    page.get_by_label("Search", exact=True).fill("nothing")
    expect(page.locator(".empty")).to_be_visible()
    page.get_by_label("Search", exact=True).fill("")
    page.get_by_role("link", name=run.id[:8]).click()
    page.locator(".asking").get_by_label("gift").select_option("Yes")
    page.go_back()
    page.reload()
    click(page, "Answer")
    expect(page.locator(".outcome")).to_have_text("Answered. The run is done.")
    lines, payment = [{"item": "tea", "count": 1}], {"kind": "card", "last": "4242"}
    basket = {"lines": lines, "payment": payment, "gift": True, "note": None}
    assert store.load(run.id).state["answers"] == [basket]
    assert page.evaluate("() => sessionStorage.length") == 0


def test_whoever_answers_second_is_told_that_their_answer_was_dropped(page, url, store):
    run = samples.payer(store).run("Pay")
    page.goto(f"{url}#/inbox")
    expect(page.locator(".card")).to_have_count(1)
    page.route("**/api/inbox*", lambda route: route.abort())
    samples.payer(store).resume(run.id, {run.questions[0].id: True}, by="ada")
    click(page, "Deny")
    expect(page.locator(".card .error")).to_contain_text("this answer was dropped")
    page.unroute("**/api/inbox*")
    expect(page.locator(".outcome").first).to_contain_text(
        "Your answer was dropped, since another came first. Approved by ada."
    )


def test_an_empty_text_is_sent_only_on_purpose(page, url, store):
    run = asking("names", store)
    page.goto(f"{url}#/inbox")
    for _ in range(2):
        click(page, "Answer")
    expect(page.locator(".problem")).to_contain_text("Write something")
    page.get_by_label("Send it empty").check()
    click(page, "Answer")
    expect(page.locator(".outcome")).to_have_text("Answered. The run is done.")
    assert store.load(run.id).state["answers"] == [""]


def test_a_card_stays_open_with_its_text_while_fifty_newer_ones_come(page, url, store):
    run = asking("names", store)
    page.goto(f"{url}#/inbox")
    page.get_by_label("Answer").press_sequentially("Ada ")
    for _ in range(52):
        refund.graph.run(refund.Ticket(amount=5), store=store)
    expect(page.get_by_role("link", name="Older")).to_be_visible()
    page.keyboard.type("Lovelace")
    click(page, "Answer")
    expect(page.locator(".outcome").first).to_have_text("Answered. The run is done.")
    assert store.load(run.id).state["answers"] == ["Ada Lovelace"]


def test_a_doubt_is_settled_with_its_result(page, url, store):
    run_flaky("crash")
    page.goto(url)
    page.get_by_label("Status").select_option("crashed")
    page.locator("tbody a").first.click()
    expect(page.locator(".picture")).to_contain_text("crashed here")
    click(page, "Recover")
    page.get_by_label("Result").fill("receipt 7")
    click(page, "It happened, with this result")
    expect(status(page)).to_have_text("done")
    assert store.load(store.find("last").id).state == {"receipt": "receipt 7"}


def test_a_tools_result_is_asked_for_as_plain_text(page, url, store):
    script = [call("transfer", amount=5), call("transfer", amount=5)]
    agent = Agent(ScriptedModel(script), tools=[samples.transfer], name="teller", store=store)
    [question] = agent.run("Pay").questions
    assert "ToolResult" in str(question.schema)
    page.goto(f"{url}#/inbox")
    expect(page.locator(".card label:visible")).to_have_text(["Result"])
    page.get_by_label("Result").fill("receipt 7")
    with page.expect_request("**/answer?*") as sent:
        click(page, "It happened, with this result")
    assert sent.value.post_data_json["answer"] == '{"result":"receipt 7"}'
    expect(page.locator(".outcome")).not_to_contain_text("Passing it")


def test_a_run_at_its_step_limit_is_recovered_with_a_higher_one(page, url, store):
    with pytest.raises(StepLimitError):
        samples.counter.run(Count(until=5), max_steps=3, store=store)
    page.goto(f"{url}#/runs/last")
    page.get_by_label("New limit of steps").fill("3")
    click(page, "Recover")
    expect(page.locator(".asking .error")).to_contain_text("Give a limit above")
    page.get_by_label("New limit of steps").fill("9")
    click(page, "Recover")
    expect(status(page)).to_have_text("done")


def test_a_waiting_run_gets_its_event_and_another_is_cancelled(page, url, store):
    shipped, dropped = (load_target("order").run(order.Order(cents=5), store=store) for _ in "12")
    page.goto(f"{url}#/runs/{dropped.id}")
    click(page, "Send an event")
    page.get_by_label("name", exact=True).fill("note")
    page.get_by_label("value", exact=True).fill("[1]")
    click(page.locator(".card", has_text="Close"), "Send")
    expect(page.get_by_text("Sent note.")).to_be_visible()
    click(page, "Cancel")
    click(page, "Cancel this run")
    expect(status(page)).to_have_text("cancelled")
    assert [event.value for event in store.load(dropped.id).record.mailbox.unread()] == [[1]]
    page.goto(f"{url}#/runs/{shipped.id}")
    page.get_by_label("tracking").fill("1Z")
    click(page, "Send")
    expect(page.locator(".outcome")).to_have_text("Sent. The run is done.")


def test_a_breakpoint_takes_changes(page, url, store):
    run = samples.orders.run(samples.Order(), pause_before=["ship"], store=store)
    page.goto(f"{url}#/inbox")
    page.get_by_label("Changes to the state").fill('{"item": "pot"}')
    click(page, "Go on")
    expect(page.locator(".outcome")).to_contain_text("The run is done.")
    assert store.load(run.id).state["item"] == "pot"


def test_an_edited_prompt_runs_again_beside_the_original(page, url, store):
    run = agents.support(store).run("Good morning.")
    page.goto(f"{url}#/runs/{run.id}?step=1")
    page.get_by_text("Edit the prompt and run it again").click()
    page.get_by_label("Message 2 (user)").fill("Good night.")
    click(page, "Run it again")
    replies = ["Hello. You said: Good morning.", "Hello. You said: Good night."]
    expect(page.locator(".replies .text")).to_have_text(replies)
    page.locator(".detail p", has_text="kept as the fork").get_by_role("link").click()
    expect(page.locator("h1")).to_have_text("support (edited prompt)")
    expect(page.locator(".replies .text")).to_have_text(replies)
    assert store.find("last").forked_from == run.id


def test_the_list_finds_a_run_as_it_is_typed_and_says_what_it_was(page, url, store):
    failed = samples.failed_run(store)
    samples.orders.fork(failed, at=0, changes={"trouble": "none"})
    page.goto(url)
    expect(page.locator("tbody tr").first).to_contain_text(f"fork of {failed.id[:8]}")
    page.get_by_label("Search", exact=True).press_sequentially("Refúsed, Bank", delay=90)
    expect(page.locator("tbody tr")).to_have_text([re.compile("item: kettle.*ConnectionError")])
    expect(page.locator("mark")).to_have_text(["bank", "refused"])
    page.reload()
    expect(page.locator("tbody tr")).to_have_count(1)
    page.get_by_label("Search", exact=True).fill(failed.id[:8])
    expect(page.locator("tbody td > a").first).to_have_text(failed.id[:8])


def test_a_turn_shows_what_its_thread_has_dropped_and_each_turns_totals(page, url, store):
    model, limits = ScriptedModel(lambda _: "Noted. " * 40), Limits(context_tokens=250)
    agent = Agent(model, store=store, display="off", limits=limits)
    last = [agent.run(f"Fact {i}. " + "So it is. " * 20, thread="t") for i in range(6)][-1]
    assert "Fact 0" not in str(last.state)
    page.goto(f"{url}#/runs/{last.id}?view=conversation")
    expect(page.locator(".said[data-role=user] .text")).to_have_text(
        [re.compile(f"^Fact {i}") for i in range(6)]
    )
    page.get_by_label("Search steps").fill("fact 0")
    expect(page.locator(".matches .name")).to_have_text("Earlier turns")
    click(page, "Time")
    expect(page.get_by_label("By turn").locator("tbody tr")).to_have_count(6)
    page.get_by_label("By turn").get_by_role("link").first.click()
    expect(page.get_by_label("By turn").locator("b")).to_contain_text("1. Fact 0")


def test_an_approval_that_expires_on_screen_loses_its_buttons(page, url, store):
    async def review(note: samples.Note, ctx: Context[None]) -> None:
        await ctx.ask("ok", "Pay?", answer=bool, timeout=2)

    page.goto(f"{url}#/inbox")
    run = only(review, samples.Note, name="jobs").run(samples.Note(), store=store)
    expect(page.locator(".outcome")).to_contain_text("Its deadline has passed", timeout=15_000)
    expect(page.locator(".card button:enabled")).to_have_count(0)
    page.goto(f"{url}#/runs")
    expect(page.locator("tbody .badge")).to_have_text(["paused", "overdue"])
    page.goto(f"{url}#/runs/{run.id}")
    expect(page.locator(".heading .badge")).to_have_text(["paused", "overdue"])


def test_an_overdue_run_is_woken_unless_it_belongs_to_workers(page, url, store):
    run = samples.napping.run(samples.Note(), store=store)
    page.goto(f"{url}#/runs/{run.id}")
    page.get_by_role("button", name="Wake it").click()
    expect(page.locator(".heading .badge")).to_have_text(["done"], timeout=30_000)
    expect(page.locator("[data-kind=overdue]")).to_have_count(0)

    id = Client(store).submit(samples.napping, samples.Note())
    with ThreadPoolExecutor() as apart:  # the browser's driver has this thread's event loop
        apart.submit(Worker(samples.napping, store=store).serve, once=True).result()
    page.goto(f"{url}#/runs/{id}")
    expect(page.locator("[data-kind=overdue]")).to_contain_text("belongs to workers")
    expect(page.locator("[data-kind=overdue] button")).to_have_count(0)


def test_a_page_that_followed_a_run_has_what_a_fresh_one_has(page, url, store):
    held = "JSON.stringify(Object.entries(run.tracks).map(([n, { from, ...t }]) => [n, t]))"
    page.goto(url)
    look = """async (id) => {
        const seen = window.followed;
        const query = { seen: seen?.events, layout: seen?.layout, status: seen?.status };
        const { document: newer } = await request(runPath(id), { query });
        if (newer) window.followed = merged(seen, newer);
        const { document: fresh } = await request(runPath(id));
        return [window.followed, merged(null, fresh)].map((run) => [HELD, JSON.stringify(run.arguments)]);
    }""".replace("HELD", held)
    with agents.support(store).stream("damaged") as stream:
        for event in stream:
            followed, fresh = page.evaluate(look, event.run_id)
            assert followed == fresh


def test_a_question_that_loses_a_race_is_withdrawn(page, url, store):
    run = samples.jobs.run(samples.Note(), store=store)
    page.goto(f"{url}#/inbox")
    expect(page.locator(".race")).to_contain_text("waits for the first of: the event finished;")
    samples.jobs.send(run, "finished", "ok")
    expect(page.locator(".outcome")).to_have_text(
        "Withdrawn: something else came first. The run is done."
    )


def test_each_kind_of_doubt_has_its_own_words(page, url, store):
    samples.doubts(store)
    page.goto(f"{url}#/inbox")
    failed, renewed, earlier = (
        page.locator(".card", has_text=graph) for graph in ("retrying", "looping", "teller")
    )
    expect(failed.locator(".prompt")).to_contain_text("bill failed, but may have taken place.")
    expect(failed.locator("p.error")).to_have_text("ValueError: odd reply")
    expect(renewed.locator(".prompt")).to_contain_text("would get a new idempotency key")
    expect(earlier.locator(".prompt")).to_contain_text("in an earlier run")
    for card, which, buttons in (
        (failed, "earlier", ["It happened, with this result", "It did not, so try again"]),
        (renewed, "earlier", ["Go on with this result", "Run it with a new key"]),
        (earlier, "new", ["Go on with this result", "Run it"]),
    ):
        expect(card).to_contain_text(f"The {which} call:")
        expect(card.get_by_role("button")).to_have_text([*buttons, "Give up"])
        expect(card.locator(".advice")).to_contain_text("raises RefusedError")
    expect(failed.locator(".advice")).to_contain_text("marked read_only or idempotent")
    expect(renewed.locator(".advice")).not_to_contain_text("idempotent")


RULED = """
from agentgraph import Agent, Middleware, RefusedError
from agentgraph.testing import ScriptedModel, call
from tests.view.agents import refund

class Policy(Middleware):
    async def before_tool(self, use, ctx):
        if use.arguments["amount"] > 1000:
            raise RefusedError("Refunds stop at 1,000.")

def reply(request):
    told = [message.text for message in request.messages if message.role == "tool"]
    return told[0] if told else call("refund", order=1, amount=900)

agent = Agent(ScriptedModel(reply), tools=[refund], middleware=[Policy()], approver=None)
"""


def editing(page, url, store, amount):
    Path("ruled.py").write_text(RULED)
    run = load_target("ruled.py:agent").run("Refund", store=store)
    page.goto(f"{url}#/inbox")
    click(page, "Change the arguments")
    page.get_by_label("amount").fill(amount)
    return run


def test_an_edit_stays_in_sight_until_it_is_approved_or_discarded(page, url, store):
    run = editing(page, url, store, "3")
    expect(page.locator(".card summary")).to_have_count(0)
    click(page, "Discard the changes")
    page.reload()
    expect(page.get_by_role("button", name="Approve", exact=True)).to_be_visible()
    click(page, "Change the arguments")
    expect(page.get_by_label("amount")).to_have_value(re.compile("^900"))
    page.get_by_label("amount").fill("4")
    page.reload()
    expect(page.get_by_label("amount")).to_have_value("4")
    click(page, "Approve as changed")
    expect(page.locator(".outcome")).to_have_text("Approved as changed. The run is done.")
    assert store.load(run.id).state["answer"].endswith("Refunded 4.00.")


def test_a_card_says_that_a_rule_refused_what_was_approved(page, url, store):
    editing(page, url, store, "5000")
    click(page, "Approve as changed")
    expect(page.locator(".outcome")).to_have_text(
        re.compile("but then refund did not run: .*Refunds stop at 1,000.* The run is done.")
    )


def test_recover_says_that_it_asks_before_a_repeat(page, url, store):
    Path("late.py").write_text(
        "from tests.view.test_standing import END, Count, Graph, pay\n"
        "graph = Graph(Count, {pay: END})"
    )
    with pytest.raises(TimeoutError):
        load_target("late.py:graph").run({}, store=store)
    page.goto(f"{url}#/runs/{store.find('last').id}")
    expect(page.locator(".card", has_text="Stopped")).to_contain_text("repeated, you are asked")
    click(page, "Recover")
    expect(page.get_by_role("button", name="It did not, so try again")).to_be_visible()


def test_the_tab_counts_only_runs_that_can_still_be_answered(page, url, store):
    def ask(*timeouts):
        async def node(count: Count, ctx: Context[None]) -> None:
            await ctx.gather(*(ctx.ask(f"{t}", "Pay?", answer=bool, timeout=t) for t in timeouts))

        return only(node, Count).run(Count(), store=store)

    *_, last = ask(600), ask(0.5), ask(0.5, 600)
    eventually(lambda: store.info(last.id).is_due)
    page.goto(f"{url}#/inbox")
    expect(page.locator("nav.top .badge")).to_have_text("2")
