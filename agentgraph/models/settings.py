"""Settings from the environment and from `.env`. Reading them never changes `os.environ`."""

import os
import re
from pathlib import Path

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
