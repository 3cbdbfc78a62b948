"""`--graph-cov`: counting the edges that tests take, and reporting the rest. Loaded only on demand."""

import inspect
import os
import pkgutil
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from importlib import import_module
from pathlib import Path
from typing import Any

import pytest
from pydantic import TypeAdapter

from agentgraph import AgentGraphError, Graph, GraphError
from agentgraph.agent import Agent
from agentgraph.api.graph import build_observers
from agentgraph.engine.digests import digest_of
from agentgraph.engine.loop import step_observers
from agentgraph.graph.nodes import node_options
from agentgraph.graph.plan import Plan
from agentgraph.graph.shape import Edge, Shape
from agentgraph.journal.events import StepFinished
from agentgraph.support.functions import Function, defining_function
from agentgraph.support.text import visible
from agentgraph.targets.target import load_code
from agentgraph.testing.single_node import SingleNodePlan

_OUTPUT = "agentgraph_coverage"


@dataclass
class GraphTally:
    """One table, however often and under whatever names it was built.

    `file` defines its first node. `functions` has the `_identity` of each node's functions, and
    `counts` says how often each of the shape's edges was taken.
    """

    shape: Shape
    file: str
    functions: dict[str, set[str]]
    counts: list[int]


@dataclass
class Tally:
    """The graphs by fingerprint, the labels of nodes that ran alone, and the selected graphs' names."""

    graphs: dict[str, GraphTally] = field(default_factory=dict)
    single_nodes: dict[str, list[str | None]] = field(default_factory=dict)
    selected: dict[str, set[str]] = field(default_factory=dict)
    problems: set[str] = field(default_factory=set)

    def to_json(self) -> bytes:
        """The tally, to send to another process."""
        return TypeAdapter(Tally).dump_json(self)

    def add_json(self, text: bytes) -> None:
        """Add the tally of another process."""
        other = TypeAdapter(Tally).validate_json(text)
        for fingerprint, theirs in other.graphs.items():
            ours = self.graphs.setdefault(fingerprint, theirs)
            if ours is not theirs:
                ours.counts = [a + b for a, b in zip(ours.counts, theirs.counts, strict=True)]
                for node, identities in theirs.functions.items():
                    ours.functions[node] |= identities
        for identity, labels in other.single_nodes.items():
            self.single_nodes.setdefault(identity, []).extend(labels)
        self.selected |= other.selected
        self.problems |= other.problems

    def taken(self, graph: GraphTally) -> Counter[Edge]:
        """How often each edge was taken, by a run or by its node alone."""
        taken = Counter(dict(zip(graph.shape.edges, graph.counts, strict=True)))
        for edge in graph.shape.edges:
            for identity in () if edge.on_error else graph.functions[edge.source]:
                taken[edge] += self.single_nodes.get(identity, []).count(edge.label)
        return taken


class Collector:
    """Fills `tally` from `start` until `stop`."""

    def __init__(self) -> None:
        self.tally = Tally()
        # The plans are kept, so that no id of a plan or a function is used twice.
        self._seen: dict[int, tuple[Plan, str]] = {}

    def start(self) -> None:
        """Listen to every graph that is built and every step that is taken."""
        build_observers.append(self._register)
        step_observers.append(self._on_step)

    def stop(self) -> None:
        """Stop listening."""
        build_observers.remove(self._register)
        step_observers.remove(self._on_step)

    def select(self, selectors: Sequence[str]) -> None:
        """Report only the graphs and agents at the top of these modules and packages."""
        for selector in selectors:
            try:
                plans = list(_plans_in(selector))
                if not plans:
                    raise GraphError("it has no Graph or Agent at its top level")
            except Exception as error:
                reason = str(error).rstrip(".")
                self.tally.problems.add(
                    f"--graph-cov-only={selector} selects nothing: {reason}. "
                    "Give a MODULE, a PACKAGE or MODULE:NAME."
                )
                continue
            for plan in plans:
                self.tally.selected.setdefault(self._register(plan), set()).add(plan.shape.name)

    def _on_step(self, plan: Plan, event: StepFinished) -> None:
        if isinstance(plan, SingleNodePlan):
            self._seen[id(plan)] = plan, ""
            identity = _identity(plan.nodes[event.node].options.fn)
            self.tally.single_nodes.setdefault(identity, []).append(event.edge)
        else:
            edge = Edge(event.node, event.edge, event.target, event.error is not None)
            graph = self.tally.graphs[self._register(plan)]
            graph.counts[graph.shape.edges.index(edge)] += 1

    def _register(self, plan: Plan) -> str:
        if id(plan) not in self._seen:
            shape = plan.shape
            functions = {name: row.options.fn for name, row in plan.nodes.items()}
            sources = [_source(fn) for fn in functions.values()]
            fingerprint = digest_of(sources, repr(shape.edges))
            graph = self.tally.graphs.setdefault(
                fingerprint, GraphTally(shape, sources[0][0], {}, [0] * len(shape.edges))
            )
            for name, fn in functions.items():
                graph.functions.setdefault(name, set()).add(_identity(fn))
            self._seen[id(plan)] = plan, fingerprint
        return self._seen[id(plan)][1]


