"""The verbs, as far as each caller may use them."""

import asyncio
import copy
import time
from collections.abc import Iterable, Mapping
from functools import partial
from typing import Any

from fastapi import HTTPException

from agentgraph import Agent, Client, ConflictError, DriftError, Question, Run, Store
from agentgraph.agent.steering import STEER
from agentgraph.executors.threads import in_thread
from agentgraph.journal.events import AnswerRejected
from agentgraph.serve.callers import OWNER, Caller, allows, own_name, owns, tags_of
from agentgraph.serve.hub import Hub
from agentgraph.serve.served import Served

PAGE = 100
_PATIENCE = 5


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
        self._agents = {
            name: copy.copy(s.subject) for name, s in served.items() if isinstance(s.subject, Agent)
        }
        for agent in self._agents.values():
            agent.store = store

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
        room = self._max_runs - self._starting
        self._starting += 1
        try:
            last = await in_thread(
                partial(self.store.runs, status="running", limit=1, offset=max(room - 1, 0))
            )
            if last or room < 1:
                raise HTTPException(
                    429,
                    f"{self._max_runs} runs are under way, which is the limit. Try again.",
                    {"Retry-After": "1"},
                )
            id = await self.client.asubmit(served.subject, given, tags=tags_of(caller), **options)
        finally:
            self._starting -= 1
        self.hub.nudge()
        return id

    def own_graph(self, caller: Caller, id: str) -> Served:
        """What the caller's own run is a run of."""
        info = self.store.info(id) if id.isascii() and id.isalnum() and id in self.store else None
        if not info or info.graph not in self.served or info.tags.get(OWNER) != caller.name:
            raise _not_found()
        return self.served[info.graph]

    def load(self, caller: Caller, id: str) -> Run[Any]:
        """The caller's own run, or one with a question that is theirs."""
        if (
            id.isascii()
            and id.isalnum()
            and id in self.store
            and (name := self.store.info(id).graph) in self.served
        ):
            run = self._typed(name, id)
            asked = (q for q in run.record.questions.values() if q.is_for_a_person)
            if owns(caller, run) or any(
                allows(caller.may_answer, run, question) for question in asked
            ):
                return run
        raise _not_found()

    def _typed(self, name: str, id: str) -> Run[Any]:
        subject = self.served[name].subject
        try:
            return (
                self._agents[name].load(id)
                if isinstance(subject, Agent)
                else subject.load(id, store=self.store)
            )
        except DriftError:
            return self.store.load(id)

    def view(self, caller: Caller, id: str) -> dict[str, Any]:
        """How a run stands, as far as the caller may know."""
        run = self.load(caller, id)
        name, is_own = run.record.start.shape.name, owns(caller, run)
        error = str(run.error) if self._show_errors and is_own else "The run failed."
        return {
            "id": id,
            "name": name,
            "status": run.status,
            "output": self.served[name].output_of(run) if is_own and run.status == "done" else None,
            "questions": self.questions_in(caller, run),
            "error": error if run.status == "failed" else None,
        }

    def questions_in(
        self, caller: Caller, run: Run[Any], only_theirs: bool = False
    ) -> list[dict[str, Any]]:
        """The open questions that the caller may see. A doubt shows too much for any but its answerer."""
        return [
            _shown(run, question, may)
            for question in run.questions
            if (may := allows(caller.may_answer, run, question))
            or (owns(caller, run) and not (only_theirs or question.in_doubt))
        ]

    def inbox(self, caller: Caller, offset: int) -> dict[str, Any]:
        """The questions that the caller may answer, in one page of the paused runs."""
        page = (
            self.store.runs(status="paused", limit=PAGE, offset=offset) if caller.may_answer else []
        )
        runs = (self._typed(info.graph, info.id) for info in page if info.graph in self.served)
        questions = [
            question | {"run": run.id, "caller": run.tags.get(OWNER)}
            for run in runs
            for question in self.questions_in(caller, run, only_theirs=True)
        ]
        return {"questions": questions, "next": offset + PAGE if len(page) == PAGE else None}

    async def answer(self, caller: Caller, id: str, answers: Mapping[str, Any]) -> None:
        """Store the caller's answers, if each is theirs to give."""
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
                await self.client.aanswer(id, answers, by=caller.name)
                return self.hub.nudge()
            except ConflictError:
                record = (await in_thread(partial(self.store.load, id))).record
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
                await asyncio.sleep(0.05)

    async def send(self, caller: Caller, id: str, name: str, value: Any, key: str | None) -> None:
        """Store an event for the caller's own run."""
        await in_thread(partial(self.own_graph, caller, id))
        # With the agents' own event, a caller could put any message into the history.
        if name == STEER or not await in_thread(
            lambda: allows(caller.may_send, self.load(caller, id), name)
        ):
            raise HTTPException(403, "You may not send this event.")
        await self.client.asend(id, name, value, idempotency_key=key and own_name("", caller, key))
        self.hub.nudge()

    async def cancel(self, caller: Caller, id: str) -> None:
        """Cancel the caller's own run."""
        await in_thread(partial(self.own_graph, caller, id))
        await self.client.acancel(id)


def _shown(run: Run[Any], question: Question, may_answer: bool) -> dict[str, Any]:
    refusals = (
        e.reason
        for e in reversed(run.record.events)
        if isinstance(e, AnswerRejected) and e.id == question.id
    )
    facts = {
        name: getattr(question, name) for name in ("id", "prompt", "about", "schema", "deadline")
    }
    return facts | {
        "may_answer": may_answer,
        "refused": next(refusals, None) if may_answer else None,
    }


def _not_found() -> HTTPException:
    return HTTPException(404, "There is no such run.")
