"""A run as OpenTelemetry spans in the GenAI conventions, sent as it goes or afterwards."""

from __future__ import annotations

import json
import threading
import time
from contextlib import suppress
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Protocol

from agentgraph.errors import AgentGraphError, StoreError
from agentgraph.journal import events as ev
from agentgraph.journal.events import Event, Progress, RunStopped
from agentgraph.journal.failure import Failure
from agentgraph.journal.fold import Record
from agentgraph.journal.steps import Effect, Question, Scope, Step
from agentgraph.journal.summary import has_no_answer
from agentgraph.journal.usage import Usage
from agentgraph.stores.base import Backend, impatient
from agentgraph.stores.loading import load_recent, read_events
from agentgraph.support.extras import how_to_install
from agentgraph.view.conversation import (
    calls_by_key,
    is_agent,
    is_shown,
    kind_of,
    model_of,
    reply_of,
    tool_text,
)
from agentgraph.view.status import Statuses, losers_in

if TYPE_CHECKING:
    from opentelemetry.trace import Span, TracerProvider

Attributes = dict[str, Any]
# The prefixes of model strings for which the conventions have another name.
_PROVIDERS = {"openai-chat": "openai", "openai-responses": "openai", "gemini": "gcp.gemini"}
_FINISHES = {"tool_calls": "tool_call"}
_NO_ANSWER = Failure(("max_iterations",), "the agent reached its limit with no answer")


class HasBackend(Protocol):
    """A `Store`, which this layer cannot import."""

    @property
    def backend(self) -> Backend: ...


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
        model: Such as `"openai:gpt-4.1-mini"`, which was asked for. By default, spans name the
            model and the provider that answered, or that failed to.
        content: Whether to include messages, tool arguments and results, and errors' texts.
    """
    spans = Spans(record.after(1), Sender(provider, model, content), record.start.at)
    for event in record.events[1:]:
        spans.take(event)
    spans.close()


class Tracer:
    """An `on_event` listener that sends spans as the runs of `store` go. See `trace_run`.

    Work that is still under way after `patience` seconds gets a span that says so.
    """

    def __init__(
        self,
        store: HasBackend,
        provider: TracerProvider | None = None,
        *,
        model: str = "",
        content: bool = False,
        patience: float = 10,
    ) -> None:
        if not patience > 0:
            raise ValueError(f"patience is a number of seconds above 0, not {patience!r}.")
        self._backend = store.backend
        self._sender = Sender(provider, model, content)
        self._patience = patience
        self._runs: dict[str, Spans] = {}
        self._lock = threading.Lock()
        self._is_watching = False

    def __call__(self, event: Event) -> None:
        """Take in a run's next event."""
        if isinstance(event, Progress):
            return
        with self._lock:
            spans = self._runs.get(event.run_id)
            if spans is None or len(spans.record.events) != event.seq:
                spans = self._take_up(event)
            if event.seq:
                spans.take(event)
            if isinstance(event, RunStopped):
                self._runs.pop(event.run_id).close()

    def _take_up(self, event: Event) -> Spans:
        """Begin a run's spans at `event`, and end any from before others worked on the run."""
        if left := self._runs.get(event.run_id):
            left.close()
        record = load_recent(self._backend, event.run_id, event.seq or 1)
        spans = self._runs[event.run_id] = Spans(record, self._sender, event.at)
        if not self._is_watching:
            self._is_watching = True
            threading.Thread(target=self._watch, name="agentgraph tracer", daemon=True).start()
        return spans

    def _watch(self) -> None:
        """Report work that takes long, and let go of runs that have gone on elsewhere."""
        while True:
            time.sleep(self._patience / 4)
            with self._lock:
                long_ago = time.time() - self._patience
                for id, spans in list(self._runs.items()):
                    if spans.heard_at < long_ago and self._has_missed(spans.record, long_ago):
                        self._runs.pop(id).close()
                    else:
                        spans.report_unfinished(long_ago)
                if not self._runs:
                    self._is_watching = False
                    return

    def _has_missed(self, record: Record, before: float) -> bool:
        """Whether the store has an event that `record` lacks, from before that time."""
        with suppress(StoreError), impatient():
            seq = len(record.events)
            return any(e.at < before for e in read_events(self._backend, record.id, seq, seq + 1))
        return False


