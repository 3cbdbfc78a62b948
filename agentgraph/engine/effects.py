"""Effects: journal the intent, make the call, journal the result, and never guess in between."""

from __future__ import annotations

import asyncio
import sys
from collections.abc import Awaitable, Callable
from contextlib import suppress
from functools import partial
from typing import TYPE_CHECKING, Any

from agentgraph.engine.arguments import (
    Capability,
    Mutable,
    arguments_patch,
    call_of,
    captured_by,
    copied,
    describe_function,
    edited,
)
from agentgraph.engine.attempt import Attempt
from agentgraph.engine.branches import Contender, contenders, moving
from agentgraph.engine.digests import hash_of
from agentgraph.engine.nesting import inside
from agentgraph.engine.session import Session
from agentgraph.engine.signals import Halt, Interrupt
from agentgraph.engine.waits import verdict_on
from agentgraph.errors import InDoubtError, RefusedError, StateError, StoreError
from agentgraph.journal.events import Aside, EffectFailed, EffectFinished, EffectStarted
from agentgraph.journal.failure import Failure
from agentgraph.journal.outcomes import ErrorOutcome, outcome_of
from agentgraph.journal.rules import ByName, Verdict, key_of_same_request
from agentgraph.journal.steps import label_of
from agentgraph.journal.suspects import sign_of
from agentgraph.journal.usage import Charge, Usage
from agentgraph.support.functions import Function, ManagedEffect, awaited
from agentgraph.support.read_only import only_reads, reader

if TYPE_CHECKING:
    from tenacity import BaseRetrying

_LOOK_SECONDS = 0.25  # between two looks for a cancel, during a call that may be cut off


