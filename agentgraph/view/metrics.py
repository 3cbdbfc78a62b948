"""A store's queue, and what its runs use and how they end, as OpenTelemetry metrics."""

from __future__ import annotations

import time
from collections.abc import Callable
from functools import lru_cache, partial
from typing import TYPE_CHECKING

from agentgraph.errors import AgentGraphError, StoreError
from agentgraph.journal import events as ev
from agentgraph.journal.usage import Charge, Usage
from agentgraph.stores.base import Query, impatient
from agentgraph.stores.loading import read_events
from agentgraph.support.extras import how_to_install
from agentgraph.view.tracing import HasBackend

if TYPE_CHECKING:
    from opentelemetry.metrics import MeterProvider, Observation

_WAIT_BUCKETS = [0.01, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 300, 1800]


class Metrics:
    """An `on_event` listener that gives metrics of `store` to `provider`, or else the global one.

    Its counters cover the runs that it hears of. Its gauges read the store, and so cover all.
    """

    def __init__(self, store: HasBackend, provider: MeterProvider | None = None) -> None:
        try:
            from opentelemetry import metrics
        except ImportError:
            raise AgentGraphError(
                f"Metrics need the otel extra. {how_to_install('otel')}"
            ) from None
        self._backend = store.backend
        self._graph_of = lru_cache(maxsize=4096)(self._read_graph)
        meter = metrics.get_meter("agentgraph", meter_provider=provider)
        self._stops = meter.create_counter("agentgraph.runs.stopped", "{run}", "Runs that stopped")
        self._tokens = meter.create_counter("agentgraph.tokens", "{token}", "Tokens used")
        self._cost = meter.create_counter("agentgraph.cost", "{USD}", "Known costs of model calls")
        self._waits = meter.create_histogram(
            "agentgraph.queue.wait",
            "s",
            "How long runs were queued",
            explicit_bucket_boundaries_advisory=_WAIT_BUCKETS,
        )

        def observe(measure: Callable[[str], float], _: object) -> list[Observation]:
            try:
                with impatient():
                    graphs = self._backend.graphs()
                    return [
                        metrics.Observation(measure(g), {"agentgraph.graph": g}) for g in graphs
                    ]
            except StoreError:  # a gap says more than an old value
                return []

        for name, measure, unit, description in [
            ("runs.queued", self._backend.count_free, "{run}", "Runs that wait for a worker"),
            ("queue.age", self._queue_age, "s", "How long the oldest of them has waited"),
        ]:
            meter.create_observable_gauge(
                f"agentgraph.{name}", [partial(observe, measure)], unit, description
            )

    def __call__(self, event: ev.Event) -> None:
        """Take in a run's next event."""
        match event:
            case ev.RunStopped():
                about = self._about(event) | {"agentgraph.status": event.status}
                self._stops.add(
                    1, about | ({"error.type": event.error.name} if event.error else {})
                )
            case ev.EffectFinished() | ev.EffectFailed() | ev.TokensUsed() if event.usage:
                self._count(event.usage, event.charge or Charge(), self._about(event))
            case ev.RunResumed():
                # These two are the last that a client stores when it hands a run to workers.
                (before,) = read_events(self._backend, event.run_id, event.seq - 1, event.seq)
                if isinstance(before, ev.RunStarted | ev.RunResumed):
                    self._waits.record(max(event.at - before.at, 0), self._about(event))

    def _count(self, usage: Usage, charge: Charge, about: dict[str, str]) -> None:
        about["gen_ai.response.model"] = charge.model
        self._tokens.add(usage.input_tokens, about | {"gen_ai.token.type": "input"})
        self._tokens.add(usage.output_tokens, about | {"gen_ai.token.type": "output"})
        if charge.cost is not None:
            self._cost.add(float(charge.cost), about)

    def _about(self, event: ev.Stored) -> dict[str, str]:
        return {"agentgraph.graph": self._graph_of(event.run_id)}

    def _read_graph(self, run_id: str) -> str:
        return next((info.graph for info in self._backend.runs(Query(id=run_id))), "")

    def _queue_age(self, graph: str) -> float:
        oldest = self._backend.runs(Query(graph=graph, is_free=True, limit=1))
        return max(time.time() - oldest[0].updated, 0) if oldest else 0
