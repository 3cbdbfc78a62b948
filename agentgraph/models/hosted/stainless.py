"""Connections by the openai and anthropic SDKs, which one generator wrote with one interface."""

import inspect
import json
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from types import ModuleType
from typing import Any

import httpx2

from agentgraph.errors import ModelError
from agentgraph.models.hosted.connection import (
    NO_KEY,
    Connection,
    Pieces,
    ToEndpoint,
    network_failure,
    pieces_in_threads,
    pieces_of,
)
from agentgraph.models.hosted.endpoint import Endpoint
from agentgraph.models.hosted.failures import RequestError, http_failure
from agentgraph.models.settings import from_environment
from agentgraph.support.server_secrets import hide_in_request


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
