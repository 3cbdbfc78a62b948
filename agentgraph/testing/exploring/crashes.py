"""Which crashes are worth a trial.

Deps are state too, and any of the user's code may change them. So two crashes are the same only if
none of that code runs between them, and the writes between them tell of none. The agents' own nodes
change nothing but the journal.
"""

from typing import Any

from agentgraph.journal.steps import Scope
from agentgraph.support.functions import Function, defining_function

BEFORE, AFTER = "crash before", "crash after"
_WRITES = {
    "effect_started": "the start of {key}",
    "effect_finished": "the result of {key}",
    "effect_failed": "the error of {key}",
    "step_finished": "the step from {node} to {target}",
    "question_asked": "the question {key}",
    "child_started": "the start of the child {key}",
    "run_stopped": "that the run is {status}",
}


def describe(event: dict[str, Any]) -> str:
    """A write, by its last event."""
    words = _WRITES.get(event["kind"], "the " + event["kind"].replace("_", " "))
    return words.format_map(event | {"target": event.get("target") or "END"})


class CrashPoints:
    """With `has_turns`, any crash may let a thread's next message in, so that more of them count."""

    def __init__(self, reduces: bool, has_turns: bool) -> None:
        self.has_user_code_run = False
        self._reduces = reduces
        self._has_turns = has_turns
        self._users: dict[int, bool] = {}  # whether the user's code may run while that scope does
        self._nodes: dict[tuple[str, ...], tuple[bool, bool]] = {}

    def enter(self, scope: Scope, node: str, fn: Function) -> None:
        """Note that a node begins."""
        is_users = not defining_function(fn).__module__.startswith("agentgraph.agent.")
        # A child that was called from a branch of the user's has that node's other branches beside it.
        above, is_beside = self._nodes.get(scope.route[:-1], (False, False))
        is_beside = is_beside or (above and scope.aside is not None)
        self._nodes[*scope.route, node] = is_users, is_beside
        self._users[scope.number] = is_users or is_beside
        self.has_user_code_run |= is_users

    def at(self, event: dict[str, Any]) -> list[str]:
        """The crashes to try at a write."""
        kind, has_run, self.has_user_code_run = event["kind"], self.has_user_code_run, False
        if not self._reduces or (self._has_turns and kind != "run_stopped"):
            return [BEFORE, AFTER]
        if kind == "run_resumed" or event.get("status") == "done":
            return []  # as good as no crash, or as one just after the last step
        may_matter = has_run or self._users.get(event["scope"], True) or kind == "question_answered"
        if kind == "run_stopped" or event.get("idempotent"):
            return [BEFORE] * may_matter  # after it, the process has nothing more to lose
        return [BEFORE, AFTER] if may_matter else [AFTER] * (kind == "effect_started")
