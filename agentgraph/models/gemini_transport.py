"""Connections by the google-genai SDK. Importing this module loads it."""

import asyncio
import json
import re
from collections.abc import AsyncIterator
from contextlib import aclosing
from functools import partial
from typing import Any, cast

import httpx2
from google import genai
from google.genai import errors, types

from agentgraph.errors import ModelError
from agentgraph.models.errors import RequestError, http_failure, malformed
from agentgraph.models.json_values import to_text
from agentgraph.models.settings import Endpoint
from agentgraph.models.transport import NO_KEY, Connection, Pieces, ToEndpoint, tls_context
from agentgraph.support.server_secrets import hide_in_request

_VERSION = re.compile(r"(.*?)(?:/(v1(?:alpha|beta)?))?/*")
_NO_FUNCTION_CALLING = types.AutomaticFunctionCallingConfig(disable=True)


def connect(target: object, client_url: str, name: str, timeout: float | None) -> Connection:
    """The connection to the model `name` at an `Endpoint`, or through a ready-made client."""
    if isinstance(target, Endpoint):
        return ToEndpoint(target, timeout, partial(_ask, target, name))
    if isinstance(target, genai.Client):
        return _ThroughClient(target, client_url, name, timeout)
    raise ModelError(f"client is a {type(target).__name__}. Pass a google.genai.Client(...).")


async def _ask(endpoint: Endpoint, name: str, http: httpx2.AsyncClient, stream: bool) -> None:
    parts = _VERSION.fullmatch(endpoint.url)
    assert parts
    options = types.HttpOptions(
        base_url=parts[1],
        api_version=parts[2],
        httpx_async_client=http,
        client_args={"verify": tls_context()},  # or it loads the certificates again
    )
    with genai.Client(
        vertexai=False, api_key=endpoint.key or NO_KEY, http_options=options
    ) as client:
        config = types.GenerateContentConfig(automatic_function_calling=_NO_FUNCTION_CALLING)
        async for _ in _responses(client, name, config, stream):
            pass


async def _responses(
    client: genai.Client, name: str, config: types.GenerateContentConfig, stream: bool
) -> AsyncIterator[types.GenerateContentResponse]:
    models = client.aio.models
    if not stream:
        yield await models.generate_content(model=name, contents="-", config=config)
        return
    chunks = await models.generate_content_stream(model=name, contents="-", config=config)
    async with aclosing(cast(Any, chunks)):
        async for chunk in chunks:
            yield chunk


class _ThroughClient(Connection):
    """A user's own client sends every request, since it may fetch a token for each."""

    def __init__(self, client: genai.Client, url: str, name: str, timeout: float | None) -> None:
        super().__init__(url, timeout, "Check the client's credentials.")
        self._client, self._name = client, name

    async def _send(self, body: bytes, stream: bool) -> Pieces:
        return self._events(body, stream)

    async def _events(self, body: bytes, stream: bool) -> Pieces:
        # The SDK has no call that takes a body, but this option replaces what it would write.
        options = types.HttpOptions(
            extra_body=json.loads(body), retry_options=types.HttpRetryOptions(attempts=1)
        )
        config = types.GenerateContentConfig(
            http_options=options, automatic_function_calling=_NO_FUNCTION_CALLING
        )
        try:
            async with aclosing(
                cast(Any, _responses(self._client, self._name, config, stream))
            ) as each:
                while response := await asyncio.wait_for(anext(each, None), self.timeout):
                    text = response.model_dump_json(by_alias=True, exclude_none=True)
                    yield b"data: %b\n\n" % text.encode()
        except errors.APIError as error:
            if request := getattr(error.response, "request", None):
                # Only a request shows where the client sends, and which key a server could echo.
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
