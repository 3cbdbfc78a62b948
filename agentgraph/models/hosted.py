"""`HostedModel`: the options that all models behind an HTTP API take, and a request's path.

A provider's `RequestWriter` writes the body, a `Transport` sends it, its `ResponseReader` reads the
reply, and `Attempts` repeats that where it may help.
"""

import json
import re
from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable, Mapping
from dataclasses import replace
from functools import cached_property
from importlib import import_module
from types import ModuleType
from typing import TYPE_CHECKING, Any, ClassVar, TypedDict
from urllib.parse import urlsplit

from agentgraph.errors import ModelError
from agentgraph.models.base import OnText, Reply, Request
from agentgraph.models.json_values import Json, parse_object
from agentgraph.models.messages import Message
from agentgraph.models.prices import (
    Price,
    Pricing,
    Tally,
    checked_price,
    listed_price,
    report_usage,
)
from agentgraph.models.quirks import Quirk, Target, known_quirks
from agentgraph.models.request import (
    RequestOptions,
    RequestWriter,
    format_in_words,
    with_instruction,
)
from agentgraph.models.response import ResponseReader
from agentgraph.models.settings import Provider, address, check_url, configured_url, find_endpoint
from agentgraph.models.throttle import Throttle
from agentgraph.support.extras import how_to_install
from agentgraph.support.retrying import policy_problem
from agentgraph.support.secrets import register_secret

if TYPE_CHECKING:
    from tenacity import Retrying

    from agentgraph.models.retry import Attempts
    from agentgraph.models.transport import Transport


_Ask = Callable[[Request, OnText | None], Awaitable[Reply]]
_AGAIN = Message(role="user", text="Now give that answer as JSON.")
_MOST_PARTS = 20
# OpenTelemetry's names for providers, by their hosts. Any other goes by the API that it speaks.
_PROVIDERS = {
    "aws.bedrock": r"^bedrock-",
    "azure.ai.openai": r"\.openai\.azure\.com$",
    "azure.ai.inference": r"\.ai\.azure\.com$",
    "gcp.vertex_ai": r"aiplatform\..*googleapis\.com$",
    "gcp.gemini": r"^generativelanguage\.googleapis\.com$",
    "deepseek": r"^api\.deepseek\.com$",
    "groq": r"^api\.groq\.com$",
    "mistral_ai": r"\.mistral\.ai$",
    "perplexity": r"^api\.perplexity\.ai$",
    "x_ai": r"^api\.x\.ai$",
}


class HostedOptions(TypedDict, total=False):
    """See `HostedModel`."""

    base_url: str | None
    api_key: str | None
    client: Any
    retry: "Retrying | None"
    temperature: float | None
    max_tokens: int | None
    seed: int | None
    reasoning_effort: str | None
    timeout: float | None
    concurrency: int | None
    extra_body: Mapping[str, Any] | None
    price: Price | None


