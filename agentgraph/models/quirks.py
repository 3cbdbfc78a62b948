"""Rules that only some servers have, each known by the words with which it is enforced."""

import re
from enum import Enum

from agentgraph.models.errors import TOOL_USE_FAILED, RequestError


class Quirk(Enum):
    """The value is a pattern for the server's complaint."""

    NO_USER_AFTER_TOOL = r"role \W?user\W? after role \W?tool"
    SHORT_CALL_IDS = r"length of 9|(tool_calls\[\d+\]\.id|call_id)\W+string too long"
    NO_FORCED_CHOICE = r"tool.?choice|forc\w+ tool"
    NO_CHOICE_NONE = r"tool.?choice"
    NO_JSON_SCHEMA = r"response.format|json.schema|output_config\.format|(schema|grammar) is too"
    NO_STREAM_OPTIONS = r"stream_options"
    NO_ENCRYPTED_REASONING = r"encrypted.content"
    NEEDS_MAX_COMPLETION_TOKENS = r"max_completion_tokens"
    NEEDS_REASONING_CONTENT = r"reasoning_content"
    NEEDS_THOUGHT_SIGNATURE = r"missing a \W?thought.signature"
    NO_REASONING_FIELD = r"\breasoning\W.*(unsupported|not permitted)|unknown field\W+reasoning\W"
    NEEDS_TOOLS = r"must define \W?tools|toolConfig field must be defined|without \W?tools"
    NO_AUTOMATIC_CACHE = r"cache_control"
    STALE_THINKING = (
        r"invalid \W?(signature|data)\W? in|blocks.* cannot be modified"
        r"|(corrupted|invalid) thought.signature"
    )
    # These two are known in advance, and no complaint matches them.
    NO_FORMAT_WITH_TOOLS = r"(?!)format with tools"
    NO_PDF = r"(?!)pdf"


def suspected_quirks(failure: RequestError) -> list[Quirk]:
    """The quirks that would explain `failure`."""
    # OpenRouter refuses with a 404, and servers whose chat template raises with a 500.
    if failure.status not in (400, 404, 422, 500) or failure.code == TOOL_USE_FAILED:
        return []
    return [quirk for quirk in Quirk if re.search(quirk.value, failure.detail, re.I)]
