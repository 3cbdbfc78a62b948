"""`agentgraph cancel`, `import`, `delete` and `prune`. None of them loads any code."""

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
from agentgraph.cli.output import one_line, print_json, say
from agentgraph.cli.pictures import default_picture
from agentgraph.cli.scheduling import client_for
from agentgraph.cli.stores import existing_store, stored_run
from agentgraph.cli.summaries import run_json
from agentgraph.targets.target import Origin
from agentgraph.view.wording import counted


def cancel(
    run: RunArgument,
    location: StoreOption = DEFAULT_STORE,
    temporal: TemporalOption = None,
    as_json: JsonOption = False,
) -> None:
    """Cancel a run, even one that another process has."""
    with stored_run(location, run) as (store, info):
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
        say(one_line(f"Imported run {run.id} of {info.graph}, which is {info.standing}."))


def delete(
    run: RunArgument,
    cascade: Annotated[
        bool, Option("--cascade", help="Also delete its forks and the later turns of its chat.")
    ] = False,
    location: StoreOption = DEFAULT_STORE,
    as_json: JsonOption = False,
) -> None:
    """Delete a run and its picture."""
    with stored_run(location, run) as (store, info):
        if not cascade and (children := store.runs(parent=info.id, limit=1)):
            raise UsageError(
                f"Run {children[0].id} builds on run {info.id}. Delete it first, or add --cascade."
            )
        family = [info]
        for parent in family:
            family += store.runs(parent=parent.id)
        deleted = store.delete(info.id, cascade=cascade)
    for member in family:
        origin = Origin.of(member)
        # A run that workers had, or that went on with --target, left its picture where the user was.
        for folder in (Path.cwd(), *([Path(origin.folder)] if origin else [])):
            default_picture(folder, member.id).unlink(missing_ok=True)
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
    age = read_duration(older_than)
    with existing_store(location) as store:
        deleted = store.prune(older_than=age)
    for id in deleted:
        default_picture(Path.cwd(), id).unlink(missing_ok=True)
    if as_json:
        print_json({"deleted": deleted})
    else:
        say(f"Deleted {counted(len(deleted), 'run')}.")
