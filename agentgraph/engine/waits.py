"""Waiting. Timers, events and doubts about a call are all questions, and are answered in one way."""

import asyncio
import logging
from collections.abc import Callable
from contextlib import suppress
from functools import lru_cache, partial
from math import inf
from typing import Any, Literal, TypeVar

from pydantic import ConfigDict, PydanticUserError, create_model

from agentgraph.engine.answers import answered, question_name, read_answer, read_event
from agentgraph.engine.arguments import codec_for
from agentgraph.engine.attempt import Attempt
from agentgraph.engine.branches import Contender, contenders, moving
from agentgraph.engine.digests import digest_of, form_of
from agentgraph.engine.hooks import UNANSWERED
from agentgraph.engine.session import Session
from agentgraph.engine.signals import Halt, Lost, Pause
from agentgraph.errors import AnswerError, DriftError, EffectError, GraphError, StateError
from agentgraph.graph.plan import Plan
from agentgraph.journal.events import (
    AnswerRejected,
    Aside,
    DeadlinePassed,
    EventReceived,
    EventRejected,
    QuestionAnswered,
    QuestionAsked,
    StateChanged,
)
from agentgraph.journal.rules import Call, Verdict, decide
from agentgraph.journal.steps import Question, Scope, Step
from agentgraph.journal.suspects import site_of
from agentgraph.state.codec import Codec
from agentgraph.state.details import Details, with_details
from agentgraph.state.patch import diff
from agentgraph.state.schema import outline
from agentgraph.support.secrets import masked, redact
from agentgraph.support.text import encodable, shorten, visible
from agentgraph.support.times import Delay, moment

T = TypeVar("T")
Read = Callable[[Any, Details | None], T]
Responder = Callable[[], Any]
_GO_ON = {"anyOf": [{"const": True, "type": "boolean"}, {"type": "object"}]}  # at a breakpoint


async def ask(
    attempt: Attempt,
    plan: Plan,
    key: str,
    prompt: str,
    answer_type: Any,
    about: Any,
    responder: Responder | None,
    timeout: Delay | None,
    check: Callable[[Any], object] | None,
    aside: Aside,
) -> Any:
    """Return the answer to a question, or pause the run until there is one."""
    session, codec = attempt.session, _codec(attempt, answer_type, "the answer")
    about = attempt.guarded(lambda: form_of(about, f"What the question {key!r} is about")[0])
    schema = codec.json_schema
    id = attempt.identify(key, encodable(prompt), about, outline(schema))[:12]
    if (question := session.record.questions.get(id)) is None or not question.answered:
        prompt = encodable(masked(prompt, session.secrets, only_known=True))
        about = masked(about, session.secrets, only_known=True)
        event = QuestionAsked(
            id=id,
            key=key,
            prompt=prompt,
            about=about,
            schema=schema,
            aside=aside,
            deadline=_deadline(attempt, key, timeout),
        )
        question = _reworded(attempt, plan, event) or await _journaled(
            session, attempt.scope, event
        )
    return await _answer_to(
        session, attempt.scope, question, partial(read_answer, codec, check=check), responder
    )


async def sleep(attempt: Attempt, key: str, delay: Delay, aside: Aside) -> None:
    """Return once the deadline that was first journaled has come, and until then pause."""
    if delay is None:
        attempt.misuse(
            f"gives ctx.sleep({key!r}) no delay. Give seconds, a timedelta or a datetime."
        )
    event = QuestionAsked(
        id=attempt.identify("sleep", key)[:12],
        key=key,
        prompt=f"Sleep: {key}",
        about=None,
        schema={},
        waits_for="clock",
        deadline=_deadline(attempt, key, delay),
        aside=aside,
    )
    question = await _journaled(attempt.session, attempt.scope, event)
    with suppress(TimeoutError):
        await _answer_to(attempt.session, attempt.scope, question, lambda *_: None)


