"""`agentgraph recover` and `fork`, and how any command takes up a stored run."""

from collections.abc import Callable, Iterator
from contextlib import chdir, contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, NoReturn

from typer import Option

from agentgraph import Store
from agentgraph.cli.advancing import Advancing, Verb
from agentgraph.cli.errors import UsageError
from agentgraph.cli.inputs import parse_json
from agentgraph.cli.options import (
    MaxStepsOption,
    MCPOption,
    RunArgument,
    TargetOption,
    TemporalOption,
)
from agentgraph.cli.output import note
from agentgraph.cli.scheduling import client_for, follow
from agentgraph.cli.stores import command_line, run_to_change
from agentgraph.stores.base import RunInfo
from agentgraph.targets.target import Origin, Target, target_of

if TYPE_CHECKING:
    from agentgraph.distributed import Client

_RECOVERABLE = ("crashed", "failed", "cancelled", "queued")
_FITTING_COMMAND = {
    "running": "cancel",
    "queued": "show",
    "paused": "show",
    "waiting": "show",
    "done": "show",
}


@dataclass(frozen=True, kw_only=True)
class Continuing(Advancing):
    """The options of every command that goes on from a stored run."""

    code: TargetOption = None
    mcp: MCPOption = None

    def require(self, info: RunInfo, *statuses: str, otherwise: str) -> None:
        """Refuse a run in any other status, before its code is loaded."""
        if (status := info.standing) not in statuses:
            command = command_line(self.location, _FITTING_COMMAND.get(status, "recover"), info.id)
            advice = "Wait for it, or stop it with" if status == "running" else "Try"
            raise UsageError(f"Run {info.id} is {status}, so {otherwise}. {advice}: {command}")

    def go_on(self, store: Store, info: RunInfo, verb: Verb, **arguments: Any) -> NoReturn:
        """Call `verb`, a method of `Target`, on the run in this process, and exit."""
        with taken_up(info, self.code, self.model) as found:
            target = found.with_mcp(self.mcp, self.here)
            self.advance(target, partial(verb, target, info.id, store=store, **arguments))

    def hand_over(
        self, store: Store, info: RunInfo, temporal: str, request: Callable[["Client"], None]
    ) -> NoReturn:
        """Make a `request` of the workers, follow the run from there, and exit."""
        if self.mcp is not None:
            raise UsageError("A worker has only the tools in its code, so leave out --mcp.")
        client = client_for(store, temporal, self.code, self.model)
        seen = len(store.load(info.id).events)
        request(client)
        self.conclude(
            follow(client, info.id, seen, self.location), self.here, via=["--temporal", temporal]
        )


@contextmanager
def taken_up(info: RunInfo, code: str | None, model: str | None) -> Iterator[Target]:
    """A stored run's target. Unless `code` names other code, work in the folder where it began."""
    origin, here = Origin.of(info), Path.cwd()
    folder = Path(origin.folder) if origin and code is None else here
    if not folder.is_dir():
        raise UsageError(
            f"Run {info.id} began in {folder}, which is gone. Name its code with --target."
        )
    if origin and Path(origin.folder) != here:
        began = "there" if code is None else f"in {origin.folder}"
        note(f"Working in {folder}. The run began {began}.")
    with chdir(folder):
        yield target_of(info, code, model)


def recover(
    run: RunArgument,
    max_steps: MaxStepsOption = None,
    temporal: TemporalOption = None,
    *,
    options: Continuing,
) -> None:
    """Go on with a run that crashed, failed or was cancelled."""
    with run_to_change(options.location, run) as (store, info):
        options.require(info, *_RECOVERABLE, otherwise="there is nothing to recover")
        if temporal is None:
            options.go_on(store, info, Target.recover, max_steps=max_steps)
        options.hand_over(store, info, temporal, lambda c: c.recover(info.id, max_steps=max_steps))


def fork(
    run: RunArgument,
    at: Annotated[
        int, Option(metavar="STEP", help="The step to begin with, as `show` numbers them.")
    ],
    settings: Annotated[
        list[str] | None,
        Option("--set", metavar="FIELD=JSON", help="Change a field of the state. Repeatable."),
    ] = None,
    *,
    options: Continuing,
) -> None:
    """Start a new run from a step of another."""
    changes = dict(map(_change, settings or ()))
    with run_to_change(options.location, run) as (store, info):
        options.go_on(store, info, Target.fork, at=at, changes=changes)


def _change(setting: str) -> tuple[str, Any]:
    field, _, text = setting.partition("=")
    try:
        return field.strip(), parse_json(text)
    except ValueError:
        raise UsageError(
            f"--set takes FIELD=JSON, not {setting!r}. "
            """Text needs its quotes, as in --set 'name="Ada"'."""
        ) from None
