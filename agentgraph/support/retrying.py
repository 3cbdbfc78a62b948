"""The one adapter for tenacity: checking a user's policy, and running async tries under it."""

from __future__ import annotations

import asyncio
from collections.abc import Awaitable, Callable
from typing import TYPE_CHECKING, Any, TypeVar

from agentgraph.support.functions import awaited

if TYPE_CHECKING:
    from tenacity import BaseRetrying, RetryCallState

T = TypeVar("T")
Wait = Callable[[float], Awaitable[Any]]


async def with_retries(
    policy: BaseRetrying,
    attempt: Callable[[], Awaitable[T]],
    *,
    may_retry: Callable[[Exception], bool],
    on_retry: Callable[[Exception], Awaitable[None]] | None = None,
    sleep: Callable[[float, Wait], Awaitable[Any]] = lambda seconds, wait: wait(seconds),
    invoke: Callable[..., Awaitable[Any]] = asyncio.to_thread,
    spent: int = 0,
) -> T:
    """The outcome of the first try that `policy` accepts, or else of the last.

    `spent` tries were made before a pause or a crash. Whatever the policy says, only an
    `Exception` that passes `may_retry` is retried. `invoke` runs a sleep function of the user's.
    """
    import tenacity

    async def before(state: RetryCallState) -> None:
        if state.outcome is None and state.attempt_number == 1:
            state.attempt_number += spent
        await awaited(policy.before(state))

    async def should_retry(state: RetryCallState) -> bool:
        error = state.outcome.exception() if state.outcome else None
        if error is not None and not (isinstance(error, Exception) and may_retry(error)):
            return False
        return bool(await awaited(policy.retry(state)))

    async def before_sleep(state: RetryCallState) -> None:
        error = state.outcome.exception() if state.outcome else None
        rejected = tenacity.TryAgain("the retry policy rejected the result")
        if on_retry:
            await on_retry(error if isinstance(error, Exception) else rejected)
        if policy.before_sleep:
            await awaited(policy.before_sleep(state))
        # A wait that `sleep` skips still counts, or `stop_after_delay` would spin.
        state.start_time -= state.upcoming_sleep

        async def wait(seconds: float) -> None:
            state.start_time += seconds
            is_plain = policy.sleep is tenacity.nap.sleep
            await (asyncio.sleep(seconds) if is_plain else invoke(policy.sleep, seconds))

        await sleep(float(state.upcoming_sleep), wait)

    async def slept_already(_: float) -> None:
        pass

    async def one_try() -> Any:
        return await attempt()

    retrying = tenacity.AsyncRetrying(
        stop=policy.stop,
        wait=policy.wait,
        after=policy.after,
        retry_error_callback=policy.retry_error_callback,
        before=before,
        retry=should_retry,
        before_sleep=before_sleep,
        sleep=slept_already,
        reraise=True,
    )
    return await retrying(one_try)


def policy_problem(retry: Any) -> str | None:
    """What is wrong with a retry policy, as the rest of a sentence about its owner."""
    if retry is None:
        return None
    import tenacity

    if not isinstance(retry, tenacity.BaseRetrying):
        return (
            f"has retry={retry!r}. Give a policy such as "
            "tenacity.Retrying(stop=tenacity.stop_after_attempt(3))."
        )
    if _never_stops(retry.stop):
        return "has a retry policy that never stops. Add stop=tenacity.stop_after_attempt(3)."
    return None


def _never_stops(stop: Any) -> bool:
    import tenacity

    if isinstance(stop, tenacity.stop_any):
        return all(map(_never_stops, stop.stops))
    if isinstance(stop, tenacity.stop_all):
        return any(map(_never_stops, stop.stops))
    limit = getattr(stop, "max_attempt_number", None) or getattr(stop, "max_delay", None)
    return isinstance(stop, type(tenacity.stop_never)) or limit == float("inf")
