"""What runs cost while they wait: an idle worker, a timer's lag, and finding a run by its key."""

import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil

from agentgraph import END, Graph, State, open_store
from tests.benchmarks.markdown import amount, section, table

IDLE_SECONDS = 10
SAMPLES = 20


class Order(State):
    seconds: float = 10**6


async def wait(order, ctx):
    await ctx.receive("news", str, timeout=order.seconds)


graph = Graph(Order, {wait: {None: END, TimeoutError: END}}, name="orders")


def measure(size, idle_seconds):
    with (
        tempfile.TemporaryDirectory() as folder,
        open_store(path := Path(folder, "runs.db")) as store,
    ):
        for number in range(size):
            graph.run(Order(), key=str(number), store=store)
        sends = []
        for number in range(0, size, max(size // SAMPLES, 1)):
            began = time.perf_counter()
            assert graph.send(str(number), "news", "here", store=store).status == "done"
            sends.append(time.perf_counter() - began)
        command = [
            sys.executable,
            "-m",
            "agentgraph",
            "worker",
            f"{__name__}:graph",
            "--store",
            path,
        ]
        with subprocess.Popen(command, stderr=subprocess.DEVNULL) as worker:
            try:
                lags = [lag_of(store, 0.3 + 0.037 * n) for n in range(6)][1:]
                process = psutil.Process(worker.pid)
                process.cpu_percent()
                time.sleep(idle_seconds)
                cpu, memory = process.cpu_percent(), process.memory_info().rss
            finally:
                worker.terminate()
    return {
        "Waiting runs": f"{size:,}",
        "An idle worker's share of a core": f"{cpu:.1f}%",
        "Its memory": amount(memory, "MiB"),
        "A timer's worst lag": amount(max(lags), "ms"),
        "An event by key, to the run's end": amount(statistics.median(sends), "ms"),
    }


def lag_of(store, seconds):
    run = graph.run(Order(seconds=seconds), store=store)
    while store.info(run.id).status != "done":
        time.sleep(0.01)
    return store.load(run.id).events[-1].at - run.wakes_at


def report(settings):
    idle_seconds = IDLE_SECONDS * min(settings.scale, 1)
    rows = [measure(settings.size(size), idle_seconds) for size in (100, 100_000)]
    return section("Waiting runs on SQLite", table(rows))
