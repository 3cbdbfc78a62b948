import pytest

from agentgraph import END, Graph, GraphError, ReplayError, node, open_store
from agentgraph.testing import RecordedStep, ScriptError, run_graph
from tests.kit import Box, Outside
from tests.testing.shop import Bank, Order, Receipt, build, shop


def paid(*errors):
    return run_graph(shop, Order(), deps=Bank(*errors), answers={"ok": True})


def test_one_node_runs_on_its_recorded_input():
    bank = Bank()
    step = RecordedStep(shop.bind(bank), paid(), 2)
    assert (step.node, step.state) == ("pay", Order(notes=["seen"]))
    assert step.run().changes == step.changes == {"receipt": Receipt(number=1)}
    assert RecordedStep(shop, paid(), 1).run().edge == "yes"
    assert bank.paid == []


def test_error_edges_are_taken_and_arrived_by():
    run = paid(*map(ConnectionRefusedError, "abc"))
    assert RecordedStep(shop, run, 2).run().edge == "ConnectionError"
    assert RecordedStep(shop, run, 3).run().changes == {"notes": ["seen", "sorry: c"]}


def test_the_test_judges_the_edge():
    changed = build(review=node(lambda order: "no", name="review"))
    assert RecordedStep(changed, paid(), 1).run().edge == "no"


def test_recorded_outcomes_can_be_replaced():
    assert RecordedStep(shop, paid(), 1).run(answers={"ok": False}).edge == "no"
    with pytest.raises(ScriptError, match="never used"):
        RecordedStep(shop, paid(), 1).run(effects={"pay": 1})


def test_a_new_effect_must_be_given():
    outside = Outside()

    async def triage(order, ctx):
        return await ctx.effect("classify", outside)

    step = RecordedStep(build(triage=triage), paid(), 0)
    with pytest.raises(ReplayError, match="'classify', which was not recorded"):
        step.run()
    assert (step.run(effects={"classify": "spam"}).edge, outside.calls) == ("spam", [])


def test_idempotency_keys_and_children_are_those_of_the_recorded_visit():
    async def second(box, ctx):
        box.value = await ctx.effect("send", Outside(), ctx.idempotency_key("send"))
        box.count = (await ctx.call("order", shop, Order())).receipt.number

    graph = Graph(Box, {(lambda box: None): second, second: END}, deps=Bank)
    run = run_graph(graph, Box(), deps=Bank(), answers={"order/ok": True})
    assert RecordedStep(graph, run, 1).run().state == run.state


def test_a_step_that_is_not_there():
    with pytest.raises(GraphError, match="from 0 to 2"):
        RecordedStep(shop, paid(), 3)
    with pytest.raises(ReplayError, match="review is no longer in the graph"):
        RecordedStep(build(review=lambda order: "no"), paid(), 1)


def test_a_step_of_a_run_with_a_key_gets_its_recorded_answer():
    run = shop.run(Order(), deps=Bank(), key="order 1", store=open_store())
    run = shop.resume(run, {run.questions[0].id: True}, deps=Bank())
    assert RecordedStep(shop, run, 1).run().edge == "yes"
