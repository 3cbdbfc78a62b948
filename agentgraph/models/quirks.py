"""The rules that only some servers or models have, in one table.

To add one, give it a row in `Quirk`. Then have the provider's writer, such as `ChatWriter` or its
base `OpenAIWriter`, write its request another way `if Quirk.NAME in self.quirks`.
"""

import re
from collections.abc import Callable
from dataclasses import dataclass
from enum import Enum
from urllib.parse import urlsplit

from agentgraph.models.errors import TOO_LONG, TOOL_USE_FAILED, RequestError

_MISTRAL = re.compile(r"(mi[sx]|mini|magi|dev|code)s?tral|pixtral", re.I)


@dataclass(frozen=True)
class Target:
    """What is known of a model before its first request. `api` is openai, anthropic or gemini."""

    api: str
    url: str
    model: str
    thinking: bool | int | None
    is_ollama: bool

    @property
    def host(self) -> str:
        """The server's host name."""
        return urlsplit(self.url).hostname or ""

    @property
    def is_openai(self) -> bool:
        """Whether the server is OpenAI's own."""
        return self.url.startswith("https://api.openai.com/")


@dataclass(frozen=True, eq=False)
class Signs:
    """How a quirk is found out.

    `known` tells it before any request. `complaint` is a pattern for the server's error: the
    request is then sent again with the quirk, which the model object keeps if that works.
    """

    complaint: str = ""
    known: Callable[[Target], bool] = lambda target: False


def _is_mistral(target: Target) -> bool:
    is_named = bool(_MISTRAL.search(f"{target.url} {target.model}"))
    return is_named and target.api == "openai" and not target.is_openai


def _takes_format_with_tools(target: Target) -> bool:
    if target.api == "gemini":
        return bool(re.search(r"gemini-([3-9]|\d\d)", target.model))
    is_azure = target.host.endswith(".openai.azure.com")
    return target.api == "anthropic" or target.is_openai or is_azure


class Quirk(Enum):
    """If an error matches several complaints, the first row that changes the request is taken."""

    # A user's message may not follow a tool's result, so an assistant's goes between them.
    NO_USER_AFTER_TOOL = Signs(r"role \W?user\W? after role \W?tool", known=_is_mistral)
    # A call's id is nine letters or digits.
    SHORT_CALL_IDS = Signs(
        r"length of 9|(tool_calls\[\d+\]\.id|call_id)\W+string too long", known=_is_mistral
    )
    # A call cannot be forced, so it is asked for in words. So it is with Claude on a thinking budget.
    NO_FORCED_CHOICE = Signs(
        r"tool.?choice|forc\w+ tool",
        known=lambda t: t.api == "anthropic" and type(t.thinking) is int,
    )
    # Calls cannot be forbidden, so the tools are left out.
    NO_CHOICE_NONE = Signs(r"tool.?choice")
    # The response format's schema is given in words. This is kept for that one schema.
    NO_JSON_SCHEMA = Signs(
        r"response.format|json.schema|output_config\.format|(schema|grammar) is too"
    )
    # A stream's token counts cannot be asked for.
    NO_STREAM_OPTIONS = Signs(r"stream_options")
    # Encrypted reasoning is neither asked for nor sent back.
    NO_ENCRYPTED_REASONING = Signs(r"encrypted.content")
    # `max_tokens` goes by its newer name.
    NEEDS_MAX_COMPLETION_TOKENS = Signs(r"max_completion_tokens", known=lambda t: t.is_openai)
    # Each assistant message has `reasoning_content`, if only an empty one.
    NEEDS_REASONING_CONTENT = Signs(r"reasoning_content")
    # A call that another model made gets a placeholder for Gemini's signature.
    NEEDS_THOUGHT_SIGNATURE = Signs(r"missing a \W?thought.signature")
    # The `reasoning` of a reply is not sent back.
    NO_REASONING_FIELD = Signs(
        r"\breasoning\W.*(unsupported|not permitted)|unknown field\W+reasoning\W"
    )
    # A history with calls needs tools, so a request that has none gets placeholders.
    NEEDS_TOOLS = Signs(
        r"must define \W?tools|toolConfig field must be defined|without \W?tools",
        known=lambda t: t.api == "anthropic",
    )
    # The top-level `cache_control` is left out.
    NO_AUTOMATIC_CACHE = Signs(r"cache_control")
    # Earlier thinking is left out. This is kept for that one request.
    STALE_THINKING = Signs(
        r"invalid \W?(signature|data)\W? in|blocks.* cannot be modified"
        r"|(corrupted|invalid) thought.signature"
    )
    # Tools and a response format go in separate requests.
    NO_FORMAT_WITH_TOOLS = Signs(known=lambda t: not _takes_format_with_tools(t))
    # A request with a PDF is refused before it is sent.
    NO_PDF = Signs(known=lambda t: t.is_ollama or t.host in ("api.groq.com", "api.deepseek.com"))


def known_quirks(target: Target) -> frozenset[Quirk]:
    """The quirks to expect of `target` before it has refused anything."""
    return frozenset(quirk for quirk in Quirk if quirk.value.known(target))


def suspected_quirks(failure: RequestError) -> list[Quirk]:
    """The quirks that would explain `failure`."""
    # OpenRouter refuses with a 404, and servers whose chat template raises with a 500.
    if failure.status not in (400, 404, 422, 500) or failure.code in (TOOL_USE_FAILED, TOO_LONG):
        return []
    return [
        quirk
        for quirk in Quirk
        if quirk.value.complaint and re.search(quirk.value.complaint, failure.detail, re.I)
    ]