class Sender:
    """Starts spans at the journal's times, and holds the `model` and `content` options."""

    def __init__(self, provider: TracerProvider | None, model: str, content: bool) -> None:
        try:
            from opentelemetry import trace
        except ImportError:
            raise AgentGraphError(
                f"Tracing needs the otel extra. {how_to_install('otel')}"
            ) from None
        self._api = trace
        self._tracer = trace.get_tracer("agentgraph", tracer_provider=provider)
        prefix, colon, name = model.partition(":")
        self.provider, self.model = (_PROVIDERS.get(prefix, prefix), name) if colon else ("", model)
        self.content = content

    def start(
        self, name: str, parent: OpenSpan | None, at: float, attributes: Attributes
    ) -> OpenSpan:
        """A new span. Without a `parent`, it is a child of the current one."""
        api = self._api
        is_client = attributes.get("gen_ai.operation.name") == "chat"
        span = self._tracer.start_span(
            name,
            context=api.set_span_in_context(parent.span) if parent else None,
            kind=api.SpanKind.CLIENT if is_client else api.SpanKind.INTERNAL,
            attributes=_given(attributes),
            start_time=round(at * 1e9),
        )
        return OpenSpan(span, name, at, parent)

    def end(self, opened: OpenSpan, at: float, error: Failure | None = None) -> None:
        """End a span, which hands it to the exporter."""
        if error:
            opened.set({"error.type": error.name})
            text = str(error) if self.content else error.name
            opened.span.set_status(self._api.StatusCode.ERROR, text)
        opened.span.end(round(at * 1e9))


@dataclass(slots=True, eq=False)
class OpenSpan:
    """A span that has not ended. That of an effect has the effect's `kind`."""

    span: Span
    name: str
    at: float
    parent: OpenSpan | None
    kind: str = ""
    is_reported: bool = False

    def set(self, attributes: Attributes) -> None:
        """Add those of these attributes that have a value."""
        self.span.set_attributes(_given(attributes))

    def note(self, name: str, at: float, attributes: Attributes) -> None:
        """Add a span event."""
        self.span.add_event(name, _given(attributes), round(at * 1e9))


