"""`agentgraph replay`, `check` and `check-model`, which try code or a model and change no run."""

import asyncio
from contextlib import AbstractContextManager
from pathlib import PurePath
from typing import Annotated

from typer import Argument, Exit, Option

from agentgraph import DriftError, ReplayError, Store, StoreError
from agentgraph.cli.options import (
    DEFAULT_STORE,
    JsonOption,
    ModelOption,
    RunArgument,
    StoreOption,
    TargetArgument,
    TargetOption,
    store_or_empty,
    stored_run,
)
from agentgraph.cli.output import ExitCode, flattened, print_json, say
from agentgraph.cli.reports import in_its_folder
from agentgraph.journal.usage import Usage, dollars
from agentgraph.stores.base import RunInfo
from agentgraph.targets.target import Origin, Target, load_target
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
    """A run's target, for a replay. That calls no model, so the model's host may have changed."""
    origin = Origin.of(info)
    return in_its_folder(info, code, model or (origin.model_option if origin else None))


def check(
    name: TargetArgument, location: StoreOption = DEFAULT_STORE, as_json: JsonOption = False
) -> None:
    """List the unfinished runs that this code would strand."""
    target = load_target(name)
    with store_or_empty(location) as store:
        unfinished = store.runs(status=("running", "paused", "waiting", "failed", "cancelled"))
        own = [info for info in unfinished if belongs_to(target, info)]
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


def belongs_to(target: Target, info: RunInfo) -> bool:
    """Whether a run is one of the target's."""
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


def check_model(
    name: Annotated[str, Argument(metavar="MODEL", help="Such as anthropic:claude-haiku-4-5.")],
    thinking: Annotated[
        int | None,
        Option(
            min=0,
            metavar="TOKENS",
            help="Have Claude or Gemini think: on a budget, or 0 for freely.",
        ),
    ] = None,
    as_json: JsonOption = False,
) -> None:
    """Send a model about 20 small requests, which your account pays for, and say what works."""
    from agentgraph.cli.model_checks import Metered, model_to_check, run_checks

    model = Metered(model_to_check(name, thinking))
    results = asyncio.run(run_checks(model, shows=not as_json))
    failed = sum(result["outcome"] == "failed" for result in results)
    tokens, cost = sum(model.bill.by_model.values(), Usage()).total_tokens, model.bill.cost
    if as_json:
        spent = {"tokens": tokens, "cost": cost}
        print_json({"model": name, "checks": results, **spent})
    else:
        spent_in_words = f" {counted(tokens, 'token')}, {dollars(cost)}." if tokens else ""
        say(f"{failed} of {counted(len(results), 'check')} failed.{spent_in_words}")
    if failed:
        raise Exit(ExitCode.FAILED)
