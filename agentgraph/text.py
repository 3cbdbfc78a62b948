"""Making outside text fit to store and to show."""

import os
import re

MASK = "[redacted]"
_SHORTEST_SECRET = 8
SECRET_NAME = re.compile(
    r"(api.?key|access.?key|secret(.?key)?|passw(or)?d|token|authorization|credentials?)$", re.I
)
_KEY_SHAPE = re.compile(r"\bsk-[A-Za-z0-9_*-]{16,}")
_SURROGATE = re.compile("[\ud800-\udfff]")
# C0 and C1 controls but tab and newline, direction overrides, and what XML cannot hold.
_CONTROL = re.compile(
    "[\x00-\x08\x0b-\x1f\x7f-\x9f\u061c\u200e\u200f\u2028-\u202e\u2066-\u2069"
    "\ud800-\udfff\ufffe\uffff]"
)
_given_secrets: set[str] = set()


def register_secret(secret: str) -> None:
    """Have `redact` hide a key that did not come from the environment."""
    _given_secrets.add(secret)


def known_secrets() -> list[str]:
    """The registered keys and those in the environment, longest first."""
    from_environment = {os.environ[name] for name in os.environ if SECRET_NAME.search(name)}
    found = (s for s in from_environment | _given_secrets if len(s) >= _SHORTEST_SECRET)
    return sorted(found, key=len, reverse=True)


def redact(text: str, secrets: list[str] | None = None) -> str:
    """`text` without the keys that this process knows, or anything shaped like one."""
    for secret in known_secrets() if secrets is None else secrets:
        text = text.replace(secret, MASK)
    return _KEY_SHAPE.sub(MASK, text)


def encodable(text: str) -> str:
    """`text` with U+FFFD for lone surrogates, which UTF-8 cannot hold."""
    return text if text.isascii() else _SURROGATE.sub("\ufffd", text)


def visible(text: str) -> str:
    """`text` with control characters written out, so that a screen shows and never obeys them."""
    return _CONTROL.sub(lambda match: ascii(match.group())[1:-1], text)


def shorten(text: str, width: int) -> str:
    """`text` cut to `width` characters, with a mark where it was cut."""
    return text if len(text) <= width else text[: width - 1] + "…"
