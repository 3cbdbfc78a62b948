"""Runs one of the workloads, and reports it."""

from tests.benchmarks.goals import goal_rows
from tests.benchmarks.markdown import amount, section, spread, table
from tests.benchmarks.measuring import even, measure, measure_new_processes
from tests.benchmarks.processes import count_fsyncs, model_server


def report(workload, settings):
    size = settings.size(workload.size)
    cases = [(entry, size) for entry in settings.chosen(workload.entries)]
    if workload.new_process:
        samples = measure_new_processes(cases, workload.expected, settings.repeats)
    else:
        with model_server() as url:
            request = {"url": url, "rounds": workload.rounds}
            samples = measure(cases, workload.expected, settings.repeats, **request)
    results = {entry: samples[entry, size] for entry, _ in cases}
    rows = [_row(workload, size, entry, samples) for entry, samples in results.items()]
    goals = goal_rows(workload.goals, results)
    return section(workload.title.format(size=size), table(rows), table(goals))


def _row(workload, size, entry, samples):
    per, suffix = (size, f" a {workload.per}") if workload.per else (1, "")
    row = {
        "System": entry.label,
        f"CPU time{suffix}": spread(samples, "cpu", workload.unit, per),
        f"Wall time{suffix}": spread(samples, "wall", workload.unit, per),
    }
    if "peak" in workload.shows:
        row["Peak memory of the process"] = amount(samples.median("peak"), "MiB")
    if "file" in workload.shows:
        row["File"] = amount(samples.median("file"), "MB")
    if "stored" in workload.shows:
        row[f"Stored{suffix}"] = amount(samples.median("file") / per, "kB")
    if "fsyncs" in workload.shows:
        steps = even(size / 5)
        fsyncs = count_fsyncs(entry, size=steps)
        row[f"fsyncs in {steps} steps"] = "needs strace" if fsyncs is None else str(fsyncs)
    return row
