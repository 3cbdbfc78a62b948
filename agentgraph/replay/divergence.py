"""Saying where and how a replay parts from its recording."""

import difflib
import json
from typing import Any

from agentgraph.errors import ReplayError
from agentgraph.journal.steps import Scope, Step
from agentgraph.support.secrets import redact
from agentgraph.support.text import visible

_MOST_LINES = 60
_WIDEST_LINE = 160


def divergence(run_id: str, scope: Scope, step: Step, what: str, diff: str = "") -> ReplayError:
    """The error for a step that did `what`."""
    inside = "".join(f"step {index}, child {key!r}, " for index, key in scope.address)
    message = visible(f"Run {run_id} diverges at {inside}step {step.index}: {step.node} {what}.")
    return ReplayError(f"{message}\n{diff}".rstrip(), step.index, step.node, diff)


def show_change(then: Any, now: Any, names: tuple[str, str] = ("recorded", "now")) -> str:
    """A unified diff of two JSON values, fit for a terminal."""
    found = list(difflib.unified_diff(_lines(then), _lines(now), *names, n=2, lineterm=""))
    if len(found) > _MOST_LINES:
        found[_MOST_LINES:] = [f"… and {len(found) - _MOST_LINES} more lines"]
    return "\n".join(map(visible, found))


def _lines(value: Any) -> list[str]:
    text = redact(json.dumps(value, indent=2, ensure_ascii=False, default=repr))
    # Long lines are folded, never cut: the change may be at the far end of a prompt.
    return [
        line[start : start + _WIDEST_LINE]
        for line in text.replace("\\n", "\\n\n").split("\n")
        for start in range(0, len(line), _WIDEST_LINE)
    ]
