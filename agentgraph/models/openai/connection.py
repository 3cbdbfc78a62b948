"""Sending a body through the openai SDK. Importing this module loads the SDK."""

import asyncio
import json
from abc import ABC, abstractmethod
from collections.abc import AsyncGenerator, Callable, Generator
from contextlib import aclosing, closing
from functools import partial
from typing import Any

import httpx2
import openai
from openai._base_client import AsyncHttpxClientWrapper

from agentgraph.errors import ModelError
from agentgraph.models.openai.endpoint import Endpoint, address
from agentgraph.models.openai.failures import RequestError, http_failure
from agentgraph.models.openai.pools import current_pool
from agentgraph.models.settings import from_environment
from agentgraph.support.server_secrets import hide_in_request

SdkClient = openai.OpenAI | openai.AsyncOpenAI
_NO_WAY_THERE = (
    httpx2.ConnectError,
    httpx2.ProxyError,
    httpx2.TooManyRedirects,
    httpx2.UnsupportedProtocol,
)
_UNREACHABLE = "Check the base URL, the network, and that the server is running."


class Connection(ABC):
    """The way to one path of one server, from any event loop. `key_fix` follows a refused key."""

    def __init__(self, url: str, path: str, timeout: float | None, key_fix: str) -> None:
        self.address = address(url)
        self.key_fix = key_fix
        self._path = path
        self._options: openai.RequestOptions = {"max_retries": 0}
        if timeout is not None:
            self._options["timeout"] = timeout

    async def post(self, body: bytes) -> AsyncGenerator[bytes, None]:
        """The response's body in pieces as they arrive, or a `RequestError`."""
        try:
            async with aclosing(await self._send(body)) as pieces:
                async for piece in pieces:
                    yield piece
        except openai.APIStatusError as error:
            # The SDK leaves the body of some errors unread.
            text = "" if error.body is None else error.response.text
            raise http_failure(error.status_code, error.response.headers, text) from None
        except openai.OpenAIError as error:
            if isinstance(error, openai.APIConnectionError):
                raise _network_failure(error.__cause__ or error) from None
            raise RequestError("could not be asked", str(error)) from None
        except (httpx2.HTTPError, OSError, ExceptionGroup) as error:
            raise _network_failure(error) from None

    @abstractmethod
    async def _send(self, body: bytes) -> AsyncGenerator[bytes, None]: ...

    def _through_sdk(self, client: SdkClient, **payload: Any) -> Any:
        return client.post(
            self._path, cast_to=httpx2.Response, options=self._options, stream=True, **payload
        )


class _ToEndpoint(Connection):
    """The SDK builds the first request. The rest differ only in their body, so they copy it."""

    def __init__(self, endpoint: Endpoint, path: str, timeout: float | None) -> None:
        fix = "Pass api_key: OPENAI_API_KEY is not sent to this server."
        super().__init__(
            endpoint.url, path, timeout, f"Check {endpoint.key_source}." if endpoint.key else fix
        )
        try:
            httpx2.URL(endpoint.url)
        except httpx2.InvalidURL as error:
            raise ModelError(f"{self.address} is not an HTTP address: {error}") from None
        self._endpoint = endpoint
        self._options["headers"] = _headers(endpoint)
        self._like_the_first: Callable[..., httpx2.Request] | None = None

    async def _send(self, body: bytes) -> AsyncGenerator[bytes, None]:
        http = (await current_pool()).http
        if self._like_the_first is None:
            # Given no key, the SDK would take the environment's.
            url, key = self._endpoint.url, self._endpoint.key or "unused"
            client = openai.AsyncOpenAI(base_url=url, api_key=key, http_client=http)
            _hide_credentials(client)
            response = await self._through_sdk(client, content=body)
            own_cookie = self._endpoint.trusted and "cookie" in map(
                str.lower, client.default_headers
            )
            self._like_the_first = _template([*response.history, response][0].request, own_cookie)
            return _pieces(response)
        request = self._like_the_first(content=body, cookies=http.cookies)
        response = await http.send(request, stream=True)
        if not response.is_success:
            text = b"".join([piece async for piece in _pieces(response)]).decode(errors="replace")
            raise http_failure(response.status_code, response.headers, text)
        return _pieces(response)


