"""Numbers and values as short text."""

import json
from collections.abc import Iterable
from typing import Any

from agentgraph.journal.steps import Effect
from agentgraph.journal.usage import dollars, total_cost
from agentgraph.state.patch import Path
from agentgraph.support.text import shorten, visible

_HOUR = 3600
_DAY = 24 * _HOUR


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
    if seconds < 120:
        return f"{seconds:.1f} s"
    if seconds < 2 * _HOUR:
        return f"{seconds / 60:.0f} min"
    return f"{seconds / _HOUR:.0f} h" if seconds < 2 * _DAY else f"{seconds / _DAY:,.0f} days"


def spending(effects: Iterable[Effect]) -> str:
    """The tokens and the cost of these calls together. Empty if none of them reports any."""
    charged = [(effect.usage, effect.cost) for effect in effects if effect.usage]
    if not charged:
        return ""
    usages, costs = zip(*charged, strict=True)
    usage = sum(usages[1:], usages[0])
    cached = f" ({usage.cached_input_tokens:,} cached)" if usage.cached_input_tokens else ""
    tokens = f"{counted(usage.input_tokens, 'token')} in{cached}, {usage.output_tokens:,} out"
    return f"{tokens}, {dollars(total_cost(*costs))}"


def place(path: Path) -> str:
    """A place in the state, such as `items[2].name`."""
    parts = (f"[{part}]" if isinstance(part, int) else f".{part}" for part in path)
    return one_line("".join(parts).removeprefix("."), 120) or "state"