class Spans:
    """The open spans of `record`, which grows by each event that it `take`s."""

    def __init__(self, record: Record, sender: Sender, at: float) -> None:
        self.record = record
        self.heard_at = time.time()
        self._sender = sender
        self._scopes: dict[Scope, OpenSpan] = {}
        self._steps: dict[Scope, OpenSpan] = {}
        self._effects: dict[Scope, dict[Effect, OpenSpan]] = {}
        self._event_names = {event.number: event.name for event in record.mailbox.unread()}
        self._enter(record.top, None, at)

    def take(self, event: ev.Stored) -> None:
        """Apply the run's next event, and start or end the spans that it concerns."""
        self.record.apply(event)
        self.heard_at = time.time()
        scope = self.record.scopes[event.scope]
        match event:
            case ev.ChildStarted():
                self._enter(self.record.scopes[event.child], self._steps[scope], event.at)
            case ev.StepFinished():
                self._finish_step(scope, event)
            case ev.EffectStarted() | ev.EffectFinished() | ev.EffectFailed() if scope.current:
                effect = scope.current.activity.effect(event.key, event.digest)
                if effect and is_shown(effect):
                    self._end_effect(scope, effect, event)
                    if isinstance(event, ev.EffectStarted):
                        self._start_effect(scope, effect, event)
            case ev.QuestionAsked() | ev.QuestionAnswered() if scope in self._steps:
                about = _question_attributes(self.record.questions[event.id])
                self._steps[scope].note(event.kind, event.at, about)
            case ev.RaceDecided() if scope.current:
                self._end_race(scope, scope.current, event)
            case ev.EventReceived():
                self._event_names[event.number] = event.name
            case ev.EventRejected() if scope in self._steps:
                passed_over = {
                    "agentgraph.event.name": self._event_names.get(event.number),
                    "agentgraph.event.reason": event.reason if self._sender.content else None,
                }
                self._steps[scope].note(event.kind, event.at, passed_over)

    def close(self) -> None:
        """End every open span, at the time of the last event."""
        statuses = Statuses(self.record)
        for scope in reversed(list(self._scopes)):
            self._leave(scope, self.record.events[-1].at, statuses[scope])

    def report_unfinished(self, began_before: float) -> None:
        """Send an `unfinished` span for each innermost span that began before a time and is still open."""
        effects = (one for own in self._effects.values() for one in own.values())
        opened = [*self._steps.values(), *effects]
        parents = {scope.parent for scope in self._scopes.values()} | {o.parent for o in opened}
        for one in opened:
            if one.at <= began_before and not one.is_reported and one not in parents:
                one.is_reported = True
                attributes = {"agentgraph.run.id": self.record.id, "agentgraph.status": "running"}
                note = self._sender.start(f"unfinished {one.name}", one, one.at, attributes)
                self._sender.end(note, time.time())

    def _enter(self, scope: Scope, parent: OpenSpan | None, at: float) -> None:
        start, name = self.record.start, scope.shape.name
        kind = "agent" if is_agent(scope.shape) else "workflow"
        attributes = {
            "gen_ai.operation.name": f"invoke_{kind}",
            f"gen_ai.{kind}.name": name,
            "gen_ai.provider.name": self._sender.provider if kind == "agent" else None,
            "gen_ai.conversation.id": start.turn and start.turn.thread,
            "agentgraph.run.id": self.record.id,
            "agentgraph.key": scope.key,
            "agentgraph.parent.id": start.parent and start.parent.id,
        }
        self._scopes[scope] = self._sender.start(f"invoke_{kind} {name}", parent, at, attributes)
        self._begin_step(scope, at)

    def _begin_step(self, scope: Scope, at: float) -> None:
        if step := scope.current:
            attributes = {
                "agentgraph.run.id": self.record.id,
                "agentgraph.node": step.node,
                "agentgraph.step": step.index,
            }
            opened = self._sender.start(f"step {step.node}", self._scopes[scope], at, attributes)
            self._steps[scope] = opened
            losers = losers_in(step)
            for child in step.children:  # of a run that is taken up again
                if child.current and (child not in losers or losers[child].failed):
                    self._enter(child, opened, at)

    def _end_race(self, scope: Scope, step: Step, race: ev.RaceDecided) -> None:
        """Name the winner, and end what the other branches were doing."""
        opened = self._steps[scope]
        opened.note(
            race.kind, race.at, {"agentgraph.key": race.key, "agentgraph.winner": race.winner}
        )
        losers = [mark for mark, lost in losers_in(step).items() if lost is race]
        for question in (mark for mark in losers if isinstance(mark, Question)):
            opened.note("question_withdrawn", race.at, _question_attributes(question))
        children = [mark for mark in losers if mark in self._scopes and isinstance(mark, Scope)]
        for effects in (self._effects.get(owner, {}) for owner in (scope, *children)):
            for effect in effects.keys() & losers:
                effects[effect].set({"agentgraph.outcome": "cancelled"})
                self._sender.end(effects.pop(effect), race.at)
        # After an error the race may be run anew, and its children then go on.
        for child in reversed(children) if not race.failed else ():
            self._leave(child, race.at, "lost the race")

    def _finish_step(self, scope: Scope, event: ev.StepFinished) -> None:
        step = scope.steps[-1]
        for below in reversed([s for child in step.children for s in child.walk()]):
            if below in self._scopes:
                has_failed = below.current and below.current.activity.gave_up
                self._leave(below, event.at, "failed" if has_failed else "cancelled")
        self._end_step(scope, step, event.at, step.error)
        self._begin_step(scope, event.at)
        if scope.current is None and scope.number:
            self._leave(scope, event.at, "done")

    def _end_step(self, scope: Scope, step: Step, at: float, error: Failure | None) -> None:
        for opened in self._effects.pop(scope, {}).values():
            self._sender.end(opened, at)
        opened = self._steps.pop(scope)
        failures = len(step.failures) or None
        opened.set({"agentgraph.edge": step.edge, "agentgraph.failed_attempts": failures})
        self._sender.end(opened, at, error)

    def _leave(self, scope: Scope, at: float, status: str) -> None:
        error = _NO_ANSWER if has_no_answer(scope) else None
        if step := scope.current:
            error = step.failures[-1] if status == "failed" and step.failures else None
            self._end_step(scope, step, at, error)
        if status == "failed" and not scope.number:
            error = self.record.error
        opened = self._scopes.pop(scope)
        opened.set({"agentgraph.status": status if scope.current else "done"})
        self._sender.end(opened, at, error)

    def _start_effect(self, scope: Scope, effect: Effect, event: ev.EffectStarted) -> None:
        sender, arguments = self._sender, self.record.arguments[event.series]
        kind, name = kind_of(effect, arguments), f"effect {effect.name}"
        attributes: Attributes = {"agentgraph.key": effect.key, "agentgraph.tries": effect.starts}
        if kind == "tool" and not is_agent(scope.shape):  # a user's effect that looks like one
            kind = "effect"
        if kind == "model":
            name, turn = f"chat {sender.model}".strip(), self.record.start.turn
            attributes |= _request_attributes(arguments["request"], sender.content) | {
                "gen_ai.provider.name": sender.provider or "unknown",
                "gen_ai.request.model": sender.model,
                "gen_ai.conversation.id": turn and turn.thread,
            }
        elif kind == "tool":
            name, calls = f"execute_tool {effect.name}", calls_by_key(scope.state["messages"][-1])
            id = calls.get(effect.key, {}).get("id")
            attributes |= _tool_attributes(effect.name, id, arguments["arguments"], sender.content)
        opened = sender.start(name, self._steps[scope], event.at, attributes)
        self._effects.setdefault(scope, {})[effect], opened.kind = opened, kind

    def _end_effect(self, scope: Scope, effect: Effect, event: ev.Stored) -> None:
        if (opened := self._effects.get(scope, {}).pop(effect, None)) is None:
            return
        error = event.error if isinstance(event, ev.EffectFailed) else None
        if isinstance(event, ev.EffectFinished | ev.EffectFailed):
            outcome = event.outcome if isinstance(event, ev.EffectFailed) else "done"
            opened.set({"agentgraph.outcome": outcome})
            if opened.kind == "model" and event.usage:
                opened.set(_usage_attributes(event.usage))
        if opened.kind == "model" and reply_of(effect):
            opened.set(_reply_attributes(effect, self._sender.content))
            self._name_model(scope, opened, effect.result)
        elif opened.kind == "model" and error:
            self._name_model(scope, opened, error.attributes)
        elif opened.kind == "tool" and self._sender.content and effect.status == "done":
            opened.span.set_attribute("gen_ai.tool.call.result", str(tool_text(effect)))
        self._sender.end(opened, event.at, error)

    def _name_model(self, scope: Scope, opened: OpenSpan, outcome: dict[str, Any]) -> None:
        """Name the model and the provider that a reply or an error states, unless the user has."""
        model, provider = outcome.get("model"), outcome.get("provider")
        if model and not self._sender.model:
            opened.span.update_name(f"chat {model}")
            opened.set({"gen_ai.request.model": model})
        if provider and not self._sender.provider:
            opened.set({"gen_ai.provider.name": provider})
            if is_agent(scope.shape):
                self._scopes[scope].set({"gen_ai.provider.name": provider})


