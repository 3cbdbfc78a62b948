import json
import sys
import threading
from dataclasses import replace

import pytest

from agentgraph import END, Agent, AgentGraphError, Context, Graph, ModelError, open_store
from agentgraph.journal.events import EffectFinished
from agentgraph.models import OpenAIChat
from agentgraph.testing import ScriptedModel, call
from agentgraph.view import Tracer, trace_run
from tests.loopback import Loopback, completion
from tests.servers import eventually
from tests.view import agents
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


def collector():
    provider, exporter = sdk.TracerProvider(), memory.InMemorySpanExporter()
    provider.add_span_processor(export.SimpleSpanProcessor(exporter))
    return provider, exporter


def spans_of(run, **options):
    provider, exporter = collector()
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
        "agentgraph.outcome": "done",
        "gen_ai.operation.name": "chat",
        "gen_ai.provider.name": "openai",
        "gen_ai.request.model": "gpt-4.1-mini",
        "gen_ai.response.model": "scripted",
        "gen_ai.output.type": "text",
        "gen_ai.usage.input_tokens": 300,
        "gen_ai.usage.output_tokens": 20,
        "gen_ai.usage.cache_read.input_tokens": 0,
        "gen_ai.usage.cache_write.input_tokens": 0,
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
    last = named(spans, "chat scripted")[-1].attributes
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


def test_a_hosted_model_and_its_provider_are_named_whether_it_replies_or_fails():
    with Loopback(completion("Hi.")) as server:
        agent = Agent(OpenAIChat("m", base_url=server.url), display="off")
        runs = [agent.run("Hello.")]
        with pytest.raises(ModelError) as caught:
            agent.run("Again.")
    for spans in map(spans_of, [*runs, caught.value.run]):
        [chat] = named(spans, "chat m")
        assert chat.attributes["gen_ai.request.model"] == "m"
        assert {s.attributes["gen_ai.provider.name"] for s in (chat, spans[-1])} == {"openai"}


def test_a_missing_extra_names_the_command(monkeypatch):
    monkeypatch.setitem(sys.modules, "opentelemetry", None)
    with pytest.raises(AgentGraphError, match=r"otel extra.*pip install"):
        trace_run(failed_run().record)


def test_providers_finishes_calls_and_threads_go_by_the_conventions_names():
    run = agents.complaint(agents.support(open_store()))
    spans = spans_of(run, model="openai-responses:gpt-5", content=True)
    chat, [agent] = named(spans, "chat gpt-5")[0].attributes, named(spans, "invoke_agent support")
    assert chat["gen_ai.provider.name"] == agent.attributes["gen_ai.provider.name"] == "openai"
    assert chat["gen_ai.conversation.id"] == "acme/ada"
    [said] = json.loads(chat["gen_ai.output.messages"])
    assert (said["finish_reason"], said["parts"][1]["arguments"]) == ("tool_call", {"order": 18})
    tools = [span.attributes for span in named(spans, "execute_tool look_up")]
    assert {
        t["gen_ai.tool.call.id"]: json.loads(t["gen_ai.tool.call.arguments"]) for t in tools
    } == {part["id"]: part["arguments"] for part in said["parts"][:2]}


def test_a_reply_that_names_its_model_names_its_span():
    run = Agent(ScriptedModel(["Hi."]), display="off").run("Hello")
    run.record.events[:] = [
        replace(e, result=e.result | {"model": "qwen3:8b"}) if isinstance(e, EffectFinished) else e
        for e in run.events
    ]
    [chat] = named(spans_of(run), "chat qwen3:8b")
    assert chat.attributes["gen_ai.response.model"] == "qwen3:8b"


def test_an_agent_at_its_limit_is_an_error():
    with pytest.warns(match="max_iterations"):
        run = agents.support().run("damaged", max_iterations=1)
    assert spans_of(run)[-1].attributes["error.type"] == "max_iterations"


def test_a_hung_run_shows_its_finished_steps_and_where_it_hangs():
    (provider, exporter), store, go_on = collector(), open_store(), threading.Event()

    def hang() -> str:
        go_on.wait(120)
        return "back"

    agent = Agent(ScriptedModel([call("hang"), "Done."]), tools=[hang], display="off", store=store)
    options = {"on_event": Tracer(store, provider, patience=0.05)}
    running = threading.Thread(target=agent.run, args=["Go"], kwargs=options)
    running.start()
    try:
        eventually(lambda: named(exporter.get_finished_spans(), "unfinished execute_tool hang"))
        so_far = {span.name for span in exporter.get_finished_spans()}
    finally:
        go_on.set()
        running.join()
    assert ("step think" in so_far, "step act" in so_far) == (True, False)
    spans = exporter.get_finished_spans()
    [note] = named(spans, "unfinished execute_tool hang")
    assert ancestry(spans, note)[1:] == ["execute_tool hang", "step act", "invoke_agent Agent"]


def test_a_resumed_run_sends_no_span_twice_even_from_a_new_tracer():
    (provider, exporter), store = collector(), open_store()
    agent = Agent(
        ScriptedModel([call("payments", query="Pay"), "Paid."]),
        tools=[payer()],
        store=store,
        display="off",
    )
    run = agent.run("Go", on_event=Tracer(store, provider))
    while run.questions:
        run = agent.resume(run, {run.questions[0].id: True}, on_event=Tracer(store, provider))
    spans = exporter.get_finished_spans()
    statuses = [span.attributes["agentgraph.status"] for span in named(spans, "invoke_agent Agent")]
    assert statuses == ["paused", "paused", "done"]
    assert len(named(spans, "chat scripted")) == len(named(spans_of(run), "chat scripted")) == 5
    for paid in named(spans, "execute_tool send_payment"):
        assert ancestry(spans, paid)[2:] == [
            "invoke_agent payments",
            "step act",
            "invoke_agent Agent",
        ]


def test_a_run_that_goes_on_elsewhere_is_not_kept_open():
    (provider, exporter), store = collector(), open_store()
    run, tracer = react_run(store), Tracer(store, provider, patience=0.05)
    for event in run.events[:3]:  # as when a worker hands the run to another
        tracer(event)
    [root] = eventually(lambda: named(exporter.get_finished_spans(), "invoke_agent ReActAgent"))
    assert root.attributes["agentgraph.status"] == "running"


def test_a_tracer_can_follow_a_store():
    (provider, exporter), store = collector(), open_store()
    run, tracer = react_run(store), Tracer(store, provider)
    for event in store.follow(run.id):
        tracer(event)
    assert [s.name for s in exporter.get_finished_spans()] == [s.name for s in spans_of(run)]
