"""Run agentgraph and its peers on the same work, and print the results as Markdown."""

import argparse
import sys
from functools import partial

from tests.benchmarks import side_by_side
from tests.benchmarks.entries import SYSTEMS, is_installed
from tests.benchmarks.measuring import Settings
from tests.benchmarks.processes import BenchmarkError
from tests.benchmarks.workloads import WORKLOADS

PARTS = {name: partial(side_by_side.report, workload) for name, workload in WORKLOADS.items()}

parser = argparse.ArgumentParser("python -m tests.benchmarks", description=__doc__)
parser.add_argument("parts", nargs="*")
parser.add_argument("--systems", nargs="+", choices=SYSTEMS, default=list(SYSTEMS))
parser.add_argument("--repeats", type=int, default=5)
parser.add_argument("--scale", type=float, default=1)
chosen = parser.parse_args()
settings = Settings(tuple(filter(is_installed, chosen.systems)), chosen.repeats, chosen.scale)
try:
    for part in chosen.parts or PARTS:
        print(PARTS[part](settings), end="\n\n", flush=True)
except BenchmarkError as error:
    sys.exit(str(error))
