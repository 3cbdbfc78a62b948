"""One request on its way to a reply, through a server's refusals and passing failures."""

import asyncio
import time
from collections.abc import AsyncIterator
from contextlib import aclosing, suppress
from dataclasses import replace

from tenacity import Retrying

from agentgraph.models.base import OnText, Reply, Request
from agentgraph.models.errors import RequestError, timed_out
from agentgraph.models.quirks import suspected_quirks
from agentgraph.models.request import RequestWriter
from agentgraph.models.response import Reader
from agentgraph.models.retry import send_with_retries
from agentgraph.models.transport import Connection

_DRAIN_SECONDS = 0.5


class Exchange:
    """Afterwards, `writer` respects each quirk that the server showed, and `reader` is the last."""

    reader: Reader

    def __init__(
        self,
        connection: Connection,
        writer: RequestWriter,
        reader_type: type[Reader],
        request: Request,
        on_text: OnText | None,
        stream: bool,
    ) -> None:
        self.writer = writer
        self._connection = connection
        self._reader_type = reader_type
        self._request = request
        self._on_text = on_text
        self._stream = stream and connection.can_stream
        self._written = writer.write(request, self._stream)
        self._may_repeat = True
        self._retry_after = 0.0

    async def run(self, policy: Retrying | None) -> Reply:
        """The reply, or the `ModelError` of the last attempt."""
        return await send_with_retries(
            policy, self._attempt, lambda: self._may_repeat, lambda: self._retry_after
        )

    async def _attempt(self) -> Reply:
        while True:
            reader = self.reader = self._reader_type(self.writer.producer, self._on_text)
            try:
                return await self._receive(reader)
            except RequestError as caught:
                failure = caught
            finally:
                self._may_repeat = not reader.delivered_text
            if reply := reader.salvage(failure, self._request):
                return reply
            if not (self._may_repeat and self._adapt(failure)):
                self._retry_after = failure.retry_after
                # Raised outside the handler, so that no exception with a key in it is chained.
                raise failure.to_error(self._connection.address, self._connection.key_fix)

    async def _receive(self, reader: Reader) -> Reply:
        progressed_at = time.monotonic()
        async with aclosing(self._connection.post(self._written.body, self._stream)) as pieces:
            async for piece in pieces:
                has_progressed = reader.feed(piece)
                if reader.done:
                    await _drain(pieces)
                    break
                if has_progressed:
                    progressed_at = time.monotonic()
                elif time.monotonic() - progressed_at > self._connection.timeout:
                    raise timed_out()  # to the HTTP client, a keep-alive is not silence
        reply = reader.close()
        if reader.is_bound and (echo := reply.message.echo):
            echo = replace(echo, prefix=self._written.prefix(), hint=self._written.hint)
            return replace(reply, message=replace(reply.message, echo=echo))
        return reply

    def _adapt(self, failure: RequestError) -> bool:
        """Write the request another way, if the failure names a quirk that changes it."""
        for quirk in suspected_quirks(failure):
            writer = self.writer.with_quirk(quirk, self._request)
            written = writer.write(self._request, self._stream)
            if written.body != self._written.body:
                self.writer, self._written = writer, written
                return True
        return False


async def _drain(pieces: AsyncIterator[bytes]) -> None:
    """Read to the end so that the connection can be reused, unless the server holds it open."""
    with suppress(RequestError, TimeoutError):
        async with asyncio.timeout(_DRAIN_SECONDS):
            async for _ in pieces:
                pass
