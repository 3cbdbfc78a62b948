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

_MISTRAL = re.compile(r"(mi[sx]|mini|magi|dev|code)s?tral|pixtral|voxtral", re.I)
# Each is searched for, since the clouds put their own words before and after a model's name.
_CLAUDE_ON_A_BUDGET = re.compile(r"claude-(3|4-|\w+-4(?![-.][6-9](\D|$)))")
_CLAUDE_WITH_NO_BUDGET = re.compile(r"claude-[a-z]+-(4[-.][78]|5)(\D|$)")
_CLAUDE_THAT_IS_NOT_FORCED = re.compile(r"claude-((fable|mythos)-5-[12]|(opus|sonnet)-5-[56])\b")
_ALWAYS_THINKS = re.compile(r"claude-(fable|mythos|opus-5-[56]\b|sonnet-5-6\b)|gemini-.*pro\b")


@dataclass(frozen=True)
class Target:
    """What is known of a model before its first request. `api` is openai, anthropic or gemini."""

    api: str
    url: str
    model: str
    thinking: bool | int | None
    is_ollama: bool
    is_bedrock: bool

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
    known: Callable[[Target], object] = lambda target: False


def _is_mistral(target: Target) -> bool:
    is_named = bool(_MISTRAL.search(f"{target.url} {target.model}"))
    return is_named and target.api == "openai" and not target.is_openai


def _is_not_forced(target: Target) -> bool:
    has_budget = target.thinking and (
        _CLAUDE_ON_A_BUDGET.search(target.model)
        if target.thinking is True
        else not _CLAUDE_WITH_NO_BUDGET.search(target.model)
    )
    never = _CLAUDE_THAT_IS_NOT_FORCED.search(target.model)
    return target.api == "anthropic" and bool(has_budget or never)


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
    NO_FORCED_CHOICE = Signs(r"tool.?choice|forc\w+ tool", known=_is_not_forced)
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
    # There is one system message, the first. Later ones are sent as the user's.
    ONE_SYSTEM_MESSAGE = Signs(
        r"system message must be at the beginning", known=lambda t: "gpt-oss" in t.model
    )
    # A tool whose name does not start with a letter or `_` gets an alias.
    LETTER_STARTS_TOOL_NAME = Signs(
        r"invalid function name", known=lambda t: t.api == "gemini" or "gemini" in t.model
    )
    # A parameter whose name is not 1 to 64 letters, digits, `_`, `.` or `-` gets an alias.
    PLAIN_PARAMETER_NAMES = Signs(
        r"property keys should match", known=lambda t: t.api == "anthropic" or "claude" in t.model
    )
    # The mark for the cache goes on the conversation's last block, not at the top.
    NO_AUTOMATIC_CACHE = Signs(r"cache_control", known=lambda t: t.is_bedrock)
    # Nothing is marked for the cache.
    NO_CACHE = Signs(r"cache_control")
    # The body names Bedrock's own version of the API. The SDK's is refused for some models.
    BEDROCK_VERSION = Signs(r"invalid api version", known=lambda t: t.is_bedrock)
    # A reply is asked for whole, since Bedrock's own API streams in a binary format.
    NO_STREAMING = Signs(known=lambda t: t.is_bedrock)
    # `thinking=True` is sent as a budget.
    NO_ADAPTIVE_THINKING = Signs(
        r"(adaptive thinking|thinking.type.adaptive\W*) is not supported",
        known=lambda t: _CLAUDE_ON_A_BUDGET.search(t.model),
    )
    # A thinking budget is sent as `thinking=True`.
    NO_THINKING_BUDGET = Signs(
        r"thinking.type.enabled\W* is not supported",
        known=lambda t: _CLAUDE_WITH_NO_BUDGET.search(t.model),
    )
    # `thinking=False` goes by the name `between_tools`.
    THINKS_BETWEEN_TOOLS = Signs(
        r"send .{0,30}between_tools", known=lambda t: "claude-sonnet-5-5" in t.model
    )
    # `thinking=False` asks for as little as the model allows.
    ALWAYS_THINKS = Signs(
        r"thinking.type.(disabled|between_tools)\W* is not supported|only works in thinking mode"
        r"|thinking.budget (to 0|is not supported)",
        known=lambda t: _ALWAYS_THINKS.search(t.model),
    )
    # That least is a budget, and not a level.
    NO_THINKING_LEVEL = Signs(known=lambda t: "gemini-2" in t.model)
    # Earlier thinking is left out. This is kept for that one request.
    STALE_THINKING = Signs(
        r"invalid \W?(signature|data)\W? in|blocks.* cannot be modified"
        r"|(corrupted|invalid) thought.signature|srvtoolu_"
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
