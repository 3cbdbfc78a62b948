"""Reuse, raise, run or ask: what becomes of a call when a node comes to it."""

# A node runs again from its top after a pause, a crash or an error, and a graph can loop back to
# it. An effect that is not `idempotent` is irreversible, and a try of it is *done* (it returned),
# *failed* (its error shows that it did not take place) or *unknown* (anything else).
#
# 1. Done is done. Within a visit, the key is the effect's identity. The same arguments get the
#    recorded result, and other arguments are a question for a person.
# 2. Unknown is never tried again without a person, in this visit or a later one.
# 3. Replay first. Nothing new and irreversible begins while the node has recorded calls or answers
#    ahead of it. A visit that an error edge ended has lost its edits, so a later one asks as well.
#
# Why they hold. The intent is on disk before the call begins, so every try that may have taken
# place is in the record, as done or as unknown. A second try then comes under the same key in the
# same visit (1 and 2), under another key in the same visit (3, since the first was passed over), or
# in a later visit (2 and 3, unless the first visit finished and left its state to say so). Each
# time the verdict is "ask", and the fold lets one answer pay for one start. So only a person can
# make anything happen twice.
#
# Why they are quiet. Unchanged, deterministic code comes to the same calls with the same arguments,
# which are reused, and a failed effect is no obstacle to anything.
#
# The other two rules keep the wrong call from being made at all: a run belongs to its code
# (`engine/drift.py`), and a reply that was cut off is not used (`agent/consulting.py`).

from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal

from agentgraph.journal.fold import Record
from agentgraph.journal.steps import Activity, Effect, Question, Scope, Step
from agentgraph.state.codec import Codec

Verdict = tuple[Literal["reuse", "raise", "run", "ask"], Any]
Ahead = Mapping[str, bool]
"""The recorded calls that a node has not come to again, and whether each holds a person's answer."""


@dataclass(slots=True)
class Call:
    """An effect that a node wants, or a child. `result` stores its value.

    `arguments` is JSON by parameter name. A child's `digest` is the number of the scope that was
    given the same state, if any. With `by_name`, a doubt about its function counts under any key.
    """

    kind: Literal["effect", "call"]
    key: str
    name: str
    digest: str
    arguments: dict[str, Any]
    result: Codec
    idempotent: bool = False
    alias: str | None = None
    by_name: bool = False
    invoke: "partial[Any] | None" = None  # its first argument is the function


def decide(record: Record, scope: Scope, step: Step, call: Call, ahead: Ahead) -> Verdict:
    """What to do about `call`, with what that takes.

    To reuse: the effect or child. To raise: the failure. To ask: what is wrong and what a person
    should see, or None if that has been asked already.
    """
    activity, key = step.activity, call.key
    same: Effect | None = None
    if call.kind == "call":
        for child in activity.children.get(key, ()):
            if str(child.number) == call.digest:
                failure = child.current and child.current.activity.gave_up
                return ("raise", failure) if failure else ("reuse", child)
    elif same := activity.effect(key, call.digest, call.alias):
        if same.status == "done":
            return "reuse", same
        if same.status == "failed":
            return "raise", same.error
    if (call.kind, key) in activity.doubts:
        return "ask", None

    if call.kind == "call":
        if any(child.binding_effects() for child in activity.children.get(key, ())):
            about = {"child": call.name, "arguments": call.arguments}
            return "ask", ("already had effects, and is now given another state", about)
    elif not call.idempotent:
        for earlier in activity.effects.get(key, ()):
            if earlier.unknown:
                return "ask", _about(earlier, "may or may not have taken place")
            if earlier.status == "done" and not same:
                return "ask", _about(earlier, "already ran with other arguments")
        if left := _left_over(record, (*scope.route, step.node, key), call):
            story = "may or may not have taken place" if left.unknown else "already ran"
            return "ask", _about(left, f"{story} in an earlier visit")

    is_new = key not in activity.effects if call.idempotent else same is None
    # An idempotent effect repeats no harm, but may be just what a person has refused.
    if (
        is_new
        and ahead
        and (passed := [at for at, answers in ahead.items() if answers or not call.idempotent])
    ):
        return "ask", _passing_over(activity, call, passed, ahead)
    return "run", None


def recorded_calls(activity: Activity) -> dict[str, bool]:
    """What is `Ahead` of a node as it begins to run again."""
    ahead: dict[str, bool] = {}
    for kind, key, mark in activity.marks():
        if isinstance(mark, Scope):
            answers = any(q.answered for step in mark.every_step() for q in step.questions)
            binds = bool(mark.binding_effects())
        else:
            answers = isinstance(mark, Question) and mark.answered
            binds = isinstance(mark, Effect) and mark.is_binding
        if mark.expected and (answers or binds):
            is_event = isinstance(mark, Question) and mark.event
            ahead[label_of("receive" if is_event else kind, key)] = answers
    for doubt in activity.questions:
        if doubt.in_doubt and doubt.answered and doubt.answer != "fail":
            ahead.pop(doubt.about.get("passed_over"), None)  # a person let the node go past it
    return ahead


def label_of(kind: str, key: str) -> str:
    """A call of `ctx`, as errors and questions show it."""
    return f"ctx.{kind}({key!r})"


def _left_over(record: Record, place: tuple[str, ...], call: Call) -> Effect | None:
    if place in record.unsettled or not call.by_name:
        return record.unsettled.get(place)
    return next((e for e in record.unsettled.values() if e.unknown and e.name == call.name), None)


def _about(earlier: Effect, story: str) -> tuple[str, dict[str, Any]]:
    about = {"effect": earlier.name, "arguments": earlier.arguments}
    return story, about | ({"result": earlier.result} if earlier.status == "done" else {})


def _passing_over(
    activity: Activity, call: Call, passed: list[str], ahead: Ahead
) -> tuple[str, dict[str, Any]]:
    # One answer excuses one call, so questions that are open together each name another.
    named = {doubt.about.get("passed_over") for doubt in activity.doubts.values()}
    label = next((label for label in passed if label not in named), passed[0])
    story = f"is new, and the node has passed over {label}, which it reached before it stopped"
    if unread := next((other for other in passed if ahead[other] and other != label), None):
        story += f", and has not read the answer in {unread}"
    subject = "child" if call.kind == "call" else "effect"
    return story, {subject: call.name, "arguments": call.arguments, "passed_over": label}
