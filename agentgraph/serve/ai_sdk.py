"""The AI SDK's UI message stream, for `useChat`, as a translation of the chat layer."""

from base64 import b64encode
from collections.abc import AsyncGenerator, Iterable, Iterator
from contextlib import aclosing
from typing import Any, Literal

from fastapi import APIRouter, HTTPException, Request, Response
from pydantic import BaseModel, ConfigDict, StrictBool
from pydantic.alias_generators import to_camel
from pydantic_core import from_json, to_json

from agentgraph.models import ToolSpec
from agentgraph.serve.attachments import Attachment
from agentgraph.serve.callers import Caller
from agentgraph.serve.chat import Chat, ChatRequest, ChatResponse, Exchange, UserMessage
from agentgraph.serve.served import Name, RunId
from agentgraph.serve.streams import REJOIN_ROUTE, STREAM_ROUTE, EventStream, Item, json_response
from agentgraph.serve.threads import Limit, Threads
from agentgraph.support.threads import in_thread

_HEADERS = {"x-vercel-ai-ui-message-stream": "v1"}
# The protocol cannot take a text back, so a page that does not hide this one at least says so.
_WITHDRAWN = "\n[This reply was withdrawn.]"
_RETRACTED = {"agentgraph": {"retracted": True}}
Chunk = dict[str, Any]


class _Part(BaseModel):
    model_config = ConfigDict(alias_generator=to_camel, extra="allow")


class UIApproval(_Part):
    """A request for approval, and the user's answer once there is one."""

    id: str
    approved: StrictBool | None = None
    reason: str | None = None


class UIPart(_Part):
    """A text, a file or a tool call. Other types are passed over."""

    type: str
    text: str = ""
    url: str = ""
    filename: str | None = None
    tool_call_id: str = ""
    state: str | None = None
    output: Any = None
    error_text: str | None = None
    provider_executed: bool | None = None
    approval: UIApproval | None = None


class UIMessage(_Part):
    """A message as `useChat` holds it."""

    id: str
    role: Literal["system", "user", "assistant"]
    parts: list[UIPart]

    @property
    def text(self) -> str:
        """Its texts."""
        return "\n".join(part.text for part in self.parts if part.type == "text")


class UITool(_Part):
    """One of the front end's own tools."""

    description: str = ""
    parameters: dict[str, Any] = {"type": "object"}


class UIRequest(_Part):
    """What `useChat` sends. `id` is the thread, and `requestId` tells a request from a late copy.

    `tools`, `context` and `system` need `trust_client`.
    """

    id: Name
    messages: list[UIMessage]
    trigger: Literal["submit-message", "regenerate-message"] = "submit-message"
    message_id: str | None = None
    request_id: str = ""
    tools: dict[str, UITool] = {}
    context: Any = None
    system: str | None = None


class UIHistory(BaseModel):
    """`next` is the `before` of the page with earlier messages, if there is one."""

    messages: list[UIMessage]
    next: str | None


def add_ai_sdk(router: APIRouter, chat: Chat) -> None:
    """Add an agent's routes."""
    path = f"/{chat.served.name}/ai-sdk"

    @router.post(path, summary=f"Talk with {chat.served.name} from useChat", **STREAM_ROUTE)
    async def ai_sdk(request: Request, body: UIRequest) -> Response:
        response = await Exchange(chat, request.state.caller, _request(body)).take()
        return EventStream(_stream(response), response, _HEADERS)

    @router.get(path + "/{thread:path}/stream", **REJOIN_ROUTE)
    async def resume_stream(request: Request, thread: str) -> Response:
        """The thread's last turn from its beginning, for `useChat({ resume: true })`."""
        last = await in_thread(chat.threads.resumable, request.state.caller, thread)
        if last is None:
            return Response(status_code=204)
        response = ChatResponse(chat, request.state.caller, is_resumed=True)
        response.join(*last)
        return EventStream(_stream(response), response, _HEADERS)

    @router.get(path + "/{thread:path}/messages", responses={200: {"model": UIHistory}})
    async def ui_messages(
        request: Request, thread: str, before: RunId | None = None, limit: Limit = 50
    ) -> Response:
        """The messages of the thread's last `limit` turns, for `useChat({ messages })`."""
        return json_response(
            await in_thread(_history, chat.threads, request.state.caller, thread, before, limit)
        )


