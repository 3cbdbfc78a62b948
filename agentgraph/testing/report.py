"""Cases, how each went, and the report on them, with intervals that tell a change from noise."""

from __future__ import annotations

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from decimal import Decimal
from functools import lru_cache
from os import PathLike
from pathlib import Path
from statistics import fmean
from typing import Any, NamedTuple

from pydantic_core import to_json

from agentgraph import GraphError, Run, State, Store
from agentgraph.journal.usage import NOTHING, dollars, total_cost
from agentgraph.models import Message
from agentgraph.replay.backtest import Outcome, Policy
from agentgraph.support.secrets import known_secrets, masked, redact
from agentgraph.support.text import shorten, visible
from agentgraph.view import PictureError
from agentgraph.view.actions import Action, Change, Json
from agentgraph.view.page import read_assets, run_document, viewer_page
from agentgraph.view.wording import counted, duration, some

FEWEST_GROUPS = 10
PASSED = "passed"
"""The score that every report has: 1 for a case that passed, and else 0."""
OUTCOMES: dict[Outcome, str] = {
    "changed_actions": "changed actions",
    "unfinished": "unfinished",
    "changed_answer": "changed only the answer",
    "same": "the same",
}
_OF_CASES: dict[Outcome, str] = {
    "unfinished": "unfinished",
    "changed_answer": "failed",
    "same": "passed",
}


@dataclass(frozen=True)
class Case:
    """An agent's query or a graph's state, and what to `expect` of its run.

    That is a text in the reply, a function of the run that returns true, or None for any run that
    ends. `answers` are by key, and `messages` come before the query. Cases of one `group`, such as
    a customer, count as one in an interval. A backtest's case has the `id` of its recorded run.
    """

    query: Any
    expect: str | Callable[[Any], object] | None = None
    _: KW_ONLY
    answers: Mapping[str, Any] = field(default_factory=dict)
    messages: Sequence[Message] = ()
    tags: Mapping[str, str] = field(default_factory=dict)
    group: str | None = None
    id: str | None = None

    def __post_init__(self) -> None:
        if not isinstance(self.query, str | State | dict):
            raise GraphError(f"A case is a query or a graph's state, not {self.query!r}.")
        if not (isinstance(self.expect, str | None) or callable(self.expect)):
            raise GraphError(
                f"A case expects a text or a function of the run, not {self.expect!r}. Write a "
                "number in the reply as a text, and give what scores a run in scorers=."
            )


def _no_run() -> None:
    return None


@dataclass(eq=False, slots=True)
class CaseResult:
    """How one `trial` of a case went. `problem` says why it did not pass.

    `actions` are those that it came to, and `change` is where they part from the `recorded_actions`.
    `cost` is that of its own model calls. `notes` has a judge's reason or a scorer's error, by score.
    """

    case: Case
    outcome: Outcome
    problem: str | None = None
    seconds: float = 0.0
    trial: int = 0
    scores: dict[str, float] = field(default_factory=dict)
    actions: list[Action] = field(default_factory=list)
    recorded_actions: list[Action] = field(default_factory=list)
    change: Change | None = None
    steps: int = 0
    tokens: int = 0
    cost: Decimal | None = NOTHING
    recorded_cost: Decimal | None = NOTHING
    scoring_cost: Decimal | None = NOTHING
    notes: dict[str, str] = field(default_factory=dict, repr=False)
    unscored: tuple[str, ...] = field(default=(), repr=False)  # the scorers that raised
    key: Hashable = field(default=None, repr=False)  # the same for this case in another report
    policy: Policy | None = field(default=None, repr=False)  # of a backtest
    load: Callable[[], Any] = field(default=_no_run, repr=False)
    load_recorded: Callable[[], Any] = field(default=_no_run, repr=False)

    @property
    def passed(self) -> bool:
        """Whether it ended as the case expects, or in a backtest, did the same things to the end."""
        return self.problem is None

    @property
    def run(self) -> Any:
        """Its `Run` or `AgentRun`, or None if that could not begin."""
        return self.load()

    @property
    def recorded(self) -> Run[dict[str, Any]] | None:
        """The run that a backtest's case was made from."""
        return self.load_recorded()  # type: ignore[no-any-return]

    def export(self, target: str, folder: str | PathLike[str]) -> list[Path]:
        """Write it as a pytest file and a journal. `target` names the code, as in `shop.py:agent`.

        A backtest's case is backtested again by that test. Any other is replayed.
        """
        from agentgraph.targets import load_target
        from agentgraph.testing.export import write_test

        if (run := self.recorded or self.run) is None:
            raise GraphError(f"This case has no run to export: {self.problem}")
        return write_test(load_target(target), run, Path(folder), backtest=self.policy)


