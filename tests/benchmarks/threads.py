"""A turn of a long thread, in a process that took the turn before and in one that did not."""

import statistics
import sys
import tempfile
import time
from pathlib import Path

from agentgraph import Limits, open_store
from tests.benchmarks import job as work
from tests.benchmarks.markdown import amount, section, table
from tests.benchmarks.processes import run_to_first_line
from tests.benchmarks.systems.agentgraph import shop_agent

AROUND = 20  # turns, which is several moves of the window
LIMITS = Limits(context_tokens=3000)


def take_turn(agent):
    began = time.process_time()
    assert agent.run(work.shop_question(7), thread="long").status == "done"
    return time.process_time() - began


def take_turns_anew(path):
    """The mean of turns that each have a new store, and so find nothing of the thread in memory."""
    with open_store() as store:  # builds the validators
        for _ in range(2):
            take_turn(shop_agent(store=store, limits=LIMITS))
    seconds = []
    for _ in range(AROUND):
        with open_store(path) as store:
            seconds.append(take_turn(shop_agent(store=store, limits=LIMITS)))
    return statistics.mean(seconds)


def report(settings):
    marks, turns, rows = [20, settings.size(300), settings.size(3000)], 0, []
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "runs.db")
        for mark in sorted(marks):
            with open_store(path) as store:
                agent = shop_agent(store=store, limits=LIMITS)
                seconds = [take_turn(agent) for _ in range(max(mark - turns, 0) + AROUND)]
            anew, _ = run_to_first_line("-m", __name__, str(path))
            turns += len(seconds) + AROUND
            rows.append(
                {
                    "From turn": f"{mark:,}",
                    "CPU time": amount(statistics.mean(seconds[-AROUND:]), "ms"),
                    "In a new process": amount(float(anew), "ms"),
                    "Stored a turn": amount(path.stat().st_size / turns, "kB"),
                }
            )
    return section("A long thread on SQLite", table(rows))


if __name__ == "__main__":
    print(take_turns_anew(sys.argv[1]), flush=True)
