"""What a test lets the world choose from."""

from collections.abc import Mapping, Sequence
from typing import Any

from agentgraph.agent.approvals import Decision
from agentgraph.journal.steps import Question
from agentgraph.testing.scripted import ScriptError


class Offer:
    """Lists of values by key. `tool` also stands for `tool:2`, and for the same in any child."""

    def __init__(self, name: str, lists: Mapping[str, Sequence[Any]] | None) -> None:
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
