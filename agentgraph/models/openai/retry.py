"""Running a request under a tenacity policy."""

import asyncio
from collections.abc import Awaitable, Callable
from typing import TypeVar

import tenacity

from agentgraph.errors import ModelError
from agentgraph.graph.policies import policy_problem

T = TypeVar("T")
_DEFAULT = tenacity.Retrying(
    stop=tenacity.stop_after_attempt(4),
    wait=tenacity.wait_exponential(0.5, max=8) + tenacity.wait_random(0, 0.25),
)
_UNSET = tenacity.Retrying()
_IF_RETRYABLE = tenacity.retry_if_exception(lambda e: isinstance(e, ModelError) and e.retryable)


def check_policy(policy: object) -> None:
    """Raise unless `policy` is a `Retrying` that gives up in the end."""
    if problem := policy_problem(policy):
        raise ModelError(f"The model {problem}")
    if not isinstance(policy, tenacity.Retrying):
        raise ModelError("retry must be a tenacity.Retrying. Its waits never block the loop.")


async def with_retries(
    policy: tenacity.Retrying | None,
    send: Callable[[], Awaitable[T]],
    may_repeat: Callable[[], bool],
    least_wait: Callable[[], float],
) -> T:
    """The result of `send`. The policy sees only `ModelError`s, so never a cancellation."""
    failures: list[ModelError] = []
    if policy is None:
        # Nearly every request needs no retry, so tenacity is set up only after a failure.
        policy = _DEFAULT
        try:
            return await send()
        except ModelError as error:
            failures.append(error)
    waits: list[float] = []
    # A policy keeps its progress on itself and sleeps by blocking, so each call has a copy.
    attempts = policy.copy(
        sleep=waits.append,
        wait=lambda state: max(policy.wait(state), least_wait()),
        retry=_IF_RETRYABLE if policy.retry is _UNSET.retry else policy.retry,
        reraise=True,
        retry_error_callback=None,
    )
    for attempt in attempts:
        if waits and policy.sleep is _UNSET.sleep:
            await asyncio.sleep(waits.pop())
        elif waits:
            await asyncio.to_thread(policy.sleep, float(waits.pop()))
        try:
            if failures:
                raise failures.pop()
            return await send()
        except ModelError:
            if not may_repeat():
                raise
            with attempt:
                raise
    raise AssertionError("tenacity raises the last error when it stops")
