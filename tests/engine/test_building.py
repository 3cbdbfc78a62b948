import functools
import socket
from enum import StrEnum
from typing import Literal

import pytest
import tenacity
from hypothesis import given
from hypothesis import strategies as st
from pydantic import ConfigDict

from agentgraph import END, Context, Graph, GraphError, Guard, State, node
from tests.kit import Box, only, tries


class Other(State):
    pass


class Bank:
    pass


def review(state: Box) -> Literal["yes", "no"]:
    return "yes"


def pay(state: Box) -> None:
    state.count += 1


def audit(state: Box) -> Literal["again", "done"]:
    return "done"


def wrong_state(state: Other) -> None: ...
async def needs_bank(state: Box, ctx: Context[Bank]) -> None: ...
def sync_with_context(state: Box, ctx: Context[None]) -> None: ...
def returns_state(state: Box) -> Box: ...
def takes_three(state, ctx, more): ...
def unreadable(state: "Nowhere") -> None: ...  # noqa: F821


def problems(table, state=Box, **options):
    with pytest.raises(GraphError) as caught:
        Graph(state, table, **options)
    return str(caught.value).split("\n- ")[1:]


@pytest.mark.parametrize(
    ("table", "expected"),
    [
        ({review: {"yes": END}}, "review can return 'no', which has no edge"),
        (
            {review: {"yes": END, "no": END, "maybe": END}},
            "has the edge 'maybe', but never returns",
        ),
        ({review: {"yes": pay, "no": END}}, "review leads to pay, which has no row"),
        ({pay: "review"}, "pay leads to 'review', which is not a node"),
        ({pay: END, audit: {"again": pay, "done": END}}, "audit is unreachable from pay"),
        ({review: {"yes": pay, "no": END}, pay: pay}, "pay cannot reach END"),
        ({wrong_state: END}, "wrong_state takes the state Other, but this graph's state is Box"),
        ({needs_bank: END}, "needs_bank needs deps of type Bank, but this graph's deps are None"),
        ({sync_with_context: END}, "takes ctx, so it must be async"),
        ({returns_state: END}, "returns Box, but a node edits its state in place"),
        ({takes_three: END}, "must take (state) or (state, ctx)"),
        ({unreadable: END}, "annotation that cannot be read: name 'Nowhere'"),
        ({pay: END, node(wrong_state, name="pay"): END}, "Two nodes have the name pay"),
        ({node(pay, timeout=0): END}, "Give a positive number of seconds"),
        ({node(pay, retry=3): END}, "pay has retry=3"),
        ({node(pay, name="END"): END}, "'END' cannot name a node"),
        ({pay: {None: END, KeyboardInterrupt: END}}, "Use a string, None or a class of Exception"),
        ({review: {"yes": node(pay, timeout=1), "no": END}, pay: END}, "Keep the result of node"),
        ({}, "The table is empty"),
    ],
)
def test_each_mistake_is_named(table, expected):
    assert expected in problems(table)[0]


@pytest.mark.parametrize(
    "stop",
    [
        tenacity.stop_never,
        tenacity.stop_never | tenacity.stop_never,
        tenacity.stop_after_attempt(3) & tenacity.stop_never,
        tenacity.stop_after_delay(float("inf")),
    ],
)
def test_a_policy_that_never_stops_is_refused(stop):
    assert "never stops" in problems({node(pay, retry=tenacity.Retrying(stop=stop)): END})[0]


def test_all_problems_come_in_one_error():
    found = problems({review: {"yes": wrong_state}, wrong_state: END, pay: pay})
    assert [problem.split()[0] for problem in found] == ["review", "wrong_state", "pay", "pay"]


def test_a_state_with_a_live_object_is_refused():
    class Live(State):
        model_config = ConfigDict(arbitrary_types_allowed=True)
        connection: socket.socket

    assert "move live objects to deps" in problems({(lambda state: None): END}, Live)[0]


