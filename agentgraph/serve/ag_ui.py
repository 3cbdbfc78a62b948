"""AG-UI, as a translation of the chat layer."""

from collections.abc import AsyncGenerator, Iterator
from contextlib import aclosing
from datetime import UTC, datetime
from itertools import takewhile
from typing import Any

from ag_ui import core as ag
from ag_ui.encoder import EventEncoder
from fastapi import APIRouter, HTTPException, Request, Response

from agentgraph import AgentGraphError
from agentgraph.models import ToolSpec
from agentgraph.serve.attachments import Attachment
from agentgraph.serve.chat import CANCELLED, Chat, ChatRequest, ChatResponse, Exchange, UserMessage
from agentgraph.serve.service import StaleError, as_refusal
from agentgraph.serve.streams import STREAM_ROUTE, EventStream

_APPROVAL = {
    "type": "object",
    "properties": {
        "approved": {"type": "boolean"},
        "editedArgs": {"type": "object"},
        "reason": {"type": "string"},
    },
    "required": ["approved"],
}


def add_ag_ui(router: APIRouter, chat: Chat) -> None:
    """Add an agent's route."""
    name = chat.served.name

    @router.post(f"/{name}/ag-ui", summary=f"Talk with {name} over AG-UI", **STREAM_ROUTE)
    async def ag_ui(request: Request, body: ag.RunAgentInput) -> Response:
        # A bad message gets a status, and so comes before the refusals that are events.
        exchange, writer = Exchange(chat, request.state.caller, _request(body)), _Writer(body)
        try:
            response = await exchange.take()
        except (AgentGraphError, HTTPException) as error:
            refusal = error if isinstance(error, HTTPException) else as_refusal(error)
            if isinstance(error, StaleError) or refusal.status_code in (413, 429, 503):
                raise refusal from None
            return EventStream(writer.refusal(refusal.detail))
        return EventStream(writer.events(response), response)


def _request(body: ag.RunAgentInput) -> ChatRequest:
    earlier, message = body.messages, None
    if earlier and isinstance(last := earlier[-1], ag.UserMessage):
        earlier = earlier[:-1]
        message = UserMessage(last.id, _text(last), _files(last, f"messages.{len(earlier)}"))
    ending = takewhile(lambda one: isinstance(one, ag.ToolMessage), reversed(body.messages))
    results = [one for one in ending if isinstance(one, ag.ToolMessage) and not body.resume]
    calls = (call for one in earlier for call in getattr(one, "tool_calls", None) or ())
    return ChatRequest(
        thread=body.thread_id,
        message=message,
        intent="match",
        seen={one.id for one in (*earlier, *calls)},
        texts={_text(one) for one in earlier if isinstance(one, ag.UserMessage)},
        replies=[one.id for one in earlier if isinstance(one, ag.AssistantMessage)],
        attempt=f"run {body.run_id}",
        answers={entry.interrupt_id: _answer(entry) for entry in body.resume or ()},
        results={
            one.tool_call_id: f"Error: {one.error}" if one.error else _text(one)
            for one in reversed(results)
        },
        context="\n".join(f"{one.description}: {one.value}" for one in body.context or ()),
        tools=[
            ToolSpec(one.name, one.description, one.parameters or {"type": "object"})
            for one in body.tools or ()
        ],
    )


def _text(message: ag.UserMessage | ag.ToolMessage) -> str:
    if isinstance(message.content, str):
        return message.content
    return "\n".join(part.text for part in message.content if isinstance(part, ag.TextPart))


def _files(message: ag.UserMessage, field: str) -> list[Attachment]:
    files = []
    for index, part in enumerate(() if isinstance(message.content, str) else message.content):
        if not isinstance(part, ag.TextPart):
            source, about = part.source, part.metadata if isinstance(part.metadata, dict) else {}
            url = source.value
            if isinstance(source, ag.DataSource):
                url = f"data:{source.mime_type};base64,{url}"
            name = str(about.get("filename") or "")
            files.append(Attachment(f"{field}.content.{index}", url, name))
    return files


def _answer(entry: ag.ResumeEntry) -> Any:
    payload = entry.payload
    if isinstance(payload, dict) and "approved" in payload:
        payload = {"arguments" if k == "editedArgs" else k: v for k, v in payload.items()}
    return CANCELLED if entry.status == "cancelled" else payload