class _ThroughClient(Connection):
    """A user's own SDK client builds every request, since it may fetch a token for each."""

    def __init__(self, client: SdkClient, path: str, timeout: float | None) -> None:
        super().__init__(str(client.base_url), path, timeout, "Check the client's credentials.")
        self._client = client
        if isinstance(client, openai.AsyncOpenAI) and _has_own_transport(client):
            # Its pool cannot be copied for each loop, so nothing may stay in it.
            self._options["headers"] = {"Connection": "close"}

    async def _send(self, body: bytes) -> AsyncGenerator[bytes, None]:
        client, fields = self._client, json.loads(body)  # Azure's client routes by their model.
        if isinstance(client, openai.OpenAI):
            return _pieces_in_threads(partial(self._send_blocking, client, fields))
        if not _has_own_transport(client):
            pool = await current_pool()
            if self not in pool.clients:
                pool.clients[self] = client.copy(http_client=pool.http)
            client = pool.clients[self]
        try:
            return _pieces(await self._through_sdk(client, body=fields))
        finally:
            _hide_credentials(client)  # only now, since it may have fetched its key

    def _send_blocking(self, client: openai.OpenAI, fields: Any) -> Any:
        try:
            return self._through_sdk(client, body=fields)
        finally:
            _hide_credentials(client)


def connect(target: Endpoint | SdkClient, path: str, timeout: float | None) -> Connection:
    """The connection to `path` on a server, or through a ready-made client."""
    if isinstance(target, Endpoint):
        return _ToEndpoint(target, path, timeout)
    if isinstance(target, SdkClient):
        return _ThroughClient(target, path, timeout)
    raise ModelError(
        f"client is a {type(target).__name__}. "
        "Pass a client of the openai SDK, such as openai.AsyncAzureOpenAI(...)."
    )


def _network_failure(error: BaseException) -> RequestError:
    if isinstance(error, httpx2.TimeoutException):
        return RequestError(
            "did not answer in time", fix="Try again, or raise timeout.", retryable=True
        )
    if isinstance(error, ExceptionGroup):  # from connecting, as to a redirect's impossible port
        return RequestError("could not be reached", str(error.exceptions[0]), _UNREACHABLE)
    if isinstance(error, _NO_WAY_THERE):
        return RequestError("could not be reached", str(error), _UNREACHABLE, retryable=True)
    return RequestError("dropped the connection", str(error), retryable=True)


def _hide_credentials(client: SdkClient) -> None:
    """Whatever a request is signed with, the server may echo it."""
    headers = {name: text for name, text in client.default_headers.items() if isinstance(text, str)}
    hide_in_request(str(client.base_url), headers | {"api_key": client.api_key})


def _template(first: httpx2.Request, own_cookie: bool) -> Callable[..., httpx2.Request]:
    # Left out are the length, the SDK's description of this machine, and a server's cookies.
    left_out = (b"content-length", b"x-stainless-", *([] if own_cookie else [b"cookie"]))
    headers = [
        (name, value) for name, value in first.headers.raw if not name.lower().startswith(left_out)
    ]
    return partial(httpx2.Request, "POST", first.url, headers=headers, extensions=first.extensions)


def _has_own_transport(client: openai.AsyncOpenAI) -> bool:
    """Whether the client was given an `http_client`, whose proxy or certificates must be kept."""
    return not isinstance(client._client, AsyncHttpxClientWrapper)


def _headers(endpoint: Endpoint) -> dict[str, str | openai.Omit]:
    """Overrides for what the SDK takes from the environment, whichever server it talks to."""
    if endpoint.trusted:
        return {}
    custom = (line.partition(":") for line in from_environment("OPENAI_CUSTOM_HEADERS").split("\n"))
    names = ["OpenAI-Organization", "OpenAI-Project", *(name.strip() for name, _, _ in custom)]
    return {
        **{name: openai.omit for name in names if name and name.lower() != "authorization"},
        "Authorization": f"Bearer {endpoint.key}" if endpoint.key else openai.omit,
    }


async def _pieces(response: httpx2.Response) -> AsyncGenerator[bytes, None]:
    try:
        async with aclosing(response.aiter_bytes()) as pieces:
            async for piece in pieces:
                yield piece
    finally:
        await response.aclose()


async def _pieces_in_threads(send: Callable[[], httpx2.Response]) -> AsyncGenerator[bytes, None]:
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
