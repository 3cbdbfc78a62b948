"""Sending a request's body to a server, and giving back the response's bytes as they arrive.

Bodies are written and read by our own code, so an SDK sends them only if it is the user's own client.
Going through one would make a turn about 15% dearer.
Importing this module loads the HTTP client.
"""

import asyncio
import atexit
import inspect
import json
import os
import re
from abc import ABC, abstractmethod
from collections.abc import AsyncGenerator, Callable, Generator, Iterator
from contextlib import aclosing, closing, contextmanager, suppress
from functools import cache, partial
from types import ModuleType
from typing import Any

import httpx2

from agentgraph.errors import ModelError
from agentgraph.models.errors import RequestError, http_failure, malformed, timed_out
from agentgraph.models.json_values import Json, parse_object, to_text
from agentgraph.models.settings import Endpoint, address, from_environment
from agentgraph.models.throttle import Pieces
from agentgraph.support.server_secrets import hide_in_request

_DEFAULT_TIMEOUT = 600.0
_CONNECT_TIMEOUT = 5
_CLIENT_FIX = "Check the client's credentials."
_LIMITS = httpx2.Limits(max_connections=1000, max_keepalive_connections=100)
_NETWORK_ERRORS = (httpx2.HTTPError, OSError, ExceptionGroup)
_UNREACHABLE = (
    httpx2.ConnectError,
    httpx2.ProxyError,
    httpx2.TooManyRedirects,
    httpx2.UnsupportedProtocol,
)
# Loading the certificates takes tens of milliseconds, too long to repeat for each loop.
_tls_context = cache(httpx2.create_ssl_context)


class Transport(ABC):
    """Sends the requests of one model, from any event loop.

    `address` is the server's URL as errors show it. `key_fix` is the advice for a refused key.
    """

    is_bedrock = False

    def __init__(self, url: str, timeout: float | None, key_fix: str = _CLIENT_FIX) -> None:
        self.address, self.key_fix = address(url), key_fix
        self.timeout = timeout or _DEFAULT_TIMEOUT

    async def post(self, body: bytes, stream: bool) -> Pieces:
        """Send `body`, and yield the response's body in pieces. Raises `RequestError`."""
        try:
            async with aclosing(await self._send(body, stream)) as pieces:
                async for piece in pieces:
                    yield piece
        except _NETWORK_ERRORS as error:
            raise _network_failure(error) from None

    async def get(self, path: str) -> Json:
        """The JSON at `path` below the server's root. Empty if it cannot be fetched."""
        return {}

    @abstractmethod
    async def _send(self, body: bytes, stream: bool) -> Pieces: ...


class EndpointTransport(Transport):
    """Sends to an endpoint with the HTTP client itself, which costs a turn less than an SDK does."""

    def __init__(
        self,
        endpoint: Endpoint,
        timeout: float | None,
        url: str,
        stream_url: str,
        headers: dict[str, str],
    ) -> None:
        super().__init__(endpoint.url, timeout, endpoint.key_fix)
        try:
            httpx2.URL(endpoint.url)
        except httpx2.InvalidURL as error:
            raise ModelError(f"{self.address} is not an HTTP address: {error}") from None
        hide_in_request(endpoint.url, headers)
        self._endpoint, self._headers = endpoint, httpx2.Headers(headers)
        self._url, self._stream_url = httpx2.URL(url), httpx2.URL(stream_url)
        self._http_timeout = httpx2.Timeout(self.timeout, connect=timeout or _CONNECT_TIMEOUT)

    async def get(self, path: str) -> Json:
        url = self._endpoint.url.rstrip("/").removesuffix("/v1") + path
        with suppress(httpx2.HTTPError):
            http = (await _current_pool()).http
            response = await http.get(url, headers=self._headers, timeout=_CONNECT_TIMEOUT)
            return parse_object(response.text) or {}
        return {}

    async def _send(self, body: bytes, stream: bool) -> Pieces:
        http, url = (await _current_pool()).http, self._stream_url if stream else self._url
        request = http.build_request(
            "POST", url, headers=self._headers, content=body, timeout=self._http_timeout
        )
        follow = self._endpoint.provider.follows_redirects
        response = await http.send(request, stream=True, follow_redirects=follow)
        if response.is_success:
            return _pieces_of(response)
        text = b"".join([piece async for piece in _pieces_of(response)]).decode(errors="replace")
        raise http_failure(response.status_code, response.headers, text)


