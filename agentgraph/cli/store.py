"""`agentgraph runs`, `show`, `draw`, `diff`, `export`, `import`, `delete`, `prune` and `erase`.

These look at a store's runs, move them and delete them. Only `export --pytest` loads the code that
a store names.
"""

import re
import time
from collections.abc import Iterator
from dataclasses import asdict
from datetime import datetime
from enum import StrEnum
from itertools import islice
from pathlib import Path
from typing import Annotated, Any, get_args

from typer import Argument, Option

from agentgraph import Graph, Store, load_run, open_store
from agentgraph.api.store import checked_tags
from agentgraph.cli.checks import offline
from agentgraph.cli.options import (
    DEFAULT_STORE,
    DrawOption,
    JsonOption,
    RunArgument,
    StoreOption,
    TargetOption,
    checked_picture,
    existing_store,
    read_duration,
    read_tags,
    store_or_empty,
    stored_run,
)
from agentgraph.cli.output import UsageError, flattened, note, print_json, readable_json, say
from agentgraph.cli.reports import default_picture, offer_next_moves, question_json, run_json
from agentgraph.journal.events import Status
from agentgraph.journal.steps import Step
from agentgraph.journal.usage import dollars
from agentgraph.stores import deleting
from agentgraph.stores.base import Query, RunInfo
from agentgraph.stores.live_status import runs_standing
from agentgraph.stores.search import search_words
from agentgraph.support.secrets import without_password
from agentgraph.support.text import file_stem, shorten, visible
from agentgraph.targets.actions import run_to_change
from agentgraph.targets.target import Origin, is_target, load_code
from agentgraph.view import Picture, diff_text, draw_diff, draw_traffic, step_table
from agentgraph.view.status import Standings, condition_of, listed_wait, standings_of
from agentgraph.view.text import error_json, why_it_failed
from agentgraph.view.wording import counted

ListedStatus = StrEnum("ListedStatus", [*get_args(Status), "crashed", "queued", "doubt"])  # type: ignore[misc]
_RUN_NAME = re.compile(r"last|[0-9a-f]+", re.IGNORECASE)
_MOST = 10**9  # so that a page's offset fits the store's integers


