"""Text and JSON from an argument, a file or standard input."""

import json
import re
import sys
from datetime import timedelta
from pathlib import Path
from typing import Any, NoReturn

from agentgraph.cli.errors import UsageError


def read_text(argument: str) -> str:
    """The argument itself; or the file that `@file` names; or for `-`, standard input.

    `@@` at the start stands for a plain `@`.
    """
    if argument.startswith("@@"):
        return argument[1:]
    if argument != "-" and not argument.startswith("@"):
        return argument
    source = "Standard input" if argument == "-" else argument[1:]
    try:
        data = (
            sys.stdin.buffer.read() if argument == "-" else Path(source).expanduser().read_bytes()
        )
        return data.decode("utf-8-sig").replace("\r\n", "\n").removesuffix("\n")
    except OSError as error:
        raise UsageError(
            f"{source} cannot be read: {error.strerror}. For text that starts with @, write @@."
        ) from None
    except UnicodeDecodeError:
        raise UsageError(f"{source} is not UTF-8 text. Save it as UTF-8.") from None


def parse_json(text: str) -> Any:
    """The value in `text`. `ValueError` if that is not JSON, or could be read in two ways."""
    return json.loads(text, object_pairs_hook=_without_repeats, parse_constant=_refuse_constant)


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    found: dict[str, Any] = {}
    for key, value in pairs:
        if key in found:
            raise ValueError(f"the key {key!r} is given twice")
        found[key] = value
    return found


def _refuse_constant(name: str) -> NoReturn:
    raise ValueError(f"JSON has no {name}")


def read_tags(given: list[str] | None) -> dict[str, str] | None:
    """The tags in `--tag NAME=VALUE` options, if there are any."""
    if bad := [text for text in given or () if not all(text.partition("="))]:
        raise UsageError(f"--tag takes NAME=VALUE, not {bad[0]!r}.")
    return dict(text.split("=", 1) for text in given) if given else None


def read_duration(text: str) -> timedelta:
    """A length of time such as `30d`."""
    units = {"s": "seconds", "m": "minutes", "h": "hours", "d": "days", "w": "weeks"}
    if not (match := re.fullmatch(r"(\d{1,6}(?:\.\d+)?) *([smhdw])", text.strip().lower())):
        raise UsageError(
            f"{text!r} is no length of time. Give a number and s, m, h, d or w, as in 30d."
        )
    return timedelta(**{units[match[2]]: float(match[1])})
