"""Sending one request until it has a reply: again after a passing failure, or in another form."""

import asyncio
import json
import time
from collections.abc import AsyncIterator
from contextlib import aclosing, suppress
from dataclasses import replace

import tenacity

from agentgraph.errors import ModelError
from agentgraph.models.aliases import Aliases
from agentgraph.models.base import OnText, Reply, Request
from agentgraph.models.errors import RequestError, timed_out
from agentgraph.models.json_values import to_text
from agentgraph.models.quirks import Quirk, suspected_quirks
from agentgraph.models.request import RequestBody, RequestWriter
from agentgraph.models.response import ResponseReader
from agentgraph.models.throttle import Throttle
from agentgraph.models.transport import Transport
from agentgraph.support.retrying import Wait, with_retries

_DEFAULT_POLICY = tenacity.Retrying(
    stop=tenacity.stop_after_attempt(4),
    wait=tenacity.wait_exponential(0.5, max=8) + tenacity.wait_random(0, 0.25),
)
_NO_CONDITION = tenacity.Retrying().retry
_IF_RETRYABLE = tenacity.retry_if_exception(lambda e: isinstance(e, ModelError) and e.retryable)
_DRAIN_SECONDS = 0.5


class Attempts:
    """The attempts to get a reply to one request, or the next part of a reply that is `paused`.

    After `run`, `writer` has the quirks that the server showed, and `reader` has read the reply.
    """

    reader: ResponseReader

    def __init__(
        self,
        transport: Transport,
        throttle: Throttle,
        writer: RequestWriter,
        reader_type: type[ResponseReader],
        request: Request,
        on_text: OnText | None,
        stream: bool,
        paused: ResponseReader | None,
    ) -> None:
        self.writer = writer
        self._transport = transport
        self._reader_type = reader_type
        self._request = request
        self._on_text = on_text
        self._throttle = throttle
        self._paused = paused
        self._stream = stream and Quirk.NO_STREAMING not in writer.quirks
        self._body, self._aliases = self._write(writer)
        self._retry_after = 0.0
        self._was_limited = False

    async def run(self, policy: tenacity.Retrying | None) -> Reply:
        """Give the reply, or raise the last `ModelError`. `policy` sees those errors alone."""
        first_failure: list[ModelError] = []
        if policy is None:
            # Nearly every request needs no retry, so tenacity is set up only after a failure.
            policy = _DEFAULT_POLICY
            try:
                return await self._attempt()
            except ModelError as error:
                first_failure.append(error)

        async def attempt() -> Reply:
            if first_failure:
                raise first_failure.pop()
            return await self._attempt()

        condition = _IF_RETRYABLE if policy.retry is _NO_CONDITION else policy.retry
        adapted = policy.copy(
            wait=lambda state: max(policy.wait(state), self._retry_after),
            retry=lambda state: bool(state.outcome and state.outcome.failed and condition(state)),
            retry_error_callback=None,
        )
        return await with_retries(
            adapted,
            attempt,
            may_retry=lambda error: isinstance(error, ModelError) and not self.reader.has_streamed,
            sleep=self._sleep,
        )

    async def _sleep(self, seconds: float, wait: Wait) -> None:
        if self._was_limited:
            self._throttle.hold(seconds)
        await wait(seconds)

    def _write(self, writer: RequestWriter) -> tuple[RequestBody, Aliases]:
        aliases = Aliases(self._request, writer.quirks)
        body = writer.write(aliases.request, self._stream)
        if self._paused:
            fields = self._paused.continued(json.loads(body.content))
            body = body._replace(content=to_text(fields).encode())
        return body, aliases

    async def _attempt(self) -> Reply:
        """Send the request. While a refusal points to a quirk, rewrite it and send it again."""
        while True:
            reader = self.reader = self._reader_type(self.writer.producer, self._on_text)
            if self._paused:
                reader.take_over(self._paused)
            try:
                return self._aliases.restored(await self._receive(reader))
            except RequestError as caught:
                failure = caught
            if reply := reader.reply_in(failure, self._request):
                return self._aliases.restored(reply)
            if reader.has_streamed or not self._rewrite_after(failure):
                self._retry_after, self._was_limited = failure.retry_after, failure.status == 429
                # Raised outside the handler, so that no exception with a key in it is chained.
                raise failure.to_error(self._transport.address, self._transport.key_fix)

    async def _receive(self, reader: ResponseReader) -> Reply:
        progressed_at = None  # the wait for its turn does not count
        post = self._transport.post(self._body.content, self._stream)
        async with aclosing(await self._throttle.admit(post, self._was_limited)) as pieces:
            async for piece in pieces:
                has_progressed = reader.feed(piece)
                if reader.done:
                    await _drain(pieces)
                    break
                if has_progressed or progressed_at is None:
                    progressed_at = time.monotonic()
                elif time.monotonic() - progressed_at > self._transport.timeout:
                    raise timed_out()  # to the HTTP client, a keep-alive is not silence
        reply = reader.close()
        if reader.echo_is_bound and (echo := reply.message.echo):
            echo = replace(echo, prefix=self._body.prefix(), hint=self._body.hint)
            return replace(reply, message=replace(reply.message, echo=echo))
        return reply

    def _rewrite_after(self, failure: RequestError) -> bool:
        """Take the first quirk that explains `failure` and changes the body. False if none does."""
        for quirk in suspected_quirks(failure):
            writer = self.writer.with_quirk(quirk, self._request)
            body, aliases = self._write(writer)
            if body.content != self._body.content:
                self.writer, self._body, self._aliases = writer, body, aliases
                return True
        return False


async def _drain(pieces: AsyncIterator[bytes]) -> None:
    """Read to the end so that the connection can be reused, unless the server holds it open."""
    with suppress(RequestError, TimeoutError):
        async with asyncio.timeout(_DRAIN_SECONDS):
            async for _ in pieces:
                pass
