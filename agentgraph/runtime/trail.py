"""What a node did before it stopped, and has not come to again now that it runs from its top.

A node that is resumed or recovered meets all of that before it does anything new. One that does
not has changed, and might repeat an effect under another key or pass over a person's answer.
"""

from collections.abc import Iterator

from agentgraph.journal.steps import Activity, Step


class Trail:
    """The marks that a visit's present attempt has left, each as it is written: `ctx.ask('ok')`."""

    def __init__(self, activity: Activity) -> None:
        self._activity = activity
        self._holds_answer = dict(_marks(activity))

    def reach(self, label: str) -> None:
        """The node has come to this call again."""
        self._holds_answer.pop(label, None)

    def passed_over(self, asking_for: str | None = None, answers_only: bool = False) -> str | None:
        """The first mark not reached, unless a person waived it for an effect other than `asking_for`."""
        if not self._holds_answer:
            return None
        waived = {
            question.about.get("passed_over")
            for question in self._activity.questions
            if question.in_doubt not in (None, asking_for) and question.answered
        }
        for label, holds_answer in self._holds_answer.items():
            if label not in waived and (holds_answer or not answers_only):
                return label
        return None


def label_of(kind: str, key: str) -> str:
    """A call of `ctx`, as errors and questions show it."""
    return f"ctx.{kind}({key!r})"


def _marks(activity: Activity) -> Iterator[tuple[str, bool]]:
    # A retry may take another way, so what earlier attempts did is no mark.
    for key, effects in activity.effects.items():
        if any(
            e.status in ("started", "done") and not e.idempotent and e.attempt == activity.retries
            for e in effects
        ):
            yield label_of("effect", key), False
    for key, children in activity.children.items():
        if children[-1].attempt == activity.retries:
            steps: list[Step] = [step for track in children[-1].walk() for step in track.visits]
            holds_answer = any(q.answered for step in steps for q in step.questions)
            if holds_answer or any(not e.idempotent for step in steps for e in step.effects):
                yield label_of("call", key), holds_answer
    for question in activity.questions:
        if question.answered and not question.in_doubt and question.attempt == activity.retries:
            yield label_of("ask", question.key), True
