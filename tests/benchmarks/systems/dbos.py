"""DBOS, with its system database in SQLite."""

from dbos import DBOS

from tests.benchmarks import job as work


@DBOS.step()
def add(a: int, b: int) -> int:
    return work.add(a, b)


@DBOS.workflow()
def add_up(size: int) -> str:
    total = 0
    for number in range(size):
        total = add(total, number)
    return str(total)


def effects(job):
    DBOS(
        config={
            "name": "benchmark",
            "system_database_url": f"sqlite:///{job.database}",
            "log_level": "ERROR",
        }
    )
    DBOS.launch()
    yield lambda: add_up(job.size)
    DBOS.destroy()