def _request(body: UIRequest) -> ChatRequest:
    if not body.messages:
        raise HTTPException(422, "messages must have at least one.")
    named = [one for one in body.messages if one.id == body.message_id and one.role == "assistant"]
    last = (named or body.messages)[-1]
    earlier = [one for one in body.messages if one is not last]
    message, parts = None, last.parts if last.role == "assistant" else []
    if last.role == "user":
        files = [
            Attachment(f"messages.{len(earlier)}.parts.{index}", part.url, part.filename or "")
            for index, part in enumerate(last.parts)
            if part.type == "file"
        ]
        message = UserMessage(last.id, last.text, files)
    is_regenerate = body.trigger == "regenerate-message"
    replies = [one.id for one in earlier if one.role == "assistant"]
    if is_regenerate and body.message_id and body.message_id != last.id:
        replies.append(body.message_id)
    return ChatRequest(
        thread=body.id,
        message=message,
        intent="regenerate" if is_regenerate else "edit" if body.message_id else "send",
        seen={*(one.id for one in earlier), *(part.tool_call_id for part in parts)},
        texts={one.text for one in earlier if one.role == "user"},
        replies=replies,
        attempt=body.request_id,
        answers={
            said.id: {"approved": said.approved, "reason": said.reason or ""}
            for part in parts
            if (said := part.approval) and part.state == "approval-responded"
        },
        results={
            part.tool_call_id: _as_text(part.output)
            if part.state == "output-available"
            else f"Error: {part.error_text}"
            for part in parts
            if part.state in ("output-available", "output-error") and not part.provider_executed
        },
        context="\n".join(_as_text(one) for one in (body.system, body.context) if one),
        tools=[ToolSpec(name, one.description, one.parameters) for name, one in body.tools.items()],
    )


def _as_text(value: Any) -> str:
    return value if isinstance(value, str) else to_json(value).decode()


async def _stream(response: ChatResponse) -> AsyncGenerator[bytes, None]:
    def lines(chunks: Iterable[Chunk]) -> bytes:
        return b"".join(b"data: " + to_json(chunk) + b"\n\n" for chunk in chunks)

    writer = _Writer()
    yield lines([{"type": "start", "messageId": response.run_id}, {"type": "start-step"}])
    async with aclosing(response.items()) as items:
        async for item in items:
            yield lines(writer.chunks(item))
    yield b"data: [DONE]\n\n"


class _Writer:
    """Turns items into chunks. `useChat` sends answers once all calls of the last step have one."""

    def __init__(self) -> None:
        self._open: dict[str, None] = {}
        self._has_calls = False

    def chunks(self, item: Item) -> Iterator[Chunk]:
        kind, data = item
        id = data.get("id", "")
        if kind not in ("text", "retract", "progress"):
            yield from ({"type": "text-end", "id": text} for text in self._open)
            self._open.clear()
        if self._has_calls and kind in ("text", "step"):
            self._has_calls = False
            yield from ({"type": "finish-step"}, {"type": "start-step"})
        match kind:
            case "text":
                if id not in self._open:
                    self._open[id] = None
                    yield {"type": "text-start", "id": id}
                yield {"type": "text-delta", "id": id, "delta": data["text"]}
            case "retract" if id in self._open:
                del self._open[id]
                yield {"type": "text-delta", "id": id, "delta": _WITHDRAWN}
                yield {"type": "text-end", "id": id, "providerMetadata": _RETRACTED}
            case "progress":
                yield {"type": "data-progress", "data": data["data"], "transient": True}
            case "call":
                self._has_calls = True
                yield {"type": "tool-input-available", **_call(data)}
            case "result":
                state, more = _result(data)
                yield {"type": f"tool-{state}", "toolCallId": id, **more}
            case "error":
                yield {"type": "error", "errorText": data["text"]}
            case "stop":
                yield from _ending(data)


