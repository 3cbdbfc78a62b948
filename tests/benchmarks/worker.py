"""The process of one system. Each line of its input asks for a sample, which it prints as JSON."""

import gc
import hashlib
import json
import sys
import tempfile
import time
from contextlib import contextmanager, redirect_stdout
from importlib import import_module
from pathlib import Path

from tests.benchmarks.job import Job
from tests.benchmarks.memory import peak_resident, resident, settle


def digest(result):
    return hashlib.sha256(json.dumps(result).encode()).hexdigest()


class CollectorClock:
    """The CPU seconds that Python's garbage collector takes inside a `with` block."""

    def __enter__(self):
        self.seconds = 0
        gc.callbacks.append(self._note)
        return self

    def __exit__(self, *error):
        gc.callbacks.remove(self._note)

    def _note(self, phase, info):
        self.seconds += time.thread_time() * (1 if phase == "stop" else -1)


def sample(module, function, options, size, url=None, rounds=1):
    """Set a workload up afresh, and measure the mean of `rounds` calls."""
    workload = contextmanager(getattr(import_module(module), function))
    with tempfile.TemporaryDirectory(prefix="agentgraph-benchmark-") as folder:
        job = Job(size, folder, url)
        with workload(job, **options) as run:
            if rounds > 1:
                run()  # Opens the connections that the rounds share.
            settle()
            before = resident()
            cpu = wall = 0
            with CollectorClock() as collector:
                for _ in range(rounds):
                    job.stopwatch.start()
                    result = run()
                    round_cpu, round_wall = job.stopwatch.stop()
                    cpu, wall = cpu + round_cpu, wall + round_wall
            memory = {"peak": peak_resident(), "rise": peak_resident() - before}
        file_size = sum(path.stat().st_size for path in Path(folder).rglob("*") if path.is_file())
    times = {"cpu": cpu / rounds, "wall": wall / rounds, "gc": collector.seconds / rounds}
    return {**times, **memory, "file": file_size, "result": digest(result), **job.notes}


if __name__ == "__main__":
    for line in sys.stdin:
        with redirect_stdout(sys.stderr):
            measured = sample(**json.loads(line))
        print(json.dumps(measured), flush=True)
