"""Which failures of a request are retried, and after how long."""

from collections.abc import Awaitable, Callable
from typing import TypeVar

import tenacity

from agentgraph.errors import ModelError
from agentgraph.support.retrying import policy_problem, with_retries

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


async def send_with_retries(
    policy: tenacity.Retrying | None,
    send: Callable[[], Awaitable[T]],
    may_repeat: Callable[[], bool],
    least_wait: Callable[[], float],
) -> T:
    """The result of `send`. The policy sees only `ModelError`s, and never a reply."""
    failures: list[ModelError] = []
    if policy is None:
        # Nearly every request needs no retry, so tenacity is set up only after a failure.
        policy = _DEFAULT
        try:
            return await send()
        except ModelError as error:
            failures.append(error)

    async def attempt() -> T:
        if failures:
            raise failures.pop()
        return await send()

    condition = _IF_RETRYABLE if policy.retry is _UNSET.retry else policy.retry
    adapted = policy.copy(
        wait=lambda state: max(policy.wait(state), least_wait()),
        retry=lambda state: bool(state.outcome and state.outcome.failed and condition(state)),
        retry_error_callback=None,
    )
    return await with_retries(
        adapted, attempt, may_retry=lambda error: isinstance(error, ModelError) and may_repeat()
    )
