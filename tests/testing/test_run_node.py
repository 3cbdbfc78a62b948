import asyncio
from functools import partial

import pytest
from tenacity import Retrying, stop_after_delay, wait_fixed

from agentgraph import (
    END,
    AnswerError,
    Context,
    Graph,
    GraphError,
    InDoubtError,
    RefusedError,
    StateError,
    node,
)
from agentgraph.testing import (
    RecordedStep,
    ScriptError,
    check_crashes,
    in_turn,
    run_graph,
    run_node,
)
from tests.kit import Box, only
from tests.testing.shop import Bank, Order, Receipt, apologise, pay, review, shop, triage


def test_gives_edge_state_and_changes_and_leaves_the_input_alone():
    order = Order()
    result = run_node(triage, order)
    assert (result.edge, result.changes) == ("valid", {"notes": ["seen"]})
    assert (result.state, order) == (Order(notes=["seen"]), Order())
    assert (result.paused, result.questions, result.effects) == (False, [], [])


@pytest.mark.parametrize("label", ["anything", None])
def test_a_node_without_annotations_may_return_any_label(label):
    assert run_node(lambda box: label, Box()).edge == label


def test_a_partial_is_a_node():
    def add(box, *, step):
        box.count += step

    assert run_node(partial(add, step=3), Box()).changes == {"count": 3}


def test_the_engines_rules_hold():
    def mislabelled(box) -> None:
        return "oops"

    def mistyped(box):
        box.count = "many"

    with pytest.raises(GraphError, match="returned 'oops', which has no edge"):
        run_node(mislabelled, Box())
    with pytest.raises(StateError, match=r"Box\.count is invalid"):
        run_node(mistyped, Box())
    with pytest.raises(GraphError, match="takes the state Order"):
        run_node(triage, Box())


def test_wrong_arguments_are_named():
    with pytest.raises(StateError, match="not a dict"):
        run_node(triage, {})
    with pytest.raises(GraphError, match="use run_graph"):
        run_node(shop, Order())
    with pytest.raises(ScriptError, match="as a dict by key"):
        run_node(review, Order(), answers=[True])
    with pytest.raises(GraphError, match="takes an exception"):
        run_node(apologise, Order(), error=KeyError)


def test_an_open_question_is_reported():
    result = run_node(review, Order())
    assert (result.paused, result.edge, result.changes) == (True, None, {})
    assert [(q.key, q.prompt, q.answered) for q in result.questions] == [("ok", "Pay 5?", False)]


def test_answers_are_given_by_key_and_checked_strictly():
    assert run_node(review, Order(), answers={"ok": False}).edge == "no"
    with pytest.raises(AnswerError, match="not of type 'boolean'"):
        run_node(review, Order(), answers={"ok": "no"})


def test_what_is_never_used_is_an_error():
    with pytest.raises(ScriptError, match=r"answer 'okay' was given but never used.*keys: 'ok'"):
        run_node(review, Order(), answers={"okay": True})
    with pytest.raises(ScriptError, match="effect 'pay' was given but never used"):
        run_node(triage, Order(), effects={"pay": 1})
    with pytest.raises(ScriptError, match="used 1 of its 2"):
        run_node(pay, Order(), effects={"pay": in_turn({"number": 1}, {"number": 2})})


def test_a_given_effect_needs_no_deps_and_gets_its_functions_type():
    result = run_node(pay, Order(), effects={"pay": {"number": 7}})
    assert result.changes == {"receipt": Receipt(number=7)}
    assert [(e.key, e.arguments) for e in result.effects] == [("pay", {"amount": 5})]
    with pytest.raises(StateError, match="pay could not return what is given for 'pay'"):
        run_node(pay, Order(), effects={"pay": "receipt"})


def test_a_given_effect_needs_no_deps_without_annotations_either():
    async def fetch(box, ctx):
        box.value = await ctx.effect("get", ctx.deps.client.get, "/a")

    assert run_node(fetch, Box(), effects={"get": [1, 2]}).changes == {"value": [1, 2]}
    with pytest.raises(GraphError, match=r"ctx\.deps\.client\.get.*Pass deps="):
        run_node(fetch, Box())


def test_other_effects_run_against_deps():
    bank = Bank()
    assert run_node(pay, Order(), deps=bank).state.receipt.number == 1
    assert bank.paid == [5]
    with pytest.raises(GraphError, match=r"ctx\.deps\.pay.*Pass deps=") as raised:
        run_node(pay, Order(), effects={"pya": 1})
    assert "'pya' was given but never used" in raised.value.__notes__[-1]


def test_retries_do_not_sleep():
    outcomes = in_turn(RefusedError("a"), ConnectionRefusedError, {"number": 1})
    result = run_node(pay, Order(), effects={"pay": outcomes})
    assert list(map(str, result.failures)) == ["RefusedError: a", "ConnectionRefusedError"]
    assert (result.effects[0].starts, result.state.receipt.number) == (3, 1)


def test_a_given_exception_is_raised_at_every_try():
    error = ConnectionRefusedError("down")
    with pytest.raises(ConnectionError) as raised:
        run_node(pay, Order(), effects={"pay": error})
    assert raised.value is error
    assert len(error.run.current.failures) == 3


