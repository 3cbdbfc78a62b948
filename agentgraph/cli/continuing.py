"""`agentgraph recover` and `fork`, and how any command takes up a stored run."""

from collections.abc import Callable, Iterator
from contextlib import chdir, contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, NoReturn

from typer import Exit, Option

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
from agentgraph.cli.output import note, print_json, say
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


@dataclass(frozen=True, kw_only=True)
class Requesting(Continuing):
    """The options of every command whose request either this process or a worker can carry out."""

    temporal: TemporalOption = None
    detach: Annotated[
        bool, Option("--detach", help="Only store it, and leave the run to workers.")
    ] = False

    def request(
        self,
        store: Store,
        info: RunInfo,
        here: Verb,
        of_workers: Callable[["Client"], None],
        what: str,
    ) -> NoReturn:
        """Carry out a request `here`, or make it `of_workers`, and exit."""
        if self.temporal is None and not self.detach:
            if info.scheduled and self.code is None:  # their deps may differ from its target's
                raise UsageError(
                    f"Run {info.id} belongs to workers, which have its code and deps. Add --detach "
                    "or --temporal ADDRESS to leave it to them, or --target to go on here."
                )
            self.go_on(store, info, here)
        if self.mcp is not None:
            raise UsageError("A worker has only the tools in its code, so leave out --mcp.")
        client = client_for(store, self.temporal, self.code, self.model)
        seen = 0 if self.detach else len(store.load(info.id).events)
        of_workers(client)
        if self.temporal and not self.detach:
            outcome = follow(client, info.id, seen, self.location)
            self.conclude(outcome, self.here, via=["--temporal", self.temporal])
        if self.as_json:
            print_json({"id": info.id})
        else:
            say(f"Stored the {what} for run {info.id}.")
        raise Exit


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
    *,
    options: Requesting,
) -> None:
    """Go on with a run that crashed, failed or was cancelled."""
    with run_to_change(options.location, run) as (store, info):
        options.require(info, *_RECOVERABLE, otherwise="there is nothing to recover")
        here = partial(Target.recover, max_steps=max_steps)
        options.request(
            store,
            info,
            here,
            lambda client: client.recover(info.id, max_steps=max_steps),
            "request",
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
