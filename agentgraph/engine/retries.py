"""Running attempts under a user's tenacity policy."""

from __future__ import annotations

import asyncio
from collections.abc import Awaitable, Callable
from typing import TYPE_CHECKING, Any, TypeVar

from agentgraph.errors import EffectError

if TYPE_CHECKING:
    from tenacity import BaseRetrying, RetryCallState

    from agentgraph.engine.loop import Execution

T = TypeVar("T")


async def with_retries(
    policy: BaseRetrying,
    attempt: Callable[[], Awaitable[T]],
    on_retry: Callable[[Exception], Awaitable[None]],
    execution: Execution,
    spent: int,
    passes: tuple[type[Exception], ...] = (),
) -> T:
    """The outcome of the first attempt that `policy` accepts, or else of the last.

    `spent` attempts were made before a pause or a crash. Signals, cancellation and the errors in
    `passes` are never retried, whatever the policy says.
    """
    import tenacity

    async def before(state: RetryCallState) -> None:
        if state.outcome is None and state.attempt_number == 1:
            state.attempt_number += spent
        await execution.settle(policy.before(state))

    async def should_retry(state: RetryCallState) -> bool:
        error = state.outcome.exception() if state.outcome else None
        if error and (
            not isinstance(error, Exception) or isinstance(error, (EffectError, *passes))
        ):
            return False
        return bool(await execution.settle(policy.retry(state)))

    async def before_sleep(state: RetryCallState) -> None:
        error = state.outcome.exception() if state.outcome else None
        rejected = tenacity.TryAgain("the retry policy rejected the result")
        await on_retry(error if isinstance(error, Exception) else rejected)
        if not execution.hooks.sleeps:
            state.start_time -= state.upcoming_sleep  # or `stop_after_delay` would spin
        if policy.before_sleep:
            await execution.settle(policy.before_sleep(state))

    async def sleep(seconds: float) -> None:
        if not execution.hooks.sleeps:
            return
        if policy.sleep is tenacity.nap.sleep:
            await asyncio.sleep(seconds)
        else:
            await execution.invoke(policy.sleep, seconds)

    async def run_attempt() -> Any:
        return await attempt()

    retrying = tenacity.AsyncRetrying(
        stop=policy.stop,
        wait=policy.wait,
        after=policy.after,
        retry_error_callback=policy.retry_error_callback,
        before=before,
        retry=should_retry,
        before_sleep=before_sleep,
        sleep=sleep,
        reraise=True,
    )
    return await retrying(run_attempt)
