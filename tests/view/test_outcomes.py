"""Races, the outcomes of errors and events that were passed over, in every view."""

import json
import re

import pytest

from agentgraph import Context, open_store
from agentgraph.view import step_table
from tests.kit import only
from tests.view import samples
from tests.view.samples import Note, jobs
from tests.view.test_failures import command
from tests.view.test_page import expect, visit
from tests.view.test_spans import named, spans_of

FIRST_OF = "the first of: the event finished; an answer to stop; the timer late until "


@pytest.fixture(scope="module")
def outrun():
    return samples.outrun()


def won():
    return jobs.send(jobs.run(Note()), "finished", "ok")


def test_a_run_in_a_race_waits_for_the_first_of_its_waits(page):
    with open_store("runs.db") as store:
        run = jobs.run(Note(), store=store)
        visit(page, run)
    assert f"Waiting for {FIRST_OF}" in command("show", "last")
    assert "for the first of#58;<br>the event finished<br>an answer to stop" in run.draw().mermaid
    expect(page.locator(".race")).to_contain_text(FIRST_OF)


def test_waits_that_are_gathered_in_a_race_are_all_needed():
    async def wait(note: Note, ctx: Context[None]) -> None:
        a, b, c, d, e = (ctx.receive(name, int) for name in "abcde")
        await ctx.gather(ctx.race(both=ctx.gather(a, b), either=ctx.race(c=c, d=d)), e)

    with open_store("runs.db") as store:
        only(wait, Note).run(Note(), store=store)
    assert [line for line in command("show", "last").splitlines() if "Waiting" in line] == [
        "Waiting for the first of: the event a and the event b; (the event c or the event d)",
        "Waiting for the event e",
    ]


def test_the_winner_is_named_and_no_loser_is_open(page):
    run = won()
    table = step_table(run.record)
    for words in ('"Stop the job?" was withdrawn', "late was not waited for", "won by finished"):
        assert words in table
    assert "race won by finished" in run.draw().svg
    visit(page, run)
    expect(page.locator(".detail .badge")).to_have_text(["received", "withdrawn", "not waited for"])
    expect(page.locator(".detail .race")).to_have_text("race won by finished")
    page.keyboard.press("3")
    expect(page.locator(".lane .facts")).to_contain_text(["withdrawn", "not waited for"])


def test_a_losing_read_is_cancelled_and_a_losing_write_is_done(page, outrun):
    table, picture = step_table(outrun.record), outrun.draw().dot
    assert "effect quote {} (lost the race) was cancelled" in table
    assert "effect poll {} was cancelled" in table
    assert 'effect wire {} (lost the race) -> "receipt"' in table
    assert "listen  (lost the race)" in table
    assert ("quote cancelled" in picture, picture.count("paused here")) == (True, 1)
    assert not re.search("doubt|not finished|awaited|for the event", table + picture)
    visit(page, outrun)
    expect(page.get_by_role("option").locator(".badge")).to_have_text(["paused", "lost the race"])
    expect(page.locator("[data-kind=effect] .badge")).to_have_text("cancelled")
    expect(page.locator("[data-kind=effect]").last).to_contain_text("receipt")


def test_spans_name_the_winner_and_end_the_losers(outrun):
    spans = spans_of(outrun)
    outcomes = [(s.name, s.attributes["agentgraph.outcome"]) for s in spans if "effect" in s.name]
    assert sorted(outcomes) == [("effect quote", "cancelled")] * 2 + [("effect wire", "done")]
    [step], [child] = named(spans, "step buy"), named(spans, "invoke_workflow listener")
    decided, withdrawn, _ = step.events
    assert (decided.attributes["agentgraph.winner"], withdrawn.name) == (
        "quick",
        "question_withdrawn",
    )
    assert (child.attributes["agentgraph.status"], child.end_time) == (
        "lost the race",
        decided.timestamp,
    )
    assert all(span.status.is_ok for span in spans)


def test_an_error_shows_its_outcome(page):
    with open_store("runs.db") as store:
        visit(page, run := samples.three_errors(store))
    expect(page.locator(".detail .badge")).to_have_text(["refused", "failed", "in doubt"])
    for words in ("card refused", "cheque failed", "wire in doubt"):
        assert words in run.draw().mermaid
    for words in ("was refused: RefusedError", "failed: ValueError", "is in doubt: TimeoutError"):
        assert words in command("show", "last")
    [step] = json.loads(command("show", "last", "--json"))["steps"]
    outcomes = ["refused", "failed", "in_doubt"]
    assert [effect["outcome"] for effect in step["effects"]] == outcomes
    assert [span.attributes["agentgraph.outcome"] for span in spans_of(run)[:3]] == outcomes


def test_an_event_of_the_wrong_shape_is_named_with_the_reason(page):
    async def hold(note: Note, ctx: Context[None]) -> None:
        await ctx.receive("go", bool)
        await ctx.receive("size", int)

    graph = only(hold, Note)
    with open_store("runs.db") as store:
        run = graph.run(Note(), store=store)
        for value in ("large", 5):
            store.send(run.id, "size", value)
        visit(page, run := graph.send(run, "go", True))
    [(name, reason)] = run.passed_over
    assert f"passed over event size: {reason}" in command("show", "last")
    shown = json.loads(command("show", "last", "--json"))
    assert shown["passed_over"] == [{"event": name, "reason": reason}]
    assert ("event passed over" in run.draw().dot, "in doubt" in run.draw().dot) == (True, False)
    expect(page.locator(".unused")).to_have_text(f"passed over event size: {reason}")
    for content, told in ((False, [name]), (True, [name, reason])):
        [step] = named(spans_of(run, content=content), "step hold")
        assert [list(e.attributes.values()) for e in step.events if "rejected" in e.name] == [told]
