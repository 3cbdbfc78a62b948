"""A real server on a free loopback port, in a thread."""

import threading
from contextlib import contextmanager

from agentgraph.ui.actions import Actor
from agentgraph.ui.server import Server


@contextmanager
def serving(store, targets=None, workers=None, location=None):
    """Gives the URL that `agentgraph ui` would print."""
    server = Server(store, Actor(store, location or store.backend.name, targets or {}, workers))
    thread = threading.Thread(target=server.serve)
    thread.start()
    try:
        yield server.url
    finally:
        server.stop()
        thread.join()
