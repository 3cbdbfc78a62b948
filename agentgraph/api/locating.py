"""Finding the store and the id of a run that a caller names."""

from __future__ import annotations

from weakref import WeakKeyDictionary, WeakValueDictionary

from agentgraph.api.keys import ids_for
from agentgraph.api.run import Run, RunRef
from agentgraph.api.store import Store, open_store
from agentgraph.errors import StoreError
from agentgraph.graph.plan import Plan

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
    """The id of the graph's run with this key, if it has one, and else `run` as an id."""
    if isinstance(run, Run):
        return run.id
    return next((id for id in ids_for(plan, run) if id in store), run)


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