class _Writer:
    """Writes one response. It keeps what it has said, since a snapshot must have all messages."""

    def __init__(self, body: ag.RunAgentInput) -> None:
        self._body = body
        self._ids: dict[str, Any] = {"thread_id": body.thread_id, "run_id": body.run_id}
        self._encode = EventEncoder().encode
        self._said: dict[str, list[str] | ag.Message] = {}  # a text's pieces, or a call or result
        self._open: str | None = None

    async def refusal(self, reason: str) -> AsyncGenerator[str, None]:
        yield self._encode(ag.RunStartedEvent(**self._ids))
        yield self._encode(ag.RunErrorEvent(message=reason, code="refused"))

    async def events(self, response: ChatResponse) -> AsyncGenerator[str, None]:
        yield self._encode(ag.RunStartedEvent(**self._ids))
        async with aclosing(response.items()) as items:
            async for kind, data in items:
                if text := "".join(map(self._encode, self._translated(kind, data))):
                    yield text

    def _translated(self, kind: str, data: dict[str, Any]) -> Iterator[ag.BaseEvent]:
        id = data.get("id", "")
        if self._open and kind != "progress" and (kind, id) != ("text", self._open):
            yield ag.TextMessageEndEvent(message_id=self._open)
            self._open = None
        match kind:
            case "text":
                if self._open is None:
                    self._open = id
                    yield ag.TextMessageStartEvent(message_id=id, role="assistant")
                if isinstance(pieces := self._said.setdefault(id, []), list):
                    pieces.append(data["text"])
                yield ag.TextMessageContentEvent(message_id=id, delta=data["text"])
            case "retract":
                self._said[id] = []
                yield self._snapshot()
            case "progress":
                yield ag.CustomEvent(name="progress", value=data["data"])
            case "call":
                name, arguments = data["name"], data["arguments"]
                call = ag.ToolCall(id=id, function=ag.FunctionCall(name=name, arguments=arguments))
                self._said[id] = ag.AssistantMessage(id=id, tool_calls=[call])
                yield ag.ToolCallStartEvent(
                    tool_call_id=id, tool_call_name=name, parent_message_id=id
                )
                yield ag.ToolCallArgsEvent(tool_call_id=id, delta=arguments)
                yield ag.ToolCallEndEvent(tool_call_id=id)
            case "result":
                own, text = f"{id}.result", data["text"]
                self._said[own] = ag.ToolMessage(id=own, tool_call_id=id, content=text)
                yield ag.ToolCallResultEvent(
                    message_id=own, tool_call_id=id, content=text, role="tool"
                )
            case "error":
                yield ag.RunErrorEvent(message=data["text"], code="unavailable")
            case "stop":
                yield from self._ending(data)

    def _snapshot(self) -> ag.BaseEvent:
        said = (
            ag.AssistantMessage(id=id, content="".join(one)) if isinstance(one, list) else one
            for id, one in self._said.items()
            if one
        )
        earlier = (one for one in self._body.messages if one.id not in self._said)
        return ag.MessagesSnapshotEvent(messages=[*earlier, *said])

    def _ending(self, run: dict[str, Any]) -> Iterator[ag.BaseEvent]:
        if run["error"]:
            yield ag.RunErrorEvent(message=run["error"], code="failed")
            return
        outcome: Any = ag.RunFinishedSuccessOutcome()
        if run["status"] == "cancelled":
            outcome = ag.RunFinishedCancelledOutcome()
        elif run["questions"]:
            yield self._snapshot()
            interrupts = [_interrupt(run, question) for question in run["questions"]]
            outcome = ag.RunFinishedInterruptOutcome(interrupts=interrupts)
        elif run["calls"]:
            outcome.pending_tool_call_ids = list(run["calls"].values())
        elif run["status"] in ("paused", "waiting"):
            yield ag.CustomEvent(name=run["status"], value={"id": run["id"]})
        yield ag.RunFinishedEvent(**self._ids, result=run["output"], outcome=outcome)


def _interrupt(run: dict[str, Any], question: dict[str, Any]) -> ag.Interrupt:
    id, deadline = f"{run['id']}.{question['id']}", question["deadline"]
    if not question["may_answer"]:
        return ag.Interrupt(id=id, reason="agentgraph:someone_else", message=question["prompt"])
    call = run["calls"].get(question["id"])
    return ag.Interrupt(
        id=id,
        reason="tool_call" if call else "input_required",
        message=" ".join(filter(None, [question["prompt"], question["refused"]])),
        tool_call_id=call,
        response_schema=_APPROVAL if call else question["schema"],
        expires_at=None if deadline is None else datetime.fromtimestamp(deadline, UTC).isoformat(),
    )
