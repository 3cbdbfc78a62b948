"""Deleting old runs that nothing needs."""

from contextlib import suppress
from functools import cache

from agentgraph.errors import ConflictError
from agentgraph.stores.base import Backend, Query, RunInfo
from agentgraph.stores.loading import load_record

_PAGE = 1000


def prune(backend: Backend, before: float) -> list[str]:
    """Delete the finished runs that last changed `before` that time, and give their ids."""
    deleted: list[str] = []
    kept = 0

    @cache
    def is_over(thread: str) -> bool:
        """A thread's history is in all of its turns, so it goes whole or not at all."""
        turns = backend.runs(Query(thread=thread))
        return all(turn.updated < before and is_finished(turn) for turn in turns)

    def is_finished(info: RunInfo) -> bool:
        if info.status not in ("failed", "cancelled"):
            return info.status == "done"
        return load_record(backend, info.id).is_finished

    # Newest first, so that a run goes before the one that it builds on.
    while page := backend.runs(
        Query(("done", "failed", "cancelled"), limit=_PAGE, offset=kept, updated_before=before)
    ):
        count = len(deleted)
        for info in page:
            with suppress(ConflictError):  # it is in use, or built on
                if is_over(info.thread) if info.thread else is_finished(info):
                    backend.delete(info.id)
                    deleted.append(info.id)
        kept += len(page) - (len(deleted) - count)
    return deleted
