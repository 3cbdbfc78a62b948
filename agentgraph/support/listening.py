"""A socket for a server."""

import socket

from agentgraph.errors import AgentGraphError

_BACKLOG = 2048


def listening_socket(host: str, port: int) -> socket.socket:
    """A socket that listens already, so that its URL works at once. Port 0 takes any free one."""
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        listener = socket.create_server((host, port), family=family, backlog=_BACKLOG)
    except OSError as error:
        raise AgentGraphError(
            f"Cannot listen on port {port}: {error.strerror}. Choose another with --port."
        ) from None
    # Connections inherit this. Without it, each reply waits 40 ms for a delayed ACK.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener
