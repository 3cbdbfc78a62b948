from pathlib import Path

import pytest

from agentgraph.graphs.order import Cancelled, Order, Shipped, Shop, graph
from agentgraph.testing import run_graph


@pytest.mark.parametrize(
    ("news", "outcome"),
    [
        (Shipped(tracking="1Z"), "thanked for 1Z"),
        (Cancelled(reason="sold out"), "refunded 5"),
        (TimeoutError, "refunded 5"),
    ],
)
def test_a_charge_ends_in_thanks_or_a_refund(news, outcome):
    run_graph(graph, Order(cents=5), deps=Shop("acme"), events={"news": news})
    assert Path("orders.txt").read_text().splitlines() == ["acme: charged 5", f"acme: {outcome}"]


def test_the_picture_says_what_the_run_waits_for():
    svg = graph.run(Order(cents=5)).draw().svg
    assert "for the event news" in svg
    assert " UTC" in svg
