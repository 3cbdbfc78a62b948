"""The first download, from a hub on loopback."""

import json
import os
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from importlib.util import find_spec
from pathlib import Path

import pytest

from tests.servers import PATIENCE, eventually

pytestmark = pytest.mark.skipif(
    find_spec("huggingface_hub") is None,
    reason='needs the local extra: pip install ".[local]"',
)
WEIGHTS = "model.safetensors"
DOWNLOAD = "from agentgraph.models.local.download import model_folder; model_folder('owner/name')"


class Hub(BaseHTTPRequestHandler):
    def do_HEAD(self):
        files, name = self.server.files, self.path.rpartition("/")[2]
        listing = [{"type": "file", "path": path, "size": 2, "oid": "0"} for path in files]
        body = json.dumps(listing).encode() if "/tree/" in self.path else files.get(name)
        self.send_response(200 if body else 404)
        self.send_header("Content-Length", len(body or ""))
        self.send_header("ETag", name.replace(".", ""))
        self.send_header("X-Repo-Commit", "a" * 40)
        self.end_headers()
        return body or b""

    def do_GET(self):
        body = self.do_HEAD()
        if self.path.endswith(WEIGHTS):
            self.server.sending.set()
            self.server.may_finish.wait(PATIENCE)
        self.wfile.write(body)


@pytest.fixture
def hub():
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.files = dict.fromkeys(["config.json", "tokenizer.json", WEIGHTS], b"{}")
        server.sending, server.may_finish = threading.Event(), threading.Event()
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield server
        server.may_finish.set()
        server.shutdown()


def download(hub):
    environment = {name: value for name, value in os.environ.items() if name[:3] != "HF_"}
    environment |= {"HF_HOME": "home", "HF_ENDPOINT": f"http://127.0.0.1:{hub.server_port}"}
    return subprocess.Popen(
        [sys.executable, "-c", DOWNLOAD], env=environment, stderr=subprocess.PIPE, text=True
    )


def parts():
    return list(Path("home").rglob("*.incomplete"))


def test_what_an_interrupted_download_left_is_removed_by_the_next(hub):
    with download(hub) as first:
        eventually(lambda: hub.sending.is_set() or first.poll() is not None)
        first.kill()
    assert len(parts()) == 1
    hub.may_finish.set()
    with download(hub) as second:
        assert second.wait() == 0, second.stderr.read()
    assert (parts(), len(list(Path("home").rglob(WEIGHTS)))) == ([], 1)


def test_a_download_under_way_in_another_process_is_left_alone(hub):
    with download(hub) as first:
        eventually(lambda: hub.sending.is_set() or first.poll() is not None)
        (part,) = parts()
        hub.files["chat_template.jinja"] = b"{}"
        with download(hub) as second:
            eventually(lambda: list(Path("home").rglob("snapshots/*/chat_template.jinja")))
            survived = part.exists()
            hub.may_finish.set()
    assert (survived, first.returncode, second.returncode) == (True, 0, 0)


def test_the_weights_of_a_model_that_cannot_be_used_are_not_downloaded(hub):
    del hub.files["tokenizer.json"]
    hub.may_finish.set()
    with download(hub) as process:
        error = process.stderr.read().splitlines()[-1]
    assert "owner/name has no tokenizer.json. Choose a transformers chat model" in error
    assert not hub.sending.is_set()
