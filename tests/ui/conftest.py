import os
from pathlib import Path

import pytest

from agentgraph import open_store
from tests.browser import browser, page

__all__ = ["browser", "page"]


@pytest.fixture
def store():
    with open_store("runs.db") as opened:
        yield opened


@pytest.fixture
def url(store, monkeypatch):
    """A server that was told where the code of some samples is."""
    pytest.importorskip("uvicorn", reason='needs pip install ".[ui]"')
    pytest.importorskip("starlette", reason='needs pip install ".[ui]"')
    from tests.ui.serving import serving
    from tests.view.samples import HOSTILE

    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).parents[2]), prepend=os.pathsep)
    targets = {"payments": "payer", "orders": "orders", HOSTILE: "hostile_graph"}
    targets = {graph: f"tests.view.samples:{name}" for graph, name in targets.items()}
    targets |= {"support": "tests.view.agents:support", "counter": "tests.view.samples:counter"}
    targets |= {
        name: f"tests.view.samples:{name}"
        for name in ("retrying", "looping", "teller", "jobs", "napping")
    }
    with serving(store, targets) as at:
        yield at
