"""Asking, and checking answers."""

import json
from collections.abc import Callable, Mapping
from typing import Any

from pydantic_core import to_jsonable_python

from agentgraph.engine.arguments import codec_for
from agentgraph.engine.attempt import Attempt
from agentgraph.engine.forms import form_of
from agentgraph.engine.hooks import UNANSWERED
from agentgraph.engine.signals import Halt, Pause
from agentgraph.errors import AnswerError, ConflictError, StateError
from agentgraph.journal.events import AnswerRejected, QuestionAnswered, QuestionAsked
from agentgraph.journal.fold import Record
from agentgraph.journal.steps import Question
from agentgraph.state.codec import check_depth
from agentgraph.state.schema import outline, violation
from agentgraph.support.secrets import for_a_person, redact
from agentgraph.support.text import encodable, shorten

Responder = Callable[[], Any]


async def ask(
    attempt: Attempt,
    key: str,
    prompt: str,
    answer_type: Any,
    about: Any,
    responder: Responder | None = None,
    in_doubt: str | None = None,
) -> Any:
    """The answer to this very question, or else a pause."""
    execution, writer = attempt.execution, attempt.execution.writer
    codec = codec_for(answer_type, "the answer")
    about = attempt.guarded(lambda: form_of(about, f"What the question {key!r} is about")[0])
    schema = codec.json_schema
    id = attempt.identify(key, encodable(prompt), about, outline(schema))[:12]
    if id not in writer.record.questions:
        secrets = execution.secrets
        prompt = encodable(for_a_person(prompt, secrets))
        about = for_a_person(about, secrets)
        attempt.add(
            QuestionAsked(
                id=id,
                key=key,
                prompt=prompt,
                about=about,
                schema=schema,
                in_doubt=in_doubt,
                aside=attempt.aside(),
            )
        )
        await writer.flush()
    question = writer.record.questions[id]
    if not question.answered:
        given = execution.hooks.answer(attempt.scope, question)
        if given is UNANSWERED and responder and execution.hooks.asks_responders:
            given = await execution.invoke(responder)
            given = UNANSWERED if given is None else given
        if given is UNANSWERED:
            raise Pause([id])
        try:
            attempt.add(QuestionAnswered(id=id, answer=checked_answer(question, given)))
        except AnswerError as error:
            raise Halt(error) from None
        await writer.flush()
    try:
        return codec.decode(question.answer, strict=True)
    except StateError as error:
        attempt.add(AnswerRejected(id=id, reason=str(error)))
        refusal = AnswerError(f"{_name(question)} is still open, because {error}.")
        raise Halt(refusal, list(dict.fromkeys([*execution.still_waiting(), id]))) from None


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
            raise ConflictError(f"{_name(question)} has been answered already.")
        if question is None or id not in record.waiting:
            still_open = ", ".join(f"{i} ({record.questions[i].key})" for i in record.waiting)
            raise AnswerError(
                f"Run {record.id} has no open question {id!r}. Use one of these ids: {still_open}."
            )
        events.append(
            QuestionAnswered(
                scope=question.scope, id=id, answer=checked_answer(question, given), by=by
            )
        )
    return events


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
            redact(f"{_name(question)} cannot take this answer: {shorten(problem, 300)}.")
        )
    return answer


def _name(question: Question) -> str:
    return f"The question {question.key!r} ({question.id})"
