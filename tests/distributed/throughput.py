"""Runs a second with 1, 2 and 3 workers, and what each run costs. It reads Linux's /proc.

python -m tests.distributed.throughput
"""

import asyncio
import json
import os
import tempfile
import time
from contextlib import chdir
from pathlib import Path

from agentgraph import open_store
from agentgraph.distributed import Client
from tests.distributed import apps
from tests.distributed.fleet import Fleet
from tests.servers import Postgres, Temporal, eventually, sql

SUBMITTERS = 8
SIZE = (
    "SELECT pg_total_relation_size('agentgraph.events') + pg_total_relation_size('agentgraph.runs')"
)


def cpu_seconds(pid):
    """The CPU time of a process and of its children, living or dead."""
    try:
        fields = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()
        children = Path(f"/proc/{pid}/task/{pid}/children").read_text().split()
    except OSError:  # it has just ended, and its parent has its time
        return 0
    return sum(map(int, fields[11:15])) / os.sysconf("SC_CLK_TCK") + sum(map(cpu_seconds, children))


def finish(client, store, runs):
    """Submit runs of two model calls and one tool call, and wait until all are done."""

    async def submit(count):
        for _ in range(count):
            await client.asubmit(apps.payer, "once")

    async def submit_all():
        await asyncio.gather(*(submit(runs // SUBMITTERS) for _ in range(SUBMITTERS)))

    asyncio.run(submit_all())
    eventually(lambda: not store.runs(status="running", limit=1))
    assert {run.status for run in store.runs()} == {"done"}


def measure(postgres, temporal, workers, concurrency, runs):
    url = postgres.new_database()
    with open_store(url) as store, Fleet(url, temporal) as fleet:
        client = Client(store, temporal.address)
        started = fleet.start("payer", "--concurrency", str(concurrency), count=workers)
        finish(client, store, 3 * SUBMITTERS)  # to warm up
        parts = {"workers": started, "postgres": [postgres.process], "temporal": [temporal.process]}

        def cpu():
            used = {name: sum(cpu_seconds(p.pid) for p in group) for name, group in parts.items()}
            return used | {"client": time.process_time()}

        before, began, [(size,)] = cpu(), time.monotonic(), sql(url, SIZE)
        finish(client, store, runs)
        seconds, after = time.monotonic() - began, cpu()
        return {
            "workers": workers,
            "concurrency": concurrency,
            "runs_per_second": round(runs / seconds, 1),
            "cpu_ms_per_run": {n: round(1000 * (after[n] - before[n]) / runs, 1) for n in after},
            "bytes_per_run": (sql(url, SIZE)[0][0] - size) // runs,
        }


if __name__ == "__main__":
    with (
        tempfile.TemporaryDirectory() as scratch,
        chdir(scratch),
        Postgres() as postgres,
        Temporal() as temporal,
    ):
        for concurrency, runs in ((2, 96), (50, 400)):
            for workers in (1, 2, 3):
                print(
                    json.dumps(measure(postgres, temporal, workers, concurrency, runs)), flush=True
                )
