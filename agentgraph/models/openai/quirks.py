"""Rules that only some servers have, each known by the words with which it is enforced."""

import re
from enum import Enum

from agentgraph.models.openai.failures import TOOL_USE_FAILED, RequestError

_MISTRAL = re.compile(r"(mi[sx]|mini|magi|dev|code)s?tral|pixtral", re.I)


class Quirk(Enum):
    """The value is a pattern for the server's complaint."""

    NO_USER_AFTER_TOOL = r"role \W?user\W? after role \W?tool"
    SHORT_CALL_IDS = r"length of 9|(tool_calls\[\d+\]\.id|call_id)\W+string too long"
    NO_FORCED_CHOICE = r"tool.?choice|forc\w+ tool"
    NO_CHOICE_NONE = r"tool.?choice"
    NO_JSON_SCHEMA = r"response.format|json.schema"
    NO_STREAM_OPTIONS = r"stream_options"
    NO_ENCRYPTED_REASONING = r"encrypted.content"
    NEEDS_MAX_COMPLETION_TOKENS = r"max_completion_tokens"
    NEEDS_REASONING_CONTENT = r"reasoning_content"
    NEEDS_THOUGHT_SIGNATURE = r"missing a \W?thought.signature"


def known_quirks(address: str, name: str) -> frozenset[Quirk]:
    """The quirks to expect of this server and model before it has refused anything."""
    if _MISTRAL.search(f"{address} {name}"):
        return frozenset({Quirk.NO_USER_AFTER_TOOL, Quirk.SHORT_CALL_IDS})
    if address.startswith("https://api.openai.com/"):
        return frozenset({Quirk.NEEDS_MAX_COMPLETION_TOKENS})
    return frozenset()


def suspected_quirks(failure: RequestError) -> list[Quirk]:
    """The quirks that would explain `failure`."""
    # OpenRouter refuses with a 404, and servers whose chat template raises with a 500.
    if failure.status not in (400, 404, 422, 500) or failure.code == TOOL_USE_FAILED:
        return []
    return [quirk for quirk in Quirk if re.search(quirk.value, failure.detail, re.I)]