def _source(fn: Function) -> tuple[str, str, int]:
    """Where a function is written, under whatever name its module was imported."""
    code = getattr(defining_function(fn), "__code__", None)
    if code is None:
        return "", type(fn).__qualname__, 0
    return str(Path(code.co_filename).resolve()), code.co_qualname, code.co_firstlineno


def _identity(fn: Function) -> str:
    """The same in every process for a plain function. A closure or object equals only itself."""
    while (inner := node_options(fn).fn) is not fn:
        fn = inner
    fn = fn.__func__ if inspect.ismethod(fn) else fn
    source = _source(fn)
    is_plain = inspect.isfunction(fn) and "<locals>" not in source[1]
    return str(source) if is_plain else f"{os.getpid()}:{id(fn)}"


def _plans_in(selector: str) -> Iterator[Plan]:
    if ":" in selector:
        yield load_code(selector, Path.cwd()).subject.plan
        return
    module = import_module(selector)
    yield from (value.plan for value in vars(module).values() if isinstance(value, Graph | Agent))
    for below in pkgutil.iter_modules(getattr(module, "__path__", ())):
        if below.name != "__main__":
            yield from _plans_in(f"{selector}.{below.name}")


@dataclass(frozen=True)
class _Row:
    shape: Shape
    file: Path
    taken: Counter[Edge]

    @property
    def missed(self) -> list[Edge]:
        return [edge for edge in self.shape.edges if not self.taken[edge]]


class CoverageReport:
    """What a tally says of its selected graphs, or of all if none is selected."""

    def __init__(self, tally: Tally, root: Path) -> None:
        rows = []
        for fingerprint, graph in tally.graphs.items():
            if fingerprint in tally.selected or not tally.selected:
                first, *others = sorted(tally.selected.get(fingerprint, {graph.shape.name}))
                more = f" and {len(others)} more" if others else ""
                shape = replace(graph.shape, name=first + more)
                file = Path(graph.file)
                file = file.relative_to(root) if file.is_relative_to(root) else file
                rows.append(_Row(shape, file, tally.taken(graph)))
        self._rows = sorted(rows, key=lambda row: (row.shape.name, row.file, repr(row.shape.edges)))
        self.edges = sum(len(row.shape.edges) for row in rows)
        self.taken = self.edges - sum(len(row.missed) for row in rows)

    def reaches(self, percent: float) -> bool:
        """Whether at least this share of edges was taken. With no graph, none was."""
        return 100 * self.taken >= percent * max(self.edges, 1)

    def lines(self) -> Iterator[str]:
        """A line for each graph, the edges that it missed beneath it, and the total."""
        if not self._rows:
            yield "No graph was built."
            return
        width = max(len("total"), *(len(row.shape.name) for row in self._rows))
        for row in self._rows:
            edges = len(row.shape.edges)
            share = _share(edges - len(row.missed), edges)
            yield visible(f"{row.shape.name:{width}}  {share}  {row.file}")
            for edge in row.missed:
                arrow = f"--{edge.label}-->" if edge.label else "-->"
                yield visible(f"    never taken: {edge.source} {arrow} {edge.target or 'END'}")
        yield f"{'total':{width}}  {_share(self.taken, self.edges)}"

    def draw(self, folder: Path) -> None:
        """Save each graph as `NAME.svg`, with the edges that were never taken marked."""
        from agentgraph.view import draw_coverage

        folder.mkdir(parents=True, exist_ok=True)
        used: Counter[str] = Counter()
        for row in self._rows:
            name = re.sub(r"\W", "_", row.shape.name)[:100]
            used[name.lower()] += 1
            number = f"-{used[name.lower()]}" if used[name.lower()] > 1 else ""
            draw_coverage(row.shape, row.taken, folder / f"{name}{number}.svg")


def _share(taken: int, edges: int) -> str:
    # Rounded down, so that only every edge makes 100%.
    return f"{taken:3} of {edges:3} edges  {100 * taken // edges:3}%"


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
