"""Which `read_only` tool the present code works for. The engine refuses it irreversible effects."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from agentgraph.support.context_vars import restore

reader: ContextVar[str | None] = ContextVar("reader", default=None)


@contextmanager
def only_reading(tool: str | None) -> Iterator[None]:
    """Mark the code in this block, at any depth, as part of that `read_only` tool, or of none."""
    token = reader.set(tool)
    try:
        yield
    finally:
        restore(reader, token)


def only_reads(tool: str, effect: str) -> str:
    """The message that refuses an irreversible `effect` in a `read_only` tool. Also logs the fix."""
    logging.getLogger("agentgraph").warning(
        "%s was refused, since the tool %s is read_only. If it changes nothing, mark it read_only "
        "too. If it does, take the mark off %s; parallel=True also runs calls side by side.",
        effect,
        tool,
        tool,
    )
    return f"{effect} did not run, because it may change something and {tool} is read_only."
