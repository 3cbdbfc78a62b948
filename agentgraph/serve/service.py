"""What callers can do with runs, whichever route they come by."""

import asyncio
from collections import Counter
from collections.abc import AsyncIterator, Mapping, Sequence
from contextlib import asynccontextmanager
from decimal import Decimal
from functools import partial
from typing import Any, Literal, NoReturn

from fastapi import HTTPException

from agentgraph import (
    Agent,
    AgentGraphError,
    AnswerError,
    Client,
    ConflictError,
    DriftError,
    Failure,
    GraphError,
    Question,
    Run,
    StateError,
    Store,
)
from agentgraph.agent.threads import STEER
from agentgraph.journal.events import AnswerRejected, Status
from agentgraph.journal.fold import Record
from agentgraph.journal.steps import known
from agentgraph.serve.callers import (
    LONGEST_NAME,
    Caller,
    allows,
    log,
    objection,
    owns,
    scoped_name,
    shortened,
    tags_of,
)
from agentgraph.serve.served import Served
from agentgraph.serve.worker import AppWorker
from agentgraph.stores.base import CALLER, Query, RunInfo
from agentgraph.stores.last_turns import finished_turn
from agentgraph.support.numbers import with_digits
from agentgraph.support.threads import in_thread
from agentgraph.targets.actions import Action, Answer, Recover, Send

_PAGE = 100
_PAUSE = 0.05
_WAS_DELETED = (
    "This message was deleted, and may have been acted on. "
    "Reload the page, or send it under a new key or message id."
)


class StaleError(HTTPException):
    """A caller builds on what is no longer in the thread, so they cannot know what a request would do."""

    def __init__(self, reason: str) -> None:
        super().__init__(409, reason)


