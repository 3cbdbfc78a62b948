"""The ways to reach an MCP server: as a child process, by streamable HTTP, or by SSE."""

from __future__ import annotations

import asyncio
import logging
import os
import re
import signal
import sys
import threading
from collections import deque
from collections.abc import AsyncIterator, Mapping, Sequence
from contextlib import AbstractAsyncContextManager, AsyncExitStack, asynccontextmanager, suppress
from contextvars import ContextVar
from pathlib import Path
from typing import Any

import anyio
import httpx2
from mcp import StdioServerParameters, stdio_client
from mcp.client.sse import sse_client
from mcp.client.streamable_http import streamable_http_client

from agentgraph.engine.executors import Loop
from agentgraph.errors import GraphError, ModelError
from agentgraph.models.settings import address, check_url
from agentgraph.support.greenlets import open_pipe
from agentgraph.support.secrets import redact
from agentgraph.support.server_secrets import hide_in_command, hide_in_request, hide_tokens
from agentgraph.support.text import shorten, visible

MAX_EVENT_BYTES = 2**25  # the SDK's own limit is too small for a screenshot
_KEPT_LINES = 10
_GRACE_SECONDS = 1
_LAUNCHER = re.compile(r"(python[\d.]*|node|npx|uvx|bunx?)(\.\w+)?", re.IGNORECASE)
_log = logging.getLogger("agentgraph.mcp")
# Without a handler, Python would print the SDK's traceback for each stray line from a server.
logging.getLogger("mcp").addHandler(logging.NullHandler())

# The HTTP responses to the current task's request, whose status the SDK's errors leave out.
responses: ContextVar[list[httpx2.Response]] = ContextVar("responses")


class StdioTransport:
    """A server that runs as a child process."""

    is_sse = False

    def __init__(self, command: list[str], env: dict[str, str], cwd: Path | None) -> None:
        hide_in_command(command, env)
        self._parameters = StdioServerParameters(
            command=command[0], args=command[1:], env=env, cwd=cwd
        )
        self.label = _label(command)
        self._stderr: deque[str] = deque(maxlen=_KEPT_LINES)
        self._reader: threading.Thread | None = None
        self._incoming: Any = None

    @asynccontextmanager
    async def open(self) -> AsyncIterator[Any]:
        """The streams of a new process, which has ended when the block has."""
        self._stderr.clear()
        self._incoming = None
        read_end, write_end = os.pipe()
        self._reader = threading.Thread(target=self._read_stderr, args=(read_end,), daemon=True)
        self._reader.start()
        async with AsyncExitStack() as stack:
            stderr = stack.enter_context(os.fdopen(write_end, "w"))
            stack.push_async_callback(_end_child_processes)
            streams = await stack.enter_async_context(stdio_client(self._parameters, stderr))
            stderr.close()  # the child has its own copy, and the reader ends with that one
            self._incoming = streams[0]
            yield streams

    def _read_stderr(self, descriptor: int) -> None:
        with open_pipe(descriptor) as pipe:
            while line := pipe.readline(2**16):
                if shown := shorten(visible(redact(line.rstrip())), 300):
                    self._stderr.append(shown)
                    _log.debug("%s: %s", self.label, shown)

    def has_ended(self) -> bool:
        """Whether the server has closed its output, so that nothing can be asked of it."""
        return self._incoming is not None and not self._incoming.statistics().open_send_streams

    def stderr_tail(self) -> str:
        """The end of the server's stderr, to close an error's message with."""
        if self._reader and self.has_ended():
            self._reader.join(1)
        lines = self._stderr.copy()
        return "\n  ".join([" Its stderr ends:", *lines]) if lines else ""


