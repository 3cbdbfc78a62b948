"""Effects: journal the intent, make the call, journal the result, and never guess in between."""

from __future__ import annotations

import sys
from collections.abc import Awaitable, Callable
from functools import partial
from typing import TYPE_CHECKING, Any

from agentgraph.engine.arguments import arguments_patch
from agentgraph.engine.attempt import Attempt
from agentgraph.engine.nesting import inside
from agentgraph.engine.signals import Halt, Interrupt
from agentgraph.engine.waits import verdict_on
from agentgraph.engine.watching import CutOffError
from agentgraph.errors import InDoubtError, StateError
from agentgraph.journal.events import Aside, EffectFailed, EffectFinished, EffectStarted
from agentgraph.journal.failure import Failure
from agentgraph.journal.rules import Call
from agentgraph.journal.usage import Usage
from agentgraph.support.retrying import settled

if TYPE_CHECKING:
    from tenacity import BaseRetrying


async def run_effect(
    attempt: Attempt,
    call: Call,
    fn: Callable[[], Awaitable[Any]],
    retry: BaseRetrying | None,
    aside: Aside,
) -> Any:
    """The recorded outcome if there is one, else that of calling `fn` now."""
    session, place = attempt.session, inside.get()
    assert place is not None
    handled = sys.exception()  # Python chains it to any error of `fn`, but it is none of its causes
    if earlier := attempt.step.activity.effect(call.key, call.digest, call.alias):
        call.digest = earlier.digest
    verdict, found = await verdict_on(attempt, call, aside)
    if verdict == "reuse":
        return call.result.decode(found.result, found.details)
    tries, is_open = 0, False

    async def one_try() -> Any:
        nonlocal verdict, found, tries, is_open
        while True:
            if (tries := tries + 1) > 1:
                verdict, found = await verdict_on(attempt, call, aside)
            if verdict == "ask":
                _add_start(attempt, call, aside)
                return found
            stand_in = session.hooks.stand_in(attempt.scope, call)
            if session.starter and not (stand_in or call.idempotent):
                session.starter.admit(call.name)
            await _store_start(attempt, call, aside)
            is_open, place.has_acted = True, False
            try:
                return await (settled(stand_in()) if stand_in else fn())
            except Interrupt:
                is_open = False
            except CutOffError as error:
                await fail(error, retrying=True)
                session.check()
            except InDoubtError as error:
                if call.idempotent or not error.pause:
                    raise
                await fail(error, retrying=True)

    async def fail(error: Exception, retrying: bool) -> None:
        nonlocal is_open
        # A run inside `fn` that did something irreversible leaves `fn` partly done.
        failure = Failure.of(error, outside=handled, unknown=place.has_acted)
        attempt.add(
            EffectFailed(
                key=call.key,
                digest=call.digest,
                error=failure,
                retrying=retrying,
                usage=_usage(vars(error).get("usage")),
            )
        )
        is_open = False
        await session.flush()

    try:
        if retry is None or verdict == "ask":
            value = await one_try()
        else:
            spent = earlier.spent if earlier else 0
            value = await session.retry(retry, one_try, partial(fail, retrying=True), spent)
    except Exception as error:
        if is_open:
            await fail(error, retrying=False)
        raise
    return await _finish(attempt, call, value)


async def _store_start(attempt: Attempt, call: Call, aside: Aside) -> None:
    _add_start(attempt, call, aside)
    try:
        await attempt.session.flush(sync=True)
        attempt.session.check()
    except BaseException:
        attempt.add(EffectFailed(key=call.key, digest=call.digest, error=None, retrying=True))
        raise


def _add_start(attempt: Attempt, call: Call, aside: Aside) -> None:
    session, scope = attempt.session, attempt.scope
    # A side call, such as a critic's, must not come between a conversation's growing prompts.
    series = f"{len(scope.address)}/{scope.shape.name}/{attempt.step.node}/{call.name}"
    # The record's copy would do, but this one shares its unchanged parts with the new arguments.
    earlier = session.latest_arguments.get(series) or session.record.arguments.get(series)
    event = EffectStarted(
        key=call.key,
        digest=call.digest,
        alias=call.alias,
        name=call.name,
        series=series,
        idempotent=call.idempotent,
        arguments=arguments_patch(earlier, call.arguments, session.secrets),
        aside=aside,
    )
    attempt.guarded(partial(attempt.add, event))
    session.latest_arguments[series] = call.arguments


async def _finish(attempt: Attempt, call: Call, value: Any) -> Any:
    advice = " Check its function's return annotation."
    try:
        result, data = call.result.settle(value)
        event = EffectFinished(
            key=call.key,
            digest=call.digest,
            result=data,
            usage=_usage(getattr(result, "usage", None)),
            details=call.result.details(result) or None,
        )
        advice = ""
        attempt.add(event)
    except StateError as error:
        # It ran, so no handler may treat it as failed. It stays in doubt.
        problem = f"The effect {call.key!r} ran, but its result cannot be kept: {error}{advice}"
        raise Halt(StateError(problem)) from None
    await attempt.session.flush()
    return result


def _usage(value: Any) -> Usage | None:
    return value if isinstance(value, Usage) else None
