"""The main job from process start to answer: the embedded model beside llama-server."""

import json
import os
import subprocess
import time
from functools import partial
from importlib.util import find_spec

from agentgraph.models.local.download import model_folder
from agentgraph.models.local.model import DEFAULT_MODEL
from tests.benchmarks.markdown import section, spread, table
from tests.benchmarks.measuring import interleave
from tests.benchmarks.processes import ROOT, BenchmarkError, environment, run_to_first_line

TITLE = "The embedded model, from process start to answer"
ROOT_OF_THE_EQUATION = "-3"
MOST_REPEATS = 3


def report(settings):
    if not find_spec("torch"):
        return section(TITLE, "Not measured: it needs the `local` extra.")
    from tests.models.gguf_file import gguf_file
    from tests.models.test_llama_server import SERVER

    model_folder(DEFAULT_MODEL)  # Neither the download nor the conversion is timed.
    samplers = {"embedded": _main_job}
    note = "llama-server was not measured: it needs `gguf`, and to be on PATH or in LLAMA_SERVER."
    if SERVER and find_spec("gguf"):
        samplers["llama-server"] = partial(_served_main_job, SERVER, gguf_file(DEFAULT_MODEL))
        note = (
            "llama-server has the weights in 8 bits, and its times include its start and the client. "
            "The two differ in chat template and grammar, so compare their tokens too."
        )
    results = interleave(samplers, min(settings.repeats, MOST_REPEATS))
    rows = [
        {
            "Runtime": runtime,
            "Wall time": spread(samples, "wall", "s"),
            "CPU time": spread(samples, "cpu", "s"),
            "Tokens in": f"{samples.median('input'):,.0f}",
            "Tokens out": f"{samples.median('output'):,.0f}",
            "Right answers": f"{sum(samples.values('is_right'))} of {len(samples)}",
            "Last answer": " ".join(samples[-1]["answer"].split())[:80],
        }
        for runtime, samples in results.items()
    ]
    return section(TITLE, f"The model is {DEFAULT_MODEL}.", table(rows), note)


def _main_job(*url):
    line, cost = run_to_first_line("-m", "tests.benchmarks.main_job", *url)
    sample = dict(zip(("answer", "input", "output"), json.loads(line), strict=True))
    return {**cost, **sample, "is_right": ROOT_OF_THE_EQUATION in sample["answer"]}


def _served_main_job(program, weights):
    from tests.models.test_llama_server import is_ready
    from tests.servers import eventually, free_ports

    (port,) = free_ports(1)
    template = ROOT / "tests/models/tools_template.jinja"
    command = [program, "--model", weights, "--jinja", "--chat-template-file", template]
    command += f"--host 127.0.0.1 --port {port} --ctx-size 4096 --parallel 1 --log-disable".split()
    command += ["--threads", str(os.cpu_count())]
    started = time.perf_counter()
    with subprocess.Popen(command, env=environment(), stdout=subprocess.DEVNULL) as server:
        try:
            eventually(lambda: server.poll() is not None or is_ready(port))
            if server.poll() is not None:
                raise BenchmarkError("llama-server did not start.")
            start_up = time.perf_counter() - started
            sample = _main_job(f"http://127.0.0.1:{port}/v1")
            before = os.times()
        finally:
            server.kill()
    after = os.times()  # A child's time counts once it has been waited for.
    cpu = (
        after.children_user + after.children_system - before.children_user - before.children_system
    )
    return {**sample, "wall": start_up + sample["wall"], "cpu": cpu + sample["cpu"]}
