"""`MCPServer`: the tools of a Model Context Protocol server, for an agent to call."""

from __future__ import annotations

import asyncio
import atexit
import os
from collections.abc import Callable, Collection, Mapping, Sequence
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any, Self

from agentgraph.errors import GraphError, MCPError
from agentgraph.executors.threads import in_thread
from agentgraph.support.extras import how_to_install
from agentgraph.tools.mcp_tools import Content, ToolRules
from agentgraph.tools.tool import Approval, Tool

if TYPE_CHECKING:
    from agentgraph.tools.mcp_connection import MCPConnection


class MCPServer:
    """A server that is connected inside `with` or `async with`. Its `tools` work in any thread.

    Options name tools as the server does. What a server says about its own tools being harmless
    is ignored.

    Args:
        target: A command to start, as a list, or the URL of a server over HTTP.
        env, cwd: For a command. It inherits only a few variables, such as `PATH` and `HOME`.
        headers: For a URL.
        sse: The URL speaks the older SSE transport. By default, that is tried second.
        only, without: The tools to take, by default all, and those to leave out.
        prefix: Goes before each name that the model sees.
        requires_approval: For all tools, or by name, where the others stay at `always`.
        read_only, idempotent: The tools that are, or `True` for all. See `tool`.
        timeout: Seconds for each call.
        connect_timeout: Seconds for the server to start and list its tools.
    """

    def __init__(
        self,
        target: str | Sequence[str | os.PathLike[str]],
        *,
        env: Mapping[str, str] | None = None,
        cwd: str | os.PathLike[str] | None = None,
        headers: Mapping[str, str] | None = None,
        sse: bool = False,
        only: Collection[str] | None = None,
        without: Collection[str] = (),
        prefix: str = "",
        requires_approval: Approval | Mapping[str, Approval] = "always",
        read_only: bool | Collection[str] = False,
        idempotent: bool | Collection[str] = False,
        timeout: float | None = 60,
        connect_timeout: float = 30,
    ) -> None:
        if find_spec("mcp") is None:
            raise MCPError(f"MCP needs the mcp extra. {how_to_install('mcp')}")
        from agentgraph.tools.mcp_transports import transport_for

        if not (isinstance(connect_timeout, int | float) and connect_timeout > 0):
            raise GraphError(f"connect_timeout is {connect_timeout!r}. Give a positive number.")
        self._transport = transport_for(target, env, cwd, headers, connect_timeout, sse)
        self._rules = ToolRules(
            only, without, prefix, requires_approval, read_only, idempotent, timeout
        )
        self._connect_timeout = connect_timeout
        self._connection: MCPConnection | None = None
        self._tools: tuple[Tool[..., Any], ...] | None = None

    @property
    def tools(self) -> tuple[Tool[..., Any], ...]:
        """The tools that the server listed when it was last connected."""
        if self._tools is None:
            raise self._not_connected()
        return self._tools

    def connect(self) -> Self:
        """Connect until `close` or the end of the program, where a `with` block does not fit."""
        wait = self._begin()
        try:
            wait()
        except BaseException:
            self.close()
            raise
        return self

    def close(self) -> None:
        """Disconnect, and wait until a server that was started here has ended."""
        connection, self._connection = self._connection, None
        atexit.unregister(self.close)
        if connection:
            connection.close()

    def __enter__(self) -> Self:
        return self.connect()

    def __exit__(self, *exception: object) -> None:
        self.close()

    async def __aenter__(self) -> Self:
        wait = self._begin()
        try:
            await in_thread(wait)
        except BaseException:
            await self.__aexit__()
            raise
        return self

    async def __aexit__(self, *exception: object) -> None:
        await asyncio.shield(in_thread(self.close))

    def __repr__(self) -> str:
        return f"<MCPServer {self._transport.label}>"

    def _begin(self) -> Callable[[], None]:
        """Start to connect, and give the function that waits for the tools."""
        from agentgraph.tools.mcp_connection import MCPConnection

        if self._connection:
            raise MCPError(f"The MCP server {self._transport.label} is connected. Close it first.")
        self._connection = connection = MCPConnection(self._transport, self._connect_timeout)
        atexit.register(self.close)

        def wait() -> None:
            self._tools = self._rules.tools(connection.listing.result(), self._call)

        return wait

    async def _call(self, name: str, arguments: dict[str, Any]) -> Content:
        # Looked up for each call, so that an agent's tools outlive a `close` and a `connect`.
        if (connection := self._connection) is None:
            raise self._not_connected()
        return await connection.call(name, arguments)

    def _not_connected(self) -> MCPError:
        return MCPError(
            f"The MCP server {self._transport.label} is not connected. "
            "Use it inside its `with` block, or call connect()."
        )
