"""What a reader needs to weigh the figures: machine, versions, method and guarantees."""

import os
import platform
import sqlite3
from contextlib import suppress
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path

from tests.benchmarks.markdown import section, table

PACKAGES = (
    "dbos google-adk agent-framework-core llama-index-workflows "
    "agentgraph apache-burr pydantic-graph langgraph langgraph-checkpoint-sqlite langchain "
    "langchain-openai openai-agents pydantic-ai-slim openai pydantic networkx torch transformers"
)
GUARANTEES = {
    "agentgraph": (
        "The whole state, after every step",
        "A step edits a draft, and a failed one changes nothing. Sync nodes leave a shared loop free",
        "Every step, in memory too",
        "Before an effect that may change something, and at a stop. Plain steps share commits",
    ),
    "Burr": (
        "The names of the keys that an action writes",
        "An update makes a new state that shares its values. Sync actions block a shared loop",
        "Only with a persister: the whole state, every step",
        "Every step, unless tuned",
    ),
    "pydantic-graph": ("None", "None: steps change one shared object", "None", "No store"),
    "LangGraph": (
        "None, on TypedDict state",
        "Updates apply after the step, but values are shared. Sync nodes leave a shared loop free",
        "Only with a checkpointer, which writes while the next step runs",
        "Every write, unless tuned",
    ),
    "LangChain, openai-agents, pydantic-ai": (
        "Tool arguments",
        "Tools run on no private copy of the state",
        "The messages",
        "No store",
    ),
}


def report(settings):
    machine = (
        f"{_processor()}, {os.cpu_count()} cores, {platform.system()} {platform.machine()}, "
        f"Python {platform.python_version()}, SQLite {sqlite3.sqlite_version}. "
        f"The load average at the start was {os.getloadavg()[0]:.1f}."
    )
    method = (
        f"Each system has a warmed-up process of its own, and up to {settings.repeats} samples, taken "
        "in turns. Every sample's result is checked. A figure is the median, then the least and the "
        "most. Goals are judged on CPU time, against a rival's best variant. A tuned peer has SQLite in "
        "WAL mode with `synchronous = NORMAL`; tuned LangGraph also has the delta channel, with no "
        "snapshots. Burr runs as if installed alone, unless it is marked as with plugins."
    )
    columns = ("System, as run here", "Validates", "Isolation", "Keeps", "fsync")
    rows = [dict(zip(columns, (name, *row), strict=True)) for name, row in GUARANTEES.items()]
    return section("Conditions", machine, ", ".join(_versions()) + ".", method, table(rows))


def _processor():
    with suppress(OSError):
        for line in Path("/proc/cpuinfo").read_text().splitlines():
            if line.startswith("model name"):
                return line.partition(":")[2].strip()
    return platform.processor()


def _versions():
    for package in PACKAGES.split():
        with suppress(PackageNotFoundError):
            yield f"{package} {version(package)}"
