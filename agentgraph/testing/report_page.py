"""A report as one page: what changed, the scores, and every case in the viewer."""

from pathlib import Path
from typing import Any

from pydantic_core import to_json

from agentgraph import Run
from agentgraph.journal.usage import dollars, total_cost
from agentgraph.support.secrets import known_secrets, masked
from agentgraph.testing.report import OUTCOMES, PASSED, CaseReport, CaseResult, as_line, in_words
from agentgraph.view import PictureError
from agentgraph.view.actions import Action, Json
from agentgraph.view.page import read_assets, run_document, viewer_page
from agentgraph.view.wording import duration

_OF_CASES = {"unfinished": "unfinished", "changed_answer": "failed", "same": "passed"}


def check_page_path(path: Path) -> None:
    """Raise unless a report can be drawn under this name."""
    if path.suffix.lower() != ".html":
        raise PictureError(f"Cannot draw {path}: a report is a page. Use .html.")


def write_page(report: CaseReport, control: CaseReport | None, path: Path) -> None:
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
            "query": as_line(str(result.case.query), 200),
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
                "counts": [side.outcomes[outcome] for side in sides],  # type: ignore[index]
                "groups": [
                    {"title": title, "cases": [places[result] for result in same]}
                    for title, same in report.grouped(outcome).items()  # type: ignore[arg-type]
                ],
            }
            for outcome, text in words.items()
        ],
        "scores": [
            {
                "name": name,
                "means": [f"{side.estimate(name).mean:.2f}" for side in sides],
                **(found := differences.get(name) or report.estimate(name))._asdict(),
                "words": in_words(found, "+" if control else ""),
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