class EffectCall:
    """One `ctx.effect` in one attempt of its node, through all its tries."""

    def __init__(
        self,
        attempt: Attempt,
        key: str,
        invoke: partial[Any],
        deps: Any,
        aside: Aside,
        *,
        idempotent: bool,
        read_only: bool,
        by_name: ByName | None,
    ) -> None:
        place = inside.get()
        assert place is not None
        self._attempt = attempt
        self._session = attempt.session
        self._place = place
        self._aside = aside
        fn, args, kwargs = invoke.func, invoke.args, invoke.keywords
        self._fn = fn
        self._call, mutable = call_of(key, fn, args, kwargs, deps)
        call = self._call
        call.idempotent, call.read_only, call.by_name = idempotent or read_only, read_only, by_name
        call.is_bookkeeping = read_only and isinstance(fn, ManagedEffect) and fn.stays_inside
        self._earlier = attempt.step.activity.effect(key, call.digest, call.alias)
        if self._earlier:
            call.digest = self._earlier.digest
        if not (read_only or isinstance(fn, ManagedEffect)):
            self._find_keys()
        if isinstance(fn, ManagedEffect) and fn.takes_key:
            self._choose_key(fn, deps)
        elif call.is_irreversible:
            call.function, call.holder, call.objects = describe_function(fn, deps)
            if not isinstance(fn, ManagedEffect):  # whoever made one has asked about it already
                call.replaced_run = self._session.replaced_run(call.name, call.arguments)
        caller = _on_copies(self._session, key, mutable) if mutable else self._session.invoke
        call.invoke = partial(caller, fn, *args, **kwargs)
        # Python chains this to any error of the function, but it is none of its causes.
        self._handled = sys.exception()
        self._racing = contenders(self._session)
        self._is_open = False  # whether a try has begun, and the journal has no end for it
        self._verdict: Verdict | None = None  # on the next try, if it has been reached

    def _find_keys(self) -> None:
        """Note the idempotency keys that the call sends. One that cannot be followed has no name."""
        attempt, call, fn = self._attempt, self._call, self._fn
        issued = [value for keys in self._session.issued_keys.values() for value in keys.values()]
        takes_its_own = "idempotency_key" in getattr(getattr(fn, "__code__", None), "co_names", ())
        if not (issued or takes_its_own):
            return
        text, captured = sign_of(call.arguments), captured_by(fn)
        own = self._session.issued_keys.get(attempt.scope.number, {})
        call.keys = {name: value for name, value in own.items() if value in text}
        nearby = f"{text}{[value for value in captured if isinstance(value, str)]}"
        if not call.keys and (
            call.key in own
            or any(value in nearby for value in issued)
            or (takes_its_own and any(isinstance(held, Capability) for held in captured))
        ):
            call.keys = {"": attempt.identify("idempotency", call.key)}
        for value in call.keys.values():
            text = text.replace(value, "")
        call.request = hash_of(text) if call.keys else None

    def _choose_key(self, fn: ManagedEffect, deps: Any) -> None:
        """Give a tool the key of an earlier try of the same request, or else a new one."""
        attempt, call = self._attempt, self._call
        fn.idempotency_key = attempt.identify("idempotency", call.key)
        if not call.read_only:
            call.function, call.holder, _ = describe_function(fn, deps)
            call.request = call.digest
            earlier = key_of_same_request(self._session.record, attempt.step.activity, call)
            fn.idempotency_key = call.keys[""] = earlier or fn.idempotency_key

    async def run(self, retry: BaseRetrying | None) -> Any:
        """The recorded outcome if there is one, else that of calling the function now."""
        call = self._call
        try:
            self._verdict = verdict, found = await verdict_on(self._attempt, call, self._aside)
            if verdict == "reuse":
                return call.result.decode(found.result, found.details)
            if call.is_irreversible and (tool := reader.get()):
                raise RefusedError(only_reads(tool, call.name))
            try:
                if retry is None or verdict == "ask":
                    value = await self._try()
                else:
                    spent = self._earlier.spent if self._earlier else 0
                    on_retry = partial(self._fail, retrying=True)
                    value = await self._session.retry(retry, self._try, on_retry, spent)
            except Exception as error:
                if self._is_open:
                    await self._fail(error, retrying=False)
                raise
            return await self._finish(value)
        finally:
            self._let_go()

    async def _try(self) -> Any:
        attempt, session, call, place = self._attempt, self._session, self._call, self._place
        while True:
            verdict, found = self._verdict or await verdict_on(attempt, call, self._aside)
            self._verdict = None
            if verdict == "ask":
                self._add_start()
                return found
            stand_in = session.hooks.stand_in(attempt.scope, call)
            starter = session.starter if call.is_irreversible and not stand_in else None
            if starter:
                starter.admit(call.name)
            await self._store_start()
            if starter:
                starter.has_acted = True
            self._is_open, place.has_acted, place.is_cut_off = True, False, False
            try:
                return await (awaited(stand_in()) if stand_in else self._watched())
            except Interrupt:
                self._is_open = False
            except CutOffError as error:
                if not (stand_in or await session.is_cancelled()):  # the cancel was another run's
                    raise
                await self._fail(error, retrying=True)
                session.check()
            except InDoubtError as error:
                if call.idempotent or not error.pause:
                    raise
                await self._fail(error, retrying=True)

    def _watched(self) -> Awaitable[Any]:
        fn, invoke = self._fn, self._call.invoke
        assert invoke is not None
        if isinstance(fn, ManagedEffect) and fn.partial_result:
            return until_cancelled(self._session, invoke, fn.partial_result)
        return invoke()  # type: ignore[no-any-return]

    async def _store_start(self) -> None:
        attempt, call = self._attempt, self._call
        for contender in self._racing if call.is_irreversible else ():
            await contender.has_looked.wait()  # an event that has already come forestalls it
        attempt.check(label := label_of("effect", call.key))
        self._add_start()
        for contender in self._racing if call.is_irreversible else ():
            contender.writes.add(self)
        try:
            await (self._session.flush_soon() if call.read_only else self._session.flush(sync=True))
            if self._session.executor.listeners and not call.read_only:
                await self._session.is_cancelled()  # they may have taken long since the commit
            attempt.check(label)
        except BaseException:
            never_began = EffectFailed(
                key=call.key, digest=call.digest, error=None, retrying=True, outcome="refused"
            )
            attempt.add(never_began)
            raise

    def _add_start(self) -> None:
        attempt, session, call = self._attempt, self._session, self._call
        scope = attempt.scope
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
            read_only=call.read_only,
            function=call.function,
            holder=call.holder,
            keys=call.keys,
            request=call.request,
            arguments=arguments_patch(earlier, call.arguments, session.secrets),
            aside=self._aside,
        )
        attempt.guarded(partial(attempt.add, event))
        session.latest_arguments[series] = call.arguments

    async def _fail(self, error: Exception, retrying: bool) -> None:
        call, usage, charge = self._call, _usage(vars(error).get("usage")), Charge.of(error)
        self._count(usage, charge)
        self._place.is_cut_off = isinstance(error, TimeoutError | InDoubtError)
        self._attempt.add(
            EffectFailed(
                key=call.key,
                digest=call.digest,
                error=Failure.of(error, outside=self._handled),
                retrying=retrying,
                outcome=self._session.hooks.known_outcome(self._attempt.scope, call)
                or self._outcome(error),
                usage=usage,
                charge=charge if usage else None,  # a replayed error has lost its usage
            )
        )
        self._is_open = False
        self._let_go()
        await self._flush(self._session.flush)

    def _count(self, usage: Usage | None, charge: Charge | None) -> None:
        """Journal the model calls of this try. A `usage` that its outcome states stands for them all."""
        session, place = self._session, self._place
        if usage is None:
            session.add_model_calls(place, self._attempt.scope.number, self._call.key)
        elif not session.model_calls.pop(place, None) and session.starter:
            session.starter.count(usage, charge or Charge())

    def _outcome(self, error: Exception) -> ErrorOutcome:
        if self._place.has_acted:
            return "in_doubt"  # a run inside the function did something irreversible
        outcome = outcome_of(error, self._handled)
        return "failed" if outcome == "in_doubt" and self._call.read_only else outcome

    async def _finish(self, value: Any) -> Any:
        call, advice = self._call, " Check its function's return annotation."
        try:
            result, data = call.result.round_trip(value)
            usage = _usage(getattr(result, "usage", None))
            event = EffectFinished(
                key=call.key,
                digest=call.digest,
                result=data,
                usage=usage,
                charge=Charge.of(result) if usage else None,
                details=call.result.details(result) or None,
            )
            advice = ""
            self._count(usage, event.charge)
            self._attempt.add(event)
        except StateError as error:
            # It ran, so no handler may treat it as failed. It stays in doubt.
            problem = f"The effect {call.key!r} ran, but its result cannot be kept: {error}{advice}"
            raise Halt(StateError(problem)) from None
        is_free_to_repeat = call.read_only and usage is None  # a model's reply has been paid for
        await self._flush(self._session.flush_soon if is_free_to_repeat else self._session.flush)
        return result

    def _flush(self, flush: Callable[[], Awaitable[None]]) -> Awaitable[None]:
        return _flush_in_race(flush, self._racing) if self._racing else flush()

    def _let_go(self) -> None:
        """After a try, however it ended: let races go on, and have the rules know of a suspect."""
        call, session = self._call, self._session
        for contender in self._racing:
            contender.writes.discard(self)
            contender.changed.set()
        effect = self._attempt.step.activity.effect(call.key, call.digest)
        if effect and effect.is_suspect:
            session.record.suspects.add(effect)  # the journal does not show a cancellation
            session.objects[effect] = call.objects


