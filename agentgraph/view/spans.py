"""A run as OpenTelemetry spans, named and attributed by the GenAI conventions."""

from __future__ import annotations

import json
from typing import TYPE_CHECKING, Any

from agentgraph.errors import AgentGraphError
from agentgraph.journal.failure import Failure
from agentgraph.journal.fold import Record
from agentgraph.journal.steps import Effect, Scope, Step
from agentgraph.support.extras import how_to_install
from agentgraph.view.effects import (
    ArgumentReader,
    kind_of,
    reply_of,
    shown_effects,
    tool_text,
)
from agentgraph.view.facts import statuses_of

if TYPE_CHECKING:
    from opentelemetry.trace import Span, TracerProvider

Attributes = dict[str, Any]


def trace_run(
    record: Record,
    provider: TracerProvider | None = None,
    *,
    model: str = "",
    content: bool = False,
) -> None:
    """Hand a run's spans, with the journal's times, to `provider` or else the global one.

    Args:
        record: A run's `record`. Its span is a child of the current span, if there is one.
        model: Such as `"openai:gpt-4.1-mini"`. A journal does not say which model answered.
        content: Whether to include messages, tool arguments and results, and errors' texts.
    """
    _Tracing(record, provider, model, content).scope(record.top, None, record.events[-1].at)


class _Tracing:
    def __init__(
        self, record: Record, provider: TracerProvider | None, model: str, content: bool
    ) -> None:
        try:
            from opentelemetry import trace
        except ImportError:
            raise AgentGraphError(
                f"Tracing needs the otel extra. {how_to_install('otel')}"
            ) from None
        self._api = trace
        self._tracer = trace.get_tracer("agentgraph", tracer_provider=provider)
        self._record = record
        self._statuses = statuses_of(record)
        self._content = content
        self._arguments = ArgumentReader()
        self._provider, _, self._model = model.partition(":") if ":" in model else ("", "", model)

    def scope(self, scope: Scope, parent: Span | None, until: float) -> None:
        """The spans of a run or a child. A step that never finished lasts `until` then."""
        record, name = self._record, scope.shape.name
        is_agent = {"think", "approve", "act", "observe"} <= set(scope.shape.nodes)
        kind = "agent" if is_agent else "workflow"
        status = self._statuses[scope]
        attributes = {
            "gen_ai.operation.name": f"invoke_{kind}",
            f"gen_ai.{kind}.name": name,
            "agentgraph.run.id": record.id,
            "agentgraph.status": status,
            "agentgraph.key": scope.key,
            "agentgraph.parent.id": record.start.parent and record.start.parent.id,
        }
        visits = scope.visits
        began = self._began(visits[0])
        span = self._start(f"invoke_{kind} {name}", parent, began, attributes)
        ends = [self._step(scope, step, span, until) for step in visits]
        error = None
        if status == "failed" and scope.current:
            error = record.error if scope is record.top else scope.current.failures[-1]
        self._end(span, max(ends), error)

    def _step(self, scope: Scope, step: Step, parent: Span, until: float) -> float:
        is_current = step is scope.current
        ended = until if is_current else step.started + step.seconds
        attributes = {
            "agentgraph.node": step.node,
            "agentgraph.step": step.index,
            "agentgraph.edge": step.edge,
        }
        span = self._start(f"step {step.node}", parent, self._began(step), attributes)
        for effect in shown_effects(step):
            self._effect(effect, span)
        for child in step.children:
            self.scope(child, span, ended)
        for question in step.questions:
            about = {"agentgraph.question.id": question.id, "agentgraph.key": question.key}
            span.add_event("question_asked", about, _nanoseconds(question.asked_at))
            if question.answered_at is not None:
                span.add_event("question_answered", about, _nanoseconds(question.answered_at))
        if step.failures:
            span.set_attribute("agentgraph.failed_attempts", len(step.failures))
        is_cause = is_current and self._statuses[scope] == "failed" and step.failures
        self._end(span, ended, step.failures[-1] if is_cause else step.error)
        return ended

    def _effect(self, effect: Effect, parent: Span) -> None:
        arguments = self._arguments.read(effect)
        attributes: Attributes = {"agentgraph.key": effect.key, "agentgraph.tries": effect.starts}
        kind, name = kind_of(effect, arguments), f"effect {effect.name}"
        if kind == "model":
            name = f"chat {self._model}".strip()
            attributes |= self._chat(effect, arguments["request"])
        elif kind == "tool":
            name = f"execute_tool {effect.name}"
            attributes |= self._tool(effect, arguments["arguments"])
        span = self._start(name, parent, effect.started, attributes, is_client=kind == "model")
        self._end(span, effect.started + effect.seconds, effect.error)

    def _chat(self, effect: Effect, request: dict[str, Any]) -> Attributes:
        attributes: Attributes = {
            "gen_ai.operation.name": "chat",
            "gen_ai.provider.name": self._provider,
            "gen_ai.request.model": self._model,
            "gen_ai.output.type": "text" if request.get("response_format") == "text" else "json",
        }
        if usage := effect.usage:
            attributes["gen_ai.usage.input_tokens"] = usage.input_tokens
            attributes["gen_ai.usage.output_tokens"] = usage.output_tokens
            attributes["gen_ai.usage.cache_read.input_tokens"] = usage.cached_input_tokens
        if self._content:
            attributes["gen_ai.input.messages"] = _json(list(map(_message, request["messages"])))
        if reply := reply_of(effect):
            finish = effect.result["finish"]
            attributes["gen_ai.response.finish_reasons"] = [finish]
            if self._content:
                message = _message(reply) | {"finish_reason": finish}
                attributes["gen_ai.output.messages"] = _json([message])
        return attributes

    def _tool(self, effect: Effect, arguments: Any) -> Attributes:
        attributes = {
            "gen_ai.operation.name": "execute_tool",
            "gen_ai.tool.name": effect.name,
            "gen_ai.tool.type": "function",
        }
        if self._content:
            attributes["gen_ai.tool.call.arguments"] = _json(arguments)
            attributes["gen_ai.tool.call.result"] = tool_text(effect)
        return attributes

    def _began(self, step: Step) -> float:
        # `step.started` moves on by the length of each pause.
        return self._record.events[step.events - 1].at

    def _start(
        self,
        name: str,
        parent: Span | None,
        at: float,
        attributes: Attributes,
        is_client: bool = False,
    ) -> Span:
        api = self._api
        return self._tracer.start_span(
            name,
            context=api.set_span_in_context(parent) if parent else None,
            kind=api.SpanKind.CLIENT if is_client else api.SpanKind.INTERNAL,
            attributes={key: value for key, value in attributes.items() if value not in (None, "")},
            start_time=_nanoseconds(at),
        )

    def _end(self, span: Span, at: float, error: Failure | None) -> None:
        if error:
            span.set_attribute("error.type", error.name)
            span.set_status(self._api.StatusCode.ERROR, str(error) if self._content else error.name)
        span.end(_nanoseconds(at))


def _message(message: dict[str, Any]) -> dict[str, Any]:
    text = message["text"]
    parts: list[dict[str, Any]] = [{"type": "text", "content": text}] if text else []
    if message["role"] == "tool":
        parts = [{"type": "tool_call_response", "id": message["tool_call_id"], "response": text}]
    parts += ({"type": "tool_call", **call} for call in message["tool_calls"])
    return {"role": message["role"], "parts": parts}


def _json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)


def _nanoseconds(seconds: float) -> int:
    return round(seconds * 1e9)
