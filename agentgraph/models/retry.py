"""Sending one request until it has a reply: again after a passing failure, or in another form."""

import asyncio
import time
from collections.abc import AsyncIterator
from contextlib import aclosing, suppress
from dataclasses import replace

import tenacity

from agentgraph.errors import ModelError
from agentgraph.models.base import OnText, Reply, Request
from agentgraph.models.errors import RequestError, timed_out
from agentgraph.models.quirks import suspected_quirks
from agentgraph.models.request import RequestWriter
from agentgraph.models.response import ResponseReader
from agentgraph.models.transport import Transport
from agentgraph.support.retrying import with_retries

_DEFAULT_POLICY = tenacity.Retrying(
    stop=tenacity.stop_after_attempt(4),
    wait=tenacity.wait_exponential(0.5, max=8) + tenacity.wait_random(0, 0.25),
)
_NO_CONDITION = tenacity.Retrying().retry
_IF_RETRYABLE = tenacity.retry_if_exception(lambda e: isinstance(e, ModelError) and e.retryable)
_DRAIN_SECONDS = 0.5


class Attempts:
    """The attempts to get a reply to one request.

    After `run`, `writer` has the quirks that the server showed, and `reader` has read the reply.
    """

    reader: ResponseReader

    def __init__(
        self,
        transport: Transport,
        writer: RequestWriter,
        reader_type: type[ResponseReader],
        request: Request,
        on_text: OnText | None,
        stream: bool,
    ) -> None:
        self.writer = writer
        self._transport = transport
        self._reader_type = reader_type
        self._request = request
        self._on_text = on_text
        self._stream = stream and transport.can_stream
        self._body = writer.write(request, self._stream)
        self._retry_after = 0.0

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
        )

    async def _attempt(self) -> Reply:
        """Send the request. While a refusal points to a quirk, rewrite it and send it again."""
        while True:
            reader = self.reader = self._reader_type(self.writer.producer, self._on_text)
            try:
                return await self._receive(reader)
            except RequestError as caught:
                failure = caught
            if reply := reader.reply_in(failure, self._request):
                return reply
            if reader.has_streamed or not self._rewrite_after(failure):
                self._retry_after = failure.retry_after
                # Raised outside the handler, so that no exception with a key in it is chained.
                raise failure.to_error(self._transport.address, self._transport.key_fix)

    async def _receive(self, reader: ResponseReader) -> Reply:
        progressed_at = time.monotonic()
        async with aclosing(self._transport.post(self._body.content, self._stream)) as pieces:
            async for piece in pieces:
                has_progressed = reader.feed(piece)
                if reader.done:
                    await _drain(pieces)
                    break
                if has_progressed:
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
            body = writer.write(self._request, self._stream)
            if body.content != self._body.content:
                self.writer, self._body = writer, body
                return True
        return False


async def _drain(pieces: AsyncIterator[bytes]) -> None:
    """Read to the end so that the connection can be reused, unless the server holds it open."""
    with suppress(RequestError, TimeoutError):
        async with asyncio.timeout(_DRAIN_SECONDS):
            async for _ in pieces:
                pass
