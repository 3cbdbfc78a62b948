"""What Temporal knows of a run: give it time slices on workers until its journal says that it is over.

Temporal replays this code against the histories of open runs, so its commands must stay in order.
"""

from contextlib import suppress
from dataclasses import dataclass
from datetime import timedelta
from typing import Literal

from temporalio import workflow
from temporalio.common import RetryPolicy

ADVANCE = "agentgraph.advance"
HEARTBEAT_TIMEOUT = timedelta(seconds=3)
BEATS_TO_TIME_OUT = 6
# By task queue, as this process's workers have set it. A replay does not compare timeouts.
heartbeat_timeouts: dict[str, timedelta] = {}
_LONGEST_SLICE = timedelta(days=7)  # Temporal wants a limit, but the heartbeat finds dead workers
_RETRY = RetryPolicy(timedelta(milliseconds=100), maximum_interval=timedelta(seconds=2))
_FIRST_WAIT, _LONGEST_WAIT = 5, 3600


@dataclass(frozen=True)
class SliceId:
    """Names one time slice of a run. `number` grows over the run's whole life, whatever its workflow."""

    run_id: str
    number: int = 1


@dataclass(frozen=True)
class Verdict:
    """What follows a time slice. `last_turn` is the highest slice number that the store has seen.

    A run that waits is `due_in` so many seconds, if it has a deadline. These fields' names are in
    the histories of open workflows, so they must stay.
    """

    then: Literal["go on", "wait", "end"]
    last_turn: int = 0
    due_in: float | None = None


@workflow.defn(name="agentgraph.run", sandboxed=False)
class RunWorkflow:
    """One open workflow for each run that is running, paused or waiting."""

    def __init__(self) -> None:
        self._hinted = False

    @workflow.signal
    def hint(self) -> None:
        """The journal has changed. A hint may get lost, so every wait also has a timer."""
        self._hinted = True

    @workflow.run
    async def run(self, slice_id: SliceId, wait: int) -> None:
        """`wait` is how many seconds the last wait took, or 0 if the run has moved since."""
        while not workflow.info().is_continue_as_new_suggested():
            self._hinted = False
            verdict: Verdict = await workflow.execute_activity(
                ADVANCE,
                slice_id,
                result_type=Verdict,
                start_to_close_timeout=_LONGEST_SLICE,
                heartbeat_timeout=heartbeat_timeouts.get(
                    workflow.info().task_queue, HEARTBEAT_TIMEOUT
                ),
                retry_policy=_RETRY,
            )
            slice_id = SliceId(slice_id.run_id, max(slice_id.number, verdict.last_turn) + 1)
            if verdict.then == "end" and not self._hinted:
                return
            if verdict.then == "wait":
                wait = min(2 * wait or _FIRST_WAIT, _LONGEST_WAIT)
                with suppress(TimeoutError):
                    await workflow.wait_condition(
                        lambda: self._hinted, timeout=min(wait, verdict.due_in or wait)
                    )
            if self._hinted or verdict.then != "wait":
                wait = 0
        workflow.continue_as_new(args=[slice_id, wait])
