"""An error with its traceback, its causes and its members, as JSON and as text."""

from collections.abc import Iterator
from dataclasses import asdict
from typing import Any

from agentgraph.journal.failure import Failure
from agentgraph.journal.fold import Record
from agentgraph.view.facts import focus_of
from agentgraph.view.wording import counted, one_line

_MOST_MEMBERS = 10


def error_json(failure: Failure) -> dict[str, Any]:
    """`frames` begins with the line that raised. What is empty is left out."""
    parts = {
        "frames": [asdict(frame) for frame in reversed(failure.frames)],
        "cause": failure.cause and error_json(failure.cause),
        "members": [error_json(member) for member in failure.members],
    }
    return {"text": str(failure)} | {name: part for name, part in parts.items() if part}


def why_it_failed(record: Record) -> str:
    """The traceback of a failed run, with the user's frames first. Empty for any other run."""
    if record.status != "failed" or not record.error:
        return ""
    scope = focus_of(record)
    where = f" in step {scope.current.index} ({scope.current.node})" if scope.current else ""
    child = f" of {' > '.join(key for _, key in scope.address)}" if scope.address else ""
    return "\n".join([one_line(f"It failed{where}{child}:", 400), *_lines(record.error)])


def _lines(failure: Failure, lead: str = "") -> Iterator[str]:
    yield one_line(f"{lead}{failure}", 400)
    frames = failure.frames[::-1]
    for frame in (frame for frame in frames if not frame.is_library):
        yield one_line(f"  {frame.file}:{frame.line} in {frame.function}", 400)
        if frame.code:
            yield one_line(f"      {frame.code}", 400)
    if in_libraries := [frame for frame in frames if frame.is_library]:
        yield "  In libraries:"
        yield from (one_line(f"    {f.file}:{f.line} in {f.function}", 400) for f in in_libraries)
    for number, member in enumerate(failure.members[:_MOST_MEMBERS], 1):
        yield from (f"  | {line}" for line in _lines(member, f"{number}. "))
    if (hidden := len(failure.members) - _MOST_MEMBERS) > 0:
        yield f"  | and {counted(hidden, 'more error')}"
    if failure.cause:
        yield from _lines(failure.cause, "Caused by ")
