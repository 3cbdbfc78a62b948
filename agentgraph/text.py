"""Making outside text fit to store and to show."""

import os
import re
from functools import lru_cache

MASK = "[redacted]"
_SHORTEST_SECRET = 8
_LONGER_THAN_A_WORD = 16
_SECRET_NAME = re.compile(
    r"((api|access|private).?key|secret(.?key)?|passw(or)?d|passphrase|token|authorization"
    r"|credentials?|cookies?|auth|[_-]pat)$",
    re.I,
)
_KEY_SHAPE = re.compile(r"\bsk-[A-Za-z0-9_-]{0,60}?[A-Za-z0-9*]{20}[A-Za-z0-9_*-]*")
_URL_PASSWORD = re.compile(r"(\bpostgres(?:ql)?://?[\w.%-]*:)[^\s/\"']{1,200}(?=@)")
_DATABASE_URL = re.compile(r"postgres(?:ql)?:/\S+")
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


@lru_cache(maxsize=4096)
def names_a_secret(name: str, for_server: bool = False) -> bool:
    """Whether a variable, parameter or key with this name should be taken to hold a secret.

    Among the settings that go to a server any `key` is one, while in data it is mostly not.
    """
    return bool(_SECRET_NAME.search(name)) or (for_server and name.lower().endswith("key"))


def secrets_in_environment() -> set[str]:
    """The values of the environment variables that are named like secrets."""
    values = {os.environ[name] for name in os.environ if names_a_secret(name)}
    # A password such as "postgres" is also a word, which must survive in a tool's result.
    return {value for value in values if len(value) >= _LONGER_THAN_A_WORD or not value.isalpha()}


def known_secrets(environment: set[str] | None = None) -> list[str]:
    """The registered keys and those in the `environment`, longest first."""
    keys = _given_secrets | (secrets_in_environment() if environment is None else environment)
    return sorted((key for key in keys if len(key) >= _SHORTEST_SECRET), key=len, reverse=True)


def redact(text: str, secrets: list[str] | None = None) -> str:
    """`text` without the keys that this process knows, or anything shaped like one."""
    text = without(known_secrets() if secrets is None else secrets, text)
    if "postgres" in text:
        text = _URL_PASSWORD.sub(rf"\1{MASK}", text)
    return _KEY_SHAPE.sub(MASK, text) if "sk-" in text else text


def without(secrets: list[str], text: str) -> str:
    """`text` with a mask for exactly these secrets. What a person approves may lose nothing else."""
    for secret in secrets:
        text = text.replace(secret, MASK)
    return text


def without_password(text: str) -> str:
    """`text` with the passwords taken out of any PostgreSQL URLs in it."""

    def strip(url: re.Match[str]) -> str:
        address, _, query = re.sub(r"(:/+[^:@/]*):.*@", r"\1@", url.group()).partition("?")
        kept = [pair for pair in query.split("&") if pair and "password=" not in pair]
        return f"{address}?{'&'.join(kept)}" if kept else address

    return _DATABASE_URL.sub(strip, text) if "postgres" in text else text


def encodable(text: str) -> str:
    """`text` with U+FFFD for lone surrogates, which UTF-8 cannot hold."""
    return text if text.isascii() else _SURROGATE.sub("\ufffd", text)


def visible(text: str) -> str:
    """`text` with control characters written out, so that a screen shows and never obeys them."""
    return _CONTROL.sub(lambda match: ascii(match.group())[1:-1], text)


def shorten(text: str, width: int) -> str:
    """`text` cut to `width` characters, with a mark where it was cut."""
    return text if len(text) <= width else text[: width - 1] + "…"
