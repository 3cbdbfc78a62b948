"""The self-contained page, in Chromium."""

import json
import re
from pathlib import Path
from typing import Any

import pytest

from agentgraph import END, Agent, Decision, Graph, State, node
from agentgraph.models import Image
from agentgraph.testing import ScriptedModel, call
from tests.view import samples
from tests.view.samples import HOSTILE, HOSTILE_SHOWN, Batch, Count, Note

expect = pytest.importorskip("playwright.sync_api", reason='needs pip install ".[test]"').expect


def visit(page, run, link=""):
    run.draw(path := Path(f"{run.id}.html").resolve())
    page.goto(path.as_uri() + link)


def expect_step(page, number, name):
    expect(page.locator("header.step a").first).to_have_text(f"Step {number}")
    expect(page.locator("h2 > bdi")).to_have_text(name)
    expect(page.locator("[aria-selected=true] b")).to_have_text(name)


def opened(page, summary):
    details = page.locator("details", has=page.get_by_text(summary, exact=True)).last
    details.locator("summary").first.click()
    return details.locator(".inside").first


def test_arrow_keys_step_and_light_the_node_and_edge(page):
    visit(page, samples.react_run())
    expect_step(page, 0, "think")
    for key in ("ArrowRight", "ArrowDown", "ArrowRight", "ArrowLeft"):
        page.keyboard.press(key)
    expect_step(page, 2, "act")
    expect(page.locator(".node.current")).to_contain_text("solveQuadraticEquation")
    expect(page.locator(".edge.current")).to_have_text("3, 7")
    expect(page.locator("[data-kind=tool] pre")).to_have_text(
        ['{ "a": 1, "b": 2, "c": -3 }', '["-3", "1"]']
    )
    page.keyboard.press("End")
    page.keyboard.press("ArrowRight")
    expect_step(page, 9, "finalize")


def test_clicks_step_and_the_address_links_to_the_step(page):
    visit(page, samples.react_run(), "#step=3")
    expect_step(page, 3, "observe")
    page.locator(".node", has_text="think").click()
    expect_step(page, 4, "think")
    page.get_by_label("Next step").click()
    expect_step(page, 5, "approve")
    page.get_by_role("option").nth(8).click()
    assert page.url.endswith("#step=8")
    page.reload()
    expect_step(page, 8, "think")


def test_a_request_is_rebuilt_from_patches_even_across_runs(page):
    model = ScriptedModel(["One. " * 100, "Two.", "Three."])
    agent = Agent(model, "Count.", display="off")
    run = [agent.run(query) for query in ("First?", "Second?", "Third?")][-1]
    visit(page, run)
    texts = [message.text for message in model.requests[-1].messages]
    expect(opened(page, "Request").locator(".text")).to_have_text(texts)
    assert json.loads(opened(page, "Before this step").inner_text()) == run.record.top.state_before(
        0
    )


def test_a_page_holds_no_message_that_the_conversation_has_dropped():
    agent = Agent(ScriptedModel(["Noted.", "One.", "Two."]), "Be brief. " * 200, display="off")
    agent.run("My diagnosis is private.")
    agent.run("First?")
    agent.messages = agent.messages[-2:]
    agent.run("Second?").draw("run.html")
    text = Path("run.html").read_text("utf-8")
    assert ("First?" in text, "diagnosis" in text) == (True, False)


def test_the_page_of_a_fork_holds_no_value_that_the_fork_replaced():
    order = samples.orders.run(samples.Order(item="medicine"))
    samples.orders.fork(order, at=0, changes={"item": "kettle"}).draw("run.html")
    text = Path("run.html").read_text("utf-8")
    assert ("kettle" in text, "medicine" in text) == (True, False)


def test_the_state_is_what_the_engine_had_after_every_kind_of_change(page):
    class Bag(State):
        value: Any = None

    values = [
        {"list": [1, 2, 3, 4, 5], "text": "x" * 90, "__proto__": {"a": 1}, "gone": 1},
        {"list": [1, 2, 9, 9, 3, 4, 5], "text": "x" * 99, "__proto__": {"a": 2**63 + 1}},
        {"list": [2, 9, 9, 3, 4, 5, 6], "text": "", "__proto__": {"a": 2**63 + 1, "b": None}},
    ]

    def setter(value):
        def write(bag: Bag) -> None:
            bag.value = value

        return write

    nodes = [node(setter(value), name=f"write{i}") for i, value in enumerate(values)]
    run = Graph(Bag, dict(zip(nodes, [*nodes[1:], END], strict=True))).run(Bag())
    assert {c["op"] for s in run.steps for c in s.patch} == {"set", "append", "splice", "remove"}
    visit(page, run)
    for value in values:
        assert json.loads(opened(page, "After this step").inner_text()) == {"value": value}
        page.keyboard.press("ArrowRight")


