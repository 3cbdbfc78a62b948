"""Backtests a new prompt for the support example's billing agent, on the embedded model.

It records twelve requests under the old prompt, then tries both: python -m tests.benchmarks.two_prompts
"""

import copy
import sys
from contextlib import chdir
from pathlib import Path
from tempfile import TemporaryDirectory

from agentgraph import open_store
from agentgraph.graphs.support import Shop, billing
from agentgraph.models import LocalModel
from agentgraph.testing import backtest

NEW_PROMPT = "You handle refunds. Look the order up first, and never refund more than it cost."
PRICES = {17: 240, 18: 34.5}
REQUESTS = [
    "Refund 34.50 for order 18.",
    "Refund 20 for order 17, it has a scratch.",
    "Refund 90 for order 18.",
    "I want 10 back on order 18.",
    "Order 18 broke. Give me my money back.",
    "Please refund order 17 in full.",
    "Pay me 60 for order 18.",
    "Refund 15 for order 17, it came late.",
    "Where is order 17?",
    "What did order 18 cost?",
    "Has order 18 been delivered?",
    "Refund 50 for order 99.",
]


def is_within_price(result):
    refunds = (action.arguments for action in result.actions if action.name == "refund")
    return all(float(one["amount"]) <= PRICES.get(int(one["order"]), 0) for one in refunds)


def main(model, page):
    current = billing.bind(Shop("ada"))
    current.model, current.approver, current.display = model, None, "off"
    candidate = copy.copy(current)
    candidate.system_prompt = NEW_PROMPT
    store = open_store()
    runs = [current.run(text, thread=str(n), store=store) for n, text in enumerate(REQUESTS)]
    Path("refunds.txt").touch()
    ledger = Path("refunds.txt").read_text()
    options = {"scorers": {"within_price": is_within_price}, "live_reads": True, "concurrency": 1}
    old, new = (backtest(agent, runs, **options) for agent in (current, candidate))
    assert Path("refunds.txt").read_text() == ledger
    print(new.summary(old), end="\n\n")
    for result in new.results:
        print(result.case.query, *result.recorded_actions, "->", result.outcome, *result.actions)
    if page:
        new.draw(page, old)


if __name__ == "__main__":
    page = Path(sys.argv[1]).absolute() if sys.argv[1:] else None
    with TemporaryDirectory() as folder, chdir(folder):
        main(LocalModel(max_tokens=64), page)
