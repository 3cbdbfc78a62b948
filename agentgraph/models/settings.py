"""Settings and API keys from the environment and `.env`, and which server may get which key.

Reading them never changes `os.environ`.
"""

import os
import re
from dataclasses import dataclass, field
from pathlib import Path
from urllib.parse import urlsplit

from agentgraph.errors import ModelError
from agentgraph.support.secrets import register_secret, secrets_among

_ALWAYS_READ = ("OPENAI_API_KEY", "OPENAI_BASE_URL", "AGENTGRAPH_MODEL")


def from_environment(name: str) -> str:
    """The variable's value, or "" if it is unset or blank."""
    return os.environ.get(name, "").strip()


def read_dotenv(*wanted: str) -> dict[str, str]:
    """The non-blank values of the nearest `.env`, in the working directory or above it.

    A malformed line is an error if it names a setting that is `wanted`.
    """
    from dotenv import find_dotenv
    from dotenv.parser import parse_stream

    path = ".env"
    try:
        if not (path := find_dotenv(usecwd=True)):
            return {}
        # Not interpolated, or a downloaded .env could copy a key out of the environment.
        with Path(path).open(encoding="utf-8-sig") as file:
            lines = list(parse_stream(file))
    except (OSError, UnicodeError) as error:
        cause = error.strerror if isinstance(error, OSError) else "it is not UTF-8"
    else:
        settings = {line.key: (line.value or "").strip() for line in lines if line.key}
        for secret in secrets_among(settings):
            register_secret(secret)
        # Skipping a mistyped server would send its key and its prompts to the usual one.
        names = rf"\b({'|'.join((*_ALWAYS_READ, *wanted))})\b"
        for line in lines:
            if line.error and (ours := re.search(names, line.original.string)):
                raise ModelError(
                    f"Cannot read {ours[0]} in {path}. "
                    f"Write it as {ours[0]}=value, and close any quotes in the file."
                )
        return {name: value for name, value in settings.items() if value}
    # Raised out here, because a decoding error holds the file's bytes, keys included.
    raise ModelError(f"Cannot read {path}: {cause}. Make it a readable UTF-8 file, or remove it.")


def setting(name: str) -> str:
    """The value in the environment, else in `.env`, else ""."""
    return from_environment(name) or read_dotenv(name).get(name, "")


@dataclass(frozen=True)
class Provider:
    """A provider's API, the settings that hold its key and name its server, and its own `url`.

    Only OpenAI `follows_redirects`: the HTTP client strips only its kind of key from a request to
    another host.
    """

    api: str
    keys: tuple[str, ...]
    url_setting: str
    url: str
    follows_redirects: bool = False


@dataclass(frozen=True)
class Endpoint:
    """A server and its key. Only a `trusted` one gets the environment's account headers."""

    provider: Provider
    url: str = field(repr=False)
    key: str = field(repr=False)
    key_source: str
    trusted: bool

    @property
    def key_fix(self) -> str:
        """What to tell a user whose request was refused for its key."""
        if self.key:
            return f"Check {self.key_source}."
        return f"Pass api_key: {self.provider.keys[0]} is not sent to this server."


def find_endpoint(provider: Provider, base_url: str | None, api_key: str | None) -> Endpoint:
    """The endpoint for these options, with the environment and `.env` filling the gaps."""
    if base_url is not None:
        return _checked(Endpoint(provider, base_url, api_key or "", "api_key", trusted=False))
    url = from_environment(provider.url_setting)
    exported = next(filter(from_environment, provider.keys), None)
    saved = (
        {} if url and (api_key or exported) else read_dotenv(provider.url_setting, *provider.keys)
    )
    saved_url = saved.get(provider.url_setting, provider.url)
    # Anyone can leave a .env in a repository, so a server that it alone names is a stranger.
    trusted = bool(url) or saved_url.rstrip("/") == provider.url
    url = url or saved_url
    if api_key:
        key, source = api_key, "api_key"
    elif exported and trusted:
        key, source = from_environment(exported), f"{exported} in the environment"
    elif name := next(filter(saved.get, provider.keys), None):
        key, source = saved[name], f"{name} in .env"
    elif exported:
        raise ModelError(
            f"The environment's {exported} is not sent to {address(url)}, which only .env names. "
            f"Put that server's key in .env too, or export {provider.url_setting}."
        )
    else:
        raise ModelError(
            f"There is no API key. Set {provider.keys[0]} in the environment or in .env."
        )
    return _checked(Endpoint(provider, url, key, source, trusted))


def configured_url(provider: Provider) -> str:
    """Where a model with no `base_url` of its own sends its requests."""
    url = setting(provider.url_setting) or provider.url
    check_url(url, provider.url_setting)
    return url


def address(url: str) -> str:
    """`url` without a password or a query, so that it is fit to show and to store."""
    return re.sub(r"(?<=://)[^/]*@|[?#].*", "", url).rstrip("/")


def check_url(url: str, source: str) -> None:
    """Raise unless `url`, which came from `source`, names an HTTP server."""
    try:
        parts = urlsplit(url)
        valid = parts.scheme in ("http", "https") and bool(parts.hostname) and parts.port != 0
    except ValueError:
        valid = False
    if not valid or not url.isprintable() or " " in url:
        raise ModelError(f"{source} is not an HTTP address. Write it as http://localhost:8000/v1.")


def _checked(endpoint: Endpoint) -> Endpoint:
    register_secret(endpoint.key)
    check_url(endpoint.url, endpoint.provider.url_setting)
    if not re.fullmatch(r"[ -~]*", endpoint.key):
        raise ModelError(
            f"{endpoint.key_source} holds a line break or a character outside ASCII. "
            "Copy the key again."
        )
    return endpoint
