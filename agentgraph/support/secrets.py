"""Knowing the secrets of this process, and taking them out of text."""

import os
import re
from functools import lru_cache
from typing import Any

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
    # Another thread may unset a variable meanwhile.
    values = {os.environ.get(name, "") for name in os.environ if names_a_secret(name)}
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


def for_a_person(value: Any, secrets: list[str]) -> Any:
    """JSON without exactly the known keys, so that nothing else can hide from an approver."""
    if type(value) is dict:
        return {without(secrets, key): for_a_person(item, secrets) for key, item in value.items()}
    if type(value) is list:
        return [for_a_person(item, secrets) for item in value]
    return without(secrets, value) if type(value) is str else value


def without_password(text: str) -> str:
    """`text` with the passwords taken out of any PostgreSQL URLs in it."""

    def strip(url: re.Match[str]) -> str:
        address, _, query = re.sub(r"(:/+[^:@/]*):.*@", r"\1@", url.group()).partition("?")
        kept = [pair for pair in query.split("&") if pair and "password=" not in pair]
        return f"{address}?{'&'.join(kept)}" if kept else address

    return _DATABASE_URL.sub(strip, text) if "postgres" in text else text
