"""Knowing the secrets of this process, and taking them out of text."""

import os
import re
from collections.abc import Callable, Iterable, Mapping
from contextvars import ContextVar
from functools import lru_cache
from itertools import islice
from types import ModuleType
from typing import Any

from pydantic import Secret, SecretStr

MASK = "[redacted]"
SECRETS_OF_ITS_RUN = "__secrets__"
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
# These keys say where data is, and are no credentials.
_PLAIN_KEY = re.compile(
    r"(cache|foreign|idempotency|issue|object|partition|primary|project|public|routing|s3|sort).?key$",
    re.I,
)
_SCHEME = re.compile(r"(?:bearer|basic|token) +(\S+)|\w[\w+]*://[^\s:/@]*:([^\s/]+)@.*", re.I)
_MOST_ITEMS, _MOST_MEMBERS = 16, 2000
_NO_TEXT = frozenset({int, float, bool, bytes, type(None)})
_given_secrets: set[str] = set()
in_deps: ContextVar[Callable[[], Iterable[str]] | None] = ContextVar("in_deps", default=None)
"""Gives the secrets in the deps of the run that this code is a part of. No other run has them."""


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


def known_secrets(
    environment: set[str] | None = None, error: BaseException | None = None
) -> list[str]:
    """The registered keys, and those in the `environment` and the run's deps, longest first.

    An `error` that has left a run adds those of that run.
    """
    keys = _given_secrets | (secrets_in_environment() if environment is None else environment)
    sources, seen = [in_deps.get()], set()
    while error is not None and id(error) not in seen:
        seen.add(id(error))
        sources.append(vars(error).get(SECRETS_OF_ITS_RUN))
        error = error.__cause__ or error.__context__
    for source in filter(None, sources):
        keys.update(source())
    return sorted(filter(_can_be_masked, keys), key=len, reverse=True)


def _can_be_masked(secret: str) -> bool:
    """Whether it is long enough. A password such as "postgres" is also a word, which must survive."""
    return len(secret) >= (_LONGER_THAN_A_WORD if secret.isalpha() else _SHORTEST_SECRET)


def secrets_in(deps: Any, depth: int = 5, most_settings: int = 500) -> dict[str, str]:
    """The secrets in `deps`, each with its place.

    They are the texts under a name such as `key` or `token`, in a `SecretStr`, or as a URL's password.
    """
    found: dict[str, str] = {}
    level, left = [("deps", deps, False, False)], _MOST_MEMBERS
    for is_last in [False] * depth + [True]:
        below = []
        for path, value, is_secret, is_a_row in level:
            try:
                if type(value) is not str and isinstance(value, SecretStr | Secret):
                    value, is_secret = value.get_secret_value(), True
                if isinstance(value, str):
                    if (inner := _SCHEME.fullmatch(value)) and (is_secret or inner[2]):
                        found.setdefault(inner[1] or inner[2], f"<{path}:secret>")
                    if is_secret:
                        found.setdefault(value, f"<{path}>")
                elif not is_last and left > 0:
                    # Not all that an object under the name `auth` holds is secret, such as its URL.
                    is_secret = is_secret and isinstance(value, dict | list | tuple)
                    is_a_row = is_a_row or type(value) is list
                    for name, member in _settings(value, most_settings):
                        left -= 1
                        if type(member) not in _NO_TEXT:
                            hides = is_secret or _is_secret(name, member, is_a_row)
                            below.append((f"{path}.{name}", member, hides, is_a_row))
            except Exception:  # a proxy for something that is not there, or a dict being changed
                continue
        level = below
    return {secret: path for secret, path in found.items() if _can_be_masked(secret)}


def _settings(holder: Any, most: int) -> Iterable[tuple[Any, Any]]:
    """The first attributes of an object, or the first items of a container."""
    if type(holder) in (list, tuple):
        return enumerate(holder[:_MOST_ITEMS])
    return () if isinstance(holder, type | ModuleType) else islice(members_of(holder), most)


def _is_secret(name: Any, value: Any, is_in_a_row: bool) -> bool:
    if type(name) is not str:
        return False
    if names_a_secret(name):
        return type(value) is not str or bool(secrets_among({name: value}))
    return not is_in_a_row and _names_a_key(name)  # a row's `key` is its id


@lru_cache(maxsize=4096)
def _names_a_key(name: str) -> bool:
    if name.lower().endswith("keys"):
        return names_a_secret(name[:-1])
    return bool(re.search(r"(\b|_)(key|KEY)$|Key$", name)) and not _PLAIN_KEY.search(name)


def members_of(holder: Any) -> Iterable[tuple[Any, Any]]:
    """A mapping's items, or an object's attributes."""
    if isinstance(holder, Mapping):
        return holder.items()
    slots = getattr(type(holder), "_fields", None) or getattr(type(holder), "__slots__", ())
    return [
        *getattr(holder, "__dict__", {}).items(),
        *((name, getattr(holder, name, None)) for name in slots if not name.startswith("__")),
    ]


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
