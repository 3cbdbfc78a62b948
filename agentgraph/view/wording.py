"""Numbers and values as short text."""

import json
from typing import Any

from agentgraph.state.patch import Path
from agentgraph.support.text import shorten, visible


def one_line(text: str, width: int) -> str:
    """`text` on one line of at most `width` characters, with control characters written out."""
    return shorten(visible(text[: width + 1]).replace("\n", "\\n").replace("\t", "\\t"), width)


def json_line(value: Any, width: int = 100) -> str:
    """A JSON value on one line."""
    return one_line(json.dumps(value, ensure_ascii=False), width)


def counted(count: int, noun: str) -> str:
    """`1 step`, `2 steps`."""
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def some(lines: list[str], noun: str, most: int = 12) -> list[str]:
    """The first of many lines, and how many more there are."""
    hidden = len(lines) - most
    return lines if hidden < 2 else [*lines[:most], f"and {hidden:,} more {noun}s"]


def times(count: int) -> str:
    """How often something happened, as a mark beside its name."""
    return f"\N{MULTIPLICATION SIGN}{count:,}"


def duration(seconds: float) -> str:
    """A time in the unit that suits it."""
    if seconds < 0.001:
        return "<1 ms"
    if seconds < 1:
        return f"{seconds * 1000:.0f} ms"
    return f"{seconds:.1f} s" if seconds < 120 else f"{seconds / 60:,.0f} min"


def place(path: Path) -> str:
    """A place in the state, such as `items[2].name`."""
    parts = (f"[{part}]" if isinstance(part, int) else f".{part}" for part in path)
    return one_line("".join(parts).removeprefix("."), 80) or "state"
