"""Each job at its usual size and at ten times it. Nothing may grow faster than its job."""

import statistics
from collections.abc import Callable
from dataclasses import dataclass

from tests.benchmarks import job
from tests.benchmarks.entries import OURS, Entry, at_scale
from tests.benchmarks.markdown import amount, number, section, spread, table, verdict
from tests.benchmarks.measuring import measure
from tests.benchmarks.processes import model_server

FACTOR = 10
NOISE_ALLOWANCE = 1.3
MOST_REPEATS = 3
SMALLEST_RISE = 2**20  # Allocators hide less than this in pages that they already hold.


@dataclass(frozen=True)
class Growth:
    """With `is_flat`, ten times the size is no more work, so it should take no more time."""

    title: str
    entry: Entry
    size: int
    expected: Callable = job.texts
    is_flat: bool = False


GROWTHS = [
    Growth("Steps", Entry(OURS, "loop"), 10_000, int),
    *(
        Growth(f"History of {items}, SQLite", Entry(OURS, "history", "", {"items": items}), 1_000)
        for items in job.KINDS_OF_ITEM
    ),
    Growth("History in a model in a dict, SQLite", at_scale("nested_history"), 1_000),
    Growth("Events that wake one run, SQLite", at_scale("many_events"), 300, int),
    Growth(
        f"Messages before {job.FEW_TURNS} turns of an agent",
        at_scale("long_conversation"),
        1_000,
        lambda _: job.answer(job.FEW_TURNS),
    ),
    *(
        Growth(
            f"KB of untouched state{', with a model_validator' * validator}: {timed}",
            at_scale("large_state", validator=validator, timed=timed),
            1_000,
            is_flat=timed == "steps",
        )
        for validator in (False, True)
        for timed in ("steps", "whole run")
    ),
    Growth("Nodes: build and run", at_scale("long_chain"), 100, int),
    Growth(
        f"Tools: build and take {job.TURNS} turns",
        at_scale("many_tools"),
        20,
        lambda _: job.answer(job.TURNS),
    ),
    *(
        Growth(f"Steps of a stored run: {verb}", at_scale("long_run", verb=verb), 1_000)
        for verb in ("load", "resume", "replay")
    ),
]


def report(settings):
    with model_server() as url:
        rows = [row for growth in GROWTHS for row in _rows(growth, settings, url)]
    method = (
        f"A job {FACTOR} times the size may take {FACTOR} times the CPU time and memory, and the steps "
        f"beside an untouched state no more time at all, within {NOISE_ALLOWANCE}x for noise. "
        f"A run beside such a state has {job.STEPS_BESIDE_LARGE_STATE} steps. Memory is the most that "
        "the job added to the resident size of its process, and counts as at least 1 MiB."
    )
    return section("Growth", method, table(rows))


def _rows(growth, settings, url):
    size, repeats = settings.size(growth.size), min(settings.repeats, MOST_REPEATS)
    cases = [(growth.entry, size), (growth.entry, size * FACTOR)]
    usual, large = measure(cases, growth.expected, repeats, url=url).values()
    time = _judged(large.median("cpu") / usual.median("cpu"), 1 if growth.is_flat else FACTOR)
    memory = _judged(_rise(large) / _rise(usual), FACTOR)
    own = "" if growth.is_flat else f"{number(_own_time(large) / _own_time(usual))}x"
    return [_row(growth.title, size, usual), _row("", size * FACTOR, large, time, own, memory)]


def _own_time(samples):
    return statistics.median(sample["cpu"] - sample["gc"] for sample in samples)


def _rise(samples):
    return max(*samples.values("rise"), SMALLEST_RISE)


def _judged(ratio, allowed):
    return f"{number(ratio)}x, {verdict(ratio <= allowed * NOISE_ALLOWANCE)}"


def _row(title, size, samples, time_grew="", own_time_grew="", memory_grew=""):
    return {
        "Job": title,
        "Size": f"{size:,}",
        "CPU time": spread(samples, "cpu", "ms"),
        "Wall time": spread(samples, "wall", "ms"),
        "Memory": amount(_rise(samples), "MiB"),
        "Time grew": time_grew,
        "Without the garbage collector's": own_time_grew,
        "Memory grew": memory_grew,
    }
