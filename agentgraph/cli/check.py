"""`agentgraph check`: would this code strand a stored run?"""

from pathlib import PurePath

from typer import Exit

from agentgraph import DriftError, Store, StoreError
from agentgraph.cli.errors import ExitCode
from agentgraph.cli.options import DEFAULT_STORE, JsonOption, StoreOption, TargetArgument
from agentgraph.cli.output import flattened, print_json, say
from agentgraph.cli.stores import store_or_empty
from agentgraph.stores.base import RunInfo
from agentgraph.targets.target import Origin, Target, load_target
from agentgraph.view.wording import counted


def check(
    name: TargetArgument, location: StoreOption = DEFAULT_STORE, as_json: JsonOption = False
) -> None:
    """List the unfinished runs that this code would strand."""
    target = load_target(name)
    with store_or_empty(location) as store:
        unfinished = store.runs(status=("running", "paused", "waiting", "failed", "cancelled"))
        own = [info for info in unfinished if _belongs_to(target, info)]
        stranded = [(info, why) for info in own if (why := _obstacle(target, store, info))]
    passed_over = len(unfinished) - len(own)
    if as_json:
        listed = [{"id": i.id, "status": i.standing, "reason": why} for i, why in stranded]
        counts = {"checked": len(own), "passed_over": passed_over}
        print_json({"graph": target.name, **counts, "stranded": listed})
    else:
        for info, why in stranded:
            say(flattened(f"Stranded ({info.standing}): {why}"))
        say(
            f"{target.name} builds. It would strand {len(stranded)} of its "
            f"{counted(len(own), 'unfinished run')}. "
            f"Passed over {counted(passed_over, 'unfinished run')} of other graphs."
        )
    if stranded:
        raise Exit(ExitCode.FAILED)


def _belongs_to(target: Target, info: RunInfo) -> bool:
    origin = Origin.of(info)
    if origin and origin.code == target.origin.code:
        return True
    if origin and target.agent and target.name == type(target.agent).__name__:
        # All unnamed agents share a name, so it takes their module to tell them apart.
        return info.graph == target.name and _module(origin) == _module(target.origin)
    return info.graph == target.name


def _module(origin: Origin) -> str:
    """The last part of a target's module name, which is the same in another checkout."""
    source = origin.code.rpartition(":")[0] or origin.code
    return PurePath(source).name.removesuffix(".py").rpartition(".")[2]


def _obstacle(target: Target, store: Store, info: RunInfo) -> str | None:
    """What keeps a run from going on under the target's code."""
    try:
        # Someone gave this one up. One that Ctrl-C stopped has an error, and still counts.
        if info.status == "cancelled" and store.load(info.id).error is None:
            return None
        target.load(info.id, store=store)
    except (DriftError, StoreError) as error:
        return str(error)
    return None