def _given(attributes: Attributes) -> Attributes:
    return {name: value for name, value in attributes.items() if value not in (None, "")}


def _question_attributes(question: Question) -> Attributes:
    return {"agentgraph.question.id": question.id, "agentgraph.key": question.key}


def _request_attributes(request: dict[str, Any], content: bool) -> Attributes:
    """The attributes of a model call's span that come from its request."""
    attributes: Attributes = {
        "gen_ai.operation.name": "chat",
        "gen_ai.output.type": "text" if request.get("response_format") == "text" else "json",
    }
    if content:
        attributes["gen_ai.input.messages"] = _json(list(map(_message, request["messages"])))
        tools = [{"type": "function", **tool} for tool in request.get("tools", ())]
        attributes["gen_ai.tool.definitions"] = _json(tools) if tools else None
    return attributes


def _usage_attributes(usage: Usage) -> Attributes:
    """A model call's tokens. The input includes those from the cache."""
    return {
        "gen_ai.usage.input_tokens": usage.input_tokens,
        "gen_ai.usage.output_tokens": usage.output_tokens,
        "gen_ai.usage.cache_read.input_tokens": usage.cached_input_tokens,
        "gen_ai.usage.cache_write.input_tokens": usage.cache_write_tokens,
    }


def _reply_attributes(effect: Effect, content: bool) -> Attributes:
    """The attributes of a model call's span that come from its reply."""
    finish = _FINISHES.get(effect.result["finish"], effect.result["finish"])
    said = [_message(effect.result["message"]) | {"finish_reason": finish}] if content else None
    return {
        "gen_ai.response.finish_reasons": [finish],
        "gen_ai.response.model": model_of(effect),
        "gen_ai.output.messages": said and _json(said),
    }


def _tool_attributes(name: str, call_id: str | None, arguments: Any, content: bool) -> Attributes:
    """The attributes of a tool call's span."""
    return {
        "gen_ai.operation.name": "execute_tool",
        "gen_ai.tool.name": name,
        "gen_ai.tool.type": "function",
        "gen_ai.tool.call.id": call_id,
        "gen_ai.tool.call.arguments": _json(arguments) if content else None,
    }


def _message(message: dict[str, Any]) -> dict[str, Any]:
    texts = (("reasoning", message.get("reasoning")), ("text", message["text"]))
    parts = [{"type": kind, "content": text} for kind, text in texts if text]
    if message["role"] == "tool":
        id = message.get("tool_call_id")
        parts = [{"type": "tool_call_response", "id": id, "response": message["text"]}]
    for call in message["tool_calls"]:
        parts.append({"type": "tool_call", **call, "arguments": _parsed(call["arguments"])})
    return {"role": message["role"], "parts": parts}


def _parsed(arguments: str) -> Any:
    try:
        return json.loads(arguments)
    except (ValueError, RecursionError):  # a model wrote it
        return arguments


def _json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)
