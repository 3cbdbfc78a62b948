"""`agentgraph cancel`, `import`, `delete` and `prune`. None of them loads any code."""

import time
from collections.abc import Iterable
from datetime import UTC, datetime
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from agentgraph import load_run, open_store
from agentgraph.cli.errors import UsageError
from agentgraph.cli.inputs import read_duration
from agentgraph.cli.options import (
    DEFAULT_STORE,
    JsonOption,
    RunArgument,
    StoreOption,
    TemporalOption,
)
from agentgraph.cli.output import flattened, print_json, say
from agentgraph.cli.pictures import default_picture
from agentgraph.cli.scheduling import client_for
from agentgraph.cli.stores import existing_store, run_to_change
from agentgraph.cli.summaries import run_json
from agentgraph.stores.base import Query, RunInfo
from agentgraph.targets.target import Origin
from agentgraph.view.wording import counted


def cancel(
    run: RunArgument,
    location: StoreOption = DEFAULT_STORE,
    temporal: TemporalOption = None,
    as_json: JsonOption = False,
) -> None:
    """Cancel a run, even one that another process has."""
    with run_to_change(location, run) as (store, info):
        cancelled = (store if temporal is None else client_for(store, temporal)).cancel(info.id)
    if as_json:
        print_json(run_json(cancelled, cancelled.status))
    elif cancelled.status == "running":
        say(f"Asked run {info.id} to stop. It will, before its next effect or step.")
    else:
        say(f"Run {info.id} is {cancelled.status}.")


def import_run(
    file: Annotated[Path, Argument(metavar="FILE", help="A file that `export` wrote.")],
    location: StoreOption = DEFAULT_STORE,
    as_json: JsonOption = False,
) -> None:
    """Add an exported run to the store."""
    load_run(file)  # so that a bad file makes no store
    with open_store(location) as store:
        run = store.import_run(file)
        info = store.find(run.id)
    if as_json:
        print_json(run_json(run, info.standing))
    else:
        say(flattened(f"Imported run {run.id} of {info.graph}, which is {info.standing}."))


def delete(
    run: RunArgument,
    cascade: Annotated[
        bool, Option("--cascade", help="Also delete its forks and the later turns of its chat.")
    ] = False,
    location: StoreOption = DEFAULT_STORE,
    as_json: JsonOption = False,
) -> None:
    """Delete a run and its picture."""
    with run_to_change(location, run) as (store, info):
        if not cascade and (children := store.runs(parent=info.id, limit=1)):
            raise UsageError(
                f"Run {children[0].id} builds on run {info.id}. Delete it first, or add --cascade."
            )
        family = [info]
        for parent in family:
            family += store.runs(parent=parent.id)
        deleted = store.delete(info.id, cascade=cascade)
    _remove_pictures(family)
    if as_json:
        print_json({"deleted": deleted})
    else:
        say("\n".join(f"Deleted run {run_id}" for run_id in deleted))


def prune(
    older_than: Annotated[
        str, Option(metavar="AGE", help="How long ago a run last changed, such as 30d or 12h.")
    ],
    location: StoreOption = DEFAULT_STORE,
    as_json: JsonOption = False,
) -> None:
    """Delete old finished runs, but none that a kept run builds on."""
    before = max(time.time() - read_duration(older_than).total_seconds(), 0)
    with existing_store(location) as store:
        old = {info.id: info for info in store.backend.runs(Query(updated_before=before))}
        deleted = store.prune(older_than=datetime.fromtimestamp(before, UTC))
    _remove_pictures(old[id] for id in deleted if id in old)
    if as_json:
        print_json({"deleted": deleted})
    else:
        say(f"Deleted {counted(len(deleted), 'run')}.")


def _remove_pictures(deleted: Iterable[RunInfo]) -> None:
    here = (
        Path.cwd()
    )  # a run that workers had, or that went on with --target, left its picture here
    for info in deleted:
        origin = Origin.of(info)
        for folder in {here, Path(origin.folder) if origin else here}:
            default_picture(folder, info.id).unlink(missing_ok=True)
