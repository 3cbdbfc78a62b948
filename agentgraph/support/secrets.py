"""Knowing the secrets of this process, and taking them out of text."""

import os
import re
from collections.abc import Mapping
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
# With both cases of letter, as an id or a file's name that begins with sk- seldom has.
_KEY_SHAPE = re.compile(
    r"\bsk-(?=[\w*-]{0,80}?[A-Z*])[A-Za-z0-9_-]{0,60}?[A-Za-z0-9*]{20}[A-Za-z0-9_*-]*"
)
_URL_PASSWORD = re.compile(r"(\bpostgres(?:ql)?://?[\w.%-]*:)[^\s/\"']{1,200}(?=@)")
# A variable such as USE_AUTH more often names a method, or a file, than holds a secret.
_NAME_OR_PATH = re.compile(r"[a-z]+\d?([_-][a-z]+\d?)*|[~.]?/[\w./-]+")
_DATABASE_URL = re.compile(r"postgres(?:ql)?:/\S+")
_SCHEMA_TYPES = ("string", "integer", "number", "boolean", "array", "object", "null")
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
    return secrets_among(
        {name: os.environ.get(name, "") for name in os.environ if names_a_secret(name)}
    )


def secrets_among(settings: Mapping[str, str]) -> set[str]:
    """The values of those settings that are named like secrets."""
    return {
        value
        for name, value in settings.items()
        if names_a_secret(name)
        and not (name.lower().endswith(("auth", "credentials")) and _NAME_OR_PATH.fullmatch(value))
    }


def known_secrets(environment: set[str] | None = None) -> list[str]:
    """The registered keys and those in the `environment`, longest first."""
    keys = _given_secrets | (secrets_in_environment() if environment is None else environment)
    # A password such as "postgres" is also a word, which must survive in a tool's result.
    telling = (
        k for k in keys if len(k) >= (_LONGER_THAN_A_WORD if k.isalpha() else _SHORTEST_SECRET)
    )
    return sorted(telling, key=len, reverse=True)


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


def masked(
    value: Any, secrets: list[str], only_known: bool = False, is_secret: bool = False
) -> Any:
    """JSON without keys, and without any text under a name such as `password`.

    With `only_known` it loses `secrets` alone, so that nothing else can hide from an approver.
    """
    if type(value) is str:
        if only_known:
            return without(secrets, value)
        return MASK if is_secret and value[:5] != "<deps" else value and redact(value, secrets)
    if type(value) is list:
        return [masked(item, secrets, only_known, is_secret) for item in value]
    if type(value) is not dict:
        return value
    return {
        without(secrets, key): masked(
            item, secrets, only_known, is_secret or (names_a_secret(key) and not _is_schema(item))
        )
        for key, item in value.items()
    }


def _is_schema(value: Any) -> bool:
    """Whether this describes a tool's parameter. Credentials have a `type` too, such as "bearer"."""
    kind = value.get("type") if type(value) is dict else None
    return (kind[0] if type(kind) is list and kind else kind) in _SCHEMA_TYPES


def without_password(text: str) -> str:
    """`text` with the passwords taken out of any PostgreSQL URLs in it."""

    def strip(url: re.Match[str]) -> str:
        address, _, query = re.sub(r"(:/+[^:@/]*):.*@", r"\1@", url.group()).partition("?")
        kept = [pair for pair in query.split("&") if pair and "password=" not in pair]
        return f"{address}?{'&'.join(kept)}" if kept else address

    return _DATABASE_URL.sub(strip, text) if "postgres" in text else text
