"""Opening the store that a command names, without making one by accident."""

import os
import shlex
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from agentgraph import Store, open_store
from agentgraph.cli.errors import UsageError
from agentgraph.cli.options import DEFAULT_STORE, STORE_VARIABLE
from agentgraph.stores.base import RunInfo
from agentgraph.support.secrets import without_password


def _is_missing(location: str) -> bool:
    """Whether opening `location` would make a new store on disk."""
    path = Path(location).expanduser()
    is_path = location != ":memory:" and "://" not in location
    return is_path and (not path.exists() or (path.is_file() and not path.stat().st_size))


def existing_store(location: str) -> Store:
    """The store at `location`, for a command that has no use for an empty one."""
    if _is_missing(location):
        raise UsageError(
            f"There is no store at {location}. Start a run here, or name a store with --store."
        )
    return open_store(location)


def store_or_empty(location: str) -> Store:
    """The store at `location`. The default one counts as empty until a run makes it."""
    is_unused = location == DEFAULT_STORE and _is_missing(location)
    return open_store() if is_unused else existing_store(location)


@contextmanager
def stored_run(location: str, name: str) -> Iterator[tuple[Store, RunInfo]]:
    """An existing store, and the run in it that an id, the start of one, or `last` stands for."""
    with existing_store(location) as store:
        yield store, store.find(name)


@contextmanager
def run_to_change(location: str, name: str) -> Iterator[tuple[Store, RunInfo]]:
    """`stored_run`, where a mistyped key such as 35 must not pass for the start of another's id."""
    with stored_run(location, name) as (store, info):
        if info.key is not None:
            require_whole_id(name, info)
        yield store, info


def require_whole_id(name: str, info: RunInfo) -> None:
    """Refuse a `name` that found its run as the start of an id."""
    if name != info.key and name.strip().lower() not in (info.id, "last"):
        raise UsageError(f"No run has the key {name!r}. For run {info.id}, give all of its id.")


def command_line(location: str, *words: str) -> str:
    """A command to paste into a shell, for the store at `location`."""
    shown = without_password(location)
    is_implied = location == (os.environ.get(STORE_VARIABLE) or DEFAULT_STORE)
    # A URL without its password may not work, so leave it to the variable that has all of it.
    is_left_out = is_implied and (location == DEFAULT_STORE or shown != location)
    store = [] if is_left_out else ["--store", shown]
    return shlex.join(["agentgraph", *words, *store])
