"""A process that starts queued runs, wakes due ones and recovers crashed ones."""

import asyncio
import signal
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress

from agentgraph.api.store import Store
from agentgraph.distributed.embedded import EmbeddedWorker
from agentgraph.distributed.options import GRACE_SECONDS, SLICE_SECONDS, WorkerOptions
from agentgraph.distributed.schedule import Schedule
from agentgraph.distributed.subjects import Subject
from agentgraph.engine.executors import has_running_loop
from agentgraph.engine.hooks import own_code
from agentgraph.errors import GraphError, StoreError
from agentgraph.journal.events import Listener
from agentgraph.state.schema import load_validator
from agentgraph.support.threads import in_thread


class Worker:
    """Advances the runs of these graphs and agents. A graph brings its deps with `graph.bind`.

    Args:
        store: Any store. Several workers may share one.
        temporal: Temporal's HOST:PORT, for workers on many machines and a PostgreSQL store.
        concurrency: The most runs of each graph or agent that it advances at once.
        grace: How many seconds the steps under way get to finish when it stops.
        turn_seconds: After this long, a run goes back into the queue at its next step.
        heartbeat: Seconds between the signs of life that Temporal gets for each run under way.
        schedules: Each tick starts one run, however many workers have the schedule.
        on_event: Gets each event of the runs that it advances.
    """

    def __init__(
        self,
        *subjects: Subject,
        store: Store,
        temporal: str | None = None,
        concurrency: int = 50,
        grace: float = GRACE_SECONDS,
        turn_seconds: float = SLICE_SECONDS,
        heartbeat: float = 0.5,
        schedules: Sequence[Schedule] = (),
        on_event: Listener | None = None,
    ) -> None:
        options = WorkerOptions.checked(
            subjects, concurrency, schedules, on_event, grace=grace, slice_seconds=turn_seconds
        )
        if not heartbeat > 0:
            raise GraphError("A worker's heartbeat is a number of seconds above 0.")
        if temporal is None:
            if not isinstance(store, Store):
                raise StoreError("store= takes a Store. Pass open_store(path).")
            self._serve = EmbeddedWorker(options, store).serve
        else:
            from agentgraph.distributed.temporal.worker import TemporalWorker

            self._serve = TemporalWorker(options, store, temporal, heartbeat).serve

    def serve(self, *, once: bool = False) -> None:
        """Serve until SIGTERM or Ctrl-C, then drain. With `once`, only until nothing is due."""
        if has_running_loop():
            raise GraphError(
                "serve() cannot run inside an event loop, as in a notebook or an async function. "
                "Use `await worker.aserve()`, or `asyncio.create_task(worker.aserve())`."
            )
        with _stopped_by_signals(), suppress(KeyboardInterrupt):
            asyncio.run(self.aserve(once=once))

    async def aserve(self, *, once: bool = False) -> None:
        """Serve until cancelled, then drain: each run goes back after its present step."""
        if not once:
            await in_thread(load_validator)
        with own_code():
            await self._serve(once)


@contextmanager
def _stopped_by_signals() -> Iterator[None]:
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    usual = signal.signal(signal.SIGTERM, lambda *_: signal.raise_signal(signal.SIGINT))
    # A shell starts background jobs with SIGINT ignored, and asyncio would leave it so.
    usual_interrupt = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, usual)
        signal.signal(signal.SIGINT, usual_interrupt)