def runs(
    statuses: Annotated[
        list[ListedStatus] | None,
        Option(
            "--status",
            help="Only runs in this status, or with a call in doubt or failed. Repeatable.",
        ),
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
        search=search_words(search),
        limit=limit + 1,
        offset=(page - 1) * limit,
    )
    with store_or_empty(location) as store:
        found = runs_standing(store.backend, wanted, query)
        standings = standings_of(found, store.backend)
    if as_json:
        print_json([_info_json(info, standings) for info in found[:limit]])
    elif found:
        say(_table(found[:limit], standings))
    else:
        note(
            "No runs match."
            if wanted or graph or tags or thread or search or page > 1
            else "There are no runs yet."
        )
    if len(found) > limit:
        note(f"There are more: add --page {page + 1}")


def _info_json(info: RunInfo, standings: Standings) -> dict[str, Any]:
    origin = Origin.of(info)
    fields = asdict(info) | {"status": info.standing, "target": origin and origin.code}
    fields["warnings"] = condition_of(info, standings).warnings
    del fields["owned"], fields["scheduled"]
    return fields


def _table(found: list[RunInfo], standings: Standings) -> str:
    from rich.cells import cell_len  # its tables take half a millisecond for each row

    rows = [_row(info, standings) for info in found]
    columns = []
    for name in rows[0]:
        cells = [shorten(visible(flattened(row[name]).replace("\t", " ")), 48) for row in rows]
        if any(cells) or name == "AT":
            width = max(map(cell_len, cells := [name, *cells]))
            pad = str.rjust if name in ("STEPS", "TOKENS", "COST") else str.ljust
            columns.append([pad(cell, width + len(cell) - cell_len(cell)) for cell in cells])
    return "\n".join("  ".join(line).rstrip() for line in zip(*columns, strict=True))


def _row(info: RunInfo, standings: Standings) -> dict[str, str]:
    condition = condition_of(info, standings)
    until = info.wakes_at and datetime.fromtimestamp(info.wakes_at).astimezone()
    cost = "?" if info.cost is None else dollars(info.cost)
    return {
        "RUN": info.id,
        "GRAPH": info.graph,
        "STATUS": str(condition),
        "AT": info.node or "",
        "STEPS": str(info.steps),
        "TOKENS": str(info.tokens),
        "COST": cost if info.tokens or info.cost != 0 else "",
        "UPDATED": f"{datetime.fromtimestamp(info.updated).astimezone():%Y-%m-%d %H:%M %Z}",
        "KEY": info.key or "",
        "WAITS": listed_wait(info).removeprefix("for "),
        "UNTIL": f"{until:%Y-%m-%d %H:%M:%S %Z}" if until else "",
        "FORK OF": info.forked_from or "",
        "ABOUT": info.subject,
        "PROBLEM": "; ".join(condition.problems),
    }


def show(
    run: RunArgument,
    with_state: Annotated[bool, Option("--state", help="Also print its whole state.")] = False,
    location: StoreOption = DEFAULT_STORE,
    as_json: JsonOption = False,
) -> None:
    """Show a run's steps and open questions."""
    with stored_run(location, run) as (store, info):
        loaded, origin = store.load(info.id), Origin.of(info)
        standings = standings_of([info], store.backend)
    status = info.standing if loaded.status == info.status else loaded.status
    if as_json:
        steps = [_step_json(step) for step in loaded.record.top.visits]
        traceback = loaded.error and error_json(loaded.error)
        extra = {"target": origin and origin.code, "steps": steps, "traceback": traceback}
        print_json(run_json(loaded, status) | extra)
        return
    say(step_table(loaded.record, standings))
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
        int, Option(min=1, max=_MOST, metavar="N", help="With --runs: how many of the newest.")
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
        return draw_traffic(shape, records, standings=standings_of(found, store.backend))


def _runs_of(agent: Any, code: str, store: Store, found: list[RunInfo]) -> Iterator[RunInfo]:
    """An unnamed agent's runs: those of its target, and those from Python with its prompt and tools."""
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


def diff(
    first: Annotated[str, Argument(metavar="A", help="A run, named as for show.")],
    second: Annotated[str, Argument(metavar="B", help="The run to compare it with.")],
    picture: DrawOption = None,
    location: StoreOption = DEFAULT_STORE,
) -> None:
    """Show where two runs part; with --draw, also in one picture."""
    with existing_store(location) as store:
        found = [store.find(name) for name in (first, second)]
        one, other = (store.load(info.id).record for info in found)
        standings = standings_of(found, store.backend)
    say(diff_text(one, other, standings=standings))
    if picture:
        draw_diff(one, other, picture, standings=standings)
        note(f"Picture: {picture}")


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
            file = file or Path(f"{file_stem(info.id)}.jsonl")
            if file.resolve() == Path(store.backend.name):
                raise UsageError(f"{file} is the store itself. Export to another file.")
            store.export(info.id, file)
    if as_json:
        print_json({"id": info.id, "file": str(file)} | ({"test": str(test)} if test else {}))
    else:
        say(f"Exported run {info.id} to {file}" + (f", with the test {test}" if test else ""))


def import_run(
    file: Annotated[Path, Argument(metavar="FILE", help="A file that `export` wrote.")],
    location: StoreOption = DEFAULT_STORE,
    as_json: JsonOption = False,
) -> None:
    """Add an exported run to the store."""
    load_run(file)  # so that a bad file makes no store
    with open_store(location) as store:
        run = store.import_run(file)
        info = store.find(run.id)
    if as_json:
        print_json(run_json(run, info.standing))
    else:
        say(flattened(f"Imported run {run.id} of {info.graph}, which is {info.standing}."))


def delete(
    run: RunArgument,
    cascade: Annotated[
        bool, Option("--cascade", help="Also delete its forks and the later turns of its chat.")
    ] = False,
    location: StoreOption = DEFAULT_STORE,
    as_json: JsonOption = False,
) -> None:
    """Delete a run and its picture."""
    with existing_store(location) as store:
        info = run_to_change(store, run)
        if not cascade and (children := store.runs(parent=info.id, limit=1)):
            raise UsageError(
                f"Run {children[0].id} builds on run {info.id}. Delete it first, or add --cascade."
            )
        if cascade:
            deleted = deleting.cascade(store.backend, lambda: [info])
        else:
            store.delete(info.id)
            deleted = [info]
    _report_deleted(deleted, as_json, "\n".join(f"Deleted run {one.id}" for one in deleted))


def prune(
    older_than: Annotated[
        str, Option(metavar="AGE", help="How long ago a run last changed, such as 30d or 12h.")
    ],
    location: StoreOption = DEFAULT_STORE,
    as_json: JsonOption = False,
) -> None:
    """Delete old finished runs, but none that a kept run builds on."""
    before = max(time.time() - read_duration(older_than).total_seconds(), 0)
    with existing_store(location) as store:
        _report_deleted(deleting.prune(store.backend, before), as_json)


def erase(
    tags: Annotated[
        list[str],
        Option("--tag", metavar="NAME=VALUE", help="A tag that the runs have. Repeatable."),
    ],
    location: StoreOption = DEFAULT_STORE,
    as_json: JsonOption = False,
) -> None:
    """Delete every run with these tags, and wipe it from a SQLite store's files."""
    wanted = checked_tags(read_tags(tags) or {})
    if len(wanted) < len(set(tags)):
        raise UsageError("A run has one value for each tag. Erase one value at a time.")
    with existing_store(location) as store:
        _report_deleted(deleting.erase(store.backend, wanted), as_json)


def _report_deleted(deleted: list[RunInfo], as_json: bool, text: str = "") -> None:
    """Remove the pictures of deleted runs, and print their ids, `text` or their number."""
    here = Path.cwd()  # where a run that workers had, or that went on with --target, left its own
    for info in deleted:
        origin = Origin.of(info)
        for folder in {here, Path(origin.folder) if origin else here}:
            default_picture(folder, info.id).unlink(missing_ok=True)
    if as_json:
        print_json({"deleted": [info.id for info in deleted]})
    else:
        say(text or f"Deleted {counted(len(deleted), 'run')}.")