class Service:
    """Starts, shows and acts on runs, as far as each caller may.

    A run that a caller neither owns nor has a question in gets 404, as if it did not exist.
    """

    def __init__(
        self,
        served: Mapping[str, Served],
        store: Store,
        client: Client,
        worker: AppWorker,
        max_runs: int,
        show_errors: bool,
    ) -> None:
        self.served = served
        self.store = store
        self.worker = worker
        self._client = client
        self._max_runs = max_runs
        self._show_errors = show_errors
        self._starting: Counter[str | None] = Counter()  # by caller, and under None for all

    async def start(
        self,
        served: Served,
        caller: Caller,
        given: Any,
        key: Sequence[str],
        thread: str | None = None,
        **options: Any,
    ) -> str:
        """Store a run, or find the one that has this `key`, and give its id."""
        name = partial(self.stored_name, served.name, caller, is_starting=True)
        if key:
            options["key"] = await in_thread(name, "key", *key)
        if thread:
            options["thread"] = await in_thread(name, "thread", thread)
        if "key" in options and await in_thread(self._is_repeat, options["key"]):
            own_limit = app_limit = None  # a repeat adds no run, so it needs no room
        else:
            own_limit, app_limit = caller.max_runs, self._max_runs
        async with self._reserve_place(caller, own_limit), self._reserve_place(None, app_limit):
            id = await self._client.asubmit(served.subject, given, tags=tags_of(caller), **options)
        self.worker.nudge()
        return id

    def keyed(self, key: str) -> str | None:
        """The id of the run whose key has this `stored_name`, if there is one."""
        return next((info.id for info in self._runs(key=key)), None)

    def _is_repeat(self, key: str) -> bool:
        """Whether a run has this `stored_name`. That of a deleted turn is refused."""
        if self.keyed(key) is not None:
            return True
        if self.store.backend.was_deleted(key):  # and with it, the record of what it paid
            raise StaleError(_WAS_DELETED)
        return False

    def stored_name(
        self,
        subject: str,
        caller: Caller,
        kind: Literal["key", "thread"],
        *names: str,
        is_starting: bool = False,
    ) -> str:
        """The name in the store of a caller's key or thread, which is no other caller's.

        A name that was stored without their tags stays theirs if its last run is. When a run
        `is_starting`, a new name that is too long, or a key that no URL could hold, gets 422.
        """
        plain, tagged = (scoped_name(subject, caller, *names, with_tags=w) for w in (False, True))

        def last_run(name: str) -> RunInfo | None:
            query: dict[str, Any] = {kind: shortened(name)}
            return next(iter(self.store.backend.runs(Query(limit=1, **query))), None)

        if last_run(tagged):
            return shortened(tagged)
        last = last_run(plain)
        # One with no owner was begun for them by the app's own code.
        if last and (owns(caller, last) or not (caller.tags or CALLER in last.tags)):
            return shortened(plain)
        name = tagged if caller.tags or last else plain
        if is_starting and not names[1:]:  # nobody has to spell the key of a front end's message
            _check_new_name(kind, names[0], name)
        return shortened(name)

    @asynccontextmanager
    async def _reserve_place(
        self, caller: Caller | None, limit: int | None, waking: str | None = None
    ) -> AsyncIterator[None]:
        """Reserve one of `limit` places while a run is stored or woken, or refuse with 429.

        The places are those of the `caller`'s queued and running runs, or with None those of all.
        A run that is `waking` needs no second place if it has one already.
        """
        owner = caller.name if caller else None
        tags = {**caller.tags, CALLER: caller.name} if caller else {}

        def are_under_way(count: int) -> bool:
            if waking:
                running = self._runs(("running",), tags=tags, limit=count + 1)
                return len(running) >= count and all(info.id != waking for info in running)
            return count < 1 or bool(self._runs(("running",), tags=tags, limit=1, offset=count - 1))

        while limit is not None:
            room = limit - self._starting[owner]
            self._starting[owner] += 1
            try:
                if room > 0 and not await in_thread(are_under_way, room):
                    yield
                    return
            finally:
                self._starting -= Counter([owner])
            # A run that holds a place may be in the store already, so only the store can refuse.
            if await in_thread(are_under_way, limit):
                whose = "runs" if owner is None else "of your runs"
                raise HTTPException(
                    429,
                    f"{limit} {whose} are under way, which is the limit. Try again.",
                    {"Retry-After": "1"},
                )
            await asyncio.sleep(_PAUSE)
        yield

    def _runs(self, statuses: Sequence[Status] = (), **query: Any) -> list[RunInfo]:
        return self.store.backend.runs(Query(statuses, graphs=list(self.served), **query))

    def _find(self, caller: Caller, id: str) -> RunInfo:
        """The served run with this id, or the one to which the caller gave it as a key."""
        found = self._runs(id=id) if id.isascii() and id.isalnum() else []
        found = found or [
            info
            for name in self.served
            for info in self._runs(key=self.stored_name(name, caller, "key", id))
            if info.graph == name
        ]
        if not found:
            raise _not_found()
        if found[1:]:
            raise HTTPException(409, "You gave this key to several graphs. Use the run's id.")
        return found[0]

    def own_run(self, caller: Caller, id: str) -> RunInfo:
        """Find the caller's own run, without loading its journal."""
        if not owns(caller, info := self._find(caller, id)):
            raise _not_found()
        return info

    def load(self, caller: Caller, id: str) -> Run[Any]:
        """The caller's own run, or one with a question that is theirs."""
        run = self.typed((info := self._find(caller, id)).graph, info.id)

        def is_asked_in(record: Record) -> bool:
            asked = (q for q in record.questions.values() if q.is_for_a_person)
            return any(allows(caller.may_answer, run, q) for q in asked)

        if owns(caller, run) or is_asked_in(run.recent):
            return run
        if caller.may_answer and run.recent.skipped and is_asked_in(run.record):
            return run
        raise _not_found()

    def typed(self, name: str, id: str, record: Record | None = None) -> Run[Any]:
        """A run of the subject with this name, with its own types unless its code has drifted.

        A finished turn is not loaded again if this process has kept it, or you give its `record`.
        """
        subject, record = self.served[name].subject, record or finished_turn(self.store.backend, id)
        is_final = record and record.status == "done" and record.top.shape == subject.plan.shape
        if record and is_final and isinstance(subject, Agent):
            return subject.setup().wrap(Run(record, self.store, subject.plan.drafts.whole))
        try:
            return subject.load(id, store=self.store)
        except DriftError:
            return self.store.load(id)

    def view(self, caller: Caller, id: str) -> dict[str, Any]:
        """A run's status, output and questions, as far as the caller may see them."""
        return self.view_of(caller, self.load(caller, id))

    def view_of(self, caller: Caller, run: Run[Any]) -> dict[str, Any]:
        """`view`, for a run that is loaded already."""
        name, is_own = run.recent.start.shape.name, owns(caller, run)
        error = str(run.error) if self._show_errors and is_own else "The run failed."
        return {
            "id": run.id,
            "name": name,
            "status": run.status,
            "output": self.served[name].output_of(run) if is_own and run.status == "done" else None,
            "truncated": is_own and getattr(run, "truncated", False),
            "questions": self.questions_in(caller, run),
            "error": error if run.status == "failed" else None,
        }

    def questions_in(
        self, caller: Caller, run: Run[Any], only_theirs: bool = False
    ) -> list[dict[str, Any]]:
        """The open questions that the caller may answer, and the ids of the others in their run."""
        events = known(run.recent.events)
        refusals = {e.id: e.reason for e in events if isinstance(e, AnswerRejected)}
        return [
            _shown(question, may, refusals.get(question.id))
            for question in run.questions
            if (may := allows(caller.may_answer, run, question))
            or (owns(caller, run) and not only_theirs)
        ]

    def inbox(self, caller: Caller, offset: int) -> dict[str, Any]:
        """The questions that the caller may answer, in one page of the paused runs."""
        page = self._runs(("paused",), limit=_PAGE, offset=offset) if caller.may_answer else []
        questions = [
            question | {"run": run.id, "caller": run.tags.get(CALLER)}
            for run in (self.typed(info.graph, info.id) for info in page)
            for question in self.questions_in(caller, run, only_theirs=True)
        ]
        return {"questions": questions, "next": offset + _PAGE if len(page) == _PAGE else None}

    async def answer(self, caller: Caller, id: str, answers: Mapping[str, Any]) -> str:
        """Store the caller's answers, if each is theirs to give, and give the run's id."""
        run, answers = await in_thread(self.load, caller, id), dict(answers)
        record = await in_thread(run.record_with, answers)
        for question in map(record.questions.get, answers):
            if question is None or not question.is_for_a_person:
                raise HTTPException(
                    422,
                    "The body must have only ids of this run's questions, each with its answer.",
                )
            answer = answers[question.id] = as_json(answers[question.id], question.schema)
            if reason := await in_thread(objection, caller, run, question, answer):
                raise HTTPException(403, reason)
        limit = caller.max_runs if owns(caller, run) else None
        return await self.act(caller, run, Answer(answers, caller.name), limit)

    async def send(self, caller: Caller, id: str, name: str, value: Any, key: str | None) -> str:
        """Store an event for the caller's own run, and give its id."""
        info = await in_thread(self.own_run, caller, id)
        # With the agents' own event, a caller could put any message into the history.
        if name == STEER or not await self._allows(caller.may_send, info, name):
            raise HTTPException(403, "You may not send this event.")
        run = await in_thread(self.store.load, info.id)
        try:
            value = as_json(value, {})
        except HTTPException:  # only the type that the run waits for can tell what a long number is
            value = as_json(value, next((q.schema for q in run.waits if q.event == name), {}))
        limit = caller.max_runs if info.status == "waiting" else None
        event = Send(name, value, key and shortened(scoped_name("", caller, key)))
        return await self.act(caller, run, event, limit)

    async def act(self, caller: Caller, run: Run[Any], action: Action, limit: int | None) -> str:
        """Hand an action to the workers, unless the caller has `limit` other runs under way."""
        await in_thread(lambda: action.check(run, self.store.info(run.id)))
        async with self._reserve_place(caller, limit, waking=run.id):
            await in_thread(action.by_workers, run, self._client)
        self.worker.nudge()
        return run.id

    async def cancel(self, caller: Caller, id: str) -> str:
        """Cancel the caller's own run, and give its id."""
        info = await in_thread(self.own_run, caller, id)
        is_a_turn = isinstance(self.served[info.graph].subject, Agent)
        if not (is_a_turn or await self._allows(caller.may_cancel, info)):
            raise HTTPException(403, "You may not cancel this run.")
        await self._client.acancel(info.id)
        return info.id

    async def recover(self, caller: Caller, id: str) -> str:
        """Try the caller's own failed turn again, and give its id."""
        info = await in_thread(self.own_run, caller, id)
        if not isinstance(self.served[info.graph].subject, Agent):
            raise HTTPException(403, "You may try only an agent's turn again.")
        if info.status != "failed":  # whoever cancelled one may have had a reason
            raise HTTPException(409, f"Run {info.id} is {info.status}, and has not failed.")
        run = await in_thread(self.store.load, info.id)
        async with self._reserve_place(None, self._max_runs):
            return await self.act(caller, run, Recover(), caller.max_runs)

    async def _allows(self, rule: Any, info: RunInfo, *about: Any) -> bool:
        """Whether a caller's rule allows something. The run is loaded only if it is a function."""
        if not callable(rule):
            return allows(rule)
        return await in_thread(lambda: allows(rule, self.typed(info.graph, info.id), *about))


