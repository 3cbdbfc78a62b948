"""`agentgraph export`."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from agentgraph.cli.errors import UsageError
from agentgraph.cli.options import DEFAULT_STORE, JsonOption, RunArgument, StoreOption, TargetOption
from agentgraph.cli.output import print_json, say
from agentgraph.cli.replay import offline
from agentgraph.cli.stores import stored_run


def export(
    run: RunArgument,
    file: Annotated[
        Path | None, Argument(metavar="FILE", help="Where to write it; by default ID.jsonl.")
    ] = None,
    tests: Annotated[
        Path | None,
        Option("--pytest", metavar="DIR", help="Write it there, with a test that replays it."),
    ] = None,
    step: Annotated[
        int | None, Option(metavar="N", help="With --pytest, test only the node of this step.")
    ] = None,
    code: TargetOption = None,
    location: StoreOption = DEFAULT_STORE,
    as_json: JsonOption = False,
) -> None:
    """Write a run to a JSON Lines file, or as a test."""
    if tests and file:
        raise UsageError("--pytest names the files itself. Leave out FILE.")
    if not tests and (step is not None or code):
        raise UsageError("--step and --target are for a test. Add --pytest DIR.")
    test = None
    with stored_run(location, run) as (store, info):
        if tests:
            from agentgraph.testing.export import write_test

            folder = tests.expanduser().absolute()  # before the run's own folder is entered
            with offline(info, code) as target:
                written = write_test(target, store.load(info.id), folder, step)
            test, file = (tests / path.name for path in written)
        else:
            file = file or Path(f"{info.id}.jsonl")
            if file.resolve() == Path(store.backend.name):
                raise UsageError(f"{file} is the store itself. Export to another file.")
            store.export(info.id, file)
    if as_json:
        print_json({"id": info.id, "file": str(file)} | ({"test": str(test)} if test else {}))
    else:
        say(f"Exported run {info.id} to {file}" + (f", with the test {test}" if test else ""))
