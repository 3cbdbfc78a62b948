"""Exit codes, and the one place where an exception becomes a line."""

import sysconfig
import traceback
from contextvars import ContextVar
from enum import IntEnum
from itertools import takewhile
from pathlib import Path

import typer

import agentgraph
from agentgraph import AgentGraphError
from agentgraph.cli.output import flattened, note
from agentgraph.journal.failure import Failure
from agentgraph.support.secrets import known_secrets, redact
from agentgraph.support.text import shorten

_LONGEST_MESSAGE = 2000
wants_traceback = ContextVar("wants_traceback", default=False)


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
