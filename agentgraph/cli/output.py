"""Printing. Results go to stdout and remarks to stderr, with keys hidden and controls shown."""

import json
import os
import sys
from contextlib import ExitStack, redirect_stdout
from typing import Any, TextIO

from agentgraph.support.secrets import known_secrets, masked, redact, without
from agentgraph.support.text import visible

diversion = ExitStack()
"""Closing this undoes `reserve_stdout`."""


def say(text: str) -> None:
    """Print a result."""
    _write(redact(text), sys.stdout)


def say_in_full(text: str) -> None:
    """Print what a person is to decide on. Text must not escape them by looking like a key."""
    _write(without(known_secrets(), text), sys.stdout)


def note(text: str = "") -> None:
    """Print a remark."""
    _write(redact(text), sys.stderr)


def warn(text: str) -> None:
    """Print a warning."""
    note(f"Warning: {flattened(text)}")


def _write(text: str, screen: TextIO) -> None:
    encoding = screen.encoding or "utf-8"
    safe = visible(text).encode(encoding, "backslashreplace").decode(encoding)
    print(safe, file=screen, flush=True)


def flattened(text: str) -> str:
    """`text` on one line, so that no part of it can pass for a line of the command's own."""
    return " ".join(filter(None, map(str.strip, text.split("\n"))))


def readable_json(value: Any) -> str:
    """Indented JSON for people, with letters of any alphabet as they are if stdout can hold them."""
    is_unicode = (sys.stdout.encoding or "utf-8").lower().startswith("utf")
    return json.dumps(value, indent=2, ensure_ascii=not is_unicode)


def reserve_stdout() -> None:
    """Until `print_json`, send to stderr what the user's code, or a program that it starts, prints."""
    sys.stdout.flush()
    saved = os.dup(1)
    diversion.callback(os.close, saved)
    diversion.callback(os.dup2, saved, 1)
    diversion.callback(sys.stdout.flush)
    os.dup2(2, 1)
    diversion.enter_context(redirect_stdout(sys.stderr))


def print_json(value: Any) -> None:
    """Print JSON for a script. It is ASCII, so it holds no control characters."""
    diversion.close()
    print(json.dumps(masked(value, known_secrets(), only_known=True), indent=2), flush=True)
