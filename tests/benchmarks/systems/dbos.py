"""DBOS, with its system database in SQLite, in WAL mode."""

import sqlite3
from contextlib import closing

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
    with closing(sqlite3.connect(job.database)) as database:
        database.execute("PRAGMA journal_mode = WAL")  # which stays with the file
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
