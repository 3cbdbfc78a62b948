"""What an agent's nodes emit as they work, and how it is printed."""

import sys
from dataclasses import dataclass, field
from decimal import Decimal
from typing import Any, Literal, TextIO

from agentgraph.engine.progress import ManagedProgress
from agentgraph.journal.events import Emitted, Event, Progress, RunStopped
from agentgraph.journal.usage import dollars
from agentgraph.support.secrets import redact
from agentgraph.support.text import encodable, shorten, visible

Kind = Literal[
    "query", "thought", "text", "answer", "call", "result", "context", "aside", "partial", "retract"
]
ASIDE = "aside"
"""The stored `data` of a text that a model wrote for one of an agent's nodes, and not as its reply."""
_LONGEST_LINE = 2000


@dataclass(frozen=True, slots=True)
class Update(ManagedProgress):
    """The `data` of an agent's `Progress` events: a piece of text, and whether `more` of it follows.

    A `partial` one has a structured answer so far as its `value`. A model's text is marked with the
    `key` of its call, and with its `agent` if it has one. `retract` takes back the text of a call.
    """

    kind: Kind
    text: str
    more: bool = False
    value: Any = None
    key: str = field(default="", compare=False, repr=False)
    agent: str = field(default="", compare=False, repr=False)

    def as_stored(self) -> Emitted | None:
        """What a served run keeps of it: only a model's text, since the rest is not for callers."""
        if self.kind not in ("text", "answer", ASIDE, "retract"):
            return None
        data = self.kind if self.kind in (ASIDE, "retract") else None
        return Emitted(data=data, key=self.key, text=encodable(self.text), more=self.more)


class Display:
    """A listener that prints updates, each block under the label of its kind."""

    def __init__(self, labels: dict[Kind, str]) -> None:
        self._labels = labels
        self._open: tuple[int, Kind] | None = None

    def __call__(self, event: Event) -> None:
        if isinstance(event, Progress) and isinstance(event.data, Update):
            self.show(event.data, event.scope)
        elif isinstance(event, RunStopped):
            self._end_block()

    def show(self, update: Update, scope: int = 0) -> None:
        """Print one update. A sub-agent's, whose scope is not 0, are indented."""
        label, text = self._labels.get(update.kind), update.text
        if label is None:
            return
        margin = "    " if scope else ""
        if update.kind in ("call", "result"):
            text = shorten(text, _LONGEST_LINE)
        if self._open != (scope, update.kind) and (text or update.kind == "result"):
            self._end_block()
            self._open = scope, update.kind
            text = margin + label + text.lstrip(" \n")
        # Indented, so that no text can pass for a line of the display's own.
        write(text.replace("\n", f"\n{margin}  " if label or scope else "\n"))
        if not update.more:
            self._end_block()

    def show_cost(self, cost: Decimal | None) -> None:
        """Print a run's cost, if it is known to have one. It is no part of the output on stdout."""
        if cost:
            write(f"[Cost] {dollars(cost)}\n", sys.stderr)

    def _end_block(self) -> None:
        if self._open:
            write("\n")
        self._open = None


def write(text: str, screen: TextIO | None = None) -> None:
    """Print text at once, with control characters shown and keys hidden."""
    screen = screen or sys.stdout
    encoding = screen.encoding or "utf-8"
    screen.write(visible(redact(text)).encode(encoding, "backslashreplace").decode(encoding))
    screen.flush()
