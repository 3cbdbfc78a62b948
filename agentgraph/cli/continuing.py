"""`agentgraph recover` and `fork`, and how any command takes up a stored run."""

from collections.abc import Iterator
from contextlib import chdir, contextmanager
from pathlib import Path
from typing import Annotated, Any

from typer import Option

from agentgraph.cli.advancing import Presentation
from agentgraph.cli.errors import UsageError
from agentgraph.cli.inputs import parse_json
from agentgraph.cli.options import (
    DEFAULT_STORE,
    DrawOption,
    JsonOption,
    MaxStepsOption,
    ModelOption,
    RunArgument,
    StoreOption,
    TargetOption,
    TemporalOption,
)
from agentgraph.cli.output import note, stdout_reserved
from agentgraph.cli.scheduling import client_for, follow
from agentgraph.cli.stores import command_line, stored_run
from agentgraph.cli.summaries import status_of
from agentgraph.stores.base import RunInfo
from agentgraph.targets import Origin, Target, target_of

_FITTING_COMMAND = {"running": "cancel", "queued": "show", "paused": "show", "done": "show"}


@contextmanager
def taken_up(
    info: RunInfo, code: str | None, model: str | None, as_json: bool = False
) -> Iterator[Target]:
    """A stored run's target. Unless `code` names other code, work in the folder where it began."""
    origin, here = Origin.of(info), Path.cwd()
    folder = Path(origin.folder) if origin and code is None else here
    if not folder.is_dir():
        raise UsageError(
            f"Run {info.id} began in {folder}, which is gone. Name its code with --target."
        )
    if origin and Path(origin.folder) != here:
        note(
            f"Working in {folder}. The run began {'there' if code is None else 'in ' + origin.folder}."
        )
    with chdir(folder):
        with stdout_reserved(as_json):
            target = target_of(info, code, model)
        yield target


def require_status(info: RunInfo, location: str, *allowed: str, otherwise: str) -> None:
    """Refuse a run in any other status, before its code is loaded."""
    if (status := status_of(info)) not in allowed:
        command = command_line(location, _FITTING_COMMAND.get(status, "recover"), info.id)
        advice = "Wait for it, or stop it with" if status == "running" else "Try"
        raise UsageError(f"Run {info.id} is {status}, so {otherwise}. {advice}: {command}")


def recover(
    run: RunArgument,
    max_steps: MaxStepsOption = None,
    code: TargetOption = None,
    model: ModelOption = None,
    location: StoreOption = DEFAULT_STORE,
    temporal: TemporalOption = None,
    picture: DrawOption = None,
    as_json: JsonOption = False,
) -> None:
    """Go on with a run that crashed, failed or was cancelled."""
    presentation = Presentation(location, picture, as_json, temporal)
    with stored_run(location, run) as (store, info):
        require_status(
            info,
            location,
            "crashed",
            "failed",
            "cancelled",
            "queued",
            otherwise="there is nothing to recover",
        )
        if temporal is not None:
            client, seen = client_for(store, temporal, code, model), len(store.load(info.id).events)
            client.recover(info.id, max_steps=max_steps)
            follow(presentation, client, info.id, seen)
        with taken_up(info, code, model, as_json) as target:
            presentation.advance(
                target,
                lambda listen: target.recover(
                    info.id, store=store, max_steps=max_steps, on_event=listen
                ),
            )


def fork(
    run: RunArgument,
    at: Annotated[
        int, Option(metavar="STEP", help="The step to begin with, as `show` numbers them.")
    ],
    settings: Annotated[
        list[str] | None,
        Option("--set", metavar="FIELD=JSON", help="Change a field of the state. Repeatable."),
    ] = None,
    code: TargetOption = None,
    model: ModelOption = None,
    location: StoreOption = DEFAULT_STORE,
    picture: DrawOption = None,
    as_json: JsonOption = False,
) -> None:
    """Start a new run from a step of another."""
    presentation = Presentation(location, picture, as_json)
    changes = dict(map(_change, settings or ()))
    with stored_run(location, run) as (store, info), taken_up(info, code, model, as_json) as target:
        presentation.advance(
            target,
            lambda listen: target.fork(
                info.id, at=at, changes=changes, store=store, on_event=listen
            ),
        )


def _change(setting: str) -> tuple[str, Any]:
    field, _, text = setting.partition("=")
    try:
        return field.strip(), parse_json(text)
    except ValueError:
        raise UsageError(
            f"--set takes FIELD=JSON, not {setting!r}. "
            """Text needs its quotes, as in --set 'name="Ada"'."""
        ) from None
