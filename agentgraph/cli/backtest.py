"""`agentgraph backtest`: what today's code would have done on stored runs."""

import time
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from datetime import datetime
from functools import partial
from itertools import chain, count, islice, takewhile
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Exit, Option

from agentgraph import Store
from agentgraph.cli.checks import belongs_to
from agentgraph.cli.options import (
    DEFAULT_STORE,
    JsonOption,
    ModelOption,
    StoreOption,
    TargetArgument,
    checked_picture,
    existing_store,
    read_duration,
    read_tags,
)
from agentgraph.cli.output import ExitCode, UsageError, note, print_json, say
from agentgraph.targets.target import Target, load_target, load_value
from agentgraph.view.wording import counted

if TYPE_CHECKING:  # no other command should wait for these to load
    from agentgraph.testing import CaseReport, CaseResult

_PAGE = 500
_WHEN = "a date such as 2027-01-31, or a time ago such as 7d."


def _text(name: str, metavar: str, help: str) -> Any:
    return Option(name, metavar=metavar, help=help)


@dataclass(frozen=True, kw_only=True)
class RunFilters:
    """The options that say which stored runs to backtest."""

    ids: Annotated[
        list[str] | None, _text("--run", "RUN", "Just this run, whatever the filters. Repeatable.")
    ] = None
    graph: Annotated[
        str | None, _text("--graph", "NAME", "Runs of this graph, if not TARGET's own.")
    ] = None
    tags: Annotated[
        list[str] | None, _text("--tag", "NAME=VALUE", "Only runs with this tag. Repeatable.")
    ] = None
    thread: Annotated[str | None, _text("--thread", "ID", "Only the turns of this thread.")] = None
    since: Annotated[str | None, _text("--since", "WHEN", f"Only runs from {_WHEN}")] = None
    until: Annotated[str | None, _text("--until", "WHEN", f"Only runs before {_WHEN}")] = None
    limit: Annotated[int, Option(min=1, metavar="N", help="The newest N of those runs.")] = 100

    def chosen(self, store: Store, targets: list[Target]) -> list[str]:
        """The ids of those runs, of which there must be one."""
        if self.ids:
            return [store.find(id).id for id in self.ids]
        if ids := list(islice(self._matching(store, targets), self.limit)):
            return ids
        name = self.graph or targets[0].name
        raise UsageError(f"No runs of {name} match. See: agentgraph runs, and --graph.")

    def _matching(self, store: Store, targets: list[Target]) -> Iterator[str]:
        """Newest first. One that is running or was cancelled does not show all that it would have done."""
        start = _read_moment(self.since) if self.since else 0
        end, seen = _read_moment(self.until or "0s"), set()
        page_at = partial(
            store.runs,
            status=("done", "failed", "paused", "waiting"),
            graph=self.graph or targets[-1].name,
            tags=read_tags(self.tags),
            thread=self.thread,
            limit=_PAGE,
        )
        pages = takewhile(bool, (page_at(offset=offset) for offset in count(0, _PAGE)))
        for info in takewhile(lambda info: info.created >= start, chain.from_iterable(pages)):
            is_its_own = self.graph or any(belongs_to(target, info) for target in targets)
            if (
                is_its_own and info.created < end and info.id not in seen
            ):  # new runs shift the pages
                seen.add(info.id)
                yield info.id


