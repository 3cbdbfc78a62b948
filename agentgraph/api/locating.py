"""Finding the store of a run that a caller names."""

from __future__ import annotations

from weakref import WeakValueDictionary

from agentgraph.api.run import Run, RunRef, Store
from agentgraph.errors import StoreError

# The default stores, by the ids of their runs. Each lasts as long as a `Run` refers to it.
_default_stores: WeakValueDictionary[str, Store] = WeakValueDictionary()


def locate(run: RunRef, store: Store | None) -> tuple[str, Store]:
    """The id of a run, and the store to look for it in."""
    if isinstance(run, Run):
        return run.id, checked_store(store) or run.store
    if found := checked_store(store) or _default_stores.get(run):
        return run, found
    raise StoreError(
        f"There is no run {run!r} in memory. Pass its store=, or keep its Run in a variable: "
        "without a store, a run lasts as long as that."
    )


def remember(run_id: str, store: Store) -> None:
    """Let a run in memory be found by its id alone."""
    if not store.backend.durable:
        _default_stores[run_id] = store


def checked_store(store: Store | None) -> Store | None:
    """`store`, unless it is something else, such as a path."""
    if store is None or isinstance(store, Store):
        return store
    raise StoreError(f"store= takes a Store, not a {type(store).__name__}. Pass open_store(path).")
