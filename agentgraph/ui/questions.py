"""A question as its card shows it: what is asked, how it stands, and what came of the answer."""

import time
from typing import Any, Literal

from agentgraph.journal import events as ev
from agentgraph.journal.fold import Record
from agentgraph.journal.steps import Question
from agentgraph.journal.summary import is_agent
from agentgraph.support.secrets import MASK
from agentgraph.view.effects import kind_of

Json = dict[str, Any]
_FIELDS = ("id", "node", "asked_at", "prompt", "about", "schema", "deadline", "waits_for", "event")


def state_of(
    record: Record, question: Question
) -> Literal["open", "answered", "expired", "closed"]:
    """A question stays open while an answer to one beside it has the run going."""
    if question.answered:
        return "answered"
    if question.expired or question.is_overdue(time.time()):
        return "expired"
    step = record.scopes[question.scope].current
    is_pending = record.status == "running" and step is not None and question in step.questions
    return "open" if is_pending or question.id in record.waiting else "closed"


def question_json(record: Record, question: Question) -> Json:
    """`refusals` are the reasons for which answers were turned down."""
    since, state = record.events[question.seq :], state_of(record, question)
    refusals = [
        event.reason
        for event in since
        if (isinstance(event, ev.AnswerRejected) and event.id == question.id)
        or (isinstance(event, ev.EventRejected) and _name_of(event, record) == question.event)
    ]
    return {name: getattr(question, name) for name in _FIELDS} | {
        "state": state,
        "in_doubt": question.in_doubt is not None,
        "answer": question.answer,
        "refusals": refusals,
        "trouble": _trouble(record, question, since) if question.answered else None,
        "arguments_schema": arguments_schema(record, question) if state == "open" else None,
    }


def _name_of(rejected: ev.EventRejected, record: Record) -> str:
    received = (event for event in record.events if isinstance(event, ev.EventReceived))
    return next((event.name for event in received if event.number == rejected.number), "")


def _trouble(record: Record, question: Question, since: list[ev.Stored]) -> str | None:
    """The first error after the answer that the run got past, as an agent does a tool's."""
    for event in since:
        if event.at < (question.answered_at or 0):
            continue
        if isinstance(event, ev.EffectFailed) and event.error and not event.retrying:
            return f"{event.key} raised {event.error}"
        if isinstance(event, ev.StepFinished) and event.error:
            return f"{event.node} raised {event.error}"
    return None


def arguments_schema(record: Record, question: Question) -> Json | None:
    """For an approval: the tool's parameters, as the model was last shown them.

    None also if a secret was masked in the arguments, since an edit would send the mask.
    """
    scope, about = record.scopes[question.scope], question.about
    if not (is_agent(scope.shape) and isinstance(about, dict) and "call_id" in about):
        return None
    if MASK in repr(about):
        return None
    for step in reversed(scope.steps):
        for effect in reversed(step.effects):
            if kind_of(effect, arguments := effect.arguments) == "model":
                tools = {tool["name"]: tool["parameters"] for tool in arguments["request"]["tools"]}
                return tools.get(about["tool"])
    return {"type": "object"}  # a fork that began after the model's call
