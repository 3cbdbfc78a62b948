"""The pytest plugin. Every pytest run loads it, so it imports nothing of ours until it is used."""

from __future__ import annotations

import re
import sys
from argparse import ArgumentTypeError, Namespace
from collections.abc import Generator
from contextlib import suppress
from typing import TYPE_CHECKING, Any
from zlib import crc32

import pytest

if TYPE_CHECKING:
    from agentgraph.testing import Recorder

_COVERAGE = "agentgraph-coverage"
_LONGEST_NAME = 100


def pytest_addoption(parser: pytest.Parser) -> None:
    """Add `--graph-record` and the options of edge coverage."""
    add = parser.getgroup("agentgraph").addoption
    add("--graph-record", action="store_true", help="Run `recorded` runs for real, and keep them.")
    add("--graph-cov", action="store_true", help="List the edges of graphs that no test took.")
    add(
        "--graph-cov-only",
        action="append",
        metavar="MODULE[:NAME]",
        help="Cover only the graphs and agents of this module or package. Repeatable.",
    )
    add(
        "--graph-cov-fail-under",
        type=_percent,
        metavar="PERCENT",
        help="Fail if a smaller share of all edges was taken.",
    )
    add("--graph-cov-draw", metavar="DIR", help="Draw each graph with its untaken edges marked.")


def _percent(text: str) -> float:
    if not re.fullmatch(r"\d+(\.\d+)?", text) or float(text) > 100:
        raise ArgumentTypeError(f"{text!r} is no percentage. Give a number from 0 to 100.")
    return float(text)


@pytest.hookimpl(wrapper=True)
def pytest_load_initial_conftests(
    early_config: pytest.Config, parser: pytest.Parser
) -> Generator[None, Any, Any]:
    """Start coverage before a conftest builds graphs. Add `--record` after it, if the name is free."""
    _start_coverage(early_config, early_config.known_args_namespace)
    results = yield
    with suppress(pytest.UsageError):  # the project's own option wants a value
        if parser.parse_known_and_unknown_args(["--record"])[1]:
            parser.getgroup("agentgraph").addoption(
                "--record", action="store_true", dest="graph_record", help="Same as --graph-record."
            )
    return results


def pytest_configure(config: pytest.Config) -> None:
    """Start coverage if it was asked for too late for the hook above, as by a conftest."""
    _start_coverage(config, config.option)


def _start_coverage(config: pytest.Config, options: Namespace) -> None:
    details = (options.graph_cov_only, options.graph_cov_fail_under, options.graph_cov_draw)
    is_wanted = options.graph_cov or any(detail is not None for detail in details)
    if is_wanted and not config.pluginmanager.has_plugin(_COVERAGE):
        from agentgraph.pytest_plugin.coverage import CoveragePlugin

        config.pluginmanager.register(CoveragePlugin(config), _COVERAGE)


@pytest.hookimpl(tryfirst=True)
def pytest_assertrepr_compare(op: str, left: Any, right: Any) -> list[str] | None:
    """Explain a failed `run.path == [...]` with the run's steps."""
    if op != "==" or "agentgraph.api.run" not in sys.modules:
        return None
    from agentgraph.api.run import NodePath

    path, expected = (left, right) if isinstance(left, NodePath) else (right, left)
    if not (isinstance(path, NodePath) and isinstance(expected, list)):
        return None
    from agentgraph.view import step_table

    pairs = enumerate(zip(path, expected, strict=False))
    index = next((i for i, (a, b) in pairs if a != b), min(len(path), len(expected)))
    went, wanted = (
        repr(nodes[index]) if nodes[index:] else "nothing" for nodes in (path, expected)
    )
    return [
        f"the path has {went} at step {index}, where {wanted} was expected",
        f"expected: {expected}",
        f"path:     {path}",
        *step_table(path.record).splitlines(),
    ]


@pytest.fixture
def recorded(request: pytest.FixtureRequest) -> Recorder:
    """`recorded(agent, query)` or `recorded(graph, state)` replays a run that `--record` made."""
    from agentgraph.testing import Recorder

    test = request.node.nodeid.partition("::")[2]
    name = re.sub(r"[^a-z0-9_]+", "-", test.lower()).strip("-")[:_LONGEST_NAME]
    if name != test:
        name += f"-{crc32(test.encode()):08x}"  # or two parameters could share a file
    folder = request.path.parent / "recordings" / request.path.stem
    return Recorder(folder, name, record=request.config.getoption("graph_record"))
