"""The verbs, as far as each caller may use them."""

import asyncio
import time
from collections.abc import AsyncIterator, Iterable, Mapping, Sequence
from contextlib import asynccontextmanager
from functools import partial
from typing import Any

from fastapi import HTTPException

from agentgraph import Client, ConflictError, DriftError, Question, Run, Store
from agentgraph.agent.steering import STEER
from agentgraph.executors.threads import in_thread
from agentgraph.journal.events import AnswerRejected, Status
from agentgraph.serve.callers import OWNER, Caller, allows, own_name, owns, tags_of
from agentgraph.serve.hub import Hub
from agentgraph.serve.served import Served
from agentgraph.stores.base import Query, RunInfo

_PAGE = 100
_PATIENCE, _PAUSE = 5, 0.05


class Service:
    """A run that a caller has nothing to do with is, for them, one that does not exist."""

    def __init__(
        self,
        served: Mapping[str, Served],
        store: Store,
        temporal: str | None,
        max_runs: int,
        show_errors: bool,
    ) -> None:
        self.served = served
        self.store = store
        self.client = Client(store, temporal)
        self.hub = Hub(
            {name: s.subject for name, s in served.items()}, store, max_runs, works=temporal is None
        )
        self._max_runs = max_runs
        self._show_errors = show_errors
        self._starting = 0

    async def start(
        self,
        served: Served,
        caller: Caller,
        given: Any,
        key: Iterable[str],
        thread: str | None = None,
        **options: Any,
    ) -> str:
        """Store a run, or find the one that has this `key`, and give its id."""
        name = partial(own_name, served.name, caller)
        options |= {"key": name(*key)} if key else {}
        options |= {"thread": name(thread)} if thread else {}
        async with self._room():
            id = await self.client.asubmit(served.subject, given, tags=tags_of(caller), **options)
        self.hub.nudge()
        return id

    @asynccontextmanager
    async def _room(self) -> AsyncIterator[None]:
        """Hold a place for a run while it is stored."""
        while True:
            room = self._max_runs - self._starting
            self._starting += 1
            try:
                if room > 0 and not await self._are_under_way(room):
                    yield
                    return
            finally:
                self._starting -= 1
            # A run that holds a place may be in the store already, so only the store can refuse.
            if await self._are_under_way(self._max_runs):
                raise HTTPException(
                    429,
                    f"{self._max_runs} runs are under way, which is the limit. Try again.",
                    {"Retry-After": "1"},
                )
            await asyncio.sleep(_PAUSE)

    async def _are_under_way(self, count: int) -> bool:
        return bool(await in_thread(partial(self._runs, ("running",), limit=1, offset=count - 1)))

    def _runs(self, statuses: Sequence[Status] = (), **query: Any) -> list[RunInfo]:
        return self.store.backend.runs(Query(statuses, graphs=list(self.served), **query))

    def _find(self, caller: Caller, id: str) -> RunInfo:
        """The served run with this id, or the one to which the caller gave it as a key."""
        found = self._runs(prefix=id, limit=1) if id.isascii() and id.isalnum() else []
        found = [info for info in found if info.id == id] or [
            info
            for name in self.served
            for info in self._runs(key=own_name(name, caller, id))
            if info.graph == name
        ]
        if not found:
            raise _not_found()
        if found[1:]:
            raise HTTPException(409, "You gave this key to several graphs. Use the run's id.")
        return found[0]

    def own_run(self, caller: Caller, id: str) -> RunInfo:
        """The caller's own run, unread."""
        if (info := self._find(caller, id)).tags.get(OWNER) != caller.name:
            raise _not_found()
        return info

    def load(self, caller: Caller, id: str) -> Run[Any]:
        """The caller's own run, or one with a question that is theirs."""
        run = self._typed(self._find(caller, id))
        asked = (q for q in run.record.questions.values() if q.is_for_a_person)
        if owns(caller, run) or any(allows(caller.may_answer, run, q) for q in asked):
            return run
        raise _not_found()

    def _typed(self, info: RunInfo) -> Run[Any]:
        subject = self.served[info.graph].subject
        try:
            return subject.load(info.id, store=self.store)
        except DriftError:
            return self.store.load(info.id)

    def view(self, caller: Caller, id: str) -> dict[str, Any]:
        """How a run stands, as far as the caller may know."""
        return self.view_of(caller, self.load(caller, id))

    def view_of(self, caller: Caller, run: Run[Any]) -> dict[str, Any]:
        """`view`, for a run from `load`."""
        name, is_own = run.record.start.shape.name, owns(caller, run)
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
        """The open questions that the caller may see. A doubt shows too much for any but its answerer."""
        refusals = {e.id: e.reason for e in run.record.events if isinstance(e, AnswerRejected)}
        return [
            _shown(question, may, refusals.get(question.id))
            for question in run.questions
            if (may := allows(caller.may_answer, run, question))
            or (owns(caller, run) and not (only_theirs or question.in_doubt))
        ]

    def inbox(self, caller: Caller, offset: int) -> dict[str, Any]:
        """The questions that the caller may answer, in one page of the paused runs."""
        page = self._runs(("paused",), limit=_PAGE, offset=offset) if caller.may_answer else []
        questions = [
            question | {"run": run.id, "caller": run.tags.get(OWNER)}
            for run in map(self._typed, page)
            for question in self.questions_in(caller, run, only_theirs=True)
        ]
        return {"questions": questions, "next": offset + _PAGE if len(page) == _PAGE else None}

    async def answer(self, caller: Caller, id: str, answers: Mapping[str, Any]) -> str:
        """Store the caller's answers, if each is theirs to give, and give the run's id."""
        run = await in_thread(partial(self.load, caller, id))
        for question in map(run.record.questions.get, answers):
            if question is None or not question.is_for_a_person:
                raise HTTPException(
                    422,
                    "The body must have only ids of this run's questions, each with its answer.",
                )
            if not await in_thread(partial(allows, caller.may_answer, run, question)):
                raise HTTPException(403, f"You may not answer the question {question.id}.")
        # An answer to another of its questions may have set the run going for a moment.
        deadline = time.monotonic() + _PATIENCE
        while True:
            try:
                await self.client.aanswer(run.id, answers, by=caller.name)
                self.hub.nudge()
                return run.id
            except ConflictError:
                record = (await in_thread(partial(self.store.load, run.id))).record
                is_over = any(
                    q.answered or q.expired or q.is_overdue(time.time())
                    for q in map(record.questions.__getitem__, answers)
                )
                if (
                    is_over
                    or record.status not in ("running", "paused")
                    or time.monotonic() > deadline
                ):
                    raise
                await asyncio.sleep(_PAUSE)

    async def send(self, caller: Caller, id: str, name: str, value: Any, key: str | None) -> str:
        """Store an event for the caller's own run, and give its id."""
        info = await in_thread(partial(self.own_run, caller, id))
        # With the agents' own event, a caller could put any message into the history.
        if name == STEER or not await in_thread(
            lambda: allows(caller.may_send, self._typed(info), name)
        ):
            raise HTTPException(403, "You may not send this event.")
        await self.client.asend(
            info.id, name, value, idempotency_key=key and own_name("", caller, key)
        )
        self.hub.nudge()
        return info.id

    async def cancel(self, caller: Caller, id: str) -> str:
        """Cancel the caller's own run, and give its id."""
        info = await in_thread(partial(self.own_run, caller, id))
        await self.client.acancel(info.id)
        return info.id


def _shown(question: Question, may_answer: bool, refused: str | None) -> dict[str, Any]:
    facts = {
        name: getattr(question, name) for name in ("id", "prompt", "about", "schema", "deadline")
    }
    return facts | {"may_answer": may_answer, "refused": refused if may_answer else None}


def _not_found() -> HTTPException:
    return HTTPException(404, "There is no such run.")
