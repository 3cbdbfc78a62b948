"""Deleting runs together with all that builds on them: by id, by tags or by age."""

import time
from collections import Counter, deque
from collections.abc import Callable, Mapping, Sequence
from math import inf, nextafter

from agentgraph.errors import ConflictError, GraphError, StoreError
from agentgraph.journal.events import EffectFinished, EffectStarted, RunStopped
from agentgraph.journal.fold import Record
from agentgraph.stores.base import ENDED, Backend, Query, RunInfo, UnreachableError
from agentgraph.stores.last_turns import forget_turns
from agentgraph.stores.loading import load_record, read_events


def cascade(
    backend: Backend, find: Callable[[], list[RunInfo]], only_ended: bool = False
) -> list[RunInfo]:
    """Delete the runs that `find` gives and all that build on them, at once, and give them."""
    doomed = _family(backend, find())
    while doomed:
        unchanged = None
        if only_ended:
            _refuse_unfinished(backend, doomed)
            unchanged = nextafter(max(run.updated for run in doomed), inf)
        try:
            backend.delete(*(run.id for run in doomed), updated_before=unchanged)
            break
        except ConflictError:
            before, doomed = doomed, _family(backend, find())
            if {run.id for run in doomed} == {run.id for run in before}:
                raise  # or else a turn or a fork came meanwhile
    forget_turns(backend)
    return doomed


def _refuse_unfinished(backend: Backend, runs: Sequence[RunInfo]) -> None:
    """Raise if one of these runs has not ended, or has an effect in doubt."""
    if unfinished := [run for run in runs if run.status not in ENDED]:
        run, others = unfinished[0], len(unfinished) - 1
        more = f", and {others} more are unfinished" if others else ""
        raise ConflictError(
            f"Run {run.id} is {run.standing}{more}, so nothing was erased. "
            "Cancel what is unfinished, or let it end, then erase again."
        )
    for run in runs:
        if name := _call_in_doubt(backend, run):
            raise ConflictError(
                f"Run {run.id} is unfinished, since {name} may or may not have taken place, so "
                "nothing was erased. Find out, delete that run with "
                f"`agentgraph delete {run.id} --cascade` or `store.delete(id, cascade=True)`, "
                "then erase again."
            )


def _family(backend: Backend, runs: Sequence[RunInfo]) -> list[RunInfo]:
    """List `runs`, the later turns of their threads, and all that build on any of them."""
    family: dict[str, RunInfo] = {}
    first_turns: dict[str, float] = {}
    while runs:
        family |= {run.id: run for run in runs}
        later: list[RunInfo] = []
        for run in sorted(runs, key=lambda run: run.turn or 0):
            if run.thread is not None and (turn := run.turn or 0) < first_turns.get(
                run.thread, inf
            ):
                first_turns[run.thread] = turn
                turns = reversed(backend.runs(Query(thread=run.thread)))
                later += [other for other in turns if (other.turn or 0) > turn]
        found = later + backend.runs(Query(parents=[run.id for run in runs]))
        runs = list({run.id: run for run in found if run.id not in family}.values())
    return list(family.values())


def erase(backend: Backend, tags: Mapping[str, str]) -> list[RunInfo]:
    """Delete the runs with these tags as `Store.erase` does, and give them."""
    if not tags:
        raise GraphError('Give the tags of the runs to erase, such as {"customer": "17"}.')
    # The wipe is due even if none is found, since they may have been pruned.
    with backend.erasing(wait=True):
        return cascade(backend, lambda: backend.runs(Query(tags=tags)), only_ended=True)


def prune(backend: Backend, before: float) -> list[RunInfo]:
    """Delete the finished runs that last changed `before` that time, and give them."""
    deleted: dict[str, RunInfo] = {}
    before = min(before, time.time())

    def leaves(ids: Sequence[str] = ()) -> list[RunInfo]:
        return backend.runs(Query(ENDED, updated_before=before, is_leaf=True, ids=ids))

    # Only a run that nothing builds on can be the first to go, so the rest are never read.
    pending = deque(leaves())
    while pending:
        info = pending.popleft()
        if info.id in deleted:
            continue
        together = [info]
        if info.thread is not None:  # its history is in all of its turns
            together = _family(backend, backend.runs(Query(thread=info.thread)))
        if together and _delete_if_over(backend, together, before):
            deleted |= {run.id: run for run in together}
            if parents := {r.parent for r in together if r.parent and r.parent not in deleted}:
                for parent in backend.runs(Query(ids=parents)):
                    pending += [parent] if parent.thread is not None else leaves([parent.id])
    forget_turns(backend)
    return list(deleted.values())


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
        if backend.runs(Query(id=runs[0].id)):
            raise
        return False  # someone else has just deleted it
    return True


def _is_over(backend: Backend, info: RunInfo) -> bool:
    """Whether a run is finished and has no effect in doubt. That is not known of a damaged one."""
    try:
        if info.status == "failed":  # these pile up, and the last event tells of most
            (last,) = read_events(backend, info.id, -1)
            if isinstance(last, RunStopped) and not last.for_good:
                return False
        if info.status == "done" and _all_effects_returned(backend, info.id):
            return True
        record = load_record(backend, info.id)
    except UnreachableError:
        raise
    except StoreError:
        return False
    return record.is_finished and not _first_doubt(record)


def _call_in_doubt(backend: Backend, info: RunInfo) -> str | None:
    """The name of an effect of the run that is in doubt. A damaged run can tell of none."""
    try:
        if not _all_effects_returned(backend, info.id):
            return _first_doubt(load_record(backend, info.id))
    except UnreachableError:
        raise
    except StoreError:
        pass
    return None


def _first_doubt(record: Record) -> str | None:
    return next(
        (e.name for step in record.top.every_step() for e in step.effects if e.in_doubt), None
    )


def _all_effects_returned(backend: Backend, run_id: str) -> bool:
    """Whether each effect has a result. Unlike loading the run, this reads none of its ancestors."""
    kinds = Counter(map(type, read_events(backend, run_id, 0)))
    return kinds[EffectStarted] == kinds[EffectFinished]