async def receive(
    attempt: Attempt, key: str, name: str, hint: Any, timeout: Delay | None, aside: Aside
) -> Any:
    """Return the oldest unread event of that name, or pause the run until one comes."""
    codec = _codec(attempt, hint, "the event")
    if attempt.awaited.get(name, codec).senders_schema != codec.senders_schema:
        attempt.misuse(
            f"waits for {name!r} as two types at once. Receive their union, or use two names."
        )
    event = _receiving(attempt, key, name, codec, aside)
    event.deadline = _deadline(attempt, name, timeout)
    question = await _journaled(attempt.session, attempt.scope, event)
    try:
        return await _answer_to(
            attempt.session, attempt.scope, question, partial(read_event, codec)
        )
    except Pause:
        attempt.awaited[name] = codec
        raise


async def receive_new(attempt: Attempt, name: str, hint: Any, since: float) -> list[Any]:
    """The unread events of that name that were sent at or after `since`.

    A node that runs again gets those that it got before, and no more if it had gone on from here.
    """
    session, found = attempt.session, list[Any]()
    read, is_open = partial(read_event, codec := _codec(attempt, hint, "the event")), None

    async def take(key: str, event: EventReceived | None, aside: Aside) -> Any:
        asked = _receiving(attempt, key, name, codec, aside)
        if event:
            attempt.add(asked)
            session.add(_answer_from(event, session.record.questions[asked.id]))
            await session.flush()
        return await _answer_to(
            session, attempt.scope, await _journaled(session, attempt.scope, asked), read
        )

    while True:
        key, event = attempt.next_key(name), None
        id = attempt.identify("receive", key)[:12]
        if not (id in session.record.questions or session.hooks.has_event(attempt.scope, name, id)):
            if is_open is None and (is_open := not attempt.is_behind()):
                await session.collect_mail(only_fresh=since > -inf)
            if not (event := _first_that_fits(attempt, name, since, read) if is_open else None):
                return found
        found.append(await attempt.begin("receive", key, partial(take, key, event)))


def _receiving(attempt: Attempt, key: str, name: str, codec: Codec, aside: Aside) -> QuestionAsked:
    return QuestionAsked(
        id=attempt.identify("receive", key)[:12],
        key=key,
        prompt=f"Receive: {name}",
        about=None,
        schema=codec.senders_schema,
        waits_for="event",
        event=name,
        aside=aside,
    )


def _first_that_fits(
    attempt: Attempt, name: str, since: float, read: Read[Any]
) -> EventReceived | None:
    session = attempt.session
    while event := next(
        (e for e in session.record.mailbox.named(name) if e.sent_at >= since), None
    ):
        if _fits(session, attempt.scope.number, event, read):
            return event
    return None


def _codec(attempt: Attempt, hint: Any, name: str) -> Codec:
    try:
        codec = codec_for(hint, name)
    except PydanticUserError:
        attempt.misuse(
            f"gives {name} the type {hint!r}, which is not JSON data. Use a model or a dataclass."
        )
    if codec.unreadable:
        attempt.misuse(f"gives {name} the type {hint!r}: {' '.join(codec.unreadable)}")
    return codec


