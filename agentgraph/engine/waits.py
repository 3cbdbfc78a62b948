"""Waiting for a person: a node's questions, and the engine's own about a call in doubt."""

from collections.abc import Callable
from functools import lru_cache
from typing import Any, Literal

from pydantic import ConfigDict, create_model

from agentgraph.engine.answers import answered, question_name
from agentgraph.engine.arguments import codec_for
from agentgraph.engine.attempt import Attempt
from agentgraph.engine.forms import form_of
from agentgraph.engine.hooks import UNANSWERED
from agentgraph.engine.signals import Halt, Pause
from agentgraph.errors import AnswerError, DriftError, EffectError, StateError
from agentgraph.graph.plan import Plan
from agentgraph.journal.events import AnswerRejected, Aside, QuestionAsked
from agentgraph.journal.rules import Call, Verdict, decide
from agentgraph.journal.steps import Question
from agentgraph.state.codec import Codec
from agentgraph.state.schema import outline
from agentgraph.support.secrets import masked
from agentgraph.support.text import encodable, shorten

Responder = Callable[[], Any]


async def ask(
    attempt: Attempt,
    plan: Plan,
    key: str,
    prompt: str,
    answer_type: Any,
    about: Any,
    responder: Responder | None,
    aside: Aside,
) -> Any:
    """The answer to this very question, or else a pause."""
    session, codec = attempt.session, codec_for(answer_type, "the answer")
    about = attempt.guarded(lambda: form_of(about, f"What the question {key!r} is about")[0])
    schema = codec.json_schema
    id = attempt.identify(key, encodable(prompt), about, outline(schema))[:12]
    if (question := session.record.questions.get(id)) is None or not question.answered:
        prompt = encodable(masked(prompt, session.secrets, only_known=True))
        about = masked(about, session.secrets, only_known=True)
        event = QuestionAsked(
            id=id, key=key, prompt=prompt, about=about, schema=schema, aside=aside
        )
        question = _reworded(attempt, plan, event) or question or await _put(attempt, event)
    return await _answer(attempt, question, codec, responder)


def _reworded(attempt: Attempt, plan: Plan, now: QuestionAsked) -> Question | None:
    """The answered question that differs from this one in its words alone, if that may stand."""
    for then in attempt.step.activity.asked.get(now.key, ()):
        if (
            then.answered
            and then.expected
            and then.prompt != now.prompt
            and (then.about, outline(then.schema)) == (now.about, outline(now.schema))
        ):
            if any(now.key in migration.reworded for migration in plan.migrations[then.version :]):
                return then
            raise Halt(
                DriftError(
                    f"{attempt.step.node} now asks {shorten(now.prompt, 200)!r}, but the answer that "
                    f"it has was given to {shorten(then.prompt, 200)!r}. The answer is kept. If both "
                    f"mean the same, add Migration(reworded=[{now.key!r}]) to the graph and recover "
                    "the run. If not, recover it with the old words, or fork it to ask anew."
                )
            )
    return None


async def verdict_on(attempt: Attempt, call: Call, aside: Aside) -> Verdict:
    """The rules' verdict. It is "ask" only if a person has given a result, which comes with it."""
    record, scope, step = attempt.session.record, attempt.scope, attempt.step
    verdict, found = decide(record, scope, step, call, attempt.ahead)
    if verdict == "ask" and found and "passed_over" in found[1]:
        await attempt.catch_up()
        verdict, found = decide(record, scope, step, call, attempt.ahead)
    if verdict == "raise":
        raise found.rebuild()
    if verdict != "ask":
        return verdict, found
    subject = f"The {'child' if call.kind == 'call' else 'effect'} {call.key!r}"
    codec = _choices(call.result)
    if found:
        story, about = found
        retry = "run it" if "passed_over" in about else "run it again"
        # The count makes each doubt a new question, so that one answer never covers two runs.
        count = sum(question.in_doubt == call.key for question in step.activity.questions)
        event = QuestionAsked(
            id=attempt.identify("doubt", call.key, count)[:12],
            key=call.key,
            prompt=f'{subject} {story}. Answer "retry" to {retry}, '
            '{"result": ...} to go on with that result, or "fail".',
            about=masked(about, attempt.session.secrets),
            schema=codec.json_schema,
            in_doubt=call.key,
            aside=aside,
        )
        await _put(attempt, event)
    question = step.activity.doubts[call.kind, call.key]
    if (choice := await _answer(attempt, question, codec, None)) == "fail":
        raise EffectError(f"{subject} was in doubt, and was given up.")
    attempt.ahead.pop(question.about.get("passed_over"), None)
    return ("run", None) if choice == "retry" else ("ask", choice.result)


@lru_cache(maxsize=128)
def _choices(result: Codec) -> Codec:
    accept = create_model(
        "Accept", __config__=ConfigDict(extra="forbid"), result=(result.hint, ...)
    )
    return Codec(Literal["retry", "fail"] | accept, "the answer")


async def _put(attempt: Attempt, event: QuestionAsked) -> Question:
    attempt.add(event)
    await attempt.session.flush()
    return attempt.session.record.questions[event.id]


async def _answer(
    attempt: Attempt, question: Question, codec: Codec, responder: Responder | None
) -> Any:
    session, id = attempt.session, question.id
    if not question.answered:
        given = session.hooks.answer(attempt.scope, question)
        if given is UNANSWERED and responder and session.hooks.asks_responders:
            given = await session.invoke(responder)
            given = UNANSWERED if given is None else given
        if given is UNANSWERED:
            raise Pause([id])
        try:
            attempt.add(answered(question, given))
        except AnswerError as error:
            raise Halt(error) from None
        await session.flush()
    try:
        return codec.decode(question.answer, question.details, strict=True)
    except StateError as error:
        attempt.add(AnswerRejected(id=id, reason=str(error)))
        refusal = AnswerError(f"{question_name(question)} is still open, because {error}.")
        still_open = [i for i in session.waited_for if not session.record.questions[i].answered]
        raise Halt(refusal, list(dict.fromkeys([*still_open, id]))) from None
