"""`agentgraph export`."""

from pathlib import Path
from typing import Annotated

from typer import Argument

from agentgraph.cli.errors import UsageError
from agentgraph.cli.options import DEFAULT_STORE, JsonOption, RunArgument, StoreOption
from agentgraph.cli.output import print_json, say
from agentgraph.cli.stores import stored_run


def export(
    run: RunArgument,
    file: Annotated[
        Path | None, Argument(metavar="FILE", help="Where to write it; by default ID.jsonl.")
    ] = None,
    location: StoreOption = DEFAULT_STORE,
    as_json: JsonOption = False,
) -> None:
    """Write a run to a JSON Lines file."""
    with stored_run(location, run) as (store, info):
        file = file or Path(f"{info.id}.jsonl")
        if file.resolve() == Path(store.backend.name):
            raise UsageError(f"{file} is the store itself. Export to another file.")
        store.export(info.id, file)
    if as_json:
        print_json({"id": info.id, "file": str(file)})
    else:
        say(f"Exported run {info.id} to {file}")
