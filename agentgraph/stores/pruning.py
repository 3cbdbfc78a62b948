"""Deleting old runs that nothing needs."""

from contextlib import suppress

from agentgraph.errors import ConflictError
from agentgraph.stores.base import Backend, Query
from agentgraph.stores.loading import load_record

_PAGE = 1000


def prune(backend: Backend, before: float) -> list[str]:
    """Delete the finished runs that last changed `before` that time, and give their ids."""
    deleted: list[str] = []
    kept = 0
    # Newest first, so that a run goes before the one that it builds on.
    while page := backend.runs(
        Query(("done", "cancelled"), limit=_PAGE, offset=kept, updated_before=before)
    ):
        count = len(deleted)
        for info in page:
            with suppress(ConflictError):  # it is in use, or built on
                if info.status == "done" or load_record(backend, info.id).is_finished:
                    backend.delete(info.id)
                    deleted.append(info.id)
        kept += len(page) - (len(deleted) - count)
    return deleted
