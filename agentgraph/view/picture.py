"""`Picture`, the functions that draw one, and its Mermaid source."""

import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import cached_property, partial
from os import PathLike
from pathlib import Path

from agentgraph.errors import AgentGraphError
from agentgraph.graph.shape import Edge, Shape
from agentgraph.journal.fold import Record
from agentgraph.stores.base import Backend
from agentgraph.view.diagram import (
    LONGEST_TEXT,
    PALETTE,
    Arrow,
    Box,
    Diagram,
    Finding,
    Group,
    Marker,
    Region,
    coverage_diagram,
    run_diagram,
    traffic_diagram,
)
from agentgraph.view.diff import diff_diagram
from agentgraph.view.status import NO_STANDINGS, Standings, Statuses
from agentgraph.view.turns import saved_page
from agentgraph.view.wording import one_line

Destination = str | PathLike[str] | None
_SUFFIXES = (".svg", ".png", ".pdf", ".dot", ".mmd", ".html")


class PictureError(AgentGraphError):
    """A picture cannot be saved where, or as what, it was asked to be."""


class Picture:
    """A drawing of a graph or of runs. A notebook shows it inline."""

    def __init__(self, diagram: Diagram, page: Callable[[], str] | None = None) -> None:
        self._diagram = diagram
        self._page = page

    @cached_property
    def dot(self) -> str:
        """Its Graphviz source."""
        from agentgraph.view.dot import to_dot

        return to_dot(self._diagram)

    @cached_property
    def svg(self) -> str:
        """The drawing as SVG."""
        from agentgraph.view.dot import to_svg

        return to_svg(self.dot, self._diagram.top.title)

    @property
    def mermaid(self) -> str:
        """The drawing as a Mermaid flowchart."""
        return to_mermaid(self._diagram)

    def save(self, path: str | PathLike[str]) -> None:
        """Write it in the format that the suffix names, making the folder if need be."""
        path = Path(path)
        content = self._content(check_suffix(path, is_run=self._page is not None))
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(content)
        except OSError as error:
            raise PictureError(
                f"Cannot write {path}: {error.strerror}. Choose another path."
            ) from None

    def _content(self, suffix: str) -> bytes:
        match suffix:
            case ".svg":
                return self.svg.encode()
            case ".dot":
                return self.dot.encode()
            case ".mmd":
                return self.mermaid.encode()
            case ".html" if self._page:
                return self._page().encode()
        from agentgraph.view.dot import render

        return render(self.dot, suffix[1:])

    def _repr_svg_(self) -> str:
        return self.svg

    def __repr__(self) -> str:
        return f"<Picture of {one_line(self._diagram.top.title, LONGEST_TEXT)}>"


def check_suffix(path: str | PathLike[str], *, is_run: bool = True) -> str:
    """The suffix of `path` in lower case, if a picture can be saved under it."""
    suffix = Path(path).suffix.lower()
    if suffix == ".html" and not is_run:
        raise PictureError(f"Cannot draw {path}: an .html page steps through one run. Use .svg.")
    if suffix not in _SUFFIXES:
        choices = ", ".join(_SUFFIXES if is_run else _SUFFIXES[:-1])
        raise PictureError(f"Cannot draw {path}: its suffix names no format. Use one of {choices}.")
    return suffix


def _saved(picture: Picture, path: Destination) -> Picture:
    if path is not None:
        picture.save(path)
    return picture


def draw_graph(shape: Shape, path: Destination = None) -> Picture:
    """A graph, with the children that its nodes declare."""
    return _saved(Picture(Diagram(Marker().group(Region(shape)))), path)


def draw_run(
    record: Record,
    path: Destination = None,
    *,
    standings: Standings = NO_STANDINGS,
    backend: Backend | None = None,
    finding: Finding | None = None,
) -> Picture:
    """A run's path on its graph. The edge numbered n leads into step n.

    `standings` has each `RunInfo.standing` by id, since a journal cannot tell that its run crashed.
    With the `backend` of its store, the page has the earlier turns of its conversation.
    A counterexample's `finding` puts each fault at its node, and the verdict above.
    """
    statuses = Statuses(record, standings)
    diagram = run_diagram(statuses, Region(record.top.shape).add(statuses), finding)
    return _saved(Picture(diagram, partial(saved_page, record, standings, backend, finding)), path)


def draw_diff(
    first: Record, second: Record, path: Destination = None, *, standings: Standings = NO_STANDINGS
) -> Picture:
    """Two runs on one graph, with what only one of them took in its own colour."""
    return _saved(Picture(diff_diagram(first, second, standings)), path)


def draw_traffic(
    shape: Shape,
    records: Iterable[Record],
    path: Destination = None,
    *,
    standings: Standings = NO_STANDINGS,
) -> Picture:
    """Many runs on one graph: edges as wide as they are busy, nodes with failures, time and tokens."""
    return _saved(Picture(traffic_diagram(shape, records, standings)), path)


def draw_coverage(shape: Shape, taken: Mapping[Edge, int], path: Destination = None) -> Picture:
    """A graph with the edges that were never `taken` in red."""
    return _saved(Picture(coverage_diagram(shape, taken)), path)


# Mermaid reads HTML, Markdown, maths and directives in a label, but never in an entity code.
_PUNCTUATION = re.compile(r"[!-+/:-@\[-`{-~]")


def to_mermaid(diagram: Diagram) -> str:
    """The Mermaid source."""
    groups = list(diagram.top.walk())
    arrows = [arrow for group in groups for arrow in group.arrows]
    lines = [*_boxes(diagram.top), *map(_arrow, arrows)]
    lines += (f"{caller} -.- {child.id}" for group in groups for caller, child in group.children)
    for box in (box for group in groups for box in group.boxes if box.marks.tone != "plain"):
        colours = PALETTE[box.marks.tone]
        lines.append(
            f"style {box.id} fill:{colours.fill},stroke:{colours.line},color:{colours.text}"
        )
    for index, marks in enumerate(arrow.marks for arrow in arrows):
        if marks.tone != "plain":
            line = PALETTE[marks.tone].line
            lines.append(f"linkStyle {index} stroke:{line},stroke-width:{marks.width:.1f}px")
    return "\n    ".join(["flowchart TD", *lines]) + "\n"


def _boxes(group: Group) -> Iterator[str]:
    yield from map(_box, group.boxes)
    for _, child in group.children:
        yield f"subgraph {child.id} [{_label(child.title)}]"
        yield from (f"    {line}" for line in _boxes(child))
        yield "end"


def _box(box: Box) -> str:
    if box.kind == "start":
        return f'{box.id}((" "))'
    label = _label(f"{box.name} {box.marks.count}", *(note.text for note in box.marks.notes))
    return f"{box.id}((({label})))" if box.kind == "end" else f"{box.id}({label})"


def _arrow(arrow: Arrow) -> str:
    label = _label(
        arrow.marks.count,
        arrow.label,
        *(note.text for note in arrow.marks.notes),
        *(f"guards {name}" for name in arrow.guards),
    )
    link = ("-.->" if arrow.on_error else "-->") + ("" if label == '" "' else f"|{label}|")
    return f"{arrow.source} {link} {arrow.target}"


def _label(*lines: str) -> str:
    shown = (one_line(line.strip(), LONGEST_TEXT) for line in lines if line.strip())
    escaped = (_PUNCTUATION.sub(lambda match: f"#{ord(match.group())};", line) for line in shown)
    return f'"{"<br>".join(escaped) or " "}"'
