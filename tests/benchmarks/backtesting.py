"""A backtest's speed and memory, and its false alarms: python -m tests.benchmarks.backtesting"""

import gc
import random
import tempfile
import time
import tracemalloc
from pathlib import Path

from agentgraph import open_store
from agentgraph.agent.agent import anew
from agentgraph.testing import backtest, call
from agentgraph.testing.report import interval
from tests.testing.desk import Desk, follower, plan

# The number of turns in each thread.
SHAPES = {
    "10 threads of 5 turns": [5] * 10,
    "50 threads of 10 turns": [10] * 50,
    "30 threads of 1 to 30 turns": list(range(1, 31)),
    "100 single runs": [1] * 100,
}


def false_alarms(sizes, rounds, chance):
    """How often an agent differs from itself: with the interval that is clustered, and without.

    It passes or fails each turn by chance. Each time that it is run, it takes a thread well or badly.
    """
    alarms = [0, 0]
    for _ in range(rounds):
        differences = []
        for thread, size in enumerate(sizes):
            new, old = chance.betavariate(1.4, 0.6), chance.betavariate(1.4, 0.6)
            differences += [
                (thread, (chance.random() < new) - (chance.random() < old)) for _ in range(size)
            ]
        apart = enumerate(value for _, value in differences)
        for side, values in enumerate([differences, apart]):
            alarms[side] += interval(values).verdict != "within noise"
    return alarms[0] / rounds, alarms[1] / rounds


class Forgetful(list):
    def append(self, request):
        pass


def measure(name, rounds, answer, cases=200):
    with tempfile.TemporaryDirectory() as folder, open_store(Path(folder, "runs.db")) as store:
        desk, model = Desk(store), follower(answer=answer)
        model.requests = Forgetful()
        ids = [
            desk.record(*rounds, agent=desk.agent(model), thread=str(n // 5)).id
            for n in range(cases)
        ]
        agent, rates, peaks = desk.agent(model), [], []
        for _ in range(3):
            began = time.process_time()
            assert backtest(agent, ids, store=store).outcomes == {"same": cases}
            rates.append(cases / (time.process_time() - began))
        began = time.process_time()
        for _ in range(cases):
            anew(agent).run(plan(*rounds))
        plain = cases / (time.process_time() - began)
        for count in (cases // 10, cases):
            gc.collect()
            tracemalloc.start()
            report = backtest(agent, ids[:count], store=store)
            gc.collect()
            kept, peak = (size / 1e6 for size in tracemalloc.get_traced_memory())
            peaks.append(f"{len(report.results)} cases keep {kept:.1f} MB, and peak at {peak:.1f}")
            tracemalloc.stop()
    print(f"{name}: {sorted(rates)[1]:.0f} cases or {plain:.0f} plain runs a CPU second")
    print(f"    {'; '.join(peaks)}")


if __name__ == "__main__":
    email = call("email", to="ada")
    measure("An answer", [], "Done.")
    measure("A write and an answer", [email], "Done.")
    measure(
        "A read, an approval and a write", [call("balance"), call("refund", amount=500)], "Done."
    )
    measure("A write and a 20 kB answer", [email], "word " * 4000)
    for shape, sizes in SHAPES.items():
        clustered, plain = false_alarms(sizes, 10_000, random.Random(0))
        print(f"{shape}: {clustered:.1%} false alarms, and {plain:.1%} without clustering")
