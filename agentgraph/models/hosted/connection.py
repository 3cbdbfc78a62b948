"""Sending a body to a server. Importing this module loads the HTTP client."""

import asyncio
from abc import ABC, abstractmethod
from collections.abc import AsyncGenerator, Awaitable, Callable, Generator
from contextlib import aclosing, closing, suppress

import httpx2

from agentgraph.errors import ModelError
from agentgraph.models.hosted.endpoint import Endpoint, address
from agentgraph.models.hosted.failures import RequestError, http_failure, timed_out
from agentgraph.models.hosted.pools import current_pool
from agentgraph.models.hosted.wire import Json, parse_object
from agentgraph.support.server_secrets import hide_in_request

DEFAULT_TIMEOUT = 600.0
# Given no key, an SDK would take the environment's. A header that holds this one is not sent.
NO_KEY = "agentgraph-has-no-key"
Pieces = AsyncGenerator[bytes, None]
# Has an SDK send one request, streamed or not, through the HTTP client that it is given.
AskSdk = Callable[[httpx2.AsyncClient, bool], Awaitable[object]]
_NO_WAY_THERE = (
    httpx2.ConnectError,
    httpx2.ProxyError,
    httpx2.TooManyRedirects,
    httpx2.UnsupportedProtocol,
)
_UNREACHABLE = "Check the base URL, the network, and that the server is running."
# The length, what HTTP/1.1 implies, and what the SDK says of this machine and of its own retries.
_NOT_COPIED = ("content-length", "connection", "x-stainless-")


class Connection(ABC):
    """The way to one model of one server, from any event loop. `key_fix` follows a refused key."""

    can_stream = True

    def __init__(self, url: str, timeout: float | None, key_fix: str) -> None:
        self.address = address(url)
        self.timeout = timeout or DEFAULT_TIMEOUT
        self.key_fix = key_fix

    async def post(self, body: bytes, stream: bool) -> Pieces:
        """The response's body in pieces as they arrive, or a `RequestError`."""
        try:
            async with aclosing(await self._send(body, stream)) as pieces:
                async for piece in pieces:
                    yield piece
        except (httpx2.HTTPError, OSError, ExceptionGroup) as error:
            raise network_failure(error) from None

    async def look_up(self, path: str) -> Json:
        """What the server has at `path`, beside its /v1. Empty if it will not say."""
        return {}

    @abstractmethod
    async def _send(self, body: bytes, stream: bool) -> Pieces: ...


class ToEndpoint(Connection):
    """The SDK builds one request, which is not sent. Each real one is a copy with another body."""

    def __init__(self, endpoint: Endpoint, timeout: float | None, ask_sdk: AskSdk) -> None:
        fix = f"Pass api_key: {endpoint.provider.keys[0]} is not sent to this server."
        super().__init__(
            endpoint.url, timeout, f"Check {endpoint.key_source}." if endpoint.key else fix
        )
        try:
            httpx2.URL(endpoint.url)
        except httpx2.InvalidURL as error:
            raise ModelError(f"{self.address} is not an HTTP address: {error}") from None
        self._endpoint = endpoint
        self._ask_sdk = ask_sdk
        self._extensions = {"timeout": httpx2.Timeout(self.timeout, connect=timeout or 5).as_dict()}
        self._templates: dict[bool, tuple[httpx2.URL, httpx2.Headers]] = {}

    async def _send(self, body: bytes, stream: bool) -> Pieces:
        url, headers = self._templates.get(stream) or await self._template(stream)
        http = await current_pool()
        request = httpx2.Request(
            "POST",
            url,
            headers=headers,
            content=body,
            cookies=http.cookies,
            extensions=self._extensions,
        )
        follow = self._endpoint.provider.follows_redirects
        response = await http.send(request, stream=True, follow_redirects=follow)
        if not response.is_success:
            text = b"".join([piece async for piece in pieces_of(response)]).decode(errors="replace")
            raise http_failure(response.status_code, response.headers, text)
        return pieces_of(response)

    async def look_up(self, path: str) -> Json:
        url = self._endpoint.url.rstrip("/").removesuffix("/v1") + path
        _, headers = await self._template(False)
        with suppress(httpx2.HTTPError):
            response = await (await current_pool()).get(url, headers=headers, timeout=5)
            return parse_object(response.text) or {}
        return {}

    async def _template(self, stream: bool) -> tuple[httpx2.URL, httpx2.Headers]:
        if stream in self._templates:
            return self._templates[stream]
        built: list[httpx2.Request] = []

        def keep(request: httpx2.Request) -> httpx2.Response:
            built.append(request)
            return httpx2.Response(200, content=b"" if stream else b"{}")

        hide_in_request(self._endpoint.url, {})
        async with httpx2.AsyncClient(transport=httpx2.MockTransport(keep)) as http:
            await self._ask_sdk(http, stream)
        headers = {
            name: value
            for name, value in built[0].headers.items()
            if not name.startswith(_NOT_COPIED) and NO_KEY not in value
        }
        hide_in_request(self._endpoint.url, headers)
        self._templates[stream] = built[0].url, httpx2.Headers(headers)
        return self._templates[stream]


def network_failure(error: BaseException) -> RequestError:
    """The failure for an error of the HTTP client."""
    if isinstance(error, httpx2.TimeoutException | TimeoutError):
        return timed_out()
    if isinstance(error, ExceptionGroup):  # from connecting, as to a redirect's impossible port
        return RequestError("could not be reached", str(error.exceptions[0]), _UNREACHABLE)
    if isinstance(error, _NO_WAY_THERE):
        return RequestError("could not be reached", str(error), _UNREACHABLE, retryable=True)
    return RequestError("dropped the connection", str(error), retryable=True)


async def pieces_of(response: httpx2.Response) -> Pieces:
    """The body of an async client's response."""
    try:
        async with aclosing(response.aiter_bytes()) as pieces:
            async for piece in pieces:
                yield piece
    finally:
        await response.aclose()


async def pieces_in_threads(send: Callable[[], httpx2.Response]) -> Pieces:
    """The body of a sync client's response."""

    def read() -> Generator[bytes, None, None]:
        with closing(send()) as response:
            yield from response.iter_bytes()

    # A thread cannot be cancelled: the response closes when its last user lets go of `pieces`.
    pieces = read()
    try:
        while (piece := await asyncio.to_thread(next, pieces, None)) is not None:
            yield piece
    finally:
        del pieces
