"""Run agentgraph and its peers on the same work, and print the results as Markdown.

The peers come from `pip install --group benchmarks`. Progress goes to standard error.
"""

import argparse
import sys
from functools import partial
from pathlib import Path

from tests.benchmarks import (
    conditions,
    crowd,
    embedded,
    exploring,
    growth,
    long_life,
    old_runs,
    plot,
    served,
    side_by_side,
    threads,
    waiting,
)
from tests.benchmarks.entries import SYSTEMS, is_installed
from tests.benchmarks.measuring import Settings
from tests.benchmarks.processes import BenchmarkError
from tests.benchmarks.workloads import WORKLOADS

USUAL_PARTS = {
    **{name: partial(side_by_side.report, workload) for name, workload in WORKLOADS.items()},
    "served": served.report,
    "growth": growth.report,
    "long-life": long_life.report,
    "crowd": crowd.report,
    "waiting": waiting.report,
    "old-runs": old_runs.report,
    "threads": threads.report,
    "exploring": exploring.report,
}
PARTS = [*USUAL_PARTS, "plot", "embedded"]
HEADLINE = ["chat", "async-chat", "served", "effects", "history", "threads"]


def parse_arguments():
    parser = argparse.ArgumentParser("python -m tests.benchmarks", description=__doc__)
    add = parser.add_argument
    add("parts", nargs="*", help=f"of {', '.join(PARTS)} (default: {' '.join(HEADLINE)})")
    add("--all", action="store_true", help="run every part but the last two")
    add("--systems", nargs="+", choices=SYSTEMS, default=SYSTEMS, help="default: all installed")
    add("--repeats", type=int, default=5, help="samples of each system (default: 5)")
    add("--scale", type=float, default=1, help="multiplies every size, for a quick look")
    add("--image", type=Path, default="docs/images/cost-per-step.svg", help="where `plot` writes")
    chosen = parser.parse_args()
    if unknown := [part for part in chosen.parts if part not in PARTS]:
        parser.error(f"there is no part {unknown[0]!r}. Choose from {', '.join(PARTS)}.")
    if chosen.repeats < 1 or not chosen.scale > 0:
        parser.error("--repeats and --scale must be above 0.")
    return chosen


def main():
    chosen = parse_arguments()
    systems = tuple(filter(is_installed, chosen.systems))
    if missing := [system for system in chosen.systems if system not in systems]:
        print(f"Not installed, so left out: {', '.join(missing)}.", file=sys.stderr)
    settings = Settings(systems, chosen.repeats, chosen.scale)
    reports = {
        **USUAL_PARTS,
        "plot": partial(plot.report, path=chosen.image),
        "embedded": embedded.report,
    }
    try:
        parts = chosen.parts or (USUAL_PARTS if chosen.all else HEADLINE)
        for report in [conditions.report, *map(reports.get, parts)]:
            print(report(settings), end="\n\n", flush=True)
    except BenchmarkError as error:
        sys.exit(str(error))


if __name__ == "__main__":
    main()
