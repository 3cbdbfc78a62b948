"""A diagram as a Mermaid flowchart, which GitHub draws inside Markdown."""

import re
from collections.abc import Iterator

from agentgraph.view.diagram import LONGEST_TEXT, PALETTE, Arrow, Box, Diagram, Group
from agentgraph.view.wording import one_line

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
