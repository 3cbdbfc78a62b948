"""Our own benchmarks reach the right results at tiny sizes. No peer is needed, nothing is timed."""

import pytest

from tests.benchmarks import crowd, served, side_by_side
from tests.benchmarks.entries import FLOOR, OURS, Entry, at_scale
from tests.benchmarks.goals import Faster, Within, goal_rows
from tests.benchmarks.growth import GROWTHS
from tests.benchmarks.measuring import Samples, Settings, measure
from tests.benchmarks.processes import BenchmarkError, model_server
from tests.benchmarks.worker import digest, sample
from tests.benchmarks.workloads import WORKLOADS

SIZE = 4
TINY = Settings((OURS, FLOOR), repeats=1, scale=0.001)
CASES = [
    *((entry, each.expected) for each in WORKLOADS.values() for entry in TINY.chosen(each.entries)),
    *((growth.entry, growth.expected) for growth in GROWTHS),
    *((entry, crowd.expected) for entry in crowd.STORES.values()),
    (at_scale("finished_runs", durable=True), int),
]


@pytest.fixture(scope="module")
def url():
    with model_server() as url:
        yield url


@pytest.mark.parametrize(
    ("entry", "expected"), CASES, ids=[f"{entry.function}: {entry.label}" for entry, _ in CASES]
)
def test_a_workload_reaches_its_result(entry, expected, url):
    assert sample(**entry.address, size=SIZE, url=url)["result"] == digest(expected(SIZE))


@pytest.mark.parametrize("name", ["loop", "start"])
def test_a_report_has_a_row_for_each_system_and_admits_a_missing_peer(name):
    report = side_by_side.report(WORKLOADS[name], TINY)

    assert f"| {OURS} |" in report
    assert f"| {FLOOR}" in report
    assert "not measured" in report


def test_served_users_get_the_right_replies():
    assert "Turns a second" in served.measure("runs.db", users=2, turns=2)


def test_a_wrong_result_stops_the_benchmark():
    with pytest.raises(BenchmarkError, match="floor reached the wrong result in loop"):
        measure([(Entry(FLOOR, "loop"), SIZE)], lambda size: size + 1, repeats=1)


def test_a_goal_is_judged_against_the_best_variant_of_a_rival():
    seconds = {(OURS, ""): 2, ("Burr", "slow"): 20, ("Burr", "fast"): 5, (FLOOR, ""): 1}
    results = {
        Entry(system, "loop", variant): Samples([{"cpu": cpu}])
        for (system, variant), cpu in seconds.items()
    }

    rows = goal_rows([Faster(2), Faster(3, "Burr"), Within(1.3, FLOOR)], results)

    assert [(row["Measured"], row["Verdict"]) for row in rows] == [
        ("2.50x (Burr, fast)", "met"),
        ("2.50x (Burr, fast)", "**missed**"),
        ("2.00x (floor)", "**missed**"),
    ]
