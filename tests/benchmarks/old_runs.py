"""What one more event or answer costs a run that has taken few, and one that has taken many."""

import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path
from typing import Literal

from agentgraph import END, Client, Graph, State, Worker, open_store
from tests.benchmarks.markdown import amount, number, section, table
from tests.servers import Postgres

AGES = (10, 100_000)
WAKES = 60
PROCESSES = 5


class Meter(State):
    count: int = 0


async def tick(meter, ctx) -> Literal["again", "ask", "end"]:
    meter.count += (number := await ctx.receive("tick", int))
    return "again" if number else "ask"


async def ask(meter, ctx) -> Literal["again", "tick"]:
    return "again" if await ctx.ask("more", "More?", answer=bool) else "tick"


graph = Graph(
    Meter, {tick: {"again": tick, "ask": ask, "end": END}, ask: {"again": ask, "tick": tick}}
)


def export_aged(age, path):
    """Write a run that has read `age` events. In memory that takes no wait for the disk."""
    run = graph.run(Meter())
    for left in range(age, 0, -1000):
        for _ in range(min(left, 1000) - 1):
            run.store.send(run.id, "tick", 1)
        run = graph.send(run, "tick", 1)
    run.store.export(run.id, path)


def by_send(store, id):
    graph.send(id, "tick", 1, store=store)


def by_worker(store, id):
    Client(store).send(id, "tick", 1)
    Worker(graph, store=store).serve(once=True)


def by_resume(store, id, answer=True):
    graph.resume(id, {store.load(id).questions[0].id: answer}, store=store)


def cpu_of(wake, *args):
    began = time.process_time()
    wake(*args)
    return time.process_time() - began


def in_a_new_process(location, id):
    return float(subprocess.check_output([sys.executable, "-m", __name__, location, id]))


def measure(location, exports):
    """The mean CPU time of each way to wake, for each age. The ages take turns."""

    def means(times, sample):
        rounds = [[sample(id) for id in ids] for _ in range(times)]
        return [sum(samples) / times for samples in zip(*rounds, strict=True)]

    with open_store(location) as store:
        ids = [store.import_run(path).id for path in exports]
        means(1, lambda id: cpu_of(by_send, store, id))  # an export has no snapshot
        costs = {"send": means(WAKES, lambda id: cpu_of(by_send, store, id))}
        costs["send, first in its process"] = means(
            PROCESSES, lambda id: in_a_new_process(location, id)
        )
        costs["a worker"] = means(WAKES, lambda id: cpu_of(by_worker, store, id))
        for id in ids:
            graph.send(id, "tick", 0, store=store)
        costs["resume"] = means(WAKES, lambda id: cpu_of(by_resume, store, id))
    return costs


def report(settings):
    young, old = AGES[0], settings.size(AGES[1])
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        exports = [folder / "young.jsonl", folder / "old.jsonl"]
        for age, path in zip((young, old), exports, strict=True):
            export_aged(age, path)
        stores = {"SQLite": str(folder / "runs.db")}
        if Postgres.programs():
            stores["PostgreSQL"] = stack.enter_context(Postgres()).new_database()
        rows = [
            {
                "Store": name,
                "Woken by": way,
                f"After {young:,} events": amount(early, "ms"),
                f"After {old:,}": amount(late, "ms"),
                "Ratio": f"{number(late / early)}x",
            }
            for name, location in stores.items()
            for way, (early, late) in measure(location, exports).items()
        ]
    return section("CPU time to wake a run that takes events for ever", table(rows))


if __name__ == "__main__":
    with open_store(sys.argv[1]) as opened:
        print(cpu_of(by_send, opened, sys.argv[2]))
