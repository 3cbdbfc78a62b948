"""A diagram as DOT, and DOT as an image."""

import html
import os
import threading
from collections import defaultdict
from contextlib import suppress
from functools import cache
from pathlib import Path
from textwrap import wrap
from xml.dom import minidom

import graphviz
import pygraphviz

from agentgraph.view.diagram import LONGEST_TEXT, PALETTE, Arrow, Box, Diagram, Group, Note
from agentgraph.view.wording import one_line

_FONT = "Helvetica,Arial,sans-serif"
_MUTED = "#475569"
_GUARD = "#0f766e"
_MOST_BOXES_IN_A_ROW = 8
_PNG_DPI = 144
_WIDE = 3
_graphviz_lock = threading.Lock()  # the C library has global state


def to_dot(diagram: Diagram, *, for_viewer: bool = False) -> str:
    """The DOT source. The viewer has a column to fill, and a heading and background of its own."""
    boxes = sum(len(group.boxes) for group in diagram.top.walk())
    is_row = boxes <= _MOST_BOXES_IN_A_ROW and not for_viewer
    dot = graphviz.Digraph(
        graph_attr={
            "rankdir": "LR" if is_row else "TB",
            "bgcolor": "transparent" if for_viewer else "white",
            "fontname": _FONT,
            "compound": "true",
            "pad": "0.1" if for_viewer else "0.3",
            "nodesep": "0.22" if is_row else "0.35",
            "ranksep": "0.22",
        },
        node_attr={"fontname": _FONT, "fontsize": "15", "shape": "box", "style": "rounded,filled"},
        edge_attr={"fontname": _FONT, "fontsize": "12", "arrowsize": "0.75"},
    )
    _add_group(dot, diagram.top)
    if not for_viewer:
        # After the clusters, which would inherit it.
        dot.attr(label=_heading(diagram), labelloc="t", labeljust="l")
    return str(dot.source)


def render(dot: str, format: str) -> bytes:
    """The image, made in this process by the Graphviz that comes with pygraphviz."""
    with _graphviz_lock:
        _load_fonts_quietly()
        graph = pygraphviz.AGraph(string=dot)
        try:
            if format == "png":
                graph.graph_attr["dpi"] = _PNG_DPI
            return bytes(graph.draw(format=format, prog="dot"))
        finally:
            graph.close()


@cache
def _load_fonts_quietly() -> None:
    """The bundled fontconfig warns, once and from C, about system settings newer than itself."""
    with suppress(OSError), Path(os.devnull).open("wb") as nowhere:
        stderr = os.dup(2)
        try:
            os.dup2(nowhere.fileno(), 2)
            pygraphviz.AGraph(string="digraph { text }").draw(format="svg", prog="dot")
        finally:
            os.dup2(stderr, 2)
            os.close(stderr)


def to_svg(dot: str, title: str) -> str:
    """The image as one `svg` element, fit for a file or for a page."""
    svg = minidom.parseString(render(dot, "svg")).getElementsByTagName("svg")[0]
    # Graphviz titles each part with its id, which a browser would show as a tooltip.
    for tooltip in svg.getElementsByTagName("title"):
        if tooltip.parentNode:
            tooltip.parentNode.removeChild(tooltip)
    svg.setAttribute("role", "img")
    svg.setAttribute("aria-label", f"The graph {one_line(title, LONGEST_TEXT)}")
    return svg.toxml() + "\n"


def _add_group(dot: graphviz.Digraph, group: Group) -> None:
    for box in group.boxes:
        dot.node(box.id, id=box.id, **_box_attributes(box))
    spine = _spine(group)
    for arrow in group.arrows:
        weight = "20" if arrow.id in spine else "1"
        dot.edge(arrow.source, arrow.target, id=arrow.id, weight=weight, **_arrow_attributes(arrow))
    for caller, child in group.children:
        colours, name = PALETTE[child.tone], f"cluster_{child.id}"
        with dot.subgraph(name=name) as cluster:
            cluster.attr(
                id=child.id,
                label=_group_label(child),
                labeljust="l",
                style="rounded,dashed",
                color=colours.line,
                margin="14",
            )
            _add_group(cluster, child)
            _add_wall(cluster, child)
        dot.edge(
            caller,
            child.boxes[0].id,
            id=f"{child.id}_call",
            lhead=name,
            weight="10",
            style="dotted",
            arrowhead="vee",
            penwidth="1.5",
            color=colours.line,
        )


def _group_label(group: Group) -> str:
    label = _text(group.title, PALETTE[group.tone].text, 13, bold=True)
    lines = wrap(f"tools: {', '.join(group.tools)}", 36, max_lines=3) if group.tools else []
    rows = [label, *(_text(line, _MUTED, 11) for line in lines)]
    return "<" + "".join(f'{row}<br align="left"/>' for row in rows) + ">"