async def _flush_in_race(flush: Callable[[], Awaitable[None]], racing: list[Contender]) -> None:
    with moving(racing):
        await flush()


def _on_copies(session: Session, key: str, mutable: Mutable) -> Function:
    """`session.invoke` on copies of the `mutable` arguments. It ends the run if one is edited."""

    async def invoke(fn: Function, /, *args: Any, **kwargs: Any) -> Any:
        args, kwargs = copied(args, kwargs, mutable)
        value = await session.invoke(fn, *args, **kwargs)
        if name := edited(args, kwargs, mutable):
            problem = (
                f"The effect {key!r} edited its argument {name}. Only its result is journaled, so "
                "the edit would be lost on resuming. Have it return the new value, or edit a copy."
            )
            raise Halt(StateError(problem))
        return value

    return invoke


def _usage(value: Any) -> Usage | None:
    return value if isinstance(value, Usage) else None


class CutOffError(Exception):
    """A cancel stopped a call, or a run that was started in one. `so_far` is what it had produced."""

    def __init__(self, so_far: str = "", reason: str = "the run was cancelled") -> None:
        super().__init__(reason)
        self.so_far = so_far


async def until_cancelled(
    session: Session, fn: Callable[[], Awaitable[Any]], so_far: Callable[[], str]
) -> Any:
    """The result of `fn`, or `CutOffError`. A short call costs only a timer."""
    watchers: list[asyncio.Task[None]] = []

    async def watch() -> None:
        with suppress(StoreError):  # the call's result will meet it too
            while not await session.is_cancelled():
                await asyncio.sleep(_LOOK_SECONDS)
            cut.reschedule(0)

    loop = asyncio.get_running_loop()
    timer = loop.call_later(_LOOK_SECONDS, lambda: watchers.append(loop.create_task(watch())))
    try:
        async with asyncio.timeout(None) as cut:
            return await fn()
    except TimeoutError:
        if cut.expired():
            raise CutOffError(so_far()) from None
        raise
    finally:
        timer.cancel()
        for watcher in watchers:
            watcher.cancel()