def test_skipped_waits_count_towards_a_deadline():
    patient = node(pay, retry=Retrying(stop=stop_after_delay(100), wait=wait_fixed(30)))
    with pytest.raises(OSError) as raised:
        run_node(patient, Order(), effects={"pay": ConnectionRefusedError()})
    assert len(raised.value.run.current.failures) == 5


def test_a_mistake_in_the_outcomes_is_not_retried():
    with pytest.raises(ScriptError, match="'pay' ran out"):
        run_node(pay, Order(), effects={"pay": in_turn(RefusedError)})
    with pytest.raises(ScriptError, match="write in_turn"):
        run_node(pay, Order(), effects={"pay": [OSError(), {"number": 1}]})


def test_an_effect_in_doubt_asks_under_its_own_key():
    doubt = {"pay": InDoubtError()}
    assert run_node(pay, Order(), effects=doubt).questions[0].in_doubt == "pay"
    settled = run_node(pay, Order(), effects=doubt, answers={"pay": {"result": {"number": 9}}})
    assert settled.state.receipt.number == 9
    assert run_node(pay, Order(), effects=doubt, answers={"pay": "retry"}).paused


def test_the_node_gets_the_very_error():
    error = OSError("down")

    async def handle(box, ctx: Context):
        box.value = ctx.error is error

    assert run_node(handle, Box(), error=error).changes == {"value": True}


def test_keys_inside_a_child_follow_the_childs_key():
    async def parent(box, ctx: Context[Bank]):
        box.count = (await ctx.call("first", shop, Order())).receipt.number

    result = run_node(
        parent, Box(), answers={"first/ok": True}, effects={"first/pay": {"number": 4}}
    )
    assert result.changes == {"count": 4}
    assert [e.key for e in result.effects] == ["pay"]


def test_works_inside_an_event_loop():
    async def test():
        return run_node(review, Order(), answers={"ok": True}).edge

    assert asyncio.run(test()) == "yes"


def test_a_graph_starts_at_any_node_and_stops_before_another():
    run = run_graph(shop, Order(), start=review, stop_before="pay", answers={"ok": True})
    assert (run.path, run.status, run.current.node) == (["review"], "cancelled", "pay")


def test_a_graph_takes_error_edges():
    run = run_graph(shop, Order(), start=pay, effects={"pay": ConnectionRefusedError("down")})
    assert (run.path, run.state.notes) == (["pay", "apologise"], ["sorry: down"])


def test_a_mistyped_effect_does_not_reach_the_deps_that_a_graph_is_bound_to():
    bank = Bank()
    with pytest.raises(GraphError, match="Pass deps=") as caught:
        run_graph(shop.bind(bank), Order(), start=pay, effects={"pya": Receipt(number=1)})
    assert "'pya' was given but never used" in caught.value.__notes__[-1]
    assert bank.paid == []


def test_stopping_before_the_start_goes_once_round_a_loop():
    def count(box):
        box.count += 1
        return "again"

    graph = Graph(Box, {count: {"again": count, "stop": END}})
    assert run_graph(graph, Box(), stop_before=count).state.count == 1


def test_an_unknown_node_is_refused():
    with pytest.raises(GraphError, match=r"pay is not one node.*these: <lambda>"):
        run_graph(only(lambda box: None), Box(), start=pay)


async def pays_or_gives_up(order, ctx):
    winner, _ = await ctx.race(
        paid=ctx.effect("pay", ctx.deps.pay, 5),
        stop=ctx.receive("stop", str),
        late=ctx.sleep("late", 600),
    )
    order.notes += [winner, *await ctx.receive_new("note", str)]


@pytest.mark.parametrize("winner", ["paid", "stop", "late"])
def test_a_test_says_who_wins_a_race_and_a_losing_payment_is_still_made(winner):
    graph, bank = only(pays_or_gives_up, Order, deps=Bank), Bank()
    events = {"note": "hi"} | ({"stop": "now"} if winner == "stop" else {})
    run = run_graph(graph, Order(), deps=bank, winner=winner, events=events)
    assert (run.state.notes, bank.paid) == ([winner, "hi"], [5])
    assert graph.replay(run).state == RecordedStep(graph, run, 0).run().state == run.state
    report = check_crashes(
        graph, Order(), make_deps=Bank, winner=winner, events=events, observe=lambda b: b.paid
    )
    assert report.run.state == run.state


def test_winners_in_turn_and_one_that_never_races():
    async def twice(box, ctx):
        for n in "12":
            box.items += await ctx.race(a=ctx.effect(n, str, n), b=ctx.sleep(n, 5))

    assert run_node(twice, Box(), winner=in_turn("b", "a")).state.items == ["b", None, "a", "2"]
    assert run_node(twice, Box(), winner="b").state.items == ["b", None, "b", None]
    with pytest.raises(ScriptError, match="winner 'c' was given, but no race"):
        run_node(twice, Box(), winner="c")


@pytest.mark.parametrize(
    ("events", "expected"),
    [
        ({}, [[], []]),
        ({"news": 1}, [[1], []]),
        ({"news": in_turn(1, 2)}, [[1, 2], []]),
        ({"news": in_turn(TimeoutError, 1)}, [[], [1]]),
    ],
)
def test_given_events_feed_receive_new(events, expected):
    async def look(box, ctx):
        box.items = [await ctx.receive_new("news", int) for _ in range(2)]

    assert run_node(look, Box(), events=events).state.items == expected
