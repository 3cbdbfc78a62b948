import pytest
from hypothesis import given
from hypothesis import strategies as st

from agentgraph import END, Graph, node
from agentgraph.testing import Route, covering_routes, run_graph
from tests.kit import Box
from tests.testing.shop import Bank, Order, shop


def test_routes_read_as_test_ids():
    assert [str(route) for route in covering_routes(shop)] == [
        "triage:valid-review:yes-pay",
        "triage:spam",
        "triage:valid-review:no",
        "triage:valid-review:yes-pay:ConnectionError-apologise",
    ]


@pytest.mark.parametrize("route", covering_routes(shop), ids=str)
def test_a_run_can_be_held_to_a_route(route):
    order = Order(amount=int(route.labels("triage") == ["valid"]))
    answers = {"ok": route.labels("review") == ["yes"]} if "review" in route.path else {}
    effects = {"pay": ConnectionRefusedError} if "apologise" in route.path else {}
    assert Route.of(run_graph(shop, order, deps=Bank(), answers=answers, effects=effects)) == route


@given(st.lists(st.lists(st.integers(0, 9), max_size=3), min_size=1, max_size=7))
def test_routes_are_connected_and_cover_any_graph(jumps):
    nodes = [*(node(lambda box: None, name=f"n{i}") for i in range(len(jumps))), END]
    table = {
        nodes[i]: {"next": nodes[i + 1]} | {f"to{j}": nodes[j % len(nodes)] for j in targets}
        for i, targets in enumerate(jumps)
    }
    graph = Graph(Box, table)
    routes = covering_routes(graph)
    assert {edge for route in routes for edge in route.edges} == set(graph.shape.edges)
    for route in routes:
        assert [*route.path, None] == ["n0", *(edge.target for edge in route.edges)]
        assert set(route.edges) - {e for other in routes if other is not route for e in other.edges}
