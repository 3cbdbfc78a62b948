import pytest


@pytest.fixture(autouse=True)
def serve_extra():
    pytest.importorskip("agentgraph.serve", reason="needs the serve extra", exc_type=ImportError)
