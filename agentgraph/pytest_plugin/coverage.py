"""The pytest hooks of `--graph-cov`. They are registered only when it is asked for."""

from typing import Any

import pytest

from agentgraph import AgentGraphError
from agentgraph.testing.coverage import Collector
from agentgraph.testing.coverage_report import CoverageReport

_OUTPUT = "agentgraph_coverage"


class CoveragePlugin:
    """Collects in each process. Under xdist, the workers hand their tallies to the controller."""

    def __init__(self, config: pytest.Config) -> None:
        self._collector = Collector()
        self._collector.start()
        config.add_cleanup(self._collector.stop)
        self._has_workers = False
        self._lines: list[str] = []
        self._failures: list[str] = []

    @pytest.hookimpl(optionalhook=True)
    def pytest_testnodedown(self, node: Any) -> None:
        """Add the tally of an xdist worker."""
        if output := getattr(node, "workeroutput", {}).get(_OUTPUT):
            self._has_workers = True
            self._collector.tally.add_json(output)

    def pytest_sessionfinish(self, session: pytest.Session) -> None:
        """Make the report and fail the session if need be; in a worker, hand over the tally."""
        config, tally = session.config, self._collector.tally
        if config.option.collectonly:
            return
        # Only a process that collected the tests has their folders on its import path.
        if not self._has_workers:
            self._collector.select(config.option.graph_cov_only or ())
        if hasattr(config, "workeroutput"):
            config.workeroutput[_OUTPUT] = tally.to_json()
            return
        self._failures = sorted(tally.problems)
        if not self._failures:
            self._report(CoverageReport(tally, config.rootpath.resolve()), config)
        if self._failures and session.exitstatus == pytest.ExitCode.OK:
            session.exitstatus = pytest.ExitCode.TESTS_FAILED

    def _report(self, report: CoverageReport, config: pytest.Config) -> None:
        self._lines = list(report.lines())
        least, folder = config.option.graph_cov_fail_under, config.option.graph_cov_draw
        if least is not None and not report.reaches(least):
            self._failures.append(f"Edge coverage is under {least:g}%. Test the edges above.")
        if folder is not None:
            try:
                report.draw(config.invocation_params.dir / folder)
                self._lines.append(f"Pictures are in {folder}")
            except (OSError, AgentGraphError) as error:
                self._failures.append(f"The pictures cannot be saved in {folder}: {error}")

    def pytest_terminal_summary(self, terminalreporter: pytest.TerminalReporter) -> None:
        """Print the report."""
        if self._lines or self._failures:
            terminalreporter.section("graph coverage")
        for line in self._lines:
            terminalreporter.line(line)
        for line in self._failures:
            terminalreporter.line(f"FAILED {line}", red=True)
