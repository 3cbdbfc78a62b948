"""Sending a body through the openai SDK. Importing this module loads the SDK."""

import asyncio
import json
from collections.abc import AsyncGenerator, Generator
from contextlib import aclosing, closing
from typing import Any

import httpx2
import openai
from openai._base_client import AsyncHttpxClientWrapper

from agentgraph.errors import ModelError
from agentgraph.models.endpoint import Endpoint, address
from agentgraph.models.failures import Failure, http_failure
from agentgraph.models.pools import current_pool
from agentgraph.models.settings import from_environment
from agentgraph.text import register_secret

SdkClient = openai.OpenAI | openai.AsyncOpenAI


class Connection:
    """The way to one server, from any event loop."""

    def __init__(self, target: Endpoint | SdkClient, timeout: float | None) -> None:
        self._target = target
        self._options: openai.RequestOptions = {"max_retries": 0}
        if timeout is not None:
            self._options["timeout"] = timeout
        if isinstance(target, Endpoint):
            self.address = address(target.url)
            self.key_fix = f"Check {target.key_source}."
            if not target.key:
                self.key_fix = "Pass api_key: OPENAI_API_KEY is not sent to this server."
            self._options["headers"] = _headers(target)
            try:
                httpx2.URL(target.url)
            except httpx2.InvalidURL as error:
                raise ModelError(f"{self.address} is not an HTTP address: {error}") from None
        elif isinstance(target, SdkClient):
            self.address = address(str(target.base_url))
            self.key_fix = "Check the client's credentials."
            if isinstance(target, openai.AsyncOpenAI) and _has_own_transport(target):
                # Its pool cannot be copied for each loop, so nothing may stay in it.
                self._options["headers"] = {"Connection": "close"}
        else:
            raise ModelError(
                f"client is a {type(target).__name__}. "
                "Pass a client of the openai SDK, such as openai.AsyncAzureOpenAI(...)."
            )

    async def post(self, path: str, body: bytes) -> AsyncGenerator[bytes, None]:
        """The response's body in pieces as they arrive, or a `Failure`."""
        request: dict[str, Any] = {"cast_to": httpx2.Response, "options": self._options}
        if isinstance(self._target, Endpoint):
            request["content"] = body
        else:
            request["body"] = json.loads(body)  # Azure's client routes by the body's model.
        client = await self._client()
        try:
            if isinstance(client, openai.OpenAI):
                pieces = _post_in_threads(client, path, request)
            else:
                pieces = _post(client, path, request)
            async with aclosing(pieces):
                async for piece in pieces:
                    yield piece
        except openai.APIStatusError as error:
            # The SDK leaves the body of some errors unread.
            text = "" if error.body is None else error.response.text
            raise http_failure(error.status_code, error.response.headers, text) from None
        except (openai.APITimeoutError, httpx2.TimeoutException):
            fix = "Try again, or raise timeout."
            raise Failure("did not answer in time", fix=fix, retryable=True) from None
        except openai.APIConnectionError as error:
            fix = "Check the base URL, the network, and that the server is running."
            cause = str(error.__cause__ or "")
            raise Failure("could not be reached", cause, fix, retryable=True) from None
        except (httpx2.HTTPError, OSError) as error:
            raise Failure("dropped the connection", str(error), retryable=True) from None
        except openai.OpenAIError as error:
            raise Failure("could not be asked", str(error)) from None
        finally:
            if not isinstance(self._target, Endpoint):
                register_secret(client.api_key)  # It may have been fetched for this request.

    async def _client(self) -> SdkClient:
        target = self._target
        if isinstance(target, openai.OpenAI):
            return target
        if isinstance(target, openai.AsyncOpenAI) and _has_own_transport(target):
            return target
        pool = await current_pool()
        if self not in pool.clients:
            if isinstance(target, Endpoint):
                # Given no key, the SDK would take the environment's.
                pool.clients[self] = openai.AsyncOpenAI(
                    base_url=target.url, api_key=target.key or "unused", http_client=pool.http
                )
            else:
                pool.clients[self] = target.copy(http_client=pool.http)
        return pool.clients[self]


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


async def _post(
    client: openai.AsyncOpenAI, path: str, request: dict[str, Any]
) -> AsyncGenerator[bytes, None]:
    response = await client.post(path, stream=True, **request)
    try:
        async with aclosing(response.aiter_bytes()) as pieces:
            async for piece in pieces:
                yield piece
    finally:
        await response.aclose()


async def _post_in_threads(
    client: openai.OpenAI, path: str, request: dict[str, Any]
) -> AsyncGenerator[bytes, None]:
    def read() -> Generator[bytes, None, None]:
        with closing(client.post(path, stream=True, **request)) as response:
            yield from response.iter_bytes()

    # A thread cannot be cancelled: the response closes when its last user lets go of `pieces`.
    pieces = read()
    try:
        while (piece := await asyncio.to_thread(next, pieces, None)) is not None:
            yield piece
    finally:
        del pieces
