"""Edge coverage as text and as pictures."""

import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path

from agentgraph.graph.shape import Edge, Shape
from agentgraph.support.text import visible
from agentgraph.testing.coverage import Tally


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
