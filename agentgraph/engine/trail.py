"""What a node did before it stopped, and has not come to again now that it runs from its top.

A node that is resumed or recovered meets all of that before it does anything new. One that does
not has changed, and might repeat an effect under another key or pass over a person's answer.
"""

from collections.abc import Iterator
from typing import NamedTuple

from agentgraph.errors import DriftError
from agentgraph.journal.events import Aside
from agentgraph.journal.steps import Activity, Step


class _Mark(NamedTuple):
    label: str
    holds_answer: bool
    aside: Aside


class Trail:
    """The marks that a visit's present attempt has left, each as it is written: `ctx.ask('ok')`."""

    def __init__(self, activity: Activity) -> None:
        self._activity = activity
        # What handled an error is no mark, since the error may not come again.
        self._ahead = {mark.label: mark for mark in _marks(activity) if mark.aside != "error"}

    def reach(self, label: str) -> None:
        """The node has come to this call again."""
        self._ahead.pop(label, None)

    def passed_over(self, asking_for: str | None, answers_only: bool) -> str | None:
        """The first mark that should have come before anything new."""
        for mark in self._open(asking_for):
            if not mark.aside and (mark.holds_answer or not answers_only):
                return mark.label
        return None

    def unread_answer(self, node: str) -> DriftError | None:
        """The error for a node that ends here, if it would ignore a person's answer."""
        for mark in self._open(None):
            if mark.holds_answer:
                return drift(
                    node,
                    f"ends without coming to {mark.label}, so a person's answer would be ignored",
                )
        return None

    def _open(self, asking_for: str | None) -> list[_Mark]:
        """The marks not reached, but for those waived for an effect other than `asking_for`."""
        if not self._ahead:
            return []
        waived = {
            question.about.get("passed_over")
            for question in self._activity.questions
            if question.in_doubt not in (None, asking_for) and question.answered
        }
        return [mark for mark in self._ahead.values() if mark.label not in waived]


def drift(node: str, problem: str) -> DriftError:
    """The error for a node that takes another way than before it stopped."""
    fix = "Undo the change in its code or deps and recover the run, or else cancel it."
    return DriftError(f"{node} now {problem}. {fix}")


def label_of(kind: str, key: str) -> str:
    """A call of `ctx`, as errors and questions show it."""
    return f"ctx.{kind}({key!r})"


def _marks(activity: Activity) -> Iterator[_Mark]:
    # A retry may take another way, so what earlier attempts did is no mark.
    for key, effects in activity.effects.items():
        for e in effects:
            if (
                e.status in ("started", "done")
                and not e.idempotent
                and e.attempt == activity.retries
            ):
                yield _Mark(label_of("effect", key), False, e.aside)
    for key, (*_, child) in activity.children.items():
        if child.attempt == activity.retries:
            steps: list[Step] = [step for scope in child.walk() for step in scope.visits]
            holds_answer = any(q.answered for step in steps for q in step.questions)
            if holds_answer or any(not e.idempotent for step in steps for e in step.effects):
                yield _Mark(label_of("call", key), holds_answer, child.aside)
    for question in activity.questions:
        if question.answered and not question.in_doubt and question.attempt == activity.retries:
            yield _Mark(label_of("ask", question.key), True, question.aside)