@pytest.mark.parametrize(
    ("table", "path"),
    [
        ({review: {"yes": pay, "no": pay}, pay: END}, "review -[no]-> pay"),
        ({review: {"yes": pay, "no": END, OSError: pay}, pay: END}, "review -[OSError]-> pay"),
        (
            {review: {"yes": pay, "no": END}, pay: audit, audit: {"again": pay, "done": END}},
            "pay -> audit -[again]-> pay",
        ),
        ({review: {"yes": pay, "no": END}, pay: {None: END, OSError: pay}}, "pay -[OSError]-> pay"),
        ({pay: review, review: {"yes": pay, "no": END}}, "pay"),
    ],
)
def test_a_broken_guard_shows_its_path(table, path):
    (problem,) = problems(table, guards=[Guard(review, "yes", protects=pay)])
    assert f"is broken by the path {path}." in problem


def test_a_guard_must_name_a_real_edge():
    table = {review: {"yes": pay, "no": END}, pay: END}
    assert "edge 'ok'" in problems(table, guards=[Guard(review, "ok", protects=pay)])[0]


@given(
    st.lists(st.tuples(*[st.integers(0, 4)] * 2), min_size=4, max_size=4),
    st.integers(0, 3),
    st.integers(0, 3),
)
def test_a_guard_is_refused_exactly_when_some_walk_gets_round_it(rows, gate, protected):
    nodes = [*(node(lambda state: "a", name=f"n{i}") for i in range(4)), END]
    table = {nodes[i]: {"a": nodes[a], "b": nodes[b]} for i, (a, b) in enumerate(rows)}
    seen, todo, broken = set(), [(0, False)], False
    while todo:
        at, has_pass = place = todo.pop()
        if at == 4 or place in seen:
            continue
        seen.add(place)
        broken |= at == protected and not has_pass
        has_pass &= at != protected
        todo += [(rows[at][0], has_pass or at == gate), (rows[at][1], has_pass)]
    try:
        Graph(Box, table, guards=[Guard(nodes[gate], "a", protects=nodes[protected])])
        message = ""
    except GraphError as error:
        message = str(error)
    if "unreachable" not in message:
        assert ("is broken" in message) == broken


def test_the_table_is_a_value_to_derive_from():
    graph = Graph(Box, {review: {"yes": pay, "no": END}, pay: END})
    table = graph.table
    table[review]["no"] = audit
    table[audit] = {"again": review, "done": END}
    assert Graph(Box, table).shape.nodes == ("review", "pay", "audit")
    assert graph.table == {review: {"yes": pay, "no": END}, pay: END}


def test_node_leaves_the_function_callable_and_unchanged():
    careful = node(pay, name="careful", retry=tries(2))
    state = Box()
    careful(state)
    assert state.count == 1
    assert Graph(Box, {pay: careful, careful: END}).run(Box()).path == ["pay", "careful"]


def test_a_bare_function_finds_its_row_with_options():
    graph = Graph(Box, {review: {"yes": pay, "no": END}, node(pay, timeout=5): END})
    assert graph.run(Box()).path == ["review", "pay"]


def test_methods_partials_objects_and_enums_make_nodes():
    class Way(StrEnum):
        ON = "on"

    class Till:
        @node(name="ring_up")
        def ring(self, state: Box) -> Way:
            state.items.append("method")
            return Way.ON

        async def __call__(self, state: Box) -> None:
            state.items.append("object")

    def add(what, state: Box) -> None:
        state.items.append(what)

    till, partial = Till(), functools.partial(add, "partial")
    run = Graph(Box, {till.ring: {Way.ON: partial}, partial: till, till: END}).run(Box())
    assert run.path == ["ring_up", "add", "Till"]
    assert run.state.items == ["method", "partial", "object"]


def test_a_node_of_a_base_state_fits_a_subclass():
    class Bigger(Box):
        extra: list[int] = [1]

    assert only(pay, Bigger).run(Bigger()).state == Bigger(count=1)


def test_missing_deps_are_named_before_the_run():
    with pytest.raises(GraphError, match=r"needs deps. Pass deps=Bank"):
        only(needs_bank, deps=Bank).run(Box())
    with pytest.raises(GraphError, match="takes the class Bank"):
        only(needs_bank, deps=Bank())