def backtest(
    name: TargetArgument,
    model: ModelOption = None,
    against: Annotated[
        str | None, _text("--against", "TARGET", "The control: the code that you run today.")
    ] = None,
    against_model: Annotated[
        str | None,
        _text(
            "--against-model", "MODEL", "The control's model. Alone, it is TARGET's on that model."
        ),
    ] = None,
    scorers: Annotated[
        list[str] | None, _text("--scorer", "FILE:NAME", "A scorer, or a judge. Repeatable.")
    ] = None,
    ignore: Annotated[
        list[str] | None,
        _text("--ignore", "CALL.ARGUMENT", "An argument that may differ. Repeatable."),
    ] = None,
    live_reads: Annotated[
        bool, Option("--live-reads", help="Make read_only calls that a recording lacks.")
    ] = False,
    reuse_replies: Annotated[
        bool, Option("--reuse-replies", help="Give recorded requests their recorded replies.")
    ] = False,
    trials: Annotated[int, Option(min=1, metavar="N", help="How often to try each run.")] = 1,
    concurrency: Annotated[int, Option(min=1, metavar="N", help="Cases at a time.")] = 4,
    max_cost: Annotated[
        float | None, Option(metavar="DOLLARS", help="Begin no more cases once they cost this.")
    ] = None,
    page: Annotated[
        Path | None,
        Option("--draw", metavar="FILE", callback=checked_picture, help="Write an .html report."),
    ] = None,
    tests: Annotated[
        Path | None, _text("--pytest", "DIR", "Write a test there for each case that did not pass.")
    ] = None,
    location: StoreOption = DEFAULT_STORE,
    as_json: JsonOption = False,
    *,
    options: RunFilters,
) -> None:
    """See what today's code would have done on stored runs. Models are live, and no write runs."""
    from agentgraph.replay.backtest import Policy
    from agentgraph.testing.backtesting import BacktestBatch, Backtester
    from agentgraph.testing.export import write_test
    from agentgraph.testing.report import check_page_path

    if page:
        check_page_path(page)
    if reuse_replies and (model or against_model):
        raise UsageError("With --reuse-replies, another model would not be asked. Leave one out.")
    targets = [load_target(name, model)]
    if against or against_model:
        targets.append(load_target(against or name, against_model))
    policy = Policy(live_reads, reuse_replies, _read_ignored(ignore or []))
    scoring = _load_scorers(scorers or [])
    with existing_store(location) as store:
        runs = options.chosen(store, targets)
        runners = [Backtester(t.subject, store, None, policy, t.origin.model) for t in targets]
        batch = BacktestBatch(runners, runs, scoring, trials, concurrency, max_cost, progress=True)
        note(f"Backtesting {targets[0].name} on {counted(len(runs), 'run')}.")
        report = batch.wait()
    control = batch.reports[1] if len(runners) > 1 else None
    reasons = list(_reasons_to_fail(report, control))
    if as_json:
        print_json(_as_json(report, control) | {"failed": reasons})
    else:
        say("\n".join([report.summary(control), *reasons]))
    if page:
        report.draw(page, control)
        note(f"The report is in {page}")
    if tests:
        failed = {result.key: result for result in report.results if not result.passed}
        for recorded in filter(None, (result.recorded for result in failed.values())):
            test, _ = write_test(targets[0], recorded, tests.expanduser(), backtest=policy)
            note(f"Wrote {test}")
    if reasons:
        raise Exit(ExitCode.FAILED)


def _read_ignored(given: list[str]) -> dict[str, list[str]]:
    ignored = defaultdict[str, list[str]](list)
    for text in given:
        call, _, argument = text.partition(".")
        if not (call and argument):
            raise UsageError(f"--ignore takes CALL.ARGUMENT, such as email.body, not {text!r}.")
        ignored[call].append(argument)
    return dict(ignored)


def _load_scorers(given: list[str]) -> dict[str, Any]:
    scorers = {}
    for text in given:
        if not callable(scorer := load_value(text, Path.cwd())):
            raise UsageError(f"There is no function {text}. Give --scorer file.py:name.")
        if (name := text.rpartition(":")[2]) in scorers:
            raise UsageError(f"Two scorers have the name {name}. Rename one.")
        scorers[name] = scorer
    return scorers


def _read_moment(text: str) -> float:
    try:
        return datetime.fromisoformat(text).timestamp()
    except ValueError:
        try:
            return time.time() - read_duration(text).total_seconds()
        except UsageError:
            raise UsageError(f"{text!r} is no time. Give {_WHEN}") from None


def _reasons_to_fail(report: "CaseReport", control: "CaseReport | None") -> Iterator[str]:
    if changed := report.outcomes["changed_actions"]:
        yield f"Actions changed in {counted(changed, 'case')}."
    if report.refused:
        yield f"A run outside any case was not tested. {report.refused[0]}"
    for name, difference in report.compare(control).items() if control else ():
        if difference.verdict == "fell":
            yield f"The score {name} fell beyond noise."
    # A wrong key, say, must not pass for a change that did no harm.
    for side, whose in ((report, ""), (control, " of the control")):
        if side and side.outcomes["unfinished"] == len(side.results):
            yield f"No case{whose} finished, so nothing was tested."
    for name in report.means:
        if all(name in result.unscored for result in report.results):
            yield f"The scorer {name} failed on every case."


def _as_json(report: "CaseReport", control: "CaseReport | None") -> dict[str, Any]:
    from agentgraph.testing.report import OUTCOMES

    shown: dict[str, Any] = {
        "outcomes": {outcome: report.outcomes[outcome] for outcome in OUTCOMES},
        "pass_rate": report.pass_rate,
        "always_pass_rate": report.always_pass_rate,
        "means": report.means,
        "cost": report.cost,
        "cut_short": report.cut_short,
        "results": [_result_json(result) for result in report.results],
    }
    if control and (differences := report.compare(control)):
        shown["control"] = _as_json(control, None)
        shown["compare"] = {n: d._asdict() | {"verdict": d.verdict} for n, d in differences.items()}
    return shown


def _result_json(result: "CaseResult") -> dict[str, Any]:
    names = ("trial", "outcome", "passed", "problem", "scores", "notes", "seconds", "tokens")
    return {
        "id": result.case.id,
        **{name: getattr(result, name) for name in names},
        "change": result.change and result.change.title,
        "actions": [action.as_json() for action in result.actions],
        "recorded_actions": [action.as_json() for action in result.recorded_actions],
        "cost": result.cost,
    }
