"""A worker's time with one run, and the loop that runs are advanced on."""

import asyncio
import logging
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from agentgraph.engine.hooks import Hooks
from agentgraph.engine.signals import Suspend
from agentgraph.journal.failure import Failure
from agentgraph.journal.steps import Scope, Step
from agentgraph.support.functions import Function

log = logging.getLogger("agentgraph.worker")
GRACE_SECONDS, TURN_SECONDS = 25, 60


def in_a_line(error: BaseException) -> str:
    """An error for the log, with the last line of the user's code that it passed."""
    failure = Failure.of(error)
    places = [f" (at {f.file}:{f.line})" for f in failure.frames if not f.is_library]
    return f"{failure}{places[-1] if places else ''}"


class Tenure(Hooks):
    """It lasts until the run stops, its `seconds` are up, or it `must_leave`."""

    def __init__(self, seconds: float, draining: threading.Event) -> None:
        self.is_dismissed = False
        self._draining = draining
        self._deadline = time.monotonic() + seconds
        self._has_stepped = False

    @property
    def must_leave(self) -> bool:
        """Whether a scheduler has dismissed this attempt, or the worker drains."""
        return self.is_dismissed or self._draining.is_set()

    def entering(self, scope: Scope, step: Step, fn: Function) -> None:
        """Hand the run back before a step, if the turn is over."""
        # Time ends no turn inside a child graph, since that would restart its caller's timeout.
        is_due = self._has_stepped and not scope.number and time.monotonic() >= self._deadline
        if self.must_leave or is_due:
            raise Suspend

    def left(self, scope: Scope, step: Step) -> None:
        """Note the progress: time ends no turn that has made none."""
        self._has_stepped = True


@contextmanager
def loop_for_runs() -> Iterator[asyncio.AbstractEventLoop]:
    """A loop in another thread, so that a node that blocks it cannot hold up the worker."""
    loop = asyncio.new_event_loop()
    closing = loop.create_future()

    def turn() -> None:
        with asyncio.Runner(loop_factory=lambda: loop):
            while not closing.done():
                # asyncio lets these out of the loop when any task raises them.
                with suppress(SystemExit, KeyboardInterrupt):
                    loop.run_until_complete(closing)

    threading.Thread(target=turn, name="agentgraph-runs", daemon=True).start()
    try:
        yield loop
    finally:
        loop.call_soon_threadsafe(closing.set_result, None)