def _add_wall(cluster: graphviz.Digraph, group: Group) -> None:
    """An unseen edge down a child's right side.

    Graphviz lets an edge bulge, label and all, until it meets another edge. No border stops it.
    """
    foot = f"{group.id}_wall"
    with cluster.subgraph(graph_attr={"rank": "max"}) as bottom:
        bottom.node(foot, shape="point", width="0", style="invis")
    cluster.edge(group.boxes[0].id, foot, weight="0", style="invis")


def _spine(group: Group) -> set[str]:
    """The arrows to keep in a straight line: from the start, each node's first way onward."""
    leaving = defaultdict[str, list[Arrow]](list)
    for arrow in group.arrows:
        leaving[arrow.source].append(arrow)
    at, end = group.boxes[0].id, group.boxes[-1].id
    seen, spine = {at}, set()

    def rank(arrow: Arrow) -> tuple[bool, ...]:
        only_leads_back = arrow.target != end and all(
            a.target in seen for a in leaving[arrow.target]
        )
        return arrow.on_error, only_leads_back, arrow.target == end

    while onward := [arrow for arrow in leaving[at] if arrow.target not in seen]:
        arrow = min(onward, key=rank)
        spine.add(arrow.id)
        seen.add(at := arrow.target)
    return spine


def _box_attributes(box: Box) -> dict[str, str]:
    marks, colours = box.marks, PALETTE[box.marks.tone]
    look = {"color": colours.line, "fillcolor": colours.fill, "penwidth": str(marks.width)}
    if box.kind == "start":
        return look | {"shape": "point", "width": "0.14", "fillcolor": colours.line, "label": ""}
    if box.kind == "end":
        label = f"<{_text(box.name, colours.text, 10, bold=True)}>"
        return look | {"shape": "doublecircle", "width": "0.5", "fixedsize": "true", "label": label}
    name = _text(box.name, colours.text, 15, bold=True)
    if marks.count:
        name += _text(f"  {marks.count}", colours.line, 15)
    rows = [name, *(_note(note, _MUTED) for note in marks.notes)]
    return look | {"label": _table(rows), "margin": "0.14,0.07"}


def _arrow_attributes(arrow: Arrow) -> dict[str, str]:
    marks, colours = arrow.marks, PALETTE[arrow.marks.tone]
    is_wide = marks.width > _WIDE
    rows = []
    if marks.count:
        rows.append(_text(marks.count, colours.line, 13, bold=True))
    if arrow.label:
        rows.append(_text(arrow.label, colours.text, 12))
    rows += (_note(note, colours.text) for note in marks.notes)
    guard_colour = colours.text if marks.tone == "dim" else _GUARD
    rows += (_text(f"guards {name}", guard_colour, 10) for name in arrow.guards)
    attributes = {"color": colours.line, "penwidth": f"{marks.width:.1f}"}
    if rows:
        attributes["label"] = _table(rows, margin=6 if arrow.guards or is_wide else 3)
    if is_wide:  # a head grows with its line
        attributes["arrowsize"] = "0.5"
    if arrow.on_error:
        attributes["style"] = "dashed"
    if arrow.guards:
        attributes["arrowhead"] = "normalnonetee"
    return attributes


def _heading(diagram: Diagram) -> str:
    cells = [f"<td>{_text(diagram.top.title, PALETTE['plain'].text, 17, bold=True)}</td>"]
    for badge in diagram.badges:
        colours = PALETTE[badge.tone or "plain"]
        text = _text(f" {badge.text} ", colours.text, 12, bold=True)
        cells.append(f'<td style="rounded" bgcolor="{colours.fill}">{text}</td>')
    if diagram.caption:
        cells.append(f"<td>{_text(diagram.caption, _MUTED, 12, width=120)}</td>")
    return f'<<table border="0" cellspacing="6" cellpadding="3"><tr>{"".join(cells)}</tr></table>>'


def _table(rows: list[str], margin: int = 0) -> str:
    cells = "".join(f"<tr><td>{row}</td></tr>" for row in rows)
    inner = f'<table border="0" cellspacing="0" cellpadding="1">{cells}</table>'
    return f'<<table border="0" cellspacing="0" cellpadding="{margin}"><tr><td>{inner}</td></tr></table>>'


def _note(note: Note, colour: str) -> str:
    return _text(note.text, PALETTE[note.tone].line if note.tone else colour, 11, bool(note.tone))


def _text(text: str, colour: str, size: int, bold: bool = False, width: int = LONGEST_TEXT) -> str:
    # Graphviz expands \N and its like even in an HTML label, and rejects an empty element.
    escaped = html.escape(graphviz.escape(one_line(text, width))) or " "
    escaped = f"<b>{escaped}</b>" if bold else escaped
    return f'<font color="{colour}" point-size="{size}">{escaped}</font>'