class Difference(NamedTuple):
    """A `mean` over `cases`, and its 95% interval. With fewer than ten `groups` there is none."""

    mean: float
    low: float | None
    high: float | None
    cases: int
    groups: int

    @property
    def verdict(self) -> str:
        """`fell` or `rose` beyond noise, `within noise`, or `too few cases to tell`."""
        if self.low is None or self.high is None:
            return "too few cases to tell"
        return "fell" if self.high < 0 else "rose" if self.low > 0 else "within noise"


def interval(values: Iterable[tuple[Hashable, float]]) -> Difference:
    """The mean of values, each after its group, with a t interval that is clustered by group.

    Groups of unequal size get Bell and McCaffrey's correction (CR2) and degrees of freedom.
    """
    groups = defaultdict[Hashable, list[float]](list)
    for group, value in values:
        groups[group].append(value)
    sizes = [len(group) for group in groups.values()]
    count = sum(sizes)
    mean = math.fsum(map(math.fsum, groups.values())) / count
    if len(groups) < FEWEST_GROUPS:
        return Difference(mean, None, None, count, len(groups))
    squares = sum((math.fsum(g) - mean * len(g)) ** 2 / (count - len(g)) for g in groups.values())
    weights = [size**2 / (count - size) for size in sizes]
    spread = sum(n * n for n in sizes) + sum(weights) ** 2 - sum(w * w for w in weights)
    margin = t_quantile(round(count**2 / spread, 1)) * math.sqrt(squares / count)
    return Difference(mean, mean - margin, mean + margin, count, len(groups))


@lru_cache(maxsize=256)
def t_quantile(df: float) -> float:
    """The 97.5th percentile of Student's t, by adding up its density."""
    scale = math.exp(math.lgamma((df + 1) / 2) - math.lgamma(df / 2)) / math.sqrt(df * math.pi)
    t, left, step = 0.0, 0.475, 0.002
    while (area := step * scale * (1 + (t + step / 2) ** 2 / df) ** (-(df + 1) / 2)) < left:
        t, left = t + step, left - area
    return float(t + step * left / area)


