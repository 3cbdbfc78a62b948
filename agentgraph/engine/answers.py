"""Checking what a person answers, before any of it is stored."""

import json
from collections.abc import Mapping
from typing import Any

from pydantic_core import to_jsonable_python

from agentgraph.errors import AnswerError, ConflictError, StateError
from agentgraph.journal.events import QuestionAnswered
from agentgraph.journal.fold import Record
from agentgraph.journal.steps import Question
from agentgraph.state.codec import check_depth
from agentgraph.state.details import details_of
from agentgraph.state.schema import violation
from agentgraph.support.secrets import redact
from agentgraph.support.text import shorten


def answer_events(
    record: Record, answers: Mapping[str, Any], by: str | None
) -> list[QuestionAnswered]:
    """The events for answers to a paused run, if every one of them is good."""
    if not isinstance(answers, Mapping):
        raise AnswerError("Give answers as a dict, such as {run.questions[0].id: True}.")
    events = []
    for id, given in answers.items():
        question = record.questions.get(id)
        if question and question.answered:
            raise ConflictError(f"{question_name(question)} has been answered already.")
        if question is None or id not in record.waiting:
            still_open = ", ".join(f"{i} ({record.questions[i].key})" for i in record.waiting)
            raise AnswerError(
                f"Run {record.id} has no open question {id!r}. Use one of these ids: {still_open}."
            )
        events.append(answered(question, given, by))
    return events


def answered(question: Question, given: Any, by: str | None = None) -> QuestionAnswered:
    """The event for one answer, if it is good. A recorded question stands for its answer."""
    is_recorded = isinstance(given, Question)
    answer = checked_answer(question, given.answer if is_recorded else given)
    try:
        details = given.details if is_recorded else details_of(given, "it") or None
    except StateError as error:
        raise AnswerError(f"{question_name(question)} cannot take this answer: {error}") from None
    return QuestionAnswered(
        scope=question.scope, id=question.id, answer=answer, by=by, details=details
    )


def checked_answer(question: Question, given: Any) -> Any:
    """`given` as JSON, if it fits the question. Nothing is converted: "no" is no bool."""
    try:
        answer = to_jsonable_python(given, by_alias=False, bytes_mode="base64")
        check_depth(answer, "it")
        json.dumps(answer, allow_nan=False, ensure_ascii=False).encode()
        problem = violation(question.schema, answer)
    except (ValueError, StateError) as error:
        problem = str(error)
    if problem:
        raise AnswerError(
            redact(f"{question_name(question)} cannot take this answer: {shorten(problem, 300)}.")
        )
    return answer


def question_name(question: Question) -> str:
    """A question, as an error speaks of it."""
    return f"The question {question.key!r} ({question.id})"
