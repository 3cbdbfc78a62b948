"""Sending a body to a server. Importing this module loads the HTTP client."""

import asyncio
import atexit
import inspect
import json
import os
from abc import ABC, abstractmethod
from collections.abc import AsyncGenerator, Awaitable, Callable, Generator, Iterator
from contextlib import aclosing, closing, contextmanager, suppress
from functools import cache, partial
from types import ModuleType
from typing import Any

import httpx2

from agentgraph.errors import ModelError
from agentgraph.models.errors import RequestError, http_failure, timed_out
from agentgraph.models.json_values import Json, parse_object
from agentgraph.models.settings import Endpoint, address, from_environment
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


def connect(sdk: ModuleType, target: object, path: str, timeout: float | None) -> Connection:
    """The connection to `path` at an `Endpoint`, or through a ready-made client of `sdk`."""
    if isinstance(target, Endpoint):
        return ToEndpoint(target, timeout, partial(_ask, sdk, target, path))
    # The clients for clouds have no public base class in common with the plain ones.
    if any(cls.__module__.partition(".")[0] == sdk.__name__ for cls in type(target).__mro__):
        return _ThroughClient(sdk, target, path, timeout)
    raise ModelError(
        f"client is a {type(target).__name__}. Pass a client of the {sdk.__name__} SDK."
    )


async def _ask(
    sdk: ModuleType, endpoint: Endpoint, path: str, http: httpx2.AsyncClient, stream: bool
) -> None:
    key = endpoint.key or NO_KEY
    client = sdk.AsyncClient(base_url=endpoint.url, api_key=key, http_client=http)
    headers: dict[str, object] = {}
    if not endpoint.trusted:
        # The SDK takes these from the environment, whichever server it talks to.
        custom = from_environment(f"{sdk.__name__.upper()}_CUSTOM_HEADERS").split("\n")
        names = ["OpenAI-Organization", "OpenAI-Project", *(h.partition(":")[0] for h in custom)]
        headers = {
            n.strip(): sdk.omit for n in names if n.strip().lower() not in ("", "authorization")
        }
        headers["Authorization"] = f"Bearer {key}"
    await client.post(path, cast_to=httpx2.Response, body={}, options={"headers": headers})


class _ThroughClient(Connection):
    """A user's own SDK client builds every request, since it may fetch a token for each."""

    def __init__(self, sdk: ModuleType, client: Any, path: str, timeout: float | None) -> None:
        own_timeout = getattr(client.timeout, "read", client.timeout)
        fix = "Check the client's credentials."
        super().__init__(str(client.base_url), timeout or own_timeout, fix)
        self._sdk, self._client, self._path = sdk, client, path
        self._is_async = inspect.iscoroutinefunction(client.post)
        # Bedrock's own API streams in a binary format.
        self.can_stream = not any(c.__name__.endswith("Bedrock") for c in type(client).__mro__)
        self._options: dict[str, Any] = {"max_retries": 0}
        if timeout is not None:
            self._options["timeout"] = timeout
        if self._is_async:
            # A connection works only in the loop that opened it, so none may stay in its pool.
            self._options["headers"] = {"Connection": "close"}

    async def _send(self, body: bytes, stream: bool) -> Pieces:
        # As fields, because a cloud's client routes by their model.
        send = partial(
            self._client.post,
            self._path,
            cast_to=httpx2.Response,
            body=json.loads(body),
            options=dict(self._options),
            stream=True,
        )
        if not self._is_async:
            return pieces_in_threads(self._failures()(send))
        with self._failures():
            return pieces_of(await send())

    @contextmanager
    def _failures(self) -> Iterator[None]:
        try:
            yield
        except self._sdk.APIStatusError as error:
            # The SDK leaves the body of some errors unread.
            text = "" if error.body is None else error.response.text
            raise http_failure(error.status_code, error.response.headers, text) from None
        except self._sdk.APIConnectionError as error:
            raise network_failure(error.__cause__ or error) from None
        except Exception as error:  # as from a library that fetches credentials
            raise RequestError("could not be asked", str(error), self.key_fix) from None
        finally:
            self._hide_credentials()  # only now, since it may have fetched its key

    def _hide_credentials(self) -> None:
        """Whatever a request is signed with, the server may echo it."""
        keys = {
            n: getattr(self._client, n, None) for n in ("api_key", "auth_token", "access_token")
        }
        named = {**self._client.default_headers, **keys}
        hide_in_request(
            str(self._client.base_url), {n: v for n, v in named.items() if isinstance(v, str)}
        )


# Loading the certificates takes tens of milliseconds, too long to repeat for each loop.
tls_context = cache(httpx2.create_ssl_context)
_LIMITS = httpx2.Limits(max_connections=1000, max_keepalive_connections=100)


class Pool:
    """The HTTP client of one loop."""

    def __init__(self) -> None:
        self.http = httpx2.AsyncClient(verify=tls_context(), limits=_LIMITS)
        self.process = os.getpid()
        self.lifetime = self._live()

    async def _live(self) -> AsyncGenerator[None, None]:
        # A loop has no hook for its shutdown, except that it closes its open generators.
        loop = asyncio.get_running_loop()
        try:
            yield
        finally:
            _pools.pop(loop, None)
            await self.http.aclose()


_pools: dict[asyncio.AbstractEventLoop, Pool] = {}


async def current_pool() -> httpx2.AsyncClient:
    """The HTTP client of the running loop."""
    loop = asyncio.get_running_loop()
    pool = _pools.get(loop)
    if pool is None:
        # A loop that was closed without a shutdown leaves its sockets to the garbage collector.
        for other in list(_pools):
            if other.is_closed():
                _pools.pop(other, None)
        pool = _pools[loop] = Pool()
        await anext(pool.lifetime)
    return pool.http


@atexit.register
def _close_idle_pools() -> None:
    for loop, pool in list(_pools.items()):
        # The sockets that a forked process inherits are still its parent's.
        if pool.process == os.getpid() and not loop.is_closed() and not loop.is_running():
            loop.run_until_complete(pool.lifetime.aclose())