@dataclass(frozen=True, repr=False)
class CaseReport:
    """The `results`, by case and then by trial. `str()` is a summary.

    `store` has the runs of `run_cases`. `cut_short` says why some cases were not run, if so.
    `refused` has what runs in bare threads tried during a backtest.
    """

    results: list[CaseResult]
    store: Store | None = None
    cut_short: str | None = None
    name: str = ""
    refused: list[str] = field(default_factory=list)

    @property
    def pass_rate(self) -> float:
        """The share of trials that passed, from 0 to 1."""
        return fmean(result.passed for result in self.results)

    @property
    def always_pass_rate(self) -> float:
        """The share of cases that passed in every trial."""
        return fmean(value == 1 for _, value in self._by_case(PASSED).values())

    @property
    def outcomes(self) -> Counter[Outcome]:
        """How many trials had each outcome."""
        return Counter(result.outcome for result in self.results)

    @property
    def means(self) -> dict[str, float]:
        """Each scorer's mean, in which every case weighs the same."""
        return {name: self.estimate(name).mean for name in self.results[0].scores}

    @property
    def cost(self) -> Decimal | None:
        """What the cases' models and the judges cost in US dollars, or None if that is not known."""
        return total_cost(*(cost for r in self.results for cost in (r.cost, r.scoring_cost)))

    @property
    def is_backtest(self) -> bool:
        """Whether its cases are recorded runs."""
        return self.results[0].policy is not None

    def estimate(self, score: str) -> Difference:
        """The mean of one score, or of `passed`, with its interval."""
        return interval(self._by_case(score).values())

    def compare(self, control: CaseReport) -> dict[str, Difference]:
        """For `passed` and each score, this report's less the control's, on the cases of both."""
        if not isinstance(control, CaseReport):
            raise GraphError(
                f"compare takes a CaseReport, not a {type(control).__name__}. Run the agent that you "
                "have today on the same cases, and pass its report."
            )
        if lacking := self.results[0].scores.keys() - control.results[0].scores.keys():
            raise GraphError(
                f"The control has no score {min(lacking)!r}. Give both the same scorers."
            )
        differences = {}
        for name in (PASSED, *self.results[0].scores):
            theirs = control._by_case(name)
            pairs = [
                (group, value - theirs[key][1])
                for key, (group, value) in self._by_case(name).items()
                if key in theirs
            ]
            if not pairs:
                raise GraphError("These reports have no case in common. Give both the same ones.")
            differences[name] = interval(pairs)
        return differences

    def _by_case(self, score: str) -> dict[Hashable, tuple[Hashable, float]]:
        """Each case's group, and the mean of its trials."""
        trials = defaultdict[Hashable, list[CaseResult]](list)
        for result in self.results:
            trials[result.key].append(result)
        return {
            key: (
                same[0].case.group or (key,),
                fmean(r.passed if score == PASSED else r.scores[score] for r in same),
            )
            for key, same in trials.items()
        }

    def grouped(self, outcome: Outcome) -> dict[str, list[CaseResult]]:
        """The results with this outcome, by what changed or went wrong, the commonest first."""
        groups = defaultdict[str, list[CaseResult]](list)
        for result in self.results:
            if result.outcome == outcome:
                problem = (result.problem or "").partition("(")[0]  # without a call's arguments
                groups[_line(result.change.title if result.change else problem, 120)].append(result)
        return dict(sorted(groups.items(), key=lambda group: -len(group[1])))

    def draw(self, path: str | PathLike[str], control: CaseReport | None = None) -> None:
        """Write it as one `.html` page that loads nothing, compared with any `control`."""
        _write_page(self, control, Path(path))

    def summary(self, control: CaseReport | None = None) -> str:
        """It in a few lines, compared with any `control`."""
        lines = self._changes() if self.is_backtest else self._table()
        if control:
            lines.append(f"The control: {control.headline()}")
        return "\n".join([*lines, *self._scores(control), *self.caveats(), self._spending(control)])

    def __str__(self) -> str:
        return self.summary()

    def __repr__(self) -> str:
        return f"<CaseReport: {self.headline()}>"

    def headline(self) -> str:
        """The counts, in a sentence or two."""
        results, cases = self.results, len({result.key for result in self.results})
        if self.is_backtest:
            counts = self.outcomes
            parts = (
                f"{counts[o]:,} {words}" for o, words in reversed(OUTCOMES.items()) if counts[o]
            )
            trials = f" in {counted(len(results), 'trial')}" if len(results) > cases else ""
            text = f"{counted(cases, 'case')}{trials}: {', '.join(parts)}."
        else:
            passed = sum(result.passed for result in results)
            text = f"{passed} of {len(results)} passed ({self.pass_rate:.0%})."
        if len(results) > cases:
            text += f" {self.always_pass_rate:.0%} of the cases passed every time."
        return text

    def caveats(self) -> list[str]:
        """What a reader must know before trusting the figures."""
        lines = [self.cut_short] if self.cut_short else []
        if self.refused:
            lines.append(f"A run in a bare thread was stopped. {_line(self.refused[0], 200)}")
        for name in self.results[0].scores:
            if failed := [result for result in self.results if name in result.unscored]:
                lines.append(
                    f"The scorer {name} failed on {counted(len(failed), 'case')}, each of which "
                    f"counts as 0: {_line(failed[0].notes[name], 200)}"
                )
        if (groups := self.estimate(PASSED).groups) < FEWEST_GROUPS:
            lines.append(
                f"These are too few cases to tell a change from noise. That takes {FEWEST_GROUPS} "
                f"from different threads or groups, and there {'is' if groups == 1 else 'are'} {groups}."
            )
        return lines

    def _changes(self) -> list[str]:
        lines = [self.headline()]
        for outcome in ("changed_actions", "unfinished"):
            groups = [
                f"{len(same):5,}  {f'{title}. ' if same[0].change else ''}"
                f"In run {same[0].case.id}: {_line(same[0].problem or '', 200)}"
                for title, same in self.grouped(outcome).items()
            ]
            lines += some(groups, "kind", most=5)
        return lines

    def _table(self) -> list[str]:
        lines = [f"result  steps   tokens  seconds  {'run':16}  case"]
        for result in self.results:
            lines.append(
                f"{'pass' if result.passed else 'FAIL':6}  {result.steps:5}  {result.tokens:7,}  "
                f"{result.seconds:7.2f}  {result.run.id if result.run else '':16}  "
                + _line(str(result.case.query), 60)
            )
            if result.problem:
                lines.append(f"        {_line(result.problem, 200)}")
        return [*lines, self.headline()]

    def _scores(self, control: CaseReport | None) -> list[str]:
        if control is None:
            estimates = {name: self.estimate(name) for name in self.results[0].scores}
            return [f"{name}: {_in_words(found)}" for name, found in estimates.items()]
        return [
            f"{name}: {self.estimate(name).mean:.2f} against {control.estimate(name).mean:.2f}, "
            f"{_in_words(difference, '+')}, {difference.verdict}"
            for name, difference in self.compare(control).items()
        ]

    def averages(self) -> dict[str, str]:
        """What a case took on average, as text."""
        results = self.results
        cost = total_cost(*(result.cost for result in results))
        return {
            "steps": f"{fmean(result.steps for result in results):.1f} steps",
            "tokens": f"{fmean(result.tokens for result in results):,.0f} tokens",
            "time": duration(fmean(result.seconds for result in results)),
            "cost": dollars(cost and cost / len(results)),
        }

    def _spending(self, control: CaseReport | None) -> str:
        text = f"Mean per case: {', '.join(self.averages().values())}."
        return f"{text} The control: {', '.join(control.averages().values())}." if control else text


