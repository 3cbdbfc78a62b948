"""`MCPServers`: all the servers of a config file, connected and closed together."""

import asyncio
import os
import warnings
from collections.abc import Callable, Collection, Mapping
from contextlib import ExitStack
from typing import Any, Self

from agentgraph.errors import AgentGraphWarning, GraphError, MCPError
from agentgraph.executors.threads import in_thread
from agentgraph.support.secrets import redact
from agentgraph.support.text import visible
from agentgraph.tools.mcp import MCPServer
from agentgraph.tools.mcp_config import MCPConfig
from agentgraph.tools.mcp_tools import legal_names
from agentgraph.tools.tool import Approval, Tool


class MCPServers:
    """The servers in an `mcpServers` or `servers` config. It connects as one `MCPServer` does.

    The model sees each tool as `server__tool`. What the file says of approvals is ignored.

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
                    given = file.options(name) | self._choice_of_tools(name) | shared
                    given |= {"prefix": f"{prefix}__", **(options or {}).get(name, {})}
                    self.servers[name] = MCPServer(**given)
                except (ValueError, GraphError) as error:
                    problems[name] = str(error)
        self._report(problems, GraphError)

    def _choice_of_tools(self, name: str) -> dict[str, Any]:
        return {
            "only": self._config.names(name, "includeTools"),
            "without": self._config.names(name, "disabledTools", "excludeTools") or (),
        }

    @property
    def tools(self) -> tuple[Tool[..., Any], ...]:
        """The tools of all the servers, as they were last connected."""
        if self._connected is None:
            raise MCPError(
                f"The servers of {self._config.label} are not connected. "
                "Use them inside their `with` block, or call connect()."
            )
        return tuple(tool for server in self._connected.values() for tool in server.tools)

    def connect(self) -> Self:
        """Start them side by side. If one fails, none is left running."""
        with ExitStack() as undo:
            self._finish(self._begin(undo))
            undo.pop_all()
        return self

    def _begin(self, undo: ExitStack) -> dict[str, Callable[[], None]]:
        begun: list[MCPServer] = []
        undo.callback(_close, begun)
        waits = {}
        for name, server in self.servers.items():
            waits[name] = server._begin()
            begun.append(server)
        return waits

    def _finish(self, waits: Mapping[str, Callable[[], None]]) -> None:
        problems = {}
        for name, wait in waits.items():
            try:
                wait()
            except (MCPError, GraphError) as error:
                problems[name] = str(error)
        self._report(problems, MCPError)
        _close([self.servers[name] for name in problems])
        self._connected = {n: server for n, server in self.servers.items() if n not in problems}

    def close(self) -> None:
        """Disconnect, and wait until the servers that were started here have ended."""
        _close(self.servers.values())

    def __enter__(self) -> Self:
        return self.connect()

    def __exit__(self, *exception: object) -> None:
        self.close()

    async def __aenter__(self) -> Self:
        undo = ExitStack()
        try:
            waits = self._begin(undo)
            await in_thread(lambda: self._finish(waits))
        except BaseException:
            await asyncio.shield(in_thread(undo.close))
            raise
        return self

    async def __aexit__(self, *exception: object) -> None:
        await asyncio.shield(in_thread(self.close))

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
    """Side by side, since each may take seconds to end."""
    for server in servers:
        if connection := server._connection:
            connection.begin_to_close()
    for server in servers:
        server.close()