def _ending(run: dict[str, Any]) -> Iterator[Chunk]:
    for call, approval in _approvals(run).items():
        yield {"type": "tool-approval-request", "toolCallId": call, "approvalId": approval}
    yield {"type": "finish-step"}
    if run["error"]:
        yield {"type": "message-metadata", "messageMetadata": _metadata(run)}
        yield {"type": "error", "errorText": run["error"]}
        return
    reason = "stop" if run["status"] == "done" else "other"
    reason = "tool-calls" if run["calls"] else "length" if run["truncated"] else reason
    yield {"type": "finish", "finishReason": reason, "messageMetadata": _metadata(run)}


def _call(data: dict[str, Any]) -> Chunk:
    try:
        given = from_json(data["arguments"] or "{}", allow_inf_nan=False)
    except ValueError:  # as a model may write them
        given = data["arguments"]
    # Or `useChat` would take it for one of its own to run.
    mark = {} if data["is_own"] else {"providerExecuted": True}
    return {"toolCallId": data["id"], "toolName": data["name"], "input": given, **mark}


def _result(data: dict[str, Any]) -> tuple[str, Chunk]:
    if data["outcome"] == "done":
        return "output-available", {"output": data["text"]}
    if data["outcome"] == "failed":
        return "output-error", {"errorText": data["text"]}
    return "output-denied", {}


def _approvals(run: dict[str, Any]) -> dict[str, str]:
    """The id of each approval that the user may give, by the id of its call."""
    asked = (question["id"] for question in run["questions"])
    return {run["calls"][id]: f"{run['id']}.{id}" for id in asked if id in run["calls"]}


def _metadata(run: dict[str, Any]) -> dict[str, Any]:
    return {name: run[name] for name in ("status", "questions", "error")}


def _history(
    threads: Threads, caller: Caller, thread: str, before: str | None, limit: int
) -> dict[str, Any]:
    """A page of a thread as `useChat` would hold it. A thread that has not begun has no messages."""
    if threads.last_turn(caller, thread) is None:
        return {"messages": [], "next": None}
    turns, next = threads.page(caller, thread, before, limit)
    messages = [one for run in turns for one in _messages(threads.transcript(caller, run))]
    return {"messages": messages, "next": next}


def _messages(items: Iterable[Item]) -> Iterator[dict[str, Any]]:
    """One turn's items as messages: the user's, then a reply that has all the rest as its parts."""
    parts: dict[str, Chunk] = {}
    for kind, data in items:
        id = data.get("id", "step")
        match kind:
            case "user":
                text = [{"type": "text", "text": data["text"]}] if data.get("text") else []
                yield {"id": id, "role": "user", "parts": [*_files(data), *text]}
            case "text":
                part = parts.setdefault(id, {"type": "text", "text": "", "state": "done"})
                part["text"] += data["text"]
            case "retract":
                parts.pop(id, None)
            case "step":
                parts[id] = {"type": "step-start"}
            case "call":
                call = _call(data)
                parts[id] = {
                    "type": f"tool-{call.pop('toolName')}",
                    "state": "input-available",
                    **call,
                }
            case "result":
                state, more = _result(data)
                denial = {"approval": {"id": id, "approved": False}} if not more else {}
                parts[id] |= {"state": state, **more, **denial}
            case "stop":
                for call_id, approval in _approvals(data).items():
                    parts[call_id] |= {"state": "approval-requested", "approval": {"id": approval}}
                yield {
                    "id": id,
                    "role": "assistant",
                    "parts": list(parts.values()),
                    "metadata": _metadata(data),
                }


def _files(message: dict[str, Any]) -> Iterator[Chunk]:
    for file in (*message.get("images", ()), *message.get("documents", ())):
        text = file.get("text", "").encode()
        url = file.get("url") or f"data:text/plain;base64,{b64encode(text).decode()}"
        kind = url[5:].partition(";")[0] if url.startswith("data:") else "application/octet-stream"
        name = {"filename": file["name"]} if file.get("name") else {}
        yield {"type": "file", "mediaType": kind, "url": url, **name}