def _in_words(found: Difference, sign: str = "") -> str:
    """A mean and its interval."""
    ends = "" if found.low is None else f" (95%: {found.low:{sign}.2f} to {found.high:{sign}.2f})"
    return f"{found.mean:{sign}.2f}{ends}"


def _line(text: str, width: int) -> str:
    """`text` on one line, without secrets or control characters."""
    return shorten(visible(redact(" ".join(text.split()))), width)


# The page, which view/assets/report.js lays out.


def check_page_path(path: Path) -> None:
    """Raise unless a report can be drawn under this name."""
    if path.suffix.lower() != ".html":
        raise PictureError(f"Cannot draw {path}: a report is a page. Use .html.")


def _write_page(report: CaseReport, control: CaseReport | None, path: Path) -> None:
    """Write the page, making its folder if need be."""
    check_page_path(path)
    script, style = (read_assets("agentgraph.view", [f"report.{end}"]) for end in ("js", "css"))
    title = f"{'Backtest' if report.is_backtest else 'Cases'} of {report.name}"
    page = viewer_page(title, {"title": title, **_document(report, control)}, script, style)
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(page.encode())
    except OSError as error:
        raise PictureError(f"Cannot write {path}: {error.strerror}. Choose another path.") from None


def _document(report: CaseReport, control: CaseReport | None) -> Json:
    results, pictures = report.results, dict[str, int]()
    places = {result: place for place, result in enumerate(results)}
    theirs = {(r.key, r.trial): r for r in control.results} if control else {}
    words = OUTCOMES if report.is_backtest else _OF_CASES

    def for_viewer(run: Run[Any] | None) -> str | None:
        """As text, which the page parses only when the case is opened. Many runs draw alike."""
        if run is None:
            return None
        document = run_document(run.record)
        document["svg"] = pictures.setdefault(document["svg"], len(pictures))
        return to_json(document).decode()

    def case(result: CaseResult) -> Json:
        change, other = result.change, theirs.get((result.key, result.trial))
        run, recorded = result.run, result.recorded
        shown = {
            "query": _line(str(result.case.query), 200),
            "problem": result.problem,
            "notes": result.notes,
            "answers": result.outcome == "changed_answer" and [_answer(recorded), _answer(run)],
        }
        return masked(shown, known_secrets()) | {  # type: ignore[no-any-return]
            "id": result.case.id,
            "trial": result.trial,
            "outcome": words[result.outcome],
            "control": other and words[other.outcome],
            "change": change
            and {"then": _call(change.then), "now": _call(change.now), "paths": change.paths},
            "scores": result.scores,
            "took": f"{duration(result.seconds)}, {dollars(result.cost)}",
            "run": for_viewer(run),
            "recorded": for_viewer(recorded),
        }

    differences = report.compare(control) if control else {}
    sides = [report, *filter(None, [control])]
    spent = total_cost(*(result.recorded_cost for result in results))
    return {
        "headline": report.headline(),
        "caveats": [*report.caveats(), *(_own_caveats(control, report) if control else ())],
        "outcomes": [
            {
                "outcome": outcome,
                "words": text,
                "counts": [side.outcomes[outcome] for side in sides],
                "groups": [
                    {"title": title, "cases": [places[result] for result in same]}
                    for title, same in report.grouped(outcome).items()
                ],
            }
            for outcome, text in words.items()
        ],
        "scores": [
            {
                "name": name,
                "means": [f"{side.estimate(name).mean:.2f}" for side in sides],
                **(found := differences.get(name) or report.estimate(name))._asdict(),
                "words": _in_words(found, "+" if control else ""),
                "verdict": found.verdict if control or found.low is None else None,
            }
            for name in (PASSED, *results[0].scores)
        ],
        "averages": [side.averages() for side in sides],
        "recorded_cost": report.is_backtest and dollars(spent and spent / len(results)),
        "cases": [case(result) for result in results],
        "pictures": list(pictures),
    }


def _own_caveats(control: CaseReport, report: CaseReport) -> list[str]:
    return [f"The control: {line}" for line in control.caveats() if line not in report.caveats()]


def _call(action: Action | None) -> Json | None:
    return action.as_json() if action else None


def _answer(run: Run[Any] | None) -> Any:
    """An agent's answer. A graph's whole state is left to the viewer."""
    summary = run and run.record.top.shape.summary
    return run.record.top.state.get(summary.output) if run and summary else None
