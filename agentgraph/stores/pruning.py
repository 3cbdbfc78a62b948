"""Deleting old runs that nothing needs."""

import time
from collections import Counter
from collections.abc import Sequence

from agentgraph.errors import ConflictError, StoreError
from agentgraph.journal.events import EffectFinished, EffectStarted
from agentgraph.stores.base import ENDED, Backend, Query, RunInfo, UnreachableError
from agentgraph.stores.following import read_events
from agentgraph.stores.loading import load_record

_PAGE = 1000


def prune(backend: Backend, before: float) -> list[str]:
    """Delete the finished runs that last changed `before` that time, and give their ids."""
    deleted: dict[str, None] = {}
    threads: set[str] = set()
    before, kept = min(before, time.time()), 0
    # Newest first, so that a run goes before the one that it builds on.
    while page := backend.runs(Query(ENDED, limit=_PAGE, offset=kept, updated_before=before)):
        for info in page:
            if info.id in deleted or info.thread in threads:
                continue
            together = [info]
            if info.thread is not None:  # its history is in all of its turns
                threads.add(info.thread)
                together = with_descendants(backend, backend.runs(Query(thread=info.thread)))
            if together and _delete_if_over(backend, together, before):
                deleted |= dict.fromkeys(run.id for run in together)
        kept += sum(info.id not in deleted for info in page)
    return list(deleted)


def with_descendants(backend: Backend, runs: Sequence[RunInfo]) -> list[RunInfo]:
    """`runs`, then all that build on them."""
    family = {info.id: info for info in runs}
    while runs:
        children = backend.runs(Query(parents=[info.id for info in runs]))
        runs = [child for child in children if child.id not in family]
        family |= {child.id: child for child in runs}
    return list(family.values())


def _delete_if_over(backend: Backend, runs: list[RunInfo], before: float) -> bool:
    if not all(info.status in ENDED and info.updated < before for info in runs):
        return False
    if any(info.thread not in (None, runs[0].thread) for info in runs):
        return False  # another thread builds on this one, and goes only as a whole itself
    try:
        if not all(_is_over(backend, info) for info in runs):
            return False
        backend.delete(*(info.id for info in runs), updated_before=before)
    except ConflictError:  # one is in use, or built on
        return False
    except StoreError:
        if backend.runs(Query(ids=[runs[0].id])):
            raise
        return False  # someone else has just deleted it
    return True


def _is_over(backend: Backend, info: RunInfo) -> bool:
    """Whether a run is finished and has no effect in doubt. That is not known of a damaged one."""
    try:
        if info.status == "done" and _all_effects_returned(backend, info.id):
            return True
        record = load_record(backend, info.id)
    except UnreachableError:
        raise
    except StoreError:
        return False
    effects = (effect for step in record.top.every_step() for effect in step.effects)
    return record.is_finished and not any(effect.in_doubt for effect in effects)


def _all_effects_returned(backend: Backend, run_id: str) -> bool:
    """A quick look at a run's own events. Loading it would also read all that it builds on."""
    kinds = Counter(map(type, read_events(backend, run_id, 0)))
    return kinds[EffectStarted] == kinds[EffectFinished]