def sdk_transport(sdk: ModuleType, target: Any, path: str, timeout: float | None) -> Transport:
    """The transport to an `Endpoint` of openai's or anthropic's kind, or through their client."""
    if not isinstance(target, Endpoint):
        return SdkTransport(sdk, target, path, timeout)
    # The client only names the headers. Given no key, it would take the environment's.
    with httpx2.Client(verify=_tls_context()) as http:
        client = sdk.Client(api_key=target.key or "none", http_client=http)
    left_out = set()
    if not target.trusted:
        # The SDK takes these from the environment, whichever server it talks to.
        custom = from_environment(f"{sdk.__name__.upper()}_CUSTOM_HEADERS").split("\n")
        left_out = {header.partition(":")[0].strip().lower() for header in custom}
        left_out |= {"openai-organization", "openai-project"}
    headers = {"authorization": f"Bearer {target.key}"} if target.key else {}
    for name, value in client.default_headers.items():
        name = name.lower()
        if isinstance(value, str) and name not in left_out and not name.startswith("x-stainless-"):
            headers[name] = value
    url = target.url.rstrip("/") + path
    return EndpointTransport(target, timeout, url, url, headers)


def gemini_transport(endpoint: Endpoint, name: str, timeout: float | None) -> Transport:
    """The transport to the model `name` at a Gemini endpoint."""
    url = endpoint.url.rstrip("/")
    if not re.search("/v1(alpha|beta)?$", url):
        version = from_environment("GOOGLE_GENAI_API_VERSION") or "v1"  # as in the SDK
        url += "/v1beta" if version == "beta" else f"/{version}"
    url += f"/{name}" if name.startswith(("models/", "tunedModels/")) else f"/models/{name}"
    headers = {"Content-Type": "application/json"}
    if endpoint.key:
        headers["x-goog-api-key"] = endpoint.key
    urls = f"{url}:generateContent", f"{url}:streamGenerateContent?alt=sse"
    return EndpointTransport(endpoint, timeout, *urls, headers)


class SdkTransport(Transport):
    """Sends with the user's own openai or anthropic client, which may fetch a token each time."""

    def __init__(self, sdk: ModuleType, target: Any, path: str, timeout: float | None) -> None:
        self._sdk, self._target, self._path = sdk, target, path
        # The clients for clouds have no public base class in common with the plain ones.
        classes = type(target).__mro__
        if not any(cls.__module__.partition(".")[0] == sdk.__name__ for cls in classes):
            raise ModelError(
                f"client is a {type(target).__name__}. Pass a client of the {sdk.__name__} SDK."
            )
        own_timeout = getattr(target.timeout, "read", target.timeout)
        super().__init__(str(target.base_url), timeout or own_timeout)
        self.is_bedrock = any(cls.__name__.endswith("Bedrock") for cls in classes)
        self._is_async = inspect.iscoroutinefunction(target.post)
        self._options: Json = {"max_retries": 0}
        if timeout is not None:
            self._options["timeout"] = timeout
        if self._is_async:
            # A connection works only in the loop that opened it, so none may stay in its pool.
            self._options["headers"] = {"Connection": "close"}

    async def _send(self, body: bytes, stream: bool) -> Pieces:
        # A cloud's client routes by the model in the body, so it needs the body's fields.
        send = partial(
            self._target.post,
            self._path,
            body=json.loads(body),
            options=dict(self._options),
            cast_to=httpx2.Response,
            stream=True,
        )
        if not self._is_async:
            return _pieces_in_threads(self._as_request_errors()(send))
        with self._as_request_errors():
            return _pieces_of(await send())

    @contextmanager
    def _as_request_errors(self) -> Iterator[None]:
        try:
            yield
        except self._sdk.APIStatusError as error:
            # The SDK leaves the body of some errors unread.
            text = "" if error.body is None else error.response.text
            raise http_failure(error.status_code, error.response.headers, text) from None
        except self._sdk.APIConnectionError as error:
            raise _network_failure(error.__cause__ or error) from None
        except Exception as error:
            # As from a library that fetches credentials.
            raise RequestError("could not be asked", str(error), self.key_fix) from None
        finally:
            _hide_credentials(self._target)  # only now, since it may have fetched its key


