"""AG-UI, for chat front ends. Of all that a client sends, only its last message and its `resume` count."""

from collections.abc import AsyncIterator, Iterator
from contextlib import aclosing
from datetime import UTC, datetime
from functools import partial
from typing import Any

from ag_ui import core as ag
from ag_ui.encoder import EventEncoder
from fastapi import APIRouter, HTTPException, Request, Response
from pydantic_core import to_json

from agentgraph import AgentGraphError, Question, Run
from agentgraph.engine.answers import withdrawn
from agentgraph.journal.events import EffectFinished, RunStopped
from agentgraph.serve.callers import Caller, allows
from agentgraph.serve.served import Served
from agentgraph.serve.service import Service, as_json, as_refusal
from agentgraph.serve.streams import Feed, event_stream
from agentgraph.support.threads import in_thread

_FAILED = "No result."
_APPROVAL = {
    "type": "object",
    "properties": {
        "approved": {"type": "boolean"},
        "editedArgs": {"type": "object"},
        "reason": {"type": "string"},
    },
    "required": ["approved"],
}


def add_ag_ui(router: APIRouter, service: Service, served: Served) -> None:
    """Add an agent's route."""

    @router.post(f"/{served.name}/ag-ui", summary=f"Talk with {served.name} over AG-UI")
    async def ag_ui(request: Request, body: ag.RunAgentInput) -> Response:
        exchange, encode = (
            _Exchange(service, served, request.state.caller, body),
            EventEncoder().encode,
        )
        await exchange.begin()  # before the response, so that a dropped connection loses nothing
        return event_stream(
            encode(event) if event else ": ping\n\n" async for event in exchange.events()
        )


