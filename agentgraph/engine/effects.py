"""Effects: journal the intent, make the call, journal the result, and never guess in between."""

from __future__ import annotations

from collections.abc import Awaitable, Callable
from functools import lru_cache
from typing import TYPE_CHECKING, Any, Literal

from pydantic import ConfigDict, create_model

from agentgraph.engine.attempt import Attempt
from agentgraph.engine.hooks import Intent
from agentgraph.engine.masking import arguments_patch, masked
from agentgraph.engine.nesting import refuse_effect
from agentgraph.engine.retries import with_retries
from agentgraph.engine.signals import Halt
from agentgraph.engine.waits import ask
from agentgraph.errors import EffectError, InDoubtError, StateError
from agentgraph.journal.events import EffectFailed, EffectFinished, EffectStarted
from agentgraph.journal.failure import Failure
from agentgraph.journal.steps import Effect
from agentgraph.journal.usage import Usage
from agentgraph.state.codec import Codec

if TYPE_CHECKING:
    from tenacity import BaseRetrying


class EffectCall:
    """One `ctx.effect` in one attempt of a node."""

    def __init__(
        self,
        attempt: Attempt,
        intent: Intent,
        call: Callable[[], Awaitable[Any]],
        retry: BaseRetrying | None,
    ) -> None:
        self.attempt = attempt
        self.execution = attempt.execution
        self.activity = attempt.step.activity
        self.intent = intent
        self.call = call
        self.retry = retry

    async def result(self) -> Any:
        """The recorded outcome if there is one, else that of running it now."""
        while True:
            effect = self.activity.effect(self.intent.key, self.intent.digest)
            if effect and effect.status == "done":
                return self.intent.result.decode(effect.result)
            if effect and effect.error:
                raise effect.error.rebuild()
            if doubt := self._doubt(effect):
                choice = await self._ask_about(*doubt)
                if choice == "fail":
                    raise EffectError(
                        f"The effect {self.intent.key!r} was in doubt, and was given up."
                    )
                if choice != "retry":
                    if effect is None:
                        self._add_start()
                    return await self._finish(choice.result)
            try:
                return await self._run(effect.spent if effect else 0)
            except InDoubtError:
                if self.intent.idempotent:
                    raise

    def _doubt(self, effect: Effect | None) -> tuple[str, dict[str, Any]] | None:
        """Why running now might repeat or defy something, and the call that a person should see."""
        key, idempotent = self.intent.key, self.intent.idempotent
        if not idempotent and (earlier := self._doubtful(effect)):
            story = (
                "already ran with other arguments"
                if earlier.status == "done"
                else "was interrupted and may or may not have taken place"
            )
            return story, {"effect": earlier.name, "arguments": earlier.arguments}
        # An idempotent effect repeats no harm, but may be just what a person has refused.
        is_new = key not in self.activity.effects if idempotent else effect is None
        if is_new and (passed := self.attempt.passed_over(key, answers_only=idempotent)):
            story = (
                f"is new, and the node has passed over {passed}, which it reached before it stopped"
            )
            if (unread := self.attempt.passed_over(key, answers_only=True)) not in (None, passed):
                story += f", and has not read the answer in {unread}"
            arguments = masked(self.intent.arguments, self.execution.secrets)
            return story, {
                "effect": self.intent.name,
                "arguments": arguments,
                "passed_over": passed,
            }
        return None

    def _doubtful(self, effect: Effect | None) -> Effect | None:
        """The earlier call under this key that running now might repeat."""
        if effect:
            return effect if effect.status == "started" else None
        scope, key = self.attempt.scope, self.intent.key
        unsettled = self.execution.writer.record.unsettled
        if earlier := unsettled.get((*scope.route, self.attempt.step.node, key)):
            return earlier
        # A retry may choose other arguments. A node that is merely replayed should not.
        for other in self.activity.effects.get(key, ()):
            if other.status == "done" and other.attempt == self.activity.retries:
                return other
        return None

    async def _ask_about(self, story: str, call: dict[str, Any]) -> Any:
        key = self.intent.key
        retry = "run it" if "passed_over" in call else "run it again"
        prompt = (
            f'The effect {key!r} {story}. Answer "retry" to {retry}, '
            '{"result": ...} to go on with that result, or "fail".'
        )
        # The counts make each doubt a new question, so that one answer never covers two runs.
        about = call | {
            "starts": sum(effect.starts for effect in self.activity.effects.get(key, ())),
            "recoveries": self.activity.recoveries,
        }
        return await ask(
            self.attempt, key, prompt, _choices(self.intent.result), about, in_doubt=key
        )

    async def _run(self, spent: int) -> Any:
        passes = () if self.intent.idempotent else (InDoubtError,)
        try:
            if self.retry is None:
                value = await self._try()
            else:
                value = await with_retries(
                    self.retry, self._try, self._retrying, self.execution, spent, passes
                )
        except Exception as error:
            if not isinstance(error, passes):
                await self._fail(error, retrying=False)
            raise
        return await self._finish(value)

    async def _try(self) -> Any:
        stand_in = self.execution.hooks.stand_in(self.attempt.scope, self.intent)
        if not (stand_in or self.intent.idempotent):
            refuse_effect(self.execution.starter, self.intent.name)
        self._add_start()
        try:
            await self.execution.writer.flush(sync=True)
            self.execution.check()
        except BaseException:
            self.attempt.add(
                EffectFailed(
                    key=self.intent.key, digest=self.intent.digest, error=None, retrying=True
                )
            )
            raise
        return await (self.execution.settle(stand_in()) if stand_in else self.call())

    def _add_start(self) -> None:
        intent = self.intent
        # A side call, such as a critic's, must not come between a conversation's growing prompts.
        scope = self.attempt.scope
        series = f"{len(scope.address)}/{scope.shape.name}/{self.attempt.step.node}/{intent.name}"
        # The record's copy would do, but this one shares its unchanged parts with the new arguments.
        latest = self.execution.latest_arguments
        earlier = latest.get(series) or self.execution.writer.record.arguments.get(series)
        event = EffectStarted(
            key=intent.key,
            digest=intent.digest,
            name=intent.name,
            series=series,
            idempotent=intent.idempotent,
            arguments=arguments_patch(earlier, intent.arguments, self.execution.secrets),
            aside=self.attempt.aside(),
        )
        try:
            self.attempt.add(event)
        except StateError as error:
            raise Halt(error) from None
        latest[series] = intent.arguments

    async def _retrying(self, error: Exception) -> None:
        await self._fail(error, retrying=True)

    async def _fail(self, error: Exception, retrying: bool) -> None:
        key, digest = self.intent.key, self.intent.digest
        self.attempt.add(
            EffectFailed(key=key, digest=digest, error=Failure.of(error), retrying=retrying)
        )
        await self.execution.writer.flush()

    async def _finish(self, value: Any) -> Any:
        key, digest = self.intent.key, self.intent.digest
        try:
            result, data = self.intent.result.settle(value)
            usage = getattr(result, "usage", None)
            usage = usage if isinstance(usage, Usage) else None
            self.attempt.add(EffectFinished(key=key, digest=digest, result=data, usage=usage))
        except StateError as error:
            # It ran, so no handler may treat it as failed. It stays in doubt.
            problem = f"The effect {key!r} ran, but {error} Check its function's return annotation."
            raise Halt(StateError(problem)) from None
        await self.execution.writer.flush()
        return result


@lru_cache(maxsize=128)
def _choices(result: Codec) -> Any:
    accept = create_model(
        "Accept", __config__=ConfigDict(extra="forbid"), result=(result.hint, ...)
    )
    return Literal["retry", "fail"] | accept