class GeminiClientTransport(Transport):
    """Sends with the user's own `genai.Client`, which may fetch a token for each request."""

    def __init__(self, client: object, url: str, name: str, timeout: float | None) -> None:
        from google import genai

        if not isinstance(client, genai.Client):
            raise ModelError(
                f"client is a {type(client).__name__}. Pass a google.genai.Client(...)."
            )
        super().__init__(url, timeout)
        self._client, self._name = client, name

    async def _send(self, body: bytes, stream: bool) -> Pieces:
        return self._events(body, stream)

    async def _events(self, body: bytes, stream: bool) -> Pieces:
        """The SDK's parsed responses, written out again as the events of a stream."""
        from google.genai import errors

        try:
            async with aclosing(self._responses(body, stream)) as responses:
                while response := await asyncio.wait_for(anext(responses, None), self.timeout):
                    text = response.model_dump_json(by_alias=True, exclude_none=True)
                    yield b"data: %b\n\n" % text.encode()
        except errors.APIError as error:
            # Only a request shows where the client sends, and which key a server could echo.
            # The SDK sends with aiohttp where that is installed, which has the second name.
            sent = (getattr(error.response, name, None) for name in ("request", "request_info"))
            if request := next(filter(None, sent), None):
                url = httpx2.URL(str(request.url))
                hide_in_request(str(url), request.headers)
                self.address = f"{url.scheme}://{url.netloc.decode()}"
            headers = getattr(error.response, "headers", {})
            raise http_failure(error.code, headers, to_text(error.details)) from None
        except (errors.UnknownApiResponseError, json.JSONDecodeError) as error:
            raise malformed(str(error)) from None
        except (httpx2.HTTPError, OSError):
            raise
        except Exception as error:
            # The client may be built on either of two other HTTP libraries, with their own errors.
            is_network = type(error).__module__.startswith(("httpx", "aiohttp"))
            raise RequestError("could not be asked", str(error), retryable=is_network) from None

    async def _responses(self, body: bytes, stream: bool) -> AsyncGenerator[Any, None]:
        from google.genai import types

        config = types.GenerateContentConfig(
            # `extra_body` replaces what the SDK would write, the placeholder `contents` included.
            http_options=types.HttpOptions(
                extra_body=json.loads(body), retry_options=types.HttpRetryOptions(attempts=1)
            ),
            automatic_function_calling=types.AutomaticFunctionCallingConfig(disable=True),
            automatic_continuation=False,
        )
        models: Any = self._client.aio.models
        if not stream:
            yield await models.generate_content(model=self._name, contents="-", config=config)
            return
        chunks = await models.generate_content_stream(model=self._name, contents="-", config=config)
        async with aclosing(chunks):
            async for chunk in chunks:
                yield chunk


def _hide_credentials(client: Any) -> None:
    """Register what an SDK client signs its requests with, since a server may echo it."""
    keys = {name: getattr(client, name, None) for name in ("api_key", "auth_token", "access_token")}
    named = {**client.default_headers, **keys}
    hide_in_request(str(client.base_url), {n: v for n, v in named.items() if isinstance(v, str)})


def _network_failure(error: BaseException) -> RequestError:
    """The `RequestError` for an error of the HTTP client."""
    fix = "Check the base URL, the network, and that the server is running."
    if isinstance(error, httpx2.TimeoutException | TimeoutError):
        return timed_out()
    if isinstance(error, ExceptionGroup):  # from connecting, as to a redirect's impossible port
        return RequestError("could not be reached", str(error.exceptions[0]), fix)
    if isinstance(error, _UNREACHABLE):
        return RequestError("could not be reached", str(error), fix, retryable=True)
    return RequestError("dropped the connection", str(error), retryable=True)


async def _pieces_of(response: httpx2.Response) -> Pieces:
    """The body of an async client's response."""
    try:
        async with aclosing(response.aiter_bytes()) as pieces:
            async for piece in pieces:
                yield piece
    finally:
        await response.aclose()


async def _pieces_in_threads(send: Callable[[], httpx2.Response]) -> Pieces:
    """The body of a sync client's response, read without blocking the loop."""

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


class _Pool:
    """The connections of one event loop, shared by all models and closed with that loop.

    A connection works only in the loop that opened it, and only that loop can close it.
    """

    def __init__(self) -> None:
        self.http = httpx2.AsyncClient(verify=_tls_context(), limits=_LIMITS)
        del self.http.headers["Connection"]  # HTTP/1.1 implies it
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


_pools: dict[asyncio.AbstractEventLoop, _Pool] = {}


async def _current_pool() -> _Pool:
    loop = asyncio.get_running_loop()
    pool = _pools.get(loop)
    if pool is None:
        # A loop that was closed without a shutdown leaves its sockets to the garbage collector.
        for other in list(_pools):
            if other.is_closed():
                _pools.pop(other, None)
        pool = _pools[loop] = _Pool()
        await anext(pool.lifetime)
    return pool


@atexit.register
def _close_idle_pools() -> None:
    for loop, pool in list(_pools.items()):
        # The sockets that a forked process inherits are still its parent's.
        if pool.process == os.getpid() and not loop.is_closed() and not loop.is_running():
            loop.run_until_complete(pool.lifetime.aclose())