def _reworded(attempt: Attempt, plan: Plan, now: QuestionAsked) -> Question | None:
    """Find an answered question that differs only in its prompt. Halts unless a migration allows it."""
    for then in attempt.step.activity.asked.get(now.key, ()):
        if (
            then.answered
            and then.waits_for == "person"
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
    """Apply the rules to `call`, and ask a person where they say so.

    Returns "run", "reuse" with the recorded call, or "ask" with the result that a person gave.
    """
    record, scope, step = attempt.session.record, attempt.scope, attempt.step
    objects = attempt.session.objects
    verdict, found = decide(record, scope, step, call, attempt.ahead, objects)
    if verdict == "ask" and found and "passed_over" in found.about:
        await attempt.wait_for_recorded_calls()
        verdict, found = decide(record, scope, step, call, attempt.ahead, objects)
    if verdict == "raise":
        raise found.rebuild()
    if verdict != "ask":
        return verdict, found
    subject = f"The {'child' if call.kind == 'call' else 'effect'} {call.key!r}"
    codec = _choices(call.result)
    if found:
        story, about, suspect = found
        retry = "run it" if "passed_over" in about else "run it again"
        # The count makes each doubt a new question, so that one answer never covers two runs.
        count = sum(question.in_doubt == call.key for question in step.activity.questions)
        event = QuestionAsked(
            id=attempt.identify("doubt", call.key, count)[:12],
            key=call.key,
            prompt=f'{subject} {story}. Answer "retry" to {retry}, '
            '{"result": ...} to go on with that result, or "fail".'
            + (
                _how_never_to_ask(call)
                if (suspect and suspect.risk) or "earlier_run" in about
                else ""
            ),
            about=masked(about, attempt.session.secrets),
            schema=codec.json_schema,
            in_doubt=call.key,
            suspect=suspect.seq if suspect else None,
            aside=aside,
        )
        await _journaled(attempt.session, scope, event)
    question = step.activity.doubts[call.kind, call.key]
    if (
        choice := await _answer_to(attempt.session, scope, question, partial(read_answer, codec))
    ) == "fail":
        raise EffectError(f"{subject} was in doubt, and was given up.")
    attempt.ahead.pop(question.about.get("passed_over"), None)
    still_sent = record.suspects.senders_of(site_of(scope, step), call.keys)
    if still_sent.keys() & question.about.get("new_keys", ()):  # the answer came without a pause
        attempt.has_stale_key = True
        raise Pause([])
    return ("run", None) if choice == "retry" else ("ask", choice.result)


def _how_never_to_ask(call: Call) -> str:
    marked = "" if call.idempotent else "is marked read_only or idempotent, or if it "
    return f" Nobody is asked if the call {marked}raises RefusedError where it has done nothing."


@lru_cache(maxsize=128)
def _choices(result: Codec) -> Codec:
    accept = create_model(
        "Accept", __config__=ConfigDict(extra="forbid"), result=(result.hint, ...)
    )
    return Codec(Literal["retry", "fail"] | accept, "the answer")


async def _journaled(session: Session, scope: Scope, event: QuestionAsked) -> Question:
    """The question of `event`, which is journaled unless it has been asked."""
    if event.id not in session.record.questions:
        event.scope = scope.number
        event.races = tuple(contender.branch for contender in reversed(contenders(session)))
        session.add(event)
        with moving(contenders(session)):
            await session.flush()
    return session.record.questions[event.id]


async def _answer_to(
    session: Session,
    scope: Scope,
    question: Question,
    read: Read[T],
    responder: Responder | None = None,
) -> T:
    """What `read` makes of the answer. Raises `TimeoutError` if it is too late, and else pauses."""
    racing = contenders(session)
    if any(contender.is_open for contender in racing):
        await _wait_in_race(session, scope, question, read, responder, racing)
    elif not (question.answered or question.expired):
        now = session.hooks.now()  # before the mail, so that nothing sent in time is missed
        if question.event:
            await session.collect_mail()
            while not _take_event(session, question, read):
                pass
        if not question.answered:
            await _take_answer(session, scope, question, responder, now)
        await session.flush()
    if question.expired:
        missed = (
            f"No {question.event!r} event" if question.event else f"No answer to {question.key!r}"
        )
        raise TimeoutError(f"{missed} came before the deadline.")
    if not question.answered:
        raise Pause([question.id])
    try:
        return read(question.answer, question.details)
    except StateError as error:
        if question.event:
            raise Halt(
                DriftError(f"The event {question.event!r} does not fit this code: {error}.")
            ) from None
        session.add(AnswerRejected(scope=scope.number, id=question.id, reason=str(error)))
        refusal = AnswerError(f"{question_name(question)} is still open, because {error}.")
        questions = (session.record.questions[id] for id in session.waited_for)
        still_open = [q.id for q in questions if not (q.answered or q.expired)]
        raise Halt(refusal, list(dict.fromkeys([*still_open, question.id]))) from None


async def _wait_in_race(
    session: Session,
    scope: Scope,
    question: Question,
    read: Read[Any],
    responder: Responder | None,
    racing: list[Contender],
) -> None:
    """Stand until the race gives `question` its turn, and then take what has come for it."""
    if question.expired or (question.answered and question.event):
        return  # it has had its turn
    if responder and not (question.answered or question.is_overdue(session.hooks.now())):
        await _take_answer(session, scope, question, responder, -inf)
    while True:
        if any(contender.has_lost for contender in racing):  # so no turn will come
            if question.answered:
                return
            raise Lost
        turn = racing[0].waits[question] = asyncio.get_running_loop().create_future()
        for contender in racing:
            contender.changed.set()
        try:
            now = await turn
        finally:
            del racing[0].waits[question]
        if question.answered or _take_event(session, question, read):
            break
    with moving(racing):
        if not (question.answered or question.expired):
            await _take_answer(session, scope, question, None, now)
        await session.flush()


def _take_event(session: Session, question: Question, read: Read[Any]) -> bool:
    """Answer `question` with its next event, if it has one. False if that had to be passed over."""
    if event := session.record.mailbox.next_for(question):
        if not _fits(session, question.scope, event, read):
            return False
        session.add(_answer_from(event, question))
    return True


def _fits(session: Session, scope: int, event: EventReceived, read: Read[Any]) -> bool:
    """Whether `event` has the right shape. If not, it is passed over."""
    try:
        read(event.value, event.details)
    except StateError as error:
        reason = redact(str(error), session.secrets)
        session.add(EventRejected(scope=scope, number=event.number, reason=reason))
        logging.getLogger("agentgraph").warning(
            "Run %s passed over the event %r: %s.", session.run_id, event.name, visible(reason)
        )
        return False
    return True


def _answer_from(event: EventReceived, question: Question) -> QuestionAnswered:
    return QuestionAnswered(
        scope=question.scope,
        id=question.id,
        answer=event.value,
        event=event.number,
        details=event.details,
    )


async def _take_answer(
    session: Session, scope: Scope, question: Question, responder: Responder | None, now: float
) -> None:
    hooks = session.hooks
    given = hooks.answer(scope, question)
    if given is UNANSWERED and responder and not question.is_overdue(now):
        given = await hooks.respond(scope, question, partial(session.invoke, responder))
        now = hooks.now()
        given = UNANSWERED if given is None or question.is_overdue(now) else given
    if given is TimeoutError or (given is UNANSWERED and question.is_overdue(now)):
        session.add(DeadlinePassed(scope=scope.number, id=question.id))
    elif given is not UNANSWERED:
        try:
            session.add(answered(question, given))
        except AnswerError as error:
            raise Halt(error) from None


def _deadline(attempt: Attempt, key: str, delay: Delay | None) -> float | None:
    if delay is None:
        return None
    try:
        return moment(delay, attempt.session.hooks.now())
    except GraphError as error:
        attempt.misuse(f"waits for {key!r}, but {error}")


async def pause_before(session: Session, plan: Plan, scope: Scope, step: Step, state: Any) -> Any:
    """Pause at a breakpoint, then return the state with any changes that the answer made."""
    id, codec = digest_of(session.run_id, step.index, "breakpoint")[:12], plan.drafts.whole
    if (asked := session.record.questions.get(id)) and asked.seq < step.events:
        return state  # its changes are made

    def changed(answer: Any, details: Any) -> tuple[Any, Any]:
        changes = {} if answer is True else answer
        kept = {key: part for key, part in scope.details.items() if key[1:] not in changes}
        return plan.drafts.adopt(with_details(codec.decode(scope.state | changes, kept), details))

    prompt = f"Go on to {step.node}? Answer true, or an object of the fields to change first."
    event = QuestionAsked(
        id=id, key=step.node, prompt=prompt, about=None, schema=_GO_ON, waits_for="breakpoint"
    )
    after, document = await _answer_to(
        session, scope, await _journaled(session, scope, event), changed
    )
    details = plan.drafts.detail_changes(state, after, scope.details)
    session.add(StateChanged(patch=list(diff(scope.state, document, [])), details=details))
    return after
