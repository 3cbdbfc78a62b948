"""Answers and events: checking them before they are stored, and reading them afterwards."""

import json
import os
from collections.abc import Callable, Iterator, Mapping
from dataclasses import fields, is_dataclass
from types import UnionType
from typing import Any, Union, get_args, get_origin

from pydantic import BaseModel
from pydantic_core import to_jsonable_python

from agentgraph.engine.arguments import codec_for
from agentgraph.errors import AnswerError, ConflictError, StateError
from agentgraph.journal.events import EventReceived, QuestionAnswered
from agentgraph.journal.fold import Record
from agentgraph.journal.steps import Question
from agentgraph.state.codec import Codec, check_depth
from agentgraph.state.details import Details, details_of
from agentgraph.state.log import Log
from agentgraph.state.schema import violation
from agentgraph.stores.base import finished
from agentgraph.support.secrets import redact
from agentgraph.support.text import shorten
from agentgraph.support.times import as_utc


def answer_events(
    record: Record, answers: Mapping[str, Any], by: str | None, now: float
) -> tuple[list[QuestionAnswered], ConflictError | None]:
    """Check answers to a paused run. Returns their events, and the error for any that is too late."""
    if not isinstance(answers, Mapping):
        raise AnswerError("Give answers as a dict, such as {run.questions[0].id: True}.")
    events, late = [], None
    open_ones = dict.fromkeys(question for question in record.waits if question.is_for_a_person)
    for id, given in answers.items():
        question = record.questions.get(id)
        if question and question.lost_race:
            raise withdrawn(question)
        if question and question.answered:
            raise answered_already(question)
        if question and question.is_for_a_person and (question.expired or question.is_overdue(now)):
            late = too_late(question)
        elif question is None or question not in open_ones:
            still_open = ", ".join(f"{q.id} ({q.key})" for q in open_ones)
            raise AnswerError(
                f"Run {record.id} has no open question {id!r}. Use one of these ids: {still_open}."
            )
        else:
            events.append(answered(question, given, by))
    return events, late


def refuse_if_beaten(record: Record, question: Question, now: float) -> None:
    """Raise if another wait in a race with `question` is due, and so may win before the answer is read."""
    branches = {(scope, key): name for scope, key, name in question.races}
    for rival in record.waits:
        is_rival = any(branches.get((scope, key), name) != name for scope, key, name in rival.races)
        if is_rival and (rival.is_overdue(now) or record.mailbox.next_for(rival)):
            raise ConflictError(
                f"{question_name(question)} is in a race with {rival.key!r}, which came first, so "
                "this answer does not count. Answer again if the question is not withdrawn."
            )


def answered_already(question: Question) -> ConflictError:
    """The error for whoever answers second."""
    return ConflictError(
        f"{question_name(question)} has been answered already, so this answer was dropped. "
        "The first one stands."
    )


def too_late(question: Question) -> ConflictError:
    """The error for an answer after the deadline."""
    when = as_utc(question.deadline or question.asked_at)
    return ConflictError(
        f"{question_name(question)} closed at {when}, so this answer does not count."
    )


def withdrawn(question: Question) -> ConflictError:
    """The error for an answer to a question whose branch has lost a race."""
    return ConflictError(
        f"{question_name(question)} was withdrawn, since something else came first, so this "
        "answer does not count."
    )


def answered(question: Question, given: Any, by: str | None = None) -> QuestionAnswered:
    """Check one answer and make its event. Replay passes the recorded question as `given`."""
    if isinstance(given, Question):
        answer, details = checked_answer(question, given.answer), given.details
    else:
        answer, details = checked_answer(question, given), _details(given, question_name(question))
    return QuestionAnswered(
        scope=question.scope, id=question.id, answer=answer, by=by, details=details
    )


def checked_answer(question: Question, given: Any) -> Any:
    """`given` as JSON, if it fits the question. Nothing is converted: "no" is no bool."""
    return _as_json(given, question.schema, f"{question_name(question)} cannot take this answer")


