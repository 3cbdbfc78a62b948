"""Printing, and the exit codes.

Results go to stdout, and remarks and errors to stderr. Keys are masked, control characters are
escaped, and an error takes one line.
"""

import json
import os
import sys
import sysconfig
import traceback
from contextlib import ExitStack, redirect_stdout
from contextvars import ContextVar
from enum import IntEnum
from itertools import takewhile
from pathlib import Path
from typing import Any, TextIO

import typer

import agentgraph
from agentgraph import AgentGraphError
from agentgraph.journal.failure import Failure
from agentgraph.support.secrets import known_secrets, masked, redact, without
from agentgraph.support.text import shorten, visible

_LONGEST_MESSAGE = 2000
wants_traceback = ContextVar("wants_traceback", default=False)
diversion = ExitStack()
"""Closing this undoes `reserve_stdout`."""


def say(text: str) -> None:
    """Print a result."""
    _write(redact(text), sys.stdout)


def say_in_full(text: str) -> None:
    """Print what a person is to decide on. Only known keys are masked, so nothing can hide as one."""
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
    safe = masked(value, known_secrets(), only_known=True)
    print(json.dumps(safe, indent=2, default=str), flush=True)  # so a cost keeps its digits


class ExitCode(IntEnum):
    """How a command ended. `REFUSED` is bad usage, or any other mistake that kept it from starting."""

    DONE = 0
    FAILED = 1
    REFUSED = 2
    PAUSED = 3
    CANCELLED = 4
    WAITING = 5
    INTERRUPTED = 130


class UsageError(AgentGraphError):
    """A command cannot do what it was asked. The message names the cause and the fix."""


def report(error: BaseException) -> None:
    """Print an error as one line, after its traceback if that was asked for."""
    secrets = known_secrets(error=error)
    if wants_traceback.get():
        note(redact("".join(traceback.format_exception(error)).rstrip(), secrets))
    if isinstance(error, KeyboardInterrupt):
        note("\nInterrupted.")
    else:
        note(f"Error: {shorten(flattened(redact(_describe(error), secrets)), _LONGEST_MESSAGE)}")


def _describe(error: BaseException) -> str:
    if isinstance(error, typer.TyperException):
        context = getattr(error, "ctx", None)
        command = context.command_path if context else "agentgraph"
        return f"{error.format_message().rstrip('.')}. See: {command} --help"
    if isinstance(error, SyntaxError) and error.filename and Path(error.filename).is_file():
        return f"{type(error).__name__}: {error.msg} ({error.filename}, line {error.lineno})"
    frame = _users_frame(error)
    place = frame and f"{frame.filename}, line {frame.lineno}, in {frame.name}"
    if isinstance(error, AgentGraphError):  # its fix comes last, and may be a command to copy
        return f"{place}: {error}" if place else str(error)
    return f"{Failure.of(error)} ({place})" if place else str(Failure.of(error))


def _users_frame(error: BaseException) -> traceback.FrameSummary | None:
    """The innermost line of the user's code; if that is installed, the line that we called."""
    frames = [f for f in traceback.extract_tb(error.__traceback__) if f.filename[:1] != "<"]
    libraries = [sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib")]
    ours = list(agentgraph.__path__)
    own = [frame for frame in frames if not _is_in(frame, libraries + ours)]
    called = list(takewhile(lambda frame: not _is_in(frame, ours), reversed(frames)))
    return next(reversed(own or called), None)


def _is_in(frame: traceback.FrameSummary, folders: list[str]) -> bool:
    return any(map(Path(frame.filename).is_relative_to, folders))
