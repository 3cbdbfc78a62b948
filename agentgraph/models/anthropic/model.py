"""`Anthropic`: Claude, with prompt caching, thinking and PDFs."""

from dataclasses import replace
from typing import TYPE_CHECKING, Literal, Unpack

from agentgraph.errors import ModelError
from agentgraph.models.anthropic.reader import AnthropicReader
from agentgraph.models.anthropic.writer import LEAST_BUDGET, AnthropicWriter, reply_limit
from agentgraph.models.hosted.endpoint import Endpoint, Provider
from agentgraph.models.hosted.model import HostedModel, HostedOptions, load_sdk
from agentgraph.models.hosted.quirks import Quirk

if TYPE_CHECKING:
    from agentgraph.models.hosted.connection import Connection

_LONGEST_UNSTREAMED = 21_333


class Anthropic(HostedModel):
    """A Claude model on Anthropic's Messages API. It needs the `anthropic` extra.

    `thinking` is True for as much as the model sees fit, a budget of tokens for older models, or
    False for none. `cache` is True for five minutes, "1h" or False.
    """

    _provider = Provider(("ANTHROPIC_API_KEY",), "ANTHROPIC_BASE_URL", "https://api.anthropic.com")
    _writer_type = AnthropicWriter
    _reader_type = AnthropicReader
    tokens_added_for_tools = 700

    def __init__(
        self,
        name: str,
        *,
        thinking: bool | int | None = None,
        cache: bool | Literal["1h"] = True,
        **options: Unpack[HostedOptions],
    ) -> None:
        super().__init__(name, **options)
        for option in ("seed", "temperature"):
            if options.get(option) is not None:
                raise ModelError(f"Anthropic's API has no {option}. Leave it out.")
        if cache not in (True, False, "1h"):
            raise ModelError(f'cache is {cache!r}. Give True, False or "1h".')
        self._options = replace(self._options, thinking=thinking, cache=cache)
        if not isinstance(thinking, bool | None) and not (
            isinstance(thinking, int) and LEAST_BUDGET <= thinking < reply_limit(self._options)
        ):
            raise ModelError(
                f"thinking is {thinking!r}. Give True, False, or a budget of at least "
                f"{LEAST_BUDGET} tokens and below max_tokens."
            )
        # A long reply must stream, or the network may drop its silent connection.
        self._always_streams = reply_limit(self._options) > _LONGEST_UNSTREAMED

    def _open(self, target: object) -> "Connection":
        sdk = load_sdk("anthropic", "anthropic")
        from agentgraph.models.hosted.stainless import connect

        if isinstance(target, Endpoint):  # the path has its own /v1
            target = replace(target, url=target.url.rstrip("/").removesuffix("/v1"))
        return connect(sdk, target, AnthropicWriter.path, self._timeout)

    def _known_quirks(self, address: str) -> set[Quirk]:
        has_budget = type(self._options.thinking) is int
        return {Quirk.NEEDS_TOOLS, *([Quirk.NO_FORCED_CHOICE] if has_budget else [])}
