"""The child processes of a benchmark, and the environment that keeps them off the network."""

import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager
from pathlib import Path

ROOT = Path(__file__).parents[2]
_ACCOUNTS = ("OPENAI_", "LANGCHAIN_", "LANGSMITH_", "LOGFIRE_", "OTEL_", "AGENTGRAPH_MODEL")
_NO_TELEMETRY = {
    "BURR_TELEMETRY_ENABLED": "false",
    "LANGSMITH_TRACING": "false",
    "LOGFIRE_SEND_TO_LOGFIRE": "false",
    "OPENAI_AGENTS_DISABLE_TRACING": "true",
    "OTEL_SDK_DISABLED": "true",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "PYDANTIC_AI_NO_BANNER": "1",
}


class BenchmarkError(Exception):
    """A system failed, or reached the wrong result."""


def environment():
    kept = {name: value for name, value in os.environ.items() if not name.startswith(_ACCOUNTS)}
    # pip compiled the peers. A checkout must be free to cache its bytecode too.
    kept.pop("PYTHONDONTWRITEBYTECODE", None)
    return {**kept, **_NO_TELEMETRY, "NO_PROXY": "127.0.0.1", "no_proxy": "127.0.0.1"}


def python(*arguments, under=()):
    """A Python process with pipes for its input and output, started by the command `under`."""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    command = [*under, sys.executable, *arguments]
    return subprocess.Popen(command, cwd=ROOT, env=environment(), **pipes)


@contextmanager
def model_server(delay=0):
    """The URL of a model that takes `delay` seconds. Its CPU time counts for no system."""
    with python("-m", "tests.benchmarks.model_server", str(delay)) as server:
        yield server.stdout.readline().strip()


@contextmanager
def worker(entry, under=()):
    """A function that takes a sample of `entry`, always in the same process."""

    def sample(**request):
        print(json.dumps({**entry.address, **request}), file=process.stdin, flush=True)
        if line := process.stdout.readline():
            return json.loads(line)
        raise BenchmarkError(f"{entry.label} failed in {entry.function}. Its error is above.")

    with python("-m", "tests.benchmarks.worker", under=under) as process:
        yield sample


def count_fsyncs(entry, **request):
    """The fsync and fdatasync calls of one sample and its setup. None without strace."""
    if not shutil.which("strace"):
        return None
    with tempfile.NamedTemporaryFile("r") as log:
        strace = ["strace", "-f", "--seccomp-bpf", "-e", "trace=fsync,fdatasync", "-o", log.name]
        with worker(entry, under=strace) as sample:
            sample(**request)
        return log.read().count("sync(")


def run_to_first_line(*arguments):
    """A new Python process's first line of output, and what it cost."""
    started = time.perf_counter()
    with python(*arguments) as process:
        line = process.stdout.readline()
        wall = time.perf_counter() - started
        _, status, usage = os.wait4(process.pid, 0)
    if status:
        raise BenchmarkError(f"python {' '.join(arguments)} failed. Its error is above.")
    return line.strip(), {"cpu": usage.ru_utime + usage.ru_stime, "wall": wall}