def event_for(
    record: Record, name: str, value: Any, key: str | None, now: float
) -> EventReceived | None:
    """Make the event to send to a run, or None for a repeat. Its shape is checked if the run awaits it."""
    if not (isinstance(name, str) and name) or not (key is None or (isinstance(key, str) and key)):
        raise AnswerError("An event's name and idempotency key are strings that are not empty.")
    unread = record.mailbox.keys.get((name, key or ""))
    if unread is not None and (record.is_finished or not unread):
        return None
    if record.is_finished:
        raise finished(record.id)
    refusal = f"Run {record.id} cannot take this {name!r} event"
    schemas = [question.schema for question in record.waits if question.event == name]
    data = _as_json(value, schemas[0] if schemas else None, refusal)
    return EventReceived(
        name=name,
        value=data,
        key=key or os.urandom(8).hex(),
        sent_at=now,
        details=_details(value, refusal),
    )


def _as_json(given: Any, schema: dict[str, Any] | None, refusal: str) -> Any:
    try:
        data = to_jsonable_python(given, by_alias=False, bytes_mode="base64")
        check_depth(data, "it")
        json.dumps(data, allow_nan=False, ensure_ascii=False).encode()
        problem = schema and violation(schema, data)
    except (ValueError, StateError) as error:
        problem = str(error)
    if problem:
        raise AnswerError(redact(f"{refusal}: {shorten(problem, 300)}."))
    return data


def _details(given: Any, refusal: str) -> Details | None:
    try:
        details = details_of(given, "it")
        for part in _walk(given):
            if _is_record(type(part)):
                codec_for(type(part), "it").round_trip(part)
    except StateError as error:
        raise AnswerError(f"{refusal}: {error}") from None
    if count := _unlike_json(given):
        details["unlike_json"] = count
    # Two members of a union may have the same JSON.
    return details | {"class": type(given).__name__} if _is_record(type(given)) else details or None


def _walk(value: Any) -> Iterator[Any]:
    yield value
    if isinstance(value, dict | list | Log | tuple | set):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _walk(item)


def _unlike_json(value: Any) -> int:
    """Count the bytes values and the keys that are no strings, since JSON turns those into strings."""
    return sum(
        sum(not isinstance(key, str) for key in part)
        if isinstance(part, dict)
        else isinstance(part, bytes)
        for part in _walk(value)
    )


def _is_record(cls: Any) -> bool:
    return isinstance(cls, type) and (issubclass(cls, BaseModel) or is_dataclass(cls))


def read_answer(
    codec: Codec, data: Any, details: Details | None, check: Callable[[Any], object] | None = None
) -> Any:
    """Decode an answer. In a union, it gets the class that it was given as."""
    given_as = details and details.get("class")
    for member in get_args(codec.hint) if get_origin(codec.hint) in (Union, UnionType) else ():
        if _is_record(member) and member.__name__ == given_as:
            codec = codec_for(member, codec.name)
    value = codec.decode(data, details, strict=True, by_alias=not given_as)
    if (
        details
        and details.get("unlike_json", 0) > _unlike_json(value)
        and not _is_record(type(value))
    ):
        raise StateError("its bytes or keys would be read as strings. Declare their types")
    try:
        if check:
            check(value)
    except ValueError as error:
        raise StateError(redact(str(error))) from None
    return value


def read_event(codec: Codec, data: Any, details: Details | None) -> Any:
    """Decode an event. Extra fields are ignored, but it must have at least one of its type's."""
    value = read_answer(codec, data, details)
    is_its_own = details and details.get("class") == type(value).__name__
    if (
        data
        and type(data) is dict
        and not is_its_own
        and _is_record(type(value))
        and not _fields_given(value, data)
    ):
        raise StateError(f"the event has none of the fields of {type(value).__name__}")
    return value


def _fields_given(value: Any, data: dict[str, Any]) -> set[str]:
    if isinstance(value, BaseModel):
        return value.model_fields_set & type(value).model_fields.keys()
    return {
        f.name for f in fields(value) if f.name in data or getattr(f.default, "alias", None) in data
    }


def question_name(question: Question) -> str:
    """A question, as an error speaks of it."""
    return f"The question {question.key!r} ({question.id})"
