"""Finding out, in a browser, why a run failed, what was said and where its time went."""

import re
from dataclasses import replace
from typing import Any

import pytest
from tenacity import Retrying, stop_after_attempt

from agentgraph import END, Agent, Context, Graph, State, open_store
from agentgraph.journal.events import EffectFinished
from agentgraph.testing import ScriptedModel, call
from tests.view import agents, samples
from tests.view.samples import HOSTILE, HOSTILE_SHOWN, Count
from tests.view.test_page import expect, expect_step, visit


@pytest.fixture(scope="module")
def settled():
    agent = agents.support(open_store())
    run = agents.complaint(agent)
    return agent.resume(run, {run.questions[0].id: True}, by="kim")


def test_a_failed_run_opens_at_the_failure_deep_in_a_fan_out(page):
    visit(page, agents.deep_failure())
    expect_step(page, 0, "price")
    expect(page.locator("[aria-selected=true]")).to_be_in_viewport()
    expect(page.locator("header.step")).to_contain_text("called as shelf 1")
    expect(page.locator(".frames b")).to_have_text(["parse_price", "price", "parse_price"])
    expect(page.locator(".linked .error")).to_contain_text("could not convert")
    page.keyboard.press("Home")
    expect(page.locator(".child").first).to_contain_text("aisle 57")
    page.get_by_role("button", name="Failure").click()
    expect_step(page, 0, "price")


def test_the_conversation_crosses_turns_hand_offs_and_sub_agents(page, settled):
    visit(page, settled, "#view=conversation")
    talk = page.locator(".conversation")
    dividers = [re.compile("Turn 1"), "This turn", "support hands over to billing"]
    expect(talk.locator(".divider")).to_have_text(dividers)
    expect(talk.locator(".card", has_text='"order": 18')).to_contain_text("Order 18 is a desk")
    expect(talk.locator(".card", has_text="parcel").locator(".badge")).to_have_text("rejected")
    expect(talk.locator(".subtalk .card")).to_contain_text("refunded in full")
    expect(talk.locator(".subtalk")).to_contain_text("Tools: read_policy")
    refund = talk.locator(".card").last
    expect(refund).to_contain_text(re.compile("approved.*by kim.*Refunded 240"))
    refund.get_by_role("link").click()
    expect(page.locator("h2 > bdi")).to_have_text("billing.act")
    assert page.url.endswith("#step=15&view=conversation")


def test_a_graphs_conversation_has_its_agents(page):
    poet = Agent(ScriptedModel([HOSTILE]), display="off")

    async def write(count: Count, ctx: Context[None]) -> None:
        await poet.call(ctx, "poet", "A poem, please.")

    visit(page, Graph(Count, {write: END}).run(Count()))
    page.keyboard.press("2")
    expect(page.locator(".subtalk .text")).to_have_text(["A poem, please.", HOSTILE_SHOWN])
    expect(page.locator(".conversation summary b")).to_have_text("poet")


def test_the_waterfall_shows_parallel_calls_waits_and_totals(page, settled):
    page.set_viewport_size({"width": 1280, "height": 2000})
    visit(page, settled, "#view=time")
    bars = page.locator(".lane", has_text="look_up").locator("i")
    one, other = (bars.nth(i).bounding_box() for i in range(2))
    assert other["x"] < one["x"] + one["width"]
    expect(page.locator(".lane [data-tone=wait]")).to_have_count(1)
    models = page.get_by_label("By model").locator("tbody tr")
    expect(models).to_contain_text(f"{settled.usage.input_tokens:,} tokens in")
    billing = page.get_by_label("By node").locator("tr", has_text="billing.think")
    expect(billing).to_contain_text("1,800 tokens in, 60 out")
    expect(page.get_by_label("By round").locator("tbody tr")).to_have_count(5)
    page.get_by_role("button", name="Costliest").click()
    expect(page.locator("h2 > bdi")).to_have_text("billing.think")


def test_totals_are_kept_for_each_model_that_a_reply_names(page):
    run, names = samples.react_run(), iter(["small"] * 6 + ["large"])
    run.record.events[:] = [
        replace(e, result=e.result | {"model": next(names)})
        if isinstance(e, EffectFinished) and e.usage
        else e
        for e in run.events
    ]
    run.recent = run.record.after(len(run.events))
    visit(page, run, "#view=time")
    expect(page.locator("[data-kind=model] code").first).to_have_text("small")
    large = page.get_by_label("By model").locator("tr", has_text="large")
    expect(large).to_contain_text("300 tokens in, 20 out")


