"""Serving the app on loopback."""

import secrets

import uvicorn

from agentgraph.api.store import Store
from agentgraph.support.listening import listening_socket
from agentgraph.ui.advancing import Advancer
from agentgraph.ui.app import create_app

_HOST = "127.0.0.1"


class Server:
    """Listens as soon as it is made, so `url` works at once. Port 0 takes any that is free."""

    def __init__(self, store: Store, advancer: Advancer, port: int = 0) -> None:
        self._socket = listening_socket(_HOST, port)
        token = secrets.token_urlsafe(24)
        self.url = f"http://{_HOST}:{self._socket.getsockname()[1]}/?token={token}"
        # An access log would hold the token.
        config = uvicorn.Config(
            create_app(store, token, advancer),
            access_log=False,
            log_config=None,
            lifespan="off",
            ws="none",
            proxy_headers=False,
        )
        self._server = uvicorn.Server(config)

    def serve(self) -> None:
        """Answer requests until Ctrl-C or `stop`."""
        with self._socket:
            self._server.run([self._socket])

    def stop(self) -> None:
        """End `serve`, from another thread."""
        self._server.should_exit = True
