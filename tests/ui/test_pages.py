"""`agentgraph ui`, in Chromium."""

import subprocess
import sys
from pathlib import Path

import pytest

from agentgraph import Agent
from agentgraph.graphs import refund
from agentgraph.targets.target import load_target
from agentgraph.testing import ScriptedModel
from tests.view import samples
from tests.view.samples import HOSTILE_SHOWN, Count, Note, Order

expect = pytest.importorskip("playwright.sync_api", reason='needs pip install ".[test]"').expect
expect.set_options(timeout=30_000)

SURVEY = """
from typing import Literal
from pydantic import BaseModel, field_validator
from agentgraph import END, Context, Graph, State

class Account(BaseModel):
    number: int

    @field_validator("number")
    @classmethod
    def odd(cls, number):
        assert number % 2, "it must be odd"
        return number

class Form(State):
    size: str = ""
    number: int = 0

async def fill(form: Form, ctx: Context[None]) -> None:
    form.size, account = await ctx.gather(
        ctx.ask("size", "Which size?", answer=Literal["small", "large"]),
        ctx.ask("account", "Which account?", answer=Account, about=2**63 + 1),
    )
    form.number = account.number

graph = Graph(Form, {fill: END})
"""

# Fails or kills its process for as long as the file `trouble` says so.
FLAKY = """
import os
from pathlib import Path
from agentgraph import END, Context, Graph, State

class Parcel(State):
    receipt: str = ""

def post() -> str:
    trouble = Path("trouble").read_text()
    if trouble == "crash":
        os._exit(1)
    if trouble:
        raise ConnectionRefusedError(trouble)
    return "posted"

async def send(parcel: Parcel, ctx: Context[None]) -> None:
    parcel.receipt = await ctx.effect("post", post)

graph = Graph(Parcel, {send: END})
"""


def run_flaky(trouble):
    Path("flaky.py").write_text(FLAKY)
    Path("trouble").write_text(trouble)
    words = ["-m", "agentgraph", "run", "flaky.py", "{}", "--store", "runs.db"]
    assert subprocess.run([sys.executable, *words]).returncode == 1


def click(scope, name):
    """Click as a person does, who tries again if a live update has just moved the button."""
    found = scope.get_by_role("button", name=name, exact=True)
    while not found.page.evaluate("() => window.isPressed"):
        found.page.mouse.move(0, 0)
        found.evaluate("(it) => it.addEventListener('click', () => (window.isPressed = true))")
        found.click()
    found.page.evaluate("() => delete window.isPressed")


def status(page):
    return page.locator(".heading .badge").first


def test_the_list_filters_pages_and_updates(page, url, store):
    failed = samples.failed_run(store)
    for _ in range(52):
        samples.counter.run(Count(), store=store)
    page.goto(url)
    rows = page.locator("tbody tr")
    expect(rows).to_have_count(50)
    page.get_by_role("link", name="Older").click()
    expect(rows).to_have_count(3)
    page.get_by_label("Graph name").fill("RDER")
    expect(rows).to_have_count(1)
    samples.orders.run(Order(), store=store)
    expect(rows.locator(".badge")).to_have_text(["done", "failed"])
    page.get_by_label("Status").select_option("failed")
    expect(rows).to_have_count(1)
    page.get_by_role("link", name=failed.id[:8]).click()
    expect(status(page)).to_have_text("failed")


def test_a_running_run_updates_live(page, url, store):
    with samples.counter.stream(Count(until=4), store=store) as stream:
        events = iter(stream)
        page.goto(f"{url}#/runs/{next(events).run_id}")
        expect(status(page)).to_have_text("running")
        next(events)
        expect(page.locator("header.step a")).to_have_text("Step 1")
        page.keyboard.press("Home")
        page.get_by_text("After this step").click()
        for _ in events:
            pass
    expect(status(page)).to_have_text("done")
    expect(page.get_by_role("option")).to_have_count(4)
    expect(page.locator(".node.current")).to_contain_text("4")
    expect(page.locator("details[open] pre")).to_contain_text('"n": 1')


