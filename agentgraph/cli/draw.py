"""`agentgraph draw`."""

import re
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from agentgraph import Graph, Store
from agentgraph.cli.errors import UsageError
from agentgraph.cli.options import DEFAULT_STORE, StoreOption
from agentgraph.cli.output import say
from agentgraph.cli.pictures import checked_picture
from agentgraph.cli.stores import existing_store, store_or_empty, stored_run
from agentgraph.stores.base import Query, RunInfo
from agentgraph.support.secrets import without_password
from agentgraph.targets.code import is_target, load_code
from agentgraph.targets.target import Origin
from agentgraph.view import Picture, draw_traffic

_RUN_NAME = re.compile(r"last|[0-9a-f]+", re.IGNORECASE)


def draw(
    name: Annotated[
        str,
        Argument(
            metavar="TARGET|RUN",
            help="A graph or agent, as for run; or a run, as for show.",
        ),
    ],
    file: Annotated[
        Path | None,
        Argument(
            metavar="[FILE]",
            callback=checked_picture,
            help="The suffix is the format: .svg, .png, .pdf, .dot, .mmd or, for a run, .html. "
            "By default graph.svg, runs.svg or run.svg.",
        ),
    ] = None,
    with_runs: Annotated[
        bool, Option("--runs", help="Mark the target's graph with its stored runs.")
    ] = False,
    limit: Annotated[
        int, Option(min=1, max=10**9, metavar="N", help="With --runs: how many of the newest.")
    ] = 1000,
    location: StoreOption = DEFAULT_STORE,
) -> None:
    """Draw a graph, one run, or the traffic of many runs."""
    is_run = not is_target(name) and (bool(_RUN_NAME.fullmatch(name)) or _is_key(name, location))
    if is_run and with_runs:
        raise UsageError(f"--runs takes a graph or an agent, and {name} names a run. Leave it out.")
    if is_run:
        picture, default = _run(name, location), "run.svg"
    elif with_runs:
        picture, default = _traffic(name, location, limit), "runs.svg"
    else:
        picture, default = load_code(name, Path.cwd()).subject.draw(), "graph.svg"
    picture.save(file := file or Path(default))
    say(f"Picture: {file}")


def _is_key(name: str, location: str) -> bool:
    with store_or_empty(location) as store:
        return bool(store.backend.runs(Query(key=name, limit=1)))


def _run(name: str, location: str) -> Picture:
    with stored_run(location, name) as (store, info):
        return store.load(info.id).draw()


def _traffic(name: str, location: str, limit: int) -> Picture:
    subject, code, _ = load_code(name, Path.cwd())
    shape = subject.plan.shape
    with existing_store(location) as store:
        # All unnamed agents have one name, so the newest runs may be another's.
        is_shared = not isinstance(subject, Graph) and not subject.is_named
        found = store.runs(graph=shape.name, limit=None if is_shared else limit)
        if is_shared:
            found = list(islice(_runs_of(subject, code, store, found), limit))
        if not found:
            raise UsageError(
                f"There is no run of {shape.name} in {without_password(location)}. "
                "Run it, or leave out --runs."
            )
        records = (store.load(info.id).record for info in found)
        return draw_traffic(shape, records, standings={info.id: info.standing for info in found})


def _runs_of(agent: Any, code: str, store: Store, found: list[RunInfo]) -> Iterator[RunInfo]:
    """Those that the same target ran, and those from Python with the same prompt and tools."""
    deps = agent.setup().deps
    for info in found:
        if origin := Origin.of(info):
            is_its_own = origin.code == code
        else:
            state = store.load(info.id).state
            has_its_tools = state.get("tools") == list(deps.every_tool())
            is_its_own = has_its_tools and state.get("owner", deps.owner) == deps.owner
        if is_its_own:
            yield info
