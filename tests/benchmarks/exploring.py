"""`explore` with two faults on each example of the gallery."""

import tempfile
import time
from contextlib import chdir

from agentgraph.testing import explore
from tests.benchmarks.markdown import section, table
from tests.graphs.exploring import gallery


def measure(name, options, repeats):
    explore(**options, faults=0)
    samples = []
    for _ in range(repeats):
        began = time.process_time()
        report = explore(**options)
        samples.append(time.process_time() - began)
    seconds = sorted(samples)[repeats // 2]
    return {
        "Example": name,
        "Trials": f"{report.trials:,}",
        "CPU time": f"{seconds:.2f} s",
        "Trials a second": f"{report.trials / seconds:,.0f}",
    }


def report(settings):
    with tempfile.TemporaryDirectory() as folder, chdir(folder):
        rows = [measure(name, options, settings.repeats) for name, options in gallery().items()]
    return section("Exploring with two faults", table(rows))
