"""Agent runs on three workers, while workers are killed and frozen and both servers crash.

python -m tests.distributed.trials [RUNS]    # 1,000 by default; the tests run a short one
"""

import json
import random
import signal
import sys
import tempfile
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import chdir, closing

from agentgraph import open_store
from agentgraph.distributed import Client
from tests.distributed import apps
from tests.distributed.fleet import Fleet
from tests.servers import PATIENCE, Postgres, Temporal, eventually, sql

PAYMENTS = 3
FAULTS = ["kill", "freeze", "postgres", "temporal"]


class Customers:
    """Keeps `at_once` runs under way, until as many have begun as were admitted."""

    def __init__(self, client, runs, at_once):
        self.submitted = []
        self._admitted = threading.Semaphore(0)
        self._client = client
        self._runs = runs
        self._pool = ThreadPoolExecutor(at_once)
        self._ids = self._pool.map(self._order, range(runs))

    def admit(self, runs):
        self._admitted.release(runs)

    def _order(self, number):
        self._admitted.acquire()
        query = " ".join(f"{number}-{payment}" for payment in range(PAYMENTS))
        id = self._client.submit(apps.payer, query, key=str(number))
        self.submitted.append(id)
        self._client.wait(id, timeout=PATIENCE)
        return id

    def ids(self):
        return list(self._ids)

    def close(self):
        self._pool.shutdown(wait=False, cancel_futures=True)
        self.admit(self._runs)


def held(url):
    """The claims on running runs."""
    return set(sql(url, "SELECT id, token FROM agentgraph.runs WHERE owner IS NOT NULL"))


def next_to_pay(workers):
    """The next worker to enter the tool."""
    seen = len(apps.lines("payers"))
    pid = eventually(lambda: apps.lines("payers")[seen:])[-1]
    return next(worker for worker in workers if worker.pid == int(pid))


def take_over_seconds(url, worker, how):
    """Signal a worker, and time how long it is until every claim of that moment has ended."""
    worker.send_signal(how)
    began, claims = time.monotonic(), held(url)
    eventually(lambda: not claims & held(url))
    return round(time.monotonic() - began, 1)


def chaos_trial(postgres, temporal, url, runs, faults, at_once, seed=0):
    """Spread `faults` evenly over `runs` runs, and count what happened twice or got lost."""
    chance, share, take_overs = random.Random(seed), runs // len(faults), []
    with open_store(url) as store, Fleet(url, temporal) as fleet:
        workers = fleet.start("payer", count=3)
        with closing(Customers(Client(store, temporal.address), runs, at_once)) as customers:
            for number, fault in enumerate(faults):
                # Each fault has a share of the runs, so that none strikes an idle system.
                customers.admit(share)
                eventually(lambda due=number * share + at_once: len(customers.submitted) >= due)
                time.sleep(chance.uniform(0, 0.3))
                victim = next_to_pay(workers)
                if fault == "kill":
                    take_overs.append((fault, take_over_seconds(url, victim, signal.SIGKILL)))
                    workers[workers.index(victim)] = fleet.start("payer")[0]
                elif fault == "freeze":
                    take_overs.append((fault, take_over_seconds(url, victim, signal.SIGSTOP)))
                    victim.send_signal(signal.SIGCONT)
                else:
                    {"postgres": postgres, "temporal": temporal}[fault].restart()
            customers.admit(runs)
            ids = customers.ids()
        assert [worker.poll() for worker in workers] == [None] * 3, "a worker died by itself"
        counts = audit(store, ids)
    return counts, take_overs


def audit(store, ids):
    """Compare the ledger, which the tool alone writes, with every run's journal."""
    ledger = Counter(apps.lines("ledger"))
    counts = Counter(done=0, in_doubt=0, lost_runs=0, lost_effects=0, taken_over=0)
    counts["repeated_effects"] = ledger.total() - len(ledger)
    counts["extra_runs"] = len(store.runs()) - len(ids)
    for number, id in enumerate(ids):
        run = store.load(id)
        results = [m["text"] for m in run.state["messages"] if m["role"] == "tool"]
        paid = [ledger[f"{number}-{payment}"] for payment in range(PAYMENTS)]
        counts["lost_effects"] += paid[: len(results)].count(0)
        counts["taken_over"] += sum(event.kind == "run_resumed" for event in run.events) > 1
        if run.status == "done" and results == [f"paid {number}-{i}" for i in range(PAYMENTS)]:
            counts["done"] += 1
        elif run.status == "paused" and all(question.in_doubt for question in run.questions):
            counts["in_doubt"] += 1
        else:
            counts["lost_runs"] += 1
    return counts


if __name__ == "__main__":
    with (
        tempfile.TemporaryDirectory() as scratch,
        chdir(scratch),
        Postgres() as postgres,
        Temporal() as temporal,
    ):
        faults = ["kill", *FAULTS, "kill", "freeze", "kill"]
        runs = int(sys.argv[1]) if sys.argv[1:] else 1000
        counts, take_overs = chaos_trial(postgres, temporal, postgres.url(), runs, faults, 20)
        print(json.dumps({**counts, "take_over_seconds": take_overs}))
