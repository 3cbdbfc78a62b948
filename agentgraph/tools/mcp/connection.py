"""A connection to an MCP server, on an event loop of its own.

The SDK needs one task to hold a connection open, on a loop that keeps running. The loops of sync
runs stop between runs, and a user's own exception would leave that task inside an ExceptionGroup.
"""

import asyncio
import json
import os
from concurrent.futures import Future, InvalidStateError
from contextlib import ExitStack, suppress
from typing import Any, NamedTuple

import anyio
import mcp
from anyio.abc import TaskStatus
from anyio.from_thread import start_blocking_portal
from mcp import types
from mcp.shared.exceptions import ConnectionClosedError, SessionNotFoundError
from pydantic_core import PydanticSerializationError, to_json

from agentgraph.errors import MCPError, MCPRefusedError
from agentgraph.models.json_values import json_or_text
from agentgraph.models.messages import Image
from agentgraph.support.secrets import redact
from agentgraph.support.text import visible
from agentgraph.tools.mcp.errors import call_failure, connect_failure
from agentgraph.tools.mcp.tools import Content, Listing
from agentgraph.tools.mcp.transports import HTTPTransport, ServerLoop, Transport, responses
from agentgraph.tools.results import Masked

MAX_PAGES = 200
_EXPIRED_SESSION_SECONDS = 60
# A provider refuses a whole request over an image of another type, and it would stay in the history.
_IMAGE_TYPES = {"image/png", "image/jpeg", "image/gif", "image/webp"}


class _Session(NamedTuple):
    client: mcp.Client
    lifetime: anyio.CancelScope
    listing: Listing


class MCPConnection:
    """Starts to connect when it is made. `listing` gives the server's tools, or an `MCPError`."""

    _session: _Session

    def __init__(self, transport: Transport, connect_timeout: float) -> None:
        self.listing: Future[Listing] = Future()
        self._transport = transport
        self._connect_timeout = connect_timeout
        self._process = os.getpid()
        self._renewing = asyncio.Lock()
        self._thread = ExitStack()
        portal = start_blocking_portal(backend_options={"loop_factory": ServerLoop})
        self._portal = self._thread.enter_context(portal)
        self._serving = self._portal.start_task_soon(self._serve)

    async def call(self, name: str, arguments: dict[str, Any]) -> Content:
        """Call a tool from any loop. Cancelling this tells the server to stop."""
        if os.getpid() != self._process:
            raise MCPRefusedError(
                "An MCP connection does not survive a fork. Connect in this process."
            )
        try:
            to_json(arguments)
        except PydanticSerializationError as error:
            raise MCPRefusedError(f"The arguments of {name!r} must be JSON: {error}.") from None
        try:
            result = self._portal.start_task_soon(self._call, name, arguments)
        except RuntimeError:  # another thread has just closed it
            raise self._ended() from None
        return _content_of(await asyncio.wrap_future(result))

    def begin_to_close(self) -> None:
        """`close`, without waiting."""
        if os.getpid() == self._process:
            self._serving.cancel()

    def close(self) -> None:
        """End the session and the thread. Calls that are under way are in doubt."""
        if os.getpid() == self._process:
            self._serving.cancel()
            self._thread.close()
            self.listing.cancel()

    async def _serve(self) -> None:
        async with anyio.create_task_group() as self._sessions:
            with suppress(InvalidStateError):  # whoever waited for the listing was cancelled
                try:
                    self.listing.set_result(await self._connect())
                except MCPError as error:
                    self.listing.set_exception(error)
            await anyio.sleep_forever()

    async def _connect(self) -> Listing:
        transport, deadline = self._transport, anyio.current_time() + self._connect_timeout
        try:
            return await self._connect_by(deadline)
        except MCPError as error:
            if not (isinstance(transport, HTTPTransport) and transport.may_be_sse(responses.get())):
                raise
            transport.is_sse = True
            with suppress(MCPError):
                return await self._connect_by(deadline)
            transport.is_sse = False
            raise MCPRefusedError(
                f"{error} It does not answer on the older SSE transport either."
            ) from None

    async def _connect_by(self, deadline: float) -> Listing:
        responses.set([])
        try:
            with anyio.CancelScope(deadline=deadline):
                session: _Session = await self._sessions.start(self._hold_session)
                await _list_tools(session.client)
                self._session = session
                return session.listing
            raise TimeoutError(
                f"it did not answer in {self._connect_timeout} s. If it is only slow to start, "
                "raise connect_timeout"
            )
        except Exception as error:
            raise connect_failure(self._transport, error, responses.get()) from None

    async def _hold_session(self, *, task_status: TaskStatus[_Session]) -> None:
        listing = Listing()

        async def keep_usable_tools(message: Any, call_next: Any) -> Any:
            """Take bad tools out of a listing, since the SDK would refuse all of it over one."""
            result = await call_next(message)
            if message.method == "tools/list" and isinstance(result.get("tools"), list):
                return {**result, "tools": listing.take(result["tools"])}
            return result

        with anyio.CancelScope() as lifetime:
            # A result that breaks its output schema is still the result of a call that took place.
            async with mcp.Client(
                self._transport.open(),
                cache=None,
                validate_tool_results=False,
                middleware=[keep_usable_tools],
                mode="legacy" if self._transport.is_sse else "auto",
            ) as client:
                task_status.started(_Session(client, lifetime, listing))
                await anyio.sleep_forever()

    async def _call(self, name: str, arguments: dict[str, Any]) -> types.CallToolResult:
        session = self._session
        if not (self._transport.is_sse and self._transport.has_ended()):
            with suppress(SessionNotFoundError):
                return await self._send(session, name, arguments)
        # The server restarted or dropped an idle session, and did nothing with the call.
        async with self._renewing:
            if self._session is session and not self._serving.done():
                await self._connect()
                # Not at once, so that other calls on it are refused too, and not cut off.
                session.lifetime.deadline = anyio.current_time() + _EXPIRED_SESSION_SECONDS
        try:
            return await self._send(self._session, name, arguments)
        except SessionNotFoundError:
            raise MCPRefusedError(
                f"The MCP server {self._transport.label} refused the call: it keeps losing its sessions."
            ) from None

    async def _send(
        self, session: _Session, name: str, arguments: dict[str, Any]
    ) -> types.CallToolResult:
        if self._serving.done() or self._transport.has_ended():
            raise self._ended()
        # Many servers report an unknown tool as if it had run and failed.
        if name not in session.listing.tools:
            raise MCPRefusedError(
                f"The MCP server {self._transport.label} no longer lists the tool {name!r}."
            )
        responses.set([])
        try:
            return await session.client.call_tool(name, arguments)
        except SessionNotFoundError:
            raise
        except Exception as error:
            raise call_failure(self._transport, error, responses.get()) from None

    def _ended(self) -> MCPError:
        return MCPRefusedError(
            f"The MCP server {self._transport.label} has ended, so the call was not sent. "
            f"Close it and connect again.{self._transport.stderr_tail()}"
        )