def test_a_failed_run_is_recovered_as_often_as_it_takes(page, url, store):
    run_flaky("no line")
    page.goto(f"{url}#/runs/last")
    Path("trouble").write_text("still no line")
    click(page, "Recover")
    expect(page.locator("header.run .error")).to_have_text("ConnectionRefusedError: still no line")
    Path("trouble").write_text("")
    click(page, "Recover")
    expect(status(page)).to_have_text("done")
    expect(page.get_by_role("button", name="Recover")).to_have_count(0)
    assert store.load(store.find("last").id).state == {"receipt": "posted"}


def test_a_crashed_run_is_recovered_and_asks_about_its_effect_in_doubt(page, url, store):
    run_flaky("crash")
    page.goto(f"{url}#/runs/last")
    expect(status(page)).to_have_text("crashed")
    Path("trouble").write_text("")
    click(page, "Recover")
    expect(page.locator(".prompt")).to_contain_text("may or may not have taken place")
    click(page, "It did not, so try again")
    expect(status(page)).to_have_text("done")


def test_the_page_of_the_last_run_keeps_to_that_run(page, url, store):
    shown = samples.counter.run(Count(), store=store)
    page.goto(f"{url}#/runs/last")
    expect(status(page)).to_have_text("done")
    samples.counter.run(Count(), store=store)
    page.keyboard.press("End")
    expect(page).to_have_url(f"{url}#/runs/{shown.id}?step=2")
    with page.expect_download() as saving:
        page.get_by_role("link", name="Save as one file").click()
    assert shown.id in saving.value.path().read_text("utf-8")


def test_a_run_that_is_not_there_says_so(page, url):
    page.goto(f"{url}#/runs/abc")
    expect(page.get_by_role("alert").first).to_contain_text("There is no run 'abc'")
    page.get_by_label("Search steps").fill("anything")


def test_approving_in_the_inbox_continues_the_run(page, url, store):
    run = samples.payer(store).run("Pay")
    page.goto(f"{url}#/inbox")
    cards = page.locator(".card")
    assert cards.locator("pre").inner_text() == '{\n  "to": "Acme Ltd",\n  "amount": 1250\n}'
    click(page, "Approve")
    expect(cards.first.get_by_role("status")).to_have_text(
        "Approved. The run is paused, in approve."
    )
    expect(cards.nth(1)).to_contain_text("Globex")
    cards.nth(1).get_by_label("Reason").fill("Wrong account.")
    click(cards.nth(1), "Deny")
    expect(cards.nth(1).get_by_role("status")).to_have_text("Denied. The run is done.")
    cards.first.get_by_role("link").click()
    expect(status(page)).to_have_text("done")
    assert store.load(run.id).state["answer"].endswith("denied this call. Reason: Wrong account.")


def test_approving_always_on_the_runs_page(page, url, store):
    run = samples.payer(store).run("Pay")
    page.goto(f"{url}#/runs/{run.id}")
    click(page, "Approve always")
    expect(status(page)).to_have_text("done")
    assert store.load(run.id).state["answer"] == "Finished. Paid 1250.0 to Globex."


def test_yes_or_no(page, url, store):
    run = load_target("refund").run(refund.Ticket(amount=5), store=store)
    page.goto(f"{url}#/runs/{run.id}")
    click(page, "No")
    expect(status(page)).to_have_text("done")
    assert store.load(run.id).path == ["triage", "review"]


def test_a_question_that_takes_only_none_has_one_button(page, url, store):
    Path("wait.py").write_text(SURVEY.replace('Literal["small", "large"]', "None"))
    load_target("wait.py").run({}, store=store)
    page.goto(f"{url}#/inbox")
    expect(page.locator(".card", has_text="Which size?").locator("button")).to_have_text(["None"])


def test_typed_answers_are_checked_and_keep_their_digits(page, url, store):
    Path("survey.py").write_text(SURVEY)
    run = load_target("survey.py").run({}, store=store)
    page.goto(f"{url}#/runs/{run.id}")
    expect(page.locator(".asking pre")).to_have_text(str(2**63 + 1))
    page.get_by_label("number").fill("three")
    click(page, "large")
    expect(page.locator(".outcome").first).to_contain_text("Answered. The run is paused")
    for text, problem in [(None, "Give a whole number"), ("2", "it must be odd")]:
        if text:
            page.get_by_label("number").fill(text)
        click(page, "Answer")
        expect(page.locator(".control .problem")).to_contain_text(problem)
    expect(page.locator(".outcome").last).to_contain_text("refused")
    page.get_by_label("number").fill(str(2**63 + 1))
    click(page, "Answer")
    expect(status(page)).to_have_text("done")
    assert store.load(run.id).state == {"size": "large", "number": 2**63 + 1}