class HTTPTransport:
    """A server at a URL, on streamable HTTP unless it `is_sse`."""

    def __init__(
        self, url: str, headers: dict[str, str], connect_timeout: float, is_sse: bool
    ) -> None:
        try:
            check_url(url, "The target")
        except ModelError:
            raise GraphError(
                'An MCP server is a URL, such as "http://localhost:8000/mcp", '
                'or a command as a list, such as ["python", "server.py"].'
            ) from None
        hide_in_request(url, headers)
        hide_tokens(url, headers)
        for name, value in headers.items():
            if not re.fullmatch(r"[ -~]*", value) or value != value.strip():
                raise GraphError(
                    f"The header {name!r} holds a line break, a character outside ASCII, "
                    "or a space at one end. Copy its value again."
                )
        self.label = redact(address(url))
        self.is_sse = is_sse
        self._url = url
        self._events: httpx2.Response | None = None
        self._headers = headers
        # Reading has no limit here, because each tool has its own.
        self._timeout = httpx2.Timeout(connect_timeout, read=None)

    def open(self) -> AbstractAsyncContextManager[Any]:
        """The streams of a new session."""
        return self._open_sse() if self.is_sse else self._open_streamable()

    def may_be_sse(self, responses: list[httpx2.Response]) -> bool:
        """Whether a failure to connect looks like that of a server on the older SSE transport."""
        return not self.is_sse and bool(responses) and responses[-1].status_code in (400, 404, 405)

    def _client(self, *hooks: Any) -> httpx2.AsyncClient:
        return httpx2.AsyncClient(
            headers=self._headers,
            timeout=self._timeout,
            event_hooks={"response": [_keep_response, *hooks]},
        )

    @asynccontextmanager
    async def _open_streamable(self) -> AsyncIterator[Any]:
        async with (
            self._client() as http,
            streamable_http_client(
                self._url,
                http_client=http,
                max_sse_event_size=MAX_EVENT_BYTES,
                keep_open_on_network_error=True,
            ) as streams,
        ):
            yield streams

    def _open_sse(self) -> AbstractAsyncContextManager[Any]:
        events: list[httpx2.Response] = []

        async def watch(response: httpx2.Response) -> None:
            if response.request.method == "GET":
                responses.get([]).append(response)
                events.append(response)
                self._events = response
            elif response.is_error:  # the SDK would leave the request waiting for its answer
                await events[-1].aclose()

        return sse_client(
            self._url,
            httpx_client_factory=lambda *_, **__: self._client(watch),
            max_sse_event_size=MAX_EVENT_BYTES,
        )

    def has_ended(self) -> bool:
        """Whether an SSE stream has ended. A streamable server may be back for the next request."""
        return self.is_sse and self._events is not None and self._events.is_closed

    def stderr_tail(self) -> str:
        """Nothing, since the server's log is elsewhere."""
        return ""


Transport = StdioTransport | HTTPTransport


def transport_for(
    target: str | Sequence[str | os.PathLike[str]],
    env: Mapping[str, str] | None,
    cwd: str | os.PathLike[str] | None,
    headers: Mapping[str, str] | None,
    connect_timeout: float,
    sse: bool,
) -> Transport:
    """The transport for the options of `MCPServer`, which are checked here."""
    for name, value in [*(env or {}).items(), *(headers or {}).items()]:
        if not isinstance(value, str):
            raise GraphError(f"The value of {name!r} must be a string, not {type(value).__name__}.")
    if isinstance(target, str):
        transport = HTTPTransport(target, dict(headers or {}), connect_timeout, sse)
        if env or cwd:
            raise GraphError("env and cwd are for a command. A server at a URL takes headers.")
        return transport
    if headers or sse:
        raise GraphError("sse and headers are for a URL. A command takes env.")
    if not (
        isinstance(target, Sequence)
        and target
        and all(isinstance(word, str | os.PathLike) for word in target)
    ):
        raise GraphError('A command is a list of strings, such as ["python", "server.py"].')
    command = [os.fspath(word) for word in target]
    return StdioTransport(command, dict(env or {}), Path(cwd) if cwd else None)


def _label(command: list[str]) -> str:
    """The program, and what a launcher runs. Other arguments often hold a key or a password."""
    words = [Path(command[0]).name]
    rest = [word for word in command[1:] if word not in ("-m", "-u", "-y")]
    if _LAUNCHER.fullmatch(words[0]) and rest and not rest[0].startswith("-"):
        words.append(Path(rest[0]).name)
    return repr(redact(" ".join(words)))


async def _keep_response(response: httpx2.Response) -> None:
    if response.request.method == "POST":
        responses.get([]).append(response)


class ServerLoop(Loop):
    """The event loop of a connection. It records the server's process id, which the SDK hides."""

    process_id: int | None = None

    async def subprocess_exec(self, *args: Any, **kwargs: Any) -> Any:
        transport, protocol = await super().subprocess_exec(*args, **kwargs)
        self.process_id = transport.get_pid()
        return transport, protocol


async def _end_child_processes() -> None:
    """End what this loop's server started and left running. The SDK does so only if it kills it."""
    loop = asyncio.get_running_loop()
    if sys.platform == "win32" or not isinstance(loop, ServerLoop) or not loop.process_id:
        return  # on Windows, the SDK's job object has done it
    group, loop.process_id = loop.process_id, None
    with suppress(OSError):
        os.getpgid(group)
        return  # another process has been given that id since
    with suppress(OSError):  # as soon as the group is empty
        os.killpg(group, signal.SIGTERM)
        with anyio.CancelScope(deadline=anyio.current_time() + _GRACE_SECONDS, shield=True):
            while True:
                os.killpg(group, 0)
                await anyio.sleep(0.02)
        os.killpg(group, signal.SIGKILL)
