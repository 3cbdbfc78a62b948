"""Where requests go, and which key may go with them."""

import re
from dataclasses import dataclass, field
from urllib.parse import urlsplit

from agentgraph.errors import ModelError
from agentgraph.models.settings import from_environment, read_dotenv, setting
from agentgraph.support.secrets import register_secret


@dataclass(frozen=True)
class Provider:
    """The settings that name a provider's key and its server, and its own server's `url`.

    The HTTP client keeps only OpenAI's kind of key from the host that a redirect leads to.
    """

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
