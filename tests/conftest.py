import os

import pytest
from hypothesis import HealthCheck, settings

pytest_plugins = ["pytester", "tests.servers"]

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


@pytest.fixture(autouse=True)
def clean_surroundings(tmp_path, monkeypatch):
    """No test sees the developer's keys or .env, or writes into the checkout."""
    for name in list(os.environ):
        if name.startswith(("OPENAI_", "OLLAMA_", "TEMPORAL_")) or name in (
            "AGENTGRAPH_MODEL",
            "AGENTGRAPH_STORE",
        ):
            monkeypatch.delenv(name)
    monkeypatch.chdir(tmp_path)
