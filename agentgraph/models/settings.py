"""Settings from the environment and from `.env`. Reading them never changes `os.environ`."""

import os

from agentgraph.errors import ModelError
from agentgraph.text import is_secret_name, register_secret


def from_environment(name: str) -> str:
    """The variable's value, or "" if it is unset or blank."""
    return os.environ.get(name, "").strip()


def read_dotenv() -> dict[str, str]:
    """The non-blank values of the nearest `.env`, in the working directory or above it."""
    from dotenv import dotenv_values, find_dotenv

    path = ".env"
    try:
        path = find_dotenv(usecwd=True)
        # With interpolation, a downloaded .env could copy a key out of the environment.
        values = dotenv_values(path, interpolate=False, encoding="utf-8-sig") if path else {}
    except (OSError, UnicodeError) as error:
        cause = error.strerror if isinstance(error, OSError) else "it is not UTF-8"
    else:
        settings = {name: value.strip() for name, value in values.items() if value}
        for name in filter(is_secret_name, settings):
            register_secret(settings[name])
        return {name: value for name, value in settings.items() if value}
    # Raised out here, because a decoding error holds the file's bytes, keys included.
    raise ModelError(f"Cannot read {path}: {cause}. Make it a readable UTF-8 file, or remove it.")


def setting(name: str) -> str:
    """The value in the environment, else in `.env`, else ""."""
    return from_environment(name) or read_dotenv().get(name, "")
