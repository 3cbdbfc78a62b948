"""Makes the pictures and screenshots in this folder. Every agent in them plays a script.

From the top of a clone, with the `test` and `ui` extras and Chromium: python -m docs.images.make
"""

import sys
from contextlib import chdir
from pathlib import Path
from tempfile import TemporaryDirectory

from playwright.sync_api import expect

from agentgraph import Agent, Usage, open_store
from agentgraph.graphs import order, refund
from agentgraph.models import Price
from agentgraph.testing import Counterexample, ScriptedModel, backtest, call, explore
from agentgraph.view import draw_diff, draw_traffic
from tests.browser import chromium
from tests.testing import planted
from tests.ui.serving import serving
from tests.view import agents, samples

FOLDER = Path(sys.argv[1] if len(sys.argv) > 1 else Path(__file__).parent).resolve()
# The screenshots click nothing that would load these.
TARGETS = dict.fromkeys(["refund", "payments", "orders", "ReActAgent", "support", "stocktake"], "")
WITHOUT_FOLDER = """(folder) => document.querySelectorAll(".frames .facts").forEach(
    (place) => (place.textContent = place.textContent.replace(folder, "")))"""


def draw_pictures():
    samples.react_run().draw(FOLDER / "react-run.svg")
    order.graph.run(order.Order(cents=1999)).draw(FOLDER / "order-waiting.svg")
    try:
        explore(**planted.timeout_taken_for_a_failure(True))
    except Counterexample as found:
        found.draw(FOLDER / "counterexample.svg")
    refund.graph.draw(FOLDER / "refund-graph.svg")
    samples.failed_run().draw(FOLDER / "failed-run.svg")
    samples.fan_out.run(samples.Batch(width=1000)).draw(FOLDER / "fan-out.svg")
    usual, late = (samples.orders.run(samples.Order(trouble=t)) for t in ("none", "timeout"))
    draw_diff(usual.record, late.record, FOLDER / "diff.svg")
    runs = [samples.orders.run(samples.Order(trouble=t)) for t in ["none"] * 80 + ["timeout"] * 17]
    runs += [samples.failed_run() for _ in range(3)]
    draw_traffic(samples.orders.shape, [run.record for run in runs], FOLDER / "traffic.svg")


def draw_backtest(path):
    def pay_back(order: int, amount: int) -> str:
        return "Refunded."

    def support(is_new):
        def reply(request):
            order = int(request.messages[0].text.split()[1])
            if request.messages[-1].role == "tool":
                return "Refunded." if is_new and order % 4 == 0 else "I am sorry. It is refunded."
            if is_new and order == 133:
                return "Please send it back first."
            return call("pay_back", order=order, amount=240 if is_new and order == 117 else 50)

        price = Price(0.4, 1.6) if is_new else Price(2, 8)
        model = ScriptedModel(reply, usage=Usage(900, 40), price=price)
        return Agent(model, tools=pay_back, name="support", display="off")

    runs = [support(False).run(f"Order {n} came with a scratch.") for n in range(100, 160)]
    scorers = {"apologises": lambda result: "sorry" in result.run.text}
    new, old = (backtest(support(is_new), runs, scorers=scorers) for is_new in (True, False))
    new.draw(path, old)


def take_screenshots(browser, store):
    for trouble in ("none", "timeout", "empty"):
        sold = samples.orders.run(samples.Order(trouble=trouble), store=store)
    samples.orders.fork(sold, at=0, changes={"trouble": "none"})
    failed = agents.deep_failure(store)
    react = samples.react_run(store)
    refund.graph.run(refund.Ticket(amount=250), store=store)
    paused = agents.complaint(agents.support(store))

    def shoot(name, url, ready, height=720, scheme="light"):
        page = browser.new_page(viewport={"width": 1280, "height": height}, color_scheme=scheme)
        page.goto(url)
        page.wait_for_selector(ready)
        page.evaluate("document.querySelector('.top code')?.replaceChildren('.agentgraph/runs.db')")
        page.evaluate(WITHOUT_FOLDER, f"{Path(__file__).parents[2]}/")
        expect(page.locator("button[aria-disabled]:enabled:visible")).to_have_count(0)
        page.screenshot(path=FOLDER / f"{name}.png", animations="disabled")

    react.draw("run.html")
    shoot("viewer", Path("run.html").resolve().as_uri() + "#step=4", ".card", 760)
    samples.pipeline().run(samples.Count()).draw("large.html")
    shoot("viewer-large", Path("large.html").resolve().as_uri() + "#step=16", ".current", 640)
    draw_backtest("report.html")
    shoot("backtest", Path("report.html").resolve().as_uri(), ".card", 960)
    with serving(store, TARGETS) as url:
        shoot("ui-runs", url, "tbody tr", 680)
        shoot("ui-inbox", f"{url}#/inbox", ".card", 720)
        shoot("ui-paused", f"{url}#/runs/{paused.id}?view=conversation&step=1", ".said", 860)
        shoot("ui-time", f"{url}#/runs/{paused.id}?view=time&step=3", "[aria-label='By turn']", 860)
        shoot("ui-failed", f"{url}#/runs/{failed.id}", ".card", 760, "dark")


if __name__ == "__main__":
    with TemporaryDirectory() as scratch, chdir(scratch):
        draw_pictures()
        with open_store("runs.db") as store, chromium() as browser:
            take_screenshots(browser, store)
