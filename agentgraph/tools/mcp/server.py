"""`MCPServer` and `MCPServers`: the tools of Model Context Protocol servers, for an agent to call."""

from __future__ import annotations

import asyncio
import atexit
import os
import warnings
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Mapping, Sequence
from functools import partial
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any, Self

from agentgraph.errors import AgentGraphWarning, GraphError, MCPError, MCPRefusedError
from agentgraph.support.extras import how_to_install
from agentgraph.support.secrets import redact
from agentgraph.support.text import visible
from agentgraph.support.threads import in_thread
from agentgraph.tools.mcp.config import MCPConfig
from agentgraph.tools.mcp.tools import Content, MCPToolOptions, is_list
from agentgraph.tools.tool import Approval, Tool, legal_names

if TYPE_CHECKING:
    from agentgraph.tools.mcp.connection import MCPConnection


class _Connectable(ABC):
    """Connecting by `connect`, `with` or `async with`, so that a failure leaves nothing running."""

    @abstractmethod
    def _begin(self) -> Callable[[], None]:
        """Start to connect, and give the function that waits for the tools."""

    @abstractmethod
    def close(self) -> None:
        """Disconnect."""

    def connect(self) -> Self:
        """Connect until `close` or the end of the program, where a `with` block does not fit."""
        wait = self._begin()
        try:
            wait()
        except BaseException:
            self.close()
            raise
        return self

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


class MCPServer(_Connectable):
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
        from agentgraph.tools.mcp.transports import transport_for

        if not (isinstance(connect_timeout, int | float) and connect_timeout > 0):
            raise GraphError(f"connect_timeout is {connect_timeout!r}. Give a positive number.")
        self._transport = transport_for(target, env, cwd, headers, connect_timeout, sse)
        self._tool_options = MCPToolOptions(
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

    def close(self) -> None:
        """Disconnect, and wait until a server that was started here has ended."""
        connection, self._connection = self._connection, None
        atexit.unregister(self.close)
        if connection:
            connection.close()

    def __repr__(self) -> str:
        return f"<MCPServer {self._transport.label}>"

    def _begin(self) -> Callable[[], None]:
        from agentgraph.tools.mcp.connection import MCPConnection

        if self._connection:
            raise MCPError(f"The MCP server {self._transport.label} is connected. Close it first.")
        self._connection = connection = MCPConnection(self._transport, self._connect_timeout)
        atexit.register(self.close)

        def wait() -> None:
            self._tools = self._tool_options.tools(connection.listing.result(), self._call)

        return wait

    async def _call(self, name: str, arguments: dict[str, Any]) -> Content:
        # Looked up for each call, so that an agent's tools outlive a `close` and a `connect`.
        if (connection := self._connection) is None:
            raise self._not_connected()
        return await connection.call(name, arguments)

    def _not_connected(self) -> MCPError:
        return MCPRefusedError(
            f"The MCP server {self._transport.label} is not connected. "
            "Use it inside its `with` block, or call connect()."
        )


class MCPServers(_Connectable):
    """The servers in an `mcpServers` or `servers` config. It connects as one `MCPServer` does.

    They start side by side, and if one fails none is left running. The model sees each tool as
    `server__tool`. What the file says of approvals is ignored.

    Args:
        config: The path of a JSON file, or its data.
        only: The servers to take. By default, all that are not disabled.
        inputs: The values for VS Code's `${input:id}`, by id.
        options: For a server, by its name, any options of `MCPServer`.
        requires_approval, timeout, connect_timeout: For the servers whose `options` do not say.
        skip_broken: Warn of a server that cannot be set up or reached, and go on without it.

    Attributes:
        servers: Each `MCPServer`, by its name.
    """

    def __init__(
        self,
        config: str | os.PathLike[str] | Mapping[str, Any],
        *,
        only: Collection[str] | None = None,
        inputs: Mapping[str, str] | None = None,
        options: Mapping[str, Mapping[str, Any]] | None = None,
        requires_approval: Approval = "always",
        timeout: float | None = 60,
        connect_timeout: float = 30,
        skip_broken: bool = False,
    ) -> None:
        self._config = file = MCPConfig(config, inputs or {})
        self._skip_broken = skip_broken
        if isinstance(only, str):
            raise GraphError(f"only takes a list of names, as in only=[{only!r}].")
        for name in [*(only or ()), *(options or ())]:
            if name not in file.entries:
                raise GraphError(
                    f"There is no server {name!r} in {file.label}, or it is disabled. "
                    f"Use one of these: {visible(', '.join(file.entries)) or 'none'}."
                )
        shared: dict[str, Any] = {
            "requires_approval": requires_approval,
            "timeout": timeout,
            "connect_timeout": connect_timeout,
        }
        self.servers: dict[str, MCPServer] = {}
        self._connected: dict[str, MCPServer] | None = None
        problems = {}
        for name, prefix in legal_names(file.entries).items():
            if only is None or name in only:
                try:
                    stored, own = file.options(name), (options or {}).get(name, {})
                    given: dict[str, Any] = stored | shared | {"prefix": f"{prefix}__", **own}
                    if is_list(own.get("without")):  # which adds to what the file hides
                        given["without"] = [*stored["without"], *own["without"]]
                    self.servers[name] = MCPServer(**given)
                except (ValueError, GraphError) as error:
                    problems[name] = str(error)
        self._report(problems, GraphError)

    @property
    def tools(self) -> tuple[Tool[..., Any], ...]:
        """The tools of all the servers, as they were last connected."""
        if self._connected is None:
            raise MCPError(
                f"The servers of {self._config.label} are not connected. "
                "Use them inside their `with` block, or call connect()."
            )
        return tuple(tool for server in self._connected.values() for tool in server.tools)

    def _begin(self) -> Callable[[], None]:
        waits = {}
        try:
            for name, server in self.servers.items():
                waits[name] = server._begin()
        except BaseException:
            _close([self.servers[name] for name in waits])
            raise
        return partial(self._finish, waits)

    def _finish(self, waits: Mapping[str, Callable[[], None]]) -> None:
        problems = {}
        for name, wait in waits.items():
            try:
                wait()
            except (MCPError, GraphError) as error:
                problems[name] = str(error)
        self._report(problems, MCPRefusedError)
        _close([self.servers[name] for name in problems])
        self._connected = {n: server for n, server in self.servers.items() if n not in problems}

    def close(self) -> None:
        """Disconnect, and wait until the servers that were started here have ended."""
        _close(self.servers.values())

    def __repr__(self) -> str:
        return f"<MCPServers {', '.join(self.servers)}>"

    def _report(self, problems: Mapping[str, str], error: type[Exception]) -> None:
        lines = [
            visible(
                redact(f"The server {name!r} in {self._config.label} cannot be used. {problem}")
            )
            for name, problem in problems.items()
        ]
        if lines and not self._skip_broken:
            raise error("\n".join([*lines, 'To go on without one, give it "disabled": true.']))
        for line in lines:
            warnings.warn(line, AgentGraphWarning, stacklevel=1)


def _close(servers: Collection[MCPServer]) -> None:
    """Close the servers side by side, since each may take seconds to end."""
    for server in servers:
        if connection := server._connection:
            connection.begin_to_close()
    for server in servers:
        server.close()
