"""A question as its card shows it: what is asked, how it stands, and what came of the answer."""

import time
from collections.abc import Iterable, Iterator
from typing import Any, Literal

from agentgraph.journal import events as ev
from agentgraph.journal.fold import Record
from agentgraph.journal.steps import Question
from agentgraph.journal.summary import is_agent
from agentgraph.support.secrets import MASK
from agentgraph.view.conversation import kind_of
from agentgraph.view.status import race_lines

Json = dict[str, Any]
_FIELDS = ("id", "node", "asked_at", "prompt", "about", "schema", "deadline", "waits_for", "event")


def state_of(
    record: Record, question: Question
) -> Literal["open", "answered", "expired", "withdrawn", "closed"]:
    """A question stays open while an answer to one beside it has the run going."""
    if question.lost_race:
        return "withdrawn"
    if question.answered:
        return "answered"
    if question.expired or question.is_overdue(time.time()):
        return "expired"
    step = record.scopes[question.scope].current
    is_pending = record.status == "running" and step is not None and question in step.questions
    return "open" if is_pending or question.id in record.waiting else "closed"


def questions_json(record: Record, ids: Iterable[str]) -> Iterator[Json]:
    """Those that a person or an event answers. `refusals` say why answers were turned down."""
    refusals, troubles = _refusals(record), _troubles(record)
    races = race_lines(record)
    for id in ids:
        if (question := record.questions.get(id)) is None or question.waits_for == "clock":
            continue
        state, answered_at = state_of(record, question), question.answered_at
        own = refusals.get(("event", question.event) if question.event else ("answer", id), ())
        since = (text for at, text in troubles if answered_at and at >= answered_at)
        yield {name: getattr(question, name) for name in _FIELDS} | {
            "state": state,
            "doubt": _doubt_card(question) if question.in_doubt is not None else None,
            "race": races.get(question.races[0][:2]) if question.races else None,
            "answer": question.answer,
            "refusals": [reason for seq, reason in own if seq >= question.seq],
            "trouble": next(since, None) if question.answered else None,
            "arguments_schema": arguments_schema(record, question) if state == "open" else None,
        }


def _doubt_card(question: Question) -> Json:
    """The words for a call that is held up: what is asked, whose arguments are shown, the buttons."""
    about = question.about
    story, _, choices = question.prompt.rpartition(' Answer "retry"')
    call, accept, retry = "The earlier call", "Go on with this result", "Run it again"
    if "new_keys" in about:  # a result would be taken for that of the new call
        retry = "Run it with a new key"
    elif "passed_over" in about or "earlier_run" in about:
        call, retry = "The new call", "Run it"
    elif "child" in about:
        call = "The new call"
    elif "result" not in about:
        what = "failed, but may" if "error" in about else "may or may not"
        story = (
            f"The call of {about['effect']} {what} have taken place. "
            "Find out, then say what happened."
        )
        accept, retry = "It happened, with this result", "It did not, so try again"
    advice = choices.partition('or "fail".')[2].strip()
    return {"asked": story, "call": call, "accept": accept, "retry": retry, "advice": advice}


def _refusals(record: Record) -> dict[tuple[str, str], list[tuple[int, str]]]:
    """Where and why something was turned down, by its question's id or its event's name."""
    found: dict[tuple[str, str], list[tuple[int, str]]] = {}
    names: dict[int, str] = {}
    for event in record.events:
        if isinstance(event, ev.EventReceived):
            names[event.number] = event.name
        elif isinstance(event, ev.EventRejected):
            found.setdefault(("event", names[event.number]), []).append((event.seq, event.reason))
        elif isinstance(event, ev.AnswerRejected):
            found.setdefault(("answer", event.id), []).append((event.seq, event.reason))
    return found


def _troubles(record: Record) -> list[tuple[float, str]]:
    """The errors that the run got past, as an agent does a tool's, with their times."""
    found = []
    for event in record.events:
        if isinstance(event, ev.EffectFailed) and event.error and not event.retrying:
            found.append((event.at, f"{event.key} raised {event.error}"))
        elif isinstance(event, ev.StepFinished) and event.error:
            found.append((event.at, f"{event.node} raised {event.error}"))
    return found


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
