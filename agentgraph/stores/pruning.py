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
        return all(map(can_go, backend.runs(Query(thread=thread))))

    def can_go(info: RunInfo) -> bool:
        forks = (child for child in backend.runs(Query(parent=info.id)) if child.thread is None)
        return (
            info.updated < before
            and not info.owned
            and is_finished(info)
            and all(map(can_go, forks))
        )

    def is_finished(info: RunInfo) -> bool:
        if info.status not in ("failed", "cancelled"):
            return info.status == "done"
        return load_record(backend, info.id).is_finished

    def delete(id: str, with_forks: bool) -> None:
        for fork in backend.runs(Query(parent=id)) if with_forks else ():
            delete(fork.id, with_forks)
        backend.delete(id)
        deleted.append(id)

    # Newest first, so that a run goes before the one that it builds on.
    while page := backend.runs(
        Query(("done", "failed", "cancelled"), limit=_PAGE, offset=kept, updated_before=before)
    ):
        count = len(deleted)
        for info in page:
            with suppress(ConflictError):  # it is in use, or built on
                if is_over(info.thread) if info.thread else is_finished(info):
                    delete(info.id, with_forks=bool(info.thread))
        kept += len(page) - (len(deleted) - count)
    return deleted