class HostedModel(ABC):
    """A model behind an HTTP API. It can be shared by any number of threads and event loops."""

    _provider: ClassVar[Provider]
    _writer_type: ClassVar[type[RequestWriter]]
    _reader_type: ClassVar[type[ResponseReader]]
    _always_streams = False

    def __init__(
        self,
        name: str,
        *,
        base_url: str | None = None,
        api_key: str | None = None,
        client: Any = None,
        retry: "Retrying | None" = None,
        temperature: float | None = None,
        max_tokens: int | None = None,
        seed: int | None = None,
        reasoning_effort: str | None = None,
        timeout: float | None = None,
        concurrency: int | None = None,
        extra_body: Mapping[str, Any] | None = None,
        price: Price | None = None,
    ) -> None:
        """Check the options. Keys are looked up, and the SDK is loaded, at the first request.

        A `base_url` gets only `api_key`, never the environment's key. A ready-made SDK `client`
        replaces both. `timeout` is how many seconds the reply may make no progress.
        `concurrency` is the most requests that this object has open at once. `extra_body` is merged
        into every request. `price` replaces the listed one.
        """
        if not isinstance(name, str) or not name.strip():
            raise ModelError("A model needs a name, as its server knows it.")
        if client is not None and (base_url is not None or api_key is not None):
            raise ModelError("A client has its own base_url and api_key. Pass it without them.")
        if base_url is not None:
            check_url(base_url, "base_url")
        if api_key is not None:
            api_key = api_key.strip()
            register_secret(api_key)
        if retry is not None:
            _check_policy(retry)
        for option, value in (("max_tokens", max_tokens), ("timeout", timeout)):
            if value is not None and not (isinstance(value, int | float) and value > 0):
                raise ModelError(f"{option} is {value!r}. Give a positive number, or none.")
        if concurrency is not None and not (type(concurrency) is int and concurrency > 0):
            raise ModelError(f"concurrency is {concurrency!r}. Give a whole number from 1 up.")
        extra = _json_copy(extra_body or {})
        self._options = RequestOptions(name, temperature, max_tokens, seed, reasoning_effort, extra)
        self._base_url = base_url
        self._api_key = api_key
        self._client = client
        self._retry = retry
        self._timeout = timeout
        self._throttle = Throttle(concurrency)
        self._own_price = checked_price(price)

    @property
    def name(self) -> str:
        """The model's name on its server."""
        return self._options.name

    @property
    def host(self) -> str:
        """The host that its requests go to."""
        return urlsplit(self._url()).hostname or ""

    @cached_property
    def price(self) -> Pricing | None:
        """The price that it was given, or else the listed one, if there is one."""
        return self._own_price or listed_price(self.name, address(self._url()))

    def __repr__(self) -> str:
        where = f", base_url={address(self._base_url)!r}" if self._base_url else ""
        return f"{type(self).__name__}({self.name!r}{where})"

    async def generate(self, request: Request, on_text: OnText | None = None) -> Reply:
        """Answer `request`, or raise `ModelError`. With `on_text`, stream the text to it."""
        is_both = request.tools and request.response_format != "text"
        if is_both and Quirk.NO_FORMAT_WITH_TOOLS in self._writer.quirks:
            return await _tools_then_format(self._ask, request, on_text)
        return await self._ask(request, on_text)

    @abstractmethod
    def _open(self, target: object) -> "Transport":
        """The transport to an `Endpoint`, or through the user's client."""

    def _is_ollama(self) -> bool:
        return False

    async def _check(self, request: Request, reply: Reply, reader: ResponseReader) -> None:  # noqa: B027
        """Raise `ModelError` if the server has silently mishandled `request`."""

    async def _ask(self, request: Request, on_text: OnText | None) -> Reply:
        """Get one whole reply. Where the server pauses it, each part is a request with its own bill."""
        provider, paused = self._served_by, None
        try:
            with Tally() as tally:
                for _ in range(_MOST_PARTS):
                    reply, reader = await self._ask_part(request, on_text, paused)
                    if not reader.is_paused:
                        return tally.onto(reply)
                    tally.add(reply.usage, reply.cost)
                    paused = reader
                raise ModelError(
                    f"{self.name} paused its reply {_MOST_PARTS} times without ending it. "
                    "Ask for less at a time.",
                    code="paused",
                )
        except ModelError as error:
            vars(error).update(model=self.name, provider=provider)
            raise

    async def _ask_part(
        self, request: Request, on_text: OnText | None, paused: ResponseReader | None
    ) -> tuple[Reply, ResponseReader]:
        """The reply so far, with the bill of this one request, and the reader that has read it."""
        writer = self._writer
        attempts = self._attempts(writer, request, on_text, paused)
        reply, reader = await attempts.run(self._retry), attempts.reader
        # Only a reply proves that the quirks were guessed right.
        if attempts.writer is not writer:
            self._writer = attempts.writer.for_later_requests()
        await self._check(request, reply, reader)
        # Without token counts the cost is unknown, not zero.
        price = self.price if reply.usage.total_tokens else None
        cost = price.cost(reply.usage, reader.written_for_an_hour) if price else None
        billed = Reply(reply.message, reply.usage, reply.finish, self.name, cost, self._served_by)
        return report_usage(billed), reader

    def _attempts(
        self,
        writer: RequestWriter,
        request: Request,
        on_text: OnText | None,
        paused: ResponseReader | None = None,
    ) -> "Attempts":
        from agentgraph.models.retry import Attempts

        stream = on_text is not None or self._always_streams
        reader = self._reader_type
        return Attempts(
            self._transport, self._throttle, writer, reader, request, on_text, stream, paused
        )

    def _url(self) -> str:
        if self._client is not None:
            return self._url_of_client()
        return self._base_url or configured_url(self._provider)

    def _url_of_client(self) -> str:
        return str(getattr(self._client, "base_url", ""))

    @cached_property
    def _transport(self) -> "Transport":
        return self._open(
            self._client or find_endpoint(self._provider, self._base_url, self._api_key)
        )

    @cached_property
    def _served_by(self) -> str:
        host, api = urlsplit(self._transport.address).hostname or "", self._provider.api
        usual = "ollama" if self._is_ollama() else "gcp.gemini" if api == "gemini" else api
        return next((name for name, hosts in _PROVIDERS.items() if re.search(hosts, host)), usual)

    @cached_property
    def _writer(self) -> RequestWriter:
        """The writer for the next request. It is replaced when a quirk is found out."""
        url = self._transport.address
        kinds = self._is_ollama(), self._transport.is_bedrock
        target = Target(self._provider.api, url, self.name, self._options.thinking, *kinds)
        producer = f"{url}{self._writer_type.path} {self.name}"
        return self._writer_type(self._options, producer, known_quirks(target))


