"""An app under uvicorn on loopback, and a client for each of its users."""

import json
import shutil
import subprocess
import threading
from contextlib import contextmanager

import httpx2
import pytest

from agentgraph import open_store
from agentgraph.support.listening import listening_socket
from tests.servers import PATIENCE, PLAIN_HTTP, eventually


def need_npm(*packages):
    script = ";".join(f"require.resolve('{name}')" for name in packages)
    if (
        not shutil.which("node")
        or subprocess.run(["node", "-e", script], capture_output=True).returncode
    ):
        pytest.skip(f"needs node, with {', '.join(packages)} in NODE_PATH")


def authenticate(request):
    """The token is the name. Those that begin with m are managers, who answer for others."""
    from agentgraph.serve import Caller

    if name := request.headers.get("authorization", "").removeprefix("Bearer "):
        return Caller(
            name,
            may_answer=name == "solo"
            or (lambda run, _: name[0] == "m" and run.tags["caller"] != name),
            may_send=name == "solo",
            may_edit=name == "solo",
            may_cancel=name == "solo",
        )
    return None


class User:
    def __init__(self, url, name):
        headers = {"Authorization": f"Bearer {name}"} if name else {}
        self.http = httpx2.Client(base_url=url, headers=headers, timeout=PATIENCE, **PLAIN_HTTP)

    def post(self, path, body=None, **options):
        return self.http.post(path, json=body, **options)

    def start(self, name, input, **body):
        response = self.post(f"/{name}/runs", {"input": input, **body})
        assert response.status_code == 202, response.text
        return response.json()["id"]

    def events(self, id, after=None):
        """Each event's id, kind and data, as it comes."""
        headers = {} if after is None else {"Last-Event-ID": after}
        with self.http.stream("GET", f"/runs/{id}/events", headers=headers) as response:
            assert response.status_code in (200, 204)
            fields = {}
            for line in response.iter_lines():
                fields.update([line.split(": ", 1)] if line else [])
                if not line and "data" in fields:
                    yield fields["id"], fields["event"], json.loads(fields.pop("data"))

    def stop(self, id):
        """How the run stands at its next stop."""
        return list(self.events(id))[-1][2]


class Site:
    def __init__(self, url, store):
        self.url, self.store, self.users = url, store, {}

    def __getitem__(self, name):
        return self.users.get(name) or self.users.setdefault(name, User(self.url, name))


@contextmanager
def serving(*subjects, location="runs.db", wrap=lambda app: app, prefix="", **options):
    import uvicorn

    from agentgraph.serve import make_app

    with open_store(location) as store, listening_socket("127.0.0.1", 0) as listener:
        app = wrap(make_app(*subjects, store=store, **{"authenticate": authenticate, **options}))
        server = uvicorn.Server(
            uvicorn.Config(app, log_config=None, ws="none", timeout_graceful_shutdown=1)
        )
        site = Site(f"http://127.0.0.1:{listener.getsockname()[1]}{prefix}", store)
        thread = threading.Thread(target=server.run, args=[[listener]], daemon=True)
        thread.start()
        try:
            eventually(lambda: server.started)
            yield site
        finally:
            for user in site.users.values():
                user.http.close()
            server.should_exit = True
            thread.join(PATIENCE)
