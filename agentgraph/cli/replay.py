"""`agentgraph replay`, and the tests that `export --pytest` writes."""

from contextlib import AbstractContextManager
from pathlib import Path

from typer import Exit

from agentgraph import ReplayError, Store
from agentgraph.cli.continuing import taken_up
from agentgraph.cli.errors import ExitCode
from agentgraph.cli.options import (
    DEFAULT_STORE,
    JsonOption,
    ModelOption,
    RunArgument,
    StoreOption,
    TargetOption,
)
from agentgraph.cli.output import print_json, say, stdout_reserved
from agentgraph.cli.stores import stored_run
from agentgraph.stores.base import RunInfo
from agentgraph.targets import Origin, Target
from agentgraph.view.wording import counted


def replay(
    run: RunArgument,
    code: TargetOption = None,
    model: ModelOption = None,
    location: StoreOption = DEFAULT_STORE,
    as_json: JsonOption = False,
) -> None:
    """Run today's code on a run's recorded effects and answers."""
    with stored_run(location, run) as (store, info), _offline(info, code, model, as_json) as target:
        try:
            with stdout_reserved(as_json):
                again = target.replay(store.load(info.id))
        except ReplayError as error:
            if as_json:
                where = {"step": error.step, "node": error.node, "diff": error.diff}
                print_json({"id": info.id, "divergence": {"message": str(error), **where}})
            else:
                say(str(error))
            raise Exit(ExitCode.FAILED) from None
    if as_json:
        print_json({"id": info.id, "divergence": None})
    else:
        steps = counted(len(again.steps), "step")
        say(f"Run {info.id} replays as recorded: {again.status} after {steps}.")


def export_test(
    store: Store, info: RunInfo, folder: Path, step: int | None, code: str | None, as_json: bool
) -> None:
    """Write a test of a stored run, or of one of its steps, into `folder`."""
    from agentgraph.testing.export import write_test

    absolute = folder.expanduser().absolute()
    with _offline(info, code, None, as_json) as target:
        test, journal = (
            folder / path.name for path in write_test(target, store.load(info.id), absolute, step)
        )
    if as_json:
        print_json({"id": info.id, "file": str(journal), "test": str(test)})
    else:
        say(f"Exported run {info.id} to {journal}, with the test {test}")


def _offline(
    info: RunInfo, code: str | None, model: str | None, as_json: bool
) -> AbstractContextManager[Target]:
    """The run's target. Its model is never called, so it may well be at another host by now."""
    origin = Origin.of(info)
    return taken_up(info, code, model or (origin.model_option if origin else None), as_json)
