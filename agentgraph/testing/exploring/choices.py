"""What can go another way in a trial, and how one way is chosen."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from pydantic_core import from_json

from agentgraph.agent.approvals import Decision
from agentgraph.journal.steps import Question, Scope
from agentgraph.models import ToolCall
from agentgraph.support.functions import Function, defining_function, name_of
from agentgraph.support.secrets import redact
from agentgraph.testing.scripted import ScriptError
from agentgraph.view.wording import one_line


class Point(NamedTuple):
    """A choice that a trial came to, after `steps` steps. `trail` is a hash of its choices so far."""

    name: str
    options: Sequence[str]
    is_fault: bool
    trail: int
    steps: int


class Chooser:
    """Takes the `wanted` option at each point that it names, and the first at any other."""

    def __init__(self, wanted: Mapping[str, str]) -> None:
        self.wanted = wanted
        self.made: dict[str, str] = {}
        self.points: list[Point] = []
        self.faults = 0
        self.steps = 0
        self.trail = 0
        self._seen: dict[str, int] = {}

    def choose(self, label: str, options: Sequence[str], is_fault: bool = False) -> int:
        """The index of an option. With `is_fault`, any but the first is a fault."""
        name = label
        while name in self._seen:  # a key may end in a number too
            self._seen[label] += 1
            name = f"{label} #{self._seen[label]}"
        self._seen[name] = 1
        self.trail = hash((self.trail, name, *options))
        self.points.append(Point(name, options, is_fault, self.trail, self.steps))
        if (option := self.wanted.get(name)) is None or option not in options:
            return 0
        self.made[name] = option
        self.faults += is_fault
        return options.index(option)


def distinct(texts: Iterable[str]) -> list[str]:
    """`texts`, with a number on each that has come before."""
    found: list[str] = []
    for text in texts:
        found.append(f"{text} ({len(found) + 1})" if text in found else text)
    return found


def shown(value: Any) -> str:
    """A value in a few words that are the same in every process."""
    if type(value) is bool:
        return str(value)
    if isinstance(value, ToolCall):
        return one_line(f"{value.name}({value.arguments})", 60)
    if isinstance(value, list | tuple) and any(isinstance(part, ToolCall) for part in value):
        return " and ".join(map(shown, value))
    return name_of(value) if callable(value) else one_line(redact(repr(value)), 60)


class Offer:
    """The values that a test lists for each key. `tool` also stands for `tool:2`, in any child too."""

    def __init__(self, name: str = "", lists: Mapping[str, Sequence[Any]] | None = None) -> None:
        self.name = name
        self._lists = lists or {}
        self._wanted: set[str] = set()
        self._used: set[str] = set()
        if not isinstance(self._lists, Mapping) or not all(
            isinstance(v, list | tuple) for v in self._lists.values()
        ):
            raise ScriptError(
                f'Give {name} as a list for each key, such as {name}={{"key": [one, other]}}.'
            )

    def get(self, key: str) -> Sequence[Any] | None:
        """The values for a whole key, if there are any."""
        self._wanted.add(key)
        last = key.rpartition("/")[2]
        for name in (key, last, last.partition(":")[0]) if self._lists else ():
            if name in self._lists:
                self._used.add(name)
                return self._lists[name]
        return None

    def check_used(self) -> None:
        """Raise if some key never came up, as a misspelt one would not."""
        for key in self._lists.keys() - self._used:
            advice = (
                f"Use one of these: {', '.join(sorted(self._wanted))}."
                if self._wanted
                else "Remove it."
            )
            raise ScriptError(f"{key!r} is in {self.name}=, but no trial came to it. {advice}")


def every_answer(question: Question) -> list[Any] | None:
    """All the answers to a question, or None if there are too many to list."""
    return _values(question.schema, question)


def _values(schema: dict[str, Any], question: Question) -> list[Any] | None:
    if "$ref" in schema:
        name = schema["$ref"].rpartition("/")[2]
        if name == "Decision" and "tool" in (question.about or ()):
            return [Decision(True, True)] * (question.about["requires_approval"] == "once")
        return _values(question.schema["$defs"][name], question)
    if "anyOf" in schema:
        members = [_values(member, question) for member in schema["anyOf"]]
        values = [value for member in members for value in member or ()]
        return None if None in members else sorted(values, key=lambda v: isinstance(v, Decision))
    if "enum" in schema or "const" in schema:
        return list(schema.get("enum") or [schema["const"]])
    if schema.get("type") in ("boolean", "null"):
        return [True, False] if schema["type"] == "boolean" else [None]
    return None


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
    """Says which crashes are worth a trial.

    Any of the user's code may change deps, so two crashes are the same only if none of that code
    runs between them. The agents' own nodes change nothing but the journal. With `has_turns`, any
    crash may let a thread's next message in, so none is skipped.
    """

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
