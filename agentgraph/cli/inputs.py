"""Text and JSON from an argument, a file or standard input."""

import json
import sys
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
