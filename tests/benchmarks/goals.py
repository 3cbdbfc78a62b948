"""Goals, judged on medians. Every variant of ours is held against a rival's best variant."""

from dataclasses import dataclass

from tests.benchmarks.entries import FLOOR, OURS
from tests.benchmarks.markdown import amount, number, verdict


def _best(results, system, measurement, variant=""):
    """The label and value of a system's lowest entry. For no system, of the lowest peer's."""
    values = {
        entry.label: samples.median(measurement)
        for entry, samples in results.items()
        if (entry.system == system if system else entry.system not in (OURS, FLOOR))
        and variant in ("", entry.variant)
    }
    return min(values.items(), key=lambda pair: pair[1], default=None)


@dataclass(frozen=True)
class Faster:
    """At least `times` as fast as `system`, or its one `variant`, or as the fastest peer."""

    times: float
    system: str = ""
    variant: str = ""

    def __str__(self):
        rival = ", ".join(filter(None, [self.system, self.variant]))
        return f"{self.times}x as fast as {rival or 'the fastest peer'}"

    def judge(self, ours, results):
        if best := _best(results, self.system, "cpu", self.variant):
            ratio = best[1] / ours.median("cpu")
            return f"{number(ratio)}x ({best[0]})", ratio >= self.times
        return None


@dataclass(frozen=True)
class Within:
    """At most `times` what `system` takes of a measurement."""

    times: float
    system: str
    measurement: str = "cpu"

    def __str__(self):
        what = {"cpu": "CPU time", "peak": "peak memory"}[self.measurement]
        return f"at most {self.times}x the {what} of {self.system}"

    def judge(self, ours, results):
        if best := _best(results, self.system, self.measurement):
            ratio = ours.median(self.measurement) / best[1]
            return f"{number(ratio)}x ({best[0]})", ratio <= self.times
        return None


@dataclass(frozen=True)
class FileUnder:
    megabytes: float

    def __str__(self):
        return f"a file under {self.megabytes} MB"

    def judge(self, ours, results):
        return amount(ours.median("file"), "MB"), ours.median("file") < self.megabytes * 1e6


def goal_rows(goals, results):
    rows = []
    for entry, samples in results.items():
        for goal in goals if entry.system == OURS else ():
            judged = goal.judge(samples, results)
            figure, outcome = (judged[0], verdict(judged[1])) if judged else ("", "not measured")
            rows.append(
                {"Of": entry.label, "Goal": str(goal), "Measured": figure, "Verdict": outcome}
            )
    return rows
