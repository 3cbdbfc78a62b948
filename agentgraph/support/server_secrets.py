"""Finding the secrets in a server's settings, so that `redact` hides them when they are echoed."""

import logging
import re
from base64 import b64encode
from collections.abc import Iterable, Mapping, Sequence
from itertools import pairwise
from urllib.parse import unquote, unquote_plus, urlsplit

from agentgraph.support.secrets import names_a_secret, redact, register_secret

_TOKEN_SHAPE = re.compile(r"(?=[\w-]*\d)[\w-]{20,}")
_LOGIN = re.compile(r"://([^/:@\s]*:[^/\s]+)@")
# As in --token=VALUE, Authorization: Bearer VALUE and {"password": "VALUE"}.
_SETTING = re.compile(r"""([\w-]+)["']?\s*[:=]\s*["']?(?:(?:Bearer|Basic) )?(?=([^\s"'&;]+))""")
_SCHEME = re.compile(r"^[A-Z][A-Za-z]* (?=\S)")
_LOGGERS_OF_URLS = (
    "httpx2",
    "anthropic._base_client",
    "mcp.client.streamable_http",
    "mcp.client.sse",
)


def hide_in_command(command: Sequence[str], env: Mapping[str, str]) -> None:
    """Register what is named like a secret. Shape says nothing here, since paths have it too."""
    _hide_named(env.items(), for_server=True)
    options = (pair for pair in pairwise(command) if re.fullmatch(r"--(?!no-)[\w-]+", pair[0]))
    _hide_named((pair for pair in options if not pair[1].startswith("--")), for_server=False)
    for text in (*command, *env.values()):
        _hide_named(_SETTING.findall(text), for_server=False)
        for login in _LOGIN.findall(text):
            register_secret(login)


def hide_in_request(url: str, headers: Mapping[str, str]) -> None:
    """Register what is named like a secret, and keep it out of the libraries' logs."""
    parts = urlsplit(url)
    query = re.findall(r"([^&=]+)=([^&]*)", parts.query)
    decoded = [(unquote_plus(name), unquote_plus(value)) for name, value in query]
    passwords = [("password", spell(parts.password or "")) for spell in (str, unquote)]
    if parts.password:
        login = unquote(f"{parts.username}:{parts.password}")
        register_secret(b64encode(login.encode()).decode())
    _hide_named([*headers.items(), *query, *decoded, *passwords], for_server=True)
    for name in _LOGGERS_OF_URLS:
        logging.getLogger(name).addFilter(_redact_record)


def hide_tokens(url: str, headers: Mapping[str, str]) -> None:
    """Register what is shaped like a token, for a server that may take its key under any name."""
    parts = urlsplit(url)
    for token in _TOKEN_SHAPE.findall(" ".join([parts.path, parts.query, *headers.values()])):
        register_secret(token)


def _hide_named(pairs: Iterable[tuple[str, str]], *, for_server: bool) -> None:
    for name, value in pairs:
        if names_a_secret(name, for_server):
            # A server may echo the token without its "Bearer", or one cookie of several.
            for part in (value, *re.split(r"[\s;]+", _SCHEME.sub("", value))):
                register_secret(part)


def _redact_record(record: logging.LogRecord) -> bool:
    message = record.getMessage()
    if (safe := redact(message)) != message:
        record.msg, record.args = safe, ()
    return True
