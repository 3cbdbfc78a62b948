"""Finding the run that a caller names by its id or key, and the store that it is in."""

from __future__ import annotations

import hashlib
from typing import Any
from weakref import WeakKeyDictionary, WeakValueDictionary

from agentgraph.api.run import Run, RunRef
from agentgraph.api.store import Store, open_store
from agentgraph.engine.drift import carry_over
from agentgraph.errors import ConflictError, StoreError
from agentgraph.graph.plan import Plan
from agentgraph.journal.fold import Record
from agentgraph.stores.base import Query

# The default stores, by the ids of their runs. Each lasts as long as a `Run` refers to it.
_default_stores: WeakValueDictionary[str, Store] = WeakValueDictionary()
# A key is a promise about later calls, so a graph keeps its keyed runs for as long as it exists.
_keyed_stores: WeakKeyDictionary[Plan, Store] = WeakKeyDictionary()


def store_of(plan: Plan, run: RunRef, store: Store | None) -> Store:
    """The store to look for a run in."""
    if isinstance(run, Run):
        return checked_store(store) or run.store
    if not isinstance(run, str):
        raise StoreError(f"A run is named by its id or key, not by a {type(run).__name__}.")
    if given := checked_store(store):
        return given
    ids, own = ids_for(plan, run), _keyed_stores.get(plan)
    if found := (own if own and ids[0] in own else in_memory(*ids, run)):
        return found
    raise StoreError(
        f"There is no run {run!r} in memory. Pass its store=, or keep its Run in a variable: "
        "without a store, a run lasts as long as that."
    )


def id_of(plan: Plan, run: RunRef, store: Store) -> str:
    """The id of the graph's run with this key, unless `run` is the id of one of its runs."""
    if isinstance(run, Run):
        return run.id
    keyed = first_stored(ids_for(plan, run), store)
    return keyed if keyed and not store.backend.runs(Query(id=run, graphs=_names(plan))) else run


def first_stored(ids: list[str], store: Store) -> str | None:
    """The first of a key's `ids` that has a run."""
    return next((id for id in ids if store.backend.runs(Query(id=id))), None)


def in_memory(*ids: str) -> Store | None:
    """The store of a run that was given none."""
    return next(filter(None, map(_default_stores.get, ids)), None)


def default_store(plan: Plan, ids: list[str]) -> Store:
    """The store for a run that is given none: a new one, or the graph's own if it has a key.

    `ids` are those of its key. All but the first belong to the graph's earlier names.
    """
    if not ids:
        return open_store()
    return in_memory(*ids[1:]) or _keyed_stores.setdefault(plan, open_store())


def remember(run_id: str, store: Store) -> None:
    """Let a run in memory be found by its id alone."""
    if not store.durable:
        _default_stores[run_id] = store


def checked_store(store: Store | None) -> Store | None:
    """`store`, unless it is something else, such as a path."""
    if store is None or isinstance(store, Store):
        return store
    raise StoreError(f"store= takes a Store, not a {type(store).__name__}. Pass open_store(path).")


def ids_for(plan: Plan, key: str) -> list[str]:
    """The id that a key fixes, then those that it fixed under the graph's earlier names."""
    seeds = (f"{name}\0{key}".encode(errors="surrogatepass") for name in _names(plan))
    return [hashlib.sha256(seed).hexdigest()[:16] for seed in seeds]


def _names(plan: Plan) -> list[str]:
    return [plan.shape.name, *(m.renamed_from for m in plan.migrations if m.renamed_from)]


def refuse_other_input(plan: Plan, record: Record, given: Any, tags: dict[str, str] | None) -> None:
    """Raise unless the run that has a key was started with the state `given`, and with any `tags`."""
    first = record.after(1).top
    then, _, _ = carry_over(plan, first.shape, first.state, record.id, first.details)
    now, _ = plan.drafts.adopt(given)
    names = now.differs_as_input(
        then, given.keys() if isinstance(given, dict) else given.model_fields_set
    )
    differing = [*names, *(["tags"] if tags is not None and tags != record.start.tags else [])]
    if differing:
        raise ConflictError(
            f"This key belongs to run {record.id}, which was started with other values for: "
            f"{', '.join(differing)}. Give the same input, or another key."
        )