def test_a_question_that_cannot_be_answered_here_says_why(page, url, store):
    refund.graph.run(refund.Ticket(amount=5), store=store)
    page.goto(f"{url}#/inbox")
    expect(page.locator(".card")).to_contain_text("agentgraph ui file.py:name")
    expect(page.locator(".card button")).to_have_count(0)


def test_forking_from_a_step(page, url, store):
    run = samples.failed_run(store)
    page.goto(f"{url}#/runs/{run.id}?step=1")
    page.get_by_text("Fork from this step").click()
    page.get_by_label("Changes to the state").fill('{"trouble": "none"}')
    expect(page.locator(".repeats")).to_contain_text("no call that cannot be undone")
    click(page, "Fork")
    expect(status(page)).to_have_text("done")
    expect(page.get_by_role("option").locator("b")).to_have_text(["charge", "ship"])
    page.locator(".relatives", has_text="Forked from step 1").get_by_role("link").click()
    expect(page.locator(".relatives")).to_contain_text(f"at step 1 as {store.find('last').id[:8]}")


def test_a_fork_first_shows_the_calls_that_it_may_repeat(page, url, store):
    run = samples.payer(store).run("Pay")
    page.goto(f"{url}#/runs/{run.id}?step=0")
    page.get_by_text("Fork from this step").click()
    expect(page.locator(".repeats")).to_contain_text("no call that cannot be undone")
    samples.payer(store).resume(run.id, {run.questions[0].id: True})
    click(page, "Fork")
    expect(page.locator(".detail .error")).to_contain_text("The run has gone on meanwhile")
    expect(page.locator(".repeats li")).to_contain_text(['send_payment(to="Acme Ltd", amount=1250'])
    assert len(store.runs()) == 1


def test_the_theme_is_remembered_by_a_file_and_by_the_next_server(page, url, store):
    from tests.ui.serving import serving

    samples.counter.run(Count()).draw(path := Path("run.html").resolve())
    with serving(store) as other:
        for first, second in ((url, other), (path.as_uri(), path.as_uri())):
            page.goto(first)
            click(page, "Theme")
            page.goto(second)
            expect(page.locator("html")).to_have_attribute("data-theme", "dark")


def test_a_conversation_is_linked_and_a_run_can_be_saved(page, url, store):
    agent = Agent(ScriptedModel(["One.", "Two."]), store=store, display="off")
    first, second = agent.run("First?"), agent.run("Second?")
    page.goto(f"{url}#/runs/{first.id}")
    page.locator(".relatives", has_text="Continued by").get_by_role("link").click()
    expect(page.locator(".relatives")).to_have_text(f"Follows {first.id[:8]}")
    with page.expect_download() as saving:
        page.get_by_role("link", name="Save as one file").click()
    assert saving.value.suggested_filename == f"{second.id}.html"
    assert url.partition("token=")[2] not in saving.value.path().read_text("utf-8")


def test_hostile_text_stays_text_on_every_page(page, url, store):
    run = samples.hostile_graph().run(Note(), store=store)
    page.goto(url)
    page.get_by_role("link", name=HOSTILE_SHOWN).click()
    expect(page.locator("tbody .quiet")).to_have_text(HOSTILE_SHOWN)
    page.get_by_role("link", name="Inbox").click()
    expect(page.locator(".prompt")).to_have_text(HOSTILE_SHOWN)
    page.get_by_label("Answer").fill('"42"')
    click(page, "Answer")
    page.locator(".card").get_by_role("link").click()
    expect(status(page)).to_have_text("done")
    expect(page.locator("h1")).to_have_text(HOSTILE_SHOWN)
    assert store.load(run.id).state == {"text": '"42"'}
    assert page.locator("img").count() == 0
    assert page.evaluate("window.hacked") is None