async def _list_tools(client: mcp.Client) -> None:
    if client.server_capabilities.tools is None:
        raise LookupError("it offers no tools")
    cursor, seen = None, set[str | None]()
    for _ in range(MAX_PAGES):
        seen.add(cursor)
        try:
            cursor = (await client.list_tools(cursor=cursor)).next_cursor
        except mcp.MCPError as error:
            if cursor != "" or isinstance(error, ConnectionClosedError):
                raise
        # An empty cursor is valid, but some servers mean the end by it, and begin again or refuse it.
        if cursor is None or (cursor == "" and cursor in seen):
            return
    raise LookupError(f"its list of tools has not ended after {MAX_PAGES} pages")


def _content_of(result: types.CallToolResult) -> Content:
    """The text of `result`, followed by its images if it has any. An error result raises."""
    parts = [_part(block) for block in result.content]
    texts = [part for part in parts if isinstance(part, str) and part]
    images = [part for part in parts if isinstance(part, Image)]
    if result.structured_content is not None and not _repeats(result.structured_content, texts):
        texts.append(json.dumps(result.structured_content, ensure_ascii=False))
    if (safe := redact(text := "\n".join(texts))) != text:
        text = Masked(safe)
    if result.is_error:
        raise MCPError(visible(text) or "The tool failed, and the server gave no reason.")
    return [text, *images] if images else text


def _part(block: types.ContentBlock) -> str | Image:
    match block:
        case types.TextContent():
            return block.text
        case types.ImageContent() | types.AudioContent():
            return _binary(block.data, block.mime_type, block.type)
        case types.ResourceLink():
            about = f": {block.description}" if block.description else ""
            return f"[link to {block.name} at {block.uri}{about}]"
    resource = block.resource
    if isinstance(resource, types.TextResourceContents):
        return f"[resource {resource.uri}]\n{resource.text}"
    return _binary(resource.blob, resource.mime_type or "binary", f"resource {resource.uri}")


def _binary(base64: str, media_type: str, what: str) -> str | Image:
    if base64 and media_type.lower() in _IMAGE_TYPES:
        return Image(f"data:{media_type.lower()};base64,{base64}")
    return f"[{what}: {media_type}, {len(base64.rstrip('=')) * 3 // 4} bytes, not shown]"


def _repeats(structured: object, texts: list[str]) -> bool:
    """Whether the text already holds the data. Most servers send both; some send only a summary."""
    values = list(map(json_or_text, texts))
    forms: list[object] = [*texts, *values, texts, values] if texts else []
    # Servers wrap a value that is no object in one with a single key, such as "result".
    wrapped = list(structured.values()) if isinstance(structured, dict) else []
    return structured in forms or (len(wrapped) == 1 and wrapped[0] in forms)
