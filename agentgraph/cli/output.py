"""Printing. Results go to stdout and remarks to stderr, with keys hidden and controls shown."""

import json
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout
from typing import Any, TextIO

from agentgraph.runtime.masking import for_a_person
from agentgraph.text import known_secrets, redact, visible


def say(text: str = "") -> None:
    """Print a result."""
    _write(text, sys.stdout)


def note(text: str = "") -> None:
    """Print a remark."""
    _write(text, sys.stderr)


def _write(text: str, screen: TextIO) -> None:
    encoding = screen.encoding or "utf-8"
    safe = visible(redact(text)).encode(encoding, "backslashreplace").decode(encoding)
    print(safe, file=screen, flush=True)


def one_line(text: str) -> str:
    """`text` on one line, so that no part of it can pass for a line of the command's own."""
    return " ".join(filter(None, map(str.strip, text.split("\n"))))


def readable_json(value: Any) -> str:
    """Indented JSON for people, with letters of any alphabet as they are if stdout can hold them."""
    is_unicode = (sys.stdout.encoding or "utf-8").lower().startswith("utf")
    return json.dumps(value, indent=2, ensure_ascii=not is_unicode)


def print_json(value: Any) -> None:
    """Print JSON for a script. It is ASCII, so it holds no control characters."""
    print(json.dumps(for_a_person(value, known_secrets()), indent=2), flush=True)


@contextmanager
def stdout_reserved(reserved: bool) -> Iterator[None]:
    """Send to stderr whatever the user's code, or a program that it starts, prints meanwhile."""
    if not reserved:
        yield
        return
    sys.stdout.flush()
    saved = os.dup(1)
    os.dup2(2, 1)
    try:
        with redirect_stdout(sys.stderr):
            yield
    finally:
        sys.stdout.flush()
        os.dup2(saved, 1)
        os.close(saved)