def test_search_narrows_the_timeline(page):
    visit(page, samples.react_run())
    page.keyboard.press("/")
    page.keyboard.type("SMALLESTreal")
    expect(page.get_by_role("option").locator(".number")).to_have_text(["0", "4", "6", "8", "9"])
    expect(page.locator(".matches .field")).to_have_text(
        [re.compile("^Prompt.*smallestRealNumber")]
    )
    page.keyboard.press("Enter")
    page.keyboard.press("Enter")
    expect(page.locator("[data-kind=tool] mark")).to_have_text("smallestReal")
    expect_step(page, 6, "act")
    page.keyboard.type("zzz")
    expect(page.get_by_role("status")).to_have_text("No match")
    page.keyboard.press("Escape")
    expect(page.get_by_role("option")).to_have_count(10)


def test_a_failed_run_opens_on_its_attempts(page):
    visit(page, samples.failed_run())
    expect_step(page, 1, "charge")
    error = "ConnectionError: the bank refused the connection"
    expect(page.locator(".detail .error")).to_have_text([error, error])


def test_an_approval_shows_its_verdict_and_reason(page):
    agent = samples.payer(approver=lambda *_: Decision(False, reason="Not this week."))
    visit(page, agent.run("Pay"), "#step=1")
    expect(page.locator("[data-kind=approval] .badge")).to_have_text("denied")
    expect(page.locator("[data-kind=approval]")).to_contain_text("Not this week.")


def test_children_fold_and_can_be_linked_to(page):
    visit(page, samples.fan_out.run(Batch(width=4)))
    expect(page.get_by_role("option")).to_have_count(2)
    page.keyboard.press("Enter")
    expect(page.get_by_role("option")).to_have_count(10)
    page.keyboard.press("Enter")
    page.get_by_role("link", name="part 2").click()
    expect_step(page, 0, "tick")
    expect(page.locator(".node.current")).to_contain_text("tick")
    assert page.url.endswith("#step=3.0")


def test_a_long_run_has_few_elements(page):
    visit(page, samples.counter.run(Count(until=3000)))
    page.keyboard.press("End")
    expect_step(page, 2999, "tick")
    expect(page.locator("[aria-selected=true]")).to_be_in_viewport()
    assert page.get_by_role("option").count() < 40


def test_a_large_graph_scrolls_to_the_current_node(page):
    visit(page, samples.pipeline().run(Count()))
    page.keyboard.press("End")
    expect(page.locator(".node.current")).to_be_in_viewport()
    expect(page.locator("#g_n0")).not_to_be_in_viewport()
    page.get_by_role("button", name="Fit").click()
    expect(page.locator("#g_n0")).to_be_in_viewport()


def test_hostile_text_stays_text(page):
    graph = samples.hostile_graph()
    run = graph.run(Note())
    visit(page, graph.resume(run, {run.questions[0].id: "<!--<script>"}))
    expect(page.locator("h1")).to_have_text(HOSTILE_SHOWN)
    expect_step(page, 0, HOSTILE_SHOWN)
    page.keyboard.press("End")
    expect(page.locator("[data-kind=question] .text")).to_have_text(HOSTILE_SHOWN)
    assert (page.locator("img").count(), page.locator("script").count()) == (0, 2)
    assert page.evaluate("window.hacked") is None


def test_the_page_loads_nothing_not_even_an_image_that_a_message_names(page):
    requested = []
    page.on("request", lambda request: requested.append(request.url))
    image = Image("http://127.0.0.1:9/cat.png")
    run = Agent(ScriptedModel([HOSTILE]), display="off").run("Look", images=[image])
    visit(page, run)
    expect(opened(page, "Request")).to_contain_text(image.url)
    expect(page.locator("[data-kind=model] > .text")).to_have_text(HOSTILE_SHOWN)
    assert requested == [page.url]


def test_the_theme_follows_the_system_until_it_is_switched(page):
    page.emulate_media(color_scheme="dark")
    visit(page, samples.failed_run())
    expect(page.locator("body")).to_have_css("background-color", "rgb(18, 21, 28)")
    page.get_by_role("button", name="Theme").click()
    expect(page.locator("body")).to_have_css("background-color", "rgb(255, 255, 255)")


def test_nothing_overflows_at_phone_width(page):
    page.set_viewport_size({"width": 360, "height": 700})
    visit(page, samples.hostile_graph().run(Note()))
    assert page.evaluate("document.documentElement.scrollWidth") == 360


def test_a_notebook_gets_a_frame_that_works(page):
    page.set_content(samples.react_run()._repr_html_())
    frame = page.frame_locator("iframe")
    frame.get_by_label("Next step").click()
    expect_step(frame, 1, "approve")


def test_the_page_grows_with_the_journal_and_not_with_its_square():
    def size(rounds):
        script = [call("echo", text=f"{i} " + "word " * 100) for i in range(rounds)]
        agent = Agent(ScriptedModel([*script, "Done."]), tools=[samples.echo], display="off")
        agent.run("Go", max_iterations=99).draw("run.html")
        return Path("run.html").stat().st_size

    small, medium, large = size(10), size(20), size(30)
    assert large - medium == pytest.approx(medium - small, rel=0.05)
