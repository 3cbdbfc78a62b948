import os
import signal
import sys
from collections import Counter

import pytest
from hypothesis import HealthCheck, settings

from agentgraph import open_store

pytest_plugins = ["pytester", "tests.servers"]

# A shell starts background jobs with Ctrl-C ignored, and several tests press it.
signal.signal(signal.SIGINT, signal.default_int_handler)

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
        if name.startswith(
            ("OPENAI_", "ANTHROPIC_", "GEMINI_", "GOOGLE_", "OLLAMA_", "TEMPORAL_")
        ) or name in (
            "AGENTGRAPH_MODEL",
            "AGENTGRAPH_STORE",
        ):
            monkeypatch.delenv(name)
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def kept_modules():
    kept = {}
    yield kept
    sys.modules.update(kept)


@pytest.fixture
def pytester(kept_modules, pytester):
    """pytester unloads all that a test imported, which would leave two copies of lazy libraries."""
    yield pytester
    for name, module in list(sys.modules.items()):
        if not str(getattr(module, "__dict__", {}).get("__file__")).startswith(str(pytester.path)):
            kept_modules[name] = module


def pytest_terminal_summary(terminalreporter):
    """One line for each reason to skip."""
    reasons = Counter(
        report.longrepr[2].removeprefix("Skipped: ")
        for report in terminalreporter.stats.get("skipped", ())
    )
    for reason, count in reasons.most_common():
        terminalreporter.line(f"{count:4} skipped: {reason}")


@pytest.fixture(params=[":memory:", "runs.db", "postgres"])
def store(request):
    location = request.getfixturevalue("database") if request.param == "postgres" else request.param
    with open_store(location) as opened:
        yield opened
