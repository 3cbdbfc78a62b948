"""What a picture says, apart from any format. All text in it is raw, and a writer escapes it."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Literal

from agentgraph.view.facts import Mood

Tone = Literal["plain", "dim", "taken", "missed", "first", "second"] | Mood
LONGEST_TEXT = 48


@dataclass(frozen=True, slots=True)
class Colours:
    """A tone's outline, fill and text."""

    line: str
    fill: str
    text: str


PALETTE: dict[Tone, Colours] = {
    "plain": Colours("#64748b", "#f8fafc", "#0f172a"),
    "dim": Colours("#b9c4d4", "#ffffff", "#6b7a90"),
    "taken": Colours("#4f46e5", "#eef2ff", "#312e81"),
    "missed": Colours("#dc2626", "#ffffff", "#b91c1c"),
    "first": Colours("#0284c7", "#e0f2fe", "#075985"),
    "second": Colours("#ea580c", "#ffedd5", "#9a3412"),
    "running": Colours("#0284c7", "#e0f2fe", "#075985"),
    "paused": Colours("#b45309", "#fef3c7", "#78350f"),
    "waiting": Colours("#0f766e", "#ccfbf1", "#134e4a"),
    "done": Colours("#15803d", "#dcfce7", "#14532d"),
    "failed": Colours("#dc2626", "#fee2e2", "#991b1b"),
    "crashed": Colours("#dc2626", "#fee2e2", "#991b1b"),
    "queued": Colours("#475569", "#e2e8f0", "#1e293b"),
    "no answer": Colours("#b45309", "#fef3c7", "#78350f"),
    "cancelled": Colours("#475569", "#e2e8f0", "#1e293b"),
    "lost the race": Colours("#475569", "#e2e8f0", "#1e293b"),
}


@dataclass(frozen=True, slots=True)
class Note:
    """A short text. Without a tone it takes that of what it belongs to."""

    text: str
    tone: Tone | None = None


@dataclass(slots=True)
class Marks:
    """How a node or an edge looks. `count` stands beside its name and `notes` below."""

    tone: Tone = "plain"
    count: str = ""
    notes: list[Note] = field(default_factory=list)
    width: float = 1.2


@dataclass(frozen=True, slots=True)
class Box:
    """A node, the start or END."""

    id: str
    name: str
    marks: Marks
    kind: Literal["node", "start", "end"] = "node"


@dataclass(frozen=True, slots=True)
class Arrow:
    """An edge between two boxes. `guards` names the nodes that it protects."""

    id: str
    source: str
    target: str
    label: str
    marks: Marks
    on_error: bool = False
    guards: tuple[str, ...] = ()


@dataclass(frozen=True, slots=True)
class Group:
    """One graph. `children` are the graphs that it calls, each with the id of the calling box.

    `tools` are those of an agent.
    """

    id: str
    title: str
    tone: Tone
    boxes: list[Box]
    arrows: list[Arrow]
    children: list[tuple[str, "Group"]]
    tools: tuple[str, ...] = ()

    def walk(self) -> Iterator["Group"]:
        """This group and all below it."""
        yield self
        for _, child in self.children:
            yield from child.walk()


@dataclass(frozen=True, slots=True)
class Diagram:
    """A graph under a heading: its title, then `badges`, then `caption`."""

    top: Group
    badges: list[Note] = field(default_factory=list)
    caption: str = ""
