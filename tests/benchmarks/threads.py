"""A turn of a long thread, with a new agent and store for each turn, as a server's processes have."""

import statistics
import tempfile
import time
from pathlib import Path

from agentgraph import Agent, Limits, open_store
from agentgraph.testing import ScriptedModel, call
from tests.benchmarks.markdown import amount, section, table

AROUND = 10


def look_up(order: int) -> str:
    return f"Order {order} is on its way. " * 8


def model(request):
    return (
        call("look_up", order=7) if request.messages[-1].role == "user" else "It comes soon. " * 20
    )


def take_turn(path, number):
    began = time.process_time()
    with open_store(path) as store:
        agent = Agent(
            ScriptedModel(model),
            "Help.",
            look_up,
            store=store,
            display="off",
            limits=Limits(context_tokens=3000),
        )
        assert (
            agent.run(f"Where is my order? I ask for time number {number}.", thread="t").status
            == "done"
        )
    return time.process_time() - began


def report(settings):
    marks, seconds, rows = [20, settings.size(300), settings.size(3000)], [], []
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "runs.db")
        for mark in sorted(marks):
            seconds += [take_turn(path, n) for n in range(len(seconds), mark + AROUND)]
            rows.append(
                {
                    "Turn": f"{mark:,}",
                    "CPU time": amount(statistics.mean(seconds[-2 * AROUND :]), "ms"),
                    "The store, for each turn": f"{path.stat().st_size / len(seconds) / 1000:.0f} kB",
                }
            )
    return section("A long thread on SQLite", table(rows))
