"""Whether recovering a run can succeed, and what it needs."""

from typing import Any

from agentgraph.journal.fold import Record
from agentgraph.journal.summary import is_agent

_ITERATIONS = (
    "Recovering would stop at the same limit. Fork its last step with a higher max_iterations."
)
_CLOSED = "This run was stopped for good, or its thread has moved on. Fork it instead."


def recovery_of(record: Record, standing: str) -> dict[str, Any] | None:
    """None for a run that has not stopped short. A `limit` is a `max_steps` that it has used up."""
    if standing not in ("failed", "crashed", "cancelled"):
        return None
    obstacle, limit = _CLOSED if record.is_closed else None, None
    if record.error and record.error.name == "StepLimitError":
        if is_agent(record.top.shape):
            obstacle = obstacle or _ITERATIONS
        elif any(s.current and s.current.index >= record.max_steps for s in record.scopes):
            limit = record.max_steps
    return {"obstacle": obstacle, "limit": limit}
