import json
import sys

import pytest

from agentgraph import END, AgentGraphError, Context, Graph
from agentgraph.view import trace_run
from tests.view.samples import (
    Batch,
    Order,
    failed_run,
    fan_out,
    lookalikes,
    orders,
    payer,
    react_run,
    report,
)

sdk = pytest.importorskip("opentelemetry.sdk.trace", reason='needs pip install ".[test]"')
export = pytest.importorskip("opentelemetry.sdk.trace.export")
memory = pytest.importorskip("opentelemetry.sdk.trace.export.in_memory_span_exporter")


def spans_of(run, **options):
    provider, exporter = sdk.TracerProvider(), memory.InMemorySpanExporter()
    provider.add_span_processor(export.SimpleSpanProcessor(exporter))
    trace_run(run.record, provider, **options)
    return exporter.get_finished_spans()


def named(spans, name):
    return [span for span in spans if span.name == name]


def ancestry(spans, span):
    by_id = {other.context.span_id: other for other in spans}
    return [span.name, *(ancestry(spans, by_id[span.parent.span_id]) if span.parent else [])]


def test_an_agent_follows_the_genai_conventions():
    run = react_run()
    spans = spans_of(run, model="openai:gpt-4.1-mini")
    chats, [tool] = (
        named(spans, "chat gpt-4.1-mini"),
        named(spans, "execute_tool smallestRealNumber"),
    )
    assert len(chats) == 7
    assert chats[0].kind.name == "CLIENT"
    assert dict(chats[0].attributes) == {
        "agentgraph.key": "thought",
        "agentgraph.tries": 1,
        "gen_ai.operation.name": "chat",
        "gen_ai.provider.name": "openai",
        "gen_ai.request.model": "gpt-4.1-mini",
        "gen_ai.output.type": "text",
        "gen_ai.usage.input_tokens": 300,
        "gen_ai.usage.output_tokens": 20,
        "gen_ai.usage.cache_read.input_tokens": 0,
        "gen_ai.response.finish_reasons": ("stop",),
    }
    assert ancestry(spans, tool)[1:] == ["step act", "invoke_agent ReActAgent"]
    assert spans[-1].attributes["agentgraph.run.id"] == run.id
    assert spans[-1].start_time == round(run.events[0].at * 1e9)
    assert len({span.context.trace_id for span in spans}) == 1


def test_content_is_left_out_unless_asked_for():
    spans = [*spans_of(react_run()), *spans_of(failed_run()), *spans_of(payer().run("Pay"))]
    everything = "".join(span.to_json() for span in spans)
    assert not [
        text for text in ("x^2", "smallest root", "bank", "kettle", "Acme") if text in everything
    ]


def test_content_on_request():
    spans = spans_of(react_run(), content=True)
    last = named(spans, "chat")[-1].attributes
    assert json.loads(last["gen_ai.output.messages"]) == [
        {
            "role": "assistant",
            "parts": [{"type": "text", "content": "The smallest root of x^2+2x-3=0 is -3."}],
            "finish_reason": "stop",
        }
    ]
    result = {"type": "tool_call_response", "id": "call_2", "response": "-3"}
    assert {"role": "tool", "parts": [result]} in json.loads(last["gen_ai.input.messages"])
    [tool] = named(spans, "execute_tool smallestRealNumber")
    assert json.loads(tool.attributes["gen_ai.tool.call.arguments"]) == {"x1": "-3", "x2": "1"}
    assert tool.attributes["gen_ai.tool.call.result"] == "-3"


def test_a_failure_marks_the_effect_the_step_and_the_run():
    failed = [span for span in spans_of(failed_run()) if not span.status.is_ok]
    assert [span.name for span in failed] == [
        "effect charge_card",
        "step charge",
        "invoke_workflow orders",
    ]
    assert {span.attributes["error.type"] for span in failed} == {"ConnectionError"}


def test_children_nest():
    spans = spans_of(fan_out.run(Batch(width=2)))
    assert ancestry(spans, spans[0]) == [
        "step tick",
        "invoke_workflow counter",
        "step spread",
        "invoke_workflow fan_out",
    ]


def test_a_child_that_failed_ends_with_the_step_that_called_it():
    async def buy(batch: Batch, ctx: Context[None]) -> str:
        await ctx.call("order", orders, Order(trouble="broken"))
        return "bought"

    graph = Graph(Batch, {buy: {"bought": END, ConnectionError: report}, report: END})
    spans = spans_of(graph.run(Batch()))
    [child], [caller] = named(spans, "invoke_workflow orders"), named(spans, "step buy")
    assert child.attributes["agentgraph.status"] == "failed"
    assert child.end_time <= caller.end_time


def test_effects_that_only_resemble_an_agents_are_plain_effects():
    spans = spans_of(lookalikes(), content=True)
    assert [span.name for span in spans[:2]] == ["effect search", "effect complete"]


def test_a_step_spans_its_question_and_answer():
    agent = payer()
    run = agent.run("Pay")
    [step] = named(spans_of(agent.resume(run, {run.questions[0].id: False})), "step approve")
    assert [event.name for event in step.events] == ["question_asked", "question_answered"]
    assert step.start_time <= step.events[0].timestamp <= step.events[1].timestamp <= step.end_time


def test_a_missing_extra_names_the_command(monkeypatch):
    monkeypatch.setitem(sys.modules, "opentelemetry", None)
    with pytest.raises(AgentGraphError, match=r"otel extra.*pip install"):
        trace_run(failed_run().record)
