import compileall
import os
import re
import signal
import sys
from collections import Counter
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

from agentgraph import open_store
from agentgraph.journal import events
from agentgraph.models.resolve import settled_auto

pytest_plugins = ["pytester", "tests.servers"]
PACKAGES = {"genai": "gemini", "ag_ui": "serve"}
EXTRA = re.compile(
    r"\w+(?= extra\b)|(?<=\.\[)\w+|\b(anthropic|genai|ag_ui|mcp)(?= is not installed|'$)"
)

# Tests start many processes, and under PYTHONDONTWRITEBYTECODE each would compile the package.
compileall.compile_dir(Path(__file__).parents[1] / "agentgraph", quiet=2)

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
    settled_auto.set(None)  # which `agentgraph worker` sets for its whole process


@pytest.fixture
def decoded(monkeypatch):
    """The journals' lines that were decoded since it was last cleared."""
    parse, lines = events.from_json, []

    def counted(line, **options):
        lines.append(line)
        return parse(line, **options)

    monkeypatch.setattr(events, "from_json", counted)
    return lines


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
    """One line for the tests that need an extra, and one for each other reason to skip."""
    extras, others = set(), Counter()
    for report in terminalreporter.stats.get("skipped", ()):
        reason = report.longrepr[2].removeprefix("Skipped: ")
        if named := EXTRA.search(reason):
            extras.add(PACKAGES.get(named[0], named[0]))
        others[None if named else reason] += 1
    for reason, count in others.most_common():
        reason = reason or f'needs an extra: pip install -e ".[{",".join(sorted(extras))}]"'
        terminalreporter.line(f"{count:4} skipped: {reason}")


@pytest.fixture(params=[":memory:", "runs.db", "postgres"])
def store(request):
    location = request.getfixturevalue("database") if request.param == "postgres" else request.param
    with open_store(location) as opened:
        yield opened
