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


# These start processes, browsers or long searches. The README's command leaves them out.
SLOW = """
    benchmarks/* distributed/* docs/test_from_langgraph.py graphs/test_explored.py
    agent/test_hosts.py cli/test_every_door.py cli/test_serve.py cli/test_with_workers.py
    docs/test_pages.py durability/test_crashes.py durability/test_threads.py durability/test_worker.py
    engine/test_drafts.py engine/test_explored.py engine/test_quiet.py engine/test_resumed.py
    engine/test_typing.py models/test_local_*.py serve/test_command.py serve/test_front_ends.py
    serve/test_inputs.py serve/test_operating.py stores/test_mail.py stores/test_postgres.py
    testing/test_commands.py testing/test_coverage.py testing/test_manual.py testing/test_plugin.py
    tools/test_mcp_config.py tools/test_mcp_failures.py ui/test_clicks.py ui/test_firefox.py
    ui/test_inbox.py ui/test_pages.py ui/test_workers.py view/test_debugging.py view/test_notebook.py
    view/test_page.py engine/test_long_waits.py testing/test_explore.py testing/test_explore_branches.py
""".split()  # noqa: SIM905


def is_slow(path):
    return any(path.match(f"tests/{pattern}") for pattern in SLOW)


def pytest_ignore_collect(collection_path, config):
    """The quick tests do not wait for the imports of the slow ones."""
    return (config.option.markexpr == "not slow" and is_slow(collection_path)) or None


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    slow = set(filter(is_slow, {item.path for item in items}))
    for item in items:
        needs_browser = "browser" in getattr(item, "fixturenames", ())
        if item.path in slow or needs_browser or item.get_closest_marker("local_model"):
            item.add_marker("slow")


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
    location = (
        request.getfixturevalue("store_url") if request.param == "postgres" else request.param
    )
    with open_store(location) as opened:
        yield opened
