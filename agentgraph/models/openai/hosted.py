"""The options and the lifecycle that both OpenAI providers share."""

import json
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, ClassVar
from urllib.parse import urlsplit

from agentgraph.errors import ModelError
from agentgraph.models.base import OnText, Reply, Request
from agentgraph.models.openai.endpoint import address, check_url, configured_url, find_endpoint
from agentgraph.models.openai.quirks import known_quirks
from agentgraph.models.openai.reader import Reader
from agentgraph.models.openai.writer import Options, RequestWriter
from agentgraph.support.secrets import register_secret

if TYPE_CHECKING:
    from openai import AsyncOpenAI, OpenAI
    from tenacity import Retrying

    from agentgraph.models.openai.connection import Connection

DEFAULT_NAME = "gpt-4.1-mini"


class HostedModel:
    """A model behind an HTTP API. It can be shared by any number of threads and event loops."""

    _writer_type: ClassVar[type[RequestWriter]]
    _reader_type: ClassVar[type[Reader]]

    def __init__(
        self,
        name: str = DEFAULT_NAME,
        *,
        base_url: str | None = None,
        api_key: str | None = None,
        client: "AsyncOpenAI | OpenAI | None" = None,
        retry: "Retrying | None" = None,
        temperature: float | None = None,
        max_tokens: int | None = None,
        seed: int | None = None,
        reasoning_effort: str | None = None,
        timeout: float | None = None,
        extra_body: Mapping[str, Any] | None = None,
    ) -> None:
        """Check the options. Keys are looked up, and the SDK is loaded, at the first request.

        A `base_url` gets only `api_key`, never `OPENAI_API_KEY`. A ready-made SDK `client`
        replaces both. `timeout` is how many seconds the server may stay silent. `extra_body`
        is merged into every request.
        """
        if not isinstance(name, str) or not name.strip():
            raise ModelError(f"A model needs a name, such as {DEFAULT_NAME!r}.")
        if client is not None and (base_url is not None or api_key is not None):
            raise ModelError("A client has its own base_url and api_key. Pass it without them.")
        if base_url is not None:
            check_url(base_url, "base_url")
        if api_key is not None:
            api_key = api_key.strip()
            register_secret(api_key)
        if retry is not None:
            from agentgraph.models.openai.retry import check_policy

            check_policy(retry)
        for option, value in (("max_tokens", max_tokens), ("timeout", timeout)):
            if value is not None and not value > 0:
                raise ModelError(f"{option} is {value}. Make it positive, or leave it out.")
        extra = _json_copy(extra_body or {})
        self._options = Options(name, temperature, max_tokens, seed, reasoning_effort, extra)
        self._base_url = base_url
        self._api_key = api_key
        self._client = client
        self._retry = retry
        self._timeout = timeout
        self._link: tuple[Connection, RequestWriter] | None = None

    @property
    def name(self) -> str:
        """The model's name on its server."""
        return self._options.name

    @property
    def host(self) -> str:
        """The host that its requests go to."""
        url = self._client.base_url if self._client else self._base_url or configured_url()
        return urlsplit(str(url)).hostname or ""

    def __repr__(self) -> str:
        where = f", base_url={address(self._base_url)!r}" if self._base_url else ""
        return f"{type(self).__name__}({self.name!r}{where})"

    async def generate(self, request: Request, on_text: OnText | None = None) -> Reply:
        """Answer `request`, or raise `ModelError`. With `on_text`, stream the text to it."""
        connection, writer = self._link or self._connect()
        from agentgraph.models.openai.exchange import Exchange

        exchange = Exchange(connection, writer, self._reader_type, request, on_text)
        reply = await exchange.run(self._retry)
        # Only a reply proves that the quirks were guessed right.
        if exchange.writer is not writer:
            self._link = connection, exchange.writer
        return reply

    def _connect(self) -> tuple["Connection", RequestWriter]:
        target = self._client or find_endpoint(self._base_url, self._api_key)
        from agentgraph.models.openai.connection import connect

        connection = connect(target, self._writer_type.path, self._timeout)
        producer = f"{connection.address}{self._writer_type.path} {self.name}"
        quirks = known_quirks(connection.address, self.name)
        self._link = connection, self._writer_type(self._options, producer, quirks)
        return self._link


def _json_copy(extra_body: Mapping[str, Any]) -> dict[str, Any]:
    try:
        return dict(json.loads(json.dumps(dict(extra_body), allow_nan=False)))
    except (TypeError, ValueError) as error:
        raise ModelError(f"extra_body must be a mapping of JSON values: {error}.") from None