class _Exchange:
    """One AG-UI request and its response. The client already has the run's events up to `_after`."""

    def __init__(
        self, service: Service, served: Served, caller: Caller, body: ag.RunAgentInput
    ) -> None:
        self._service = service
        self._served = served
        self._caller = caller
        self._body = body
        self._stored_name = partial(service.stored_name, served.name, caller)
        self._id, self._after, self._refusal = "", -1, ""
        self._said: dict[str, list[str] | ag.Message] = {}  # a text's pieces, or a call or result
        self._has_text = False
        self._open: str | None = None
        self._calls: dict[tuple[int, str], str] = {}  # approvals that await their results

    async def begin(self) -> None:
        """Store the message or the answers."""
        try:
            await (self._resume(self._body.resume) if self._body.resume else self._start())
        except (AgentGraphError, HTTPException) as error:
            refusal = error if isinstance(error, HTTPException) else as_refusal(error)
            if refusal.status_code in (429, 503):
                raise refusal from None
            self._refusal = refusal.detail

    async def _start(self) -> None:
        last = self._body.messages[-1] if self._body.messages else None
        if not (isinstance(last, ag.UserMessage) and last.content and self._body.thread_id):
            raise HTTPException(
                422, "Give a threadId, and end messages with the user's. Or send resume."
            )
        parts = [ag.TextPart(text=last.content)] if isinstance(last.content, str) else last.content
        if not all(isinstance(part, ag.TextPart) for part in parts):
            raise HTTPException(422, "The last of messages may hold only text.")
        text = "\n".join(part.text for part in parts if isinstance(part, ag.TextPart))
        key = [self._body.thread_id, last.id]
        await in_thread(lambda: self._refuse_if_interrupted(self._stored_name("key", *key)))
        self._id = await self._service.start(
            self._served, self._caller, text, key, self._body.thread_id
        )

    def _refuse_if_interrupted(self, key: str) -> None:
        thread = self._stored_name("thread", self._body.thread_id)
        for info in self._service.store.runs(thread=thread, status="paused"):
            run = self._service.load(self._caller, info.id)
            if info.key != key and self._service.questions_in(self._caller, run, only_theirs=True):
                raise HTTPException(
                    409, "This thread has open interrupts. Send resume for them first."
                )

    async def _resume(self, entries: list[ag.ResumeEntry]) -> None:
        named = entries[0].interrupt_id.partition(".")[0]
        run = await in_thread(partial(self._service.load, self._caller, named))
        self._id = run.id
        given = {entry.interrupt_id.removeprefix(f"{run.id}."): entry for entry in entries}
        stops = [
            e for e in run.events if isinstance(e, RunStopped) and given.keys() <= set(e.waiting)
        ]
        thread = await in_thread(partial(self._stored_name, "thread", self._body.thread_id))
        if run.thread != thread or not stops:
            raise HTTPException(422, "resume names an interrupt that this thread does not have.")
        self._after, questions = stops[-1].seq, [run.record.questions[id] for id in given]
        shown = await in_thread(partial(self._service.questions_in, self._caller, run))
        if (
            run.record.events[-1] is stops[-1]
            and {question["id"] for question in shown} - given.keys()
        ):
            raise HTTPException(422, "resume must cover every open interrupt.")
        answers = {}
        for question in questions:
            may = await in_thread(partial(allows, self._caller.may_answer, run, question))
            answer, call = _answer(question, given[question.id]), may and _is_approval(question)
            answer = as_json(answer, question.schema) if may else None
            if call and not self._is_shown(question):
                self._calls[question.scope, question.key] = self._call_id(question)
            if question.answered_by == self._caller.name and answer != question.answer:
                raise HTTPException(409, "This interrupt has had another answer.")
            is_cancelled = given[question.id].status == "cancelled"
            if question.lost_race:
                if may and not is_cancelled:
                    raise withdrawn(question)
                continue
            if question.answered or question.expired or run.record.is_finished:
                continue  # sent twice, or someone else has decided
            if is_cancelled and not call:
                await self._service.cancel(self._caller, run.id)
                return
            answers[question.id] = answer
        if answers:
            await self._service.answer(self._caller, run.id, answers)

    async def events(self) -> AsyncIterator[ag.BaseEvent | None]:
        """The response. None keeps the connection alive."""
        yield ag.RunStartedEvent(thread_id=self._body.thread_id, run_id=self._body.run_id)
        if self._refusal:
            yield ag.RunErrorEvent(message=self._refusal, code="refused")
            return
        feed = Feed(self._served)
        async with aclosing(self._service.follow(self._id)) as journal:
            async for event in journal:
                if event is None:
                    yield None
                    continue
                items = feed.items_for(event)
                self._has_text |= any(kind == "text" for kind, _ in items)
                if event.seq <= self._after:
                    continue
                if isinstance(event, EffectFinished) and (event.scope, event.key) in self._calls:
                    result = event.result
                    text = str(result.get("text") if isinstance(result, dict) else result)
                    for sent in self._result(self._calls.pop((event.scope, event.key)), text):
                        yield sent
                for item in items:
                    for sent in self._translated(*item):
                        yield sent
        for sent in await in_thread(lambda: list(self._ending())):
            yield sent

    def _translated(self, kind: str, data: dict[str, Any]) -> Iterator[ag.BaseEvent]:
        id = f"{self._id}.{data.get('id')}"
        if kind == "text":
            if self._open != id:
                yield from self._close()
                self._open = id
                yield ag.TextMessageStartEvent(message_id=id, role="assistant")
            if isinstance(pieces := self._said.setdefault(id, []), list):
                pieces.append(data["text"])
            yield ag.TextMessageContentEvent(message_id=id, delta=data["text"])
        elif kind == "retract":
            self._said.pop(id, None)
            yield from self._close()
            yield ag.MessagesSnapshotEvent(messages=self._messages())
        elif kind == "progress":
            yield ag.CustomEvent(name="progress", value=data["data"])
        elif kind == "tool_call":
            yield from self._call(self._shown_id(data["id"]), data["name"], data["arguments"])
        elif kind == "tool_result":
            text = _FAILED if data["is_error"] else data["text"]
            yield from self._result(self._shown_id(data["id"]), text)

    def _call(self, id: str, name: str, arguments: str) -> Iterator[ag.BaseEvent]:
        """The events of a call, unless the client has it."""
        known = (c.id for m in self._body.messages for c in getattr(m, "tool_calls", None) or ())
        if id not in self._said and id not in known:
            yield from self._close()
            call = ag.ToolCall(id=id, function=ag.FunctionCall(name=name, arguments=arguments))
            self._said[id] = ag.AssistantMessage(id=id, tool_calls=[call])
            yield ag.ToolCallStartEvent(tool_call_id=id, tool_call_name=name, parent_message_id=id)
            yield ag.ToolCallArgsEvent(tool_call_id=id, delta=arguments)
            yield ag.ToolCallEndEvent(tool_call_id=id)

    def _result(self, call: str, text: str) -> Iterator[ag.BaseEvent]:
        id = f"{call}.result"
        yield from self._close()
        self._said[id] = ag.ToolMessage(id=id, tool_call_id=call, content=text)
        yield ag.ToolCallResultEvent(message_id=id, tool_call_id=call, content=text, role="tool")

    def _is_shown(self, approval: Question) -> bool:
        """Whether the feed has the call of this approval, and its result."""
        return not approval.scope and approval.about["tool"] in self._served.shown_tools

    def _call_id(self, approval: Question) -> str:
        """An id of the approval's call that no other in the thread has."""
        if self._is_shown(approval):
            return self._shown_id(approval.about["call_id"])
        return f"call_{approval.id}"

    def _shown_id(self, call: str) -> str:
        return f"call_{self._id}_{call}"

    def _close(self) -> Iterator[ag.BaseEvent]:
        if self._open:
            yield ag.TextMessageEndEvent(message_id=self._open)
        self._open = None

    def _messages(self) -> list[Any]:
        said = (
            ag.AssistantMessage(id=id, content="".join(one)) if isinstance(one, list) else one
            for id, one in self._said.items()
        )
        return [*(m for m in self._body.messages if m.id not in self._said), *said]

    def _ending(self) -> Iterator[ag.BaseEvent]:
        run = self._service.load(self._caller, self._id)
        view = self._service.view_of(self._caller, run)
        questions = [run.record.questions[shown["id"]] for shown in view["questions"]]
        for place, awaited in self._calls.items():
            if place not in [(question.scope, question.key) for question in questions]:
                yield from self._result(awaited, _FAILED)
        # A front end shows messages, so an answer that did not stream comes as one.
        if view["output"] is not None and not self._has_text and (text := str(run)):
            yield from self._translated("text", {"id": "output", "text": text})
        yield from self._close()
        if view["error"]:
            yield ag.RunErrorEvent(message=view["error"], code="failed")
            return
        outcome: Any = (
            ag.RunFinishedCancelledOutcome()
            if view["status"] == "cancelled"
            else ag.RunFinishedSuccessOutcome()
        )
        if questions:
            interrupts = []
            for question, shown in zip(questions, view["questions"], strict=True):
                call = None
                if shown["may_answer"] and _is_approval(question):
                    call, about = self._call_id(question), question.about
                    yield from self._call(call, about["tool"], to_json(about["arguments"]).decode())
                interrupts.append(_interrupt(run, shown, call))
            yield ag.MessagesSnapshotEvent(messages=self._messages())
            outcome = ag.RunFinishedInterruptOutcome(interrupts=interrupts)
        elif view["status"] in ("paused", "waiting"):
            yield ag.CustomEvent(name=view["status"], value={"id": run.id})
        yield ag.RunFinishedEvent(
            thread_id=self._body.thread_id,
            run_id=self._body.run_id,
            result=view["output"],
            outcome=outcome,
        )


def _is_approval(question: Question) -> bool:
    about = question.about
    return isinstance(about, dict) and about.keys() >= {"tool", "arguments", "call_id"}


def _answer(question: Question, entry: ag.ResumeEntry) -> Any:
    if not _is_approval(question):
        return entry.payload
    if entry.status == "cancelled":
        return False
    names = {"editedArgs": "arguments"}
    return (
        {names.get(k, k): v for k, v in entry.payload.items()}
        if isinstance(entry.payload, dict)
        else entry.payload
    )


def _interrupt(run: Run[Any], shown: dict[str, Any], call: str | None) -> ag.Interrupt:
    id, deadline = f"{run.id}.{shown['id']}", shown["deadline"]
    if not shown["may_answer"]:
        return ag.Interrupt(id=id, reason="agentgraph:someone_else")
    return ag.Interrupt(
        id=id,
        reason="tool_call" if call else "input_required",
        message=" ".join(filter(None, [shown["prompt"], shown["refused"]])),
        tool_call_id=call,
        response_schema=_APPROVAL if call else shown["schema"],
        expires_at=None if deadline is None else datetime.fromtimestamp(deadline, UTC).isoformat(),
    )
