"""Which crashes are worth a trial.

Deps are state too, and any of the user's code may change them. So two crashes are the same only if
none of that code runs between them, and the writes between them tell of none. The agents' own nodes
change nothing but the journal.
"""

from typing import NamedTuple

from pydantic_core import from_json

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
    "race_decided": "that {winner} won the race",
    "run_stopped": "that the run is {status}",
}


class Write(NamedTuple):
    """A write to the journal, by its last event."""

    words: str
    kind: str
    scope: int
    node: str | None
    is_done: bool
    is_idempotent: bool

    @classmethod
    def of(cls, line: bytes) -> "Write":
        """The write that ends with this line."""
        event = from_json(line)
        words = _WRITES.get(event["kind"], "the " + event["kind"].replace("_", " "))
        return cls(
            "storing " + words.format_map(event | {"target": event.get("target") or "END"}),
            event["kind"],
            event["scope"],
            event.get("node"),
            event.get("status") == "done",
            event.get("idempotent", False),
        )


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

    def is_in_agent(self, scope: Scope) -> bool:
        """Whether the node under way in `scope` is one of the agents' own."""
        assert scope.current
        return not self._nodes[*scope.route, scope.current.node][0]

    def at(self, write: Write) -> list[str]:
        """The crashes to try at a write."""
        kind, has_run, self.has_user_code_run = write.kind, self.has_user_code_run, False
        if not self._reduces or (self._has_turns and kind != "run_stopped"):
            return [BEFORE, AFTER]
        if kind == "run_resumed" or write.is_done:
            return []  # as good as no crash, or as one just after the last step
        may_matter = has_run or self._users.get(write.scope, True) or kind == "question_answered"
        if kind == "run_stopped" or write.is_idempotent:
            return [BEFORE] * may_matter  # after it, the process has nothing more to lose
        return [BEFORE, AFTER] if may_matter else [AFTER] * (kind == "effect_started")