def load_sdk(module: str, extra: str) -> ModuleType:
    """The SDK that an extra installs."""
    try:
        return import_module(module)
    except ImportError:
        raise ModelError(f"This model needs the {extra} extra. {how_to_install(extra)}") from None


def _check_policy(policy: object) -> None:
    """Raise unless `policy` is a `Retrying` that gives up in the end."""
    from tenacity import Retrying

    if problem := policy_problem(policy):
        raise ModelError(f"The model {problem}")
    if not isinstance(policy, Retrying):
        raise ModelError("retry must be a tenacity.Retrying. Its waits never block the loop.")


def _json_copy(extra_body: Mapping[str, Any]) -> dict[str, Any]:
    try:
        return dict(json.loads(json.dumps(dict(extra_body), allow_nan=False)))
    except (TypeError, ValueError) as error:
        raise ModelError(f"extra_body must be a mapping of JSON values: {error}.") from None


async def _tools_then_format(ask: _Ask, request: Request, on_text: OnText | None) -> Reply:
    """Answer a request with tools and a response format, on a server that cannot take both.

    Some refuse the pair. Others hold every token to the format, so the model cannot call a tool and
    makes its answer up. So the model first gets the tools, and the format in words. Only if it then
    answers in another shape is it asked again, with the format and no tools.
    """
    if request.tool_choice == "none":
        return await ask(replace(request, tools=()), on_text)
    if request.tool_choice != "auto":  # the reply is a call, which has no format
        return await ask(replace(request, response_format="text"), on_text)
    wanted = request.response_format
    messages = with_instruction(
        request.messages, f"Call tools as needed. {format_in_words(wanted)}"
    )
    gate = _JsonGate(on_text)
    draft = await ask(Request(messages, request.tools), None if on_text is None else gate.feed)
    if gate.is_open or draft.finish != "stop" or _fits(draft.message.text, wanted):
        gate.open()
        return draft
    with Tally() as tally:
        tally.add(draft.usage, draft.cost)
        again = Request([*messages, draft.message, _AGAIN], (), "none", wanted)
        return tally.onto(await ask(again, on_text))


class _JsonGate:
    """Streams a text if it begins as a JSON object. Other text is held back until `open`."""

    def __init__(self, on_text: OnText | None) -> None:
        self.is_open = False
        self._on_text = on_text
        self._first = ""
        self._held: list[str] = []

    def feed(self, piece: str) -> None:
        self._first = self._first or piece.lstrip()[:1]
        self._held.append(piece)
        if self._first == "{":
            self.open()

    def open(self) -> None:
        self.is_open, held, self._held = True, self._held, []
        if held and self._on_text is not None:
            self._on_text("".join(held))


def _fits(text: str, wanted: str | Json) -> bool:
    if (value := parse_object(text)) is None or not isinstance(wanted, dict):
        return value is not None
    from jsonschema import Draft202012Validator
    from referencing import Registry
    from referencing.exceptions import Unresolvable

    try:
        return Draft202012Validator(wanted, registry=Registry()).is_valid(value)  # fetches nothing
    except Unresolvable:
        return False