def test_retries_show_and_the_slowest_step_is_a_click_away(page):
    outcomes = iter(["n/a", "1"])

    async def work(count: Count, ctx: Context[None]) -> None:
        retry = Retrying(stop=stop_after_attempt(2), wait=lambda _: 0.2)
        await ctx.effect(
            "price", lambda: agents.parse_price(next(outcomes)), retry=retry, read_only=True
        )

    visit(
        page, Graph(Count, {samples.tick: {"again": work, "enough": END}, work: END}).run(Count())
    )
    expect(page.get_by_role("option").locator(".badge")).to_have_text("retried")
    page.get_by_role("button", name="Slowest").click()
    expect_step(page, 1, "work")
    page.get_by_role("button", name="Time").click()
    bars = page.locator(".lane", has_text="2 tries").locator("i")
    assert [bar.get_attribute("data-tone") for bar in bars.all()] == ["failed", "effect"]


@pytest.mark.parametrize(
    ("text", "where"),
    [("ZÜRICH", "Earlier turns"), ("came damaged", "Input"), ("handle refunds.", "Prompt")],
)
def test_search_covers_input_prompts_and_earlier_turns(page, settled, text, where):
    visit(page, settled)
    page.get_by_label("Search steps").fill(text)
    expect(page.locator(".matches .name").first).to_have_text(where)
    expect(page.locator(".matches mark").first).to_have_text(re.compile(text, re.I))
    page.get_by_role("button", name="Conversation").click()
    expect(page.locator(".conversation mark").first).to_be_visible()
    page.get_by_label("Search steps").press("Escape")
    expect(page.locator("mark")).to_have_count(0)


def test_a_rejected_call_and_a_limit_show(page):
    agent = Agent(
        ScriptedModel([call("look_up", order="x")]), tools=[agents.look_up], display="off"
    )
    with pytest.warns(match="max_iterations"):
        visit(page, agent.run("Go", max_iterations=1), "#step=2")
    expect(page.locator(".heading .badge")).to_have_text("no answer")
    expect(page.get_by_role("option").locator(".badge")).to_have_text(["rejected", "no answer"])
    expect(page.locator("[data-kind=tool] .error")).to_contain_text("because of its arguments")


@pytest.mark.parametrize(
    "odd",
    [
        {"images": None},
        {"images": [None, 3], "documents": "x", "reasoning": 1},
        {"tool_calls": [None]},
    ],
)
def test_data_that_only_resembles_a_message_is_shown(page, odd):
    class Bag(State):
        value: Any = None

    def write(bag: Bag) -> None:
        bag.value = {"role": "user", "text": "Still here", "tool_calls": []} | odd

    visit(page, Graph(Bag, {write: END}).run(Bag()))
    expect(page.locator(".change")).to_contain_text("Still here")


def test_stepping_by_keyboard_keeps_the_focus_in_the_pane(page):
    visit(page, samples.react_run())
    page.get_by_text("Before this step").focus()
    page.keyboard.press("ArrowRight")
    expect_step(page, 1, "approve")
    expect(page.get_by_label("The selected step")).to_be_focused()


@pytest.mark.parametrize(("step", "shown"), [("99", 9), ("-1", 0), ("7.2", 0)])
def test_a_step_that_is_not_there_says_so(page, step, shown):
    visit(page, samples.react_run(), f"#step={step}")
    expect(page.get_by_role("alert")).to_have_text(
        f"This run has no step {step}. This is step {shown}."
    )
    assert page.url.endswith(f"#step={shown}")


def test_on_a_phone_a_link_brings_its_step_into_view_and_nothing_overflows(page, settled):
    page.set_viewport_size({"width": 360, "height": 640})
    visit(page, settled, "#step=7")
    expect(page.locator("header.step")).to_be_in_viewport(ratio=1)
    page.locator(".child").get_by_role("link").click()
    expect(page.locator("header.step")).to_contain_text("of policies")
    expect(page.locator("header.step")).to_be_in_viewport(ratio=1)
    for key in "123":
        page.keyboard.press(key)
        assert page.evaluate("document.documentElement.scrollWidth") <= 360
