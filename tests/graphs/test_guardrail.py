import pytest

from agentgraph.graphs.guardrail import Exchange, graph
from agentgraph.testing import ScriptedModel

YES, NO = (f'{{"is_about_furniture_or_lamps": {said}}}' for said in ("true", "false"))


@pytest.mark.parametrize(
    ("script", "shown"),
    [
        ([YES, "Dust it."], "Dust it."),
        ([YES, "Pay with 4111 1111 1111 1111."], "I cannot help with that."),
        ([NO], "I cannot help with that."),
    ],
)
def test_only_what_passed_the_checks_is_streamed(script, shown):
    stream = graph.stream(Exchange(question="How?"), deps=ScriptedModel(script))
    assert [event.data.text for event in stream if event.kind == "progress"] == [shown]
    assert stream.run.state.answer == shown