def _check_new_name(kind: str, given: str, stored: str) -> None:
    if len(stored) > LONGEST_NAME:
        raise HTTPException(
            422,
            f"This {kind} is too long. Percent-encoded and with your prefix it has {len(stored)} "
            f"characters, and the limit is {LONGEST_NAME}.",
        )
    if kind == "key" and ("/" in given or given in (".", "..")):
        raise HTTPException(
            422, "A key stands for its run in a URL, so it cannot have a '/', or be '.' or '..'."
        )


def as_json(given: Any, schema: dict[str, Any]) -> Any:
    """A part of a request's body as JSON for the journal. 422 if a number would lose digits."""

    def refuse(number: Decimal) -> NoReturn:
        raise HTTPException(422, f"The number {number} would lose digits. Send it as a string.")

    return with_digits(given, schema, refuse)


def _shown(question: Question, may_answer: bool, refused: str | None) -> dict[str, Any]:
    """A question as JSON. Someone who may not answer it gets only its id."""
    said = {name: getattr(question, name) for name in ("prompt", "about", "schema", "deadline")}
    said["refused"] = refused
    return {
        "id": question.id,
        "may_answer": may_answer,
        **(said if may_answer else dict.fromkeys(said)),
    }


def _not_found() -> HTTPException:
    return HTTPException(404, "There is no such run.")


def as_refusal(error: AgentGraphError) -> HTTPException:
    """The response to an error. If the caller is not at fault, only the log has the details."""
    if isinstance(error, ConflictError | AnswerError | StateError | GraphError):
        return HTTPException(409 if isinstance(error, ConflictError) else 422, str(error))
    log.error("A request failed: %s", Failure.of(error))
    return HTTPException(503, "The server cannot do this now. Try again.", {"Retry-After": "5"})
