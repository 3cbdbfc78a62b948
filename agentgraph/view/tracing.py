"""Tracing a run, as it goes or afterwards."""

from __future__ import annotations

import threading
import time
from typing import TYPE_CHECKING, Protocol

from agentgraph.journal.events import Event, Progress, RunStopped
from agentgraph.journal.fold import Record
from agentgraph.stores.base import Backend
from agentgraph.stores.loading import load_record
from agentgraph.view.spans import Sender, Spans

if TYPE_CHECKING:
    from opentelemetry.trace import TracerProvider


class _Store(Protocol):
    backend: Backend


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
        model: Such as `"openai:gpt-4.1-mini"`, which was asked for. A journal has only the name of
            the model that answered.
        content: Whether to include messages, tool arguments and results, and errors' texts.
    """
    sender = Sender(provider, model, content)
    spans = Spans(record.after(1), sender, record.start.at)
    for event in record.events[1:]:
        spans.take(event)
    spans.close(record.events[-1].at)


class Tracer:
    """An `on_event` listener that sends spans as the runs of `store` go. See `trace_run`.

    Work that is still under way after `patience` seconds gets a span that says so.
    """

    def __init__(
        self,
        store: _Store,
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
                self._runs.pop(event.run_id).close(event.at)

    def _take_up(self, event: Event) -> Spans:
        if left := self._runs.get(event.run_id):  # others have worked on it since
            left.close(left.record.events[-1].at)
        record = load_record(self._backend, event.run_id).after(event.seq or 1)
        spans = self._runs[event.run_id] = Spans(record, self._sender, event.at)
        if not self._is_watching:
            self._is_watching = True
            threading.Thread(target=self._watch, name="agentgraph tracer", daemon=True).start()
        return spans

    def _watch(self) -> None:
        while True:
            time.sleep(self._patience / 4)
            with self._lock:
                for spans in self._runs.values():
                    spans.report_unfinished(time.time() - self._patience, time.time())
                if not self._runs:
                    self._is_watching = False
                    return
