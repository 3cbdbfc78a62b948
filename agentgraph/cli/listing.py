"""`agentgraph runs` and `show`."""

from dataclasses import asdict
from datetime import datetime
from enum import StrEnum
from typing import Annotated, Any, get_args

from typer import Option

from agentgraph.api.store import checked_tags
from agentgraph.cli.inputs import read_tags
from agentgraph.cli.options import DEFAULT_STORE, JsonOption, RunArgument, StoreOption
from agentgraph.cli.output import flattened, note, print_json, readable_json, say
from agentgraph.cli.stores import store_or_empty, stored_run
from agentgraph.cli.summaries import offer_next_moves, question_json, run_json
from agentgraph.journal.events import Status
from agentgraph.journal.steps import Step
from agentgraph.stores.base import Query, RunInfo, searchable
from agentgraph.stores.live_status import runs_standing
from agentgraph.support.text import shorten, visible
from agentgraph.targets.target import Origin
from agentgraph.view import step_table
from agentgraph.view.text import error_json, why_it_failed

ListedStatus = StrEnum("ListedStatus", [*get_args(Status), "crashed", "queued"])  # type: ignore[misc]
_MOST = 10**9  # so that a page's offset fits the store's integers


def runs(
    statuses: Annotated[
        list[ListedStatus] | None, Option("--status", help="Only runs in this status. Repeatable.")
    ] = None,
    graph: Annotated[str | None, Option(metavar="NAME", help="Only runs of this graph.")] = None,
    tags: Annotated[
        list[str] | None,
        Option("--tag", metavar="NAME=VALUE", help="Only runs with this tag. Repeatable."),
    ] = None,
    thread: Annotated[
        str | None, Option(metavar="ID", help="Only the turns of this thread.")
    ] = None,
    search: Annotated[
        str,
        Option(
            metavar="TEXT",
            help="Only runs with this in their input, output, error, key, tags or thread.",
        ),
    ] = "",
    limit: Annotated[int, Option(min=1, max=_MOST, metavar="N", help="Runs on a page.")] = 20,
    page: Annotated[int, Option(min=1, max=_MOST, metavar="N", help="Which page.")] = 1,
    location: StoreOption = DEFAULT_STORE,
    as_json: JsonOption = False,
) -> None:
    """List stored runs, newest first."""
    wanted = {status.value for status in statuses or ()}
    query = Query(
        graph=graph,
        tags=checked_tags(read_tags(tags) or {}),
        thread=thread,
        search=searchable(search),
        limit=limit + 1,
        offset=(page - 1) * limit,
    )
    with store_or_empty(location) as store:
        found = runs_standing(store.backend, wanted, query)
    if as_json:
        print_json([_info_json(info) for info in found[:limit]])
    elif found:
        say(_table(found[:limit]))
    else:
        note(
            "No runs match."
            if wanted or graph or tags or thread or search or page > 1
            else "There are no runs yet."
        )
    if len(found) > limit:
        note(f"There are more: add --page {page + 1}")


def _info_json(info: RunInfo) -> dict[str, Any]:
    origin = Origin.of(info)
    fields = asdict(info) | {"status": info.standing, "target": origin and origin.code}
    del fields["owned"], fields["scheduled"]
    return fields


def _table(found: list[RunInfo]) -> str:
    from rich.cells import cell_len  # its tables take half a millisecond for each row

    rows = [_row(info) for info in found]
    columns = []
    for name in rows[0]:
        cells = [shorten(visible(flattened(row[name]).replace("\t", " ")), 48) for row in rows]
        if any(cells) or name == "AT":
            width = max(map(cell_len, cells := [name, *cells]))
            pad = str.rjust if name in ("STEPS", "TOKENS") else str.ljust
            columns.append([pad(cell, width + len(cell) - cell_len(cell)) for cell in cells])
    return "\n".join("  ".join(line).rstrip() for line in zip(*columns, strict=True))


def _row(info: RunInfo) -> dict[str, str]:
    return {
        "RUN": info.id,
        "GRAPH": info.graph,
        "STATUS": info.standing,
        "AT": info.node or "",
        "STEPS": str(info.steps),
        "TOKENS": str(info.tokens),
        "UPDATED": f"{datetime.fromtimestamp(info.updated):%Y-%m-%d %H:%M}",
        "KEY": info.key or "",
        "WAITS": _waits(info),
        "FORK OF": info.forked_from or "",
        "ABOUT": info.subject,
        "PROBLEM": info.problem or "",
    }


def _waits(info: RunInfo) -> str:
    what = "" if info.waits_for in (None, "clock", "answer") else shorten(str(info.waits_for), 20)
    until = (
        f"until {datetime.fromtimestamp(info.wakes_at):%Y-%m-%d %H:%M:%S}" if info.wakes_at else ""
    )
    return f"{what} {until}".strip()


def show(
    run: RunArgument,
    with_state: Annotated[bool, Option("--state", help="Also print its whole state.")] = False,
    location: StoreOption = DEFAULT_STORE,
    as_json: JsonOption = False,
) -> None:
    """Show a run's steps and open questions."""
    with stored_run(location, run) as (store, info):
        loaded, origin = store.load(info.id), Origin.of(info)
    status = info.standing if loaded.status == info.status else loaded.status
    if as_json:
        steps = [_step_json(step) for step in loaded.record.top.visits]
        traceback = loaded.error and error_json(loaded.error)
        extra = {"target": origin and origin.code, "steps": steps, "traceback": traceback}
        print_json(run_json(loaded, status) | extra)
        return
    say(step_table(loaded.record, {info.id: status}))
    if why := why_it_failed(loaded.record):
        say(f"\n{why}\n")
    if status == "crashed":
        say("It has crashed: the process that ran it is gone.")
    if origin:
        model = f", on {origin.identity}" if origin.identity else ""
        say(flattened(f"Target: {origin.code}{model}"))
    if with_state:
        say(readable_json(loaded.state))
    via = ["--detach"] if info.scheduled else [] if origin else ["--target", "TARGET"]
    offer_next_moves(loaded, status, location, via)


def _step_json(step: Step) -> dict[str, Any]:
    return {
        "index": step.index,
        "node": step.node,
        "edge": step.edge,
        "seconds": step.seconds,
        "usage": asdict(step.usage),
        "changes": step.patch,
        "effects": [
            {
                "key": e.key,
                "status": e.status,
                "outcome": None if e.status == "started" else e.outcome,
                "result": e.result,
                "lost_race": e.lost_race,
            }
            for e in step.effects
        ],
        "races": [{"key": race.key, "winner": race.winner} for race in step.races],
        "questions": [question_json(question) for question in step.questions],
    }
