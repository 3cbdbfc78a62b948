"""Where requests go, and which key may go with them."""

import re
from dataclasses import dataclass, field
from urllib.parse import urlsplit

from agentgraph.errors import ModelError
from agentgraph.models.settings import from_environment, read_dotenv, setting
from agentgraph.support.secrets import register_secret

KEY = "OPENAI_API_KEY"
BASE_URL = "OPENAI_BASE_URL"
_OPENAI_URL = "https://api.openai.com/v1"


@dataclass(frozen=True)
class Endpoint:
    """A server and its key. Only a `trusted` one gets the environment's OpenAI account headers."""

    url: str = field(repr=False)
    key: str = field(repr=False)
    key_source: str
    trusted: bool


def find_endpoint(base_url: str | None, api_key: str | None) -> Endpoint:
    """The endpoint for these options, with the environment and `.env` filling the gaps."""
    if base_url is not None:
        return _checked(Endpoint(base_url, api_key or "", "api_key", trusted=False))
    url, key = from_environment(BASE_URL), api_key or from_environment(KEY)
    saved = {} if url and key else read_dotenv()
    # Anyone can leave a .env in a repository, so a server that it alone names is a stranger.
    trusted = bool(url) or saved.get(BASE_URL, _OPENAI_URL).rstrip("/") == _OPENAI_URL
    url = url or saved.get(BASE_URL, _OPENAI_URL)
    if api_key:
        return _checked(Endpoint(url, api_key, "api_key", trusted))
    if key and trusted:
        return _checked(Endpoint(url, key, f"{KEY} in the environment", trusted))
    if KEY in saved:
        return _checked(Endpoint(url, saved[KEY], f"{KEY} in .env", trusted))
    if key:
        raise ModelError(
            f"The environment's {KEY} is not sent to {address(url)}, which only .env names. "
            f"Put that server's key in .env too, or export {BASE_URL}."
        )
    raise ModelError(f"There is no API key. Set {KEY} in the environment or in .env.")


def configured_url() -> str:
    """Where a model with no `base_url` of its own sends its requests."""
    url = setting(BASE_URL) or _OPENAI_URL
    check_url(url, BASE_URL)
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
    check_url(endpoint.url, BASE_URL)
    if not re.fullmatch(r"[ -~]*", endpoint.key):
        raise ModelError(
            f"{endpoint.key_source} holds a line break or a character outside ASCII. "
            "Copy the key again."
        )
    return endpoint
