"""`agentgraph replay`."""

from contextlib import AbstractContextManager

from typer import Exit

from agentgraph import ReplayError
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
from agentgraph.cli.output import print_json, say
from agentgraph.cli.stores import stored_run
from agentgraph.stores.base import RunInfo
from agentgraph.targets.target import Origin, Target
from agentgraph.view.wording import counted


def replay(
    run: RunArgument,
    code: TargetOption = None,
    model: ModelOption = None,
    location: StoreOption = DEFAULT_STORE,
    as_json: JsonOption = False,
) -> None:
    """Run today's code on a run's recorded effects and answers."""
    with stored_run(location, run) as (store, info), offline(info, code, model) as target:
        try:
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


def offline(
    info: RunInfo, code: str | None, model: str | None = None
) -> AbstractContextManager[Target]:
    """The run's target. Its model is never called, so it may well be at another host by now."""
    origin = Origin.of(info)
    return taken_up(info, code, model or (origin.model_option if origin else None))
