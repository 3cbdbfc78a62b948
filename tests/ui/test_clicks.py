"""No second click, tap or key press does harm: see view/assets/buttons.js."""

from pathlib import Path

import pytest

from agentgraph.graphs import order, refund
from agentgraph.targets.target import load_target
from tests.servers import eventually
from tests.ui.test_pages import click, expect, status
from tests.view import samples

# A button of the page's own kind, which counts its presses.
PLANT = """() => {
    window.presses = 0;
    window.planted = button("Pay", () => presses++);
    window.above = h("div");
    document.querySelector("main").prepend(above, planted);
}"""
# The second press is made by the page, in the very task in which the change is made.
CHANGES = {
    "moves": "above.append(h('p', 'News'))",
    "is renamed": "fill(planted, 'Pay twice')",
    "is replaced": "planted.replaceWith((window.planted = button('Pay', () => presses++)))",
    "moves with no change of the page": "document.styleSheets[0].insertRule('.top { margin: 40px }')",
}


def live(scope, name):
    found = scope.get_by_role("button", name=name, exact=True)
    expect(found).to_be_enabled()
    return found


def middle(locator):
    box = locator.bounding_box()
    return box["x"] + box["width"] / 2, box["y"] + box["height"] / 2


def posts(page):
    verbs = []
    page.on(
        "request", lambda r: r.method == "POST" and verbs.append(r.url.split("?")[0].split("/")[-1])
    )
    return verbs


def paused_refund(store):
    return load_target("refund").run(refund.Ticket(amount=5), store=store)


@pytest.fixture
def phone(browser):
    with browser.new_context(viewport={"width": 390, "height": 700}, has_touch=True) as context:
        yield context.new_page()


def test_a_button_is_off_after_any_change_and_live_again_once_it_has_stood(page, url):
    page.goto(url)
    page.evaluate(PLANT)
    for count, (name, change) in enumerate(CHANGES.items()):
        page.wait_for_function("() => !planted.ariaDisabled")
        page.evaluate(f"() => {{ planted.click(); {change}; planted.click(); }}")
        assert page.evaluate("() => presses") == count + 1, name


def test_a_button_that_comes_under_the_pointer_waits_for_it_to_move(page, url):
    page.goto(url)
    page.evaluate(PLANT)
    x, y = middle(live(page, "Pay"))
    page.mouse.dblclick(x, y)  # on one that stays as it is, both count
    page.evaluate(f"() => {CHANGES['is replaced']}")
    for _ in range(2):
        page.wait_for_timeout(900)
        page.mouse.click(x + 1, y)
    assert page.evaluate("() => presses") == 2
    page.mouse.move(x + 10, y)
    live(page, "Pay")
    page.mouse.click(x + 10, y)
    assert page.evaluate("() => presses") == 3


def test_a_press_that_began_too_soon_and_a_held_key_do_not_count(page, url):
    page.goto(url)
    page.evaluate(PLANT)
    page.mouse.move(*middle(live(page, "Pay")))
    page.evaluate(f"() => {CHANGES['is renamed']}")
    page.mouse.down()
    live(page, "Pay twice").focus()
    page.mouse.up()
    assert page.evaluate("() => presses") == 0
    for _ in range(5):
        page.keyboard.down("Enter")
    assert page.evaluate("() => presses") == 1


def test_clicks_on_cancel_do_not_recover_the_run_nor_those_on_recover_approve(page, url, store):
    run, sent = paused_refund(store), posts(page)
    page.goto(f"{url}#/runs/{run.id}")
    click(page, "Cancel")
    # The worst case: whatever comes next is laid out just where the last button was.
    place = "position: fixed; left: 700px; top: 500px; width: 150px"
    rule = f".asking .answers :first-child:enabled {{ {place} }}"
    page.evaluate("(rule) => document.styleSheets[0].insertRule(rule)", rule)
    page.wait_for_timeout(200)
    for name, after in (("Cancel this run", "Recover"), ("Recover", "Yes")):
        page.mouse.move(0, 0)
        x, y = middle(live(page, name))
        page.mouse.dblclick(x, y, delay=60)
        following = page.get_by_role("button", name=after, exact=True).and_(
            page.locator(":enabled")
        )
        following.wait_for()
        assert middle(following) == (x, y)
        page.mouse.click(x, y)
        page.wait_for_timeout(800)
        page.mouse.click(x, y)
    assert (sent, store.info(run.id).status) == (["cancel", "recover"], "paused")
    assert not Path("refunds.txt").exists()


def test_a_double_tap_on_a_link_does_not_answer_on_the_next_page(phone, url, store):
    run, sent = paused_refund(store), posts(phone)
    phone.goto(f"{url}#/inbox")
    x, y = middle(phone.get_by_role("link", name=run.id[:8]))
    place = f"position: fixed; left: {x - 20}px; top: {y - 15}px"
    phone.evaluate(f"() => document.styleSheets[0].insertRule('.asking .primary {{ {place} }}')")
    phone.touchscreen.tap(x, y)
    phone.locator(".asking .primary").wait_for()
    for _ in range(2):
        phone.touchscreen.tap(x + 8, y)
        phone.wait_for_timeout(800)
    assert sent == []
    live(phone, "Yes").tap()
    expect(status(phone)).to_have_text("done")


def test_an_event_is_sent_once_however_often_send_is_clicked(page, url, store):
    run = load_target("order").run(order.Order(cents=5), store=store)
    page.goto(f"{url}#/runs/{run.id}")
    click(page, "Send an event")
    form = page.locator(".card", has_text="Close")
    form.get_by_label("name", exact=True).fill("note")
    form.get_by_label("value", exact=True).fill("1")
    live(form, "Send").dblclick(delay=100)
    expect(form).to_contain_text("Sent note.")
    click(form, "Send")
    expect(form).to_contain_text("Sent note once.")
    form.get_by_label("value", exact=True).fill("2")
    click(form, "Send")
    expect(form).to_contain_text("Sent note.")
    eventually(lambda: [e.value for e in store.load(run.id).record.mailbox.unread()] == [1, 2])


def test_on_a_phone_a_tapped_step_comes_into_view(phone, url, store):
    run = samples.payer(store).run("Pay")
    phone.goto(f"{url}#/runs/{run.id}")
    for part in (phone.get_by_role("option").first, phone.locator("g.node", has_text="approve")):
        part.tap()
        expect(phone.locator("header.step")).to_be_in_viewport(ratio=1)
