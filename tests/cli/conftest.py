import sys

import pytest

from tests.cli.driving import forget_modules_in
from tests.loopback import Loopback


@pytest.fixture(autouse=True)
def own_imports(tmp_path, monkeypatch):
    """What one test loads as a target is gone before the next."""
    monkeypatch.setattr(sys, "path", list(sys.path))
    yield
    forget_modules_in(tmp_path)


@pytest.fixture
def server(monkeypatch):
    """A loopback server that every `openai:` model talks to."""
    with Loopback() as server:
        monkeypatch.setenv("OPENAI_BASE_URL", server.url)
        monkeypatch.setenv("OPENAI_API_KEY", "loopback-key-0123")
        yield server
