"""Making outside text fit to store and to show."""

import re
from typing import Any

from agentgraph.errors import GraphError

_SURROGATE = re.compile("[\ud800-\udfff]")
# C0 and C1 controls but tab and newline, direction overrides, and what XML cannot hold.
_CONTROL = re.compile(
    "[\x00-\x08\x0b-\x1f\x7f-\x9f\u061c\u200e\u200f\u2028-\u202e\u2066-\u2069"
    "\ud800-\udfff\ufffe\uffff]"
)


def encodable(text: str) -> str:
    """`text` with U+FFFD for lone surrogates, which UTF-8 cannot hold."""
    return text if text.isascii() else _SURROGATE.sub("\ufffd", text)


def visible(text: str) -> str:
    """`text` with control characters written out, so that a screen shows and never obeys them."""
    return _CONTROL.sub(lambda match: ascii(match.group())[1:-1], text)


def shorten(text: str, width: int) -> str:
    """`text` cut to `width` characters, with a mark where it was cut."""
    return text if len(text) <= width else text[: width - 1] + "…"


_LONGEST_NAME = 256


def checked_name(text: Any, what: str) -> str:
    """`text`, if every store can keep and index it."""
    if not (
        isinstance(text, str)
        and 0 < len(text) <= _LONGEST_NAME
        and "\0" not in text
        and encodable(text) == text
    ):
        raise GraphError(
            f"{what} is a string of 1 to {_LONGEST_NAME} characters, not {shorten(ascii(text), 60)}."
        )
    return text


def file_stem(run_id: str) -> str:
    """A run's id as a part of a file's name. A store that was edited may have any text for it."""
    return re.sub("[^0-9a-zA-Z]", "_", run_id)
