"""A process that finishes run after run should keep a flat memory."""

from tests.benchmarks.entries import at_scale
from tests.benchmarks.markdown import amount, section, table, verdict
from tests.benchmarks.measuring import measure

# Each run on SQLite waits for the disk, so there are fewer of those.
STORES = {"default": (False, 100_000), "SQLite": (True, 10_000)}
FLAT_MIB = 3  # SQLite's page cache alone takes 2 MB as it fills.


def report(settings):
    rows = []
    for store, (durable, runs) in STORES.items():
        size = settings.size(runs)
        (samples,) = measure([(at_scale("finished_runs", durable=durable), size)], int, 1).values()
        early, late = samples.median("early"), samples.median("late")
        rows.append(
            {
                "Store": store,
                "Two-step runs": f"{size:,}",
                "CPU time a run": amount(samples.median("cpu") / size, "µs"),
                "Resident after a tenth": amount(early, "MiB"),
                "After all": amount(late, "MiB"),
                f"Grew by under {FLAT_MIB} MiB": verdict(late - early < FLAT_MIB * 2**20),
            }
        )
    return section("Memory of a long-lived process", table(rows))
